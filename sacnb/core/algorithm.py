"""An algorithm says what one update computes. It hands the work to an executor, which decides how.

All that an update reads and changes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn

from .batch import Batch
from .clock import PhaseClock
from .guard import Checkpoint
from .networks import Networks, Passes
from .recorder import Recorder
from .storage import Sampler
from .strategies import Group, Rate
from .workload import Columns, Workload

Module = TypeVar("Module", bound=nn.Module)
Output = TypeVar("Output")
LEARNING_RATE = "Policy/Learning Rate"
FINAL_LEARNING_RATE = 1e-10


class Executor(Protocol):
    """The strategies of a plan, bound to one learner's state."""

    def example(self) -> Batch:
        """Made-up rows, for strategies that need to see inputs."""

    def wrap(self, name: str, module: Module, role: str, example: tuple) -> Module:
        """What to call in place of a module."""

    def q_passes(self) -> Passes:
        """The passes that can be forked."""

    def later(self, phase: str, forward: Callable[[], Output], needs_grad: bool = True) -> Callable[[], Output]:
        """Queue a pass. Asking for the output of one runs all that are queued, perhaps side by side."""

    def phase(self, name: str) -> AbstractContextManager[None]: ...

    def descend(self, learning_rate: Rate, **losses: list[Tensor]) -> None:
        """Step each Adam, by its name, on the sum of its losses. The graphs of those must share nothing."""

    def update_targets(self) -> None:
        """Move each target network towards its source."""


class Update(Protocol):
    def __call__(self, batch: Batch, noise: Tensor, rates: Sequence[Rate]) -> list[Tensor]:
        """One update at the scheduled rates. It returns the statistics, and never waits for the device."""


class Algorithm(ABC):
    """The part of an algorithm that needs torch. Its `Description` loads it."""

    recorder: type[Recorder]  # how steps become its rows, and when they earn updates
    sampler: Callable[[np.random.Generator], Sampler]  # the order of its batches

    @abstractmethod
    def networks(self, workload: Workload, shared_normalizer: bool) -> Networks: ...

    @abstractmethod
    def update(self, workload: Workload, networks: Any, executor: Executor) -> Update:
        """`networks` are this algorithm's own."""

    def noise_size(self, workload: Workload) -> int:
        """How many standard normal values an update needs for each row."""
        return 0

    def for_environment(self, sampled: np.ndarray) -> np.ndarray:
        """The continuous actions that an environment gets."""
        return sampled

    def rates(self, workload: Workload, step: int) -> dict[str, float]:
        """The scheduled values by the names of their statistics, the learning rate first."""
        progress = step / max(workload.max_steps, 1)
        rate = scheduled(workload.learning_rate_schedule, workload.learning_rate, FINAL_LEARNING_RATE, progress)
        return {LEARNING_RATE: rate}

    def ordinary_state(self, start: Checkpoint, workload: Workload) -> Checkpoint:
        """For the check: `start` with the algorithm's own tensors set so that a mix-up among them shows."""
        return start

    def extreme_states(
        self, start: Checkpoint, workload: Workload, make_rows: Callable[[int], Columns]
    ) -> Iterator[tuple[Checkpoint, Columns]]:
        """For the check: states and rows that reach every clamp and epsilon of the losses."""
        yield start, make_rows(0)


def scheduled(schedule: str, initial: float, final: float, progress: float) -> float:
    return initial if schedule == "constant" else (initial - final) * (1 - min(progress, 1)) + final


@dataclass
class LearnerState:
    """Its tensors only ever change in place, so traces, flat buffers and CUDA graphs stay valid."""

    workload: Workload
    algorithm: Algorithm
    networks: Networks
    groups: list[Group]
    clock: PhaseClock
    global_step: int = 0  # environment steps: training advances it, and the schedules follow it

    @property
    def noise_size(self) -> int:
        return self.algorithm.noise_size(self.workload)

    @property
    def rates(self) -> dict[str, float]:
        return self.algorithm.rates(self.workload, self.global_step)

    @property
    def learning_rate(self) -> float:
        return self.rates[LEARNING_RATE]
