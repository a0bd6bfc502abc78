"""The figure class, colours and layout helpers that all plots share.

Figures use no pyplot state, so any thread may draw one.
"""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Locator, MaxNLocator, NullLocator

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
        height += LINE_HEIGHT * len(text.splitlines())
        super().__init__(figsize=(width, height), dpi=100, layout="constrained", facecolor="white")
        if text:
            self.suptitle(text, x=0.01, ha="left", fontsize=8.5, color="#444444")

    def encoded(self, kind: str = "png", dpi: int = 110) -> bytes:
        """Return the figure as the bytes of an image file."""
        content = io.BytesIO()
        self.savefig(content, format=kind, dpi=dpi)
        return content.getvalue()

    def rows(self, heights: Sequence[float]) -> Any:
        """Return axes of these relative heights, one below the other, with a shared x axis."""
        return self.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    def parts(self, heights: Sequence[float]) -> Any:
        """Return subfigures of these relative heights, one below the other."""
        return self.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]

    def _repr_png_(self) -> bytes:
        return self.encoded(dpi=90)


def literal(text: object, width: int = LABEL_CHARACTERS) -> str:
    """Wrap text for a label, truncating very long text, and escape `$` so that matplotlib sees no mathtext."""
    lines = textwrap.wrap(
        str(text)[: 12 * width].replace("+", "+\t"), width, expand_tabs=False, replace_whitespace=False
    )
    return "\n".join(lines).replace("\t", "").replace("$", r"\$")


def series_style(index: int) -> dict[str, Any]:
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

    def __init__(self, gap_inches: float) -> None:
        self.gap_inches = gap_inches

    def __call__(self) -> list[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        box = axis.axes.bbox
        inches = (box.width if axis.axis_name == "x" else box.height) / axis.axes.figure.dpi
        gap = math.log(high / low) * self.gap_inches / max(inches, self.gap_inches)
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
    axis.set_major_locator(_RoomyLogLocator(0.5 if side == "x" else 0.2))
    axis.set_major_formatter("{x:g}" + suffix)
    axis.set_minor_locator(NullLocator())


def draw_spans(axes: Axes, spans: Iterable[tuple[str, int, float, float]], style_of: Callable[[str], dict]) -> None:
    """Draw (activity, row, start, end) spans as bars. Their times are in seconds, and the axis is in milliseconds."""
    bars = defaultdict(list)
    for activity, row, start, end in spans:
        bars[activity, row].append((1e3 * start, 1e3 * (end - start)))
    for (activity, row), intervals in bars.items():
        axes.broken_barh(intervals, (row - 0.4, 0.8), **style_of(activity))
