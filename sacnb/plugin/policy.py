"""Acting and exporting inside ML-Agents."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents_envs.base_env import ActionTuple, DecisionSteps
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.checkpoint import live_sections
from sacnb.core.threads import threads_restored
from sacnb.learner import Learner
from sacnb.plugin.guest import as_guest

BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class SacnbPolicy(TorchPolicy):
    """With a learner, that acts and holds the true weights. One that is not trained, as in self-play, gets its own."""

    learner: Learner | None = None
    _has_asked_for_learner = False
    new_learner: Callable[[], Learner | None]
    before_acting: Callable[[Sequence[np.ndarray]], None]  # the trainer's; it gets the observations, and may raise

    def evaluate(self, decision_requests: DecisionSteps, global_agent_ids: list[str]) -> dict[str, Any]:
        self.before_acting(decision_requests.obs)
        if self.learner is None and not self._has_asked_for_learner:
            self.learner, self._has_asked_for_learner = self.new_learner(), True
            self.adopt_actor()
        if self.learner is None:
            with as_guest():
                return super().evaluate(decision_requests, global_agent_ids)
        with hierarchical_timer("SacnbPolicy.evaluate"), threads_restored():
            blocked = decision_requests.action_mask if self.learner.workload.branches else None
            allowed = None if blocked is None else 1 - np.concatenate(blocked, axis=1).astype(np.float32)
            memories = self.retrieve_memories(global_agent_ids) if self.use_recurrent else None
            deterministic = self.network_settings.deterministic
            decided = self.learner.act(decision_requests.obs, allowed, memories, deterministic=deterministic)
            for_unity = decided.continuous
            if deterministic and not self.learner.workload.is_on_policy:  # ML-Agents then leaves out SAC's tanh
                for_unity = decided.sampled = np.arctanh(decided.sampled.clip(-BELOW_ONE, BELOW_ONE))
            log_probs = decided.log_probs if self.learner.workload.is_on_policy else decided.sampled  # SAC reads none
            outputs = {
                "action": ActionTuple(decided.sampled, decided.discrete),
                "env_action": ActionTuple(for_unity, decided.discrete),
                "log_probs": LogProbsTuple(*np.hsplit(log_probs, [self.learner.workload.continuous])),
                "entropy": decided.entropy,
            }
            return outputs | ({"memory_out": decided.memories} if self.use_recurrent else {})

    def _twins(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each of ML-Agents' actor tensors beside the learner's."""
        stock = self.actor.state_dict()
        own = live_sections(self.learner.state)["Policy"] if self.learner else {}
        return [(stock[name], tensor.detach()) for name, tensor in own.items()]

    def refresh_actor(self) -> None:
        for stock, own in self._twins():
            stock.copy_(own)

    def adopt_actor(self) -> None:
        for stock, own in self._twins():
            own.copy_(stock)

    def get_weights(self) -> Any:
        self.refresh_actor()
        return super().get_weights()

    def load_weights(self, values: Any) -> None:
        super().load_weights(values)
        self.adopt_actor()
