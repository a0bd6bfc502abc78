"""Panels for a user's training runs: diagnose and project one run, or compare two."""

from collections.abc import Sequence
from typing import Any

from ipywidgets import HTML

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike

from ..plots import COMPACT_WIDTH, Plots
from ..plots.runs import plot_run
from ..plots.timing import plot_speedups
from ..report import Report, paragraph
from ..runs.comparison import compare_runs
from ..runs.diagnosis import diagnose
from ..runs.project import default_variants, with_projection
from ..runs.run import read_run
from ..timing.result import Result
from . import dim, path_in, row, text_field, write
from .panel import Job, Panel
from .playground import Playground
from .state import PanelState, Settings
from .workload_controls import FILE_OPTIONS, WorkloadControls


class ProjectPanel(Playground):
    """The dashboard for a training run. It shows the diagnosis at once, and the projection after a benchmark.

    Args:
        variants: The variants that the comparison starts with. The default is that of `project`.
        arguments: `run`, `config`, `demo`, `checkpoint` and `behavior`, as for `load_workload`. The rest are
            `folder` and the fields of `Method`, as for `Playground`.

    Example:
        sacnb.ProjectPanel(run="results/my-run").launch()
    """

    def __init__(self, variants: Sequence[str] | None = None, **arguments: Any) -> None:
        files = {name: arguments.pop(name) for name in FILE_OPTIONS if name in arguments}
        self.diagnosis = HTML()
        self._diagnosed = object()
        controls = WorkloadControls(**{"config": ""} | files)
        super().__init__(controls, default_variants() if variants is None else variants, **arguments)
        self.body.children += (self.diagnosis,)

    def refresh(self) -> None:
        path = self.workload_controls.run_path
        if self._diagnosed != (chosen := (path, self.workload_controls.stamps())):
            self._diagnosed = chosen
            try:
                self._of_files = diagnose(path).report() if path else Report()
            except InputError as error:
                self._of_files = Report([paragraph(f"No diagnosis: {error}.", "quiet")])
        super().refresh()

    def draw_answer(self, state: PanelState) -> None:
        """Show the projection if the chosen run has been benchmarked, else the diagnosis from its files."""
        if state.sheet and state.sheet.outcome.diagnosis and "the workload" not in state.differences:
            super().draw_answer(state)
            write(self.diagnosis)
        else:
            write(self.answer, *self._of_files.answer, *(() if state.mark else state.report.answer))
            write(self.diagnosis, *self._of_files.details)
            dim(self.answer, "")

    def measuring(self, job: Job) -> Job:
        if not (path := self.workload_controls.run_path):
            return job
        run = read_run(path)
        workload = self.workload_controls.workload
        return lambda monitor: with_projection(job(monitor=monitor), run, workload)

    def figures(self, outcome: Result) -> Plots:
        figures = {"run": plot_run(outcome, width=COMPACT_WIDTH)} if outcome.projection else {}
        return figures | {"speedups": plot_speedups(outcome, COMPACT_WIDTH)}

    def report(self, outcome: Result) -> Report:
        report = super().report(outcome)
        if outcome.diagnosis or self.workload_controls.run_path:
            return report
        hint = paragraph("Give the run's folder or its timers.json to project the whole run.")
        return report._replace(findings=[hint, *report.findings])


class ComparePanel(Panel):
    """A panel for `compare_runs`: it shows two training runs' learning curves and time per step.

    Args:
        first: A `results/<run-id>` folder.
        second: The folder of the run to compare with the first.
        folder: Where Export saves its files.

    Example:
        sacnb.ComparePanel("results/before", "results/after").launch()
    """

    def __init__(self, first: PathLike = "", second: PathLike = "", folder: PathLike = "exports") -> None:
        given = {"first run": first, "second run": second}
        self.paths = [text_field(label, 470, "results/<run-id> folder", path) for label, path in given.items()]
        super().__init__(row(*self.paths), folder=folder)

    def settings(self) -> Settings:
        return {f"the {path.description}": path_in(path) for path in self.paths}

    def job(self) -> Job:
        first, second = map(path_in, self.paths)
        if not (first and second):
            raise InputError("Give the folders of two runs.")
        return lambda monitor: compare_runs(first, second)
