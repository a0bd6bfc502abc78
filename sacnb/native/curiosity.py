"""Curiosity's reward and update as native kernels, on the weights of existing torch layers.

`grad_x` is the weighted loss's gradient with respect to x. A row of `encodings` is the observation's
encoding followed by the next observation's. `losses` is (forward loss, inverse loss).
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import nn

from sacnb.core.aliases import Columns
from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan
from sacnb.core.rows import transition_shapes
from sacnb.core.workload import Workload

from .compiler import Array, Indices, Kernel, Matrix, Totals, Vector, aligned_zeros
from .flat import Flat, Normalizer, side_by_side
from .lane import Lane
from .layers import Chain, Linear, swish_layers
from .products import spans
from .update import Update, product_threads

EPSILON = 1e-10  # under the logarithm of a choice's probability
REWARD_ROWS = 64  # rows per reward pass; a tape has a fixed size, and trajectories do not


@Kernel
def surprise(predictions: Matrix, encodings: Matrix, surprises: Vector) -> None:
    """Replace the predictions with their errors, and write half of each row's squared error into `surprises`."""
    width = predictions.shape[1]
    for row in range(len(predictions)):
        errors = predictions[row]
        total = 0.0
        next_encoding = encodings[row, width:]
        for unit in range(width):
            errors[unit] -= next_encoding[unit]
            total += errors[unit] * errors[unit]
        surprises[row] = total / 2


@Kernel
def losses_and_errors(
    errors: Matrix, surprises: Vector, head: Matrix, actions: Matrix, probabilities: Matrix, one_hot_actions: Matrix,
    bounds: Indices, masked: Vector, forward_weight: float, inverse_weight: float, grad_head: Matrix, losses: Totals,
) -> None:  # fmt: skip
    """Write both losses and `grad_head`, and turn `errors` into the gradient with respect to the predictions.

    A row of `head` is the predicted continuous actions followed by the logits.
    """
    size = actions.shape[1]
    forward_loss = 0.0
    inverse_loss = 0.0
    for row in range(len(head)):
        forward_loss += masked[row] * surprises[row]
        for unit in range(errors.shape[1]):
            errors[row, unit] *= forward_weight * masked[row]
        weight = inverse_weight * masked[row]
        for axis in range(size):
            error = head[row, axis] - actions[row, axis]
            inverse_loss += masked[row] * error * error
            grad_head[row, axis] = 2 * weight * error
        for branch in range(len(bounds) - 1):
            choices = range(bounds[branch], bounds[branch + 1])
            taken_probability = 0.0
            for choice in choices:
                taken_probability += probabilities[row, choice] * one_hot_actions[row, choice]
            inverse_loss -= masked[row] * math.log(taken_probability + EPSILON)
            for choice in choices:
                error = probabilities[row, choice] - one_hot_actions[row, choice]
                grad_head[row, size + choice] = weight * error * taken_probability / (taken_probability + EPSILON)
    losses[0] = forward_loss
    losses[1] = inverse_loss


@Kernel
def add_forward_errors(grad_forward_inputs: Matrix, grad_predictions: Matrix, grad_encodings: Matrix) -> None:
    """Add the forward model's gradients to `grad_encodings`.

    Both encodings get a gradient: the first as the model's input, and the second as its target.
    """
    width = grad_predictions.shape[1]
    for row in range(len(grad_encodings)):
        grad_encoding = grad_encodings[row]
        grad_next_encoding = grad_encoding[width:]
        for unit in range(width):
            grad_encoding[unit] += grad_forward_inputs[row, unit]
        for unit in range(width):
            grad_next_encoding[unit] -= grad_predictions[row, unit]


class Model(NamedTuple):
    """The layers and hyperparameters of a curiosity module."""

    encoder: list[nn.Linear]
    forward: list[nn.Linear]  # from an encoding and the actions to the next encoding; the last has no swish
    inverse: list[nn.Linear]  # from both encodings to the heads
    heads: list[nn.Linear]  # the continuous actions', the logits', or both
    normalizers: list[Normalizer]
    forward_weight: float
    inverse_weight: float
    learning_rate: float


def _record_passes(model: Model, lane: Lane, learns: bool = True) -> Array:
    """Record all passes, and return the buffer of the two losses. Unless it `learns`, stop at the surprises instead.

    A row's two observations are encoded as two rows of one pass.
    """
    both = lane.joined("both moments", [lane.features("obs"), lane.features("next_obs")])
    encoder = Chain(swish_layers(lane, "encoder", model.encoder))
    encoded = encoder.forward(both.reshape(2 * lane.size, -1))
    encodings = encoded.reshape(lane.size, -1)
    actions = lane.column("continuous_actions")
    one_hot_actions = lane.one_hot_actions()
    *hidden, last = model.forward
    forward = Chain([*swish_layers(lane, "forward", hidden), Linear(lane, "predictions", side_by_side([last]))])
    inputs = lane.joined("inputs", [encodings[:, : last.out_features], actions, one_hot_actions])
    errors = forward.forward(inputs)
    surprises = lane.buffer()
    lane.record(surprise, errors, encodings, surprises)
    if not learns:
        return surprises

    inverse = Chain([*swish_layers(lane, "inverse", model.inverse), Linear(lane, "head", side_by_side(model.heads))])
    head = inverse.forward(encodings)
    probabilities = lane.probabilities(head, lane.workload.continuous, np.ones_like(one_hot_actions))
    masked, _ = lane.row_weights()
    grad_head = lane.buffer(head.shape[1])
    losses = np.zeros(2)
    lane.record(
        losses_and_errors, errors, surprises, head, actions, probabilities, one_hot_actions, lane.bounds, masked,
        model.forward_weight, model.inverse_weight, grad_head, losses,
    )  # fmt: skip
    inverse.backward(grad_head, grad_inputs=encodings)
    forward.backward(errors, grad_inputs=inputs)
    lane.record(add_forward_errors, inputs, errors, encodings)
    encoder.backward(encoded)
    return losses


class NativeCuriosity:
    """A curiosity module that runs on tapes, and trains on batches of `workload.rows` rows."""

    def __init__(self, model: Model, workload: Workload, plan: Plan) -> None:
        self.plan = plan
        segments = [side_by_side([layer]) for layer in model.encoder + model.forward + model.inverse]
        segments.append(side_by_side(model.heads))
        no_noise = aligned_zeros(workload.rows, 0)
        workload = replace(workload, memory_size=0)
        rates = np.array([model.learning_rate])
        self.flat = Flat(workload, transition_shapes(workload), model.normalizers, rates, segments, groups=[segments])
        self._update = Update(self.flat, partial(_record_passes, model), no_noise, plan, PhaseClock(lambda: None))
        lane = Lane(self.flat, plan.tiles, REWARD_ROWS)
        self._surprises = _record_passes(model, lane, learns=False)
        self._staged = lane.staging()
        self._judging = lane.reading(self._staged)

    def surprises(self, columns: Columns) -> Array:
        """Return half the squared error of each row's predicted encoding."""
        surprises = np.empty_like(columns["masks"], np.float32)
        with product_threads(self.plan):
            for rows in spans(len(surprises), REWARD_ROWS):
                count = len(surprises[rows])
                for name, staged in self._staged.items():
                    staged[:count] = columns[name][rows]
                self._judging.play()
                surprises[rows] = self._surprises[:count]
        return surprises

    def update(self, columns: Columns) -> list[float]:
        """Take one Adam step on a batch; return the forward and the inverse loss."""
        with product_threads(self.plan):
            return self._update(self._update.on_copy_of(columns))
