"""A list of calls to compiled code with all their arguments, played in one go without the interpreter lock."""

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
    """They start with a cache line, so that no vector is read from two."""
    size = math.prod(shape)
    spare = np.zeros(size + LINE_FLOATS, np.float32)
    first = -spare.ctypes.data // spare.itemsize % LINE_FLOATS
    return spare[first : first + size].reshape(shape)


@cache
def _player() -> Any:
    """Takes the address of a count and that many calls, each an entry and the address of its arguments."""
    builder, (count,) = new_entry([WORD])
    with builder.if_then(builder.icmp_signed(">", count, WORD(0))), loop(builder, count) as number:
        call = builder.gep(builder.function.args[0], [builder.mul(number, WORD(2))])
        entry, arguments = (builder.load(builder.gep(call, [WORD(place)])) for place in (1, 2))
        builder.call(builder.inttoptr(entry, ENTRY.as_pointer()), [builder.inttoptr(arguments, WORD.as_pointer())])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(builder))


@cache
def _entry_of(kernel: Kernel) -> int:
    return entry_to(kernel.compiled.address, [cpu_target.target_context.get_value_type(kind) for kind in kernel.types])


def _words(value: Any, kind: Any) -> list[int]:
    """A value as Numba lays it out. An array has no owner there, so the tape keeps it alive."""
    if not isinstance(kind, numba.types.Array):
        return [int(np.array(value, kind.name).view(np.int64))]
    if value.dtype != kind.dtype.name or value.ndim != kind.ndim or not value.flags.c_contiguous:
        raise TypeError(f"a kernel needs {kind}, not {numba.typeof(value)}")
    return [0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides]


class Tape:
    """Arrays are recorded by their address: a kernel sees what they hold when the tape is played."""

    def __init__(self, *tapes: "Tape") -> None:
        """It starts with the calls of these tapes."""
        self._calls: list[int] = [word for tape in tapes for word in tape._calls]
        self._kept: list[object] = [*tapes]
        self._address = 0

    def add_entry(self, entry: int, words: Sequence[int], keep: object) -> None:
        arguments = np.array(words, np.int64)
        self._calls += [entry, arguments.ctypes.data]
        self._kept += [arguments, keep]
        self._address = 0

    def add(self, kernel: Kernel, *arguments: Any) -> None:
        words = [word for value, kind in zip(arguments, kernel.types, strict=True) for word in _words(value, kind)]
        self.add_entry(_entry_of(kernel), words, arguments)

    def play(self) -> None:
        if not self._address:
            self._program = np.array([len(self._calls) // 2, *self._calls], np.int64)
            self._play = _player()
            self._address = self._program.ctypes.data
        self._play(self._address)
