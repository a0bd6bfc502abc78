"""ML-Agents' SAC trainer with sacnb's replay buffer, update and acting.

The stock networks stay, and are brought up to date whenever ML-Agents reads them: for a checkpoint, an export,
a self-play snapshot or behavioural cloning. Without a learner, every method here is the stock one.
"""

import math
from pathlib import Path
from typing import Any

import attr
import numpy as np
from mlagents.trainers.sac.optimizer_torch import SACSettings
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents.trainers.torch_entities.networks import SimpleActor
from mlagents.trainers.trainer.rl_trainer import RLTrainer
from mlagents.trainers.trajectory import Trajectory
from mlagents_envs.logging_util import get_logger
from mlagents_envs.timers import hierarchical_timer

from sacnb.algorithms.sac.networks import COEFFICIENTS
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import read_checkpoint
from sacnb.errors import describe
from sacnb.learner import Learner
from sacnb.plugin import TRAINER_TYPE, stock
from sacnb.plugin.buffers import to_buffer, to_columns
from sacnb.plugin.policy import SacnbPolicy, SacnbSaver
from sacnb.training.experience import Recorder, Step
from sacnb.workloads.timers import START_UP_CHECK

logger = get_logger(__name__)
NO_VALUES = np.empty(0, np.float32)


@attr.s(auto_attribs=True)
class SacnbSettings(SACSettings):
    optimizations: Any = "fast"  # a list of names, or names joined by +


class SacnbTrainer(SACTrainer):
    learner: Learner | None = None
    update_buffer: Any

    @staticmethod
    def get_trainer_name() -> str:
        return TRAINER_TYPE

    @staticmethod
    def create_model_saver(trainer_settings: Any, model_path: str, load: bool) -> SacnbSaver:
        return SacnbSaver(trainer_settings, model_path, load)

    def create_policy(self, parsed_behavior_id: Any, behavior_spec: Any) -> SacnbPolicy:
        if self.learner is None:
            self.maybe_load_replay_buffer()
        squashed = {"conditional_sigma": True, "tanh_squash": True}
        return SacnbPolicy(self.seed, behavior_spec, self.trainer_settings.network_settings, SimpleActor, squashed)

    def add_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        """ML-Agents calls this again for each further team, and then trains only the last one's policy."""
        self._return_to_stock()
        self.model_saver.modules.pop(COEFFICIENTS, None)  # a checkpoint from `sac` lacks it, and that is no failure
        super().add_policy(parsed_behavior_id, policy)
        self.model_saver.modules[COEFFICIENTS] = coefficients = stock.EntropyCoefficients(self.optimizer)
        variant = self.hyperparameters.optimizations
        try:
            resumed = self.load and not self.trainer_settings.init_path  # a new run starts from init_entcoef
            if resumed and COEFFICIENTS in (saved := read_checkpoint(Path(self.artifact_path, "checkpoint.pt"))):
                coefficients.load_state_dict(saved[COEFFICIENTS])
            with hierarchical_timer(START_UP_CHECK):
                learner = stock.verified_learner(self.optimizer, self.brain_name, variant, self.seed)
            self._take_replay_buffer(learner)
        except Exception as error:  # whatever went wrong, the user's run goes on
            logger.warning(f"sacnb trains {self.brain_name} with the stock update, not {variant}: {describe(error)}")
            return
        self.learner = policy.learner = learner
        self.recorder = Recorder(learner)
        self.intrinsic = {name: each for name, each in self.optimizer.reward_signals.items() if name != "extrinsic"}
        parts = "+".join(learner.parts) or "its baseline"
        logger.info(
            " ".join([f"sacnb trains {self.brain_name} with {parts}, which matches the stock update.", *learner.notes])
        )

    def _take_replay_buffer(self, learner: Learner) -> None:
        length = learner.workload.steps_per_sequence
        rows = self.update_buffer.num_experiences // length * length
        for start in range(0, rows, 1024 * length):
            learner.replay.add(
                to_columns(self.update_buffer, learner.workload, start, min(start + 1024 * length, rows))
            )
        self.update_buffer = type(self.update_buffer)()

    def _refresh_stock(self) -> None:
        if self.learner:
            self.learner.global_step = self.policy.get_current_step()
            stock.write_state(self.optimizer, self.learner.state_dict())

    def _return_to_stock(self) -> None:
        if self.learner:
            self._refresh_stock()
            self.update_buffer = to_buffer(self.learner.replay.export(), self.learner.workload)
            self.learner = self.policy.learner = None

    def _checkpoint(self) -> Any:
        self._refresh_stock()
        return super()._checkpoint()

    def save_replay_buffer(self) -> None:
        """In ML-Agents' format, so that `sac` can resume from it."""
        if self.learner is None:
            super().save_replay_buffer()
            return
        self.update_buffer = to_buffer(self.learner.replay.export(), self.learner.workload)
        super().save_replay_buffer()
        self.update_buffer = type(self.update_buffer)()

    def end_episode(self) -> None:
        super().end_episode()
        if self.learner:
            self.recorder.forget_agents()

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

    def _report(self, statistics: dict[str, float]) -> None:
        for name, value in statistics.items():
            self._stats_reporter.add_stat(name, value)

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
