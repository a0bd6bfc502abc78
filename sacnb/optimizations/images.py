"""Optimizations for image observations."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from sacnb.core.batch import Batch
from sacnb.core.plan import Plan
from sacnb.core.storage import TensorReplay
from sacnb.core.threads import run_on_threads
from sacnb.optimizations.base import optimization
from sacnb.optimizations.lean import tensor_replay
from sacnb.workloads.workload import Shapes, Workload

FAMILY = "Images"


def _no_images(workload: Workload, chosen: Mapping[str, Any]) -> str | None:
    return None if workload.has_images else "this workload has no images"


def _compacted(image: np.ndarray) -> np.ndarray:
    levels = np.rint(image * 255).clip(0, 255)
    is_exact = np.array_equal(levels / np.float32(255), image)
    return (levels.astype(np.uint8) if is_exact else image).transpose(1, 2, 0)


class CompactReplay(TensorReplay):
    """Images are stored channels-last, each as bytes if that loses nothing.

    Each batch's images overwrite the last one's, since fresh megabytes cost page faults.
    """

    def __init__(self, workload: Workload, capacity: int, plan: Plan, shapes: Shapes | None = None) -> None:
        super().__init__(workload, capacity, plan, shapes)
        self._floats: dict[str, np.ndarray] = {}

    def _is_image(self, name: str) -> bool:
        return len(self.shapes[name]) == 3

    def _as_stored(self, frames: np.ndarray) -> Iterable[np.ndarray]:
        if frames.ndim < 4:
            return super()._as_stored(frames)
        return map(_compacted, np.asarray(frames, np.float32))

    def _stacked(self, frames: list[np.ndarray]) -> np.ndarray:
        if len({frame.dtype for frame in frames}) > 1:
            frames = [frame / np.float32(255) if frame.dtype == np.uint8 else frame for frame in frames]
        return super()._stacked(frames)

    def _expanded(self, name: str, stored: np.ndarray) -> torch.Tensor:
        if stored.dtype == np.uint8 and self.device == "cpu":
            if name not in self._floats or self._floats[name].shape != stored.shape:
                self._floats[name] = np.empty(stored.shape, np.float32)
            stored = np.divide(stored, np.float32(255), out=self._floats[name])
        images = torch.from_numpy(stored).to(self.device)
        return (images.float().div_(255) if images.dtype == torch.uint8 else images).permute(0, 3, 1, 2)

    def to_batch(self, sample: Mapping[str, Any]) -> Batch:
        jobs = {name: partial(self._expanded, name, stored) for name, stored in sample.items() if self._is_image(name)}
        images = run_on_threads(list(jobs.values())) if self.lanes > 1 else [job() for job in jobs.values()]
        return super().to_batch({**sample, **dict(zip(jobs, images, strict=True))})


@optimization(
    "Store images as bytes, channels-last.",
    family=FAMILY,
    includes=(tensor_replay,),
    replaces=("replay",),
    unsuited=_no_images,
)
def compact_images(plan: Plan) -> Plan:
    return plan.replace(replay=CompactReplay)
