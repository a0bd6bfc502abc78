"""Panels that show a variant's profiles and TorchScript graphs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ipywidgets import HTML, BoundedIntText, Label, Tab, Text, ToggleButtons, VBox, Widget

from sacnb.core.errors import describe
from sacnb.core.files import PathLike
from sacnb.core.optimizations.variants import variant_name
from sacnb.core.text import significant

from ..report import paragraph, table
from ..timing.profiling import ProfileRow, graphs_of, profile, read_prof
from .controls import variant_settings
from .experiments import TimingPanel
from .fields import dim, field, follow, path_in, reveal, row, variant_field, write
from .kernel import remember
from .panel import Job, Panel
from .state import PanelState, Settings
from .workload_controls import WorkloadChoice, controls_for

ORDERS = {"own time": "own_seconds", "total time": "total_seconds", "calls": "calls", "name": "name"}


class ProfileTable(VBox):
    """A sortable, searchable table of functions or operators."""

    def __init__(self, entries: Sequence[ProfileRow] = (), count: int = 15) -> None:
        self.order = ToggleButtons(options=ORDERS, style={"button_width": "90px"}, layout={"margin": "0 16px 0 0"})
        self.search = field(Text, "containing", 260)
        self.count = field(BoundedIntText, "rows", 110, value=count, min=1, max=1000)
        self.body = HTML()
        super().__init__([row(Label("Sort by"), self.order, self.search, self.count), self.body])
        for control in (self.order, self.search, self.count):
            follow(control, lambda: self.show(self.entries))
        self.show(entries)

    def show(self, entries: Sequence[ProfileRow]) -> None:
        self.entries = entries
        key = self.order.value
        matching = [entry for entry in entries if self.search.value.lower() in entry.name.lower()]
        top = sorted(matching, key=lambda entry: getattr(entry, key), reverse=key != "name")[: self.count.value]
        rows = [
            (name, f"{calls:,.6g}", significant(1e3 * own_seconds), significant(1e3 * total_seconds))
            for name, calls, own_seconds, total_seconds in top
        ]
        write(self.body, table([("name", "calls", "own ms", "total ms"), *rows] if entries else []))


class ProfViewer(VBox):
    """A sortable, searchable table of the functions in a cProfile `.prof` file.

    Args:
        path: The file to open. A path can also be typed into the widget.

    Example:
        sacnb.ProfViewer("update.prof")
    """

    def __init__(self, path: PathLike = "") -> None:
        self.path = field(Text, ".prof file", 640, continuous_update=False)
        self.message = HTML()
        self.table = ProfileTable()
        super().__init__([self.path, self.message, self.table])
        follow(self.path, self._open)
        self.path.value = str(path)
        remember([self.path])

    def _open(self) -> None:
        try:
            self.table.show(read_prof(path_in(self.path) or ""))
            write(self.message)
        except Exception as error:
            self.table.show([])
            write(self.message, paragraph(describe(error), "problem"))


class ProfilePanel(TimingPanel):
    """A panel for `profile`: it shows a variant's phases, and its cProfile and torch.profiler tables.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variant: The variant to profile.
        options: The fields of `Method`.

    Example:
        sacnb.ProfilePanel("3DBall", "fast").launch()
    """

    def __init__(self, workload: WorkloadChoice = "3DBall", variant: str = "baseline", **options: Any) -> None:
        self.variant = variant_field("variant", variant)
        self.functions = ProfileTable()
        self.operators = ProfileTable()
        self.tables = Tab([self.functions, self.operators], titles=["cProfile", "torch.profiler"])
        super().__init__(workload, options, self.variant)

    def arranged(self, *controls: Widget) -> list[Widget]:
        return [*super().arranged(*controls), self.tables]

    def settings(self) -> Settings:
        return super().settings() | variant_settings([self.variant.value])

    def job(self) -> Job:
        return self.job_for(profile, self.variant.value)

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        for tab, name in ((self.functions, "functions"), (self.operators, "operators")):
            entries = getattr(state.sheet.outcome, name) if state.sheet else ()
            if tab.entries is not entries:
                tab.show(entries)
        reveal(self.tables, bool(state.sheet))
        dim(self.tables, bool(state.mark))


class GraphPanel(Panel):
    """A panel that shows the TorchScript graphs of a variant's update.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variant: A variant that includes `jit_trace` or `jit_script`.

    Example:
        sacnb.GraphPanel("3DBall", "jit_script+fork").launch()
    """

    def __init__(self, workload: WorkloadChoice = "3DBall", variant: str = "jit_trace") -> None:
        self.workload_controls = controls_for(workload)
        self.variant = variant_field("variant", variant)
        super().__init__(self.workload_controls, self.variant)

    def settings(self) -> Settings:
        return {"the workload": self.workload_controls.identity, **variant_settings([self.variant.value])}

    def job(self) -> Job:
        return partial(graphs_of, self.workload_controls.workload, variant_name(self.variant.value))
