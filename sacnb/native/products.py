"""Matrix products on a tape, through SciPy's BLAS.

Matrix products in tiles that fit the processor's registers. All planning is done when they are recorded.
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
    """threadpoolctl's own context manager would cost a tenth of a small update."""
    if not _BLAS_IS_SET.acquire(blocking=False):  # the count is the process's, and another thread will restore it
        yield
        return
    changed = [(library, before) for library in _blas_libraries() if (before := library.get_num_threads()) != count]
    for library, _ in changed:
        library.set_num_threads(count)
    try:
        yield
    finally:
        for library, before in changed:
            library.set_num_threads(before)
        _BLAS_IS_SET.release()


@cache
def _sgemm() -> int:
    return entry_to(get_cython_function_address("scipy.linalg.cython_blas", "sgemm"), [WORD] * 13)


def _layout(matrix: np.ndarray) -> tuple[int, int]:
    """BLAS's letter for a matrix that is stored as it is or transposed, and the distance between its lines."""
    rows, columns = matrix.shape
    row_step, column_step = (step // matrix.itemsize for step in matrix.strides)
    if column_step == 1 or columns == 1:
        return ord("N"), row_step if rows > 1 else columns
    assert row_step == 1 or rows == 1
    return ord("T"), column_step


def multiply(
    tape: Tape, left: np.ndarray, right: np.ndarray, result: np.ndarray, start: np.ndarray | None = None
) -> None:
    (rows, depth) = left.shape
    columns = right.shape[1]
    assert right.shape == (depth, columns)
    assert result.shape == (rows, columns)
    assert _layout(result)[0] == ord("N")
    if start is not None and start is not result:
        copy(tape, np.broadcast_to(start, result.shape), result)
    # BLAS counts columns first, so it gets the transposed product. It takes every number by address.
    numbers = np.array([*_layout(right), *_layout(left), _layout(result)[1], rows, columns, depth, 0, 0], np.int32)
    numbers[-2:].view(np.float32)[:] = 1, start is not None
    b_order, b_step, a_order, a_step, c_step, m, n, k, alpha, beta = range(
        numbers.ctypes.data, numbers.ctypes.data + numbers.nbytes, numbers.itemsize
    )
    a, b, c = (matrix.ctypes.data for matrix in (left, right, result))
    words = [b_order, a_order, n, m, k, alpha, b, b_step, a, a_step, beta, c, c_step]
    tape.add_entry(_sgemm(), words, keep=(numbers, left, right, result))


MOST_DEPTH = 512  # of one pass, so that a panel of the right matrix stays in the cache
NEAR_BYTES = 2**15  # a matrix that spans no more is read where it lies
ROWS_WORTH_A_COPY = 24


def _pieces(size: int, piece: int) -> Iterator[tuple[slice, int]]:
    """As many whole pieces as fit, and then the rest as one."""
    whole = size - size % piece
    if whole:
        yield slice(0, whole), piece
    if whole < size:
        yield slice(whole, size), size - whole


def _lies_in_rows(matrix: np.ndarray) -> bool:
    return matrix.shape[1] <= 1 or matrix.strides[1] == matrix.itemsize


def _where(matrix: np.ndarray) -> tuple[int, int]:
    return matrix.ctypes.data, matrix.strides[0]


def copy(tape: Tape, source: np.ndarray, target: np.ndarray) -> None:
    """Record `target[:] = source`. The source may be transposed."""
    assert source.shape == target.shape
    assert len(source)
    assert _lies_in_rows(target)
    if _lies_in_rows(source):
        for first in range(0, source.shape[1], tile_code.tile_columns()):
            old, new = (matrix[:, first : first + tile_code.tile_columns()] for matrix in (source, target))
            tape.add_entry(tile_code.copy(new.shape[1]), [len(new), *_where(old), *_where(new)], (old, new))
        return
    side = min(tile_code.vector_floats(), 1 << min(source.shape).bit_length() - 1)
    words = [*source.T.shape, *_where(source.T), *_where(target)]
    tape.add_entry(tile_code.transposition(side), words, (source, target))


class Tiles:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._scratch: dict[str, np.ndarray] = {}

    def packed(self, name: str, matrix: np.ndarray) -> np.ndarray:
        """A copy in rows, which lasts until the next one of this name."""
        line = matrix.shape[1]
        if line > tile_code.tile_columns():
            line = LINE_FLOATS * (math.ceil(line / LINE_FLOATS) | 1)  # odd, so that rows spread over the cache
        if len(self._scratch.get(name, ())) < (size := len(matrix) * line):
            self._scratch[name] = aligned_zeros(size)
        packed = self._scratch[name][:size].reshape(-1, line)[:, : matrix.shape[1]]
        copy(self.tape, matrix, packed)
        return packed

    def _add_tiles(self, left: np.ndarray, right: np.ndarray, result: np.ndarray, start: np.ndarray) -> None:
        for across, width in _pieces(result.shape[1], tile_code.tile_columns()):
            for down, height in _pieces(len(result), tile_code.TILE_ROWS):
                factors = left[down]
                lines = right[:, across]
                begun = start[down, across]
                part = result[down, across]
                counts = len(part) // height, part.shape[1] // width, len(lines)
                words = [*counts, *_where(factors), factors.strides[1], *_where(lines), *_where(begun), *_where(part)]
                self.tape.add_entry(tile_code.product(height, width), words, (factors, lines, begun, part))

    def _one_pass(self, left: np.ndarray, right: np.ndarray, result: np.ndarray, start: np.ndarray) -> None:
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
        assert (len(left), right.shape[1]) == result.shape
        assert left.shape[1] == len(right) > 0
        start = np.broadcast_to(aligned_zeros(result.shape[1]) if start is None else start, result.shape)
        assert _lies_in_rows(result)
        assert _lies_in_rows(start)
        for first in range(0, len(right), MOST_DEPTH):
            depth = slice(first, first + MOST_DEPTH)
            self._one_pass(left[:, depth], right[depth], result, result if first else start)
