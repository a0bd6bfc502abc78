"""PPO's native loss head: its kernels and the order of its passes. sacnb/core/ppo/losses.py is the reference.

The actor's output is the means, then the logits, then any shared critic's values. `by_x` and `grad_x` are the loss's
gradient with respect to x. `rates` is (learning rate, epsilon, beta), and `losses` is (policy, value).
"""

import math
from typing import Any

import numpy as np

from sacnb.core.algorithm import LearnerState
from sacnb.core.networks import EPSILON, LOG_ROOT_2_PI
from sacnb.core.ppo.losses import VALUE_WEIGHT

from .compiler import Choices, Indices, Kernel, Matrix, Totals, Vector, part
from .lane import Array, Decision, Lane
from .layers import Network

ENTROPY_SCALE = 2 * math.pi * math.e


@part
def clipped_gain(log_ratio: float, advantage: float, epsilon: float) -> tuple[float, float]:
    """Return the clipped surrogate objective, and its derivative with respect to the log-probability."""
    ratio = math.exp(log_ratio)
    plain = ratio * advantage
    clipped = min(max(ratio, 1 - epsilon), 1 + epsilon) * advantage
    return (clipped, 0.0) if clipped < plain else (plain, plain)


@Kernel
def draw(head: Matrix, log_sigma: Vector, noise: Matrix, actions: Matrix, sigmas: Matrix) -> None:
    """Write Gaussian actions for the given noise, and their sigmas."""
    for axis in range(len(log_sigma)):
        sigma = math.exp(log_sigma[axis])
        for row in range(head.shape[0]):
            actions[row, axis] = head[row, axis] + noise[row, axis] * sigma
            sigmas[row, axis] = sigma


@Kernel
def value_loss(
    head: Matrix, returns: Matrix, old_values: Matrix, masked: Vector, rates: Totals, grad_head: Matrix, losses: Totals
) -> None:
    """Write the value loss and its gradient. The values are the last columns of `head`.

    This kernel also zeroes the policy loss, so it must run before the other losses. `old_values` has no columns unless
    value clipping is on.
    """
    signals = returns.shape[1]
    epsilon = rates[1]
    total = 0.0
    first = head.shape[1] - signals
    for row in range(head.shape[0]):
        for signal in range(signals):
            error = head[row, first + signal] - returns[row, signal]
            squared = error * error
            slope = 2 * error
            moved = head[row, first + signal] - old_values[row, signal] if old_values.shape[1] else 0.0
            if abs(moved) > epsilon:
                clipped_error = old_values[row, signal] + math.copysign(epsilon, moved) - returns[row, signal]
                if clipped_error * clipped_error > squared:
                    squared = clipped_error * clipped_error
                    slope = 0.0
            grad_head[row, first + signal] = VALUE_WEIGHT * masked[row] * slope / signals
            total += masked[row] * squared / signals
    losses[0] = 0.0
    losses[1] = total


@Kernel
def gaussian_loss(
    head: Matrix, log_sigma: Vector, actions: Matrix, old_log_probs: Matrix, advantages: Vector, masked: Vector,
    rates: Totals, grad_head: Matrix, by_log_sigma: Vector, losses: Totals,
) -> None:  # fmt: skip
    """Add the continuous actions' policy loss to `losses`, and write the gradients of the means and log-sigmas.

    The gradients include the entropy bonus. The reported loss does not.
    """
    size = len(log_sigma)
    columns = old_log_probs.shape[1]
    loss = 0.0
    for axis in range(size):
        sigma = math.exp(log_sigma[axis])
        precision = 1 / (2 * sigma * sigma + EPSILON)
        log_scale = math.log(sigma + EPSILON) + LOG_ROOT_2_PI
        entropy_slope = ENTROPY_SCALE * sigma * sigma / (ENTROPY_SCALE * sigma * sigma + EPSILON) / size
        spread = 4 * (sigma * precision) ** 2
        scale_slope = sigma / (sigma + EPSILON)
        total = 0.0
        for row in range(head.shape[0]):
            offset = actions[row, axis] - head[row, axis]
            weight = masked[row] / columns
            log_ratio = -offset * offset * precision - log_scale - old_log_probs[row, axis]
            gain, slope = clipped_gain(log_ratio, advantages[row], rates[1])
            grad_head[row, axis] = -weight * slope * 2 * offset * precision
            total -= weight * slope * (offset * offset * spread - scale_slope) + masked[row] * rates[2] * entropy_slope
            loss -= weight * gain
        by_log_sigma[axis] = total
    losses[0] += loss


