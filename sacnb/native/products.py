"""Matrix products on a tape, either through SciPy's BLAS or in tiles that fit the processor's registers.

All planning happens when a product is recorded.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address
from threadpoolctl import ThreadpoolController

from . import tile_code
from .compiler import WORD, entry_to
from .tape import LINE_FLOATS, Tape, aligned_zeros

_BLAS_IS_SET = threading.Lock()


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Set the BLAS thread count for the duration of the block, unless another such block is active.

    threadpoolctl's context manager would add a tenth to the time of a small update.
    """
    if not _BLAS_IS_SET.acquire(blocking=False):  # the count is process-wide, and the lock's holder restores it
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
        _BLAS_IS_SET.release()


@cache
def _sgemm() -> int:
    """Return the address of a tape entry that calls SciPy's sgemm."""
    return entry_to(get_cython_function_address("scipy.linalg.cython_blas", "sgemm"), [WORD] * 13)


def _layout(matrix: np.ndarray) -> tuple[int, int]:
    """Return a matrix's BLAS transpose flag ("N" or "T", as a character code) and leading dimension."""
    rows, columns = matrix.shape
    row_step, column_step = (step // matrix.itemsize for step in matrix.strides)
    if column_step == 1 or columns == 1:
        return ord("N"), row_step if rows > 1 else columns
    assert row_step == 1 or rows == 1
    return ord("T"), column_step


def multiply(
    tape: Tape, left: np.ndarray, right: np.ndarray, result: np.ndarray, start: np.ndarray | None = None
) -> None:
    """Record `result = start + left @ right` as a BLAS call. `start` defaults to zero."""
    (rows, depth) = left.shape
    columns = right.shape[1]
    assert right.shape == (depth, columns)
    assert result.shape == (rows, columns)
    assert _layout(result)[0] == ord("N")
    if start is not None and start is not result:
        copy(tape, np.broadcast_to(start, result.shape), result)
    # BLAS is column-major, so it computes the transposed product. It takes every number by address.
    numbers = np.array([*_layout(right), *_layout(left), _layout(result)[1], rows, columns, depth, 0, 0], np.int32)
    numbers[-2:].view(np.float32)[:] = 1, start is not None
    b_order, b_step, a_order, a_step, c_step, m, n, k, alpha, beta = range(
        numbers.ctypes.data, numbers.ctypes.data + numbers.nbytes, numbers.itemsize
    )
    a, b, c = (matrix.ctypes.data for matrix in (left, right, result))
    words = [b_order, a_order, n, m, k, alpha, b, b_step, a, a_step, beta, c, c_step]
    tape.add_entry(_sgemm(), words, keep=(numbers, left, right, result))


MOST_DEPTH = 512  # of one pass, so that a panel of the right matrix stays in the cache
NEAR_BYTES = 2**15  # a matrix that spans at most this is read in place, without packing
ROWS_WORTH_A_COPY = 24


def _pieces(size: int, piece: int) -> Iterator[tuple[slice, int]]:
    """Yield (range, piece size): first the range of all whole pieces, then any remainder as one piece."""
    whole = size - size % piece
    if whole:
        yield slice(0, whole), piece
    if whole < size:
        yield slice(whole, size), size - whole


def _lies_in_rows(matrix: np.ndarray) -> bool:
    """Return whether each row of the matrix is contiguous."""
    return matrix.shape[1] <= 1 or matrix.strides[1] == matrix.itemsize


def _where(matrix: np.ndarray) -> tuple[int, int]:
    """Return a matrix's address and its row stride in bytes."""
    return matrix.ctypes.data, matrix.strides[0]


def copy(tape: Tape, source: np.ndarray, target: np.ndarray) -> None:
    """Record `target[:] = source`. The source may be transposed."""
    assert source.shape == target.shape
    assert len(source)
    assert _lies_in_rows(target)
    if _lies_in_rows(source):
        for first in range(0, source.shape[1], tile_code.tile_columns()):
            source_panel, target_panel = (
                matrix[:, first : first + tile_code.tile_columns()] for matrix in (source, target)
            )
            tape.add_entry(
                tile_code.copy(target_panel.shape[1]),
                [len(target_panel), *_where(source_panel), *_where(target_panel)],
                (source_panel, target_panel),
            )
        return
    side = min(tile_code.vector_floats(), 1 << min(source.shape).bit_length() - 1)
    words = [*source.T.shape, *_where(source.T), *_where(target)]
    tape.add_entry(tile_code.transposition(side), words, (source, target))


class Tiles:
    """A recorder of tiled matrix products on one tape, with scratch buffers for packed operands."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._scratch: dict[str, np.ndarray] = {}

    def packed(self, name: str, matrix: np.ndarray) -> np.ndarray:
        """Record a row-major copy of `matrix`, and return it. The next copy with this name may overwrite it."""
        line = matrix.shape[1]
        if line > tile_code.tile_columns():
            line = LINE_FLOATS * (math.ceil(line / LINE_FLOATS) | 1)  # odd, so that rows spread over the cache
        if len(self._scratch.get(name, ())) < (size := len(matrix) * line):
            self._scratch[name] = aligned_zeros(size)
        packed = self._scratch[name][:size].reshape(-1, line)[:, : matrix.shape[1]]
        copy(self.tape, matrix, packed)
        return packed

    def _add_tiles(self, left: np.ndarray, right: np.ndarray, result: np.ndarray, start: np.ndarray) -> None:
        """Record the product as up to four calls: the full tiles, and the smaller tiles at the edges."""
        for across, width in _pieces(result.shape[1], tile_code.tile_columns()):
            for down, height in _pieces(len(result), tile_code.TILE_ROWS):
                left_part = left[down]
                right_part = right[:, across]
                start_part = start[down, across]
                result_part = result[down, across]
                counts = len(result_part) // height, result_part.shape[1] // width, len(right_part)
                words = [
                    *counts,
                    *_where(left_part),
                    left_part.strides[1],
                    *_where(right_part),
                    *_where(start_part),
                    *_where(result_part),
                ]
                self.tape.add_entry(
                    tile_code.product(height, width), words, (left_part, right_part, start_part, result_part)
                )

    def _one_pass(self, left: np.ndarray, right: np.ndarray, result: np.ndarray, start: np.ndarray) -> None:
        """Record a product of at most `MOST_DEPTH` depth, packing the operands that would be slow to read in place."""
        width = tile_code.tile_columns()
        if left.shape[1] * left.strides[1] > NEAR_BYTES and result.shape[1] > width:
            left = self.packed("left", left)
        is_near = len(right) * right.strides[0] <= NEAR_BYTES or right.strides[0] <= 4 * width
        if _lies_in_rows(right) and (is_near or len(left) < ROWS_WORTH_A_COPY):
            self._add_tiles(left, right, result, start)
            return
        for panel in (slice(first, first + width) for first in range(0, result.shape[1], width)):
            self._add_tiles(left, self.packed("right", right[:, panel]), result[:, panel], start[:, panel])

    def multiply(
        self, left: np.ndarray, right: np.ndarray, result: np.ndarray, start: np.ndarray | None = None
    ) -> None:
        """Record `result = start + left @ right` in tiles. `start` defaults to zero."""
        assert (len(left), right.shape[1]) == result.shape
        assert left.shape[1] == len(right) > 0
        start = np.broadcast_to(aligned_zeros(result.shape[1]) if start is None else start, result.shape)
        assert _lies_in_rows(result)
        assert _lies_in_rows(start)
        for first in range(0, len(right), MOST_DEPTH):
            depth = slice(first, first + MOST_DEPTH)
            self._one_pass(left[:, depth], right[depth], result, result if first else start)
