"""Compiled code, and the tapes that call it.

A tape is a list of calls with all their arguments, which plays without the GIL. Each call goes to an "entry": a small
LLVM IR function, compiled for this processor by the LLVM that comes with Numba. An entry does its work itself, or calls
a Numba kernel. A kernel compiles when it is first recorded, and stays in Numba's cache until the source changes.
"""

import ctypes
import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, get_args, get_type_hints

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core.caching import FunctionCache, UserProvidedCacheLocator
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.misc.appdirs import AppDirs

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError, SacnbWarning, describe
from sacnb.core.files import check_writable
from sacnb.core.interrupts import interrupts_deferred

Array = np.ndarray
# A kernel's annotations are its signature. Arrays are contiguous, which lets loops over them vectorize.
Vector = Annotated[Array, numba.float32[::1]]
Matrix = Annotated[Array, numba.float32[:, ::1]]
Totals = Annotated[Array, numba.float64[::1]]
Indices = Annotated[Array, numba.int64[::1]]
Choices = Annotated[Array, numba.int64[:, ::1]]
Levels = Annotated[Array, numba.uint8[:, ::1]]
SCALARS = {int: numba.int64, float: numba.float64}
f32 = np.float32

# No fast-math flag assumes finite values, so a NaN stays a NaN. Kernels allocate nothing.
OPTIONS: NamedValues = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
_INLINED: NamedValues = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
subroutine: Any = numba.njit(**_INLINED)  # the decorator of functions that only kernels may call
_IN_ANY_ORDER: NamedValues = _INLINED | {"fastmath": {"contract", "reassoc"}}
reduction: Any = numba.njit(**_IN_ANY_ORDER)  # that of a subroutine whose sum may vectorize

LINE_FLOATS = 16  # in a cache line
WORD = ir.IntType(64)
ENTRY = ir.FunctionType(ir.VoidType(), [WORD.as_pointer()])  # an entry takes the address of its arguments
_entry_numbers = count()
_cache_problems: list[str] = []


@cache
def _source_digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")))).digest()


def _named_by_source(function: Any) -> FunctionType:
    """Return a copy of a function, named with a digest of its folder's source and its module's constants.

    Numba notices edits only in the function's file. Its cache is keyed by name, so the digest covers other edits.
    """
    names = sorted(function.__globals__.items())
    numbers = [(name, value) for name, value in names if name.isupper() and isinstance(value, int | float | tuple)]
    digest = hashlib.sha256(_source_digest(Path(function.__code__.co_filename).parent) + repr(numbers).encode())
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:12]}"
    return named


def _warn_once(error: Exception) -> None:
    if not _cache_problems:
        _cache_problems.append(describe(error))
        advice = "If this happens at every start, set NUMBA_CACHE_DIR to a folder that you can write to."
        message = f"The cache of native's kernels cannot be used ({describe(error)}), so they compile again. {advice}"
        warnings.warn(message, SacnbWarning, stacklevel=1)


@contextmanager
def _in_users_cache(function: FunctionType) -> Iterator[None]:
    """Make Numba cache in a folder of the user's own during the block; raise `InputError` if that is not writable.

    Numba would probe the folder beside the source with `tempfile`, which on Windows retries a refusal almost for ever.
    """
    config: Any = numba.config
    with global_compiler_lock:
        named = config.CACHE_DIR
        config.CACHE_DIR = named or AppDirs("sacnb", appauthor=False).user_cache_dir
        try:
            folder = UserProvidedCacheLocator(function, function.__code__.co_filename).get_cache_path()
            check_writable(Path(folder, function.__name__))
            yield
        finally:
            config.CACHE_DIR = named


