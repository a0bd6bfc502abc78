"""The curiosity module's reward and update, on the tensors of layers that belong to someone else."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn

from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan
from sacnb.engines.native import curiosity_kernels as kernels
from sacnb.engines.native.flat import Flat, Normalizer
from sacnb.engines.native.lane import Array, Lane, staging
from sacnb.engines.native.layers import Chain, Linear, swish_layers
from sacnb.engines.native.update import Update, product_threads
from sacnb.workloads.columns import transition_shapes
from sacnb.workloads.workload import Columns, Workload

REWARD_ROWS = 64  # in one pass: trajectories come in any length


class Model(NamedTuple):
    encoder: list[nn.Linear]
    forward: list[nn.Linear]  # from an encoding and the actions to the next encoding; the last has no swish
    inverse: list[nn.Linear]  # from both encodings to the heads
    heads: list[nn.Linear]  # the continuous actions', the logits', or both
    normalizers: list[Normalizer]
    forward_weight: float
    inverse_weight: float
    learning_rate: float


class _Passes:
    """One lane's, as far as the surprises. Each row's two observations are encoded as two rows of one pass."""

    def __init__(self, lane: Lane, model: Model) -> None:
        self.lane, self.model = lane, model
        both = lane.joined("both moments", [lane.features("obs"), lane.features("next_obs")])
        self.encoder = Chain(swish_layers(lane.beside(2 * lane.size), "encoder", model.encoder))
        self.encodings = self.encoder.forward(both.reshape(2 * lane.size, -1)).reshape(lane.size, -1)
        self.actions, self.marks = lane.column("continuous_actions"), lane.buffer("marks", int(lane.bounds[-1]))
        if lane.workload.branches:
            lane.tape.add(kernels.one_hot, lane.column("discrete_actions"), lane.bounds, self.marks)
        *hidden, last = model.forward
        self.forward = Chain([*swish_layers(lane, "forward", hidden), Linear(lane, "predictions", [last])])
        self.inputs = lane.joined("inputs", [self.encodings[:, : last.out_features], self.actions, self.marks])
        self.errors, self.surprises = self.forward.forward(self.inputs), lane.buffer("surprises")
        lane.tape.add(kernels.surprise, self.errors, self.encodings, self.surprises)

    def differentiate(self) -> Array:
        lane, model, losses = self.lane, self.model, np.zeros(2)
        inverse = Chain([*swish_layers(lane, "inverse", model.inverse), Linear(lane, "head", model.heads)])
        head = inverse.forward(self.encodings)
        probabilities = lane.probabilities(head, lane.workload.continuous, np.ones_like(self.marks))
        guesses = head, self.actions, probabilities, self.marks, lane.bounds
        weights = lane.row_weights()[0], model.forward_weight, model.inverse_weight
        by_head = lane.buffer("by head", head.shape[1])
        lane.tape.add(kernels.losses_and_errors, self.errors, self.surprises, *guesses, *weights, by_head, losses)
        inverse.backward(by_head, by_inputs=self.encodings)
        self.forward.backward(self.errors, by_inputs=self.inputs)
        lane.tape.add(kernels.add_forward_errors, self.inputs, self.errors, self.encodings)
        self.encoder.backward(self.encodings.reshape(2 * lane.size, -1))
        return losses


class NativeCuriosity:
    """It learns from batches of the workload's size."""

    def __init__(self, model: Model, workload: Workload, plan: Plan) -> None:
        self.plan = plan
        layers = [*([layer] for layer in (*model.encoder, *model.forward, *model.inverse)), model.heads]
        parts = [[getattr(layer, name) for name in ("weight", "bias") for layer in each] for each in layers]
        without_memory = replace(workload, memory_size=0)
        self.flat = flat = Flat(without_memory, transition_shapes(without_memory), parts, model.normalizers, groups=1)
        no_noise, rates = np.zeros((workload.rows, 0), np.float32), np.array([model.learning_rate])
        clock = PhaseClock(lambda: None)
        self._update = Update(flat, lambda lane: _Passes(lane, model).differentiate(), no_noise, rates, plan, clock)
        lane = Lane(flat, slice(0, REWARD_ROWS), no_noise, rates, np.zeros(0, np.float32), plan.tiles)
        self._surprises = _Passes(lane, model).surprises
        self._staged = staging([lane], REWARD_ROWS)
        self._judging = lane.reading(self._staged)

    def surprises(self, columns: Columns) -> Array:
        """Half the squared error in each row's predicted encoding."""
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
        """It returns the forward and the inverse loss."""
        for name, staged in self._update.staged.items():
            staged.values[:] = columns[name]
        with product_threads(self.plan):
            return self._update(self._update.on_staged)
