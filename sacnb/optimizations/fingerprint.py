"""A digest of the user's own optimizations, so that timings of an earlier definition are not taken for theirs."""

import hashlib
import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from sacnb.optimizations.base import Optimization
from sacnb.optimizations.conflicts import names_in

_LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARY_FOLDERS.append(str(Path(__file__).parents[1]))


def _is_the_users(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return isinstance(file, str) and not any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def _public(namespace: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(namespace).items() if callable(value) or not name.startswith("_")]


def _contents(thing: Any) -> list[Any] | None:
    """What decides how a piece of the user's code behaves: not its file or line, which change with every kernel."""
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, torch.Tensor):  # its own pickle holds an address
        return thing.flatten().tolist()
    if isinstance(thing, ModuleType):
        return _public(thing) if _is_the_users(thing) else [thing.__name__]
    if not isinstance(thing, FunctionType | type) or not _is_the_users(sys.modules.get(thing.__module__)):
        return None
    if isinstance(thing, type):
        return [thing.__bases__, *_public(thing)]
    used = [(name, thing.__globals__[name]) for name in names_in(thing.__code__) if name in thing.__globals__]
    return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, thing.__closure__, used]


class _Describer(cloudpickle.Pickler):
    """Pickling follows references, and copes with their circles."""

    def reducer_override(self, thing: Any) -> Any:
        if (contents := _contents(thing)) is not None:
            return list, (), None, iter(contents)
        if isinstance(thing, FunctionType | type) or type(thing) in self.dispatch_table:
            return super().reducer_override(thing)
        try:
            return thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # such as a lock or an open file in the user's module
            return str, (type(thing).__name__,)


def fingerprint(entries: Iterable[Optimization]) -> str:
    """It covers the functions, classes, modules and values of the user's that the optimizations reach."""
    digest = hashlib.sha256()
    for entry in entries:
        described = io.BytesIO()
        with suppress(pickle.PicklingError, ValueError, RecursionError):  # then it cannot reach a worker either
            _Describer(described, pickle.HIGHEST_PROTOCOL).dump([entry.apply, entry.includes])
        digest.update(described.getvalue())
    return digest.hexdigest()
