"""A frozen choice of strategies. The default plan is the baseline; an optimization maps one plan to another."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sacnb import markup
from sacnb.core import strategies
from sacnb.core.clock import PhaseClock
from sacnb.core.networks import Networks, Passes
from sacnb.core.runner import Act, Learn, Runner
from sacnb.core.state import LearnerState
from sacnb.core.storage import Replay, RowReplay
from sacnb.core.threads import mlagents_threads
from sacnb.text import plain_table
from sacnb.workloads.workload import Workload


class Engine(Protocol):
    """A way to compute any algorithm's update."""

    @property
    def name(self) -> str: ...

    @property
    def honours(self) -> Collection[str]:
        """The strategies that have an effect under it. A plan that changes another one is refused."""

    def start(self, state: LearnerState, plan: "Plan") -> Runner: ...


class Started(Protocol):
    """A learner whose engine has started."""

    runner: Runner


def engines_update(learner: Started) -> Learn:
    return learner.runner.learn


def engines_acting(learner: Started) -> Act:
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
    "update": "what is called for an update",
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
    # These two get the whole learner, so that a user's function can put anything around the engine's.
    update: Callable[[Started], Learn] = engines_update
    acting: Callable[[Started], Act] = engines_acting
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

    def _shown(self, sentence: Callable[[str], str], table: Callable[[list[Any]], str]) -> list[str]:
        rows = [("strategy", "decides", "baseline", "this plan"), *self.differences()]
        body = table(rows) if rows[1:] else sentence("This plan is the baseline: no strategy differs.")
        return [body, *map(sentence, self.notes)]

    def __str__(self) -> str:
        return "\n".join(self._shown(str, plain_table))

    def _repr_html_(self) -> str:
        return markup.styled(*self._shown(markup.paragraph, partial(markup.table, kind="words")))


def unused_strategies(workload: Workload) -> tuple[str, ...]:
    """Return the strategies that this workload's update never calls."""
    return () if workload.algorithm.work(workload).has_target else ("soft_update",)
