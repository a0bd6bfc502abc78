"""Lanes, which record the work on a slice of a batch, and the `LossHead` protocol that each algorithm implements."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from . import kernels
from .flat import Flat
from .products import Tiles, copy, multiply
from .tape import Tape, aligned_zeros

Array = np.ndarray


class Source(NamedTuple):
    """A column's array, and the indices of the rows that form the batch."""

    values: Array
    rows: Array


class _Need(NamedTuple):
    """A request to gather rows of a batch column into a buffer before the tape plays."""

    column: str
    rows: slice  # of the batch
    buffer: Array
    first_column: int


def _as_floats(values: Array) -> Array:
    """View an array as a float32 matrix. Gathering only moves bits, so one kernel then serves integers too."""
    return values.reshape(len(values), -1).view(np.float32)


class Lane:
    """A slice of a batch's rows, with named buffers and a tape of everything computed for those rows."""

    def __init__(
        self, flat: Flat, rows: slice, noise: Array, rates: Array, gradients: Array, tiled: bool, length: int = 1
    ) -> None:
        """Start an empty tape.

        `noise` covers the whole batch, and `gradients` is this lane's buffer. A sequence has `length` rows.
        """
        self.length = length
        self.tiled = tiled
        self.flat = flat
        self.workload = flat.workload
        self.rows = rows
        self.size = rows.stop - rows.start
        self._batch_size = len(noise)
        self.noise = noise[rows]
        self.rates = rates
        self._gradients = gradients
        self.bounds = np.cumsum([0, *self.workload.branches], dtype=np.int64)  # the edges of the branches
        self.tape = Tape()
        self.tiles = Tiles(self.tape)
        self.needs: list[_Need] = []
        self._buffers: dict[tuple[str, tuple[int, ...]], Array] = {}

    def buffer(self, name: str, *shape: int) -> Array:
        """Return a buffer with one row per lane row. The same name and shape give the same memory."""
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = aligned_zeros(self.size, *shape)
        return self._buffers[name, shape]

    def multiply(self, left: Array, right: Array, result: Array, start: Array | None = None) -> None:
        """Record `result = start + left @ right`. Views are allowed, and `start` may be one row or `result`."""
        if self.tiled:
            self.tiles.multiply(left, right, result, start)
        else:
            multiply(self.tape, left, right, result, start)

    def sum_rows(self, values: Array, sums: Array) -> None:
        """Record the sum of the rows of `values` into each row of `sums`."""
        self.multiply(np.ones((len(sums), len(values)), np.float32), values, sums)

    def weights(self, *tensors: Tensor) -> Array:
        """Return a flat view of the weights of these consecutive tensors."""
        return self.flat.weights[self.flat.place(tensors)]

    def gradients(self, *tensors: Tensor) -> Array:
        """Return a flat view of this lane's gradients for these consecutive tensors."""
        return self._gradients[self.flat.place(tensors)]

    def _fill(self, buffer: Array, column: str, rows: slice, first_column: int = 0) -> Array:
        """Request that `buffer` be filled from a batch column before the tape plays; return `buffer`."""
        if buffer.size:
            self.needs.append(_Need(column, rows, buffer, first_column))
        return buffer

    def column(self, name: str) -> Array:
        """Return a buffer that is filled with the lane's rows of a batch column before the tape plays."""
        kind = np.int64 if name == "discrete_actions" else np.float32
        return self._fill(np.zeros((self.size, *self.flat.shapes[name]), kind), name, self.rows)

    def memories(self, name: str | None) -> Array:
        """Return a buffer of the sequences' initial memories: from the column `name`, or zeros if it is None."""
        buffer = np.zeros((self.size // self.length, self.workload.memory_size), np.float32)
        return self._fill(buffer, name, slice(self.rows.start, self.rows.stop, self.length)) if name else buffer

    def beside(self, rows: int) -> "Lane":
        """Return a lane on the same tape, for layers with a different number of rows.

        The new lane has no sequences, and cannot read batch columns.
        """
        lane = Lane(self.flat, slice(0, rows), self.noise, self.rates, self._gradients, self.tiled)
        lane.tape = self.tape
        lane.tiles = self.tiles
        return lane

    def by_signal(self, group: str) -> Array:
        """Return a buffer with the column "<group>/<signal>" of every reward signal, side by side."""
        buffer = self.buffer(group, len(self.workload.reward_signals))
        for index, signal in enumerate(self.workload.reward_signals):
            self._fill(buffer, f"{group}/{signal.name}", self.rows, index)
        return buffer

    def features(self, moment: str) -> Array:
        """Return a buffer with the normalized observations, side by side. `moment` is "obs" or "next_obs"."""
        sizes = [size for (size,) in self.workload.observations]
        features = self.buffer(moment, sum(sizes))
        for index, statistics in enumerate(self.flat.normalizers):
            first = sum(sizes[:index])
            if sizes[index]:
                self._fill(features, f"{moment}/{index}", self.rows, first)
            if statistics:
                self.tape.add(kernels.normalize, features, first, *statistics, np.zeros(sizes[index], np.float32))
        return features

    def joined(self, name: str, parts: Sequence[Array]) -> Array:
        """Record the concatenation of `parts` along the columns, and return its buffer."""
        result = self.buffer(name, sum(part.shape[1] for part in parts))
        first = 0
        for part in parts:
            copy(self.tape, part, result[:, first : first + part.shape[1]])
            first += part.shape[1]
        return result

    def row_weights(self) -> tuple[Array, Array]:
        """Return each row's weight in a mean that skips padding, and the one weight in a mean that counts it."""
        masks = self._fill(np.zeros(self._batch_size, np.float32), "masks", slice(None))
        masked = self.buffer("row weights")
        unmasked = np.zeros(1)
        self.tape.add(kernels.weigh_rows, masks, self.rows.start, masked, unmasked)
        return masked, unmasked

    def probabilities(self, head: Array, first_logit: int, allowed: Array) -> Array:
        """Record the masked softmax of the logits in `head`, and return its buffer."""
        probabilities = self.buffer("probabilities", allowed.shape[1])
        if self.workload.branches:
            self.tape.add(kernels.masked_softmax, head, first_logit, allowed, self.bounds, probabilities)
        return probabilities

    def reading(self, sources: Mapping[str, Source]) -> Tape:
        """Return a tape that gathers the lane's columns from `sources`, and then runs the lane's tape."""
        gathering = Tape()
        for column, rows, buffer, first_column in self.needs:
            values, order = sources[column]
            places = order[rows]
            if not places.flags.c_contiguous:  # kernels need contiguous arrays, so gather the row indices first
                places = np.zeros(len(buffer), np.int64)
                picked = np.arange(len(order), dtype=np.int64)[rows].copy()
                gathering.add(kernels.gather, _as_floats(order), picked, _as_floats(places), 0)
            gathering.add(kernels.gather, _as_floats(values), places, _as_floats(buffer), first_column)
        return Tape(gathering, self.tape)


def staging(lanes: Sequence[Lane], rows: int) -> dict[str, Source]:
    """Return fixed arrays to copy a batch into, one for each column that the lanes need."""
    shapes = lanes[0].flat.shapes
    order = np.arange(rows, dtype=np.int64)
    needs = (need for lane in lanes for need in lane.needs)
    return {need.column: Source(np.zeros((rows, *shapes[need.column]), need.buffer.dtype), order) for need in needs}


class Decision(NamedTuple):
    """The output buffers of acting, in the order that `Act` returns them."""

    actions: Array
    memories: Array
    sigmas: Array
    probabilities: Array


class LossHead(Protocol):
    """The part of the native engine that is specific to an algorithm."""

    def decide(self, lane: Lane) -> Decision:
        """Record the pass that computes actions, and return its output buffers."""

    def differentiate(self, lane: Lane) -> Array:
        """Record all passes, up to the gradients of every trained weight; return the lane's buffer of losses."""

    def statistics(self, losses: list[float]) -> list[float]:
        """Return the update's statistics, given the losses summed over the lanes. It is called after the step."""
