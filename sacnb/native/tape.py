"""Tapes: recorded calls to compiled code, with all their arguments, that play in one call without the GIL."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

from .compiler import ENTRY, WORD, Kernel, address_of, entry_to, loop, new_entry

LINE_FLOATS = 16  # in a cache line


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line, so that vector loads do not straddle two lines."""
    size = math.prod(shape)
    spare = np.zeros(size + LINE_FLOATS, np.float32)
    first = -spare.ctypes.data // spare.itemsize % LINE_FLOATS
    return spare[first : first + size].reshape(shape)


@cache
def _player() -> Any:
    """Compile and return the function that plays a tape.

    Its argument is the address of a count followed by that many (entry address, arguments address) pairs.
    """
    builder, (count,) = new_entry([WORD])
    with builder.if_then(builder.icmp_signed(">", count, WORD(0))), loop(builder, count) as number:
        call = builder.gep(builder.function.args[0], [builder.mul(number, WORD(2))])
        entry, arguments = (builder.load(builder.gep(call, [WORD(place)])) for place in (1, 2))
        builder.call(builder.inttoptr(entry, ENTRY.as_pointer()), [builder.inttoptr(arguments, WORD.as_pointer())])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(builder))


@cache
def _entry_of(kernel: Kernel) -> int:
    """Compile a kernel, and return the address of a tape entry that calls it."""
    return entry_to(kernel.compiled.address, [cpu_target.target_context.get_value_type(kind) for kind in kernel.types])


def _words(value: Any, kind: Any) -> list[int]:
    """Return a value as 64-bit words in Numba's layout.

    The words do not keep an array alive, so the tape must keep a reference to it.
    """
    if not isinstance(kind, numba.types.Array):
        return [int(np.array(value, kind.name).view(np.int64))]
    if value.dtype != kind.dtype.name or value.ndim != kind.ndim or not value.flags.c_contiguous:
        raise TypeError(f"a kernel needs {kind}, not {numba.typeof(value)}")
    return [0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides]


class Tape:
    """A list of calls to compiled code. Arrays are recorded by address, so kernels see their contents at play time."""

    def __init__(self, *tapes: "Tape") -> None:
        """Start with the calls of `tapes`, in order."""
        self._calls: list[int] = [word for tape in tapes for word in tape._calls]
        self._kept: list[object] = [*tapes]
        self._address = 0

    def add_entry(self, entry: int, words: Sequence[int], keep: object) -> None:
        """Record a call to the entry at this address. `keep` is kept alive, since `words` may point into it."""
        arguments = np.array(words, np.int64)
        self._calls += [entry, arguments.ctypes.data]
        self._kept += [arguments, keep]
        self._address = 0

    def add(self, kernel: Kernel, *arguments: Any) -> None:
        """Record a call to a kernel; raise `TypeError` if an array does not match the kernel's signature."""
        words = [word for value, kind in zip(arguments, kernel.types, strict=True) for word in _words(value, kind)]
        self.add_entry(_entry_of(kernel), words, arguments)

    def play(self) -> None:
        if not self._address:
            self._program = np.array([len(self._calls) // 2, *self._calls], np.int64)
            self._play = _player()
            self._address = self._program.ctypes.data
        self._play(self._address)
