"""The playground for building variants and comparing them, alone or for a user's training run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ipywidgets import HTML

from sacnb.core.errors import InputError, RefusedError, SacnbError
from sacnb.core.files import PathLike
from sacnb.optimizations.variants import why_not

from ..jobs import Monitor
from ..plots import COMPACT_WIDTH, Plots
from ..plots.timing import plot_live, plot_phases, timing_plots
from ..report import Report, paragraph
from ..runs.diagnosis import diagnosis_of
from ..runs.progress import current_progress, earlier_training
from ..runs.project import default_variants, with_projection
from ..runs.run import read_run
from ..timing.bench import bench
from ..timing.result import Result
from ..timing.run_figures import Diagnosis
from ..timing.tuning import tune
from . import button, number_field, reveal, row, write
from .controls import OptimizationControls, VariantList, variant_settings
from .experiments import ResultPanel
from .panel import Job
from .state import SUBJECT, PanelState, Settings, Sheet
from .workload_controls import FILE_OPTIONS, WorkloadChoice, WorkloadControls, controls_for

FIRST_COMPARISON = ("fast", "jit_script=update", "jit_script")


class Playground(ResultPanel):
    """The playground: tick optimizations to build variants, then compare, tune and export them.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variants: The variants that the comparison starts with.
        folder: Where Export saves its files.
        options: The fields of `Method`.

    Example:
        sacnb.Playground("3DBall", ["fast", "jit_script+fork"]).launch()
    """

    def __init__(
        self,
        workload: WorkloadChoice = "3DBall",
        variants: Iterable[str] = (),
        folder: PathLike = "exports",
        **options: Any,
    ) -> None:
        workload = controls_for(workload)
        self.optimizations = OptimizationControls(workload)
        self.variants = VariantList(variants, on_remove=self._untick)
        self.ticked = HTML(layout={"max_height": "54px", "overflow": "auto", "margin": "0 6px 0 0"})
        self.add_button = button("Add", self._add_ticked, tooltip="Add it to the comparison, and clear the ticks")
        self.first_button = button(
            "Try a first comparison", self._compare_first, button_style="success", tooltip=", ".join(FIRST_COMPARISON)
        )
        self.budget = number_field("tuning seconds", 30)
        self.tune_button = button(
            "Tune",
            partial(self.start, self._tuning),
            tooltip="Search for the fastest verified variant, and add it to the comparison",
        )
        super().__init__(workload, options, self.optimizations, self.variants, folder=folder)
        self.remembered[2:4] = self.timing_row, self.variants  # saved choices are found by their place
        self.remembered.append(self.budget)
        self.actions.children += (row(self.variants, self.first_button, width="100%"),)
        # The checkboxes below must not move when Add appears, or when the sentence grows.
        ticks = row(self.ticked, self.add_button, flex_flow="row", height="54px")
        self.use_columns(workload, ticks, self.optimizations, self.timing_row, row(self.budget, self.tune_button))

    @property
    def result(self) -> Result | None:
        """The result that the playground shows."""
        return self.outcome

    @property
    def _ticks_are_new(self) -> bool:
        return self.optimizations.variant not in ("baseline", *self.variants.names)

    def settings(self) -> Settings:
        settings = super().settings() | variant_settings(*self.variants.names)
        if self._ticks_are_new:
            settings[f"the variant {self.optimizations.variant}"] = "ticked"  # Run would add it
        return settings

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        ticked = self.optimizations.variant
        if ticked == "baseline":
            sentence = "Tick optimizations to make a variant."
        else:
            sentence = f"The ticks make {ticked}" + ("." if self._ticks_are_new else ", already in the comparison.")
        write(self.ticked, paragraph(sentence))
        reveal(self.add_button, self._ticks_are_new)
        reveal(self.first_button, ticked == "baseline" and not self.variants.names)
        self.tune_button.disabled = state.running

    def viewed(self, measured: Result) -> Result:
        return super().viewed(measured.without(self.variants.removed))

    def figures(self, outcome: Result) -> Plots:
        return {"overview": plot_live(outcome), "phases": plot_phases(outcome, COMPACT_WIDTH)}

    def _untick(self, removed: str) -> None:
        if self.optimizations.variant == removed:  # otherwise the next Run would add it again
            self.optimizations.clear()

    def _list_ticked(self) -> None:
        """Add the ticked variant to the comparison; raise if the workload refuses it."""
        ticked = self.optimizations.variant
        if reason := why_not(self.workload_controls.workload, ticked):
            raise RefusedError(reason)
        if ticked != "baseline":
            self.variants.add(ticked)

    def _add_ticked(self) -> None:
        try:
            self._list_ticked()
            self.optimizations.clear()
        except SacnbError as error:
            self.update(error=str(error))  # ipywidgets swallows errors raised in callbacks

    def _compare_first(self) -> None:
        for name in FIRST_COMPARISON:
            self.variants.add(name)
        self.run()

    def job(self) -> Job:
        self._list_ticked()
        if not self.variants.names:
            self.variants.add("baseline")
        # Time all variants again, since only interleaved rounds compare fairly. Skip any that this workload refuses.
        return self.measuring(self.job_for(bench, self.variants.names, skip_refused=True))

    def measuring(self, job: Job) -> Job:
        """Return the comparison or tuning job unchanged. A subclass may wrap the job to add to its result."""
        return job

    def _tuning(self) -> Job:
        """Return a tuning job. Its choice joins the comparison, and is confirmed beside the listed variants."""
        self._list_ticked()
        tuning = self.job_for(tune, self.budget.value, beside=self.variants.names)
        known = set(self.variants.names)

        def adopt(result: Result) -> Result:
            found = [variant.name for variant in result.variants[1:] if variant.name not in known]
            known.update(found)
            self.change(lambda state: replace(state, asked=state.asked | variant_settings(*found)))
            for name in found:
                self.variants.add(name)
            return result

        def search(monitor: Monitor) -> Result:
            result = adopt(tuning(monitor=monitor.part(0, 1, whole=adopt)))
            choice = [f"Tune's choice is {result.winner}."] if result.winner else []
            return replace(result, winner=None, notes=choice + result.notes)  # a listed variant may be faster

        return self.measuring(search)


def _diagnosed(path: str | None) -> tuple[Diagnosis | None, Report]:
    """Return a run's diagnosis, if it has timers, and what to show: that diagnosis, and any progress since."""
    if not path:
        return None, Report()
    try:
        run = read_run(path)
    except InputError as error:
        return None, Report([paragraph(f"No diagnosis: {error}.", "quiet")])
    progress = [paragraph(each.sentence, "headline") for each in current_progress(run.history).values()]
    if not run.times:
        earlier = paragraph(earlier_training(run.history))
        return None, Report([*progress, earlier, paragraph(f"No diagnosis: {run.why_no_times}.", "quiet")])
    diagnosis = diagnosis_of(run)
    report = diagnosis.report()
    return diagnosis, report._replace(answer=[*progress, *report.answer])


