"""Panels that run one experiment on a workload: a comparison, ablation, tuning, sweep, profile or graph listing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from ipywidgets import HTML, BoundedIntText, Dropdown, Label, Tab, Text, ToggleButtons, VBox, Widget

from sacnb.core.aliases import NamedTexts, NamedValues, Shape
from sacnb.core.errors import describe
from sacnb.core.files import PathLike
from sacnb.core.text import parse_sizes
from sacnb.optimizations.catalogue import CATALOGUE
from sacnb.optimizations.variants import variant_name

from ..plots import Plots
from ..plots.timing import timing_plots
from ..report import Report, paragraph
from ..timing.bench import Variants, bench, labelled, method_from
from ..timing.profiling import ProfileRow, graphs_of, profile, profile_table, read_prof
from ..timing.result import Result
from ..timing.sweeps import ablate, sweep
from ..timing.tuning import tune
from . import (
    checkbox,
    dim,
    field,
    follow,
    number_field,
    path_in,
    reveal,
    row,
    text_field,
    values_of,
    variant_field,
    write,
)
from .controls import code_settings, variant_settings
from .kernel import remember
from .panel import Job, Panel
from .state import PanelState, Settings
from .workload_controls import WorkloadChoice, controls_for

ORDERS = {"own time": "own_seconds", "total time": "total_seconds", "calls": "calls", "name": "name"}


class TimingPanel(Panel):
    """Base class of panels that have workload controls and timing controls."""

    def __init__(self, workload: WorkloadChoice, options: NamedValues, *inputs: Widget, **more: Any) -> None:
        self.workload_controls = controls_for(workload)
        self._given_options = options
        method = method_from(options)
        self.timing = {
            "mode": field(Dropdown, "Time", 150, options={"the update": "update", "acting": "act"}, value=method.mode),
            "rounds": number_field("rounds", method.rounds, tooltip="More rounds narrow the interval"),
            "agents": number_field("agents", method.agents),
            "updates_per_call": number_field("updates per call", method.updates_per_call),
        }
        self.timing_row = row(*self.timing.values())
        super().__init__(self.workload_controls, *inputs, self.timing_row, **more)

    def job_for(self, function: Job, *arguments: Any, **more: Any) -> Job:
        """Return the job that calls a function such as `bench` with the controls' workload and timing options."""
        options = self._given_options | values_of(self.timing)
        return partial(function, self.workload_controls.workload, *arguments, **options, **more)

    def settings(self) -> Settings:
        timing = values_of(self.timing)
        method_from(timing)  # raises for a bad value
        return {"the workload": self.workload_controls.identity, "the mode": timing.pop("mode"), "the timing": timing}

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        for name, mode in (("agents", "act"), ("updates_per_call", "update")):
            reveal(self.timing[name], self.timing["mode"].value == mode)


class ResultPanel(TimingPanel):
    """Base class of panels whose outcome is a `Result`. Any verified variant can be chosen as the reference."""

    shown: Sequence[str] = ("speedups",)  # each names a function, such as `plot_speedups`
    recommends = True  # whether to show the config lines that select the fastest variant

    def __init__(self, *arguments: Any, reference: str = "baseline", **more: Any) -> None:
        # The menu lists only measured variants, so the requested reference is stored separately.
        self._wanted_reference = Text(reference, description="reference")
        self._offering = False  # true while `draw` fills the menu, which is not a user's choice
        self.reference = field(Dropdown, "Compare against", 330, options=["baseline"])
        self.reference.observe(self._choose_reference, "value")
        super().__init__(*arguments, **more)
        self.remembered.append(self._wanted_reference)
        self.findings.children = [self.reference, self.reading]

    def _choose_reference(self, change: Any) -> None:
        with self._changing:
            if self._offering:
                return
            self._wanted_reference.value = change.new
        self.refresh()

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        choices = self.outcome.possible_references if self.outcome else ["baseline"]
        self._offering = True
        self.reference.options = choices
        self.reference.value = wanted if (wanted := self._wanted_reference.value) in choices else "baseline"
        self._offering = False
        reveal(self.reference, len(choices) > 2 or self.reference.value != "baseline")

    def viewed(self, measured: Result) -> Result:
        wanted = self._wanted_reference.value
        return replace(measured, reference=wanted if wanted in measured.possible_references else "baseline")

    def figures(self, outcome: Result) -> Plots:
        return timing_plots(outcome, self.shown)

    def report(self, outcome: Result) -> Report:
        return outcome.report(self.recommends)


