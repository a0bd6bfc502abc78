"""Export of results as HTML reports, plots and data files.

Each export goes into a new folder, so that no earlier export is overwritten.
"""

import itertools
import re
import time
from collections.abc import Mapping
from html import escape
from pathlib import Path

from sacnb.core.files import PathLike, prefix_errors, user_path, write_atomically

from . import report as markup
from .jobs import drawing
from .plots import FORMATS, Plot
from .plots.runs import plot_comparison
from .plots.timing import plot_overview, plot_timeline, plot_warmup
from .plots.training import trial_plots
from .report import Block
from .runs.comparison import RunComparison
from .timing.result import Result, config_advice, csv_rows, csv_text, plugin_lines, repeat_code
from .trials.outcome import Trial

PAGE_STYLE = "font: 15px system-ui, sans-serif; max-width: 1050px; margin: 2em auto; padding: 0 1em; background: white"


def _facts(title: str, values: Mapping[str, object]) -> list[Block]:
    """Return a heading and a table of names and values."""
    return [markup.heading(title), markup.table([("", "value"), *values.items()])]


def _result_page(result: Result) -> tuple[str, Mapping[str, Plot], list[Block]]:
    """Return the title, plots and appendix of a timing's report."""
    figures = {"Speed-ups, samples and phases": plot_overview, "Warm-up": plot_warmup, "Threads": plot_timeline}
    title = f"The run {result.diagnosis.run}" if result.diagnosis else f"Timings: {result.workload.get('name')}"
    appendix = [
        markup.paragraph(f"Measured {result.created}.", "quiet"),
        *_facts("Workload", result.workload),
        *_facts("Method", vars(result.method)),
        *_facts("Machine", result.machine | result.versions),
        markup.heading("Repeat this run"),
        markup.code(repeat_code(result)),
    ]
    return title, {name: draw(result) for name, draw in figures.items()}, appendix


def report_page(result: Result | RunComparison | Trial) -> str:
    """Return one self-contained HTML page, with the result's plots between its findings and its details."""
    answer, findings, details = result.report()
    if isinstance(result, Result):
        title, figures, appendix = _result_page(result)
        answer = [*answer, *config_advice(plugin_lines(result) if result.diagnosis else "")]
    elif isinstance(result, Trial):
        title = "A trial"
        figures = trial_plots(result)
        appendix = _facts("Machine", result.machine | result.versions)
    else:
        title = " and ".join(result.names)
        figures = {"Both runs": plot_comparison(result)}
        appendix = []
    pictures = [markup.picture(name, figure.encoded()) for name, figure in figures.items()]
    body = markup.as_html([Block("h1", title), *answer, *findings, *pictures, *details, *appendix])
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
    return f'{head}<body style="{PAGE_STYLE}">{body}</body></html>'


def report(result: Result | RunComparison | Trial, path: PathLike = "report.html") -> Path:
    """Write one self-contained HTML page.

    Args:
        result: From `bench`, `tune`, `project`, `compare_runs` or `trial`.
        path: The file to write.

    Returns:
        The path of the page.

    Example:
        sacnb.report(sacnb.compare_runs("results/slow", "results/fast"), "both.html")
    """
    return write_atomically(path, report_page(result))


DPI = 150


def figure_files(figures: Mapping[str, Plot], on_screen: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
    """Return each figure in every format, by file name. The PNGs in `on_screen` are reused, not redrawn."""
    files = {f"{name}.png": picture for name, picture in (on_screen or {}).items()}
    for (name, figure), kind in itertools.product(figures.items(), FORMATS):
        if (file := f"{name}.{kind}") not in files:
            with drawing():
                files[file] = figure.encoded(kind, DPI)
    return files


def result_files(result: Result) -> dict[str, bytes]:
    """Return the CSV, the JSON, the report and a script that repeats the timing, by file name."""
    return {
        "results.csv": csv_text(csv_rows(result)).encode("utf-8-sig"),  # Excel needs the byte order mark
        "results.json": result.to_json().encode(),
        "report.html": report_page(result).encode(),
        "repeat.py": repeat_code(result).encode(),
    }


def new_folder(parent: PathLike, name: str) -> Path:
    """Return an unused, timestamped path under `parent`. The folder is not created."""
    safe_name = re.sub(r"[^\w-]+", "_", name)[:60]
    stem = f"{safe_name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folders = (user_path(parent) / f"{stem}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    with prefix_errors(parent):
        return next(folder for folder in folders if not folder.exists())


def save_files(files: Mapping[str, bytes], parent: PathLike, name: str) -> Path:
    """Write the files into a new subfolder of `parent`, and return that subfolder."""
    folder = new_folder(parent, name)
    for file, content in files.items():
        write_atomically(folder / file, content)
    return folder


def export(result: Result, folder: PathLike = "exports") -> Path:
    """Write a result's overview plot (PNG, SVG, PDF), CSV, JSON, report and repeat script into a new subfolder.

    Args:
        result: From `bench`, `tune` or `project`.
        folder: Where to create the subfolder, which is named after the workload and the current time.

    Returns:
        The path of the subfolder.

    Example:
        sacnb.export(sacnb.bench(sacnb.load_workload("3DBall")), "exports")
    """
    files = figure_files({"overview": plot_overview(result)}) | result_files(result)
    return save_files(files, folder, str(result.workload.get("name")))
