"""Optimizations for image observations."""

from collections.abc import Mapping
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
from sacnb.workloads.workload import Columns, Workload

FAMILY = "Images"


def _no_images(workload: Workload, chosen: Mapping[str, Any]) -> str | None:
    return None if workload.has_images else "this workload has no images"


class CompactReplay(TensorReplay):
    """Images are stored channels-last, and as bytes for as long as that loses nothing.

    Each batch's images overwrite the last one's, since fresh megabytes cost page faults.
    """

    def __init__(self, workload: Workload, capacity: int, plan: Plan) -> None:
        super().__init__(workload, capacity, plan)
        self._floats: dict[str, np.ndarray] = {}

    def _is_image(self, name: str) -> bool:
        return len(self.shapes[name]) == 3

    def _allocate(self, name: str) -> np.ndarray:
        if not self._is_image(name):
            return super()._allocate(name)
        channels, height, width = self.shapes[name]
        return np.empty((self.capacity, height, width, channels), np.uint8)

    def _write(self, name: str, start: int, values: np.ndarray) -> None:
        if self._is_image(name):
            values, stored = values.transpose(0, 2, 3, 1), self.fields[name]
            if stored.dtype == np.uint8:
                levels = np.rint(values * 255).clip(0, 255)
                if np.array_equal(levels / np.float32(255), values):
                    values = levels
                else:
                    self.fields[name] = np.empty(stored.shape, np.float32)
                    np.divide(stored[: len(self)], np.float32(255), out=self.fields[name][: len(self)])
        super()._write(name, start, values)

    def _expanded(self, name: str, stored: np.ndarray) -> torch.Tensor:
        if stored.dtype == np.uint8 and self.device == "cpu":
            if name not in self._floats or self._floats[name].shape != stored.shape:
                self._floats[name] = np.empty(stored.shape, np.float32)
            stored = np.divide(stored, np.float32(255), out=self._floats[name])
        images = torch.from_numpy(stored).to(self.device)
        return (images.float().div_(255) if images.dtype == torch.uint8 else images).permute(0, 3, 1, 2)

    def export(self) -> Columns:
        columns, self._floats = super().export(), {}  # the caller keeps those arrays
        return columns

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
