"""Two runs: how each learned, and where a step's time went."""

from matplotlib.ticker import EngFormatter

from sacnb.runs.comparison import WHOLE, RunComparison
from sacnb.view import run_plots
from sacnb.view.figure import Plot, dress, legend_beside, literal, series_style

CURVE_HEIGHT = 2.6
MOST_CURVES = 8


def plot_comparison(comparison: RunComparison) -> Plot:
    """Reward, and ELO under self-play, by step and by time. Below them, the parts of a step."""
    learning = comparison.learning[:MOST_CURVES]
    parts = {part: both for part, both in comparison.ms_per_step.items() if part != WHOLE}
    series = {name: {part: both[index] for part, both in parts.items()} for index, name in enumerate(comparison.names)}
    heights = [CURVE_HEIGHT] * len(learning) + ([run_plots.run_height(series)] if parts else [])
    plot = Plot(sum(heights))
    rows = plot.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for row, each in zip(rows, learning, strict=False):
        by_step, by_time = row.subplots(1, 2, sharey=True)
        scale, unit = run_plots.time_unit(max(curve.seconds[-1] for curve in each.curves))
        for index, curve in enumerate(each.curves):
            style = series_style(index) | {"markersize": 3 if len(curve.steps) < 40 else 0, "linewidth": 1.4}
            by_step.plot(curve.steps, curve.values, **style)
            by_time.plot([seconds / scale for seconds in curve.seconds], curve.values, **style)
        by_step.xaxis.set_major_formatter(EngFormatter(sep=""))
        dress(by_step, f"{literal(each.behavior, 40)}: did it learn the same?", "steps", each.measure, "y")
        dress(by_time, "Did it learn sooner?", f"{unit} since Unity connected", grid="y")
        legend_beside(by_time, by_time.lines, comparison.names)
    if parts:
        run_plots.draw_bars(rows[-1].subplots(), series, "Where a step's time went", "ms per step")
    return plot
