"""ML-Agents' SAC trainer with sacnb's replay buffer, update and acting."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents.trainers.trainer.rl_trainer import RLTrainer
from mlagents.trainers.trajectory import Trajectory
from mlagents_envs.timers import hierarchical_timer

from sacnb.algorithms.sac.networks import COEFFICIENTS
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import read_checkpoint
from sacnb.errors import InputError, describe
from sacnb.plugin import TRAINER_TYPE, replay_file, stock
from sacnb.plugin.buffers import to_buffer
from sacnb.plugin.policy import SacnbPolicy
from sacnb.plugin.trainer import LearnerTrainer, logger
from sacnb.training.experience import Step

NO_VALUES = np.empty(0, np.float32)


class SacnbTrainer(LearnerTrainer, SACTrainer):
    @staticmethod
    def get_trainer_name() -> str:
        return TRAINER_TYPE

    def create_policy(self, parsed_behavior_id: Any, behavior_spec: Any) -> SacnbPolicy:
        return self._new_policy(behavior_spec, conditional_sigma=True, tanh_squash=True)

    def _add_stock_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        self.model_saver.modules.pop(COEFFICIENTS, None)  # a checkpoint from `sac` lacks it, and that is no failure
        super()._add_stock_policy(parsed_behavior_id, policy)
        self.model_saver.modules[COEFFICIENTS] = coefficients = stock.EntropyCoefficients(self.optimizer)
        resumed = self.load and not self.trainer_settings.init_path  # a new run starts from init_entcoef
        if resumed and COEFFICIENTS in (saved := read_checkpoint(Path(self.artifact_path, "checkpoint.pt"))):
            with suppress(RuntimeError):  # the actions have changed, and ML-Agents has said so
                coefficients.load_state_dict(saved[COEFFICIENTS])

    def _start_learner(self) -> None:
        super()._start_learner()
        self.maybe_load_replay_buffer()

    def load_replay_buffer(self) -> None:
        if self.learner is None:
            super().load_replay_buffer()
            return
        try:
            replay_file.load_replay(self.learner, Path(self.artifact_path, replay_file.NAME))
        except (OSError, KeyError, ValueError) as error:
            self.learner.replay.clear()
            logger.warning(f"The saved replay buffer cannot be used, so it starts empty: {describe(error)}")

    def save_replay_buffer(self) -> None:
        """In ML-Agents' format, so that `sac` can resume from it."""
        if self.failure:  # its rows may be the cause, and a resume would meet them again
            return
        if self.learner is None:
            super().save_replay_buffer()
            return
        logger.info(f"Saving the replay buffer to {(path := Path(self.artifact_path, replay_file.NAME))}.")
        try:
            replay_file.save_replay(self.learner, path)
        except InputError as error:
            logger.warning(f"The replay buffer was not saved: {error}")

    def _process_trajectory(self, trajectory: Trajectory) -> None:
        if self.learner is None:
            super()._process_trajectory(trajectory)
            return
        RLTrainer._process_trajectory(self, trajectory)  # summaries, checkpoints and the step count
        workload, agent, ended = self.learner.workload, trajectory.agent_id, trajectory.done_reached
        everything = np.ones(sum(workload.branches), np.float32)
        steps = [
            Step(
                each.obs, each.action.continuous, each.action.discrete,
                everything if each.action_mask is None else 1 - np.concatenate(each.action_mask),
                NO_VALUES if each.memory is None else each.memory, each.reward + each.group_reward,
            )
            for each in trajectory.steps
        ]  # fmt: skip
        if not self._has_warned_group_rewards and any(each.group_reward for each in trajectory.steps):
            self._warn_if_group_reward(trajectory.to_agentbuffer())
        columns = self.recorder.columns(steps, trajectory.next_obs, ended, trajectory.interrupted)
        if self.is_training:
            self.learner.update_normalizer(self.recorder.observations(columns))
        values = self.recorder.evaluate(agent, columns, ended)
        rewards = self._rewards(columns)
        self.collected_rewards["environment"][agent] += sum(each.reward for each in trajectory.steps)
        for (name, signal), value in zip(self.optimizer.reward_signals.items(), values, strict=True):
            self.collected_rewards[name][agent] += rewards[f"rewards/{name}"].sum()
            self._stats_reporter.add_stat(f"Policy/{signal.name.capitalize()} Value", value)
        if self.should_still_train:
            self.recorder.store(columns)
        if ended:
            self._update_end_episode_stats(agent, self.optimizer)

    def _rewards(self, columns: dict[str, Any]) -> dict[str, Any]:
        """The columns with each intrinsic reward as its module judges it now."""
        assert self.learner
        buffer = to_buffer(columns, self.learner.workload) if self.intrinsic else None
        return columns | {
            f"rewards/{name}": each.evaluate(buffer) * each.strength for name, each in self.intrinsic.items()
        }

    def _sample(self) -> dict[str, np.ndarray]:
        assert self.learner
        batch = self.learner.replay.to_batch(self.learner.replay.sample(self.learner.random))
        return {name: tensor.cpu().numpy() for name, tensor in batch.columns().items()}

    def _is_ready_update(self) -> bool:
        if self.learner is None:
            return super()._is_ready_update()
        enough = len(self.learner.replay) >= self.learner.workload.rows
        return enough and self._step >= self.hyperparameters.buffer_init_steps

    def _due(self, done: int, steps_per_update: float) -> int:
        return max(0, math.ceil((self._step - self.hyperparameters.buffer_init_steps) / steps_per_update) - done)

    def _update_policy(self) -> bool:
        if self.learner is None:
            return super()._update_policy()
        self.cumulative_returns_since_policy_update.clear()
        learner, due = self.learner, self._due(self.update_steps, self.steps_per_update)
        learner.global_step = self._step
        one_by_one = self.intrinsic or self.optimizer.bc_module
        for count in [1] * due if one_by_one else [due] * bool(due):
            batch = Batch.from_columns(self._rewards(self._sample())) if self.intrinsic else None
            with hierarchical_timer("SacnbOptimizer.update") as timer:
                self._report(learner.update(batch) if batch else learner.step(count))
                timer.count += count - 1
            if self.optimizer.bc_module:
                self.policy.refresh_actor()
                self._report(self.optimizer.bc_module.update())
                self.policy.adopt_actor()
        self.update_steps += due
        signals_due = self._due(self.reward_signal_update_steps, self.reward_signal_steps_per_update)
        for _ in range(signals_due if self.intrinsic else 0):  # the extrinsic signal has nothing to learn
            self._report(self.optimizer.update_reward_signals(to_buffer(self._sample(), learner.workload)))
        self.reward_signal_update_steps += signals_due
        return due > 0
