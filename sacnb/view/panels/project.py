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
from sacnb.view.panels.fields import dim, write
from sacnb.view.panels.panel import Job
from sacnb.view.panels.playground import Playground
from sacnb.view.panels.state import PanelState
from sacnb.view.panels.workload_controls import WorkloadControls

FILES = ("config", "demo", "run", "checkpoint", "behavior")


@dataclass
class _ProjectResult(Result):
    times: RunTimes | None = None  # of the run that was chosen when this was measured


class ProjectPanel(Playground):
    def __init__(self, variants: Sequence[str] | None = None, **arguments: Any) -> None:
        files = {name: arguments.pop(name) for name in FILES if name in arguments}
        self.diagnosis, self._diagnosed, self._first_answer = widgets.HTML(), object(), ""
        controls = WorkloadControls(**{"config": ""} | files)
        super().__init__(controls, default_variants() if variants is None else variants, **arguments)

    def arranged(self, *controls: widgets.Widget) -> list[widgets.Widget]:
        return [*super().arranged(*controls), self.diagnosis]

    def _diagnose(self, path: str | None) -> None:
        try:
            diagnosis = diagnose(path) if path else None
            self._first_answer = diagnosis.answer_html() if diagnosis else ""
        except InputError as error:
            diagnosis, self._first_answer = None, markup.paragraph(f"No diagnosis: {error}.", "quiet")
        parts = [markup.headline("Where the run's time went"), diagnosis.details_html()] if diagnosis else []
        write(self.diagnosis, *parts)

    def refresh(self) -> None:
        path = self.workload_controls.run_path
        if self._diagnosed != (chosen := (path, self.workload_controls.stamps())):
            self._diagnosed = chosen
            self._diagnose(path)
        super().refresh()

    def draw_answer(self, state: PanelState) -> None:
        """Until there is a timing of the chosen run, its answer comes from its files alone."""
        if state.sheet and state.sheet.outcome.diagnosis and "the workload" not in state.differences:
            super().draw_answer(state)
        else:
            write(self.answer, self._first_answer, state.sheet.lead if state.sheet and not state.mark else "")
            dim(self.answer, False)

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

    def lead(self, outcome: Result) -> str:
        return summary.answer(outcome) + super().lead(outcome)

    def read(self, outcome: Result) -> str:
        if outcome.diagnosis:
            projection = outcome.projection.html() if outcome.projection else ""
            return projection + super().read(outcome)
        hint = "Give the run's folder or its timers.json to project the whole run."
        return ("" if self.workload_controls.run_path else markup.paragraph(hint)) + super().read(outcome)
