"""Replay buffers, and the samplers that choose each batch's rows.

All buffers draw the same rows from the same random numbers. Large observations are stored as separate frames, so a
step's `next_obs` and the next step's `obs` share one array.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
import torch

from .aliases import Array, Columns, NamedValues, RandomGenerator, Shapes
from .batch import Batch, check_columns, column_type
from .errors import InputError
from .rows import column_shapes
from .workload import Workload

# Below these counts of values, a frame's object overhead takes more memory than a second copy.
MIN_PER_ROW = 256
MIN_PER_FRAME = 64
CHUNK_BYTES = 2**21
GROWTH = 1.125

Sample = NamedValues  # the rows of each column, as one kind of buffer reads them


def framed_columns(shapes: Shapes) -> set[str]:
    """Return the columns to store frame by frame: all images, and large observations that also have a `next_obs`."""
    twice = {name: math.prod(shape) for name, shape in shapes.items() if name.startswith("next_obs/")}
    large = [name for name, size in twice.items() if size >= MIN_PER_FRAME and sum(twice.values()) > MIN_PER_ROW]
    images = [name for name, shape in shapes.items() if len(shape) == 3]
    return {*large, *(name.removeprefix("next_") for name in large), *images}


def layout_in(replay: object, column: torch.Tensor) -> torch.memory_format:
    """Return the memory layout in which a buffer, or a class of buffers, gives this column."""
    is_channels_last = column.dim() == 4 and getattr(replay, "is_channels_last", False)
    return torch.channels_last if is_channels_last else torch.contiguous_format


def laid_out_as_in(replay: object, column: torch.Tensor) -> torch.Tensor:
    """Return images in a buffer's layout. Pooling is ten times as fast on channels-last images."""
    layout = layout_in(replay, column)
    return column.contiguous(memory_format=layout) if layout is torch.channels_last else column


