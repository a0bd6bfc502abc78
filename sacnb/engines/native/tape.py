"""A list of calls to compiled code with all their arguments, played in one go without the interpreter lock."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sacnb.engines.native.compiler import Kernel

WORD = ir.IntType(64)
ENTRY = ir.FunctionType(ir.VoidType(), [WORD.as_pointer()])  # every call on a tape: it takes its arguments' address
_libraries: list[Any] = []  # machine code lives as long as these do


def new_function(kind: ir.FunctionType) -> ir.IRBuilder:
    module = cpu_target.target_context.create_module("sacnb")
    function = ir.Function(module, kind, f"sacnb_{len(_libraries)}")
    return ir.IRBuilder(function.append_basic_block())


def address_of(builder: ir.IRBuilder) -> int:
    """Compile the function for this processor."""
    library = cpu_target.target_context.codegen().create_library(builder.function.name)
    library.add_ir_module(builder.module)
    _libraries.append(library)
    return library.get_pointer_to_function(builder.function.name)


@global_compiler_lock
def entry_to(address: int, types: Sequence[ir.Type]) -> int:
    """A function that reads arguments of these types from memory, and calls the one at the address with them."""
    builder = new_function(ENTRY)
    packed = builder.load(builder.bitcast(builder.function.args[0], ir.LiteralStructType(types).as_pointer()))
    callee = builder.inttoptr(WORD(address), ir.FunctionType(ir.VoidType(), types).as_pointer())
    builder.call(callee, [builder.extract_value(packed, index) for index in range(len(types))])
    builder.ret_void()
    return address_of(builder)


@cache
@global_compiler_lock
def _player() -> Any:
    """Takes the address of calls, each an entry and the address of its arguments, and makes them up to an entry 0."""
    builder = new_function(ENTRY)
    start, test, call, end = builder.block, *(builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    with builder.goto_block(test):
        place = builder.phi(WORD.as_pointer())
        entry = builder.load(place)
        builder.cbranch(builder.icmp_unsigned("==", entry, WORD(0)), end, call)
    with builder.goto_block(call):
        arguments = builder.inttoptr(builder.load(builder.gep(place, [WORD(1)])), WORD.as_pointer())
        builder.call(builder.inttoptr(entry, ENTRY.as_pointer()), [arguments])
        place.add_incoming(builder.function.args[0], start)
        place.add_incoming(builder.gep(place, [WORD(2)]), call)
        builder.branch(test)
    with builder.goto_block(end):
        builder.ret_void()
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
            self._program, self._play = np.array([*self._calls, 0], np.int64), _player()
            self._address = self._program.ctypes.data
        self._play(self._address)
