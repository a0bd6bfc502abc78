"""Panels that benchmark a workload: fixed comparisons, ablation, tuning and sweeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ipywidgets import Checkbox, Dropdown, IntText, Text, Widget

from sacnb.core.files import PathLike
from sacnb.core.optimizations.catalogue import CATALOGUE
from sacnb.core.workload import Shape, parse_sizes

from ..plots import Plot
from ..plots.timing import plot_overview, plot_phases, plot_samples, plot_speedups, plot_timeline, plot_warmup
from ..report import Report
from ..timing.bench import Variants, bench, labelled
from ..timing.result import Result
from ..timing.sweeps import ablate, sweep
from ..timing.tuning import tune
from .controls import MethodControls, variant_settings
from .fields import field, reveal, row, variant_field
from .panel import Job, Panel
from .state import PanelState, Settings
from .workload_controls import WorkloadChoice, controls_for

PLOTS: dict[str, Callable[[Result], Plot]] = {
    "overview": plot_overview,
    "speedups": plot_speedups,
    "samples": plot_samples,
    "phases": plot_phases,
    "timeline": plot_timeline,
    "warmup": plot_warmup,
}


class TimingPanel(Panel):
    """Base class of panels that have workload controls and timing controls."""

    def __init__(self, workload: WorkloadChoice, options: dict[str, Any], *inputs: Widget, **more: Any) -> None:
        self.workload_controls = controls_for(workload)
        self.method = MethodControls(**options)
        super().__init__(self.workload_controls, *inputs, self.method, **more)

    def job_for(self, function: Job, *arguments: Any, **more: Any) -> Job:
        """Return the job that calls a function such as `bench` with the controls' workload and timing options."""
        return partial(function, self.workload_controls.workload, *arguments, **self.method.options, **more)

    def settings(self) -> Settings:
        options = self.method.options
        return {"the workload": self.workload_controls.identity, "the mode": options.pop("mode"), "the timing": options}


class ResultPanel(TimingPanel):
    """Base class of panels whose outcome is a `Result`. Any verified variant can be chosen as the reference."""

    shown: Sequence[str] = ("speedups",)  # keys of PLOTS
    recommends = True  # whether to show the config lines that select the fastest variant

    def __init__(self, *arguments: Any, reference: str = "baseline", **more: Any) -> None:
        # The menu lists only measured variants, so the requested reference is stored separately.
        self._wanted_reference = Text(reference, description="reference")
        self._offering = False  # true while `draw` fills the menu, which is not a user's choice
        self.reference = field(Dropdown, "Compare against", 330, options=["baseline"])
        self.reference.observe(self._choose_reference, "value")
        super().__init__(*arguments, **more)
        self.remembered.append(self._wanted_reference)

    def arranged(self, *controls: Widget) -> list[Widget]:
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
        choices = state.sheet.outcome.possible_references if state.sheet else ["baseline"]
        self._offering = True
        self.reference.options = choices
        self.reference.value = wanted if (wanted := self._wanted_reference.value) in choices else "baseline"
        self._offering = False
        reveal(self.reference, len(choices) > 2 or self.reference.value != "baseline")

    def viewed(self, measured: Result) -> Result:
        wanted = self._wanted_reference.value
        return replace(measured, reference=wanted if wanted in measured.possible_references else "baseline")

    def figures(self, outcome: Result) -> Mapping[str, Plot]:
        return {name: PLOTS[name](outcome) for name in self.shown}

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
        self.boxes = {
            label: field(Checkbox, label, 40 + 7 * len(label), value=label not in unticked, indent=False)
            for label in self.names
        }
        super().__init__(workload, options, row(*self.boxes.values()), reference=reference)

    @property
    def _ticked(self) -> dict[str, str]:
        return {label: name for label, name in self.names.items() if self.boxes[label].value}

    def settings(self) -> Settings:
        return {**super().settings(), "the ticks": variant_settings(self._ticked.values())}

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
        self.variant = variant_field("variant", variant)
        self.add = field(Text, "try adding", 420, value=add, placeholder="every toggle that is quick to set up")
        super().__init__(workload, options, row(self.variant, self.add))

    @property
    def _additions(self) -> list[str]:
        return self.add.value.replace(",", " ").split()

    def settings(self) -> Settings:
        custom = [name for name, entry in CATALOGUE.items() if not entry.is_built_in and not entry.is_setting]
        # An unknown addition is not an error here: the result lists it as skipped.
        additions = self._additions, variant_settings(name for name in custom if name in (self._additions or custom))
        return {**super().settings(), **variant_settings([self.variant.value]), "what to add": additions}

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
        self.budget = field(IntText, "budget in seconds", 200, value=budget)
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
        self.variants = variant_field("variants", ", ".join(labelled(variants).values()), 640)
        self.resume = field(Checkbox, "keep saved points", 170, value=True, indent=False)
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
        return {**super().settings(), "the variants": variant_settings(self._names), "the axes": axes}

    def job(self) -> Job:
        return self.job_for(sweep, self._names, self._grid, path=self.saves, resume=self.resume.value)
