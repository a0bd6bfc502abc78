"""PPO stores advantages and returns for each trajectory, and a full buffer earns its epochs."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from sacnb.core.guard import Guard
from sacnb.core.recorder import Recorded, Recorder
from sacnb.core.state import LearnerState
from sacnb.core.storage import Replay
from sacnb.workloads.workload import Columns


def estimated_advantages(rewards: np.ndarray, values: np.ndarray, gamma: float, lambd: float) -> np.ndarray:
    """Generalized advantage estimation. `values` has one more entry, for what follows the last step."""
    surprises = rewards + gamma * values[1:] - values[:-1]
    decay = gamma * lambd
    from_the_end = accumulate(reversed(surprises.tolist()), lambda later, now: now + decay * later)
    return np.array(list(from_the_end), np.float32)[::-1]


class PpoRecorder(Recorder):
    needs_values = True

    def __init__(self, state: LearnerState, replay: Replay, guard: Guard) -> None:
        super().__init__(state, replay, guard)
        self.observations_per_step = 2 if self.workload.shared_critic else 1  # as the actor's, and as the critic's
        self.buffers = [replay]  # reward modules add one for their own columns
        self._advantages: list[np.ndarray] = []

    def store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        if not self._advantages:
            for buffer in self.buffers:
                buffer.clear()
        signals = self.workload.reward_signals
        advantages, old_values = np.empty((2, len(signals), len(columns["masks"])), np.float32)
        for trajectory, rows, rewards, values in recorded:
            for index, signal in enumerate(signals):
                if trajectory.ended and not trajectory.interrupted and signal.ends_with_episode:
                    values[index, -1] = 0
                own = estimated_advantages(rewards[index], values[index], signal.gamma, self.workload.lambd)
                advantages[index, rows], old_values[index, rows] = own, values[index, :-1]
        for index, signal in enumerate(signals):
            columns[f"old_values/{signal.name}"] = old_values[index]
            columns[f"returns/{signal.name}"] = advantages[index] + old_values[index]
        columns["advantages"] = advantages.mean(axis=0)
        for sequences in self.in_sequences(columns, recorded):
            self._advantages.append(sequences["advantages"])
            for buffer in self.buffers:
                buffer.add(sequences)

    @property
    def is_full(self) -> bool:
        return bool(self._advantages) and len(self.replay) > self.workload.buffer_size

    def take_updates(self) -> int:
        """The buffer stays for those updates, and the next trajectory starts a new one."""
        if not self.is_full:
            return 0
        advantages, self._advantages = np.concatenate(self._advantages), []
        self.replay.overwrite("advantages", (advantages - advantages.mean()) / (advantages.std() + 1e-10))
        return self.workload.num_epoch * (len(advantages) // self.workload.rows)
