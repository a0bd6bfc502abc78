"""The dashboard, and the comparison panel that it and the experiments build on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.errors import RefusedError
from sacnb.files import PathLike
from sacnb.measure.results import Result
from sacnb.measure.runner import bench
from sacnb.measure.summary import plugin_lines, remarks
from sacnb.measure.tuning import tune
from sacnb.optimizations.variants import why_not
from sacnb.view import pages, plots
from sacnb.view.controls import MethodControls, OptimizationControls, VariantList
from sacnb.view.export import result_files
from sacnb.view.figure import Plot
from sacnb.view.panel import Job, Panel, button, row
from sacnb.view.workload_controls import WorkloadControls, field
from sacnb.workloads.workload import Workload

PLOTS = {
    "overview": plots.plot_overview,
    "speedups": plots.plot_speedups,
    "samples": plots.plot_samples,
    "phases": plots.plot_phases,
    "timeline": plots.plot_timeline,
    "warmup": plots.plot_warmup,
}
WorkloadChoice = WorkloadControls | Workload | str


def workload_controls(choice: WorkloadChoice) -> WorkloadControls:
    return choice if isinstance(choice, WorkloadControls) else WorkloadControls(choice)


class ResultPanel(Panel):
    """A panel whose outcome is a `Result`."""

    shown: Sequence[str] = ("overview",)
    recommends = True  # whether to show the config lines that select the fastest variant

    def show(self, outcome: Result) -> None:
        if outcome.variants:  # a run that was stopped at once must not replace the last good one
            self.name = str(outcome.workload.get("name"))
            super().show(outcome)

    def figures(self, outcome: Result) -> Mapping[str, Plot]:
        return {name: PLOTS[name](outcome) for name in self.shown}

    def read(self, outcome: Result) -> str:
        return pages.findings(outcome)

    def details(self, outcome: Result) -> str:
        lines = plugin_lines(outcome) if self.recommends else ""
        advice = markup.paragraph("To train with it, change one line of your trainer config and add the other:")
        return (advice + markup.code(lines) if lines else "") + markup.bullets(remarks(outcome))

    def files(self, outcome: Result) -> Mapping[str, bytes]:
        return result_files(outcome)


class Playground(ResultPanel):
    """`variants` are in the comparison from the start; `options` are those of `sacnb.bench`."""

    def __init__(
        self,
        workload: WorkloadChoice = "3DBall",
        variants: Iterable[str] = (),
        folder: PathLike = "exports",
        **options: Any,
    ) -> None:
        self.workload_controls = workload_controls(workload)
        self.optimizations = OptimizationControls(self.workload_controls)
        self.variants = VariantList(variants, on_remove=self._forget)
        self.method = MethodControls(**options)
        self.budget = field(widgets.IntText, "tuning seconds", 170, value=30)
        tip = "Search for the fastest verified variant, and add it to the comparison"
        self.tune_button = button("Tune", lambda: self.start(self._tuning), tooltip=tip)
        controls = (
            self.workload_controls,
            self.optimizations,
            row(self.method, self.budget, self.tune_button),
            self.variants,
        )
        super().__init__(*controls, folder=folder)
        self.starters.append(self.tune_button)

    @property
    def result(self) -> Result | None:
        return self.outcome

    def job(self) -> Job:
        workload, ticked, options = self.workload_controls.workload, self.optimizations.variant, self.method.options
        if reason := why_not(workload, ticked):
            raise RefusedError(reason)
        if ticked != "baseline" or not self.variants.names:
            self.variants.add(ticked)
        # All are timed again, since only interleaved rounds compare fairly. An earlier one may not suit this workload.
        names = list(self.variants.names)
        return lambda monitor: bench(workload, names, monitor=monitor, skip_refused=True, **options)

    def _tuning(self) -> Job:
        workload, budget, options = self.workload_controls.workload, self.budget.value, self.method.options

        def search(monitor: Any) -> Result:
            result = tune(workload, budget, monitor=monitor, **options)
            if result.winner:
                self.variants.add(result.winner)
            return result

        return search

    def _forget(self, name: str) -> None:
        if self.outcome and not self.running:  # during a run, it goes from the next one
            self.outcome.variants[1:] = [each for each in self.outcome.variants[1:] if each.name != name]
            self.outcome.skipped.pop(name, None)
            self.outcome.winner = None if self.outcome.winner == name else self.outcome.winner
            self.show(self.outcome)
