"""Users' own optimizations, from a Python file."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

import cloudpickle

from sacnb.errors import InputError, describe
from sacnb.files import PathLike, blaming, read_limited, user_path

MAX_MEGABYTES = 10
_PREFIX = "sacnb_import_"


def _run_as_module(file: Path, name: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # so that it can import the files beside it, in workers too
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f" in line {lines[-1]}" if lines else ""
        raise InputError(f"it failed{place}: {describe(error)}") from None
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by this name


def run_imports(paths: Iterable[PathLike]) -> None:
    """Each file runs once in a process, and adds what it defines to the catalogue."""
    for path in paths:
        with blaming(path):
            file = user_path(path).resolve()
            if file.suffix.lower() != ".py":
                raise InputError("only a .py file can be imported: copy the code of your optimization into one")
            read_limited(path, MAX_MEGABYTES)
            name = _PREFIX + hashlib.sha256(bytes(file)).hexdigest()[:12]
            if name not in sys.modules:
                _run_as_module(file, name)


def imported_file(function: object) -> str | None:
    """The file that `run_imports` got this function from."""
    name = getattr(function, "__module__", None) or ""
    return getattr(sys.modules.get(name), "__file__", None) if name.startswith(_PREFIX) else None
