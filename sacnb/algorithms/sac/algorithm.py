"""SAC as the rest of sacnb sees it."""

import math
from collections.abc import Callable, Iterator

import torch

from sacnb.algorithms.sac.networks import COEFFICIENTS, SacNetworks
from sacnb.algorithms.sac.recorder import SacRecorder
from sacnb.algorithms.sac.update import SacUpdate
from sacnb.core.algorithm import Algorithm, Checkpoint, Executor
from sacnb.core.networks import POLICY
from sacnb.core.sampling import WithReplacement
from sacnb.nets.names import GAUSSIAN
from sacnb.workloads.workload import Columns, Workload

# Log-sigma and mean: past the lower clamp with tanh saturated, near each epsilon, and past the upper clamp.
EXTREME_HEADS = ((-25.0, 10.0), (-16.0, 0.0), (-8.0, 0.0), (4.0, 0.0))


class Sac(Algorithm):
    recorder, sampler = SacRecorder, WithReplacement

    def noise_size(self, workload: Workload) -> int:
        return workload.continuous

    def networks(self, workload: Workload, shared_normalizer: bool) -> SacNetworks:
        return SacNetworks(workload, shared_normalizer)

    def update(self, workload: Workload, networks: SacNetworks, executor: Executor) -> SacUpdate:
        return SacUpdate(workload, networks, executor)

    def ordinary_state(self, start: Checkpoint, workload: Workload) -> Checkpoint:
        coefficients = {
            "log_discrete": torch.linspace(-0.6, -1.5, len(workload.branches), device="cpu"),
            "log_continuous": torch.tensor([-0.2], device="cpu"),
        }
        return start | {COEFFICIENTS: coefficients}

    def extreme_states(
        self, start: Checkpoint, workload: Workload, make_rows: Callable[[int], Columns]
    ) -> Iterator[tuple[Checkpoint, Columns]]:
        """Each continuous action takes one of the extreme heads, in as many turns as it takes to use them all."""
        size = workload.continuous
        for turn in range(math.ceil(len(EXTREME_HEADS) / size) if size else 1):
            policy, rows = dict(start[POLICY]), make_rows(turn)
            if size:
                heads = [EXTREME_HEADS[(turn * size + axis) % len(EXTREME_HEADS)] for axis in range(size)]
                for head, biases in zip(("log_sigma", "mu"), zip(*heads, strict=True), strict=True):
                    name = f"{GAUSSIAN}.{head}"
                    policy[f"{name}.bias"] = torch.tensor(biases, device="cpu")
                    policy[f"{name}.weight"] = 0.1 * policy[f"{name}.weight"]
            rows["dones"][::4] = 1
            yield start | {POLICY: policy}, rows
