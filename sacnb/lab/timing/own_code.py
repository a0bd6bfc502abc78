"""Extract the source of user-defined optimizations, and fingerprint their behaviour.

The source goes into scripts that repeat a result. The fingerprint keeps a sweep from reusing the timings of an
earlier definition.
"""

import ast
import hashlib
import inspect
import io
import itertools
import pickle
import symtable
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch

from sacnb.core.bytecode import names_in
from sacnb.core.errors import is_users_file
from sacnb.optimizations.catalogue import Optimization, imported_file


class _Statement(NamedTuple):
    """A top-level statement, with the global names that it uses. Statements sort in script order."""

    is_late: bool  # false for imports, which sort first
    place: int
    text: str
    uses: frozenset[str] = frozenset()


def _globals_read(scope: symtable.SymbolTable) -> frozenset[str]:
    """Return the global names that a scope and its inner scopes read. Arguments and local variables do not count."""
    names = (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_referenced() and symbol.is_global())
    return frozenset(names).union(*map(_globals_read, scope.get_children()))


def _definitions(sources: Iterable[str]) -> dict[str, _Statement]:
    """Return the latest import, definition or assignment of each top-level name."""
    latest: dict[str, _Statement] = {}
    places = itertools.count()
    for source in sources:
        with suppress(SyntaxError, ValueError):  # such a cell never ran
            for node in ast.parse(source).body:
                is_import = isinstance(node, ast.Import | ast.ImportFrom)
                if is_import or isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
                    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                    text = "\n".join(source.split("\n")[first - 1 : node.end_lineno])
                    scope = symtable.symtable(text, "", "exec")
                    statement = _Statement(not is_import, next(places), text, _globals_read(scope))
                    latest |= {symbol.get_name(): statement for symbol in scope.get_symbols() if symbol.is_local()}
    return latest


def _sources(function: Any) -> list[str]:
    """Return the executed notebook cells if the function is from a notebook, or else its module's source."""
    if cells := getattr(function, "__globals__", {}).get("_ih"):
        return cells
    with suppress(OSError, TypeError, KeyError):
        return [inspect.getsource(sys.modules[function.__module__])]
    return []


def _needed(entry: Optimization) -> list[_Statement]:
    """Return the latest definitions of the optimization's function and of every name that it depends on."""
    latest = _definitions(_sources(entry.apply))
    root = latest.get(getattr(entry.apply, "__qualname__", ""))
    if not root or "optimization(" not in root.text:
        return [_Statement(True, 0, f"# Define {entry.name} here: its code was not found.")]
    needed = set()
    waiting = [root]
    while waiting:
        needed.add(statement := waiting.pop())
        waiting += {latest[name] for name in statement.uses if name in latest} - needed
    return list(needed)


def own_code(entries: Iterable[Optimization]) -> str:
    """Return source that defines these optimizations, with the imports and helpers that they use."""
    entries = list(entries)
    statements = sorted({statement for entry in entries for statement in _needed(entry)})
    imports = [statement.text for statement in statements if not statement.is_late and statement.text != "import sacnb"]
    folders = dict.fromkeys(str(Path(file).parent) for entry in entries if (file := imported_file(entry.apply)))
    if folders and imports:  # a file may import its sibling modules
        imports.insert(0, f"import sys\n\nsys.path += {list(folders)!r}")
    blocks = [
        "\n".join(dict.fromkeys(imports)),
        *dict.fromkeys(statement.text for statement in statements if statement.is_late),
    ]
    return "\n\n\n".join(filter(None, blocks))


def _is_the_users(module: ModuleType | None) -> bool:
    """Return whether a module is user code: not sacnb, the standard library or an installed package."""
    if module is None or module.__name__ == "__main__":
        return True
    return is_users_file(str(getattr(module, "__file__", "")))


def _public(namespace: Any) -> list[tuple[str, Any]]:
    """Return the (name, value) pairs of a module's or class's callables and public attributes."""
    return [(name, value) for name, value in vars(namespace).items() if callable(value) or not name.startswith("_")]


def _contents(thing: Any) -> list[Any] | None:
    """Return the values that determine a user object's behaviour, or None to pickle the object normally.

    File names and line numbers are left out, because they change with every kernel.
    """
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, torch.Tensor):  # a tensor's pickle contains a memory address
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
    """A pickler whose output is only hashed. Pickling is used because it follows references and handles cycles."""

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
    """Return a SHA-256 digest of the user's functions, classes, modules and values that the optimizations use."""
    digest = hashlib.sha256()
    for entry in entries:
        described = io.BytesIO()
        with suppress(pickle.PicklingError, ValueError, RecursionError):  # then it cannot reach a worker either
            _Describer(described, pickle.HIGHEST_PROTOCOL).dump([entry.apply, entry.includes])
        digest.update(described.getvalue())
    return digest.hexdigest()
