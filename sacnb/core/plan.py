"""The plan, a frozen choice of strategies, and the interfaces of the engines that run one."""

import dataclasses
import html
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from . import strategies
from .algorithm import LearnerState
from .aliases import Array, Arrays, Names
from .batch import Batch
from .clock import PhaseClock
from .layers import Tensors
from .networks import Networks, Passes
from .storage import Replay, RowReplay
from .text import plain_table
from .threads import mlagents_threads
from .workload import Workload

Statistics = list[list[float]]  # for each update, the values that `Description.statistics` names


# act(obs, action_masks, memories, noise) -> (continuous actions, next memories, sigma, probabilities)
Act = Callable[[Arrays, Array, Array, Array], Arrays]

Capture = Callable[[fx.GraphModule], Callable[[], Any]]

DECIDES = {
    "threads": "threads inside an operator",
    "interop_threads": "threads that run forks",
    "lanes": "threads that share one update",
    "dtype": "the precision",
    "device": "where it computes",
    "replay": "how transitions are stored and sampled",
    "shared_normalizer": "whether the networks share one normalizer",
    "sync_normalizers": "how the critics get the normalizer",
    "edits": "changes to the new networks",
    "q_passes": "which Q passes run (for PPO, which of the actor and critic)",
    "wrap": "what runs in place of a network",
    "schedule": "how independent forward passes run",
    "losses": "how the losses are computed",
    "descend": "how gradients are taken and applied",
    "adam": "the optimizer's step",
    "soft_update": "the target network's update",
    "capture": "what runs in place of the whole update",
    "lean_acting": "whether acting skips the log-probabilities",
    "tiles": "whether native multiplies in its own tiles, not with a BLAS",
    "engine": "what computes the update and the actions",
    "acting": "what is called for actions",
}


class Runner(ABC):
    """An engine's update and acting code, bound to one learner's state."""

    clock: PhaseClock

    def stand_ins(self) -> Mapping[str, object]:
        """Return what runs in place of each network, or of the whole update, by name."""
        return {}

    @abstractmethod
    def learn(self, batch: Batch, noise: Tensor, updates: int) -> Statistics:
        """Split `batch` and `noise` into `updates` equal parts, update on each, and return each update's statistics."""

    def learn_from(self, replay: Replay, starts: Array, noise: Array, updates: int) -> Statistics:
        """Run `learn` on the stored sequences at rows `starts`. An override may skip building a batch."""
        with self.clock("sampling"):
            sample = replay.read(starts)
        with self.clock("conversion"):
            batch = replay.to_batch(sample)
            noise_tensor = torch.as_tensor(noise, dtype=replay.dtype, device=replay.device)
        return self.learn(batch, noise_tensor, updates)

    @abstractmethod
    def act(self, obs: Arrays, action_masks: Array, memories: Array, noise: Array) -> Arrays:
        """Return the continuous actions, the next memories, sigma and the discrete probabilities."""

    def values(self, normalized: Arrays) -> Array | None:
        """Return V without an LSTM, shaped (signals, rows), or None to leave that to the torch networks."""
        return None


class Engine(ABC):
    """A backend that computes an algorithm's update and actions."""

    name: str
    honours: Collection[str]  # the strategies that it supports; a plan that changes any other is refused

    @abstractmethod
    def start(self, state: LearnerState, plan: "Plan") -> Runner: ...

    def self_test(self, workload: Workload, plan: "Plan") -> None:  # noqa: B027
        """Raise if the engine cannot load or compute correctly on this machine."""


def default_acting(learner: Any) -> Act:
    """Return the runner's `act` method. This is the default `acting` strategy."""
    return learner.runner.act


class Caution(str):
    """A note that is also issued as a warning when the learner is built."""


class Fallback(Caution):
    """A caution that a recipe's first choice has failed."""


class UpdateNote(str):
    """A note about the update alone, which a timing of acting leaves out."""


class UpdateCaution(Caution, UpdateNote):
    """A caution about the update alone."""


def _named(strategy: object) -> str:
    """Return a short display name for a strategy or a setting's value."""
    if isinstance(strategy, tuple):
        return ", ".join(map(_named, strategy)) or "none"
    if isinstance(strategy, partial):
        arguments = [*map(_named, strategy.args), *(f"{name}={value}" for name, value in strategy.keywords.items())]
        return f"{_named(strategy.func)}({', '.join(arguments)})"
    return str(getattr(strategy, "__name__", getattr(strategy, "name", strategy))).lstrip("_")


