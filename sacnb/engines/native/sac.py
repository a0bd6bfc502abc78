"""SAC's loss head: the order of its passes, and the kernels between them."""

import math
from typing import cast

import numpy as np

from sacnb.algorithms.sac.networks import SacNetworks
from sacnb.core.state import LearnerState
from sacnb.engines.native import sac_kernels as kernels
from sacnb.engines.native.head import Decision
from sacnb.engines.native.lane import Array, Lane
from sacnb.engines.native.layers import Network
from sacnb.nets.body import Critic


class _Passes:
    """One lane's. The actor keeps its hidden values until the end, while the critics take turns in one scratch."""

    def __init__(self, lane: Lane, networks: SacNetworks) -> None:
        self.lane, self.networks, self.record = lane, networks, lane.tape.add
        self.size, self.branches = lane.workload.continuous, len(lane.workload.branches)
        self.signals = len(lane.workload.reward_signals)
        self.features, self.allowed = lane.features("obs"), lane.column("action_masks")
        self.actor = Network(lane, networks.actor, "policy head", "actor", lane.memories("memories"))
        self.head = self.actor.forward(self.features)
        self.actions, self.sigmas = lane.buffer("actions", self.size), lane.buffer("sigmas", self.size)
        self.log_probs = lane.buffer("log-probabilities")
        if self.size:
            self.record(kernels.sample, self.head, lane.noise, self.actions, self.sigmas, self.log_probs)
        self.probabilities = lane.probabilities(self.head, 2 * self.size, self.allowed)

    def _critic(self, module: Critic, name: str, memories: str | None = None) -> Network:
        """Q never sees a stored memory."""
        return Network(self.lane, module, name, "critic", self.lane.memories(memories))

    def _target_values(self) -> Array:
        lane, memories = self.lane, self.lane.memories("critic_memories")
        if memories.size:  # the next step's memory is not stored, so V takes one step to get it
            value = Network(lane.beside(len(memories)), self.networks.value, "V", "critic", memories)
            value.forward(self.features[:: lane.length])
            memories = value.next_memories
        return Network(lane, self.networks.target, "target V", "critic", memories).forward(lane.features("next_obs"))

    def _q_inputs(self, actions: Array) -> Array:
        return self.lane.joined("Q inputs", [self.features, actions]) if self.size else self.features

    def _train_q(self, unmasked: Array, losses: Array) -> list[Array]:
        """Q1 and Q2 on the stored actions. It returns their values."""
        lane, values = self.lane, []
        targets = self._target_values()
        signals = np.array([(each.gamma, each.ends_with_episode) for each in lane.workload.reward_signals], np.float32)
        stored = lane.by_signal("rewards"), lane.column("dones"), lane.column("discrete_actions")
        inputs = self._q_inputs(lane.column("continuous_actions"))
        for index, module in enumerate((self.networks.q1, self.networks.q2)):
            critic = self._critic(module, f"Q{index + 1} replayed")
            q = critic.forward(inputs)
            by_q = lane.buffer("by Q", q.shape[1])
            self.record(kernels.q_loss, q, targets, *stored, signals, lane.bounds, unmasked, by_q, losses[index:])
            critic.backward(by_q)
            values.append(q)
        return values

    def _judge_sampled_actions(self, masked: Array, by_head: Array) -> list[Array]:
        """Q1 and Q2 on the sampled actions, and the policy loss's way back through Q1. It returns their values."""
        lane, inputs = self.lane, self._q_inputs(self.actions)
        q2 = self._critic(self.networks.q2, "Q2 sampled").forward(inputs)
        critic = self._critic(self.networks.q1, "Q1 sampled")
        q1 = critic.forward(inputs)
        by_q, by_action = lane.buffer("by Q", q1.shape[1]), lane.buffer("by action", self.size)
        self.record(kernels.policy_by_q, self.probabilities, masked, self.signals, by_q)
        critic.backward(by_q, learns=False, by_inputs=by_action)
        drawn, log_coef = (lane.noise, self.actions, self.sigmas), lane.weights(self.networks.log_continuous_coef)
        self.record(kernels.gaussian_errors, self.head, *drawn, by_action, masked, log_coef, by_head)
        return [q1, q2]

    def _judge_choices(self, qs: list[Array], masked: Array, bonuses: Array, by_head: Array) -> list[Array]:
        """The policy loss's way back to the logits. It returns the expected Q1 and Q2."""
        lane, log_coefs = self.lane, self.networks.log_discrete_coefs
        choices = self.probabilities, self.allowed, lane.bounds, lane.weights(log_coefs)
        self.record(kernels.categorical_errors, qs[0], *choices, masked, bonuses, by_head, lane.gradients(log_coefs))
        expected = [lane.buffer(f"expected Q{number}", self.signals) for number in (1, 2)]
        for q, result in zip(qs, expected, strict=True):
            self.record(kernels.expectation, q, self.probabilities, result)
        return expected

    def differentiate(self) -> Array:
        lane, log_coef = self.lane, self.networks.log_continuous_coef
        masked, unmasked = lane.row_weights()
        losses = np.zeros(4)  # policy, value, Q1, Q2
        by_head, bonuses = lane.buffer("by policy head", self.head.shape[1]), lane.buffer("discrete entropy terms")
        qs = self._train_q(unmasked, losses[2:])
        if self.size:
            qs = self._judge_sampled_actions(masked, by_head)
        if self.branches:
            qs = self._judge_choices(qs, masked, bonuses, by_head)
        value = self._critic(self.networks.value, "V", "critic_memories")
        values, by_value = value.forward(self.features), lane.buffer("by V", self.signals)
        entropy = self.log_probs, bonuses, lane.weights(log_coef), self.size, self.branches
        results = by_value, lane.gradients(log_coef), losses
        self.record(kernels.policy_and_value_losses, *qs, values, *entropy, masked, unmasked, *results)
        value.backward(by_value)
        self.actor.backward(by_head)
        return losses


class SacHead:
    def __init__(self, state: LearnerState) -> None:
        self.networks = cast(SacNetworks, state.networks)
        self.log_discrete = self.networks.log_discrete_coefs.detach().numpy()
        self.log_continuous = self.networks.log_continuous_coef.detach().numpy()

    def decide(self, lane: Lane) -> Decision:
        passes = _Passes(lane, self.networks)
        return Decision(passes.actions, passes.actor.next_memories, passes.sigmas, passes.probabilities)

    def differentiate(self, lane: Lane) -> Array:
        return _Passes(lane, self.networks).differentiate()

    def statistics(self, losses: list[float]) -> list[float]:
        discrete = [math.exp(log_coef) for log_coef in self.log_discrete.tolist()]
        return [*losses, sum(discrete) / max(len(discrete), 1), math.exp(self.log_continuous.item())]
