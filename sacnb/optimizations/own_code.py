"""The source of the user's own optimizations, with the imports and helpers that they use, for a script."""

import ast
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sacnb.optimizations.base import Optimization
from sacnb.optimizations.imports import imported_file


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
    needed, waiting = set(), [root]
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
