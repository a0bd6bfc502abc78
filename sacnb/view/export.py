"""Turns figures and results into files, in a new folder each time so that nothing is overwritten."""

import itertools
import re
import time
from collections.abc import Mapping
from pathlib import Path

from sacnb.files import PathLike, blaming, user_path, write_atomically
from sacnb.measure import summary
from sacnb.measure.quiet import drawing
from sacnb.measure.results import Result
from sacnb.view.figure import FORMATS, Plot
from sacnb.view.pages import report_page
from sacnb.view.plots import plot_overview

DPI = 150


def figure_files(figures: Mapping[str, Plot], on_screen: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
    """A picture that is on screen is exported as it is."""
    files = {f"{name}.png": picture for name, picture in (on_screen or {}).items()}
    for (name, figure), kind in itertools.product(figures.items(), FORMATS):
        if (file := f"{name}.{kind}") not in files:
            with drawing():
                files[file] = figure.encoded(kind, DPI)
    return files


def result_files(result: Result) -> dict[str, bytes]:
    return {
        "results.csv": summary.csv_text(summary.csv_rows(result)).encode("utf-8-sig"),  # the mark is for Excel
        "results.json": result.to_json().encode(),
        "report.html": report_page(result).encode(),
        "repeat.py": summary.repeat_code(result).encode(),
    }


def new_folder(parent: PathLike, name: str) -> Path:
    safe_name = re.sub(r"[^\w-]+", "_", name)[:60]
    stem = f"{safe_name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folders = (user_path(parent) / f"{stem}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    with blaming(parent):
        return next(folder for folder in folders if not folder.exists())


def save_files(files: Mapping[str, bytes], parent: PathLike, name: str) -> Path:
    folder = new_folder(parent, name)
    for file, content in files.items():
        write_atomically(folder / file, content)
    return folder


def export(result: Result, folder: PathLike = "exports") -> Path:
    """Write the plots (PNG, SVG, PDF), CSV, JSON, the report and the repeating Python into a new subfolder."""
    files = figure_files({"overview": plot_overview(result)}) | result_files(result)
    return save_files(files, folder, str(result.workload.get("name")))
