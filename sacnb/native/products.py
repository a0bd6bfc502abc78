"""Matrix products on a tape, either through SciPy's BLAS or in tiles that fit the processor's registers.

All planning happens when a product is recorded.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address
from threadpoolctl import ThreadpoolController

from . import tile_code
from .compiler import LINE_FLOATS, WORD, Array, Tape, aligned_zeros, entry_to, f32

MAX_INNER_SIZE = 512  # of one pass, so that a panel of the right matrix stays in the cache
MAX_UNPACKED_BYTES = 2**15  # a matrix that spans at most this is read in place, without packing
MIN_ROWS_TO_PACK = 24
_BLAS_THREADS_LOCK = threading.Lock()


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Set the BLAS thread count for the duration of the block, unless another such block is active.

    threadpoolctl's context manager would add a tenth to the time of a small update.
    """
    if not _BLAS_THREADS_LOCK.acquire(blocking=False):  # the count is process-wide, and the lock's holder restores it
        yield
        return
    changed = []
    try:
        for library in _blas_libraries():
            if (before := library.get_num_threads()) != count:
                changed.append((library, before))
                library.set_num_threads(count)
        yield
    finally:
        for library, before in changed:
            library.set_num_threads(before)
        _BLAS_THREADS_LOCK.release()


@cache
def _sgemm() -> int:
    """Return the address of a tape entry that calls SciPy's sgemm."""
    return entry_to(get_cython_function_address("scipy.linalg.cython_blas", "sgemm"), [WORD] * 13)


