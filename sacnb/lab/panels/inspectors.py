"""Panels that show a variant's profiles and TorchScript graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from sacnb.core.errors import describe
from sacnb.core.files import PathLike
from sacnb.core.optimizations.variants import variant_name
from sacnb.core.text import significant

from .. import report as markup
from ..jobs import Monitor
from ..plots import Plot
from ..plots.studies import plot_profile
from ..plots.timing import plot_phases
from ..report import Report
from ..timing.bench import graphs_of
from ..timing.profiling import Profile, ProfileRow, profile, read_prof
from .controls import MethodControls, variant_settings
from .experiments import TimingPanel
from .fields import dim, field, path_in, reveal, row, variant_field, write
from .kernel import remember
from .panel import Job, Panel
from .state import PanelState, Settings
from .workload_controls import WorkloadChoice, controls_for

ORDERS = {"own time": "own_seconds", "total time": "total_seconds", "calls": "calls", "name": "name"}


class ProfileTable(widgets.VBox):
    """A sortable, searchable table of functions or operators."""

    def __init__(self, entries: Sequence[ProfileRow] = (), count: int = 15) -> None:
        self.order = widgets.ToggleButtons(options=ORDERS, style={"button_width": "90px"})
        self.search = field(widgets.Text, "containing", 260)
        self.count = field(widgets.BoundedIntText, "rows", 110, value=count, min=1, max=1000)
        self.body = widgets.HTML()
        super().__init__(
            [row(widgets.Label("Sort by"), self.order, widgets.Label("  "), self.search, self.count), self.body]
        )
        for control in (self.order, self.search, self.count):
            control.observe(lambda _: self.show(self.entries), "value")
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
        write(self.body, markup.table([("name", "calls", "own ms", "total ms"), *rows] if entries else []))


class ProfViewer(widgets.VBox):
    """A sortable, searchable table of the functions in a cProfile `.prof` file.

    Args:
        path: The file to open. A path can also be typed into the widget.

    Example:
        sacnb.ProfViewer("update.prof")
    """

    def __init__(self, path: PathLike = "") -> None:
        self.path = field(widgets.Text, ".prof file", 640, continuous_update=False)
        self.message = widgets.HTML()
        self.table = ProfileTable()
        super().__init__([self.path, self.message, self.table])
        self.path.observe(self._open, "value")
        self.path.value = str(path)
        remember([self.path])

    def _open(self, change: Any) -> None:
        try:
            self.table.show(read_prof(path_in(self.path) or ""))
            write(self.message)
        except Exception as error:
            self.table.show([])
            write(self.message, markup.paragraph(describe(error), "problem"))


class ProfilePanel(TimingPanel):
    """A panel for `profile`: it shows a variant's phases, and its cProfile and torch.profiler tables.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variant: The variant to profile.
        options: The fields of `Method`.

    Example:
        sacnb.ProfilePanel("3DBall", "fast").launch()
    """

    name = "profile"

    def __init__(self, workload: WorkloadChoice = "3DBall", variant: str = "baseline", **options: Any) -> None:
        self.workload_controls = controls_for(workload)
        self.method = MethodControls(**options)
        self.variant = variant_field("variant", variant)
        self.functions = ProfileTable()
        self.operators = ProfileTable()
        self.tables = widgets.Tab([self.functions, self.operators], titles=["cProfile", "torch.profiler"])
        super().__init__(self.workload_controls, row(self.variant, self.method))

    def arranged(self, *controls: widgets.Widget) -> list[widgets.Widget]:
        return [*super().arranged(*controls), self.tables]

    def settings(self) -> Settings:
        return {**super().settings(), **variant_settings([self.variant.value])}

    def job(self) -> Job:
        workload = self.workload_controls.workload
        variant = self.variant.value
        options = self.method.options
        # `part` drops partial results, so the comparison that precedes the profile is not drawn.
        return lambda monitor: profile(workload, variant, monitor=monitor.part(0, 1), **options)

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        for table, name in ((self.functions, "functions"), (self.operators, "operators")):
            entries = getattr(state.sheet.outcome, name) if state.sheet else ()
            if table.entries is not entries:
                table.show(entries)
        reveal(self.tables, bool(state.sheet))
        dim(self.tables, bool(state.mark))

    def figures(self, outcome: Profile) -> Mapping[str, Plot]:
        title = f"Top torch operators of {outcome.variant}, per call"
        operators = plot_profile(outcome.operators, title, caption=outcome.result.caption)
        return {"phases": plot_phases(outcome.result), "operators": operators}

    def report(self, outcome: Profile) -> Report:
        top = outcome.functions[0]
        share = top.own_seconds / sum(entry.own_seconds for entry in outcome.functions)
        calls = sum(entry.calls for entry in outcome.operators if entry.name.startswith("aten::"))
        sentence = f"One call of {outcome.variant} runs {calls:,.0f} torch operators, nested ones included. "
        sentence += f"Under cProfile, most time ({share:.0%}) is spent in {top.name}."
        failures = [
            f"{variant.label} failed: {variant.problem}" for variant in outcome.result.variants if variant.problem
        ]
        caption = markup.paragraph(f"Profiles of {outcome.variant}, per call. {outcome.result.caption}", "quiet")
        return Report(
            findings=[markup.paragraph(sentence, "headline"), caption, markup.bullets(failures)], details=[caption]
        )

    def files(self, outcome: Profile) -> Mapping[str, bytes]:
        return {"update.prof": outcome.prof, "trace.json": outcome.trace}


class _Graphs(dict[str, str]):
    """TorchScript graphs as text, by name, with a caption."""

    caption = ""


class GraphPanel(Panel):
    """A panel that shows the TorchScript graphs of a variant's update.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variant: A variant that includes `jit_trace` or `jit_script`.

    Example:
        sacnb.GraphPanel("3DBall", "jit_script+fork").launch()
    """

    name = "graphs"

    def __init__(self, workload: WorkloadChoice = "3DBall", variant: str = "jit_trace") -> None:
        self.workload_controls = controls_for(workload)
        self.variant = variant_field("variant", variant)
        super().__init__(self.workload_controls, self.variant)

    def settings(self) -> Settings:
        return {"the workload": self.workload_controls.identity, **variant_settings([self.variant.value])}

    def job(self) -> Job:
        workload = self.workload_controls.workload
        variant = variant_name(self.variant.value)

        def collect(monitor: Monitor) -> _Graphs:
            graphs = _Graphs(graphs_of(workload, variant, monitor))
            graphs.caption = f"The update's graphs under {variant}. {workload}."
            return graphs

        return collect

    def report(self, outcome: _Graphs) -> Report:
        kinds = {"operators": "= aten::", "forks": "= prim::fork", "Python branches": "prim::If"}
        parts = []
        for name, text in outcome.items():
            counts = ", ".join(f"{text.count(sign)} {kind}" for kind, sign in kinds.items())
            parts.append(markup.folded(f"{name}: {counts}", text))
        graphs = parts or [markup.paragraph("This variant has no TorchScript: add jit_trace or jit_script.")]
        return Report(findings=[markup.paragraph(outcome.caption, "quiet"), *graphs])

    def files(self, outcome: dict[str, str]) -> Mapping[str, bytes]:
        return {f"{name.replace(' ', '_')}.txt": text.encode() for name, text in outcome.items()}
