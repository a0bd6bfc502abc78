"""A result as HTML, for notebooks and as a report.

Turns figures and results into files, in a new folder each time so that nothing is overwritten.
"""

import itertools
import re
import time
from collections.abc import Mapping
from html import escape
from pathlib import Path

from sacnb.core.files import PathLike, blaming, user_path, write_atomically
from sacnb.lab import report as markup
from sacnb.lab.jobs import drawing
from sacnb.lab.plots import FORMATS, Plot
from sacnb.lab.plots.runs import plot_comparison
from sacnb.lab.plots.timing import plot_overview, plot_timeline, plot_warmup
from sacnb.lab.plots.training import trial_plots
from sacnb.lab.report import Block
from sacnb.lab.runs.comparison import RunComparison
from sacnb.lab.timing import result as summary
from sacnb.lab.timing.result import Result
from sacnb.lab.trials.outcome import Trial

PAGE_STYLE = "font: 15px system-ui, sans-serif; max-width: 1050px; margin: 2em auto; padding: 0 1em; background: white"


def _facts(title: str, values: Mapping[str, object]) -> list[Block]:
    return [markup.heading(title), markup.table([("", "value"), *values.items()])]


def _result_page(result: Result) -> tuple[str, Mapping[str, Plot], list[Block]]:
    figures = {"Speed-ups, samples and phases": plot_overview, "Warm-up": plot_warmup, "Threads": plot_timeline}
    title = f"The run {result.diagnosis.run}" if result.diagnosis else f"Timings: {result.workload.get('name')}"
    appendix = [
        markup.paragraph(f"Measured {result.created}.", "quiet"),
        *_facts("Workload", result.workload),
        *_facts("Method", vars(result.method)),
        *_facts("Machine", result.machine | result.versions),
        markup.heading("Repeat this run"),
        markup.code(summary.repeat_code(result)),
    ]
    return title, {name: draw(result) for name, draw in figures.items()}, appendix


def report_page(result: Result | RunComparison | Trial) -> str:
    """Return one self-contained HTML page, with the result's plots between its findings and its details."""
    answer, findings, details = result.report()
    if isinstance(result, Result):
        title, figures, appendix = _result_page(result)
        answer = [*answer, *summary.config_advice(summary.plugin_lines(result) if result.diagnosis else "")]
    elif isinstance(result, Trial):
        title, figures, appendix = "A trial", trial_plots(result), _facts("Machine", result.machine | result.versions)
    else:
        title, figures, appendix = " and ".join(result.names), {"Both runs": plot_comparison(result)}, []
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
