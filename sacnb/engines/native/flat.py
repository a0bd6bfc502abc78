"""Moves a learner's weights and Adam state into flat buffers. Its torch tensors become views of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sacnb.core.state import LearnerState
from sacnb.engines.native import kernels
from sacnb.engines.native.tape import LINE_FLOATS, Tape, aligned_zeros
from sacnb.nets.layers import RunningStatistics

ADAM_BLOCK = 1024  # so that the lanes' sum is still in the cache when it is used


def heads_of(network: Any) -> list[nn.Linear]:
    """The layers on top of the body. Side by side they form one last layer."""
    children = (child for child in network.children() if child is not network.body)
    return [module for child in children for module in child.modules() if isinstance(module, nn.Linear)]


def _in_order(network: nn.Module) -> list[Tensor]:
    heads = heads_of(network)
    last: list[Tensor] = [head.weight for head in heads] + [head.bias for head in heads]
    return [tensor for tensor in network.parameters() if not any(tensor is other for other in last)] + last


def _statistics(sensor: nn.Module) -> tuple[np.ndarray, ...]:
    """Live views of a normalizer's mean, spread and count; none if the observation is taken as it is."""
    if not isinstance(sensor, RunningStatistics):
        return ()
    return sensor.mean.numpy(), sensor.spread.numpy(), sensor.count.numpy().reshape(1)


def _share(whole: slice, lane: int, lanes: int) -> slice:
    """No two lanes write to one cache line."""
    size = LINE_FLOATS * math.ceil((whole.stop - whole.start) / lanes / LINE_FLOATS)
    return slice(*(min(whole.start + size * edge, whole.stop) for edge in (lane, lane + 1)))


class FlatState:
    """`rows` has three: the weights, Adam's means and Adam's squares. Each network starts a cache line."""

    def __init__(self, state: LearnerState) -> None:
        self.state = state
        networks = state.networks
        critics = [critic for critic in networks.critics if critic.body is not networks.actor.body]
        self.parts = [_in_order(network) for network in (networks.actor, *critics)]
        self.parts += [[tensor] for tensor in networks.parameters(recurse=False)]
        tensors = [tensor for part in self.parts for tensor in part]
        self._places: dict[int, slice] = {}
        end = 0
        for part in self.parts:
            for tensor in part:
                self._places[id(tensor)] = slice(end, end := end + tensor.numel())
            end += -end % LINE_FLOATS
        self.rows = aligned_zeros(3, end)
        self.weights = self.rows[0]
        self.steps = np.zeros(len(state.groups), np.float32)
        self.normalizers = [_statistics(sensor) for sensor in networks.normalizer.sensors]
        for tensor in tensors:
            tensor.data = self._view(0, tensor).copy_(tensor.detach())
        for group, step in zip(state.groups, torch.from_numpy(self.steps), strict=True):
            group.steps[:] = [step] * len(group.parameters)
            group.means[:] = [self._view(1, tensor) for tensor in group.parameters]
            group.squares[:] = [self._view(2, tensor) for tensor in group.parameters]

    def _view(self, row: int, tensor: Tensor) -> Tensor:
        return torch.from_numpy(self.rows[row, self.place([tensor])]).view(tensor.shape)

    def place(self, tensors: Sequence[Tensor]) -> slice:
        """Where tensors lie that follow each other."""
        return slice(self._places[id(tensors[0])].start, self._places[id(tensors[-1])].stop)

    def steps_of(self, lane: int, gradients: np.ndarray, rates: np.ndarray) -> Tape:
        """Adam and the soft update on one lane's share of every network. `gradients` has a row per lane."""
        tape, lanes, total = Tape(), len(gradients), aligned_zeros(ADAM_BLOCK)
        for index, group in enumerate(self.state.groups):
            trained = set(map(id, group.parameters))
            for part in (part for part in self.parts if id(part[0]) in trained):
                share = _share(self.place(part), lane, lanes)
                tape.add(kernels.adam, self.rows, gradients, share.start, share.stop, self.steps[index:], rates, total)
        for networks in self.state.networks.followers():
            target, source = (self.weights[_share(self.place(_in_order(each)), lane, lanes)] for each in networks)
            tape.add(kernels.blend, target, source, self.state.workload.tau)
        return tape
