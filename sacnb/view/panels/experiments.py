"""The panels of the experiment notebooks."""

from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.files import PathLike
from sacnb.measure import summary
from sacnb.measure.runner import Variants, bench, labelled
from sacnb.measure.sweeps import Sweep, ablate, sweep
from sacnb.measure.tuning import tune
from sacnb.optimizations.base import CATALOGUE
from sacnb.view import study_plots
from sacnb.view.figure import Plot
from sacnb.view.panels.comparison import ResultPanel, TimingPanel
from sacnb.view.panels.controls import MethodControls, variant_settings
from sacnb.view.panels.fields import field, row, variant_field
from sacnb.view.panels.panel import Job
from sacnb.view.panels.state import Settings
from sacnb.view.panels.workload_controls import WorkloadChoice, controls_for
from sacnb.workloads.workload import Shape, parse_sizes


class Experiment(ResultPanel):
    """Compares the ticked ones among fixed variants. `plots` are keys of `PLOTS`; `unticked` start switched off."""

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
        self.workload_controls, self.names, self.shown = controls_for(workload), labelled(variants), plots
        self.reuse = options.pop("reuse_workers", False)
        self.method = MethodControls(**options)
        self.boxes = {
            label: field(widgets.Checkbox, label, 40 + 7 * len(label), value=label not in unticked, indent=False)
            for label in self.names
        }
        super().__init__(self.workload_controls, row(*self.boxes.values()), self.method, reference=reference)

    @property
    def _ticked(self) -> dict[str, str]:
        return {label: name for label, name in self.names.items() if self.boxes[label].value}

    def settings(self) -> Settings:
        return {**super().settings(), "the ticks": variant_settings(self._ticked.values())}

    def job(self) -> Job:
        workload, options = self.workload_controls.workload, self.method.options
        ticked = self._ticked or labelled("baseline")
        return lambda monitor: bench(
            workload, ticked, monitor=monitor, skip_refused=True, reuse_workers=self.reuse, **options
        )


class AblationPanel(ResultPanel):
    recommends = False

    def __init__(
        self, workload: WorkloadChoice = "3DBall", variant: str = "fast", add: str = "", **options: Any
    ) -> None:
        self.workload_controls, self.method = controls_for(workload), MethodControls(**options)
        self.variant = variant_field("variant", variant)
        self.add = field(widgets.Text, "try adding", 420, value=add, placeholder="every toggle that is quick to set up")
        super().__init__(self.workload_controls, row(self.variant, self.add), self.method)

    @property
    def _additions(self) -> list[str]:
        return self.add.value.replace(",", " ").split()

    def settings(self) -> Settings:
        own = [name for name, entry in CATALOGUE.items() if not entry.is_built_in and not entry.is_setting]
        # An addition that does not exist is listed as skipped, so it is no error here.
        additions = self._additions, variant_settings(name for name in own if name in (self._additions or own))
        return {**super().settings(), **variant_settings([self.variant.value]), "what to add": additions}

    def job(self) -> Job:
        workload, variant, options = self.workload_controls.workload, self.variant.value, self.method.options
        add = self._additions or None
        return lambda monitor: ablate(workload, variant, add, monitor=monitor, **options)


class TunePanel(ResultPanel):
    def __init__(self, workload: WorkloadChoice = "3DBall", budget: int = 30, **options: Any) -> None:
        self.workload_controls, self.method = controls_for(workload), MethodControls(**options)
        self.budget = field(widgets.IntText, "budget in seconds", 200, value=budget)
        super().__init__(self.workload_controls, row(self.method, self.budget))

    def settings(self) -> Settings:
        return {**super().settings(), "the budget": self.budget.value}

    def job(self) -> Job:
        workload, budget, options = self.workload_controls.workload, self.budget.value, self.method.options
        return lambda monitor: tune(workload, budget, monitor=monitor, **options)


class SweepPanel(TimingPanel):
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
        self.workload_controls, self.method, self.saves = controls_for(workload), MethodControls(**options), saves
        self.variants = variant_field("variants", ", ".join(labelled(variants).values()), 640)
        self.resume = field(widgets.Checkbox, "keep saved points", 170, value=True, indent=False)
        self.axes = {name: field(widgets.Text, name, 240, value=", ".join(map(str, axes[name]))) for name in axes}
        super().__init__(self.workload_controls, self.variants, row(*self.axes.values(), self.resume), self.method)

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
        workload, variants, axes = self.workload_controls.workload, self._names, self._grid
        options = self.method.options | {"resume": self.resume.value}
        return lambda monitor: sweep(workload, variants, axes, path=self.saves, monitor=monitor, **options)

    def is_empty(self, outcome: Sweep) -> bool:
        return not outcome.points

    def figures(self, outcome: Sweep) -> Mapping[str, Plot]:
        figures = {"curves": study_plots.plot_sweep(outcome)}
        if len(outcome.axes) > 1:
            across, up, *others = outcome.axes
            for value in outcome.axes[others[0]] if others else [0]:
                at = dict.fromkeys(others[:1], value)
                figures[f"heatmap-{value}" if others else "heatmap"] = study_plots.plot_heatmap(outcome, across, up, at)
        return figures

    def lead(self, outcome: Sweep) -> str:
        busy = sum(result.disturbed for _, result in outcome.points)
        text = f"Other programs spoiled {busy} of the points, which get no verdict. Run measures those again."
        return markup.paragraph(text, "notice") if busy else ""

    def read(self, outcome: Sweep) -> str:
        done = [point for point in outcome.grid() if outcome.result_at(point)]
        lines = []
        for label in outcome.labels:
            found = [(speedup, point) for point in done if (speedup := outcome.speedup(label, point))]
            if not (found := [pair for pair in found if pair[0].verdict != "withheld"]):
                lines.append(f"{label} has no verdict at any point so far.")
                continue
            best, point = max(found, key=lambda pair: pair[0].estimate)
            verdicts = [speedup.verdict for speedup, _ in found]
            place = ", ".join(f"{name} {value}" for name, value in point.items())
            place += outcome.mark(outcome.result_at(point))
            counts = f"faster at {verdicts.count('faster')} points and slower at {verdicts.count('slower')}"
            lines.append(f"{label} is {counts}. Its best is {summary.times(best)}, at {place}.")
        problems = (
            f"{v.label} failed: {v.problem}" for _, result in outcome.points for v in result.variants if v.problem
        )
        lines += list(dict.fromkeys(problems))
        headline = markup.headline(f"{len(done)} of {len(outcome.grid())} points are measured.")
        return headline + markup.paragraph(outcome.caption, "quiet") + markup.bullets(lines, "")

    def files(self, outcome: Sweep) -> Mapping[str, bytes]:
        rows: list[dict[str, object]] = [
            {**point, **line, "sacnb": result.release}
            for point, result in outcome.points
            for line in summary.csv_rows(result)
        ]
        return {"sweep.json": outcome.to_json().encode(), "sweep.csv": summary.csv_text(rows).encode("utf-8-sig")}