@dataclass(frozen=True)
class Plan:
    """A frozen choice of strategies for a learner. `Plan()` is the baseline; an optimization maps one plan to another.

    Printing a plan shows how it differs from the baseline.

    Args:
        threads: torch's intra-op thread count. The default follows ML-Agents' rule.
        interop_threads: torch's inter-op thread count, for forks. None leaves it unchanged.
        lanes: The number of pieces of work that run in parallel.
        dtype: The floating-point type.
        device: The torch device.
        replay: The buffer's class, called with the workload, the capacity and the plan.
        shared_normalizer: Whether all networks share one normalizer.
        sync_normalizers: Copies the actor's normalizer to the critics before each update.
        edits: Functions that may swap modules in the new networks, before anything is wrapped.
        q_passes: Returns the forkable passes: SAC's Q passes, or PPO's actor and critic.
        wrap: Takes a module, its role ("policy", "q" or "value") and example inputs; returns what to call instead.
        schedule: Runs independent forward passes, and returns their outputs in order.
        descend: Computes and applies the gradients of the objectives.
        adam: Builds the Adam step for a group of parameters.
        soft_update: Moves target parameters towards their sources by `tau`.
        acting: Takes the learner and returns the function that computes actions, so it can wrap the engine's.
        parts: The names of the applied optimizations, with recipes expanded.
        notes: Messages for the user.
        lean_acting: Whether acting skips the log-probabilities.
        engine: The backend. None runs torch's operators one by one.
        threads_are_chosen: Whether the user set `threads`, so that no optimization changes it.
        tiles: Whether `native` multiplies matrices with its tiled kernels instead of a BLAS.
        losses: Takes the algorithm's loss function and its inputs as keywords, and returns the losses.
        capture: Takes the whole update as an FX graph, and returns the function to call in its place.
        exact: False if the plan changes the numbers on purpose.

    Example:
        plan = sacnb.Plan().replace(threads=1, lean_acting=True)
        learner = sacnb.build(sacnb.load_workload("3DBall"), plan)
    """

    threads: int = field(default_factory=mlagents_threads)
    interop_threads: int | None = None
    lanes: int = 1
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    replay: Callable[[Workload, int, "Plan"], Replay] = RowReplay
    shared_normalizer: bool = False
    sync_normalizers: Callable[[Networks], None] = strategies.copy_normalizer
    edits: tuple[Callable[[Networks], None], ...] = ()
    q_passes: Callable[[Networks], Passes] = strategies.stock_passes
    wrap: Callable[[nn.Module, str, tuple], nn.Module] = strategies.leave_unwrapped
    schedule: Callable[[Sequence[strategies.Task]], list[Any]] = strategies.run_in_order
    descend: Callable[[Sequence[strategies.Objective], PhaseClock], None] = strategies.descend_in_order
    adam: Callable[[strategies.Group], strategies.AdamStep] = strategies.torch_adam
    soft_update: Callable[[Tensors, Tensors, float], None] = strategies.blend_one_by_one
    acting: Callable[[Any], Act] = default_acting
    parts: Names = ()
    notes: Names = ()
    lean_acting: bool = False
    engine: Engine | None = None
    threads_are_chosen: bool = False
    tiles: bool = False
    losses: Callable[..., Any] = strategies.stock_losses
    capture: Capture | None = None
    exact: bool = True

    def replace(self, note: str = "", **changes: Any) -> "Plan":
        """Return a copy with the given fields changed, and with `note`, if any, added to the notes."""
        if note:
            changes.setdefault("notes", (*self.notes, note))
        return dataclasses.replace(self, **changes)

    def changes_from(self, other: "Plan") -> list[str]:
        """Return the names of the strategies in which the two plans differ."""
        return [name for name in DECIDES if getattr(self, name) != getattr(other, name)]

    def differences(self) -> list[Names]:
        """Return (name, purpose, baseline value, this value) for each strategy that differs from the baseline."""
        baseline = Plan()
        return [
            (name, DECIDES[name], _named(getattr(baseline, name)), _named(getattr(self, name)))
            for name in self.changes_from(baseline)
        ]

    def __str__(self) -> str:
        rows = [("strategy", "decides", "baseline", "this plan"), *self.differences()]
        body = plain_table(rows) if rows[1:] else "This plan is the baseline: no strategy differs."
        return "\n".join([body, *self.notes])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre">{html.escape(str(self))}</pre>'


def unused_strategies(workload: Workload) -> Names:
    """Return the strategies that this workload's update never calls."""
    return () if workload.work.has_target else ("soft_update",)
