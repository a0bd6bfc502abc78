"""Kernels for the policy's distributions and for the losses with their derivatives; sac/losses.py is the reference.

The actor's head holds the means, then the log-sigmas, then the logits. A Q head holds each reward signal's choices
in turn. Without discrete actions there is one choice, of probability 1. `bounds` holds the branches' edges.
"""

import math

import numpy as np

from sacnb.algorithms.sac.losses import DISCRETE_ENTROPY_SHARE
from sacnb.algorithms.sac.networks import BLOCKED_LOGIT, EPSILON, LOG_SIGMA_RANGE
from sacnb.optimizations.native.dense import Array, f32, part

LOWEST, HIGHEST = LOG_SIGMA_RANGE
DENSITY_OFFSET = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


@part
def sample(head: Array, noise: Array, allowed: Array, bounds: Array) -> tuple[Array, Array, Array, Array]:
    """The continuous actions, their sigmas and log-probability, and the probability of each choice."""
    size, actions, sigmas = noise.shape[1], np.empty(noise.shape, f32), np.empty(noise.shape, f32)
    log_probs, probabilities = np.empty(len(head), f32), np.empty(allowed.shape, f32)
    for row in range(len(head)):
        log_prob = 0.0
        for axis in range(size):
            sigma = math.exp(min(max(head[row, size + axis], LOWEST), HIGHEST))
            offset = noise[row, axis] * sigma
            drawn = head[row, axis] + offset
            decay = math.exp(-2 * abs(drawn))  # gives both tanh and the log of its slope
            actions[row, axis], sigmas[row, axis] = math.copysign((1 - decay) / (1 + decay), drawn), sigma
            log_prob += 2 * abs(drawn) - offset * offset / (2 * sigma * sigma + EPSILON) - DENSITY_OFFSET
            log_prob -= math.log((sigma + EPSILON) / ((1 + decay) * (1 + decay)))
        log_probs[row] = log_prob
        logits, shares = head[row, 2 * size :], probabilities[row]
        for branch in range(len(bounds) - 1):
            highest, total = -math.inf, 0.0
            for choice in range(bounds[branch], bounds[branch + 1]):
                shares[choice] = logits[choice] * allowed[row, choice] + BLOCKED_LOGIT * (1 - allowed[row, choice])
                highest = max(highest, shares[choice])
            for choice in range(bounds[branch], bounds[branch + 1]):
                shares[choice] = math.exp(shares[choice] - highest)
                total += shares[choice]
            for choice in range(bounds[branch], bounds[branch + 1]):
                shares[choice] /= total
    return actions, sigmas, log_probs, probabilities


@part
def q_loss(
    q: Array, targets: Array, rewards: Array, dones: Array, taken: Array, signals: Array, bounds: Array, weight: float
) -> tuple[float, Array]:
    """The loss and its derivative by Q. `signals` holds each gamma, and whether it ends with the episode."""
    errors = np.empty(q.shape, f32)
    choices, branches, loss = q.shape[1] // len(signals), len(bounds) - 1, 0.0
    weight /= len(signals)
    for row in range(len(q)):
        for signal in range(len(signals)):
            going_on = 1 - signals[signal, 1] * dones[row]
            error = -(rewards[row, signal] + going_on * signals[signal, 0] * targets[row, signal])
            values, by_value = q[row, signal * choices :], errors[row, signal * choices :]
            if branches == 0:
                error += values[0]
                by_value[0] = weight * error
            for branch in range(branches):
                for choice in range(bounds[branch], bounds[branch + 1]):
                    if choice - bounds[branch] == taken[row, branch]:
                        error += values[choice] / branches
            for branch in range(branches):
                for choice in range(bounds[branch], bounds[branch + 1]):
                    by_value[choice] = weight * error / branches * (choice - bounds[branch] == taken[row, branch])
            loss += 0.5 * weight * error * error
    return loss, errors


@part
def policy_by_q(q1: Array, probabilities: Array, row_weights: Array) -> Array:
    """The policy loss's derivative by Q1 on sampled continuous actions. A hybrid policy counts Q1 twice."""
    choices = probabilities.shape[1]
    errors: Array = np.empty(q1.shape, f32)
    signals = errors.shape[1] // max(choices, 1)
    for row in range(len(errors)):
        for column in range(errors.shape[1]):
            share = 2 * (probabilities[row, column % choices] + EPSILON) if choices else 1.0
            errors[row, column] = -row_weights[row] * share / signals
    return errors