class Experiment(ResultPanel):
    """A panel that compares a fixed list of variants, with a checkbox for each.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variants: As for `bench`.
        plots: Any of "overview", "speedups", "samples", "phases", "timeline" and "warmup".
        unticked: Labels of the variants that start switched off.
        reference: The variant that speed-ups are relative to.
        options: The fields of `Method`, and `reuse_workers` as for `bench`.

    Example:
        sacnb.Experiment("3DBall", ["jit_script", "jit_script+fork"], ["speedups", "timeline"]).launch()
    """

    recommends = False

    def __init__(
        self,
        workload: WorkloadChoice,
        variants: Variants,
        plots: Sequence[str] = ("speedups",),
        unticked: Sequence[str] = (),
        reference: str = "baseline",
        **options: Any,
    ) -> None:
        self.names = labelled(variants)
        self.shown = plots
        self.reuse = options.pop("reuse_workers", False)
        self.boxes = {label: checkbox(label, label not in unticked) for label in self.names}
        super().__init__(workload, options, row(*self.boxes.values()), reference=reference)

    @property
    def _ticked(self) -> NamedTexts:
        return {label: name for label, name in self.names.items() if self.boxes[label].value}

    def settings(self) -> Settings:
        return super().settings() | {"the ticks": self._ticked} | code_settings(*self._ticked.values())

    def job(self) -> Job:
        return self.job_for(bench, self._ticked or "baseline", skip_refused=True, reuse_workers=self.reuse)


class AblationPanel(ResultPanel):
    """A panel for `ablate`: it times a variant with each part removed, and with other optimizations added.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variant: The variant to ablate.
        add: Optimizations to try adding, separated by commas or spaces. The default is all that are quick to set up.
        options: The fields of `Method`.

    Example:
        sacnb.AblationPanel("3DBall", "jit_script+fork", add="fused_adam").launch()
    """

    recommends = False

    def __init__(
        self, workload: WorkloadChoice = "3DBall", variant: str = "fast", add: str = "", **options: Any
    ) -> None:
        self.variant = variant_field(variant)
        self.add = field(Text, "try adding", 420, value=add, placeholder="every toggle that is quick to set up")
        super().__init__(workload, options, row(self.variant, self.add))

    @property
    def _additions(self) -> list[str]:
        return self.add.value.replace(",", " ").split()

    def settings(self) -> Settings:
        # An unknown addition is not an error here: the result lists it as skipped.
        custom = [
            name
            for name, entry in CATALOGUE.items()
            if name in (self._additions or CATALOGUE) and not entry.is_built_in and not entry.is_setting
        ]
        additions = {"what to add": (self._additions, custom)} | code_settings(*custom)
        return super().settings() | variant_settings(self.variant.value) | additions

    def job(self) -> Job:
        return self.job_for(ablate, self.variant.value, self._additions or None)


class TunePanel(ResultPanel):
    """A panel for `tune`: it searches for the fastest verified variant.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        budget: The time budget, in seconds.
        options: The fields of `Method`.

    Example:
        sacnb.TunePanel("3DBall", budget=60).launch()
    """

    def __init__(self, workload: WorkloadChoice = "3DBall", budget: int = 30, **options: Any) -> None:
        self.budget = number_field("budget in seconds", budget)
        super().__init__(workload, options, self.budget)

    def settings(self) -> Settings:
        return {**super().settings(), "the budget": self.budget.value}

    def job(self) -> Job:
        return self.job_for(tune, self.budget.value)


