"""Curiosity's reward and update as native kernels, on the weights of existing torch layers.

`by_x` and `grad_x` are the weighted loss's gradient with respect to x. A row of `encodings` is the observation's
encoding followed by the next observation's. `losses` is (forward loss, inverse loss).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn

from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan
from sacnb.core.rows import transition_shapes
from sacnb.core.workload import Columns, Workload

from .compiler import Choices, Indices, Kernel, Matrix, Totals, Vector
from .flat import Flat, Normalizer
from .lane import Array, Lane, staging
from .layers import Chain, Linear, swish_layers
from .runner import Update, product_threads

EPSILON = 1e-10  # under the logarithm of a choice's probability


@Kernel
def one_hot(taken: Choices, bounds: Indices, marks: Matrix) -> None:
    """Write the one-hot encoding of each branch's `taken` choice into `marks`."""
    for row in range(taken.shape[0]):
        for branch in range(taken.shape[1]):
            for choice in range(bounds[branch], bounds[branch + 1]):
                marks[row, choice] = choice - bounds[branch] == taken[row, branch]


@Kernel
def surprise(predictions: Matrix, encodings: Matrix, surprises: Vector) -> None:
    """Replace the predictions with their errors, and write half of each row's squared error into `surprises`."""
    width = predictions.shape[1]
    for row in range(predictions.shape[0]):
        total = 0.0
        errors = predictions[row]
        next_encoding = encodings[row, width:]
        for unit in range(width):
            errors[unit] -= next_encoding[unit]
            total += errors[unit] * errors[unit]
        surprises[row] = total / 2


@Kernel
def losses_and_errors(
    errors: Matrix, surprises: Vector, head: Matrix, actions: Matrix, probabilities: Matrix, marks: Matrix,
    bounds: Indices, masked: Vector, forward_weight: float, inverse_weight: float, grad_head: Matrix, losses: Totals,
) -> None:  # fmt: skip
    """Write both losses and `grad_head`, and turn `errors` into the gradient with respect to the predictions.

    A row of `head` is the predicted continuous actions followed by the logits.
    """
    size = actions.shape[1]
    forward_loss = 0.0
    inverse_loss = 0.0
    for row in range(head.shape[0]):
        forward_loss += masked[row] * surprises[row]
        for unit in range(errors.shape[1]):
            errors[row, unit] *= forward_weight * masked[row]
        weight = inverse_weight * masked[row]
        for axis in range(size):
            error = head[row, axis] - actions[row, axis]
            inverse_loss += masked[row] * error * error
            grad_head[row, axis] = 2 * weight * error
        for branch in range(len(bounds) - 1):
            taken_probability = 0.0
            for choice in range(bounds[branch], bounds[branch + 1]):
                taken_probability += probabilities[row, choice] * marks[row, choice]
            inverse_loss -= masked[row] * math.log(taken_probability + EPSILON)
            for choice in range(bounds[branch], bounds[branch + 1]):
                error = probabilities[row, choice] - marks[row, choice]
                grad_head[row, size + choice] = weight * error * taken_probability / (taken_probability + EPSILON)
    losses[0] = forward_loss
    losses[1] = inverse_loss


@Kernel
def add_forward_errors(by_forward_inputs: Matrix, by_predictions: Matrix, by_encodings: Matrix) -> None:
    """Add the forward model's gradients to `by_encodings`.

    Both encodings get a gradient: the first as the model's input, and the second as its target.
    """
    width = by_predictions.shape[1]
    for row in range(by_encodings.shape[0]):
        by_encoding = by_encodings[row]
        by_next_encoding = by_encodings[row, width:]
        for unit in range(width):
            by_encoding[unit] += by_forward_inputs[row, unit]
        for unit in range(width):
            by_next_encoding[unit] -= by_predictions[row, unit]


REWARD_ROWS = 64  # rows per reward pass; a tape has a fixed size, and trajectories do not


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