class Placement(Protocol):
    """The fields of a `Plan` that a buffer needs."""

    @property
    def device(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...


class Replay(ABC):
    """A ring buffer of whole sequences that drops the oldest when full. Its memory grows as it fills."""

    def __init__(self, workload: Workload, capacity: int, plan: Placement, shapes: Shapes | None = None) -> None:
        """Create an empty buffer. `shapes`, if given, replaces the workload's columns."""
        self.shapes = shapes or column_shapes(workload)
        self.length = workload.steps_per_sequence
        self.sequences_per_batch = workload.rows // self.length
        self.capacity = capacity + -capacity % self.length
        self.device = plan.device
        self.dtype = plan.dtype
        self.framed = framed_columns(self.shapes)
        self.fields = {name: self._empty(name) for name in self.shapes}
        self._frames: WeakValueDictionary[int, Array] = WeakValueDictionary()  # by checksum
        self._offsets = np.arange(self.length)
        self.rows_per_chunk = self.length * max(1, CHUNK_BYTES // (self.length * workload.row_bytes))
        self.clear()

    def __len__(self) -> int:
        return self._size

    def clear(self) -> None:
        self._size = self._next = 0

    def add(self, columns: Columns) -> None:
        """Append rows; raise InputError unless they are whole sequences with the right columns."""
        rows = len(columns["masks"])
        if rows % self.length:
            raise InputError(f"{rows} rows are not whole sequences of {self.length}")
        check_columns(columns, self.shapes, rows)
        done = 0
        while done < rows:
            count = min(rows - done, self.capacity - self._next)
            for name in self.shapes:
                self._write(name, self._next, columns[name][done : done + count])
            done += count
            self._size = max(self._size, self._next + count)
            self._next = (self._next + count) % self.capacity

    def overwrite(self, name: str, values: Array) -> None:
        """Replace one column in all rows. The buffer must not have wrapped around."""
        assert len(values) == self._size == self._next
        self._write(name, 0, values)

    def draw(self, random: RandomGenerator, batches: int = 1) -> Array:
        """Return the first row index of each sequence in `batches` batches, drawn with replacement."""
        if not self._size:
            raise InputError("the replay buffer is empty")
        drawn = random.random(batches * self.sequences_per_batch) * (self._size // self.length)
        return drawn.astype(np.int64) * self.length

    def rows_of(self, starts: Array) -> Array:
        """Return the index of every row in the sequences that start at these rows."""
        return starts if self.length == 1 else (starts[:, None] + self._offsets).ravel()

    def chunks(self) -> Iterator[Columns]:
        """Yield every row in small chunks, oldest first."""
        for first in range(0, self._size, self.rows_per_chunk):
            places = np.arange(first, min(first + self.rows_per_chunk, self._size), self.length)
            yield self.columns_at((places + self._next) % self._size)

    def columns_at(self, starts: Array) -> Columns:
        """Return a copy of the sequences that start at these rows."""
        if type(self) is TensorReplay:  # its `read` already returns copied arrays
            return self.read(starts)
        batch = self.to_batch(self.read(starts))
        return {name: tensor.cpu().numpy().copy() for name, tensor in batch.columns().items()}

    def _shared_copy(self, frame: Array) -> Array:
        """Return a copy of the frame, or an equal frame that is already stored. Callers must not write to it."""
        copy = np.array(frame, order="C")
        known = self._frames.setdefault(zlib.crc32(copy.data), copy)
        return known if known is copy or (known.dtype == copy.dtype and np.array_equal(known, copy)) else copy

    def _empty(self, name: str) -> Any:
        """Return the storage of one column, with no rows."""
        return []

    @abstractmethod
    def _write(self, name: str, start: int, values: Array) -> None: ...

    @abstractmethod
    def read(self, starts: Array) -> Sample:
        """Return the sequences that start at these rows, in the form that `to_batch` takes."""

    @abstractmethod
    def to_batch(self, sample: Sample) -> Batch: ...


class RowReplay(Replay):
    """ML-Agents' kind of buffer: a Python list of small arrays per field, stacked into tensors at every update."""

    def _write(self, name: str, start: int, values: Array) -> None:
        rows = map(self._shared_copy, values) if name in self.framed else values.copy()
        self.fields[name][start : start + len(values)] = rows

    def read(self, starts: Array) -> Sample:
        return {
            name: list(chain.from_iterable(rows[start : start + self.length] for start in starts))
            for name, rows in self.fields.items()
        }

    def read_into(self, starts: Array, arrays: Columns) -> None:
        """Write the sequences that start at these rows into an array for each named column."""
        rows = self.rows_of(starts).tolist()
        for name, array in arrays.items():
            field = self.fields[name]
            array[:] = [field[row] for row in rows]

    def to_batch(self, sample: Sample) -> Batch:
        return Batch.from_columns(
            {
                name: torch.as_tensor(np.asarray(rows), dtype=column_type(name, self.dtype), device=self.device)
                for name, rows in sample.items()
            }
        )


class TensorReplay(Replay):
    """A buffer with one array per field in host memory, or a list of frames for a large observation.

    `fields` becomes a new dictionary whenever an array grows, and earlier views of the arrays are then invalid.
    """

    def _empty(self, name: str) -> Any:
        kind = np.int64 if name == "discrete_actions" else np.float32
        return [] if name in self.framed else np.empty((0, *self.shapes[name]), kind)

    def _write(self, name: str, start: int, values: Array) -> None:
        field = self.fields[name]
        stop = start + len(values)
        if name in self.framed:
            field[start:stop] = map(self._shared_copy, self._as_stored(values))
            return
        if stop > len(field):  # in place, so that the system can move pages instead of keeping two copies
            field.resize((min(self.capacity, int(GROWTH * stop)), *field.shape[1:]), refcheck=False)
            self.fields = dict(self.fields)
        field[start:stop] = values

    def _as_stored(self, frames: Array) -> Iterable[Array]:
        return np.asarray(frames, np.float32)

    def _stacked(self, frames: list[Array]) -> Array:
        return np.array(frames)

    def read(self, starts: Array) -> Columns:
        rows = self.rows_of(starts)
        return {
            name: self._stacked([field[row] for row in rows.tolist()]) if name in self.framed else field.take(rows, 0)
            for name, field in self.fields.items()
        }

    def read_into(self, starts: Array, arrays: Columns) -> None:
        """Write the sequences that start at these rows into an array for each named column. None may be framed."""
        rows = self.rows_of(starts)
        for name, array in arrays.items():
            self.fields[name].take(rows, 0, array, "clip")  # with "raise", numpy would copy twice

    def to_batch(self, sample: Sample) -> Batch:
        if self.device != "cpu" or self.dtype != torch.float32:
            sample = {
                name: torch.as_tensor(rows).to(self.device, column_type(name, self.dtype))
                for name, rows in sample.items()
            }
        return Batch.from_columns(sample)


class Sampler:
    """The order in which an algorithm takes batches from its buffer: by default uniformly, with replacement."""

    def __init__(self, random: RandomGenerator) -> None:
        self.random = random

    def draw(self, replay: Replay, batches: int) -> Array:
        """Return the first row index of each sequence in the next `batches` batches."""
        return replay.draw(self.random, batches)


class InEpochs(Sampler):
    """A sampler that shuffles the sequences every epoch and cuts them into batches. Leftovers skip that epoch."""

    _upcoming: Array  # the rest of the epoch
    _stored = 0  # the buffer's size when the epoch began

    def _epoch(self, replay: Replay) -> Array:
        starts = self.random.permutation(len(replay) // replay.length) * replay.length
        size = replay.sequences_per_batch
        return np.resize(starts, max(size, len(starts) // size * size))  # too few for one batch are repeated

    def draw(self, replay: Replay, batches: int) -> Array:
        if not len(replay):
            raise InputError("the buffer is empty")
        if self._stored != len(replay):
            self._upcoming = np.empty(0, np.int64)
            self._stored = len(replay)
        count = batches * replay.sequences_per_batch
        while len(self._upcoming) < count:
            self._upcoming = np.concatenate([self._upcoming, self._epoch(replay)])
        drawn = self._upcoming[:count]
        self._upcoming = self._upcoming[count:]
        return drawn
