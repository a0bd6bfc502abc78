"""Lanes, which record the work on a slice of a batch, and the `LossHead` protocol that each algorithm implements."""

from functools import cache, partial
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from sacnb.core.aliases import Arrays, Columns

from . import kernels
from .compiler import Array, Tape, aligned_zeros, f32
from .flat import Flat
from .products import Tiles, copy, multiply

ALL_ROWS = slice(0, None)
NO_GRADIENTS = np.zeros(0)


def _as_floats(values: Array) -> Array:
    """View an array as a float32 matrix. Gathering only moves bits, so one kernel then serves integers too."""
    return values.reshape(len(values), -1).view(f32)


class Lane:
    """A slice of a batch's rows, with a tape of everything computed for those rows."""

    def __init__(
        self,
        flat: Flat,
        tiled: bool,
        noise: Array,
        rows: slice = ALL_ROWS,
        gradients: Array = NO_GRADIENTS,
        length: int = 1,
        images: Columns | None = None,
    ) -> None:
        """Start an empty tape. The defaults give a lane for forward passes over a whole batch.

        `noise` covers the whole batch, and `gradients` is this lane's buffer. A sequence has `length` rows. The lanes
        of a batch share `images`, which gets the whole batch's array for each image column that they read.
        """
        self.flat = flat
        self.workload = flat.workload
        self.rows = rows
        self.length = length
        self.batch_size = len(noise)
        self.noise = noise[rows]
        self.size = len(self.noise)
        self._gradients = gradients
        self.bounds = np.cumsum([0, *self.workload.branches], dtype=np.int64)  # the edges of the branches
        self._images = {} if images is None else images
        self.feature_columns = list(starmap(slice, pairwise([0, *accumulate(self.workload.encoded_sizes)])))
        self.features = cache(self._features)
        self.tape = Tape()
        self.record = self.tape.add
        self.tiles = Tiles(self.tape)
        self.multiply = self.tiles.multiply if tiled else partial(multiply, self.tape)
        # A buffer for passes to share, which keeps it in the cache: the same name and shape give the same memory.
        self.scratch = cache(lambda name, *shape: aligned_zeros(*shape))
        # What to gather before the tape plays: a batch column, its rows, a buffer, and the buffer's first column.
        self.needs: list[tuple[str, slice, Array, int]] = []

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

    def _fill(self, buffer: Array, column: str, rows: slice, first_column: int = 0) -> Array:
        """Request that `buffer` be filled from a batch column before the tape plays; return `buffer`."""
        if buffer.size:
            self.needs.append((column, rows, buffer, first_column))
        return buffer

    def column(self, name: str) -> Array:
        """Return a buffer that is filled with the lane's rows of a batch column before the tape plays."""
        kind = np.int64 if name == "discrete_actions" else f32
        return self._fill(np.zeros((self.size, *self.flat.shapes[name]), kind), name, self.rows)

    def memories(self, name: str | None) -> Array:
        """Return a buffer of the sequences' initial memories: from the column `name`, or zeros if it is None."""
        buffer = aligned_zeros(self.size // self.length, self.workload.memory_size)
        return self._fill(buffer, name, slice(self.rows.start, self.rows.stop, self.length)) if name else buffer

    def by_signal(self, group: str) -> Array:
        """Return a buffer with the column "<group>/<signal>" of every reward signal, side by side."""
        buffer = self.buffer(len(self.workload.reward_signals))
        for index, signal in enumerate(self.workload.reward_signals):
            self._fill(buffer, f"{group}/{signal.name}", self.rows, index)
        return buffer

    def _features(self, moment: str) -> Array:
        """Return a buffer with the normalized vector observations, and room for the images' encodings between them."""
        features = self.buffer(sum(self.workload.encoded_sizes))
        for index, (size, *image_sides) in enumerate(self.workload.observations):
            first = self.feature_columns[index].start
            if size and not image_sides:
                self._fill(features, f"{moment}/{index}", self.rows, first)
            if statistics := self.flat.normalizers[index]:
                self.record(kernels.normalize, features, first, *statistics, aligned_zeros(size))
        return features

    def images(self, name: str) -> Array:
        """Return the lane's rows of an image column. They are too large to gather, so passes read them in place."""
        channels, *sides = self.flat.shapes[name]
        whole = self._images.setdefault(name, aligned_zeros(self.batch_size, *sides, channels).transpose(0, 3, 1, 2))
        self.tape.keep(whole)
        return whole[self.rows]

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
        masks = self._fill(aligned_zeros(self.batch_size), "masks", ALL_ROWS)
        masked = self.buffer()
        unmasked = np.zeros(1)
        self.record(kernels.weigh_rows, masks, self.rows.start, masked, unmasked)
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

    def reading(self, columns: Columns, order: Array | None = None) -> Tape:
        """Return a tape that gathers the lane's rows from `columns`, and then runs the lane's tape.

        `order` has the numbers of the rows that form the batch. Without it, `columns` is the batch.
        """
        if order is None:
            order = np.arange(self.batch_size, dtype=np.int64)
        gathering = Tape()
        for name, rows, buffer, first_column in self.needs:
            places = order[rows]
            if not places.flags.c_contiguous:  # kernels need contiguous arrays, so copy the row numbers first
                places = places.copy()
                copy(gathering, _as_floats(order)[rows], _as_floats(places))
            gathering.add(kernels.gather, _as_floats(columns[name]), places, _as_floats(buffer), first_column)
        return Tape(gathering, self.tape)

    def staging(self) -> Columns:
        """Return fixed arrays to copy a whole batch into, one for each column that the lanes of the batch read."""
        return self._images | {
            name: np.zeros((self.batch_size, *self.flat.shapes[name]), buffer.dtype)
            for name, _, buffer, _ in self.needs
        }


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