class _Passes:
    """One lane's curiosity passes. The constructor records the forward passes up to the surprises.

    A row's two observations are encoded as two rows of one pass.
    """

    def __init__(self, lane: Lane, model: Model) -> None:
        self.lane = lane
        self.model = model
        both = lane.joined("both moments", [lane.features("obs"), lane.features("next_obs")])
        self.encoder = Chain(swish_layers(lane.beside(2 * lane.size), "encoder", model.encoder))
        self.encodings = self.encoder.forward(both.reshape(2 * lane.size, -1)).reshape(lane.size, -1)
        self.actions = lane.column("continuous_actions")
        self.marks = lane.buffer("marks", int(lane.bounds[-1]))
        if lane.workload.branches:
            lane.tape.add(one_hot, lane.column("discrete_actions"), lane.bounds, self.marks)
        *hidden, last = model.forward
        self.forward = Chain([*swish_layers(lane, "forward", hidden), Linear(lane, "predictions", [last])])
        self.inputs = lane.joined("inputs", [self.encodings[:, : last.out_features], self.actions, self.marks])
        self.errors = self.forward.forward(self.inputs)
        self.surprises = lane.buffer("surprises")
        lane.tape.add(surprise, self.errors, self.encodings, self.surprises)

    def differentiate(self) -> Array:
        """Record the inverse model, the losses and all backward passes; return the buffer of the two losses."""
        lane = self.lane
        model = self.model
        losses = np.zeros(2)
        inverse = Chain([*swish_layers(lane, "inverse", model.inverse), Linear(lane, "head", model.heads)])
        head = inverse.forward(self.encodings)
        probabilities = lane.probabilities(head, lane.workload.continuous, np.ones_like(self.marks))
        inverse_arguments = head, self.actions, probabilities, self.marks, lane.bounds
        weights = lane.row_weights()[0], model.forward_weight, model.inverse_weight
        grad_head = lane.buffer("by head", head.shape[1])
        lane.tape.add(losses_and_errors, self.errors, self.surprises, *inverse_arguments, *weights, grad_head, losses)
        inverse.backward(grad_head, by_inputs=self.encodings)
        self.forward.backward(self.errors, by_inputs=self.inputs)
        lane.tape.add(add_forward_errors, self.inputs, self.errors, self.encodings)
        self.encoder.backward(self.encodings.reshape(2 * lane.size, -1))
        return losses


class NativeCuriosity:
    """A curiosity module that runs on tapes, and trains on batches of `workload.rows` rows."""

    def __init__(self, model: Model, workload: Workload, plan: Plan) -> None:
        self.plan = plan
        layers = [*([layer] for layer in (*model.encoder, *model.forward, *model.inverse)), model.heads]
        parts = [[getattr(layer, name) for name in ("weight", "bias") for layer in group] for group in layers]
        without_memory = replace(workload, memory_size=0)
        self.flat = flat = Flat(without_memory, transition_shapes(without_memory), parts, model.normalizers, groups=1)
        no_noise = np.zeros((workload.rows, 0), np.float32)
        rates = np.array([model.learning_rate])
        clock = PhaseClock(lambda: None)
        self._update = Update(flat, lambda lane: _Passes(lane, model).differentiate(), no_noise, rates, plan, clock)
        lane = Lane(flat, slice(0, REWARD_ROWS), no_noise, rates, np.zeros(0, np.float32), plan.tiles)
        self._surprises = _Passes(lane, model).surprises
        self._staged = staging([lane], REWARD_ROWS)
        self._judging = lane.reading(self._staged)

    def surprises(self, columns: Columns) -> Array:
        """Return half the squared error of each row's predicted encoding."""
        surprises = np.empty(len(columns["masks"]), np.float32)
        with product_threads(self.plan):
            for first in range(0, len(surprises), REWARD_ROWS):
                count = min(REWARD_ROWS, len(surprises) - first)
                for name, staged in self._staged.items():
                    staged.values[:count] = columns[name][first : first + count]
                self._judging.play()
                surprises[first : first + count] = self._surprises[:count]
        return surprises

    def update(self, columns: Columns) -> list[float]:
        """Take one Adam step on a batch; return the forward and the inverse loss."""
        for name, staged in self._update.staged.items():
            staged.values[:] = columns[name]
        with product_threads(self.plan):
            return self._update(self._update.on_staged)
