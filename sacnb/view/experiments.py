"""The panels of the experiment notebooks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.measure import summary
from sacnb.measure.results import Result
from sacnb.measure.runner import Variants, bench, labelled
from sacnb.measure.sweeps import Sweep, ablate, sweep
from sacnb.measure.tuning import tune
from sacnb.view import study_plots
from sacnb.view.controls import MethodControls
from sacnb.view.figure import Plot
from sacnb.view.panel import Job, Panel, row
from sacnb.view.playground import Playground, ResultPanel, WorkloadChoice, workload_controls
from sacnb.view.workload_controls import WorkloadControls, field
from sacnb.workloads.timers import RunTimes, timers_if_any
from sacnb.workloads.workload import parse_sizes


def variant_field(label: str, value: str, width: int = 420) -> widgets.Text:
    return field(widgets.Text, label, width, value=value, placeholder="such as jit_script+fork")


class Experiment(ResultPanel):
    """Compares the ticked ones among fixed variants. `plots` are keys of `PLOTS`; `unticked` start switched off."""

    recommends = False

    def __init__(
        self,
        workload: WorkloadChoice,
        variants: Variants,
        plots: Sequence[str] = ("speedups",),
        unticked: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.workload_controls, self.names, self.shown = workload_controls(workload), labelled(variants), plots
        self.reuse = options.pop("reuse_workers", False)
        self.method = MethodControls(**options)
        self.boxes = {
            label: field(widgets.Checkbox, label, 40 + 7 * len(label), value=label not in unticked, indent=False)
            for label in self.names
        }
        super().__init__(self.workload_controls, row(*self.boxes.values()), self.method)

    def job(self) -> Job:
        workload, options = self.workload_controls.workload, self.method.options
        ticked = {label: name for label, name in self.names.items() if self.boxes[label].value}
        return lambda monitor: bench(
            workload, ticked, monitor=monitor, skip_refused=True, reuse_workers=self.reuse, **options
        )


class AblationPanel(ResultPanel):
    recommends = False
    shown = ("speedups",)

    def __init__(
        self, workload: WorkloadChoice = "3DBall", variant: str = "fast", add: str = "", **options: Any
    ) -> None:
        self.workload_controls, self.method = workload_controls(workload), MethodControls(**options)
        self.variant = variant_field("variant", variant)
        self.add = field(widgets.Text, "try adding", 420, value=add, placeholder="every toggle that is quick to set up")
        super().__init__(self.workload_controls, row(self.variant, self.add), self.method)

    def job(self) -> Job:
        workload, variant, options = self.workload_controls.workload, self.variant.value, self.method.options
        add = self.add.value.replace(",", " ").split() or None
        return lambda monitor: ablate(workload, variant, add, monitor=monitor, **options)


class TunePanel(ResultPanel):
    shown = ("speedups",)

    def __init__(self, workload: WorkloadChoice = "3DBall", budget: int = 30, **options: Any) -> None:
        self.workload_controls, self.method = workload_controls(workload), MethodControls(**options)
        self.budget = field(widgets.IntText, "budget in seconds", 200, value=budget)
        super().__init__(self.workload_controls, row(self.method, self.budget), run_label="Tune")

    def job(self) -> Job:
        workload, budget, options = self.workload_controls.workload, self.budget.value, self.method.options
        return lambda monitor: tune(workload, budget, monitor=monitor, **options)


class SweepPanel(Panel):
    """Each finished point is saved under `saves`, so Run after a Stop, or a new kernel, goes on from there."""

    name = "sweep"

    def __init__(
        self,
        workload: WorkloadChoice,
        variants: Sequence[str],
        axes: Mapping[str, Sequence[int]],
        saves: PathLike = "exports/sweeps",
        **options: Any,
    ) -> None:
        self.workload_controls, self.method, self.saves = workload_controls(workload), MethodControls(**options), saves
        self.variants = variant_field("variants", ", ".join(labelled(variants).values()), 640)
        self.resume = field(widgets.Checkbox, "keep saved points", 170, value=True, indent=False)
        self.axes = {name: field(widgets.Text, name, 240, value=", ".join(map(str, axes[name]))) for name in axes}
        super().__init__(self.workload_controls, self.variants, row(*self.axes.values(), self.resume), self.method)

    def job(self) -> Job:
        workload, options = self.workload_controls.workload, self.method.options
        variants = [name for name in self.variants.value.split(",") if name.strip()]
        axes = {name: sizes for name, text in self.axes.items() if (sizes := parse_sizes(text.value))}
        options["resume"] = self.resume.value
        return lambda monitor: sweep(workload, variants, axes, path=self.saves, monitor=monitor, **options)

    def figures(self, outcome: Sweep) -> Mapping[str, Plot]:
        figures = {"curves": study_plots.plot_sweep(outcome)}
        if len(outcome.axes) > 1:
            across, up, *others = outcome.axes
            for value in outcome.axes[others[0]] if others else [0]:
                at = dict.fromkeys(others[:1], value)
                figures["heatmap" + f"-{value}" * bool(others)] = study_plots.plot_heatmap(outcome, across, up, at)
        return figures

    def read(self, outcome: Sweep) -> str:
        done = [point for point in outcome.grid() if outcome.result_at(point)]
        lines = []
        for label in outcome.labels:
            found = [(speedup, point) for point in done if (speedup := outcome.speedup(label, point))]
            if not found:
                lines.append(f"{label} has no verified timing at any point so far.")
                continue
            best, point = max(found, key=lambda pair: pair[0].estimate)
            verdicts = [speedup.verdict for speedup, _ in found]
            place = ", ".join(f"{name} {value}" for name, value in point.items())
            counts = f"faster at {verdicts.count('faster')} points and slower at {verdicts.count('slower')}"
            lines.append(f"{label} is {counts}. Its best is {summary.times(best)}, at {place}.")
        problems = (
            f"{v.label} failed: {v.problem}" for _, result in outcome.points for v in result.variants if v.problem
        )
        lines += list(dict.fromkeys(problems))
        return markup.headline(f"{len(done)} of {len(outcome.grid())} points are measured.") + markup.bullets(lines)

    def files(self, outcome: Sweep) -> Mapping[str, bytes]:
        rows: list[dict[str, object]] = [
            {**point, **line} for point, result in outcome.points for line in summary.csv_rows(result)
        ]
        return {"sweep.json": outcome.to_json().encode(), "sweep.csv": summary.csv_text(rows).encode("utf-8-sig")}


class ProjectPanel(Playground):
    """The playground on a user's files, with the projection of their whole run."""

    shown = ("speedups",)

    def __init__(self, variants: Sequence[str] = ("fast",), **arguments: Any) -> None:
        files = {
            name: arguments.pop(name)
            for name in ("config", "demo", "run", "checkpoint", "behavior")
            if name in arguments
        }
        super().__init__(WorkloadControls(**{"config": ""} | files), variants, **arguments)
        folded = widgets.Accordion([self.optimizations], titles=["Other optimizations to compare"])
        self.children = [folded if child is self.optimizations else child for child in self.children]
        self.times: RunTimes | None = None

    def start(self, make_job: Callable[[], Job]) -> Panel:
        def with_timers() -> Job:
            self.times = timers_if_any(self.workload_controls.path("run"))
            return make_job()

        return super().start(with_timers)

    def figures(self, outcome: Result) -> Mapping[str, Plot]:
        best = summary.fastest(outcome)
        whole = {"run": study_plots.plot_run(self.times, best[1].estimate if best else None)} if self.times else {}
        return whole | dict(super().figures(outcome))

    def read(self, outcome: Result) -> str:
        if not self.times:
            return markup.paragraph(
                "Give the run's folder or its timers.json to project the whole run."
            ) + super().read(outcome)
        try:
            sentence, *assumptions = summary.projection_lines(self.times, outcome)
        except InputError as error:
            return markup.paragraph(f"No projection: {error}.", "quiet") + super().read(outcome)
        return markup.headline(sentence) + markup.bullets(assumptions) + super().read(outcome)
