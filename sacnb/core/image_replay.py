"""A replay buffer that stores images compactly."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .aliases import Array, Columns
from .batch import Batch
from .storage import Sample, TensorReplay


@np.errstate(invalid="ignore")  # a value that no byte holds fails the comparison
def _compacted(image: Array) -> Array:
    """Return the image channels-last, as uint8 if that is lossless."""
    levels = np.rint(image * 255).astype(np.uint8)
    is_exact = np.array_equal(levels / np.float32(255), image)
    return np.dstack([*(levels if is_exact else image)])  # much faster than copying a transposed view


class CompactReplay(TensorReplay):
    """A replay buffer that stores images channels-last, each as uint8 if that is lossless.

    A batch's images may overwrite those of the previous batch, because large new arrays cause page faults.
    """

    is_channels_last = True

    @cached_property
    def floats(self) -> Columns:
        """The arrays that the last batch's images were expanded into."""
        return {}

    def _as_stored(self, frames: Array) -> Iterable[Array]:
        floats = super()._as_stored(frames)
        return map(_compacted, floats) if frames.ndim == 4 else floats

    def _stacked(self, frames: list[Array]) -> Array:
        if len({frame.dtype for frame in frames}) > 1:
            frames = [frame / np.float32(255) if frame.dtype == np.uint8 else frame for frame in frames]
        stacked = super()._stacked(frames)
        return stacked.transpose(0, 3, 1, 2) if stacked.ndim == 4 else stacked

    def _expanded(self, name: str, stored: Array) -> Tensor:
        """Return stored images as a float tensor on the device."""
        if stored.dtype == np.uint8 and self.device == "cpu":
            is_reusable = name in self.floats and self.floats[name].shape == stored.shape
            stored = self.floats[name] = np.divide(stored, np.float32(255), self.floats[name] if is_reusable else None)
        images = torch.from_numpy(stored).to(self.device)
        return images.float().div_(255) if images.dtype == torch.uint8 else images

    def to_batch(self, sample: Sample) -> Batch:
        images = {name: self._expanded(name, stored) for name, stored in sample.items() if stored.ndim == 4}
        return super().to_batch(sample | images)
