"""The figure class, colours and layout helpers that all plots share.

Figures use no pyplot state, so any thread may draw one.
"""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import Locator, MaxNLocator

from sacnb.core import NamedValues

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
GREY = "#666666"
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
PALETTE = (BLUE, "#E69F00", GREEN, "#CC79A7", "#56B4E9", VERMILION, "#000000")
MARKERS = "osD^vP"
FORMATS = ("png", "svg", "pdf")
# Sizes are in inches.
WIDTH = 10.0
COMPACT_WIDTH = 6.4
# The size of label text.
LINE_HEIGHT = 0.16
CHARACTER_WIDTH = 0.075
LABEL_CHARACTERS = 24


class Plot(Figure):
    """A figure that displays itself in a notebook. The caption says what was measured, and adds to the height."""

    def __init__(self, height: float, width: float = WIDTH, caption: str = "") -> None:
        text = literal(caption, int(width / CHARACTER_WIDTH))
        super().__init__((width, height), dpi=100, layout="constrained", facecolor="white")
        self.grow(LINE_HEIGHT * len(text.splitlines()))
        if text:
            self.suptitle(text, x=0.01, ha="left", fontsize=8.5, color="#444444")

    def grow(self, inches: float) -> None:
        self.set_figheight(self.get_figheight() + inches)

    def encoded(self, kind: str = "png", dpi: int = 110) -> bytes:
        """Return the figure as the bytes of an image file."""
        content = io.BytesIO()
        self.savefig(content, format=kind, dpi=dpi)
        return content.getvalue()

    def parts(self, heights: Sequence[float]) -> Any:
        """Return subfigures of these relative heights, one below the other."""
        return self.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]

    def _repr_png_(self) -> bytes:
        return self.encoded(dpi=90)


Plots = dict[str, Plot]  # by file name, without a suffix
Styles = Mapping[str, dict]  # the look of each activity's bars, in the legend's order
Timeline = tuple[str, list[str], list]  # title, lane labels, and spans of (activity, lane number, start, end)


def stacked(subject: Any, charts: Sequence[Callable[[Axes, Any], float]], width: float, caption: str) -> Plot:
    """Return a figure with a row per chart. A chart draws the subject on its axes, and returns the height it needs."""
    plot = Plot(0, width, caption)
    grid = plot.add_gridspec(len(charts))
    heights = [chart(plot.add_subfigure(grid[row]).subplots(), subject) for row, chart in enumerate(charts)]
    grid.set_height_ratios(heights)
    plot.grow(sum(heights))
    return plot


def literal(text: object, width: int = LABEL_CHARACTERS) -> str:
    """Wrap text for a label, truncating very long text, and escape `$` so that matplotlib sees no mathtext."""
    lines = textwrap.wrap(
        str(text)[: 12 * width].replace("+", "+\t"), width, expand_tabs=False, replace_whitespace=False
    )
    return "\n".join(lines).replace("\t", "").replace("$", r"\$")


def series_style(index: int) -> NamedValues:
    """Return a series' colour and marker. Series 0 is the baseline."""
    return {"color": PALETTE[(index - 1) % len(PALETTE)] if index else GREY, "marker": MARKERS[index % len(MARKERS)]}


def dress(axes: Axes, title: str, x: str = "", y: str = "", grid: Any = "x") -> None:
    """Set the title and axis labels, and apply the shared style."""
    axes.set_title(title, loc="left", y=1, fontsize=10.5, fontweight="bold")
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e6e6e6")
    axes.set_axisbelow(True)


def label_rows(axes: Axes, labels: Collection[str], width: int = LABEL_CHARACTERS) -> None:
    """Label the y axis with one row per label, from top to bottom."""
    axes.set_yticks(range(len(labels)), [literal(label, width) for label in labels], fontsize=9)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)


def _lines(label: str) -> int:
    return literal(label).count("\n") + 1


def rows_height(labels: Collection[str]) -> float:
    """Return the height of titled axes with a row per label. Rows are evenly spaced to fit the tallest label."""
    return 0.8 + max(len(labels), 1) * (0.12 + LINE_HEIGHT * max(map(_lines, labels), default=1))


