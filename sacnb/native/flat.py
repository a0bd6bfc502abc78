"""Flat buffers for the weights and Adam's state, shared between the kernels and torch's tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sacnb.core.algorithm import LearnerState
from sacnb.core.layers import RunningStatistics
from sacnb.core.rows import column_shapes
from sacnb.core.workload import Shapes, Workload

from . import kernels
from .tape import LINE_FLOATS, Tape, aligned_zeros

Normalizer = tuple[np.ndarray, ...]  # live views of a mean, a spread and a count; empty if not normalized
ADAM_BLOCK = 1024  # so that the lanes' sum is still in the cache when it is used


def heads_of(network: Any) -> list[nn.Linear]:
    """Return the linear layers on top of a network's body. Side by side, they form one output layer."""
    children = (child for child in network.children() if child is not network.body)
    return [module for child in children for module in child.modules() if isinstance(module, nn.Linear)]


def _in_order(network: nn.Module) -> list[Tensor]:
    """Return a network's parameters with the heads' weights and then their biases last, so that each is contiguous."""
    heads = heads_of(network)
    last: list[Tensor] = [head.weight for head in heads] + [head.bias for head in heads]
    return [tensor for tensor in network.parameters() if not any(tensor is other for other in last)] + last


def _statistics(sensor: nn.Module) -> Normalizer:
    if not isinstance(sensor, RunningStatistics):
        return ()
    return sensor.mean.numpy(), sensor.spread.numpy(), sensor.count.numpy().reshape(1)


def _share(whole: slice, lane: int, lanes: int) -> slice:
    """Return one lane's slice of `whole`, in whole cache lines so that no two lanes write to the same line."""
    size = LINE_FLOATS * math.ceil((whole.stop - whole.start) / lanes / LINE_FLOATS)
    start = min(whole.start + size * lane, whole.stop)
    return slice(start, min(start + size, whole.stop))


class Flat:
    """One flat buffer whose three `rows` are the weights, Adam's first moments and Adam's second moments.

    The weight tensors become views of the first row. Each part (a list of tensors) is contiguous and starts on a cache
    line. Each group of parts has a separate Adam step count.
    """

    def __init__(
        self, workload: Workload, shapes: Shapes, parts: list[list[Tensor]], normalizers: list[Normalizer], groups: int
    ) -> None:
        """Move the tensors of `parts` into the buffer. `shapes` gives the row shape of each batch column."""
        self.workload = workload
        self.shapes = shapes
        self.parts = parts
        self.normalizers = normalizers
        self._places: dict[int, slice] = {}
        end = 0
        for part in parts:
            for tensor in part:
                self._places[id(tensor)] = slice(end, end := end + tensor.numel())
            end += -end % LINE_FLOATS
        self.rows = aligned_zeros(3, end)
        self.steps = np.zeros(groups, np.float32)
        self.weights = self.rows[0]
        for tensor in (tensor for part in parts for tensor in part):
            tensor.data = self._view(0, tensor).copy_(tensor.detach())

    def _view(self, row: int, tensor: Tensor) -> Tensor:
        return torch.from_numpy(self.rows[row, self.place([tensor])]).view(tensor.shape)

    def place(self, tensors: Sequence[Tensor]) -> slice:
        """Return the slice of the buffer that these consecutive tensors occupy."""
        return slice(self._places[id(tensors[0])].start, self._places[id(tensors[-1])].stop)

    def _trained(self, group: int) -> list[list[Tensor]]:
        return self.parts

    def steps_of(self, lane: int, gradients: np.ndarray, rates: np.ndarray) -> Tape:
        """Return a tape that runs Adam on one lane's share of every trained part. `gradients` has a row per lane."""
        tape = Tape()
        block = aligned_zeros(ADAM_BLOCK)
        for group in range(len(self.steps)):
            for part in self._trained(group):
                share = _share(self.place(part), lane, len(gradients))
                tape.add(kernels.adam, self.rows, gradients, share.start, share.stop, self.steps[group:], rates, block)
        return tape


class FlatState(Flat):
    """A learner's flat buffer, with one part per network. The optimizers' state tensors become views too."""

    def __init__(self, state: LearnerState) -> None:
        self.state = state
        networks = state.networks
        critics = [critic for critic in networks.critics if critic.body is not networks.actor.body]
        parts = [_in_order(network) for network in (networks.actor, *critics)]
        parts += [[tensor] for tensor in networks.parameters(recurse=False)]
        normalizers = [_statistics(sensor) for sensor in networks.normalizer.sensors]
        super().__init__(state.workload, column_shapes(state.workload), parts, normalizers, len(state.groups))
        for group, step in zip(state.groups, torch.from_numpy(self.steps), strict=True):
            group.steps[:] = [step] * len(group.parameters)
            group.means[:] = [self._view(1, tensor) for tensor in group.parameters]
            group.squares[:] = [self._view(2, tensor) for tensor in group.parameters]

    def _trained(self, group: int) -> list[list[Tensor]]:
        trained = set(map(id, self.state.groups[group].parameters))
        return [part for part in self.parts if id(part[0]) in trained]

    def steps_of(self, lane: int, gradients: np.ndarray, rates: np.ndarray) -> Tape:
        """Return a tape that runs Adam and then the soft update on one lane's share of the weights."""
        tape = super().steps_of(lane, gradients, rates)
        lanes = len(gradients)
        for networks in self.state.networks.followers():
            target, source = (self.weights[_share(self.place(_in_order(network)), lane, lanes)] for network in networks)
            tape.add(kernels.blend, target, source, self.workload.tau)
        return tape
