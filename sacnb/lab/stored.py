"""The JSON and CSV files in which results are stored."""

import csv
import io
import json
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated

import msgspec

import sacnb
from sacnb.core.aliases import NamedTexts, NamedValues
from sacnb.core.files import FORMAT_VERSION, PathLike, write_atomically

from .report import Reported

# What a file may hold: no NaN, and nothing that would overflow or divide by zero.
Number = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]
Positive = Annotated[float, msgspec.Meta(gt=1e-12, lt=1e9)]


class Stored(Reported):
    """Base class of the dataclasses that are saved as JSON with a format version."""

    def to_dict(self) -> NamedValues:
        """Return the content of the JSON file."""
        return {"format_version": FORMAT_VERSION} | msgspec.to_builtins(self, enc_hook=float)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: PathLike) -> Path:
        """Write the JSON file, and return its path."""
        return write_atomically(path, self.to_json())


def _inert(value: object) -> object:
    """Prefix a quote to text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    """Return the rows as CSV, with a column for every key in any row."""
    text = io.StringIO()
    columns = dict.fromkeys(name for row in rows for name in row)
    writer = csv.writer(text)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    return f"\ufeff{text.getvalue()}"  # Excel needs the byte order mark


def installed_versions(*packages: str) -> NamedTexts:
    """Return the versions of sacnb, Python, and those of the packages that are installed."""
    versions = {"sacnb": sacnb.__version__, "python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
