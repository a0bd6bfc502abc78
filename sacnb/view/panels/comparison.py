"""The panels that measure a workload, and those among them whose outcome is one comparison."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.measure import summary
from sacnb.measure.results import Result
from sacnb.view import plots
from sacnb.view.export import result_files
from sacnb.view.figure import Plot
from sacnb.view.panels.controls import MethodControls
from sacnb.view.panels.fields import field, reveal
from sacnb.view.panels.panel import Panel
from sacnb.view.panels.state import PanelState, Settings
from sacnb.view.panels.workload_controls import WorkloadControls

PLOTS: dict[str, Callable[[Result], Plot]] = {
    "overview": plots.plot_overview,
    "speedups": plots.plot_speedups,
    "samples": plots.plot_samples,
    "phases": plots.plot_phases,
    "timeline": plots.plot_timeline,
    "warmup": plots.plot_warmup,
}


class TimingPanel(Panel):
    workload_controls: WorkloadControls
    method: MethodControls

    def settings(self) -> Settings:
        options = self.method.options
        return {"the workload": self.workload_controls.identity, "the mode": options.pop("mode"), "the timing": options}


class ResultPanel(TimingPanel):
    """Its outcome is a `Result`, which can be read against any verified variant in it."""

    shown: Sequence[str] = ("speedups",)
    recommends = True  # whether to show the config lines that select the fastest variant

    def __init__(self, *controls: widgets.Widget, reference: str = "baseline", **options: Any) -> None:
        # The menu offers only what has been measured, so the wish is kept apart from it.
        self._wanted_reference, self._offering = widgets.Text(reference, description="reference"), False
        self.reference = field(widgets.Dropdown, "Compare against", 330, options=["baseline"])
        self.reference.observe(self._choose_reference, "value")
        super().__init__(*controls, **options)
        self.remembered.append(self._wanted_reference)

    def arranged(self, *controls: widgets.Widget) -> list[widgets.Widget]:
        parts = super().arranged(*controls)
        parts.insert(parts.index(self.reading), self.reference)
        return parts

    def _choose_reference(self, change: Any) -> None:
        with self._changing:
            if self._offering:
                return
            self._wanted_reference.value = change.new
        self.refresh()

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        possible = state.sheet.outcome.possible_references if state.sheet else []
        choices = tuple(possible or ["baseline"])
        self._offering = True
        self.reference.options = choices
        self.reference.value = wanted if (wanted := self._wanted_reference.value) in choices else "baseline"
        self._offering = False
        reveal(self.reference, len(choices) > 2 or self.reference.value != "baseline")

    def viewed(self, measured: Result) -> Result:
        wanted = self._wanted_reference.value
        return replace(measured, reference=wanted if wanted in measured.possible_references else "baseline")

    def is_empty(self, outcome: Result) -> bool:
        return not any(variant.rounds for variant in outcome.variants)

    def export_name(self, outcome: Result) -> str:
        return str(outcome.workload.get("name"))

    def figures(self, outcome: Result) -> Mapping[str, Plot]:
        return {name: PLOTS[name](outcome) for name in self.shown}

    def lead(self, outcome: Result) -> str:
        return markup.paragraph(summary.conclusion(outcome), "notice") if outcome.disturbed else ""

    def read(self, outcome: Result) -> str:
        return summary.findings(outcome, concludes=not outcome.disturbed)

    def details(self, outcome: Result) -> str:
        lines = summary.plugin_lines(outcome) if self.recommends else ""
        advice = markup.paragraph(summary.CONFIG_ADVICE) + markup.code(lines) if lines else ""
        return advice + markup.bullets(summary.remarks(outcome))

    def files(self, outcome: Result) -> Mapping[str, bytes]:
        return result_files(outcome)
