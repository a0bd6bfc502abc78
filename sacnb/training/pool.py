"""Preallocated columns whose rows are used again."""

import numpy as np

from sacnb.workloads.workload import Columns

GROWTH = 1.25


class RowPool:
    """The first rows that it gets fix its columns."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self._free, self._free_count = np.empty(0, np.int64), 0  # a stack

    @property
    def capacity(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.columns.values())

    def _grow(self, missing: int) -> None:
        before, after = self.capacity, int(GROWTH * (self.capacity + missing))
        for values in self.columns.values():  # in place, so that the system can move pages instead of copying
            values.resize((after, *values.shape[1:]), refcheck=False)
        self._free.resize(after, refcheck=False)
        self._release(np.arange(before, after))

    def _release(self, rows: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(rows)] = rows
        self._free_count += len(rows)

    def add(self, columns: Columns) -> np.ndarray:
        """It returns the numbers of the rows."""
        if not self.columns:
            self.columns = {name: np.empty((0, *values.shape[1:]), values.dtype) for name, values in columns.items()}
        count = len(next(iter(columns.values())))
        if count > self._free_count:
            self._grow(count - self._free_count)
        self._free_count -= count
        rows = self._free[self._free_count : self._free_count + count].copy()
        for name, values in columns.items():
            if values.size:
                self.columns[name][rows] = values
        return rows

    def take(self, rows: np.ndarray) -> Columns:
        """A copy of these rows, which are then free."""
        self._release(rows)
        return {name: values.take(rows, 0) for name, values in self.columns.items()}

    def shrink(self) -> np.ndarray:
        """Give up the free rows. It returns the new number of each row."""
        used = np.setdiff1d(np.arange(self.capacity), self._free[: self._free_count])
        moved_to = np.zeros(self.capacity, np.int64)
        moved_to[used] = np.arange(len(used))
        self.columns = {name: values.take(used, 0) for name, values in self.columns.items()}
        self._free, self._free_count = np.empty(len(used), np.int64), 0
        return moved_to
