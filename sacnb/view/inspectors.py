"""Panels that look inside a variant: its profiles and its graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.errors import describe
from sacnb.files import PathLike
from sacnb.measure.profiling import Entry, Profile, profile, read_prof
from sacnb.optimizations.variants import build
from sacnb.text import significant
from sacnb.view import plots, study_plots
from sacnb.view.controls import MethodControls
from sacnb.view.experiments import variant_field
from sacnb.view.figure import Plot
from sacnb.view.panel import Job, Panel, row
from sacnb.view.playground import WorkloadChoice, workload_controls
from sacnb.view.workload_controls import field

ORDERS = {"own time": "own_seconds", "total time": "total_seconds", "calls": "calls", "name": "name"}


class ProfileTable(widgets.VBox):
    """A sortable, searchable table of functions or operators."""

    def __init__(self, entries: Sequence[Entry] = (), count: int = 15) -> None:
        self.order = widgets.ToggleButtons(options=ORDERS, style={"button_width": "90px"})
        self.search = field(widgets.Text, "containing", 260)
        self.count, self.body = field(widgets.BoundedIntText, "rows", 110, value=count, min=1, max=1000), widgets.HTML()
        super().__init__(
            [row(widgets.Label("Sort by"), self.order, widgets.Label("  "), self.search, self.count), self.body]
        )
        for control in (self.order, self.search, self.count):
            control.observe(lambda _: self.show(self.entries), "value")
        self.show(entries)

    def show(self, entries: Sequence[Entry]) -> None:
        self.entries, key = entries, self.order.value
        matching = [entry for entry in entries if self.search.value.lower() in entry.name.lower()]
        top = sorted(matching, key=lambda entry: getattr(entry, key), reverse=key != "name")[: self.count.value]
        rows = [
            (name, f"{calls:,.6g}", significant(1e3 * own), significant(1e3 * total)) for name, calls, own, total in top
        ]
        self.body.value = markup.styled(markup.table([("name", "calls", "own ms", "total ms"), *rows]))


class ProfViewer(widgets.VBox):
    """Opens any `.prof` file."""

    def __init__(self, path: PathLike = "") -> None:
        self.path = field(widgets.Text, ".prof file", 640, continuous_update=False)
        self.message, self.table = widgets.HTML(), ProfileTable()
        super().__init__([self.path, self.message, self.table])
        self.path.observe(self._open, "value")
        self.path.value = str(path)

    def _open(self, change: Any) -> None:
        try:
            self.table.show(read_prof(self.path.value.strip().strip('"')))
            self.message.value = ""
        except Exception as error:
            self.message.value = markup.styled(markup.paragraph(describe(error), "problem"))


class ProfilePanel(Panel):
    name = "profile"

    def __init__(self, workload: WorkloadChoice = "3DBall", variant: str = "baseline", **options: Any) -> None:
        self.workload_controls, self.method = workload_controls(workload), MethodControls(**options)
        self.variant, self.functions, self.operators = variant_field("variant", variant), ProfileTable(), ProfileTable()
        super().__init__(self.workload_controls, row(self.variant, self.method))
        tabs = widgets.Tab([self.functions, self.operators], titles=["cProfile", "torch.profiler"])
        self.children = [*self.children, tabs]

    def job(self) -> Job:
        workload, variant, options = self.workload_controls.workload, self.variant.value, self.method.options
        return lambda monitor: profile(workload, variant, monitor=monitor, **options)

    def show(self, outcome: Any) -> None:
        if isinstance(outcome, Profile):  # the comparison on the way to it is not drawn
            self.functions.show(outcome.functions)
            self.operators.show(outcome.operators)
            super().show(outcome)

    def figures(self, outcome: Profile) -> Mapping[str, Plot]:
        operators = study_plots.plot_profile(outcome.operators, f"Top torch operators of {outcome.variant}, per call")
        return {"phases": plots.plot_phases(outcome.result), "operators": operators}

    def read(self, outcome: Profile) -> str:
        top = outcome.functions[0]
        share = top.own_seconds / sum(entry.own_seconds for entry in outcome.functions)
        calls = sum(entry.calls for entry in outcome.operators if entry.name.startswith("aten::"))
        sentence = f"One call of {outcome.variant} runs {calls:,.0f} torch operators, nested ones included. "
        sentence += f"Under cProfile, most time ({share:.0%}) is spent in {top.name}."
        failures = [f"{each.label} failed: {each.problem}" for each in outcome.result.variants if each.problem]
        return markup.headline(sentence) + markup.bullets(failures)

    def files(self, outcome: Profile) -> Mapping[str, bytes]:
        return {"update.prof": outcome.prof, "trace.json": outcome.trace}


class GraphPanel(Panel):
    """The TorchScript that a variant runs."""

    name = "graphs"

    def __init__(self, workload: WorkloadChoice = "3DBall", variant: str = "jit_trace") -> None:
        self.workload_controls, self.variant = workload_controls(workload), variant_field("variant", variant)
        super().__init__(self.workload_controls, self.variant)

    def job(self) -> Job:
        workload, variant = self.workload_controls.workload, self.variant.value
        return lambda monitor: build(workload, variant).graphs()

    def read(self, outcome: dict[str, str]) -> str:
        kinds = {"operators": "= aten::", "forks": "= prim::fork", "Python branches": "prim::If"}
        parts = []
        for name, text in outcome.items():
            counts = ", ".join(f"{text.count(sign)} {kind}" for kind, sign in kinds.items())
            parts.append(markup.folded(f"{name}: {counts}", text))
        return "".join(parts) or markup.paragraph("This variant has no TorchScript: add jit_trace or jit_script.")

    def files(self, outcome: dict[str, str]) -> Mapping[str, bytes]:
        return {f"{name.replace(' ', '_')}.txt": text.encode() for name, text in outcome.items()}
