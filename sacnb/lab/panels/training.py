"""The panel that trains the baseline and a variant, and compares their learning curves."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike
from sacnb.core.optimizations.variants import variant_name
from sacnb.core.text import significant
from sacnb.core.workload import Workload

from ..export import new_folder
from ..plots import Plot
from ..plots.training import by_variant, plot_training, training_caption
from ..report import Report, as_html, bullets, paragraph, table
from ..timing.result import config_advice, config_lines, csv_text
from ..training.ball import BallBalance, ball_workload
from ..training.loop import MakeEnvironment, Series, Training
from .controls import variant_settings
from .fields import algorithm_field, button, field, reveal, row, variant_field
from .panel import Job, Panel
from .state import PanelState, Settings

HEADINGS = ["variant", "recent return, by seed", "steps", "training seconds", "set-up seconds"]
EXTENT = ("the steps", "the seeds")  # the settings that a resumed series may differ in
QUESTION = "A new run starts from step 0, and drops the curves. Resume goes on with them, under their own settings."


def _cells(run: Training) -> tuple[str, ...]:
    """Return one run's table cells, in the order of `HEADINGS[1:]`."""
    recent = f"{run.recent_return():.1f}" if run.episodes else "no episode yet"
    return recent, f"{run.steps:,}", significant(run.training_seconds, 2), significant(run.seconds["set-up"], 2)


def _subject(settings: Settings) -> Settings:
    """Return the settings that must stay the same for a series to resume."""
    return {name: value for name, value in settings.items() if name not in EXTENT}


