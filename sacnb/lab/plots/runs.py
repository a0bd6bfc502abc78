"""Plots of training runs: one run's time breakdown and projection, and a comparison of two runs."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from sacnb.core import InputError, significant

from ..runs.comparison import WHOLE, RunComparison
from ..runs.timers import RunTimes
from ..timing.result import Result
from ..timing.run_figures import Diagnosis, label_of
from . import WIDTH, Plot, dress, label_rows, legend_beside, literal, series_style, stacked

Series = Mapping[str, Mapping[str, float]]  # time by series label, then by part
Run = RunTimes | Diagnosis | Result
CURVE_HEIGHT = 2.6
MAX_CURVES = 8


def series_of(run: Run) -> Series:
    """Return a run's seconds by part, plus the projected seconds if any. A result without a run gives {}."""
    if isinstance(run, Result):
        if not run.projection:
            return series_of(run.diagnosis) if run.diagnosis else {}
        parts = run.projection.parts
        return {
            "the run": {part.name: part.before_seconds for part in parts},
            f"with {run.projection.variant}": {part.name: part.after_seconds for part in parts},
        }
    return {"the run": run.seconds if isinstance(run, Diagnosis) else run.breakdown()}


def _height(series: Series) -> float:
    return 0.9 + 0.42 * len(next(iter(series.values())))


def _time_unit(seconds: float) -> tuple[float, str]:
    """Return (seconds per unit, unit name) for an axis that spans this duration."""
    return (60, "minutes") if seconds >= 600 else (1, "seconds")


def _draw_bars(axes: Axes, series: Series, title: str, unit: str, scale: float = 1) -> None:
    """Draw one or two series as grouped horizontal bars, with values divided by `scale`."""
    parts = next(iter(series.values()))
    handles = {}
    for index, (label, values) in enumerate(series.items()):
        places = np.arange(len(parts)) + 0.38 * (index - (len(series) - 1) / 2)
        lengths = [value / scale for value in values.values()]
        handles[label] = axes.barh(places, lengths, 0.36, color=series_style(index)["color"])
        axes.bar_label(handles[label], [significant(length, 2) for length in lengths], padding=3, fontsize=8.5)
    axes.margins(x=0.12)  # room for the longest bar's label
    label_rows(axes, list(map(label_of, parts)))
    dress(axes, title, unit)
    legend_beside(axes, handles)


def draw_run(axes: Axes, run: Run) -> float:
    """Draw where a run's time went, and return the chart's height."""
    series = series_of(run)
    scale, unit = _time_unit(sum(series["the run"].values()))
    _draw_bars(axes, series, "Where the run's time went", unit, scale)
    return _height(series)


def plot_run(run: Run, width: float = WIDTH) -> Plot:
    """Plot where a training run's time went.

    Args:
        run: The result of `read_timers`, `diagnose` or `project`. The last adds the projected times.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_run(sacnb.diagnose("results/my-run"))
    """
    if not series_of(run):
        raise InputError("this result has no run: make it with sacnb.project")
    caption = run.caption if isinstance(run, Result) else ""
    if getattr(run.diagnosis if isinstance(run, Result) else run, "threaded", False):
        caption = f"{caption} The run was threaded, so its parts overlap.".strip()
    return stacked(run, [draw_run], width, caption)


def plot_comparison(comparison: RunComparison) -> Plot:
    """Plot two runs' learning curves by step and by time, and below them the time per step by part.

    The curves show reward, and ELO under self-play. At most eight pairs are drawn.

    Args:
        comparison: The result of `compare_runs`.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_comparison(sacnb.compare_runs("results/before", "results/after"))
    """
    learning = comparison.learning[:MAX_CURVES]
    parts = {part: times for part, times in comparison.ms_per_step.items() if part != WHOLE}
    series = {
        name: {part: times[index] for part, times in parts.items()} for index, name in enumerate(comparison.names)
    }
    heights = [CURVE_HEIGHT] * len(learning) + ([_height(series)] if parts else [])
    plot = Plot(sum(heights))
    rows = plot.parts(heights)
    for row, metric in zip(rows, learning, strict=False):
        by_step, by_time = row.subplots(1, 2, sharey=True)
        scale, unit = _time_unit(max(curve.seconds[-1] for curve in metric.curves))
        for index, curve in enumerate(metric.curves):
            style = series_style(index) | {"markersize": 3 if len(curve.steps) < 40 else 0, "linewidth": 1.4}
            by_step.plot(curve.steps, curve.values, **style)
            by_time.plot([seconds / scale for seconds in curve.seconds], curve.values, **style)
        by_step.xaxis.set_major_formatter(EngFormatter(sep=""))
        dress(by_step, f"{literal(metric.behavior, 40)}: did it learn the same?", "steps", metric.measure, "y")
        dress(by_time, "Did it learn sooner?", f"{unit} since Unity connected", grid="y")
        legend_beside(by_time, dict(zip(comparison.names, by_time.lines, strict=True)))
    if parts:
        _draw_bars(rows[-1].subplots(), series, "Where a step's time went", "ms per step")
    return plot
