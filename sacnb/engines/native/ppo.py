"""PPO's loss head: the order of its passes, and the kernels between them."""

from typing import Any

import numpy as np

from sacnb.core.state import LearnerState
from sacnb.engines.native import ppo_kernels as kernels
from sacnb.engines.native.head import Decision
from sacnb.engines.native.lane import Array, Lane
from sacnb.engines.native.layers import Network


class PpoHead:
    def __init__(self, state: LearnerState) -> None:
        self.workload, self.networks = state.workload, state.networks
        self.gaussians: Any = state.networks.actor.continuous

    def _actor(self, lane: Lane) -> Network:
        return Network(lane, self.networks.actor, "policy head", "hidden", lane.memories("memories"))

    def decide(self, lane: Lane) -> Decision:
        size = self.workload.continuous
        actor = self._actor(lane)
        head = actor.forward(lane.features("obs"))
        actions, sigmas = lane.buffer("actions", size), lane.buffer("sigmas", size)
        for gaussian in self.gaussians:
            lane.tape.add(kernels.draw, head, lane.weights(gaussian.log_sigma), lane.noise, actions, sigmas)
        probabilities = lane.probabilities(head, size, lane.column("action_masks"))
        return Decision(actions, actor.next_memories, sigmas, probabilities)

    def differentiate(self, lane: Lane) -> Array:
        """The critic is done before the actor starts, so both use one scratch."""
        record, losses = lane.tape.add, np.zeros(2)
        features, returns, (masked, _) = lane.features("obs"), lane.by_signal("returns"), lane.row_weights()
        old_values = lane.by_signal("old_values") if self.workload.value_clip else lane.buffer("old_values", 0)
        value_targets = returns, old_values, masked, lane.rates
        if not self.workload.shared_critic:
            critic = Network(lane, self.networks.value, "V", "hidden", lane.memories("critic_memories"))
            values, by_value = critic.forward(features), lane.buffer("by V", returns.shape[1])
            record(kernels.value_loss, values, *value_targets, by_value, losses)
            critic.backward(by_value)

        actor = self._actor(lane)
        head = actor.forward(features)
        by_head = lane.buffer("by policy head", head.shape[1])
        if self.workload.shared_critic:
            record(kernels.value_loss, head, *value_targets, by_head, losses)
        judging = lane.column("log_probs"), lane.column("advantages"), masked, lane.rates, by_head
        for gaussian in self.gaussians:
            log_sigma, by_log_sigma = lane.weights(gaussian.log_sigma), lane.gradients(gaussian.log_sigma)
            record(
                kernels.gaussian_loss,
                head,
                log_sigma,
                lane.column("continuous_actions"),
                *judging,
                by_log_sigma,
                losses,
            )
        if self.workload.branches:
            allowed, taken = lane.column("action_masks"), lane.column("discrete_actions")
            probabilities = lane.probabilities(head, self.workload.continuous, allowed)
            record(kernels.categorical_loss, probabilities, allowed, lane.bounds, taken, *judging, losses)
        actor.backward(by_head)
        return losses

    def statistics(self, losses: list[float]) -> list[float]:
        policy, value = losses
        return [abs(policy), value]
