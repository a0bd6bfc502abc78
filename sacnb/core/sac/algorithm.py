"""SAC's `Algorithm`: its recorder, networks and update, and the states that the equivalence check tests."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ..algorithm import Algorithm, Executor
from ..checkpoint import GAUSSIAN
from ..guard import Checkpoint
from ..networks import POLICY
from ..recorder import Recorded, Recorder, Trajectory
from ..rows import observations_in
from ..storage import WithReplacement
from ..workload import Columns, Workload
from .networks import COEFFICIENTS, SacNetworks
from .update import SacUpdate


class SacRecorder(Recorder):
    """A recorder that stores steps unchanged, and schedules one update per `steps_per_update` steps."""

    _owed = 0.0  # updates due; only newly stored steps count, so a resume causes no burst

    def ending(self, trajectory: Trajectory) -> tuple[Sequence[np.ndarray], bool]:
        """Return (final observation, done).

        An interrupted episode is not done. As in ML-Agents, it bootstraps from its last step's observation.
        """
        if trajectory.interrupted:
            return [values[-1] for values in observations_in(trajectory.columns)], False
        return super().ending(trajectory)

    def store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        replay = self.replay
        workload = self.workload
        for sequences in self.in_sequences(columns, recorded):
            replay.add(sequences)
        if len(replay) >= min(max(workload.rows, workload.buffer_init_steps), replay.capacity):
            self._owed += len(columns["masks"]) / workload.steps_per_update

    def take_updates(self) -> int:
        count, self._owed = divmod(self._owed, 1)
        return int(count)


# Log-sigma and mean: past the lower clamp with tanh saturated, near each epsilon, and past the upper clamp.
EXTREME_HEADS = ((-25.0, 10.0), (-16.0, 0.0), (-8.0, 0.0), (4.0, 0.0))


class Sac(Algorithm):
    """Soft actor-critic, as ML-Agents 1.1.0 computes it."""

    recorder = SacRecorder
    sampler = WithReplacement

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
        """Yield (checkpoint, rows) pairs until each of `EXTREME_HEADS` has been set on a continuous action."""
        size = workload.continuous
        for turn in range(math.ceil(len(EXTREME_HEADS) / size) if size else 1):
            policy = dict(start[POLICY])
            rows = make_rows(turn)
            if size:
                heads = [EXTREME_HEADS[(turn * size + axis) % len(EXTREME_HEADS)] for axis in range(size)]
                for head, biases in zip(("log_sigma", "mu"), zip(*heads, strict=True), strict=True):
                    name = f"{GAUSSIAN}.{head}"
                    policy[f"{name}.bias"] = torch.tensor(biases, device="cpu")
                    policy[f"{name}.weight"] = 0.1 * policy[f"{name}.weight"]
            rows["dones"][::4] = 1
            yield start | {POLICY: policy}, rows
