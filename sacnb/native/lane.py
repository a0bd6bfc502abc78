"""Lanes, which record the work on a slice of a batch, and the `LossHead` protocol that each algorithm implements."""

from collections.abc import Container
from functools import cache, partial
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

from sacnb.core.aliases import Arrays, Columns, Shape

from . import kernels
from .compiler import Array, Tape, aligned_zeros, f32
from .flat import Flat
from .products import Tiles, copy, multiply

ALL_ROWS = slice(None)
NO_GRADIENTS = np.zeros(0)


def as_matrix(values: Array) -> Array:
    """View a column as a matrix: of bytes, or of float32. Gathering only moves bits, so that serves int64 too."""
    rows = (values.transpose(0, 2, 3, 1) if values.ndim == 4 else values).reshape(len(values), -1)
    return rows if rows.dtype == np.uint8 else rows.view(f32)


def _empty_column(rows: int, shape: Shape, kind: DTypeLike) -> Array:
    """Return zeros for the rows of a column. Images are channels-last in memory."""
    if len(shape) != 3:
        return np.zeros((rows, *shape), kind)
    channels, *sides = shape
    return np.zeros((rows, *sides, channels), kind).transpose(0, 3, 1, 2)


class Need(NamedTuple):
    """A buffer that is filled from a batch column before a lane's tape plays."""

    column: str
    buffer: Array
    first_column: int = 0  # of the buffer
    step: int = 1  # between the rows that it takes
    is_whole_batch: bool = False


