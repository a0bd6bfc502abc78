"""Export of results as HTML reports, plots and data files.

Each export goes into a new folder, so that no earlier export is overwritten.
"""

import itertools
import re
import time
from collections.abc import Mapping
from html import escape
from pathlib import Path

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, user_path, write_atomically

from .jobs import drawing
from .plots import COLUMN_WIDTH, FORMATS, WIDTH, Plots
from .plots.runs import plot_comparison, plot_run
from .plots.studies import plot_profile, sweep_plots
from .plots.timing import plot_phases, plot_side_by_side, timing_plots
from .plots.training import plot_training, trial_plots
from .report import ADVICE, Block, Files, Reported, as_html, picture
from .runs.comparison import RunComparison
from .timing.profiling import Profile
from .timing.result import Result
from .timing.run_figures import Diagnosis
from .timing.side_by_side import SideBySide
from .timing.sweeps import Sweep
from .training.progress import Curves, Training
from .trials.outcome import Trial

PAGE_STYLE = "font: 15px system-ui, sans-serif; max-width: 1050px; margin: 2em auto; padding: 0 1em; background: white"
DPI = 150


def figures_of(result: object, width: float = WIDTH) -> Plots:
    """Return a result's plots by file name, the main one first; raise if it is no result.

    At one column's width, the overview's charts are separate plots.
    """
    match result:
        case Result():
            parts = ["speedups", "samples", "phases", *["run"] * bool(result.diagnosis)]
            main = parts if width == COLUMN_WIDTH else ["overview"]
            return timing_plots(result, [*main, "warmup", "timeline"], width)
        case Diagnosis():
            return {"run": plot_run(result, width)}
        case Sweep():
            return sweep_plots(result, width)
        case Trial():
            return trial_plots(result, width)
        case RunComparison():
            return {"comparison": plot_comparison(result, width)}
        case Profile():
            title = f"Top torch operators of {result.variant}, per call"
            operators = plot_profile(result.operators, title, caption=result.result.caption, width=width)
            return {"phases": plot_phases(result.result, width), "operators": operators}
        case SideBySide():
            return {"speedups": plot_side_by_side(result, width)}
        case Curves():
            return {"curves": plot_training(result, width)}
        case Training():
            return {"curves": plot_training([result], width)}
        case Reported():
            return {}
    raise InputError(f"give a result, such as from bench, sweep, trial or compare_runs, not {type(result).__name__}")


def report_page(result: Reported) -> str:
    """Return one self-contained HTML page, with the result's plots between its findings and its details."""
    with drawing():
        pictures = [picture(name, figure.encoded()) for name, figure in figures_of(result).items()]
    answer, findings, details, appendix = result.report()
    rest = [*findings, *pictures, *details, *appendix]
    advice_first = sorted(rest, key=lambda block: block.style != ADVICE)
    body = as_html([Block("h1", result.title), *answer, *advice_first])
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(result.title)}</title>'
    return f'{head}<body style="{PAGE_STYLE}">{body}</body></html>'


def report(result: Reported, path: PathLike = "report.html") -> Path:
    """Write one self-contained HTML page.

    Args:
        result: From `bench`, `tune`, `project`, `sweep`, `profile`, `train`, `trial` or a comparison.
        path: The file to write.

    Returns:
        The path of the page.

    Example:
        sacnb.report(sacnb.compare_runs("results/slow", "results/fast"), "both.html")
    """
    return write_atomically(path, report_page(result))


def save_plot(result: Reported, path: PathLike) -> Path:
    """Write the result's main plot, in the format that the path's suffix names."""
    main, *_ = figures_of(result).values()
    return write_atomically(path, main.encoded(Path(path).suffix[1:].lower(), DPI))


def exported_files(result: Reported, figures: Plots, on_screen: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return each figure in every format, the plots for a paper, the data files and the report.

    The PNGs `on_screen` are not redrawn.
    """
    files: Files = {f"{name}.png": png for name, png in on_screen.items()}
    with drawing():
        for (name, figure), kind in itertools.product(figures.items(), FORMATS):
            if (file := f"{name}.{kind}") not in files:
                files[file] = figure.encoded(kind, DPI)
        for name, figure in figures_of(result, COLUMN_WIDTH).items():
            files[f"{name}-column.pdf"] = figure.without_caption().encoded("pdf")
            files[f"{name}-column.txt"] = f"{figure.caption}\n"
    files |= result.files() | {"report.html": report_page(result)}
    return {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}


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


def export(result: Reported, folder: PathLike = "exports") -> Path:
    """Write a result's plots (PNG, SVG, PDF), data files and report into a new subfolder.

    Each plot also comes alone at the width of a paper's column, as `<name>-column.pdf`. Its caption is in
    `<name>-column.txt`.

    Args:
        result: From `bench`, `tune`, `project`, `sweep`, `profile`, `train`, `trial` or a comparison.
        folder: Where to create the subfolder, which is named after the result and the current time.

    Returns:
        The path of the subfolder.

    Example:
        sacnb.export(sacnb.bench(sacnb.load_workload("3DBall")), "exports")
    """
    with drawing():
        figures = figures_of(result)
    return save_files(exported_files(result, figures, {}), folder, result.title)
