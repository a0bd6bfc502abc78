"""The base class of an algorithm, and the state that its update changes.

An algorithm defines what one update computes. An executor (`torch_engine.py`) decides how the work runs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from .aliases import Array, Columns, NamedFloats
from .batch import Batch
from .clock import PhaseClock
from .guard import Checkpoint
from .networks import Networks
from .recorder import Recorder
from .storage import Sampler
from .strategies import Group, Rate
from .workload import Workload

LEARNING_RATE = "Policy/Learning Rate"
FINAL_LEARNING_RATE = 1e-10

# update(batch, noise, scheduled rates) -> statistics. It never waits for the device.
Update = Callable[[Batch, Tensor, Sequence[Rate]], list[Tensor]]
MakeRows = Callable[[int], Columns]  # from a seed to a batch's rows
Case = tuple[Checkpoint, Columns]  # a state for the check, and the rows to update on


class Algorithm:
    """The part of an algorithm that needs torch. `Description.load` returns an instance."""

    recorder: type[Recorder]  # turns trajectories into rows, and decides when updates are due
    sampler = Sampler  # chooses the rows of each batch
    networks: Callable[[Workload, bool], Networks]  # the second argument: whether they share one normalizer
    update: Callable[..., Update]  # takes the workload, what `networks` returned, and a `TorchExecutor`

    def noise_size(self, workload: Workload) -> int:
        """Return the number of standard normal values that an update needs per row."""
        return 0

    def for_environment(self, sampled: Array) -> Array:
        """Convert sampled continuous actions to the values sent to the environment."""
        return sampled

    def rates(self, workload: Workload, progress: float) -> NamedFloats:
        """Return the scheduled values by statistic name, learning rate first. `progress` runs from 0 to 1."""
        rate = scheduled(workload.learning_rate_schedule, workload.learning_rate, FINAL_LEARNING_RATE, progress)
        return {LEARNING_RATE: rate}

    def ordinary_state(self, start: Checkpoint, workload: Workload) -> Checkpoint:
        """Return `start` with distinct values in the algorithm-specific tensors, so the check detects a mix-up."""
        return start

    def sections_without_gradient(self, workload: Workload) -> list[str]:
        """Return the checkpoint sections whose gradient is only rounding. The check tests just their Adam step."""
        return []

    def extreme_states(self, start: Checkpoint, workload: Workload, make_rows: MakeRows) -> Iterator[Case]:
        """Yield cases for the check that reach every clamp and epsilon in the losses."""
        yield start, make_rows(0)


def scheduled(schedule: str, initial: float, final: float, progress: float) -> float:
    """Return the value of a constant or linear schedule at `progress`, which runs from 0 to 1."""
    return initial if schedule == "constant" else (initial - final) * (1 - progress) + final


@dataclass
class LearnerState:
    """Everything that an update reads and changes.

    The tensors only change in place, so traces, flat buffers and CUDA graphs stay valid.
    """

    workload: Workload
    algorithm: Algorithm
    networks: Networks
    groups: list[Group]
    clock: PhaseClock
    global_step: int = 0  # environment steps: training advances it, and the schedules follow it
    _rates: dict[int, NamedFloats] = field(default_factory=dict, init=False)  # of one step

    @property
    def noise_size(self) -> int:
        return self.algorithm.noise_size(self.workload)

    @property
    def rates(self) -> NamedFloats:
        step = self.global_step
        if (rates := self._rates.get(step)) is None:
            rates = self.algorithm.rates(self.workload, min(step / max(self.workload.max_steps, 1), 1))
            self._rates = {step: rates}
        return rates
