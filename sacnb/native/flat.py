"""Flat buffers for the weights and Adam's state, shared between the kernels and torch's tensors."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sacnb.core.algorithm import LearnerState
from sacnb.core.aliases import Shapes
from sacnb.core.layers import RunningStatistics, Tensors
from sacnb.core.rows import column_shapes
from sacnb.core.sac import SacSettings
from sacnb.core.workload import Workload

from . import kernels
from .compiler import LINE_FLOATS, Array, Tape, aligned_zeros

Segment = Tensors  # tensors that follow one another in the buffer
Normalizer = tuple[Array, ...]  # live views of a mean, a spread and a count; empty if not normalized
ADAM_BLOCK = 1024  # so that the lanes' sum is still in the cache when it is used


def side_by_side(layers: Sequence[nn.Linear]) -> Segment:
    """Return the layers' weights and then their biases. In that order, layers on the same inputs form one layer."""
    return [getattr(layer, name) for name in ("weight", "bias") for layer in layers]


def heads_of(network: Any) -> Segment:
    """Return the tensors of the linear layers on top of a network's body, side by side."""
    children = (child for child in network.children() if child is not network.body)
    return side_by_side([module for child in children for module in child.modules() if isinstance(module, nn.Linear)])


def _in_order(network: nn.Module) -> Segment:
    """Return a network's parameters, with those of its heads last."""
    heads = heads_of(network)
    return [tensor for tensor in network.parameters() if tensor not in set(heads)] + heads


def _statistics(sensor: nn.Module) -> Normalizer:
    if not isinstance(sensor, RunningStatistics):
        return ()
    return sensor.mean.numpy(), sensor.spread.numpy(), sensor.count.numpy().reshape(1)


@dataclass(eq=False)
class Flat:
    """One flat buffer whose three `rows` are the weights, Adam's first moments and Adam's second moments.

    The tensors of `segments` become views of the first row. Each segment is contiguous and starts on a cache line.
    """

    workload: Workload
    shapes: Shapes  # of a row of each batch column
    normalizers: list[Normalizer]
    rates: Array  # the learning rate, then any other scheduled values; tapes read them as they play
    segments: list[Segment]
    groups: list[list[Segment]]  # the segments that each Adam trains, with a step count per group
    followers: Sequence[Sequence[Segment]] = ()  # the soft update's (target, source) pairs

    def __post_init__(self) -> None:
        self._places = {}
        end = 0
        for segment in self.segments:
            for tensor in segment:
                self._places[tensor] = slice(end, end := end + tensor.numel())
            end += -end % LINE_FLOATS
        self.rows = aligned_zeros(3, end)
        self.steps = aligned_zeros(len(self.groups))
        self.weights = self.rows[0]
        for tensor in self._places:
            tensor.data = self.view(0, tensor).copy_(tensor.detach())

    def without_normalizers(self) -> "Flat":
        """Return the same buffer, for passes whose observations are normalized already."""
        plain = copy.copy(self)
        plain.normalizers = [()] * len(self.normalizers)
        return plain

    def view(self, row: int, tensor: Tensor) -> Tensor:
        """Return a tensor's place in one row of the buffer, as a tensor of the same shape."""
        return torch.from_numpy(self.rows[row, self._places[tensor]]).view_as(tensor)

    def place(self, tensors: Sequence[Tensor]) -> slice:
        """Return the slice of the buffer that these consecutive tensors occupy."""
        return slice(self._places[tensors[0]].start, self._places[tensors[-1]].stop)

    def steps_of(self, lane: int, gradients: Array) -> Tape:
        """Return a tape that runs Adam and then the soft update on one lane's share. `gradients` has a row per lane."""

        def share(segment: Segment) -> tuple[int, int]:
            """Return where the lane's share starts and stops. No two lanes write to the same cache line."""
            whole = self.place(segment)
            size = LINE_FLOATS * math.ceil((whole.stop - whole.start) / len(gradients) / LINE_FLOATS)
            start = min(whole.start + size * lane, whole.stop)
            return start, min(start + size, whole.stop)

        tape = Tape()
        block = aligned_zeros(ADAM_BLOCK)
        for group, segments in enumerate(self.groups):
            for segment in segments:
                tape.add(kernels.adam, self.rows, gradients, *share(segment), self.steps[group:], self.rates, block)
        for pair in self.followers:
            target, source = (self.weights[slice(*share(segment))] for segment in pair)
            tape.add(kernels.blend, target, source, SacSettings.of(self.workload).tau)
        return tape


def flatten(state: LearnerState) -> Flat:
    """Move a learner's weights and Adam's state into a flat buffer, with one segment per network."""
    networks = state.networks
    critics = [critic for critic in networks.critics if critic.body is not networks.actor.body]
    segments = [_in_order(network) for network in (networks.actor, *critics)]
    segments += [[tensor] for tensor in networks.parameters(recurse=False)]
    groups = [[segment for segment in segments if segment[0] in set(group.parameters)] for group in state.groups]
    followers = [(_in_order(target), _in_order(source)) for target, source in networks.followers()]
    normalizers = [_statistics(sensor) for sensor in networks.normalizer.sensors]
    rates = np.zeros(len(state.rates))
    flat = Flat(state.workload, column_shapes(state.workload), normalizers, rates, segments, groups, followers)
    for group, step in zip(state.groups, torch.from_numpy(flat.steps), strict=True):
        group.steps[:] = [step] * len(group.parameters)
        group.means[:] = [flat.view(1, tensor) for tensor in group.parameters]
        group.squares[:] = [flat.view(2, tensor) for tensor in group.parameters]
    return flat
