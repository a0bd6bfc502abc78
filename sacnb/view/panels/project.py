"""The dashboard on a user's run: its diagnosis at once, and its projection after a timing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.errors import InputError
from sacnb.measure import summary
from sacnb.measure.monitor import Monitor
from sacnb.measure.results import Result
from sacnb.runs.diagnosis import diagnose
from sacnb.runs.forecast import Forecast, default_variants
from sacnb.runs.run import read_run
from sacnb.runs.timers import RunTimes
from sacnb.view import plots, run_plots
from sacnb.view.figure import COMPACT_WIDTH, Plot
from sacnb.view.panels.fields import write
from sacnb.view.panels.panel import Job
from sacnb.view.panels.playground import Playground
from sacnb.view.panels.workload_controls import WorkloadControls

FILES = ("config", "demo", "run", "checkpoint", "behavior")


@dataclass
class _ProjectResult(Result):
    times: RunTimes | None = None  # of the run that was chosen when this was measured


class ProjectPanel(Playground):
    def __init__(self, variants: Sequence[str] | None = None, **arguments: Any) -> None:
        files = {name: arguments.pop(name) for name in FILES if name in arguments}
        self.diagnosis, self._diagnosed = widgets.HTML(), object()
        controls = WorkloadControls(**{"config": ""} | files)
        super().__init__(controls, default_variants() if variants is None else variants, **arguments)

    def arranged(self, *controls: widgets.Widget) -> list[widgets.Widget]:
        workload, *others = super().arranged(*controls)
        return [workload, self.diagnosis, *others]

    def refresh(self) -> None:
        super().refresh()
        path = self.workload_controls.run_path
        if self._diagnosed != (chosen := (path, self.workload_controls.stamps())):
            self._diagnosed = chosen
            try:
                write(self.diagnosis, diagnose(path).html() if path else "")
            except InputError as error:
                write(self.diagnosis, markup.paragraph(f"No diagnosis: {error}.", "quiet"))

    @property
    def times(self) -> RunTimes | None:
        return getattr(self.outcome, "times", None)

    def measuring(self, compare: Callable[..., Result]) -> Job:
        if not (path := self.workload_controls.run_path):
            return super().measuring(compare)
        forecast = Forecast(read_run(path), self.workload_controls.workload)

        def job(monitor: Monitor) -> Result:
            return _ProjectResult(**vars(forecast.measure(compare, monitor)), times=forecast.run.times)

        return job

    def figures(self, outcome: Result) -> Mapping[str, Plot]:
        figures = {"run": run_plots.plot_run(outcome, width=COMPACT_WIDTH)} if outcome.projection else {}
        return figures | {"speedups": plots.plot_speedups(outcome, COMPACT_WIDTH)}

    def read(self, outcome: Result) -> str:
        if outcome.diagnosis:
            projection = outcome.projection.html() if outcome.projection else ""
            return summary.answer(outcome) + projection + super().read(outcome)
        hint = "Give the run's folder or its timers.json to project the whole run."
        return ("" if self.workload_controls.run_path else markup.paragraph(hint)) + super().read(outcome)
