"""All that an update reads and changes."""

from dataclasses import dataclass

from sacnb.core.algorithm import LEARNING_RATE, Algorithm
from sacnb.core.clock import PhaseClock
from sacnb.core.networks import Networks
from sacnb.core.strategies import Group
from sacnb.workloads.workload import Workload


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
