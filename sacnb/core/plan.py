"""A frozen choice of strategies. The default plan is the baseline; an optimization maps one plan to another."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sacnb import markup
from sacnb.algorithms.sac.networks import Networks
from sacnb.algorithms.sac.update import Update
from sacnb.core import strategies as steps
from sacnb.core.action import Acting
from sacnb.core.clock import PhaseClock
from sacnb.core.storage import Replay, RowReplay
from sacnb.text import plain_table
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


DECIDES = {
    "threads": "threads inside an operator",
    "interop_threads": "threads that run forks",
    "lanes": "pieces of work side by side",
    "dtype": "the precision",
    "device": "where it computes",
    "replay": "how transitions are stored and sampled",
    "shared_normalizer": "whether the networks share one normalizer",
    "sync_normalizers": "how the critics get the normalizer",
    "edits": "changes to the new networks",
    "q_passes": "which Q passes run",
    "wrap": "what runs in place of a network",
    "schedule": "how independent forward passes run",
    "descend": "how gradients are taken and applied",
    "adam": "the optimizer's step",
    "soft_update": "how the target follows V",
    "update": "what runs the whole update",
    "acting": "what chooses actions",
}


def _named(strategy: object) -> str:
    if isinstance(strategy, tuple):
        return ", ".join(map(_named, strategy)) or "none"
    if isinstance(strategy, partial):
        arguments = [*map(_named, strategy.args), *(f"{name}={value}" for name, value in strategy.keywords.items())]
        return f"{_named(strategy.func)}({', '.join(arguments)})"
    return str(getattr(strategy, "__name__", strategy)).lstrip("_")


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

    def differences(self) -> list[tuple[str, str, str, str]]:
        """For each strategy that is not the baseline's: its name, what it decides, the baseline's and this one."""
        baseline = Plan()
        return [
            (name, decides, _named(getattr(baseline, name)), _named(getattr(self, name)))
            for name, decides in DECIDES.items()
            if getattr(self, name) != getattr(baseline, name)
        ]

    def _shown(self, sentence: Callable[[str], str], table: Callable[[list[Any]], str]) -> list[str]:
        rows = [("strategy", "decides", "baseline", "this plan"), *self.differences()]
        body = table(rows) if rows[1:] else sentence("This plan is the baseline: no strategy differs.")
        return [body, *map(sentence, self.notes)]

    def __str__(self) -> str:
        return "\n".join(self._shown(str, plain_table))

    def _repr_html_(self) -> str:
        return markup.styled(*self._shown(markup.paragraph, partial(markup.table, kind="words")))
