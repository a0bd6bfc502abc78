"""Curiosity's losses with their derivatives. `by_x` is the weighted loss's derivative by x.

A row of `encodings` holds the observation's, then the next one's. `losses` holds the forward and the inverse loss.
"""

import math

from sacnb.engines.native.compiler import Choices, Indices, Kernel, Matrix, Totals, Vector

EPSILON = 1e-10  # under the logarithm of a choice's probability


@Kernel
def one_hot(taken: Choices, bounds: Indices, marks: Matrix) -> None:
    for row in range(taken.shape[0]):
        for branch in range(taken.shape[1]):
            for choice in range(bounds[branch], bounds[branch + 1]):
                marks[row, choice] = choice - bounds[branch] == taken[row, branch]


@Kernel
def surprise(predictions: Matrix, encodings: Matrix, surprises: Vector) -> None:
    """The predictions become their errors."""
    width = predictions.shape[1]
    for row in range(predictions.shape[0]):
        total, errors, later = 0.0, predictions[row], encodings[row, width:]
        for unit in range(width):
            errors[unit] -= later[unit]
            total += errors[unit] * errors[unit]
        surprises[row] = total / 2


@Kernel
def losses_and_errors(
    errors: Matrix, surprises: Vector, head: Matrix, actions: Matrix, probabilities: Matrix, marks: Matrix,
    bounds: Indices, masked: Vector, forward_weight: float, inverse_weight: float, by_head: Matrix, losses: Totals,
) -> None:  # fmt: skip
    """The head holds the guessed continuous actions, then the logits. `errors` become the loss's by the predictions."""
    size, forward_loss, inverse_loss = actions.shape[1], 0.0, 0.0
    for row in range(head.shape[0]):
        forward_loss += masked[row] * surprises[row]
        for unit in range(errors.shape[1]):
            errors[row, unit] *= forward_weight * masked[row]
        weight = inverse_weight * masked[row]
        for axis in range(size):
            miss = head[row, axis] - actions[row, axis]
            inverse_loss += masked[row] * miss * miss
            by_head[row, axis] = 2 * weight * miss
        for branch in range(len(bounds) - 1):
            share = 0.0
            for choice in range(bounds[branch], bounds[branch + 1]):
                share += probabilities[row, choice] * marks[row, choice]
            inverse_loss -= masked[row] * math.log(share + EPSILON)
            for choice in range(bounds[branch], bounds[branch + 1]):
                miss = probabilities[row, choice] - marks[row, choice]
                by_head[row, size + choice] = weight * miss * share / (share + EPSILON)
    losses[0], losses[1] = forward_loss, inverse_loss


@Kernel
def add_forward_errors(by_forward_inputs: Matrix, by_predictions: Matrix, by_encodings: Matrix) -> None:
    """The forward model reads one encoding, and has the other as its target, which learns too."""
    width = by_predictions.shape[1]
    for row in range(by_encodings.shape[0]):
        now, later = by_encodings[row], by_encodings[row, width:]
        for unit in range(width):
            now[unit] += by_forward_inputs[row, unit]
        for unit in range(width):
            later[unit] -= by_predictions[row, unit]
