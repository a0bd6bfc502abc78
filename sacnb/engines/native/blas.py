"""Matrix products on a tape, through SciPy's BLAS."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  (loads the BLAS, so that threadpoolctl finds it)
from numba.extending import get_cython_function_address
from threadpoolctl import ThreadpoolController

from sacnb.engines.native.machine_code import WORD, entry_to
from sacnb.engines.native.tape import Tape
from sacnb.engines.native.tiles import Array, copy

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


def _layout(matrix: Array) -> tuple[int, int]:
    """BLAS's letter for a matrix that is stored as it is or transposed, and the distance between its lines."""
    rows, columns = matrix.shape
    row_step, column_step = (step // matrix.itemsize for step in matrix.strides)
    if column_step == 1 or columns == 1:
        return ord("N"), row_step if rows > 1 else columns
    assert row_step == 1 or rows == 1
    return ord("T"), column_step


def multiply(tape: Tape, left: Array, right: Array, result: Array, start: Array | None = None) -> None:
    (rows, depth), columns = left.shape, right.shape[1]
    assert right.shape == (depth, columns) and result.shape == (rows, columns) and _layout(result)[0] == ord("N")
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
