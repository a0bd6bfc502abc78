"""Plots of training runs: one run's time breakdown and projection, and a comparison of two runs."""

from collections.abc import Mapping

import numpy as np
from matplotlib.ticker import EngFormatter

from sacnb.core.errors import InputError
from sacnb.core.text import significant

from ..runs.comparison import WHOLE, RunComparison
from ..runs.timers import RunTimes
from ..timing.result import Result
from ..timing.run_figures import Diagnosis, label_of
from . import WIDTH, Chart, Plot, series_style

Series = Mapping[str, Mapping[str, float]]  # time by series label, then by part
Run = RunTimes | Diagnosis | Result
CURVE_HEIGHT = 1.8
MAX_CURVES = 8


def series_of(run: Run) -> Series:
    """Return a run's seconds by part, plus the projected seconds if any; raise for a result without a run."""
    if isinstance(run, Result):
        if projection := run.projection:
            return {
                "the run": {part.name: part.before_seconds for part in projection.parts},
                f"with {projection.variant}": {part.name: part.after_seconds for part in projection.parts},
            }
        if not run.diagnosis:
            raise InputError("this result has no run: make it with sacnb.project")
        run = run.diagnosis
    return {"the run": run.seconds if isinstance(run, Diagnosis) else run.breakdown()}


def _time_unit(seconds: float) -> tuple[float, str]:
    """Return (seconds per unit, unit name) for an axis that spans this duration."""
    return (60, "minutes") if seconds >= 600 else (1, "seconds")


def _draw_bars(chart: Chart, series: Series, title: str, unit: str, scale: float = 1) -> None:
    """Draw one or two series as grouped horizontal bars, with values divided by `scale`."""
    axes = chart.axes
    parts = next(iter(series.values()))
    handles = {}
    for index, (label, values) in enumerate(series.items()):
        places = np.arange(len(parts)) + 0.38 * (index - (len(series) - 1) / 2)
        lengths = [value / scale for value in values.values()]
        handles[label] = axes.barh(places, lengths, 0.36, color=series_style(index)["color"])
        axes.bar_label(handles[label], [significant(length, 2) for length in lengths], padding=3, fontsize=7.5)
    axes.margins(x=0.2)  # room for the longest bar's label
    chart.label_rows(list(map(label_of, parts)))
    chart.dress(title, unit)
    chart.legend(handles)


def draw_run(chart: Chart, run: Run) -> None:
    """Draw where a run's time went."""
    series = series_of(run)
    scale, unit = _time_unit(sum(series["the run"].values()))
    _draw_bars(chart, series, "Where the run's time went", unit, scale)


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
    is_threaded = getattr(getattr(run, "diagnosis", run), "threaded", False)
    plot = Plot(width, run.caption + is_threaded * " The run was threaded, so its parts overlap.")
    draw_run(plot.charts[0], run)
    return plot.fitted()


def plot_comparison(comparison: RunComparison, width: float = WIDTH) -> Plot:
    """Plot two runs' learning curves by step and by time, and below them the time per step by part.

    The curves show reward, and ELO under self-play. At most eight pairs are drawn.

    Args:
        comparison: The result of `compare_runs`.
        width: The figure's width, in inches.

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
    plot = Plot(width, comparison.caption, [2] * len(learning) + [1] * bool(parts))
    for metric, by_step, by_time in zip(learning, plot.charts[::2], plot.charts[1::2], strict=False):
        scale, unit = _time_unit(max(curve.seconds[-1] for curve in metric.curves))
        for index, curve in enumerate(metric.curves):
            style = series_style(index) | {"markersize": 3 if len(curve.steps) < 40 else 0, "linewidth": 1.4}
            by_step.axes.plot(curve.steps, curve.values, **style)
            by_time.axes.plot(np.divide(curve.seconds, scale), curve.values, **style)
        by_step.axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_step.dress(f"{metric.behavior}: did it learn the same?", "steps", metric.measure, CURVE_HEIGHT)
        by_time.dress("Did it learn sooner?", f"{unit} since Unity connected", metric.measure, CURVE_HEIGHT)
        by_time.legend(dict(zip(comparison.names, by_time.axes.lines, strict=True)))
    if parts:
        _draw_bars(plot.charts[-1], series, "Where a step's time went", "ms per step")
    return plot.fitted()
