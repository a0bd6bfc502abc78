"""SAC's distribution and losses with their derivatives. algorithms/sac/losses.py is the reference.

The actor's head holds the means, then the log-sigmas, then the logits. A Q head holds each reward signal's choices
in turn; without discrete actions there is one choice. `by_x` is a loss's derivative by x.
"""

import math

from sacnb.algorithms.sac.losses import DISCRETE_ENTROPY_SHARE
from sacnb.engines.native.compiler import Choices, Indices, Kernel, Matrix, Totals, Vector, f32
from sacnb.nets.heads import EPSILON, LOG_SIGMA_RANGE

LOWEST, HIGHEST = LOG_SIGMA_RANGE
DENSITY_OFFSET = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


@Kernel
def sample(head: Matrix, noise: Matrix, actions: Matrix, sigmas: Matrix, log_probs: Vector) -> None:
    size = noise.shape[1]
    for row in range(head.shape[0]):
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


@Kernel
def q_loss(
    q: Matrix, targets: Matrix, rewards: Matrix, dones: Vector, taken: Choices, signals: Matrix, bounds: Indices,
    unmasked: Totals, by_q: Matrix, loss: Totals,
) -> None:  # fmt: skip
    """`signals` holds each one's gamma, and whether it ends with the episode."""
    count, branches = signals.shape[0], taken.shape[1]
    choices, weight, total = q.shape[1] // count, unmasked[0] / count, 0.0
    for row in range(q.shape[0]):
        for signal in range(count):
            first, going_on = signal * choices, 1 - signals[signal, 1] * dones[row]
            backup = rewards[row, signal] + going_on * signals[signal, 0] * targets[row, signal]
            error = -backup if branches else q[row, first] - backup
            for branch in range(branches):
                for choice in range(bounds[branch], bounds[branch + 1]):
                    if choice - bounds[branch] == taken[row, branch]:
                        error += q[row, first + choice] / branches
            by_q[row, first] = weight * error
            for branch in range(branches):
                for choice in range(bounds[branch], bounds[branch + 1]):
                    is_taken = choice - bounds[branch] == taken[row, branch]
                    by_q[row, first + choice] = weight * error / branches if is_taken else 0.0
            total += 0.5 * weight * error * error
    loss[0] = total


@Kernel
def policy_by_q(probabilities: Matrix, masked: Vector, signals: int, by_q1: Matrix) -> None:
    """For Q1 on sampled continuous actions. A hybrid policy counts Q1 twice."""
    choices = probabilities.shape[1]
    for row in range(by_q1.shape[0]):
        for column in range(by_q1.shape[1]):
            share = 2 * (probabilities[row, column % choices] + EPSILON) if choices else 1.0
            by_q1[row, column] = -masked[row] * share / signals


@Kernel
def gaussian_errors(
    head: Matrix, noise: Matrix, actions: Matrix, sigmas: Matrix, by_action: Matrix, masked: Vector, log_coef: Vector,
    by_head: Matrix,
) -> None:  # fmt: skip
    """The policy loss's derivative by the means and log-sigmas."""
    size, coef = noise.shape[1], math.exp(log_coef[0])
    for row in range(head.shape[0]):
        weight = masked[row] * coef
        for axis in range(size):
            action, sigma, draw = actions[row, axis], sigmas[row, axis], noise[row, axis]
            by_drawn = by_action[row, axis] * (1 - action * action) + weight * 2 * action
            variance = 2 * sigma * sigma + EPSILON
            by_sigma = -weight * (2 * draw * draw * sigma * EPSILON / (variance * variance) + 1 / (sigma + EPSILON))
            is_clamped = head[row, size + axis] < LOWEST or head[row, size + axis] > HIGHEST
            by_head[row, axis] = by_drawn
            by_head[row, size + axis] = 0.0 if is_clamped else (by_drawn * draw + by_sigma) * sigma


@Kernel
def categorical_errors(
    q1: Matrix, probabilities: Matrix, allowed: Matrix, bounds: Indices, log_coefs: Vector, masked: Vector,
    bonuses: Vector, by_head: Matrix, by_log_coef: Vector,
) -> None:  # fmt: skip
    """Each row's entropy term, the policy loss's derivative by the logits, and the entropy loss's."""
    choices, branches = probabilities.shape[1], len(log_coefs)
    signals, first_logit = q1.shape[1] // choices, by_head.shape[1] - choices
    q_count = 2 if first_logit else 1
    for branch in range(branches):
        first, last, coef = bounds[branch], bounds[branch + 1], math.exp(log_coefs[branch])
        entropy_target, shortfall = DISCRETE_ENTROPY_SHARE * math.log(last - first), 0.0
        for row in range(q1.shape[0]):
            negative_entropy = expected = 0.0
            for choice in range(first, last):
                share, mean_q = probabilities[row, choice], 0.0
                # Rounded as torch rounds it: in a branch with one choice, that rounding is the whole entropy.
                raised_share = float(f32(share + EPSILON))
                log_share = math.log(raised_share)
                for signal in range(signals):
                    mean_q += q1[row, signal * choices + choice] / signals
                negative_entropy += raised_share * log_share
                by_head[row, first_logit + choice] = masked[row] * (coef * (log_share + 1) - q_count * mean_q)
                expected += share * by_head[row, first_logit + choice]
            for choice in range(first, last):  # back through the softmax and the mask
                by_share = by_head[row, first_logit + choice]
                by_head[row, first_logit + choice] = (
                    probabilities[row, choice] * (by_share - expected) * allowed[row, choice]
                )
            bonuses[row] = (bonuses[row] if branch else 0.0) + coef * negative_entropy
            shortfall += masked[row] * (negative_entropy + entropy_target)
        by_log_coef[branch] = -shortfall / branches


@Kernel
def expectation(q: Matrix, probabilities: Matrix, expected: Matrix) -> None:
    """Q for each reward signal, summed over all branches' choices by their probability."""
    choices = probabilities.shape[1]
    for row in range(q.shape[0]):
        for signal in range(expected.shape[1]):
            total = 0.0
            for choice in range(choices):
                total += q[row, signal * choices + choice] * (probabilities[row, choice] + EPSILON)
            expected[row, signal] = total


@Kernel
def policy_and_value_losses(
    q1: Matrix, q2: Matrix, values: Matrix, log_probs: Vector, bonuses: Vector, log_coef: Vector, size: int,
    branches: int, masked: Vector, unmasked: Totals, by_value: Matrix, by_log_coef: Vector, losses: Totals,
) -> None:  # fmt: skip
    """From the expected Qs, with the derivatives by V and by the continuous coefficient."""
    signals, coef = values.shape[1], math.exp(log_coef[0])
    weight, q_count = unmasked[0] / signals, 2 if size and branches else 1
    policy_loss = value_loss = shortfall = 0.0
    for row in range(values.shape[0]):
        bonus = coef * log_probs[row]
        shortfall += masked[row] * (log_probs[row] - size)
        policy_loss += masked[row] * (bonuses[row] + bonus)
        for signal in range(signals):
            policy_loss -= masked[row] * q_count * q1[row, signal] / signals
            least = min(q1[row, signal], q2[row, signal])
            backup = (least - bonuses[row]) / branches + bonus if branches else least - bonus
            error = values[row, signal] - backup
            by_value[row, signal] = weight * error
            value_loss += 0.5 * weight * error * error
    by_log_coef[0], losses[0], losses[1] = -shortfall, policy_loss, value_loss
