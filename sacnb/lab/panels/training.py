"""The panel that trains the baseline and a variant, and finds its earlier trainings on disk."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ipywidgets import HTML, Dropdown, Text

from sacnb.core.errors import InputError, SacnbError
from sacnb.core.files import PathLike, user_path
from sacnb.core.presets import as_workload
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import own_optimizations, variant_name

from ..export import new_folder
from ..report import paragraph
from ..timing.own_code import fingerprint
from ..training.ball import BallBalance, ball_workload
from ..training.series import CHECKPOINTS, MakeEnvironment, Series, in_digest_order, variants_in
from . import algorithm_field, button, field, number_field, reveal, row, values_of, variant_field, write
from .controls import variant_settings
from .panel import Job, Panel
from .state import UNUSABLE, PanelState, Settings

UNFINISHED = "This saved run has not reached these steps and seeds. Resume goes on with it."
FINISHED = "This run is saved, and has reached these steps and seeds. To extend it, raise one of them and press Resume."
START_OVER = "Start over trains from step 0 in a new folder, and keeps the saved run."


class Subject(NamedTuple):
    """What a series trains. Only the steps and the seeds may change when it is resumed."""

    task: str
    algorithm: str
    variant: str


def started_at(folder: Path) -> str:
    """Return the time in a series' folder name, as in "2026-05-01 14:30:05", with any number that follows it."""
    return re.sub(r".*?-(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)(-\d+)?$", r"\1-\2-\3 \4:\5:\6\7", folder.name)