@part
def gaussian_errors(
    head: Array, noise: Array, actions: Array, sigmas: Array, by_action: Array, row_weights: Array,
    log_coefs: Array, errors: Array,
) -> None:  # fmt: skip
    """The policy loss's derivative by the means and log-sigmas."""
    size, coef = noise.shape[1], math.exp(log_coefs[-1])
    for row in range(len(head)):
        weight = row_weights[row] * coef
        for axis in range(size):
            action, sigma, draw = actions[row, axis], sigmas[row, axis], noise[row, axis]
            by_drawn = by_action[row, axis] * (1 - action * action) + weight * 2 * action
            variance = 2 * sigma * sigma + EPSILON
            by_sigma = -weight * (2 * draw * draw * sigma * EPSILON / (variance * variance) + 1 / (sigma + EPSILON))
            errors[row, axis] = by_drawn
            errors[row, size + axis] = (
                (by_drawn * draw + by_sigma) * sigma * (LOWEST <= head[row, size + axis] <= HIGHEST)
            )


@part
def policy_and_value_losses(
    q1: Array, q2: Array, values: Array, log_probs: Array, probabilities: Array, allowed: Array, bounds: Array,
    log_coefs: Array, row_weights: Array, weight: float, head_errors: Array, by_log_coef: Array,
) -> tuple[float, float, Array]:  # fmt: skip
    """Both losses and the derivative by V. Writes those by the logits and the coefficients (the continuous last)."""
    value_errors = np.empty(values.shape, f32)
    signals, choices, branches = values.shape[1], probabilities.shape[1], len(bounds) - 1
    size = (head_errors.shape[1] - choices) // 2
    q_count = 2 if size and branches else 1
    policy_loss = value_loss = 0.0
    for index in range(len(by_log_coef)):
        by_log_coef[index] = 0
    for row in range(len(values)):
        shares, by_logit, bonus = probabilities[row], head_errors[row, 2 * size :], 0.0
        for branch in range(branches):
            first, last, coef = bounds[branch], bounds[branch + 1], math.exp(log_coefs[branch])
            negative_entropy = expected = 0.0
            for choice in range(first, last):
                log_share, mean_q = math.log(shares[choice] + EPSILON), 0.0
                for signal in range(signals):
                    mean_q += q1[row, signal * choices + choice] / signals
                negative_entropy += (shares[choice] + EPSILON) * log_share
                by_logit[choice] = row_weights[row] * (coef * (log_share + 1) - q_count * mean_q)
                expected += shares[choice] * by_logit[choice]
            for choice in range(first, last):  # back through the softmax and the mask
                by_logit[choice] = shares[choice] * (by_logit[choice] - expected) * allowed[row, choice]
            bonus += coef * negative_entropy
            shortfall = negative_entropy + DISCRETE_ENTROPY_SHARE * math.log(last - first)
            by_log_coef[branch] -= row_weights[row] * shortfall / branches
        coef = math.exp(log_coefs[-1]) if size else 0.0
        by_log_coef[-1] -= row_weights[row] * (log_probs[row] - size)
        policy_loss += row_weights[row] * (bonus + coef * log_probs[row])
        for signal in range(signals):
            first_q, second_q = (0.0, 0.0) if branches else (float(q1[row, signal]), float(q2[row, signal]))
            for choice in range(choices):
                first_q += q1[row, signal * choices + choice] * (shares[choice] + EPSILON)
                second_q += q2[row, signal * choices + choice] * (shares[choice] + EPSILON)
            policy_loss -= row_weights[row] * q_count * first_q / signals
            backup = min(first_q, second_q)
            backup = (backup - bonus) / branches + coef * log_probs[row] if branches else backup - coef * log_probs[row]
            error = values[row, signal] - backup
            value_errors[row, signal] = weight * error / signals
            value_loss += 0.5 * weight * error * error / signals
    return policy_loss, value_loss, value_errors
