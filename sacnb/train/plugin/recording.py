"""Pass a trainer's trajectories to its learner's recorder. Those that arrive together are recorded as one batch."""

from typing import Any, NamedTuple

import numpy as np
from mlagents.trainers import trajectory as stock
from mlagents.trainers.buffer import BufferKey
from mlagents.trainers.trainer.rl_trainer import RLTrainer

from sacnb.core.learner import Learner
from sacnb.core.recorder import Recorded, Trajectory

from ..collector import Episode, stores_log_probs

MOST_WAITING = 32  # trajectories per batch; limited because recording copies their observations


class _Rewards(NamedTuple):
    reward: float
    group_reward: float


class Collected:
    """A trajectory from sacnb's collector, with the attributes that ML-Agents' trainers and self-play read."""

    def __init__(self, trajectory: Trajectory, behavior_id: str, episode: Episode | None) -> None:
        self.trajectory = trajectory
        self.behavior_id = behavior_id
        self.done_reached = trajectory.ended
        self.interrupted = trajectory.interrupted
        self.all_group_dones_reached = episode is not None and episode.ended_with_group

    @property
    def steps(self) -> "Collected":
        """The object itself, which supports the `len(steps)` and `steps[i].reward` that ML-Agents uses."""
        return self

    def __len__(self) -> int:
        return self.trajectory.length

    def __getitem__(self, step: int) -> _Rewards:
        return _Rewards(*(self.trajectory.columns[name][step] for name in _Rewards._fields))


def as_columns(given: stock.Trajectory, learner: Learner) -> Trajectory:
    """Convert ML-Agents' trajectory, which has one object per step, to a trajectory of columns."""
    steps = given.steps
    workload = learner.workload
    rows: dict[str, Any] = {f"obs/{index}": [step.obs[index] for step in steps] for index in range(len(given.next_obs))}
    rows["continuous_actions"] = [step.action.continuous for step in steps]
    rows["reward"] = [step.reward for step in steps]
    rows["group_reward"] = [step.group_reward for step in steps]
    rows["memories"] = [step.memory if workload.memory_size else () for step in steps]
    rows["action_masks"] = np.ones((len(steps), sum(workload.branches)))
    if steps[0].action_mask is not None:
        rows["action_masks"] -= [np.concatenate(step.action_mask) for step in steps]
    if stores_log_probs(learner):
        continuous = [step.action_probs.continuous for step in steps]
        rows["log_probs"] = np.concatenate([continuous, [step.action_probs.discrete for step in steps]], axis=1)
    columns = {name: np.array(values, np.float32) for name, values in rows.items()}
    columns["discrete_actions"] = np.array([step.action.discrete for step in steps], np.int64)
    return Trajectory(given.agent_id, columns, given.next_obs, given.done_reached, given.interrupted)


class RecordingTrainer(RLTrainer):
    """The trainer mixin that records trajectories. Without a learner, it passes them to the stock trainer."""

    learner: Learner | None = None
    recorder: Any
    value_statistic: str  # a format string that takes the reward signal's name

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: list[Trajectory] = []

    def end_episode(self) -> None:
        super().end_episode()
        if self.learner:
            self.recorder.forget_agents()

    def _process_trajectory(self, given: stock.Trajectory | Collected) -> None:
        if self.learner is None:
            if not isinstance(given, Collected):  # else it was queued before a new team forced the fallback
                super()._process_trajectory(given)
            return
        trajectory = given.trajectory if isinstance(given, Collected) else as_columns(given, self.learner)
        if self._step <= self.get_max_steps < self._step + trajectory.length:
            self._record_waiting()  # nothing is stored once the step count passes max_steps
        RLTrainer._process_trajectory(self, given)  # summaries, checkpoints and the step count
        self._warn_if_group_reward({BufferKey.GROUP_REWARD: trajectory.columns["group_reward"]})
        self._waiting.append(trajectory)
        if len(self._waiting) >= MOST_WAITING or all(queue.empty() for queue in self.trajectory_queues):
            self._record_waiting()

    def _write_summary(self, step: int) -> None:
        self._record_waiting()
        super()._write_summary(step)

    def _record_waiting(self) -> None:
        if self._waiting:
            trajectories = self._waiting
            self._waiting = []
            for recorded in self.recorder.record(trajectories, self.is_training, self.should_still_train):
                self._report_trajectory(recorded)

    def _report_trajectory(self, recorded: Recorded) -> None:
        """Report a trajectory's rewards and value estimates, as the stock trainer does."""
        trajectory = recorded.trajectory
        agent = recorded.trajectory.agent
        self.collected_rewards["environment"][agent] += trajectory.columns["reward"].sum(dtype=np.float64)
        for index, (name, signal) in enumerate(self.optimizer.reward_signals.items()):
            self.collected_rewards[name][agent] += recorded.rewards[index].sum()
            statistic = self.value_statistic.format(signal.name.capitalize())
            self._stats_reporter.add_stat(statistic, recorded.values[index, :-1].mean())
        if trajectory.ended:
            self._update_end_episode_stats(agent, self.optimizer)
            for totals in self.collected_rewards.values():  # Unity never uses that id again
                del totals[agent]