class TrainingPanel(Panel):
    """A panel that trains the baseline and a variant on several seeds, and plots their learning curves.

    Args:
        variant: The variant to compare with the baseline.
        steps: Environment steps per run.
        seeds: The number of seeds.
        workload: The network and hyperparameters, or a preset's name. The default suits the ball task.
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
        workload: Workload | str | None = None,
        environments: Mapping[str, MakeEnvironment] | None = None,
        results: PathLike = "results",
        trainer_type: str = Workload.trainer_type,
    ) -> None:
        self._given = workload = as_workload(workload) if workload else None
        self.results = results
        self.environments = dict(environments or {}) | {
            "ball, continuous": lambda seed: BallBalance(seed=seed),
            "ball, discrete": lambda seed: BallBalance(discrete=True, seed=seed),
        }
        self.task = field(Dropdown, "task", 220, options=list(self.environments))
        self.algorithm = algorithm_field(workload.trainer_type if workload else trainer_type, disabled=bool(workload))
        self.algorithm.observe(self._scale_steps, "value")
        self.variant = variant_field(variant, 240)
        self.steps = number_field("steps", steps)
        self.seeds = number_field("seeds", seeds)
        self.resume_button = button(
            "Resume", self.resume, tooltip="Go on from the checkpoints, after a stop or to more steps or seeds"
        )
        self._asked_about: Settings | None = None  # the settings under which Run asked whether to start over
        self.start_over_button = button("Start over", self.run, button_style="warning")
        self.question_text = HTML(layout={"flex": "1 1 300px"})
        self.question = row(self.question_text, self.start_over_button, width="100%")
        # The menu lists only what is on disk, so the folder that the user picked is stored separately.
        self._picked = Text(description="saved run")
        self._offering = False  # true while `draw` fills the menu, which is not a user's choice
        self.saved_runs = field(Dropdown, "saved runs", 620)
        self.saved_runs.observe(self._pick, "value")
        super().__init__(row(self.task, self.algorithm, self.variant, self.steps, self.seeds))
        self.remembered.append(self._picked)
        self.actions.children = [self.run_button, self.resume_button, *self.actions.children[1:], self.question]
        self.run_area.children = [self.saved_runs, *self.run_area.children]

    def _scale_steps(self, change: Any) -> None:
        """Rescale the steps when the algorithm changes. PPO needs more steps than SAC for the ball task."""
        before, after = (ball_workload(name).max_steps for name in (change.old, change.new))
        self.steps.value = self.steps.value * after // before

    @property
    def _subject(self) -> Subject:
        return Subject(self.task.value, self.algorithm.value, self.variant.value)

    def _workload(self, algorithm: str) -> Workload:
        return self._given or ball_workload(algorithm)

    def _name(self, subject: Subject) -> str:
        """Return the start of a series' folder name. It changes with all that must stay the same for a resume."""
        variant = variant_name(subject.variant)
        code = {f"the variant {variant}": fingerprint(own_optimizations(variant))}
        identity = subject.task, in_digest_order(self._workload(subject.algorithm).settings()), code
        return f"training-{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"

    def _folders(self, name: str = "training-*") -> list[Path]:
        """Return the series' folders that have a checkpoint, the latest first."""
        folders = {file.parents[2] for file in user_path(self.results).glob(f"{name}-*/{CHECKPOINTS}")}
        return sorted(folders, key=started_at, reverse=True)

    @property
    def saved(self) -> Path | None:
        """The folder of the saved run for the chosen task, algorithm and variant: the picked one, else the latest."""
        with suppress(SacnbError, IndexError):
            folders = self._folders(self._name(self._subject))
            return next((folder for folder in folders if folder.name == self._picked.value), folders[0])
        return None

    def _subjects(self) -> dict[Path, Subject]:
        """Return what each saved series trained. One that this panel cannot train is left out."""
        folders = self._folders()
        variants = {self.variant.value}.union(*map(variants_in, folders))
        algorithms = [self.algorithm.value] if self._given else self.algorithm.options.values()
        by_name = {}
        for choices in product(self.environments, algorithms, variants) if folders else ():
            with suppress(SacnbError):  # such as for an optimization that is no longer defined
                by_name[self._name(Subject(*choices))] = Subject(*choices)
        return {folder: subject for folder in folders for name, subject in by_name.items() if folder.match(f"{name}-*")}

    def _series(self, folder: Path) -> Series:
        make = self.environments[self.task.value]
        workload = self._workload(self.algorithm.value)
        return Series(make, workload, variant_name(self.variant.value), folder, self.steps.value, self.seeds.value)

    def _unfinished(self) -> Series | None:
        """Return the series on disk, if it has not reached the chosen steps and seeds."""
        series = self._series(folder) if (folder := self.saved) else None
        return series if series and series.remaining() else None

    def _pick(self, change: Any) -> None:
        """Choose a saved run's task, algorithm and variant, and show the run."""
        with self._changing:
            if self._offering or not (subject := self._subjects().get(change.new)):
                return
            self._picked.value = change.new.name
            self.task.value, self.algorithm.value, self.variant.value = subject
            self.refresh()
            self._show_saved(change.new)

    def _show_saved(self, folder: Path) -> None:
        self._asked_about = self.state.settings
        self.change(PanelState.loaded, self._sheet(self._series(folder).curves(), self.state.settings))

    def _offer_saved_runs(self) -> None:
        options = [
            (f"{subject.task}; {subject.algorithm.upper()}; {subject.variant}; started {started_at(folder)}", folder)
            for folder, subject in self._subjects().items()
        ]
        saved = self.saved
        self._offering = True
        self.saved_runs.options = options
        self.saved_runs.value = saved if saved in dict(options).values() else None
        self._offering = False
        reveal(self.saved_runs, options)

    def settings(self) -> Settings:
        chosen = {
            "the task": self.task,
            "the algorithm": self.algorithm,
            "the steps": self.steps,
            "the seeds": self.seeds,
        }
        if min(self.steps.value, self.seeds.value) < 1:
            raise InputError(f"steps and seeds must be at least 1, not {self.steps.value} and {self.seeds.value}")
        return values_of(chosen) | variant_settings(self.variant.value)

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        self.saved_runs.disabled = state.running
        self.resume_button.disabled = state.running or not self._unfinished()
        if state.running:
            self._asked_about = None
        else:
            self._offer_saved_runs()
        standing = FINISHED if self.resume_button.disabled else UNFINISHED
        write(self.question_text, paragraph(f"{standing} {START_OVER}", "notice"))
        reveal(self.question, self._asked_about == state.settings)

    def press_run(self) -> None:
        """Run. If a series with these settings is on disk, show its curves instead, and ask what to do."""
        if not self.running and UNUSABLE not in self.state.settings and (folder := self.saved):
            self._show_saved(folder)
        else:
            self.run()

    def job(self) -> Job:
        folder = new_folder(self.results, self._name(self._subject))
        self._picked.value = folder.name
        return self._series(folder).run

    def _continuation(self) -> Job:
        """Return the job that resumes the series; raise if there is nothing to resume."""
        if not (series := self._unfinished()):
            raise InputError("there is nothing to resume with this task and variant: press Run, or raise the steps")
        return series.run

    def resume(self) -> Panel:
        """Continue from the checkpoints, as the Resume button does. The replay buffer starts empty again."""
        return self.start(self._continuation)
