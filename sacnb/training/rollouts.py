"""PPO's buffer: advantages and returns for each segment, and epochs once it is full."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from sacnb.core.batch import transition_shapes
from sacnb.core.plan import Plan
from sacnb.core.storage import TensorReplay
from sacnb.learner import Learner
from sacnb.optimizations.images import CompactReplay
from sacnb.training.experience import Recorded, Recorder, ReplayRecorder, Segment
from sacnb.training.guard import Guard
from sacnb.workloads.workload import Columns, Workload

UNBOUNDED = 10**15  # a rollout overshoots buffer_size by whole segments, and storage grows only as it fills


def estimated_advantages(rewards: np.ndarray, values: np.ndarray, gamma: float, lambd: float) -> np.ndarray:
    """Generalized advantage estimation. `values` has one more entry, for what follows the last step."""
    surprises, decay = (rewards + gamma * values[1:] - values[:-1]).tolist(), gamma * lambd
    return np.array([*accumulate(reversed(surprises), lambda later, now: now + decay * later)], np.float32)[::-1]


class RolloutRecorder(Recorder):
    def __init__(self, learner: Learner, guard: Guard) -> None:
        super().__init__(learner, guard)
        self.observations_per_step = 2 if self.workload.shared_critic else 1  # as the actor's, and as the critic's
        self._advantages: list[np.ndarray] = []
        storage = CompactReplay if self.workload.has_images else TensorReplay
        self.transitions = storage(self.workload, UNBOUNDED, Plan(), transition_shapes(self.workload))  # for modules

    def _ending(self, segment: Segment) -> tuple[Sequence[np.ndarray], bool]:
        return segment.final_obs, segment.ended

    def _store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        if not self._advantages:
            self.learner.replay.clear()
            self.transitions.clear()
        signals = self.workload.reward_signals
        advantages, old_values = np.empty((2, len(signals), len(columns["masks"])), np.float32)
        for segment, rows, rewards, values in recorded:
            for index, signal in enumerate(signals):
                if segment.ended and not segment.interrupted and signal.ends_with_episode:
                    values[index, -1] = 0
                own = estimated_advantages(rewards[index], values[index], signal.gamma, self.workload.lambd)
                advantages[index, rows], old_values[index, rows] = own, values[index, :-1]
        for index, signal in enumerate(signals):
            columns[f"old_values/{signal.name}"] = old_values[index]
            columns[f"returns/{signal.name}"] = advantages[index] + old_values[index]
        for sequences in self._padded(columns | {"advantages": advantages.mean(axis=0)}, recorded):
            self.learner.replay.add(sequences)
            self._advantages.append(sequences["advantages"])
            if self.intrinsic_rewards:
                self.transitions.add(sequences)

    @property
    def is_full(self) -> bool:
        return bool(self._advantages) and len(self.learner.replay) > self.workload.buffer_size

    def take_updates(self) -> int:
        """The buffer stays for those updates, and the next segment starts a new one."""
        if not self.is_full:
            return 0
        advantages, self._advantages = np.concatenate(self._advantages), []
        self.learner.replay.overwrite("advantages", (advantages - advantages.mean()) / (advantages.std() + 1e-10))
        return self.workload.num_epoch * (len(advantages) // self.workload.rows)


def recorder_for(learner: Learner, guard: Guard) -> ReplayRecorder | RolloutRecorder:
    return (RolloutRecorder if learner.workload.is_on_policy else ReplayRecorder)(learner, guard)


def capacity_for(workload: Workload, steps: int) -> int:
    """The rows that a learner's buffer must be able to hold in a run of this length."""
    most = min(workload.buffer_size, steps * workload.steps_per_sequence)
    return UNBOUNDED if workload.is_on_policy else max(workload.rows, most)
