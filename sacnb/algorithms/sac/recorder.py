"""SAC stores each step as it is, and every few steps earn an update."""

from collections.abc import Sequence

import numpy as np

from sacnb.core.recorder import Recorded, Recorder, Trajectory
from sacnb.workloads.columns import observations_in
from sacnb.workloads.workload import Columns


class SacRecorder(Recorder):
    _owed = 0.0  # updates; only steps stored here earn them, so a resume brings no burst

    def ending(self, trajectory: Trajectory) -> tuple[Sequence[np.ndarray], bool]:
        """An interrupted episode is not done, and as in ML-Agents it bootstraps from its own last observation."""
        if trajectory.interrupted:
            return [values[-1] for values in observations_in(trajectory.columns)], False
        return super().ending(trajectory)

    def store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        replay, workload = self.replay, self.workload
        for sequences in self.in_sequences(columns, recorded):
            replay.add(sequences)
        if len(replay) >= min(max(workload.rows, workload.buffer_init_steps), replay.capacity):
            self._owed += len(columns["masks"]) / workload.steps_per_update

    def take_updates(self) -> int:
        count, self._owed = divmod(self._owed, 1)
        return int(count)
