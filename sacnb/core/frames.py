"""Large observations are kept one by one, so that a step's `next_obs` and the next step's `obs` are one array."""

import math
import zlib
from collections.abc import Iterable, Mapping
from weakref import WeakValueDictionary

import numpy as np

from sacnb.workloads.workload import Shape

# Below these counts of values, the objects around a single frame would cost more than a second copy.
FEWEST_PER_ROW, FEWEST_PER_FRAME = 256, 64


def framed_columns(shapes: Mapping[str, Shape]) -> set[str]:
    """Images always are, and other observations if they are large and stored twice."""
    twice = {name: math.prod(shape) for name, shape in shapes.items() if name.startswith("next_obs/")}
    large = [name for name, size in twice.items() if size >= FEWEST_PER_FRAME and sum(twice.values()) > FEWEST_PER_ROW]
    images = [name for name, shape in shapes.items() if len(shape) == 3]
    return {*large, *(name.removeprefix("next_") for name in large), *images}


class FramePool:
    def __init__(self) -> None:
        self._by_checksum: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()

    def _kept(self, frame: np.ndarray) -> np.ndarray:
        own = np.array(frame, order="C")
        known = self._by_checksum.setdefault(zlib.crc32(own.data), own)
        return known if known is own or (known.dtype == own.dtype and np.array_equal(known, own)) else own

    def copies(self, frames: Iterable[np.ndarray]) -> list[np.ndarray]:
        """A frame that equals one in use is that one. Nobody may write to them."""
        return list(map(self._kept, frames))
