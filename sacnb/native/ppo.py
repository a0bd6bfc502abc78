"""PPO's native loss head: its kernels and the order of its passes. sacnb/core/ppo/losses.py is the reference.

The actor's output is the means, then the logits, then any shared critic's values. `grad_x` is the loss's
gradient with respect to x. `rates` is (learning rate, epsilon, beta), and `losses` is (policy, value).
"""

import math
from typing import Any

import numpy as np

from sacnb.core.algorithm import LearnerState
from sacnb.core.networks import EPSILON, LOG_ROOT_2_PI
from sacnb.core.ppo import PpoSettings
from sacnb.core.ppo.losses import VALUE_WEIGHT

from .compiler import Array, Choices, Indices, Kernel, Matrix, Totals, Vector, subroutine
from .lane import Decision, Lane
from .network import Network

ENTROPY_SCALE = 2 * math.pi * math.e


@subroutine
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
        for row in range(len(head)):
            actions[row, axis] = head[row, axis] + noise[row, axis] * sigma
            sigmas[row, axis] = sigma


@Kernel
def value_loss(
    head: Matrix,
    returns: Matrix,
    old_values: Matrix,
    row_weights: Vector,
    rates: Totals,
    grad_head: Matrix,
    losses: Totals,
) -> None:
    """Write the value loss and its gradient. The values are the last columns of `head`.

    This kernel also zeroes the policy loss, so it must run before the other losses. `old_values` has no columns unless
    value clipping is on.
    """
    signals = returns.shape[1]
    epsilon = rates[1]
    total = 0.0
    first = head.shape[1] - signals
    for row in range(len(head)):
        for signal in range(signals):
            value = head[row, first + signal]
            error = value - returns[row, signal]
            squared = error * error
            slope = 2 * error
            moved = value - old_values[row, signal] if old_values.shape[1] else 0.0
            if abs(moved) > epsilon:
                clipped_error = old_values[row, signal] + math.copysign(epsilon, moved) - returns[row, signal]
                if clipped_error * clipped_error > squared:
                    squared = clipped_error * clipped_error
                    slope = 0.0
            grad_head[row, first + signal] = VALUE_WEIGHT * row_weights[row] * slope / signals
            total += row_weights[row] * squared / signals
    losses[0] = 0.0
    losses[1] = total


@Kernel
def gaussian_loss(
    head: Matrix, log_sigma: Vector, actions: Matrix, old_log_probs: Matrix, advantages: Vector, row_weights: Vector,
    rates: Totals, grad_head: Matrix, grad_log_sigma: Vector, losses: Totals,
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
        for row in range(len(head)):
            offset = actions[row, axis] - head[row, axis]
            weight = row_weights[row] / columns
            log_ratio = -offset * offset * precision - log_scale - old_log_probs[row, axis]
            gain, slope = clipped_gain(log_ratio, advantages[row], rates[1])
            grad_head[row, axis] = -weight * slope * 2 * offset * precision
            total -= (
                weight * slope * (offset * offset * spread - scale_slope) + row_weights[row] * rates[2] * entropy_slope
            )
            loss -= weight * gain
        grad_log_sigma[axis] = total
    losses[0] += loss


@Kernel
def categorical_loss(
    probabilities: Matrix, allowed: Matrix, bounds: Indices, taken: Choices, old_log_probs: Matrix, advantages: Vector,
    row_weights: Vector, rates: Totals, grad_head: Matrix, losses: Totals,
) -> None:  # fmt: skip
    """Add the discrete actions' policy loss to `losses`, and write the gradient of the logits.

    The gradient includes the entropy bonus. The reported loss does not.
    """
    columns = old_log_probs.shape[1]
    first_logit = columns - taken.shape[1]
    loss = 0.0
    for row, softmax in enumerate(probabilities):
        errors = grad_head[row, first_logit:]
        weight = row_weights[row] / columns
        for branch, chosen in enumerate(taken[row]):
            choices = range(bounds[branch], bounds[branch + 1])
            expected = 0.0
            for choice in choices:
                with_epsilon = softmax[choice] + EPSILON
                log_prob = math.log(with_epsilon)
                grad_probability = row_weights[row] * rates[2] * (log_prob + softmax[choice] / with_epsilon)
                if choice == bounds[branch] + chosen:
                    log_ratio = log_prob - old_log_probs[row, first_logit + branch]
                    gain, slope = clipped_gain(log_ratio, advantages[row], rates[1])
                    grad_probability -= weight * slope / with_epsilon
                    loss -= weight * gain
                errors[choice] = grad_probability
                expected += softmax[choice] * errors[choice]
            for choice in choices:  # back through the softmax and the mask
                errors[choice] = softmax[choice] * (errors[choice] - expected) * allowed[row, choice]
    losses[0] += loss


class PpoHead:
    """PPO's `LossHead`."""

    def __init__(self, state: LearnerState) -> None:
        self.networks = state.networks
        self.gaussians: Any = state.networks.actor.continuous

    def _actor(self, lane: Lane) -> Network:
        return Network(lane, self.networks.actor, "policy head", "hidden", lane.memories("memories"))

    def decide(self, lane: Lane) -> Decision:
        size = lane.workload.continuous
        actor = self._actor(lane)
        head = actor.forward(actor.encode())
        actions = lane.buffer(size)
        sigmas = lane.buffer(size)
        for gaussian in self.gaussians:
            lane.record(draw, head, lane.weights(gaussian.log_sigma), lane.noise, actions, sigmas)
        probabilities = lane.probabilities(head, size, lane.column("action_masks"))
        return Decision(actions, actor.next_memories, sigmas, probabilities)

    def differentiate(self, lane: Lane) -> Array:
        """Record all passes and gradients; return the buffer of the policy and value losses.

        The critic finishes before the actor starts, so the two share scratch buffers.
        """
        losses = np.zeros(2)
        returns = lane.by_signal("returns")
        row_weights, _ = lane.row_weights()
        clips_values = PpoSettings.of(lane.workload).value_clip
        old_values = lane.by_signal("old_values") if clips_values else lane.buffer(0)
        value_targets = returns, old_values, row_weights, lane.flat.rates
        if not PpoSettings.of(lane.workload).shared_critic:
            critic = Network(lane, self.networks.value, "V", "hidden", lane.memories("critic_memories"))
            values = critic.forward(critic.encode())
            grad_value = lane.buffer(returns.shape[1])
            lane.record(value_loss, values, *value_targets, grad_value, losses)
            critic.backward(grad_value)

        actor = self._actor(lane)
        head = actor.forward(actor.encode())
        grad_head = lane.buffer(head.shape[1])
        if PpoSettings.of(lane.workload).shared_critic:
            lane.record(value_loss, head, *value_targets, grad_head, losses)
        policy_arguments = lane.column("log_probs"), lane.column("advantages"), row_weights, lane.flat.rates, grad_head
        for gaussian in self.gaussians:
            log_sigma = lane.weights(gaussian.log_sigma)
            grad_log_sigma = lane.gradients(gaussian.log_sigma)
            actions = lane.column("continuous_actions")
            lane.record(gaussian_loss, head, log_sigma, actions, *policy_arguments, grad_log_sigma, losses)
        if lane.workload.branches:
            allowed = lane.column("action_masks")
            taken = lane.column("discrete_actions")
            probabilities = lane.probabilities(head, lane.workload.continuous, allowed)
            lane.record(categorical_loss, probabilities, allowed, lane.bounds, taken, *policy_arguments, losses)
        actor.backward(grad_head)
        return losses

    def statistics(self, losses: list[float]) -> list[float]:
        policy, value = losses
        return [abs(policy), value]
