"""The JSON and CSV files in which results are stored."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_json, write_atomically

from .report import Reported

FORMAT_VERSION = 1
MAX_MEGABYTES = 512
# What a file may hold: no NaN, and nothing that would overflow or divide by zero.
Number = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]
Positive = Annotated[float, msgspec.Meta(gt=1e-12, lt=1e9)]
Loaded = TypeVar("Loaded")


class Stored(Reported):
    """Base class of the dataclasses that are saved as JSON with a format version."""

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON file."""
        return {"format_version": FORMAT_VERSION} | msgspec.to_builtins(self, enc_hook=float)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: PathLike) -> Path:
        """Write the JSON file, and return its path."""
        return write_atomically(path, self.to_json())


def load(path: PathLike, kind: type[Loaded], key: str) -> Loaded:
    """Read a file that `Stored.save` wrote, ignoring unknown keys. Only files of this kind have `key`."""
    name = kind.__name__.lower()
    with prefix_errors(path):
        content = read_json(path, MAX_MEGABYTES)
        if not isinstance(content, dict) or not {"format_version", key} <= content.keys():
            raise InputError(f"not a sacnb {name}: it lacks format_version or {key}")
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise InputError(f"format_version is {version!r}; this sacnb reads {FORMAT_VERSION}, so upgrade it")
        try:
            return msgspec.convert(content, kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise InputError(f"the {name} is damaged: {error}") from None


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
