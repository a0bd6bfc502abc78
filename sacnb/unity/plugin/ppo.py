"""ML-Agents' PPO trainer with sacnb's acting, trajectory processing, buffer and update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attr
import numpy as np
from mlagents.trainers.buffer import RewardSignalUtil
from mlagents.trainers.ppo.optimizer_torch import PPOSettings
from mlagents.trainers.ppo.trainer import PPOTrainer
from mlagents.trainers.torch_entities.networks import SharedActorCritic
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.aliases import NamedFloats, NamedValues
from sacnb.core.image_replay import CompactReplay
from sacnb.core.learner import Learner
from sacnb.core.plan import Plan
from sacnb.core.ppo import PpoDescription
from sacnb.core.rows import transition_shapes
from sacnb.core.storage import InEpochs, TensorReplay
from sacnb.core.threads import run_on_threads

from ..record import MODULES
from .policy import SacnbPolicy
from .recording import Recording
from .run import PluginSettings
from .stock import Stock
from .trainer import LearnerTrainer


@attr.s(auto_attribs=True)
class SacnbPpoSettings(PluginSettings, PPOSettings):
    pass


class StockPpo(Stock):
    """ML-Agents' PPO optimizer, with `value_clip` set if the installed version clips values."""

    def settings(self) -> NamedValues:
        # Version 1.1.0 stores the old values under the key of the returns, which then overwrite them.
        keeps_old_values = RewardSignalUtil.value_estimates_key("") != RewardSignalUtil.returns_key("")
        return super().settings() | ({"value_clip": True} if keeps_old_values else {})


class PpoRecording(Recording):
    """A recording that also keeps the transitions, if reward modules need them."""

    value_statistic = "Policy/{} Value Estimate"

    def __init__(self, trainer: Any, learner: Learner) -> None:
        super().__init__(trainer, learner)
        workload = learner.workload
        if any(signal.name != "extrinsic" for signal in workload.reward_signals):
            storage = CompactReplay if workload.has_images else TensorReplay
            self.transitions = storage(workload, learner.replay.capacity, Plan(), transition_shapes(workload))
            self.recorder.buffers.append(self.transitions)


class SacnbPpoTrainer(LearnerTrainer, PPOTrainer):
    """The trainer for `trainer_type: sacnb_ppo`."""

    algorithm = PpoDescription()
    settings_type = SacnbPpoSettings
    stock_type = StockPpo
    recording_type = PpoRecording

    def create_policy(self, parsed_behavior_id: Any, behavior_spec: Any) -> SacnbPolicy:
        if not self.shared_critic:
            return self._new_policy(behavior_spec)
        names = [kind.value for kind in self.trainer_settings.reward_signals]
        return self._new_policy(behavior_spec, SharedActorCritic, stream_names=names)

    def _train_modules(self, learner: Learner, updates: int) -> NamedFloats:
        """Train the reward modules. They share no weights with the policy, so they run their epochs separately."""
        epochs = InEpochs(learner.random)
        rows = self.recording.transitions
        results = [self._update_modules(rows.columns_at(epochs.draw(rows, 1))) for _ in range(updates)]
        return {name: float(np.mean([result[name] for result in results])) for name in results[0]}

    def _make_due_updates(self, learner: Learner) -> bool:
        if updates := self.recording.recorder.take_updates():
            self._update(learner, updates)
        jobs: list[Callable[[], NamedFloats]] = []
        if updates and self.modules.intrinsic:
            jobs.append(partial(self._train_modules, learner, updates))
        if self.optimizer.bc_module:
            jobs.append(self.modules.clone)
        if jobs:
            with hierarchical_timer(MODULES):
                for statistics in run_on_threads(jobs) if self.modules.can_clone_meanwhile else [job() for job in jobs]:
                    self._report(statistics)
        return True