class SweepPanel(TimingPanel):
    """A panel for `sweep`: it compares variants over a grid of sizes.

    Args:
        workload: A preset's name, a `Workload`, or `WorkloadControls` to share with other panels.
        variants: The variants to time at every point.
        axes: The values of each axis. An axis is a size of the workload, or `threads`.
        saves: Where finished points are saved, so that Run resumes after Stop or a kernel restart.
        options: The fields of `Method`.

    Example:
        sacnb.SweepPanel("3DBall", ["fast"], {"batch_size": [64, 256], "hidden_units": [64, 256]}).launch()
    """

    def __init__(
        self,
        workload: WorkloadChoice,
        variants: Sequence[str],
        axes: Mapping[str, Sequence[int]],
        saves: PathLike = "exports/sweeps",
        **options: Any,
    ) -> None:
        self.saves = saves
        self.variants = variant_field(", ".join(labelled(variants).values()), 640, "variants")
        self.resume = checkbox("keep saved points", True)
        self.axes = {name: field(Text, name, 240, value=", ".join(map(str, axes[name]))) for name in axes}
        super().__init__(workload, options, self.variants, row(*self.axes.values(), self.resume))

    @property
    def _names(self) -> list[str]:
        return [name for name in self.variants.value.split(",") if name.strip()]

    @property
    def _grid(self) -> dict[str, Shape]:
        return {name: sizes for name, text in self.axes.items() if (sizes := parse_sizes(text.value))}

    def settings(self) -> Settings:
        axes = {name: set(sizes) for name, sizes in self._grid.items()}
        names = set(map(variant_name, self._names))
        return super().settings() | {"the variants": names, "the axes": axes} | code_settings(*names)

    def job(self) -> Job:
        return self.job_for(sweep, self._names, self._grid, path=self.saves, resume=self.resume.value)


class ProfileTable(VBox):
    """A sortable, searchable table of functions or operators."""

    def __init__(self) -> None:
        self.order = ToggleButtons(options=ORDERS, style={"button_width": "90px"}, layout={"margin": "0 16px 0 0"})
        self.search = field(Text, "containing", 260)
        self.count = field(BoundedIntText, "rows", 110, value=15, min=1, max=1000)
        self.body = HTML()
        super().__init__([row(Label("Sort by"), self.order, self.search, self.count), self.body])
        follow(lambda: self.show(self.entries), self)
        self.show([])

    def show(self, entries: Sequence[ProfileRow]) -> None:
        self.entries = entries
        key = self.order.value
        matching = [entry for entry in entries if self.search.value.lower() in entry.name.lower()]
        matching.sort(key=attrgetter(key), reverse=key != "name")
        write(self.body, profile_table(matching[: self.count.value]))


class ProfViewer(VBox):
    """A sortable, searchable table of the functions in a cProfile `.prof` file.

    Args:
        path: The file to open. A path can also be typed into the widget.

    Example:
        sacnb.ProfViewer("update.prof")
    """

    def __init__(self, path: PathLike = "") -> None:
        self.path = text_field(".prof file", 640, "")
        self.message = HTML()
        self.table = ProfileTable()
        super().__init__([self.path, self.message, self.table])
        follow(self._open, self.path)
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
        self.variant = variant_field(variant)
        self.functions = ProfileTable()
        self.operators = ProfileTable()
        self.tables = Tab([self.functions, self.operators], titles=["cProfile", "torch.profiler"])
        super().__init__(workload, options, self.variant)
        self.body.children += (self.tables,)

    def settings(self) -> Settings:
        return super().settings() | variant_settings(self.variant.value)

    def job(self) -> Job:
        return self.job_for(profile, self.variant.value)

    def report(self, outcome: Any) -> Report:
        return outcome.report()._replace(details=())  # the sortable tables show more

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        if (outcome := self.outcome) and outcome.functions is not self.functions.entries:
            self.functions.show(outcome.functions)
            self.operators.show(outcome.operators)
        reveal(self.tables, state.sheet)
        dim(self.tables, state.mark)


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
        self.variant = variant_field(variant)
        super().__init__(self.workload_controls, self.variant)

    def settings(self) -> Settings:
        return {"the workload": self.workload_controls.identity, **variant_settings(self.variant.value)}

    def job(self) -> Job:
        return partial(graphs_of, self.workload_controls.workload, variant_name(self.variant.value))