class TrainingPanel(Panel):
    """A panel that trains the baseline and a variant on several seeds, and plots their learning curves.

    Args:
        variant: The variant to compare with the baseline.
        steps: Environment steps per run.
        seeds: The number of seeds.
        workload: The network and hyperparameters. The default suits the ball task.
        environments: More tasks for the menu. Each name maps to a function from a seed to an environment.
        results: The folder under which every run saves a checkpoint.
        trainer_type: The algorithm, such as "sac" or "ppo". It is ignored if `workload` is given.

    Example:
        sacnb.TrainingPanel("fast", steps=16_000, seeds=3).launch()
    """

    name = "training"

    def __init__(
        self,
        variant: str = "fast",
        steps: int = 16_000,
        seeds: int = 3,
        workload: Workload | None = None,
        environments: Mapping[str, MakeEnvironment] | None = None,
        results: PathLike = "results",
        trainer_type: str = Workload.trainer_type,
    ) -> None:
        self._given = workload
        self.results = results
        self.environments = dict(environments or {}) | {
            "ball, continuous": lambda seed: BallBalance(seed=seed),
            "ball, discrete": lambda seed: BallBalance(discrete=True, seed=seed),
        }
        self._series: Series | None = None
        self._series_subject: Settings = {}
        self._series_extent = 0, 0  # the steps and seeds last requested
        self.task = field(widgets.Dropdown, "task", 220, options=list(self.environments))
        self.algorithm = algorithm_field(workload.trainer_type if workload else trainer_type, disabled=bool(workload))
        self.algorithm.observe(self._scale_steps, "value")
        self.variant = variant_field("variant", variant, 240)
        self.steps = field(widgets.IntText, "steps", value=steps)
        self.seeds = field(widgets.IntText, "seeds", 110, value=seeds)
        tip = "Go on from the checkpoints, after a stop or to more steps or seeds"
        self.resume_button = button("Resume", self.resume, tooltip=tip)
        self._asked_about: Settings | None = None  # the settings under which Run asked whether to start over
        self.start_over_button = button("Start over", self.run, button_style="warning")
        self.question = row(widgets.HTML(as_html([paragraph(QUESTION, "notice")])), self.start_over_button)
        super().__init__(row(self.task, self.algorithm, self.variant, self.steps, self.seeds))
        self.actions.children = [self.run_button, self.resume_button, *self.actions.children[1:]]

    def arranged(self, *controls: widgets.Widget) -> list[widgets.Widget]:
        parts = super().arranged(*controls)
        parts.insert(parts.index(self.message), self.question)
        return parts

    def _scale_steps(self, change: Any) -> None:
        """Rescale the steps when the algorithm changes. PPO needs more steps than SAC for the ball task."""
        before, after = (ball_workload(name).max_steps for name in (change.old, change.new))
        self.steps.value = self.steps.value * after // before

    @property
    def workload(self) -> Workload:
        return self._given or ball_workload(self.algorithm.value)

    @workload.setter
    def workload(self, workload: Workload) -> None:
        self._given = workload

    @property
    def saved(self) -> Path | None:
        """The folder of the latest checkpoints."""
        return self._series.folder if self._series else None

    def settings(self) -> Settings:
        extent = dict(zip(EXTENT, (self.steps.value, self.seeds.value), strict=True))
        return {
            "the task": self.task.value,
            "the algorithm": self.algorithm.value,
            **variant_settings([self.variant.value]),
            **extent,
        }

    def _can_resume(self, settings: Settings) -> bool:
        if not (self._series and self._series.runs) or _subject(settings) != self._series_subject:
            return False
        return bool(self._series.remaining(self.steps.value, self.seeds.value))

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        self.resume_button.disabled = state.running or not self._can_resume(state.settings)
        if state.running:
            self._asked_about = None
        reveal(self.question, self._asked_about == state.settings)

    def press_run(self) -> None:
        """Run, but ask for confirmation first if that would discard work that could be resumed."""
        is_unfinished = self._series and self._series.runs and self._series.remaining(*self._series_extent)
        if self.running or not (is_unfinished or self._can_resume(self.state.settings)):
            self.run()
        else:
            self._asked_about = self.state.settings
            self.change(lambda state: state)

    def job(self) -> Job:
        steps = self.steps.value
        seeds = self.seeds.value
        subject = _subject(self.settings())
        if min(steps, seeds) < 1:
            raise InputError("steps and seeds must be at least 1")
        make = self.environments[self.task.value]
        variant = variant_name(self.variant.value)
        self._series = Series(make, self.workload, variant, new_folder(self.results, "training"))
        self._series_subject = subject
        self._series_extent = (steps, seeds)
        return partial(self._series.run, steps, seeds)

    def _continuation(self) -> Job:
        """Return the job that resumes the series; raise if there is nothing to resume."""
        if not (self._series and self._can_resume(self.settings())):
            raise InputError("there is nothing to resume with this task and variant: press Run, or raise the steps")
        self._series_extent = self.steps.value, self.seeds.value
        return partial(self._series.run, *self._series_extent)

    def resume(self) -> Panel:
        """Continue from the checkpoints, as the Resume button does. The replay buffer starts empty again."""
        return self.start(self._continuation)

    def figures(self, outcome: list[Training]) -> Mapping[str, Plot]:
        return {"curves": plot_training(outcome)}

    def report(self, outcome: list[Training]) -> Report:
        rows = [HEADINGS]
        for name, runs in by_variant(outcome).items():
            rows.append([name, *(" / ".join(column) for column in zip(*map(_cells, runs), strict=True))])
        saved = {run.checkpoint.parents[2] for run in outcome if run.checkpoint and run.checkpoint.exists()}
        details = [bullets((f"Checkpoints are under {folder}." for folder in saved), "quiet")]
        if self._series and self._series.workload.algorithm.plugin_trainer:
            details[:0] = config_advice(config_lines(self._series.workload.algorithm, self._series.variant))
        return Report([], [paragraph(training_caption(outcome), "quiet"), table(rows)], details)

    def files(self, outcome: list[Training]) -> Mapping[str, bytes]:
        identities: list[dict[str, object]] = [
            {"workload": run.description, "mode": "training", "variant": run.variant, "seed": run.seed}
            for run in outcome
        ]
        rows = [
            identity | {"step": step, "seconds": seconds, "return": total}
            for identity, run in zip(identities, outcome, strict=True)
            for step, seconds, total in run.episodes
        ]
        splits = [identity | {"seconds": run.seconds} for identity, run in zip(identities, outcome, strict=True)]
        return {"episodes.csv": csv_text(rows).encode("utf-8-sig"), "times.json": json.dumps(splits).encode()}
