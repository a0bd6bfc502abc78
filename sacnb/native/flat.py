"""Moves weights and Adam's state into flat buffers."""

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

Normalizer = tuple[np.ndarray, ...]  # live views of a mean, a spread and a count; none if there is nothing to do
ADAM_BLOCK = 1024  # so that the lanes' sum is still in the cache when it is used


def heads_of(network: Any) -> list[nn.Linear]:
    """The layers on top of the body. Side by side they form one last layer."""
    children = (child for child in network.children() if child is not network.body)
    return [module for child in children for module in child.modules() if isinstance(module, nn.Linear)]


def _in_order(network: nn.Module) -> list[Tensor]:
    heads = heads_of(network)
    last: list[Tensor] = [head.weight for head in heads] + [head.bias for head in heads]
    return [tensor for tensor in network.parameters() if not any(tensor is other for other in last)] + last


def _statistics(sensor: nn.Module) -> Normalizer:
    if not isinstance(sensor, RunningStatistics):
        return ()
    return sensor.mean.numpy(), sensor.spread.numpy(), sensor.count.numpy().reshape(1)


def _share(whole: slice, lane: int, lanes: int) -> slice:
    """No two lanes write to one cache line."""
    size = LINE_FLOATS * math.ceil((whole.stop - whole.start) / lanes / LINE_FLOATS)
    start = min(whole.start + size * lane, whole.stop)
    return slice(start, min(start + size, whole.stop))


class Flat:
    """`rows` has three: the weights, Adam's means and Adam's squares. The weights' tensors become views of the first.

    Each part lies in one piece, and starts a cache line. Each group of parts has its own count of Adam's steps.
    """

    def __init__(
        self, workload: Workload, shapes: Shapes, parts: list[list[Tensor]], normalizers: list[Normalizer], groups: int
    ) -> None:
        """`shapes` are those of the columns that the weights learn from."""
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
        """Where tensors lie that follow each other."""
        return slice(self._places[id(tensors[0])].start, self._places[id(tensors[-1])].stop)

    def _trained(self, group: int) -> list[list[Tensor]]:
        return self.parts

    def steps_of(self, lane: int, gradients: np.ndarray, rates: np.ndarray) -> Tape:
        """Adam on one lane's share of every part. `gradients` has a row per lane."""
        tape = Tape()
        block = aligned_zeros(ADAM_BLOCK)
        for group in range(len(self.steps)):
            for part in self._trained(group):
                share = _share(self.place(part), lane, len(gradients))
                tape.add(kernels.adam, self.rows, gradients, share.start, share.stop, self.steps[group:], rates, block)
        return tape


class FlatState(Flat):
    """A learner's. Each network is a part, and the state of its optimizers becomes views too."""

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
        """With the soft update."""
        tape = super().steps_of(lane, gradients, rates)
        lanes = len(gradients)
        for networks in self.state.networks.followers():
            target, source = (self.weights[_share(self.place(_in_order(each)), lane, lanes)] for each in networks)
            tape.add(kernels.blend, target, source, self.workload.tau)
        return tape