def legend_height(labels: Collection[str]) -> float:
    """Return the height that titled axes need for a legend of these labels beside them."""
    return 0.6 + sum(0.04 + LINE_HEIGHT * _lines(label) for label in labels)


class _RoomyLogLocator(Locator):
    """A log-axis tick locator that prefers round numbers, and skips ticks whose labels would overlap."""

    def __call__(self) -> list[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        box = axis.axes.bbox
        # Labels need 0.5 inches along the x axis, and 0.2 inches along the y axis.
        capacity = (box.width / 0.5 if axis.axis_name == "x" else box.height / 0.2) / axis.axes.figure.dpi
        gap = math.log(high / low) / max(capacity, 1)
        decades = sorted(range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1), key=abs)
        steps = (1, 2, 5) if high > 6 * low else (1, 2, 5, 3, 1.5, 7, 4, 8, 1.2)
        candidates = [step * 10.0**decade for step in steps for decade in decades]
        if high < 2 * low:
            candidates += list(MaxNLocator(4).tick_values(low, high))
        ticks: list[float] = []
        for value in candidates:
            if low <= value <= high and all(abs(math.log(value / tick)) >= gap for tick in ticks):
                ticks.append(value)
        return sorted(ticks)


def legend_beside(axes: Axes, handles: Mapping[str, Any]) -> None:
    """Add a legend of these artists, by label."""
    if handles:
        # A leading space keeps a label that starts with an underscore from being hidden.
        texts = [f" {literal(label)}" for label in handles]
        axes.legend(handles.values(), texts, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8.5)


def note_beside(axes: Axes, row: int, text: str, colour: str = "black") -> None:
    """Write text to the right of a row."""
    axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=8.5, color=colour)


def log_scale(axes: Axes, side: str, suffix: str = "") -> None:
    """Make the "x" or "y" axis logarithmic, labelled with 1, 2, 5, 10 rather than powers of ten."""
    axes.set(**{f"{side}scale": "log"})
    axis = getattr(axes, f"{side}axis")
    axis.set_major_locator(_RoomyLogLocator())
    axis.set_major_formatter("{x:g}" + suffix)
    axis.set_ticks([], minor=True)


def draw_stacks(axes: Axes, rows: Mapping[str, dict], styles: Styles) -> None:
    """Draw a labelled bar per row, split by activity."""
    bars = {}
    left = np.zeros(len(rows))
    for activity, style in styles.items():
        widths = [row.get(activity, 0) for row in rows.values()]
        bars[activity] = axes.barh(range(len(rows)), widths, 0.7, left, **style)
        left += widths
    label_rows(axes, rows)
    legend_beside(axes, bars)


def plot_spans(timelines: Sequence[Timeline], styles: Styles, x: str, width: float, caption: str = "") -> Plot:
    """Plot timelines, one below the other. The spans' times are in seconds, and the axis is in milliseconds."""
    heights = [len(lanes) + 0.2 for _, lanes, _ in timelines] or [1]
    plot = Plot(0.55 + 0.04 * len(styles) + 0.37 * len(heights) + 0.18 * sum(heights), width, caption)
    rows = plot.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
    for (axes,), (title, lanes, spans) in zip(rows, timelines, strict=False):
        bars = defaultdict(list)
        for activity, lane, start, end in spans:
            bars[activity, lane].append((1e3 * start, 1e3 * (end - start)))
        for (activity, lane), intervals in bars.items():
            axes.broken_barh(intervals, (lane - 0.4, 0.8), **styles[activity])
        axes.margins(x=0)
        label_rows(axes, lanes)
        dress(axes, literal(title, 90))
    plot.axes[-1].set_xlabel(x, fontsize=9)
    patches = [Patch(**style) for style in styles.values()]
    plot.legend(handles=patches, loc="outside lower center", ncols=5, frameon=False, fontsize=8.5, columnspacing=1)
    return plot
