"""What an engine gives a learner: the means to update and to act.

A frozen choice of strategies. The default plan is the baseline; an optimization maps one plan to another.
"""

import dataclasses
import html
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import strategies
from .algorithm import LearnerState
from .batch import Batch
from .clock import PhaseClock
from .networks import Networks, Passes
from .storage import Replay, RowReplay
from .text import plain_table
from .threads import mlagents_threads
from .workload import Workload

Statistics = list[list[float]]  # for each update, the values that `Description.statistics` names


# From observations, action masks, memories and noise to continuous actions, next memories, sigma and probabilities.
Act = Callable[[Sequence[np.ndarray], np.ndarray, np.ndarray, np.ndarray], Sequence[np.ndarray]]


class Runner(ABC):
    clock: PhaseClock
    wrapped: Mapping[str, object] = {}  # what runs in place of each network, by name

    @abstractmethod
    def learn(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> Statistics: ...

    def learn_from(
        self, replay: Replay, starts: np.ndarray, noise: np.ndarray, learning_rate: float, updates: int
    ) -> Statistics:
        """The same on stored sequences, which an engine may read without making a batch."""
        with self.clock("sampling"):
            sample = replay.read(starts)
        with self.clock("conversion"):
            batch = replay.to_batch(sample)
            noise_tensor = torch.as_tensor(noise, dtype=replay.dtype, device=replay.device)
        return self.learn(batch, noise_tensor, learning_rate, updates)

    @abstractmethod
    def act(
        self, obs: Sequence[np.ndarray], action_masks: np.ndarray, memories: np.ndarray, noise: np.ndarray
    ) -> Sequence[np.ndarray]: ...


class Engine(ABC):
    """A way to compute any algorithm's update."""

    name: str
    honours: Collection[str]  # the strategies that have an effect under it; a plan that changes another is refused

    @abstractmethod
    def start(self, state: LearnerState, plan: "Plan") -> Runner: ...

    def self_test(self, workload: Workload, plan: "Plan") -> None:  # noqa: B027
        """Raise if the engine cannot load or compute correctly on this machine."""


def engines_acting(learner: Any) -> Act:
    return learner.runner.act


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
    "q_passes": "which Q passes run (for PPO, which of the actor and critic)",
    "wrap": "what runs in place of a network",
    "schedule": "how independent forward passes run",
    "descend": "how gradients are taken and applied",
    "adam": "the optimizer's step",
    "soft_update": "how the target follows V",
    "lean_acting": "whether acting skips the log-probabilities",
    "tiles": "whether native multiplies in its own tiles, not with a BLAS",
    "engine": "what computes the update and the actions",
    "acting": "what is called for actions",
}


class Caution(str):
    """A note that is also given as a warning when the learner is built."""


def _named(strategy: object) -> str:
    if isinstance(strategy, tuple):
        return ", ".join(map(_named, strategy)) or "none"
    if isinstance(strategy, partial):
        arguments = [*map(_named, strategy.args), *(f"{name}={value}" for name, value in strategy.keywords.items())]
        return f"{_named(strategy.func)}({', '.join(arguments)})"
    return str(getattr(strategy, "__name__", getattr(strategy, "name", strategy))).lstrip("_")


@dataclass(frozen=True)
class Plan:
    threads: int = field(default_factory=mlagents_threads)
    interop_threads: int | None = None
    lanes: int = 1
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    replay: Callable[[Workload, int, "Plan"], Replay] = RowReplay
    shared_normalizer: bool = False
    sync_normalizers: Callable[[Networks], None] = strategies.copy_normalizer
    # Each edit may swap modules inside the new networks, before anything is wrapped.
    edits: tuple[Callable[[Networks], None], ...] = ()
    q_passes: Callable[[Networks, Workload], Passes] = strategies.stock_passes
    # Gets a module, its role ("policy", "q" or "value") and example inputs; returns what to call instead.
    wrap: Callable[[nn.Module, str, tuple], nn.Module] = strategies.leave_unwrapped
    schedule: Callable[[Sequence[strategies.Task]], list[Any]] = strategies.run_in_order
    descend: Callable[[Sequence[strategies.Objective], PhaseClock], None] = strategies.descend_in_order
    adam: Callable[[strategies.Group], strategies.AdamStep] = strategies.torch_adam
    soft_update: Callable[[list[Tensor], list[Tensor], float], None] = strategies.blend_one_by_one
    # It gets the whole learner, so that a user's function can put anything around the engine's acting.
    acting: Callable[[Any], Act] = engines_acting
    parts: tuple[str, ...] = ()  # the optimizations applied, with recipes written out
    notes: tuple[str, ...] = ()
    lean_acting: bool = False
    engine: Engine | None = None  # none: torch's operators, one by one
    threads_are_chosen: bool = False  # by the user, so that no optimization picks another count
    tiles: bool = False

    def replace(self, note: str = "", **changes: Any) -> "Plan":
        """A copy with other strategies, and perhaps something to tell the user."""
        if note:
            changes.setdefault("notes", (*self.notes, note))
        return dataclasses.replace(self, **changes)

    def differences(self) -> list[tuple[str, str, str, str]]:
        """For each strategy that is not the baseline's: its name, what it decides, the baseline's and this one."""
        baseline = Plan()
        return [
            (name, decides, _named(getattr(baseline, name)), _named(getattr(self, name)))
            for name, decides in DECIDES.items()
            if getattr(self, name) != getattr(baseline, name)
        ]

    def __str__(self) -> str:
        rows = [("strategy", "decides", "baseline", "this plan"), *self.differences()]
        body = plain_table(rows) if rows[1:] else "This plan is the baseline: no strategy differs."
        return "\n".join([body, *self.notes])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre">{html.escape(str(self))}</pre>'


def unused_strategies(workload: Workload) -> tuple[str, ...]:
    """Return the strategies that this workload's update never calls."""
    return () if workload.algorithm.work(workload).has_target else ("soft_update",)
