"""ML-Agents' PPO trainer with sacnb's acting, trajectory processing, buffer and update."""

from collections import defaultdict
from typing import Any

import numpy as np
from mlagents.trainers.ppo.trainer import PPOTrainer
from mlagents.trainers.torch_entities.networks import SharedActorCritic
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.sampling import InEpochs
from sacnb.plugin.modules import columns_at
from sacnb.plugin.policy import SacnbPolicy
from sacnb.plugin.trainer import LearnerTrainer
from sacnb.runs.timers import MODULES
from sacnb.workloads.config import PLUGIN_TRAINERS


class SacnbPpoTrainer(LearnerTrainer, PPOTrainer):
    value_statistic = "Policy/{} Value Estimate"

    @staticmethod
    def get_trainer_name() -> str:
        return PLUGIN_TRAINERS["ppo"]

    def create_policy(self, parsed_behavior_id: Any, behavior_spec: Any) -> SacnbPolicy:
        if not self.shared_critic:
            return self._new_policy(behavior_spec)
        names = [kind.value for kind in self.trainer_settings.reward_signals]
        return self._new_policy(behavior_spec, SharedActorCritic, stream_names=names)

    def _is_ready_update(self) -> bool:
        return self.recorder.is_full if self.learner else super()._is_ready_update()

    def _update_modules(self, updates: int) -> None:
        """They share no weight with the policy, so they can go through their epochs on their own."""
        assert self.learner
        epochs, transitions, statistics = InEpochs(self.learner.random), self.recorder.transitions, defaultdict(list)
        for _ in range(updates):
            for name, value in self.modules.update(columns_at(transitions, epochs.draw(transitions, 1))).items():
                statistics[name].append(value)
        self._report({name: float(np.mean(values)) for name, values in statistics.items()})

    def _update_policy(self) -> bool:
        if self.learner is None:
            return super()._update_policy()
        self.cumulative_returns_since_policy_update.clear()
        self.learner.global_step = self._step
        if updates := self.recorder.take_updates():
            with self._updating("SacnbPpoOptimizer.update", updates):
                self._report(self.learner.step(updates))
        if self.modules.intrinsic:
            with hierarchical_timer(MODULES):
                self._update_modules(updates)
        self._clone()
        return True
