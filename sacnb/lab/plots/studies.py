"""Plots of sweeps and profiles."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LogNorm

from sacnb.core.errors import InputError

from ..timing.profiling import ProfileRow
from ..timing.statistics import Speedup
from ..timing.sweeps import GridPoint, Sweep, axis_name, place_of
from . import BLUE, WIDTH, Plot, Plots, series_style


def _held(sweep: Sweep, varied: Sequence[str], at: Mapping[str, int] | None) -> GridPoint:
    """Return the values of the axes that are not varied.

    An axis is fixed at its value in `at`, or else at its first value.
    """
    if unknown := [name for name in varied if name not in sweep.axes]:
        raise InputError(f"the sweep has no axis {unknown[0]!r}; it has {', '.join(sweep.axes)}")
    return {name: (at or {}).get(name, values[0]) for name, values in sweep.axes.items() if name not in varied}


def _busy(sweep: Sweep, sign: str) -> str:
    """Return a caption sentence that explains `sign`, if any point was measured on a busy machine."""
    is_needed = any(result.disturbed for _, result in sweep.points)
    return f" {sign} has no verdict: the machine was busy." if is_needed else ""


def _cell_text(cell: Speedup | None) -> str:
    if not cell:
        return "–"
    return {"withheld": "busy", "unclear": f"({cell.estimate:.2f})"}.get(cell.verdict, f"{cell.estimate:.2f}x")


def plot_sweep(sweep: Sweep, at: Mapping[str, int] | None = None, width: float = WIDTH) -> Plot:
    """Plot the speed-up along each axis that has several values, with 95% intervals.

    Args:
        sweep: The result of `sweep` or `load_sweep`.
        at: The value at which to fix an axis while another varies. The default is the axis's first value.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        swept = sacnb.sweep(sacnb.load_workload("3DBall"), ["fast"], {"batch_size": [64, 256]})
        sacnb.plot_sweep(swept)
    """
    varied = [name for name, values in sweep.axes.items() if len(values) > 1] or list(sweep.axes)[:1]
    plot = Plot(width, sweep.caption + _busy(sweep, "A cross on the axis"), [len(varied)])
    for chart, name in zip(plot.charts, varied, strict=True):
        axes = chart.axes
        axes.sharey(plot.axes[0])
        held = _held(sweep, [name], at)
        handles: dict[str, object] = {}
        values = sorted(sweep.axes[name])
        places = range(len(values))  # evenly spaced, so that the labels of close values do not collide
        points = [held | {name: value} for value in values]
        marks = list(map(sweep.mark, points))
        for index, label in enumerate(sweep.labels, start=1):
            speedups = [sweep.speedup(label, point) for point in points]
            style = series_style(index)
            for mark in sorted(set(marks)):  # a line never joins the points of two releases
                drawn = [
                    speedup if speedup and speedup.verdict != "withheld" and point_mark == mark else (np.nan,) * 3
                    for speedup, point_mark in zip(speedups, marks, strict=True)
                ]
                estimates, lows, highs = np.array(drawn).T
                (line,) = axes.plot(places, estimates, **style, fillstyle="none" if mark else "full")
                axes.fill_between(places, lows, highs, color=style["color"], alpha=0.18, linewidth=0)
                axes.vlines(places, lows, highs, color=style["color"], alpha=0.4, linewidth=1)
                handles.setdefault(sweep.marked(label), line)
            for place, speedup in enumerate(speedups):
                if speedup and speedup.verdict == "withheld":
                    axes.plot(place, 0.04, "x", color=style["color"], transform=axes.get_xaxis_transform())
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xlim(-0.3, len(values) - 0.7)
        ticks = [f"{value}{mark}" for value, mark in zip(values, marks, strict=True)]
        needed = len(ticks) * (2 + max(map(len, ticks)))  # characters
        axes.set_xticks(places, ticks, rotation=90 if needed > 0.6 * chart.characters else 0)
        chart.dress(
            "", axis_name(name) + (f" ({place_of(held)})" if held else ""), "times as fast as the baseline", 2.2
        )
    chart.log_scale("y", "x")
    chart.legend(handles)
    return plot.fitted()


def plot_heatmap(
    sweep: Sweep,
    x: str = "batch_size",
    y: str = "hidden_units",
    at: Mapping[str, int] | None = None,
    width: float = WIDTH,
) -> Plot:
    """Plot a heatmap of speed-ups per variant. Blue is faster, red is slower, and brackets mean an unclear verdict.

    Args:
        sweep: The result of `sweep` or `load_sweep`, with at least two axes.
        x: The horizontal axis.
        y: The vertical axis.
        at: The values of the other axes. The default is each axis's first value.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        axes = {"batch_size": [64, 256], "hidden_units": [64, 256]}
        sacnb.plot_heatmap(sacnb.sweep(sacnb.load_workload("3DBall"), ["fast"], axes))
    """
    held = _held(sweep, [x, y], at)
    columns = sorted(sweep.axes[x])
    rows = sorted(sweep.axes[y])
    caption = f"{sweep.caption} Speed-up over the baseline, in brackets where it is unclear" + (
        f"; {place_of(held)}" if held else ""
    )
    across = max(1, int(width / (1.1 + 0.65 * len(columns))))  # a cell must fit its number
    maps = [len(sweep.labels[first:][:across]) for first in range(0, len(sweep.labels), across)] or [1]
    plot = Plot(width, f"{caption}.{_busy(sweep, 'A blank cell')}", maps)
    for chart, label in zip(plot.charts, sweep.labels, strict=False):
        axes = chart.axes
        font = min(plot.font, 1.2 * chart.characters / len(columns))
        estimates = np.full((len(rows), len(columns)), np.nan)
        for row, column in np.ndindex(estimates.shape):
            point = held | {x: columns[column], y: rows[row]}
            cell = sweep.speedup(label, point)
            if cell and cell.verdict != "withheld":
                estimates[row, column] = cell.estimate
            colour = "white" if abs(np.log(estimates[row, column])) > np.log(3) else "black"
            text = _cell_text(cell) + sweep.mark(point)
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=font)
        axes.imshow(estimates, cmap="RdBu", norm=LogNorm(1 / 6, 6), origin="lower", aspect="auto")
        axes.set_xticks(range(len(columns)), map(str, columns))
        axes.set_yticks(range(len(rows)), map(str, rows))
        chart.dress(sweep.marked(label), axis_name(x), axis_name(y), 0.3 + 0.4 * len(rows))
        axes.grid(False)
        axes.tick_params("x", labelsize=font)
    return plot.fitted()


def plot_profile(
    entries: Sequence[ProfileRow],
    title: str = "Own time per update",
    count: int = 12,
    caption: str = "",
    width: float = WIDTH,
) -> Plot:
    """Plot the self time of the first rows of a profile, in milliseconds.

    Args:
        entries: A profile's `functions` or `operators`, or the result of `read_prof`. All come slowest first.
        title: The plot's title.
        count: How many rows to draw.
        caption: Text above the plot.
        width: The figure's width, in inches.

    Returns:
        A matplotlib figure.

    Example:
        sacnb.plot_profile(sacnb.profile(sacnb.load_workload("3DBall"), "baseline").operators)
    """
    plot = Plot(width, caption)
    top = entries[:count]
    (chart,) = plot.charts
    chart.axes.barh(range(len(top)), [1e3 * entry.own_seconds for entry in top], color=BLUE)
    chart.label_rows([entry.name[:44] for entry in top], spacing=0.06)
    chart.dress(title, "ms, under the profiler")
    return plot.fitted()


def sweep_plots(sweep: Sweep, width: float) -> Plots:
    """Return a sweep's plots by name: the curves, and with several axes a heatmap per value of the third."""
    plots = {"curves": plot_sweep(sweep, width=width)}
    match list(sweep.axes):
        case [across, up]:
            plots["heatmap"] = plot_heatmap(sweep, across, up, width=width)
        case [across, up, third, *_]:
            plots |= {
                f"heatmap-{value}": plot_heatmap(sweep, across, up, {third: value}, width)
                for value in sweep.axes[third]
            }
    return plots