class ProjectPanel(Playground):
    """The playground for a training run. It shows the diagnosis at once, and the projection after a benchmark.

    Args:
        variants: The variants that the comparison starts with. The default is that of `project`.
        arguments: `run`, `config`, `demo`, `checkpoint` and `behavior`, as for `load_workload`. The rest are
            `folder` and the fields of `Method`, as for `Playground`.

    Example:
        sacnb.ProjectPanel(run="results/my-run").launch()
    """

    def __init__(self, variants: Sequence[str] | None = None, **arguments: Any) -> None:
        files = {name: arguments.pop(name) for name in FILE_OPTIONS if name in arguments}
        controls = WorkloadControls(**{"config": ""} | files)
        super().__init__(controls, default_variants() if variants is None else variants, **arguments)

    @property
    def _subject(self) -> Settings:
        return {SUBJECT: (self.workload_controls.run_path, self.workload_controls.stamps())}

    def settings(self) -> Settings:
        return super().settings() | self._subject

    def refresh(self) -> None:
        """Diagnose the chosen run if its files are new. A timing of another run is then stopped, and hidden."""
        self.workload_controls.reload_changed_files()
        if not self.state.of_files or self.state.of_files.settings != self._subject:
            self._monitor.stop()
            diagnosis, report = _diagnosed(self.workload_controls.run_path)
            self.update(of_files=Sheet(diagnosis, self._subject, diagnosis, {}, report), status="", progress=0)
        super().refresh()

    def viewed(self, measured: Result) -> Result:
        """Use the files' diagnosis while the timing runs, and if the projected variant has been removed."""
        view = super().viewed(measured)
        if view.diagnosis and view.projection is measured.projection:
            return view
        return replace(view, diagnosis=getattr(self.state.of_files, "outcome", None))

    def measuring(self, job: Job) -> Job:
        if not (path := self.workload_controls.run_path):
            return job
        run = read_run(path)
        workload = self.workload_controls.workload
        return lambda monitor: with_projection(job(monitor=monitor), run, workload)

    def figures(self, outcome: Result) -> Plots:
        return timing_plots(outcome, ["run", "speedups"] if outcome.projection else ["speedups"], COMPACT_WIDTH)

    def report(self, outcome: Result) -> Report:
        report = super().report(outcome)
        if outcome.diagnosis or self.workload_controls.run_path:
            return report
        hint = paragraph("Give the run's folder or its timers.json to project the whole run.")
        return report._replace(findings=[hint, *report.findings])
