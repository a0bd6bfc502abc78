"""What all plots share. They are plain figures with no pyplot state, so any thread may draw one."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
GREY, BLUE, VERMILION, GREEN = "#666666", "#0072B2", "#D55E00", "#009E73"
PALETTE = (BLUE, "#E69F00", GREEN, "#CC79A7", "#56B4E9", VERMILION, "#000000")
MARKERS = "osD^vP"
FORMATS = ("png", "svg", "pdf")
WIDTH = 10.0


class Plot(Figure):
    """A figure that shows itself in a notebook."""

    def __init__(self, height: float, width: float = WIDTH) -> None:
        super().__init__(figsize=(width, height), dpi=100, layout="constrained", facecolor="white")

    def encoded(self, kind: str = "png", dpi: int = 110) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format=kind, dpi=dpi)
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded(dpi=90)


def literal(text: object, width: int = 28) -> str:
    """Wrapped, and with nothing that matplotlib would read as mathematics."""
    lines = textwrap.wrap(str(text)[:300].replace("+", "+\t"), width, expand_tabs=False, replace_whitespace=False)
    return "\n".join(lines).replace("\t", "").replace("$", r"\$")


def series_style(index: int) -> dict[str, Any]:
    """Series 0 is the baseline."""
    return {"color": PALETTE[(index - 1) % len(PALETTE)] if index else GREY, "marker": MARKERS[index % len(MARKERS)]}


def dress(axes: Axes, title: str, x: str = "", y: str = "", grid: Any = "x") -> None:
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_xlabel(x)
    axes.set_ylabel(y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e6e6e6")
    axes.set_axisbelow(True)


def label_rows(axes: Axes, labels: Sequence[str], width: int = 28) -> None:
    axes.set_yticks(range(len(labels)), [literal(label, width) for label in labels], fontsize=9)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)


def plain_log_ticks(axis: Axis, suffix: str = "") -> None:
    """1, 2, 5, 10 rather than powers of ten. Call it once the data is drawn."""
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 6 * low else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{suffix}"))
    axis.set_minor_formatter(NullFormatter())


def legend_beside(axes: Axes, handles: Sequence[Any], labels: Sequence[str], columns: int = 1) -> None:
    if handles:
        # A leading space keeps a label that starts with an underscore from being hidden.
        texts = [" " + literal(label) for label in labels]
        axes.legend(handles, texts, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8.5, ncols=columns)