class Kernel:
    """A function of arrays and numbers that a tape can call."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        hints = get_type_hints(function, include_extras=True)
        self.types = [SCALARS.get(hint) or get_args(hint)[1] for name, hint in hints.items() if name != "return"]

    @interrupts_deferred()  # LLVM's callbacks would swallow a KeyboardInterrupt
    def _compile(self, function: FunctionType, cached: bool) -> Any:
        return numba.cfunc(numba.void(*self.types), cache=cached, **OPTIONS)(function)

    @cached_property
    def compiled(self) -> Any:
        """The compiled `cfunc`. A damaged cache is rebuilt, and an unwritable cache is bypassed."""
        function = _named_by_source(self.function)
        try:
            with _in_users_cache(function):
                return self._compile(function, cached=True)
        except numba.NumbaError:
            raise  # an error in the kernel, not in the cache
        except Exception as error:  # unpickling a damaged cache file can raise anything
            _warn_once(error)
        with suppress(OSError, InputError, RuntimeError), _in_users_cache(function):  # RuntimeError: it has no folder
            FunctionCache(function).flush()
            return self._compile(function, cached=True)
        return self._compile(function, cached=False)


@cache
def processor() -> tuple[str, str, str]:
    """Return the target triple, the processor's name and its features, as Numba compiles for them."""
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _engine() -> Any:
    """Return the JIT engine for entries.

    Numba's engine would first optimize each function, which is slow and gains nothing for these.
    """
    triple, name, features = processor()
    machine = binding.Target.from_triple(triple).create_target_machine(name, features, jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def new_entry(types: Sequence[ir.Type]) -> tuple[ir.IRBuilder, list[Any]]:
    """Start a tape entry; return its builder, and its arguments loaded as `types`."""
    module = ir.Module()
    module.triple = binding.get_process_triple()
    builder = ir.IRBuilder(ir.Function(module, ENTRY, f"sacnb_{next(_entry_numbers)}").append_basic_block())
    builder.function.attributes.add("nounwind")
    packed = builder.load(builder.bitcast(builder.function.args[0], ir.LiteralStructType(types).as_pointer()))
    return builder, [builder.extract_value(packed, index) for index in range(len(types))]


@interrupts_deferred()
@global_compiler_lock
def address_of(builder: ir.IRBuilder) -> int:
    """End the builder's function, compile it, and return its address."""
    builder.ret_void()
    _engine().add_module(binding.parse_assembly(str(builder.module)))
    _engine().finalize_object()
    return _engine().get_function_address(builder.function.name)


def entry_to(address: int, types: Sequence[ir.Type]) -> int:
    """Compile an entry that loads arguments of `types` and calls the function at `address`; return its address."""
    builder, arguments = new_entry(types)
    builder.call(builder.inttoptr(WORD(address), ir.FunctionType(ir.VoidType(), types).as_pointer()), arguments)
    return address_of(builder)


@contextmanager
def loop(builder: ir.IRBuilder, turns: Any, carried: list[Any] | None = None) -> Iterator[Any]:
    """Emit a loop of `turns` iterations, but at least one, and yield its index.

    The values that the body leaves in `carried` are available in the next iteration and after the loop.
    """
    carried = carried or []
    before = builder.block
    body = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    first = [WORD(0), *carried]
    current = [builder.phi(value.type) for value in first]
    turn = current[0]
    carried[:] = current[1:]
    yield turn
    following = [builder.add(turn, WORD(1)), *carried]
    for value, at_first, later in zip(current, first, following, strict=True):
        value.add_incoming(at_first, before)
        value.add_incoming(later, builder.block)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following[0], turns), body, after)
    builder.position_at_end(after)


def aligned_zeros(*shape: int) -> Array:
    """Return float32 zeros that start on a cache line, so that vector loads do not straddle two lines."""
    size = math.prod(shape)
    spare = np.zeros(size + LINE_FLOATS, f32)
    first = -spare.ctypes.data // spare.itemsize % LINE_FLOATS
    return spare[first : first + size].reshape(shape)


@cache
def _player() -> int:
    """Compile the entry that plays a tape, and return its address.

    Its arguments are a count followed by that many (entry address, arguments address) pairs.
    """
    builder, (calls,) = new_entry([WORD])
    with builder.if_then(builder.icmp_signed(">", calls, WORD(0))), loop(builder, calls) as number:
        call = builder.gep(builder.function.args[0], [builder.mul(number, WORD(2))])
        entry, arguments = (builder.load(builder.gep(call, [WORD(place)])) for place in (1, 2))
        builder.call(builder.inttoptr(entry, ENTRY.as_pointer()), [builder.inttoptr(arguments, WORD.as_pointer())])
    return address_of(builder)


@cache
def _chooser() -> int:
    """Compile the entry that plays one of several tapes, and return its address.

    Its arguments are the address of an index, and then the addresses of the tapes' programs.
    """
    builder, (choice,) = new_entry([WORD.as_pointer()])
    program = builder.load(builder.gep(builder.function.args[0], [builder.add(builder.load(choice), WORD(1))]))
    builder.call(builder.inttoptr(WORD(_player()), ENTRY.as_pointer()), [builder.inttoptr(program, WORD.as_pointer())])
    return address_of(builder)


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


def _program(calls: list[int]) -> Array:
    return np.array([len(calls) // 2, *calls], np.int64)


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
        self.keep(arguments, keep)
        self._address = 0

    def keep(self, *objects: Any) -> None:
        """Keep objects alive as long as the tape."""
        self._kept += objects

    def add(self, kernel: Kernel, *arguments: Any) -> None:
        """Record a call to a kernel; raise `TypeError` if an array does not match the kernel's signature."""
        words = [word for value, kind in zip(arguments, kernel.types, strict=True) for word in _words(value, kind)]
        self.add_entry(_entry_of(kernel), words, arguments)

    def add_choice(self, choice: Array, alternatives: Sequence[Callable[[], None]]) -> None:
        """Call functions that each record on this tape. Only the one whose index is in `choice` at play time plays."""
        calls = self._calls
        programs = []
        for record in alternatives:
            self._calls = []
            record()
            programs.append(_program(self._calls))
        self._calls = calls
        self.add_entry(_chooser(), [array.ctypes.data for array in (choice, *programs)], (choice, programs))

    def play(self) -> None:
        if not self._address:
            self._program = _program(self._calls)
            self._play = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_player())
            self._address = self._program.ctypes.data
        self._play(self._address)