class Lane:
    """A tape of everything that is computed for `size` rows of a batch. It can play on any such rows."""

    def __init__(
        self, flat: Flat, tiled: bool, size: int, batch_size: int = 0, gradients: Array = NO_GRADIENTS
    ) -> None:
        """Start an empty tape. Without a `batch_size` and a buffer of `gradients`, it is for acting or for rewards."""
        self.flat = flat
        self.workload = flat.workload
        self.size = size
        self.batch_size = batch_size or size
        self.length = self.workload.steps_per_sequence if batch_size else 1
        self.noise = aligned_zeros(size, self.workload.continuous)
        self._gradients = gradients
        self.bounds = np.cumsum([0, *self.workload.branches], dtype=np.int64)  # the edges of the branches
        self.feature_columns = list(starmap(slice, pairwise([0, *accumulate(self.workload.encoded_sizes)])))
        self.features = cache(self._features)
        self.shared_column = cache(self.column)  # for a column that several passes read, and none changes
        self.tape = Tape()
        self.record = self.tape.add
        self.tiles = Tiles(self.tape)
        self.multiply = self.tiles.multiply if tiled else partial(multiply, self.tape)
        # A buffer for passes to share, which keeps it in the cache: the same name and shape give the same memory.
        self.scratch = cache(lambda name, *shape: aligned_zeros(*shape))
        self._needs: list[Need] = []

    def buffer(self, *shape: int) -> Array:
        """Return a new buffer with one row per lane row."""
        return aligned_zeros(self.size, *shape)

    def sum_rows(self, values: Array, sums: Array) -> None:
        """Record the sum of the rows of `values` into each row of `sums`."""
        self.multiply(np.ones((len(sums), len(values)), f32), values, sums)

    def weights(self, *tensors: Tensor) -> Array:
        """Return a flat view of the weights of these consecutive tensors."""
        return self.flat.weights[self.flat.place(tensors)]

    def gradients(self, *tensors: Tensor) -> Array:
        """Return a flat view of this lane's gradients for these consecutive tensors."""
        return self._gradients[self.flat.place(tensors)]

    def _fill(self, need: Need) -> Array:
        if need.buffer.size:
            self._needs.append(need)
        return need.buffer

    def column(self, name: str) -> Array:
        """Return a buffer that is filled with the lane's rows of a batch column before the tape plays."""
        kind = np.int64 if name == "discrete_actions" else f32
        return self._fill(Need(name, _empty_column(self.size, self.flat.shapes[name], kind)))

    def memories(self, name: str | None) -> Array:
        """Return a buffer of the sequences' initial memories: from the column `name`, or zeros if it is None."""
        buffer = aligned_zeros(self.size // self.length, self.workload.memory_size)
        return self._fill(Need(name, buffer, step=self.length)) if name else buffer

    def by_signal(self, group: str) -> Array:
        """Return a buffer with the column "<group>/<signal>" of every reward signal, side by side."""
        buffer = self.buffer(len(self.workload.reward_signals))
        for index, signal in enumerate(self.workload.reward_signals):
            self._fill(Need(f"{group}/{signal.name}", buffer, index))
        return buffer

    def _features(self, moment: str) -> Array:
        """Return a buffer with the normalized vector observations, and room for the images' encodings between them."""
        features = self.buffer(sum(self.workload.encoded_sizes))
        for index, (size, *other_sides) in enumerate(self.workload.observations):
            first = self.feature_columns[index].start
            if size and not other_sides:
                self._fill(Need(f"{moment}/{index}", features, first))
            if statistics := self.flat.normalizers[index]:
                self.record(kernels.normalize, features, first, *statistics, aligned_zeros(size))
        return features

    def joined(self, name: str, parts: Arrays) -> Array:
        """Record the concatenation of `parts` along the columns, and return its scratch buffer."""
        result = self.scratch(name, self.size, sum(part.shape[1] for part in parts))
        first = 0
        for part in parts:
            copy(self.tape, part, result[:, first : first + part.shape[1]])
            first += part.shape[1]
        return result

    def row_weights(self) -> tuple[Array, Array]:
        """Return each row's weight in a mean that skips padding, and the one weight in a mean that counts it."""
        masks = self._fill(Need("masks", aligned_zeros(self.batch_size), is_whole_batch=True))
        masked = self.buffer()
        unmasked = np.zeros(1)
        self.record(kernels.weigh_rows, masks, self.column("masks"), masked, unmasked)
        return masked, unmasked

    def probabilities(self, head: Array, first_logit: int, allowed: Array) -> Array:
        """Record the masked softmax of the logits in `head`, and return its buffer."""
        probabilities = self.buffer(allowed.shape[1])
        if self.workload.branches:
            self.record(kernels.masked_softmax, head, first_logit, allowed, self.bounds, probabilities)
        return probabilities

    def one_hot_actions(self) -> Array:
        """Record the one-hot encoding of the stored discrete actions, and return its buffer."""
        one_hot_actions = self.buffer(sum(self.workload.branches))
        if one_hot_actions.size:
            self.record(kernels.one_hot, self.column("discrete_actions"), self.bounds, one_hot_actions)
        return one_hot_actions

    def reading(self, columns: Columns, order: Array | None = None, rows: slice = ALL_ROWS) -> Tape:
        """Return a tape that gathers these `rows` of a batch from `columns`, and then runs the lane's tape.

        `order` has the numbers of the rows that form the batch. Without it, `columns` is the batch.
        """
        if order is None:
            order = np.arange(self.batch_size, dtype=np.int64)
        gathering = Tape()
        for need in self._needs:
            taken = ALL_ROWS if need.is_whole_batch else slice(rows.start, rows.stop, need.step)
            places = order[taken]
            if not places.flags.c_contiguous:  # kernels need contiguous arrays, so copy the row numbers first
                places = places.copy()
                copy(gathering, as_matrix(order)[taken], as_matrix(places))
            source = as_matrix(columns[need.column])
            kernel = kernels.gather_levels if source.dtype == np.uint8 else kernels.gather
            gathering.add(kernel, source, places, as_matrix(need.buffer), need.first_column)
        return Tape(gathering, self.tape)

    def staging(self, as_bytes: Container[str] = ()) -> Columns:
        """Return fixed arrays to copy a whole batch into, one for each column that the lane reads."""
        kinds = {need.column: np.uint8 if need.column in as_bytes else need.buffer.dtype for need in self._needs}
        return {name: _empty_column(self.batch_size, self.flat.shapes[name], kind) for name, kind in kinds.items()}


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
