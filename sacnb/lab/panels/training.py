"""The panel that trains the baseline and a variant, and compares their learning curves."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ipywidgets import HTML, Dropdown, IntText, Widget

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike
from sacnb.core.optimizations.variants import variant_name
from sacnb.core.workload import Workload

from ..export import new_folder
from ..report import as_html, paragraph
from ..training.ball import BallBalance, ball_workload
from ..training.series import MakeEnvironment, Series
from .controls import variant_settings
from .fields import algorithm_field, button, field, reveal, row, variant_field
from .panel import Job, Panel
from .state import PanelState, Settings

QUESTION = "A new run starts from step 0, and drops the curves. Resume goes on with them, under their own settings."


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
        self.task = field(Dropdown, "task", 220, options=list(self.environments))
        self.algorithm = algorithm_field(workload.trainer_type if workload else trainer_type, disabled=bool(workload))
        self.algorithm.observe(self._scale_steps, "value")
        self.variant = variant_field("variant", variant, 240)
        self.steps = field(IntText, "steps", value=steps)
        self.seeds = field(IntText, "seeds", 110, value=seeds)
        tip = "Go on from the checkpoints, after a stop or to more steps or seeds"
        self.resume_button = button("Resume", self.resume, tooltip=tip)
        self._asked_about: Settings | None = None  # the settings under which Run asked whether to start over
        self.start_over_button = button("Start over", self.run, button_style="warning")
        self.question = row(HTML(as_html([paragraph(QUESTION, "notice")])), self.start_over_button)
        super().__init__(row(self.task, self.algorithm, self.variant, self.steps, self.seeds))
        self.actions.children = [self.run_button, self.resume_button, *self.actions.children[1:]]

    def arranged(self, *controls: Widget) -> list[Widget]:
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

    @property
    def saved(self) -> Path | None:
        """The folder of the latest checkpoints."""
        return self._series.folder if self._series else None

    @property
    def _extent(self) -> tuple[int, int]:
        return self.steps.value, self.seeds.value

    def _subject(self) -> Settings:
        """Return the settings that must stay the same for a series to resume."""
        return {"the task": self.task.value, "the algorithm": self.algorithm.value} | variant_settings(
            [self.variant.value]
        )

    def settings(self) -> Settings:
        return self._subject() | {"the steps": self.steps.value, "the seeds": self.seeds.value}

    def _is_short_of(self, extent: tuple[int, int]) -> bool:
        """Return whether a series has begun, and has not reached these steps and seeds."""
        return bool(self._series and self._series.runs and self._series.remaining(*extent))

    def _can_resume(self) -> bool:
        return self._series_subject.items() <= self.state.settings.items() and self._is_short_of(self._extent)

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        self.resume_button.disabled = state.running or not self._can_resume()
        if state.running:
            self._asked_about = None
        reveal(self.question, self._asked_about == state.settings)

    def press_run(self) -> None:
        """Run, but ask for confirmation first if that would discard work that could be resumed."""
        if self.running or not (self._is_short_of(self._series_extent) or self._can_resume()):
            self.run()
        else:
            self._asked_about = self.state.settings
            self.update()

    def job(self) -> Job:
        if min(self._extent) < 1:
            raise InputError("steps and seeds must be at least 1")
        self._series_subject = self._subject()
        make = self.environments[self.task.value]
        self._series = Series(
            make, self.workload, variant_name(self.variant.value), new_folder(self.results, "training")
        )
        self._series_extent = self._extent
        return partial(self._series.run, *self._extent)

    def _continuation(self) -> Job:
        """Return the job that resumes the series; raise if there is nothing to resume."""
        if not (self._series and self._can_resume()):
            raise InputError("there is nothing to resume with this task and variant: press Run, or raise the steps")
        self._series_extent = self._extent
        return partial(self._series.run, *self._extent)

    def resume(self) -> Panel:
        """Continue from the checkpoints, as the Resume button does. The replay buffer starts empty again."""
        return self.start(self._continuation)
