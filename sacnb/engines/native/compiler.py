"""Compiles a kernel when it is first recorded, and keeps it in Numba's cache for as long as the source is the same."""

import hashlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, get_args, get_type_hints

import numba
import numpy as np
from numba.core.caching import FunctionCache

from sacnb.errors import SacnbWarning, describe
from sacnb.interrupts import interrupts_deferred

# A kernel's annotations are its signature. Arrays are contiguous, which lets loops over them vectorize.
Vector = Annotated[np.ndarray, numba.float32[::1]]
Matrix = Annotated[np.ndarray, numba.float32[:, ::1]]
Totals = Annotated[np.ndarray, numba.float64[::1]]
Indices = Annotated[np.ndarray, numba.int64[::1]]
Choices = Annotated[np.ndarray, numba.int64[:, ::1]]
SCALARS = {int: numba.int64, float: numba.float64}
f32 = np.float32

# Fused multiply-adds are the only liberty taken with the arithmetic, so a NaN stays a NaN. Kernels allocate nothing.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
part: Any = numba.njit(**_NO_WRAPPERS, **OPTIONS)  # only a kernel may call it


@cache
def _source_digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")))).digest()


def _named_by_source(function: Any) -> FunctionType:
    """Numba notices an edit only in a function's own file. Its cache goes by name, so the name holds the rest."""
    constants = [(name, value) for name, value in function.__globals__.items() if name.isupper()]
    numbers = sorted((name, value) for name, value in constants if isinstance(value, int | float | tuple))
    digest = hashlib.sha256(_source_digest(Path(function.__code__.co_filename).parent) + repr(numbers).encode())
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:12]}"
    return named


_cache_problems: list[str] = []


def _warn_once(error: Exception) -> None:
    if not _cache_problems:
        _cache_problems.append(describe(error))
        advice = "If this happens at every start, set NUMBA_CACHE_DIR to a folder that you can write to."
        message = f"The cache of native's kernels cannot be used ({describe(error)}), so they compile again. {advice}"
        warnings.warn(message, SacnbWarning, stacklevel=1)


class Kernel:
    """A function of arrays and numbers that a tape can call."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        hints = get_type_hints(function, include_extras=True)
        self.types = [SCALARS.get(hint) or get_args(hint)[1] for name, hint in hints.items() if name != "return"]

    @interrupts_deferred()  # LLVM's callbacks would swallow one
    def _compile(self, function: FunctionType, cached: bool) -> Any:
        return numba.cfunc(numba.void(*self.types), cache=cached, **OPTIONS)(function)

    @cached_property
    def compiled(self) -> Any:
        function = _named_by_source(self.function)
        try:
            return self._compile(function, cached=True)
        except numba.NumbaError:
            raise  # the kernel's own fault
        except Exception as error:  # damaged files raise whatever unpickling them leads to
            _warn_once(error)
        with suppress(OSError, RuntimeError):  # RuntimeError: Numba found no folder to write to
            FunctionCache(function).flush()
            return self._compile(function, cached=True)
        return self._compile(function, cached=False)
