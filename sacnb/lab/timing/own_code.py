"""The source of the user's own optimizations, with the imports and helpers that they use, for a script.

A digest of the user's own optimizations, so that timings of an earlier definition are not taken for theirs.
"""

import ast
import hashlib
import inspect
import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch

from sacnb.core.optimizations.catalogue import Optimization, imported_file
from sacnb.core.optimizations.conflicts import names_in


class _Statement(NamedTuple):
    is_late: bool  # imports come first
    place: int
    text: str
    binds: frozenset[str]
    uses: frozenset[str]


def _bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return set()


def _used_by(node: ast.stmt) -> set[str]:
    """A function's own arguments and variables do not count, even if a cell has one of the same name."""
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    used = {each.id for each in names if isinstance(each.ctx, ast.Load)}
    local = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    return used - local - {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}


def _statements(sources: Iterable[str]) -> list[_Statement]:
    statements: list[_Statement] = []
    for source in sources:
        with suppress(SyntaxError, ValueError):  # such a cell never ran
            for node in ast.parse(source).body:
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                text = "\n".join(source.split("\n")[first - 1 : node.end_lineno])
                is_late = not isinstance(node, ast.Import | ast.ImportFrom)
                names = frozenset(_bound_by(node)), frozenset(_used_by(node))
                statements.append(_Statement(is_late, len(statements), text, *names))
    return statements


def _sources(function: Any) -> list[str]:
    """The cells that have run, or else its file."""
    if cells := getattr(function, "__globals__", {}).get("_ih"):
        return cells
    with suppress(OSError, TypeError, KeyError):
        return [inspect.getsource(sys.modules[function.__module__])]
    return []


def _needed(entry: Optimization) -> list[_Statement]:
    """The latest definition of its function, and of each name that this leads to."""
    latest = {name: each for each in _statements(_sources(entry.apply)) for name in each.binds}
    root = latest.get(getattr(entry.apply, "__qualname__", ""))
    if not root or "optimization(" not in root.text:
        return [_Statement(True, 0, f"# Define {entry.name} here: its code was not found.", frozenset(), frozenset())]
    needed = set()
    waiting = [root]
    while waiting:
        needed.add(statement := waiting.pop())
        waiting += {latest[name] for name in statement.uses if name in latest} - needed
    return list(needed)


def own_code(entries: Iterable[Optimization]) -> str:
    entries = list(entries)
    statements = sorted({statement for entry in entries for statement in _needed(entry)})
    imports = [each.text for each in statements if not each.is_late and each.text != "import sacnb"]
    folders = dict.fromkeys(str(Path(file).parent) for entry in entries if (file := imported_file(entry.apply)))
    if folders and imports:  # a file may import those beside it
        imports.insert(0, f"import sys\n\nsys.path += {list(folders)!r}")
    blocks = ["\n".join(dict.fromkeys(imports)), *dict.fromkeys(each.text for each in statements if each.is_late)]
    return "\n\n\n".join(filter(None, blocks))


_LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARY_FOLDERS.append(str(Path(__file__).parents[2]))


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
