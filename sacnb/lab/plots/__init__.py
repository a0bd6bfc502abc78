"""The figure class, colours and layout helpers that all plots share.

Figures use no pyplot state, so any thread may draw one.
"""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import Locator, MaxNLocator

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError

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
COLUMN_WIDTH = 3.4  # of a paper with two columns
NARROWEST = 3
NARROW = 5.5  # below this width, nothing stands beside a chart
# The size of label text.
LINE_HEIGHT = 0.16
CHARACTER_WIDTH = 0.075
LABEL_CHARACTERS = 25
AXIS_CHARACTERS = 31
SHORTEST_LINE = 8
Styles = Mapping[str, dict]  # the look of each activity's bars, in the legend's order
Timeline = tuple[str, list[str], list]  # title, lane labels, and spans of (activity, lane number, start, end)


def literal(text: object, width: int = LABEL_CHARACTERS) -> str:
    """Wrap text for a label, truncating very long text, and escape `$` so that matplotlib sees no mathtext."""
    lines = textwrap.wrap(
        str(text)[: 16 * width].replace("+", "+\t"), width, expand_tabs=False, replace_whitespace=False
    )
    return "\n".join(lines).replace("\t", "").replace("$", r"\$")


def _height(text: str) -> float:
    return LINE_HEIGHT * len(text.splitlines())


def series_style(index: int) -> NamedValues:
    """Return a series' colour and marker. Series 0 is the baseline."""
    return {"color": PALETTE[(index - 1) % len(PALETTE)] if index else GREY, "marker": MARKERS[index % len(MARKERS)]}


class Plot(Figure):
    """A figure that displays itself in a notebook, with a caption that says what was measured.

    `rows` gives the number of charts in each row. A narrow figure stacks them all. The height follows from the charts.
    """

    def __init__(self, width: float, caption: str, rows: Sequence[int] = (1,)) -> None:
        if not NARROWEST <= width <= 100:
            raise InputError(f"a plot's width is in inches, from {NARROWEST} to 100, not {width}")
        super().__init__((width, 1), dpi=100, layout="constrained", facecolor="white")
        self.caption = caption
        self.is_narrow = width < NARROW
        self.font = 7.5 if self.is_narrow else 9
        self.characters = int(9 * width / self.font / CHARACTER_WIDTH)  # in a whole line
        lines = literal(caption, self.characters)
        self._heading = self.suptitle(lines, x=0.01, ha="left", fontsize=self.font, color="#444444")
        rows = [1] * sum(rows) if self.is_narrow else rows
        self._grid: Any = self.add_gridspec(len(rows))
        self._rows = [
            [Chart(self, part, count) for part in np.ravel(self.add_subfigure(self._grid[row]).subfigures(1, count))]  # type: ignore[arg-type]
            for row, count in enumerate(rows)
        ]
        self.charts = sum(self._rows, [])

    def fitted(self) -> "Plot":
        """Give the charts the heights that they need, and return the figure."""
        heights = [max(chart.height + chart.margin for chart in row) for row in self._rows]
        self._grid.set_height_ratios(heights)
        self.set_figheight(sum(heights) + _height(self.get_suptitle()))
        return self

    def without_caption(self) -> "Plot":
        """Take the caption out of the picture, as a paper sets its own. Return the figure."""
        self._heading.set(text="", in_layout=False)
        return self.fitted()

    def encoded(self, kind: str = "png", dpi: int = 110) -> bytes:
        """Return the figure as the bytes of an image file."""
        content = io.BytesIO()
        with rc_context({"pdf.fonttype": 42}):  # many journals refuse the default, Type 3
            self.savefig(content, format=kind, dpi=dpi)
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded(dpi=90)


Plots = dict[str, Plot]  # by file name, without a suffix


