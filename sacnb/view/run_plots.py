"""Where a run's time went, and where it would go."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from sacnb.errors import InputError
from sacnb.measure.results import Result
from sacnb.measure.run_figures import Diagnosis, label_of
from sacnb.runs.timers import RunTimes
from sacnb.text import significant
from sacnb.view.figure import BLUE, GREY, WIDTH, Plot, dress, label_rows, legend_beside
from sacnb.workloads.description import DESCRIPTIONS

Series = Mapping[str, Mapping[str, float]]  # seconds by part, as they were and perhaps as they would be


def series_of(run: RunTimes | Diagnosis | Result, speedup: float | None = None) -> Series:
    if isinstance(run, Result):
        if not run.projection:
            return series_of(run.diagnosis) if run.diagnosis else {}
        parts = run.projection.parts
        before, after = (
            {part.name: getattr(part, when) for part in parts} for when in ("before_seconds", "after_seconds")
        )
        return {"the run": before, f"with {run.projection.variant}": after}
    seconds = run.seconds if isinstance(run, Diagnosis) else run.breakdown()
    if not speedup:
        return {"the run": seconds}
    updating = ["sampling around it", *(f"{each.title} update" for each in DESCRIPTIONS.values())]
    faster = {name: own / speedup if name in updating else own for name, own in seconds.items()}
    return {"the run": seconds, f"projected at {speedup:.3g}x": faster}


def run_height(series: Series) -> float:
    return 0.9 + 0.42 * len(next(iter(series.values())))


def time_unit(seconds: float) -> tuple[float, str]:
    return (60, "minutes") if seconds >= 600 else (1, "seconds")


def draw_bars(axes: Axes, series: Series, title: str, unit: str, scale: float = 1) -> None:
    parts, handles = next(iter(series.values())), []
    for index, (values, colour) in enumerate(zip(series.values(), (GREY, BLUE), strict=False)):
        places = np.arange(len(parts)) + 0.38 * (index - (len(series) - 1) / 2)
        lengths = [value / scale for value in values.values()]
        handles.append(axes.barh(places, lengths, 0.36, color=colour))
        axes.bar_label(handles[-1], [significant(length, 2) for length in lengths], padding=3, fontsize=8.5)
    axes.margins(x=0.12)  # for the figure after the longest bar
    label_rows(axes, list(map(label_of, parts)))
    dress(axes, title, unit)
    legend_beside(axes, handles, list(series))


def draw_run(axes: Axes, series: Series) -> None:
    scale, unit = time_unit(sum(series["the run"].values()))
    draw_bars(axes, series, "Where the run's time went", unit, scale)


def plot_run(
    run: RunTimes | Diagnosis | Result, speedup: float | None = None, caption: str = "", width: float = WIDTH
) -> Plot:
    """Where a run's time went. A result adds its projection, and a `speedup` what a faster update alone would do."""
    if not (series := series_of(run, speedup)):
        raise InputError("this result has no run: make it with sacnb.project")
    if isinstance(run, Result):
        caption = caption or run.caption
    if getattr(run.diagnosis if isinstance(run, Result) else run, "threaded", False):
        caption = f"{caption} The run was threaded, so its parts overlap.".strip()
    plot = Plot(run_height(series), width, caption)
    draw_run(plot.subplots(), series)
    return plot