@Kernel
def categorical_loss(
    probabilities: Matrix, allowed: Matrix, bounds: Indices, taken: Choices, old_log_probs: Matrix, advantages: Vector,
    masked: Vector, rates: Totals, grad_head: Matrix, losses: Totals,
) -> None:  # fmt: skip
    """Add the discrete actions' policy loss to `losses`, and write the gradient of the logits.

    The gradient includes the entropy bonus. The reported loss does not.
    """
    branches = taken.shape[1]
    columns = old_log_probs.shape[1]
    loss = 0.0
    first_logit = columns - branches
    for row in range(probabilities.shape[0]):
        for branch in range(branches):
            first = bounds[branch]
            last = bounds[branch + 1]
            expected = 0.0
            for choice in range(first, last):
                with_epsilon = probabilities[row, choice] + EPSILON
                log_prob = math.log(with_epsilon)
                by_probability = masked[row] * rates[2] * (log_prob + probabilities[row, choice] / with_epsilon)
                if choice - first == taken[row, branch]:
                    log_ratio = log_prob - old_log_probs[row, first_logit + branch]
                    gain, slope = clipped_gain(log_ratio, advantages[row], rates[1])
                    by_probability -= masked[row] / columns * slope / with_epsilon
                    loss -= masked[row] / columns * gain
                grad_head[row, first_logit + choice] = by_probability
                expected += (
                    probabilities[row, choice] * grad_head[row, first_logit + choice]
                )  # after rounding to float32
            for choice in range(first, last):  # back through the softmax and the mask
                by_logit = probabilities[row, choice] * (grad_head[row, first_logit + choice] - expected)
                grad_head[row, first_logit + choice] = by_logit * allowed[row, choice]
    losses[0] += loss


class PpoHead:
    """PPO's `LossHead`."""

    def __init__(self, state: LearnerState) -> None:
        self.workload = state.workload
        self.networks = state.networks
        self.gaussians: Any = state.networks.actor.continuous

    def _actor(self, lane: Lane) -> Network:
        return Network(lane, self.networks.actor, "policy head", "hidden", lane.memories("memories"))

    def decide(self, lane: Lane) -> Decision:
        size = self.workload.continuous
        actor = self._actor(lane)
        head = actor.forward(lane.features("obs"))
        actions = lane.buffer("actions", size)
        sigmas = lane.buffer("sigmas", size)
        for gaussian in self.gaussians:
            lane.tape.add(draw, head, lane.weights(gaussian.log_sigma), lane.noise, actions, sigmas)
        probabilities = lane.probabilities(head, size, lane.column("action_masks"))
        return Decision(actions, actor.next_memories, sigmas, probabilities)

    def differentiate(self, lane: Lane) -> Array:
        """Record all passes and gradients; return the buffer of the policy and value losses.

        The critic finishes before the actor starts, so the two share scratch buffers.
        """
        record = lane.tape.add
        losses = np.zeros(2)
        features = lane.features("obs")
        returns = lane.by_signal("returns")
        (masked, _) = lane.row_weights()
        clips_values = self.workload.setting("value_clip")
        old_values = lane.by_signal("old_values") if clips_values else lane.buffer("old_values", 0)
        value_targets = returns, old_values, masked, lane.rates
        if not self.workload.shared_critic:
            critic = Network(lane, self.networks.value, "V", "hidden", lane.memories("critic_memories"))
            values = critic.forward(features)
            by_value = lane.buffer("by V", returns.shape[1])
            record(value_loss, values, *value_targets, by_value, losses)
            critic.backward(by_value)

        actor = self._actor(lane)
        head = actor.forward(features)
        grad_head = lane.buffer("by policy head", head.shape[1])
        if self.workload.shared_critic:
            record(value_loss, head, *value_targets, grad_head, losses)
        policy_arguments = lane.column("log_probs"), lane.column("advantages"), masked, lane.rates, grad_head
        for gaussian in self.gaussians:
            log_sigma = lane.weights(gaussian.log_sigma)
            by_log_sigma = lane.gradients(gaussian.log_sigma)
            record(
                gaussian_loss,
                head,
                log_sigma,
                lane.column("continuous_actions"),
                *policy_arguments,
                by_log_sigma,
                losses,
            )
        if self.workload.branches:
            allowed = lane.column("action_masks")
            taken = lane.column("discrete_actions")
            probabilities = lane.probabilities(head, self.workload.continuous, allowed)
            record(categorical_loss, probabilities, allowed, lane.bounds, taken, *policy_arguments, losses)
        actor.backward(grad_head)
        return losses

    def statistics(self, losses: list[float]) -> list[float]:
        policy, value = losses
        return [abs(policy), value]
