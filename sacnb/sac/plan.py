"""A frozen choice of strategies. The default plan is the baseline; an optimization maps one plan to another."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sacnb.sac import steps
from sacnb.sac.acting import Acting
from sacnb.sac.clock import PhaseClock
from sacnb.sac.networks import Networks
from sacnb.sac.replay import Replay, RowReplay
from sacnb.sac.update import Update
from sacnb.workloads.workload import Workload


def available_cores() -> int:
    """Logical cores that this process may use, within a container's quota if it has one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join(Path("/sys/fs/cgroup", name).read_text(encoding="ascii") for name in files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(1, min(cores, quota // period))
    return cores


def mlagents_threads() -> int:
    """ML-Agents' rule: half the cores, from 1 to 4."""
    return max(1, min(available_cores() // 2, 4))


def leave_unwrapped(module: nn.Module, role: str, example: tuple) -> Callable[..., Any]:
    return module


@dataclass(frozen=True)
class Plan:
    threads: int = field(default_factory=mlagents_threads)
    interop_threads: int | None = None
    lanes: int = 1
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    replay: Callable[[Workload, int, "Plan"], Replay] = RowReplay
    shared_normalizer: bool = False
    sync_normalizers: Callable[[Networks], None] = steps.copy_normalizer
    # Each edit may swap modules inside the new networks, before anything is wrapped.
    edits: tuple[Callable[[Networks], None], ...] = ()
    q_passes: Callable[[Networks, Workload], steps.QPasses] = steps.four_q_passes
    # Gets a module, its role ("policy", "q" or "value") and example inputs; returns what to call instead.
    wrap: Callable[[nn.Module, str, tuple], Callable[..., Any]] = leave_unwrapped
    schedule: Callable[[Sequence[steps.Task]], list[Any]] = steps.run_in_order
    descend: Callable[[Sequence[steps.Objective], PhaseClock], None] = steps.descend_in_order
    adam: Callable[[steps.Group], steps.AdamStep] = steps.torch_adam
    soft_update: Callable[[list[Tensor], list[Tensor], float], None] = steps.blend_one_by_one
    update: Callable[..., Any] = Update
    acting: Callable[..., Any] = Acting
    parts: tuple[str, ...] = ()  # the optimizations applied, with recipes written out
    notes: tuple[str, ...] = ()

    def replace(self, note: str = "", **strategies: Any) -> "Plan":
        """A copy with other strategies, and perhaps something to tell the user."""
        return dataclasses.replace(self, **{"notes": self.notes + ((note,) if note else ()), **strategies})
