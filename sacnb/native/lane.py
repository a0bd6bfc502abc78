"""Some rows of a batch, with the named buffers and the tape of all that is computed for them.

What an algorithm adds to the native engine.
"""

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
    """Where a column lies, and which of its rows make the batch."""

    values: Array
    rows: Array


class _Need(NamedTuple):
    column: str
    rows: slice  # of the batch
    buffer: Array
    first_column: int


def _as_floats(values: Array) -> Array:
    """Gathering only moves bits, so one kernel serves whole numbers too."""
    return values.reshape(len(values), -1).view(np.float32)


class Lane:
    def __init__(
        self, flat: Flat, rows: slice, noise: Array, rates: Array, gradients: Array, tiled: bool, length: int = 1
    ) -> None:
        """`noise` is the whole batch's, and `gradients` are the lane's own. A sequence has `length` rows."""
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
        """One row per step. The same name and shape give the same memory."""
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = aligned_zeros(self.size, *shape)
        return self._buffers[name, shape]

    def multiply(self, left: Array, right: Array, result: Array, start: Array | None = None) -> None:
        """Record `result = start + left @ right`. Views will do, and `start` may be one row, or the result."""
        if self.tiled:
            self.tiles.multiply(left, right, result, start)
        else:
            multiply(self.tape, left, right, result, start)

    def sum_rows(self, values: Array, sums: Array) -> None:
        """Into each row of `sums`."""
        self.multiply(np.ones((len(sums), len(values)), np.float32), values, sums)

    def weights(self, *tensors: Tensor) -> Array:
        return self.flat.weights[self.flat.place(tensors)]

    def gradients(self, *tensors: Tensor) -> Array:
        return self._gradients[self.flat.place(tensors)]

    def _fill(self, buffer: Array, column: str, rows: slice, first_column: int = 0) -> Array:
        if buffer.size:
            self.needs.append(_Need(column, rows, buffer, first_column))
        return buffer

    def column(self, name: str) -> Array:
        """A column of the batch. It is there before the tape starts."""
        kind = np.int64 if name == "discrete_actions" else np.float32
        return self._fill(np.zeros((self.size, *self.flat.shapes[name]), kind), name, self.rows)

    def memories(self, name: str | None) -> Array:
        """Those that the sequences start with: from a column of the batch, or zeros."""
        buffer = np.zeros((self.size // self.length, self.workload.memory_size), np.float32)
        return self._fill(buffer, name, slice(self.rows.start, self.rows.stop, self.length)) if name else buffer

    def beside(self, rows: int) -> "Lane":
        """A lane on the same tape, for layers on another number of rows. It has no sequences, and reads no columns."""
        lane = Lane(self.flat, slice(0, rows), self.noise, self.rates, self._gradients, self.tiled)
        lane.tape = self.tape
        lane.tiles = self.tiles
        return lane

    def by_signal(self, group: str) -> Array:
        """The columns of all reward signals, side by side."""
        buffer = self.buffer(group, len(self.workload.reward_signals))
        for index, signal in enumerate(self.workload.reward_signals):
            self._fill(buffer, f"{group}/{signal.name}", self.rows, index)
        return buffer

    def features(self, moment: str) -> Array:
        """The normalized observations of "obs" or "next_obs", side by side."""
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
        result = self.buffer(name, sum(part.shape[1] for part in parts))
        first = 0
        for part in parts:
            copy(self.tape, part, result[:, first : first + part.shape[1]])
            first += part.shape[1]
        return result

    def row_weights(self) -> tuple[Array, Array]:
        """Each row's weight in a mean that skips padding, and the one weight in a mean that counts it."""
        masks = self._fill(np.zeros(self._batch_size, np.float32), "masks", slice(None))
        masked = self.buffer("row weights")
        unmasked = np.zeros(1)
        self.tape.add(kernels.weigh_rows, masks, self.rows.start, masked, unmasked)
        return masked, unmasked

    def probabilities(self, head: Array, first_logit: int, allowed: Array) -> Array:
        probabilities = self.buffer("probabilities", allowed.shape[1])
        if self.workload.branches:
            self.tape.add(kernels.masked_softmax, head, first_logit, allowed, self.bounds, probabilities)
        return probabilities

    def reading(self, sources: Mapping[str, Source]) -> Tape:
        """The lane's tape, after gathering what it needs from these sources."""
        gathering = Tape()
        for column, rows, buffer, first_column in self.needs:
            values, order = sources[column]
            places = order[rows]
            if not places.flags.c_contiguous:  # a kernel cannot skip, so the tape first picks the rows' numbers
                places = np.zeros(len(buffer), np.int64)
                picked = np.arange(len(order), dtype=np.int64)[rows].copy()
                gathering.add(kernels.gather, _as_floats(order), picked, _as_floats(places), 0)
            gathering.add(kernels.gather, _as_floats(values), places, _as_floats(buffer), first_column)
        return Tape(gathering, self.tape)


def staging(lanes: Sequence[Lane], rows: int) -> dict[str, Source]:
    """Fixed arrays to copy a batch into, for each column that the lanes need."""
    shapes = lanes[0].flat.shapes
    order = np.arange(rows, dtype=np.int64)
    needs = (need for lane in lanes for need in lane.needs)
    return {need.column: Source(np.zeros((rows, *shapes[need.column]), need.buffer.dtype), order) for need in needs}


class Decision(NamedTuple):
    """Buffers in the order that `Act` returns them."""

    actions: Array
    memories: Array
    sigmas: Array
    probabilities: Array


class LossHead(Protocol):
    def decide(self, lane: Lane) -> Decision:
        """Record acting."""

    def differentiate(self, lane: Lane) -> Array:
        """Record all passes, up to the gradients of every trained weight. It returns the lane's share of the losses."""

    def statistics(self, losses: list[float]) -> list[float]:
        """After the step, from the losses of all lanes."""