def _layout(matrix: Array) -> tuple[int, int]:
    """Return a matrix's BLAS transpose flag ("N" or "T", as a character code) and leading dimension."""
    rows, columns = matrix.shape
    row_step, column_step = (step // matrix.itemsize for step in matrix.strides)
    if column_step == 1 or columns == 1:
        return ord("N"), row_step if rows > 1 else columns
    assert row_step == 1 or rows == 1
    return ord("T"), column_step


def multiply(tape: Tape, left: Array, right: Array, result: Array, start: Array | None = None) -> None:
    """Record `result = start + left @ right` as a BLAS call. `start` defaults to zero."""
    rows, columns = result.shape
    depth = len(right)
    assert left.shape == (rows, depth)
    assert right.shape == (depth, columns)
    left_order, left_step = _layout(left)
    right_order, right_step = _layout(right)
    result_order, result_step = _layout(result)
    assert result_order == ord("N")
    if start is not None and start is not result:
        copy(tape, np.broadcast_to(start, result.shape), result)
    # BLAS is column-major, so it computes the transposed product. It takes every number by address.
    beta = float(start is not None)
    arguments = [
        right_order, left_order, columns, rows, depth, 1.0, right, right_step, left, left_step, beta, result,
        result_step,
    ]  # fmt: skip
    arrays = [np.asarray(value, np.int32 if isinstance(value, int) else f32) for value in arguments]
    tape.add_entry(_sgemm(), [array.ctypes.data for array in arrays], keep=arrays)


def spans(size: int, most: int) -> list[slice]:
    """Split a range of `size` into slices of `most`. The last slice may reach past the end."""
    return [slice(first, first + most) for first in range(0, size, most)]


def _pieces(size: int, piece: int) -> Iterator[tuple[slice, int]]:
    """Yield (range, piece size): first the range of all whole pieces, then any remainder as one piece."""
    whole = size - size % piece
    if whole:
        yield slice(0, whole), piece
    if whole < size:
        yield slice(whole, size), size - whole


def _lies_in_rows(matrix: Array) -> bool:
    """Return whether each row of the matrix is contiguous."""
    return matrix.shape[1] <= 1 or matrix.strides[1] == matrix.itemsize


def _add(tape: Tape, entry: int, numbers: Sequence[int], *matrices: Array) -> None:
    """Record a call to an entry of `tile_code`, which takes numbers and then each matrix's address and row stride."""
    words = [*numbers]
    for matrix in matrices:
        words += matrix.ctypes.data, matrix.strides[0]
    tape.add_entry(entry, words, keep=matrices)


def copy(tape: Tape, source: Array, target: Array) -> None:
    """Record `target[:] = source`. The source may be transposed."""
    assert source.shape == target.shape
    assert len(source)
    assert _lies_in_rows(target)
    if _lies_in_rows(source):
        for panel in spans(source.shape[1], tile_code.tile_columns()):
            rows, columns = source[:, panel].shape
            _add(tape, tile_code.copy(columns), [rows], source[:, panel], target[:, panel])
    else:
        side = min(tile_code.vector_floats(), 1 << min(source.shape).bit_length() - 1)
        _add(tape, tile_code.transposition(side), source.T.shape, source.T, target)


class Tiles:
    """A recorder of tiled matrix products on one tape, with scratch buffers for packed operands."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._scratch: dict[str, Array] = {}

    def packed(self, name: str, matrix: Array) -> Array:
        """Record a row-major copy of `matrix`, and return it. The next copy with this name may overwrite it."""
        line = matrix.shape[1]
        if line > tile_code.tile_columns():
            line = LINE_FLOATS * (math.ceil(line / LINE_FLOATS) | 1)  # odd, so that rows spread over the cache
        if len(self._scratch.get(name, ())) < (size := len(matrix) * line):
            self._scratch[name] = aligned_zeros(size)
        packed = self._scratch[name][:size].reshape(-1, line)[:, : matrix.shape[1]]
        copy(self.tape, matrix, packed)
        return packed

    def _add_tiles(self, left: Array, right: Array, result: Array, start: Array, offsets: int = 0) -> None:
        """Record the product as up to four calls: the full tiles, and the smaller tiles at the edges.

        `offsets` is the address of a table, for a `left` that is a table too: see `multiply_indirect`.
        """
        for across, width in _pieces(result.shape[1], tile_code.tile_columns()):
            for down, height in _pieces(len(result), tile_code.TILE_ROWS):
                rows, columns = result[down, across].shape
                numbers = rows // height, columns // width, len(right), offsets or left.strides[1]
                matrices = left[down], right[:, across], start[down, across], result[down, across]
                _add(self.tape, tile_code.product(height, width, offsets > 0), numbers, *matrices)

    def _one_pass(self, left: Array, right: Array, result: Array, start: Array) -> None:
        """Record a product within `MAX_INNER_SIZE`, packing the operands that would be slow to read in place."""
        width = tile_code.tile_columns()
        if left.shape[1] * left.strides[1] > MAX_UNPACKED_BYTES and result.shape[1] > width:
            left = self.packed("left", left)
        is_near = len(right) * right.strides[0] <= MAX_UNPACKED_BYTES or right.strides[0] <= 4 * width
        if _lies_in_rows(right) and (is_near or len(left) < MIN_ROWS_TO_PACK):
            self._add_tiles(left, right, result, start)
            return
        for panel in spans(result.shape[1], width):
            self._add_tiles(left, self.packed("right", right[:, panel]), result[:, panel], start[:, panel])

    def multiply(self, left: Array, right: Array, result: Array, start: Array | None = None) -> None:
        """Record `result = start + left @ right` in tiles. `start` defaults to zero."""
        assert (len(left), right.shape[1]) == result.shape
        assert left.shape[1] == len(right) > 0
        start = np.broadcast_to(aligned_zeros(result.shape[1]) if start is None else start, result.shape)
        assert _lies_in_rows(result)
        assert _lies_in_rows(start)
        for depth in spans(len(right), MAX_INNER_SIZE):
            self._one_pass(left[:, depth], right[depth], result, start)
            start = result

    def multiply_indirect(self, left: Sequence[Array], right: Array, result: Array, bias: Array) -> None:
        """Record `result = bias + left @ right`, which is a convolution that copies no windows.

        `left` is two tables: its element (i, j) is the float at the address `rows[i] + columns[j]`.
        """
        rows, columns = left
        self.tape.keep(columns)
        start = np.broadcast_to(bias, result.shape)
        for depth in spans(len(right), MAX_INNER_SIZE):
            self._add_tiles(rows, right[depth], result, start, columns[depth].ctypes.data)
            start = result
