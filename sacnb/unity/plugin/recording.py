"""Record a trainer's trajectories in its learner, and report them as the stock trainer does."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from mlagents.trainers import trajectory as stock

from sacnb.core.aliases import NamedValues
from sacnb.core.learner import Learner
from sacnb.core.recorder import Recorded, Trajectory

from ..collector import Episode, stores_log_probs

MAX_WAITING = 32  # trajectories per batch; limited because recording copies their observations


class Collected:
    """A trajectory from sacnb's collector, with the attributes that ML-Agents' trainers and self-play read."""

    def __init__(self, trajectory: Trajectory, behavior_id: str, episode: Episode | None) -> None:
        self.trajectory = trajectory
        self.behavior_id = behavior_id
        self.done_reached = trajectory.ended
        self.interrupted = trajectory.interrupted
        self.all_group_dones_reached = episode is not None and episode.ended_with_group
        columns = trajectory.columns
        last_step = SimpleNamespace(reward=columns["reward"][-1], group_reward=columns["group_reward"][-1])
        self.steps = [last_step] * trajectory.length  # ML-Agents reads only the count and the last step


def as_columns(given: stock.Trajectory, learner: Learner) -> Trajectory:
    """Convert ML-Agents' trajectory, which has one object per step, to a trajectory of columns."""
    steps = stock.AgentExperience(*zip(*given.steps, strict=True))  # each field has the values of all steps
    workload = learner.workload
    rows: NamedValues = {f"obs/{index}": values for index, values in enumerate(zip(*steps.obs, strict=True))}
    rows["continuous_actions"] = [action.continuous for action in steps.action]
    rows["reward"] = steps.reward
    rows["group_reward"] = steps.group_reward
    rows["memories"] = [memory if workload.memory_size else () for memory in steps.memory]
    rows["action_masks"] = np.ones((len(given.steps), sum(workload.branches)))
    if steps.action_mask[0] is not None:
        rows["action_masks"] -= [np.concatenate(mask) for mask in steps.action_mask]
    if stores_log_probs(learner):
        continuous = [probs.continuous for probs in steps.action_probs]
        rows["log_probs"] = np.hstack([continuous, [probs.discrete for probs in steps.action_probs]])
    columns = {name: np.array(values, np.float32) for name, values in rows.items()}
    columns["discrete_actions"] = np.array([action.discrete for action in steps.action], np.int64)
    return Trajectory(given.agent_id, columns, given.next_obs, given.done_reached, given.interrupted)


class Recording:
    """The way of a trainer's trajectories into its learner. They are recorded in batches, which is faster."""

    value_statistic: str  # a format string that takes the reward signal's name

    def __init__(self, trainer: Any, learner: Learner) -> None:
        self.trainer = trainer
        self.recorder: Any = learner.recorder(trainer.guard)
        self.recorder.needs_values = True  # for the statistics
        self._waiting: list[Trajectory] = []

    def add(self, trajectory: Trajectory, is_last: bool) -> None:
        """Take a trajectory. `is_last` says that no other is queued."""
        self._waiting.append(trajectory)
        if is_last or len(self._waiting) >= MAX_WAITING:
            self.flush()

    def flush(self) -> None:
        """Record the trajectories that wait."""
        if trajectories := self._waiting:
            self._waiting = []
            for recorded in self.recorder.record(
                trajectories, self.trainer.is_training, self.trainer.should_still_train
            ):
                self.report(recorded)

    def report(self, recorded: Recorded) -> None:
        """Report a trajectory's rewards and value estimates."""
        trainer = self.trainer
        trajectory = recorded.trajectory
        agent = trajectory.agent
        trainer.collected_rewards["environment"][agent] += trajectory.columns["reward"].sum(dtype=np.float64)
        for index, (name, signal) in enumerate(trainer.optimizer.reward_signals.items()):
            trainer.collected_rewards[name][agent] += recorded.rewards[index].sum()
            statistic = self.value_statistic.format(signal.name.capitalize())
            trainer.stats_reporter.add_stat(statistic, recorded.values[index, :-1].mean())
        if trajectory.ended:
            trainer._update_end_episode_stats(agent, trainer.optimizer)
            for totals in trainer.collected_rewards.values():  # Unity never uses that id again
                del totals[agent]
