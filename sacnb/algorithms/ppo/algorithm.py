"""PPO as the rest of sacnb sees it."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from sacnb.algorithms.ppo.extremes import LOG_SIGMAS, extreme_state
from sacnb.algorithms.ppo.networks import PpoNetworks
from sacnb.algorithms.ppo.recorder import PpoRecorder
from sacnb.algorithms.ppo.update import PpoUpdate
from sacnb.core.algorithm import Algorithm, Checkpoint, Executor, scheduled
from sacnb.core.networks import POLICY
from sacnb.core.sampling import InEpochs
from sacnb.nets.names import GAUSSIAN
from sacnb.workloads.workload import Columns, Workload

FINAL_EPSILON, FINAL_BETA = 0.1, 1e-5
ACTION_LIMIT = 3


class Ppo(Algorithm):
    recorder, sampler = PpoRecorder, InEpochs

    def for_environment(self, sampled: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(sampled, -ACTION_LIMIT), ACTION_LIMIT) / ACTION_LIMIT  # `clip` is slower

    def networks(self, workload: Workload, shared_normalizer: bool) -> PpoNetworks:
        return PpoNetworks(workload, shared_normalizer)

    def update(self, workload: Workload, networks: PpoNetworks, executor: Executor) -> PpoUpdate:
        return PpoUpdate(workload, networks, executor)

    def rates(self, workload: Workload, step: int) -> dict[str, float]:
        progress = step / max(workload.max_steps, 1)
        return super().rates(workload, step) | {
            "Policy/Epsilon": scheduled(workload.epsilon_schedule, workload.epsilon, FINAL_EPSILON, progress),
            "Policy/Beta": scheduled(workload.beta_schedule, workload.beta, FINAL_BETA, progress),
        }

    def ordinary_state(self, start: Checkpoint, workload: Workload) -> Checkpoint:
        log_sigma = {f"{GAUSSIAN}.log_sigma": torch.linspace(-0.2, 0.1, workload.continuous, device="cpu")[None]}
        return start | {POLICY: start[POLICY] | log_sigma} if workload.continuous else start

    def extreme_states(
        self, start: Checkpoint, workload: Workload, make_rows: Callable[[int], Columns]
    ) -> Iterator[tuple[Checkpoint, Columns]]:
        """The last has no advantages, which leaves the entropy's gradient alone in the actor."""
        turns = math.ceil(len(LOG_SIGMAS) / workload.continuous) if workload.continuous else 1
        for turn in range(turns):
            yield extreme_state(start, workload, make_rows(turn), turn)
        state, rows = extreme_state(start, workload, make_rows(turns), 0)
        yield state, rows | {"advantages": np.zeros_like(rows["advantages"])}
