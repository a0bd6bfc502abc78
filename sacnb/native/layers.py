"""Layers with a forward and a backward pass. A call computes nothing: it records kernels on the lane's tape.

`errors` are the loss's gradient with respect to a layer's outputs, and `grad_inputs` with respect to its inputs.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn

from . import kernels
from .compiler import Array, aligned_zeros
from .flat import Segment, side_by_side
from .lane import Lane
from .products import copy


class Layer(Protocol):
    def forward(self, inputs: Array) -> Array: ...

    def backward(self, errors: Array, learns: bool, grad_inputs: Array | None) -> None: ...


class Linear:
    """One or more of torch's linear layers on the same inputs. `tensors` are their weights and biases, side by side.

    Layers with the same `name` share their buffers.
    """

    def __init__(self, lane: Lane, name: str, tensors: Segment) -> None:
        self.lane = lane
        self.name = name
        self._weights = [tensor for tensor in tensors if tensor.ndim > 1]
        self._biases = tensors[len(self._weights) :]
        self.size = sum(map(len, self._weights))
        self.weight = lane.weights(*self._weights).reshape(self.size, -1)
        self.bias = lane.weights(*self._biases)

    @property
    def grad_weight(self) -> Array:
        return self.lane.gradients(*self._weights).reshape(self.size, -1)

    @property
    def grad_bias(self) -> Array:
        """The gradient of the bias, with a row for each of an LSTM's two."""
        return self.lane.gradients(*self._biases).reshape(-1, self.size)

    def forward(self, inputs: Array) -> Array:
        self.inputs = inputs
        outputs = self.lane.scratch(self.name, len(inputs), self.size)
        self.lane.multiply(inputs, self.weight.T, outputs, self.bias)
        return outputs

    def backward(self, errors: Array, learns: bool, grad_inputs: Array | None) -> None:
        """Record the weights' gradients if `learns`, then the gradient of the last input columns into `grad_inputs`.

        The pass may overwrite `errors`, and `grad_inputs` may be the input buffer itself.
        """
        lane = self.lane
        if learns:
            lane.multiply(errors.T, self.inputs, self.grad_weight)
            lane.sum_rows(errors, self.grad_bias)
        if grad_inputs is not None:
            lane.multiply(errors, self.weight[:, -grad_inputs.shape[1] :], grad_inputs)


class SwishLayer(Linear):
    """A linear layer followed by swish."""

    def forward(self, inputs: Array) -> Array:
        outputs = super().forward(inputs)
        self.slopes = self.lane.scratch(f"{self.name} slopes", outputs.size)
        self.lane.record(kernels.swish, outputs.reshape(-1), self.slopes)
        return outputs

    def backward(self, errors: Array, learns: bool, grad_inputs: Array | None) -> None:
        self.lane.record(kernels.scale, errors.reshape(-1), self.slopes)
        super().backward(errors, learns, grad_inputs)


class Lstm(Linear):
    """An LSTM: a linear layer from the inputs to the gates, followed by the steps of the sequences.

    `memories` are the sequences' initial states, and `next_memories` receives their final states. One step's matrix
    product has only a row per sequence. That is too small for BLAS, so it always uses tiles.
    """

    def __init__(self, lane: Lane, name: str, lstm: Any, memories: Array) -> None:
        super().__init__(lane, name, [lstm.weight_ih_l0, lstm.bias_ih_l0, lstm.bias_hh_l0])
        self.lstm = lstm
        self.width = lstm.hidden_size
        self.memories = memories
        self.next_memories = aligned_zeros(*memories.shape)
        self.hidden_weight = lane.weights(lstm.weight_hh_l0).reshape(self.size, -1)
        self.both_biases = self.bias.reshape(2, -1)
        self.bias = aligned_zeros(1, self.size)  # their sum

    def forward(self, inputs: Array) -> Array:
        lane = self.lane
        self.length = len(inputs) // len(self.memories)
        labels = "outputs", "hidden states before", "cells before", "squashed cells"
        outputs, *self.kept = (lane.scratch(f"{self.name} {label}", len(inputs), self.width) for label in labels)
        lane.sum_rows(self.both_biases, self.bias)
        self.gates = super().forward(inputs)
        copy(lane.tape, self.memories, self.next_memories)
        transposed = lane.tiles.packed("LSTM", self.hidden_weight.T)
        for step in range(self.length):
            gates = self.gates[step :: self.length]
            lane.tiles.multiply(self.next_memories[:, : self.width], transposed, gates, start=gates)
            lane.record(kernels.lstm_step, step, self.gates, self.next_memories, *self.kept, outputs)
        return outputs

    def backward(self, errors: Array, learns: bool, grad_inputs: Array | None) -> None:
        lane = self.lane
        hidden_before, *cells = self.kept
        grad_cells = aligned_zeros(len(self.memories), self.width)
        copy(lane.tape, aligned_zeros(*grad_cells.shape), grad_cells)
        for step in reversed(range(self.length)):
            lane.record(kernels.lstm_step_gradients, step, errors, self.gates, *cells, grad_cells)
            if step:
                earlier = errors[step - 1 :: self.length]
                lane.tiles.multiply(self.gates[step :: self.length], self.hidden_weight, earlier, start=earlier)
        if learns:
            lane.multiply(self.gates.T, hidden_before, lane.gradients(self.lstm.weight_hh_l0).reshape(self.size, -1))
        super().backward(self.gates, learns, grad_inputs)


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

    def backward(self, errors: Array, learns: bool = True, grad_inputs: Array | None = None) -> None:
        """Record the backward passes in reverse order. Each hidden output is overwritten with its gradient."""
        first, *others = self.layers
        for layer, below in zip(reversed(others), reversed(self._hidden), strict=True):
            layer.backward(errors, learns, below)
            errors = below
        first.backward(errors, learns, grad_inputs)


def swish_layers(lane: Lane, name: str, layers: Sequence[nn.Linear]) -> list[Linear]:
    return [SwishLayer(lane, f"{name} {number}", side_by_side([layer])) for number, layer in enumerate(layers)]