class Chart:
    """One pair of axes in a `Plot`, with a title and a legend. It shares its row with `across - 1` others."""

    def __init__(self, plot: Plot, part: Any, across: int) -> None:
        self.plot = plot
        self.axes = part.subplots()
        self.characters = plot.characters // across
        self.height = 0.0  # of the axes, in inches
        self.margin = 0.45  # above and below them

    def dress(self, title: str, x: str = "", y: str = "", height: float = 0) -> None:
        """Set the title and the axis labels. A chart of curves gives its `height`, and gets horizontal grid lines."""
        axes = self.axes
        font = self.plot.font
        title = literal(title, self.characters * 3 // 4)
        x = literal(x, max(AXIS_CHARACTERS, self.characters // 2))
        axes.figure.suptitle(title, x=0.01, ha="left", fontsize=font + 1.5, fontweight="bold")
        axes.set_xlabel(x, fontsize=font)
        axes.set_ylabel(literal(y, max(SHORTEST_LINE, int(height / CHARACTER_WIDTH))), fontsize=font)
        axes.tick_params(labelsize=font)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y" if height else "x", color="#e6e6e6")
        axes.set_axisbelow(True)
        self.height = max(self.height, height)
        self.margin += _height(title) + _height(x)

    def label_rows(self, labels: Collection[str], notes: Sequence[str] = (), spacing: float = 0.12) -> None:
        """Label the y axis with one row per label, from top to bottom. A note goes beside or under its label."""
        axes = self.axes
        texts = [literal(label, max(LABEL_CHARACTERS, self.characters // 3)) for label in labels]
        beside = []
        for row, note in enumerate(notes):
            if self.plot.is_narrow:
                texts[row] += f"\n{literal(note)}"
            else:
                beside.append(literal(note, 30))
                axes.text(1.02, row, beside[-1], transform=axes.get_yaxis_transform(), va="center", fontsize=8.5)
        axes.set_yticks(range(len(texts)), texts)
        axes.set_ylim(max(len(texts), 1) - 0.4, -0.6)
        self.height = max(len(texts), 1) * (spacing + max(map(_height, texts + beside), default=0))

    def legend(self, handles: Mapping[str, Any], below: bool = False) -> None:
        """Add a legend of these artists, by label: beside the chart if there is room, else below it."""
        # A leading space keeps a label that starts with an underscore from being hidden.
        texts = [f" {literal(label)}" for label in handles]
        style = {"frameon": False, "fontsize": self.plot.font - 0.5, "columnspacing": 1, "handlelength": 1.2}
        height = sum(0.04 + _height(text) for text in texts)
        if texts and (below or self.plot.is_narrow):
            columns = self.characters // 27
            self.axes.figure.legend(handles.values(), texts, loc="outside lower center", ncols=columns, **style)
            self.margin += height / columns + 2 * LINE_HEIGHT
        elif texts:
            self.axes.legend(handles.values(), texts, loc="upper left", bbox_to_anchor=(1, 1), **style)
            self.height = max(self.height, height)

    def log_scale(self, side: str, suffix: str = "") -> None:
        """Make the "x" or "y" axis logarithmic, labelled with 1, 2, 5, 10 rather than powers of ten."""
        self.axes.set(**{f"{side}scale": "log"})
        axis = getattr(self.axes, f"{side}axis")
        axis.set_major_locator(_RoomyLogLocator())
        axis.set_major_formatter("{x:g}" + suffix)
        axis.set_ticks([], minor=True)

    def stacks(self, rows: Mapping[str, dict], styles: Styles) -> None:
        """Draw a labelled bar per row, split by activity."""
        bars = {}
        left = np.zeros(len(rows))
        for activity, style in styles.items():
            widths = [row.get(activity, 0) for row in rows.values()]
            bars[activity] = self.axes.barh(range(len(rows)), widths, 0.7, left, **style)
            left += widths
        self.label_rows(rows)
        self.legend(bars)


class _RoomyLogLocator(Locator):
    """A log-axis tick locator that prefers round numbers, and skips ticks whose labels would overlap."""

    def __call__(self) -> list[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        box = axis.axes.bbox
        # Labels need 0.42 inches along the x axis, and 0.2 inches along the y axis.
        capacity = (box.width / 0.42 if axis.axis_name == "x" else box.height / 0.2) / axis.axes.figure.dpi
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


class _AlignedLayout(ConstrainedLayoutEngine):
    """A layout for stacked charts with one x axis. All get the same left and right edge, whatever their labels."""

    def execute(self, fig: Figure) -> None:
        super().execute(fig)
        boxes = [axes.get_position() for axes in fig.axes]
        left = max(box.x0 for box in boxes)
        right = min(box.x1 for box in boxes)
        for axes, box in zip(fig.axes, boxes, strict=True):
            axes.set_position((left, box.y0, right - left, box.height))
            axes.set_in_layout(True)  # which setting the position had switched off


def plot_spans(timelines: Sequence[Timeline], styles: Styles, x: str, width: float, caption: str) -> Plot:
    """Plot timelines, one below the other. The spans' times are in seconds, and the axis is in milliseconds."""
    plot = Plot(width, caption, [1] * max(len(timelines), 1))
    plot.set_layout_engine(_AlignedLayout())
    first, last = plot.charts[0], plot.charts[-1]
    for chart, (title, lanes, spans) in zip(plot.charts, timelines, strict=False):
        bars = defaultdict(list)
        for activity, lane, start, end in spans:
            bars[activity, lane].append((1e3 * start, 1e3 * (end - start)))
        for (activity, lane), intervals in bars.items():
            chart.axes.broken_barh(intervals, (lane - 0.4, 0.8), **styles[activity])
        chart.axes.sharex(first.axes)
        chart.axes.margins(x=0)
        chart.label_rows(lanes, spacing=0.03)
        chart.dress(title, x if chart is last else "")
    last.legend({style["label"]: Patch(**style) for style in styles.values()}, below=True)
    return plot.fitted()
