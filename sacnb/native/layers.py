"""Layers with a forward and a backward pass. A call computes nothing: it records kernels on the lane's tape.

`errors` are the loss's gradient with respect to a layer's outputs, and `by_inputs` with respect to its inputs.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import nn

from . import kernels
from .flat import heads_of
from .kernels import backward, forward
from .lane import Array, Lane
from .products import copy
from .tape import aligned_zeros

_KEPT_BY_LSTM = ("hidden states before", "cells before", "squashed cells")


class Layer(Protocol):
    """A layer that records its passes on a tape."""

    def forward(self, inputs: Array) -> Array: ...

    def backward(self, errors: Array, learns: bool, by_inputs: Array | None) -> None:
        """Record the weights' gradients if `learns`, then the gradient of the last input columns into `by_inputs`.

        The pass may overwrite `errors`, and `by_inputs` may be the input buffer itself.
        """


class Linear:
    """One or more of torch's linear layers on the same inputs, side by side."""

    def __init__(self, lane: Lane, name: str, layers: Sequence[nn.Linear]) -> None:
        self.lane = lane
        self.name = name
        self._weights = [layer.weight for layer in layers]
        self._biases = [layer.bias for layer in layers]
        self.bias = lane.weights(*self._biases)
        self.weight = lane.weights(*self._weights).reshape(len(self.bias), -1)

    def forward(self, inputs: Array) -> Array:
        self.inputs = inputs
        outputs = self.lane.buffer(self.name, len(self.bias))
        self.lane.multiply(inputs, self.weight.T, outputs, start=self.bias)
        return outputs

    def backward(self, errors: Array, learns: bool, by_inputs: Array | None) -> None:
        lane = self.lane
        if learns:
            lane.multiply(errors.T, self.inputs, lane.gradients(*self._weights).reshape(self.weight.shape))
            lane.sum_rows(errors, lane.gradients(*self._biases)[None])
        if by_inputs is not None:
            lane.multiply(errors, self.weight[:, -by_inputs.shape[1] :], by_inputs)


class SwishLayer(Linear):
    """A linear layer followed by swish."""

    def forward(self, inputs: Array) -> Array:
        outputs = super().forward(inputs)
        self.slopes = self.lane.buffer(f"{self.name} slopes", len(self.bias)).reshape(-1)
        self.lane.tape.add(kernels.swish, outputs.reshape(-1), self.slopes)
        return outputs

    def backward(self, errors: Array, learns: bool, by_inputs: Array | None) -> None:
        self.lane.tape.add(kernels.scale, errors.reshape(-1), self.slopes)
        super().backward(errors, learns, by_inputs)


class Lstm:
    """An LSTM layer. `memories` are the sequences' initial states, and `next_memories` receives their final states.

    One step's matrix product has only a row per sequence. That is too small for BLAS, so it always uses tiles.
    """

    def __init__(self, lane: Lane, name: str, lstm: Any, memories: Array) -> None:
        self.lane = lane
        self.name = name
        self.lstm = lstm
        self.width = lstm.hidden_size
        self.memories = memories
        self.next_memories = aligned_zeros(*memories.shape)
        self.input_weight = lane.weights(lstm.weight_ih_l0).reshape(4 * self.width, -1)
        self.hidden_weight = lane.weights(lstm.weight_hh_l0).reshape(4 * self.width, -1)
        self._biases = lstm.bias_ih_l0, lstm.bias_hh_l0
        self.gates = lane.buffer(f"{name} gates", 4 * self.width)
        self.hidden_before, *self.cells = (lane.buffer(f"{name} {label}", self.width) for label in _KEPT_BY_LSTM)

    def forward(self, inputs: Array) -> Array:
        lane = self.lane
        bias = aligned_zeros(1, 4 * self.width)
        self.inputs = inputs
        outputs = lane.buffer(self.name, self.width)
        lane.sum_rows(lane.weights(*self._biases).reshape(2, -1), bias)
        lane.multiply(inputs, self.input_weight.T, self.gates, start=bias)
        copy(lane.tape, self.memories, self.next_memories)
        transposed = lane.tiles.packed("LSTM", self.hidden_weight.T)
        kept = self.hidden_before, *self.cells
        for step in range(lane.length):
            gates = self.gates[step :: lane.length]
            lane.tiles.multiply(self.next_memories[:, : self.width], transposed, gates, start=gates)
            lane.tape.add(forward, step, self.gates, self.next_memories, *kept, outputs)
        return outputs

    def backward(self, errors: Array, learns: bool, by_inputs: Array | None) -> None:
        lane = self.lane
        lstm = self.lstm
        by_cells = aligned_zeros(len(self.memories), self.width)
        copy(lane.tape, np.zeros_like(by_cells), by_cells)
        for step in reversed(range(lane.length)):
            lane.tape.add(backward, step, errors, self.gates, *self.cells, by_cells)
            if step:
                earlier = errors[step - 1 :: lane.length]
                lane.tiles.multiply(self.gates[step :: lane.length], self.hidden_weight, earlier, start=earlier)
        if learns:
            for weight, inputs in ((lstm.weight_ih_l0, self.inputs), (lstm.weight_hh_l0, self.hidden_before)):
                lane.multiply(self.gates.T, inputs, lane.gradients(weight).reshape(4 * self.width, -1))
            lane.sum_rows(self.gates, lane.gradients(*self._biases).reshape(2, -1))
        if by_inputs is not None:
            lane.multiply(self.gates, self.input_weight, by_inputs)


class Chain:
    """A sequence of layers."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def forward(self, inputs: Array) -> Array:
        self._hidden = []
        for layer in self.layers:
            inputs = layer.forward(inputs)
            self._hidden.append(inputs)
        return self._hidden.pop()

    def backward(self, errors: Array, learns: bool = True, by_inputs: Array | None = None) -> None:
        """Record the backward passes in reverse order. Each hidden output is overwritten with its gradient."""
        first, *others = self.layers
        for layer, below in zip(reversed(others), reversed(self._hidden), strict=True):
            layer.backward(errors, learns, below)
            errors = below
        first.backward(errors, learns, by_inputs)


def swish_layers(lane: Lane, name: str, layers: Sequence[nn.Linear]) -> list[Layer]:
    return [SwishLayer(lane, f"{name} {number}", [layer]) for number, layer in enumerate(layers)]


class Network(Chain):
    """One pass through an actor or a critic. The output is all its heads, side by side.

    Passes with the same `scratch` name share their hidden buffers, which keeps those in the cache. Only the latest such
    pass can be backpropagated.
    """

    def __init__(self, lane: Lane, module: Any, name: str, scratch: str, memories: Array) -> None:
        hidden = [layer for layer in module.body.layers if isinstance(layer, nn.Linear)]
        layers = swish_layers(lane, scratch, hidden)
        self.next_memories = memories
        for memory in module.body.memory:
            layers.append(lstm := Lstm(lane, f"{scratch} LSTM", memory.lstm, memories))
            self.next_memories = lstm.next_memories
        super().__init__([*layers, Linear(lane, name, heads_of(module))])
