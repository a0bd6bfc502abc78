"""Panels for whole training runs: train variants, time the step loops, or compare two finished runs."""

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ipywidgets import HTML, Dropdown, FloatText, Text

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError, SacnbError
from sacnb.core.files import PathLike, user_path
from sacnb.core.presets import as_workload
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import variant_name

from ..defaults import AGENTS, TRIAL_ALGORITHM, UNITY_MS
from ..export import new_folder
from ..plots import COMPACT_WIDTH, Plots
from ..plots.training import trial_plots
from ..readers.load import load_workload
from ..report import as_html, paragraph
from ..runs.comparison import compare_runs
from ..training.ball import BallBalance, ball_workload
from ..training.series import CHECKPOINTS, MakeEnvironment, Series, in_digest_order
from ..trials.games import EDITOR
from ..trials.outcome import ROWS, Trial
from ..trials.runner import BALL, counts_in, trial, why_no_stock
from . import (
    algorithm_field,
    button,
    checkbox,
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
from .controls import OptimizationControls, variant_settings
from .panel import Job, Panel
from .state import PanelState, Settings
from .upload import opened

QUESTION = "An unfinished run with these settings is saved. Resume goes on with it. Start over trains from step 0."
PATH_INPUTS = ("build", "config", "behavior")
GAMES = {"the ball task": BALL, "your build": "build", "the Editor": EDITOR}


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
        self.question = row(HTML(as_html([paragraph(QUESTION, "notice")])), self.start_over_button, width="100%")
        super().__init__(row(self.task, self.algorithm, self.variant, self.steps, self.seeds))
        self.actions.children = [self.run_button, self.resume_button, *self.actions.children[1:], self.question]

    def _scale_steps(self, change: Any) -> None:
        """Rescale the steps when the algorithm changes. PPO needs more steps than SAC for the ball task."""
        before, after = (ball_workload(name).max_steps for name in (change.old, change.new))
        self.steps.value = self.steps.value * after // before

    def _name(self) -> str:
        """Return the start of a series' folder name. It changes with all that must stay the same for a resume."""
        subject = self.task.value, in_digest_order(self._workload.settings()), variant_settings(self.variant.value)
        return f"training-{hashlib.sha256(repr(subject).encode()).hexdigest()[:8]}"

    @property
    def saved(self) -> Path | None:
        """The folder of the latest checkpoints for the chosen task, algorithm and variant."""
        with suppress(SacnbError, ValueError):
            return max(file.parents[2] for file in user_path(self.results).glob(f"{self._name()}-*/{CHECKPOINTS}"))
        return None

    @property
    def _workload(self) -> Workload:
        return self._given or ball_workload(self.algorithm.value)

    def _series(self, folder: Path) -> Series:
        make = self.environments[self.task.value]
        return Series(
            make, self._workload, variant_name(self.variant.value), folder, self.steps.value, self.seeds.value
        )

    def _unfinished(self) -> Series | None:
        """Return the series on disk, if it has not reached the chosen steps and seeds."""
        series = self._series(folder) if (folder := self.saved) else None
        return series if series and series.remaining() else None

    def settings(self) -> Settings:
        chosen = {
            "the task": self.task,
            "the algorithm": self.algorithm,
            "the steps": self.steps,
            "the seeds": self.seeds,
        }
        return values_of(chosen) | variant_settings(self.variant.value)

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        self.resume_button.disabled = state.running or not self._unfinished()
        if state.running:
            self._asked_about = None
        reveal(self.question, self._asked_about == state.settings)

    def press_run(self) -> None:
        """Run. If an unfinished series is on disk, show its curves instead, and offer to resume or to start over."""
        if not self.running and (series := self._unfinished()):
            self._asked_about = self.state.settings
            self.update(sheet=self._sheet(series.curves(), self.state.settings))
        else:
            self.run()

    def job(self) -> Job:
        if min(self.steps.value, self.seeds.value) < 1:
            raise InputError("steps and seeds must be at least 1")
        return self._series(new_folder(self.results, self._name())).run

    def _continuation(self) -> Job:
        """Return the job that resumes the series; raise if there is nothing to resume."""
        if not (series := self._unfinished()):
            raise InputError("there is nothing to resume with this task and variant: press Run, or raise the steps")
        return series.run

    def resume(self) -> Panel:
        """Continue from the checkpoints, as the Resume button does. The replay buffer starts empty again."""
        return self.start(self._continuation)


class LoopPanel(Panel):
    """A panel for `trial`: it times the step loops on the ball task, a Unity build or the Editor.

    Args:
        build: The path of a Unity build, or "editor". Without one, the panel uses the ball task.
        config: The build's trainer YAML.
        num_envs: The number of environments, or several numbers to try.
        seconds: How long to time each loop, for each number of environments.
        unity_ms: The ball task's simulated Unity time per step, in milliseconds.
        agents: The ball task's number of agents.
        trainer_type: The algorithm for the ball task.
        folder: Where Export saves its files.

    Example:
        sacnb.LoopPanel(num_envs=[1, 2], seconds=3).launch()
    """

    def __init__(
        self,
        build: PathLike = "",
        config: PathLike = "",
        *,
        num_envs: int | Sequence[int] = 1,
        seconds: float = 3,
        unity_ms: float = UNITY_MS,
        agents: int = AGENTS,
        trainer_type: str = TRIAL_ALGORITHM,
        folder: PathLike = "exports",
    ) -> None:
        self.game = field(
            Dropdown, "Play", 160, options=GAMES, value=EDITOR if build == EDITOR else "build" if build else BALL
        )
        # The inputs of each game, by the keyword of `trial` that they fill.
        self.ball = {
            "unity_ms": field(FloatText, "Unity's ms a step", 190, value=unity_ms),
            "agents": number_field("agents", agents),
            "trainer_type": algorithm_field(trainer_type),
        }
        self.build = {
            "build": text_field("build", 330, "path of the Unity build", build),
            "config": text_field("config", 330, "its trainer YAML", config),
            "no_graphics": checkbox("no graphics"),
            "behavior": text_field("behaviour", 330, "if there are several"),
            "env_args": text_field("its arguments", 330, "as after --env-args"),
        }
        self.players = field(
            Text, "players", 130, value=", ".join(map(str, counts_in(num_envs))), placeholder="1, 2, 4"
        )
        self.seconds = field(FloatText, "seconds each", 160, value=seconds)
        self.loops = {name: checkbox(f"{name} loop", True) for name in ROWS[1:]}
        self.stock_note = HTML()
        self.optimizations = OptimizationControls(None)
        self.optimizations.toggles["fast"].box.value = True
        scene = row(self.game, *self.ball.values(), *self.build.values(), self.players, self.seconds)
        follow(self._follow_game, scene)
        self._follow_game()
        controls = scene, row(*self.loops.values(), self.stock_note), self.optimizations
        super().__init__(*controls, folder=folder)
        self.use_columns(*controls)

    @property
    def _inputs(self) -> NamedValues:
        """The inputs that the chosen game has."""
        if self.game.value == EDITOR:
            return {name: self.build[name] for name in ("config", "behavior")}
        return self.ball if self.game.value == BALL else self.build

    def _follow_game(self) -> None:
        """Show the chosen game's inputs and loops, and check the optimizations against that game."""
        for widget in (*self.ball.values(), *self.build.values()):
            reveal(widget, widget in self._inputs.values())
        reveal(self.players, self.game.value != EDITOR)
        ball = load_workload("3DBall", trainer_type=self.ball["trainer_type"].value)
        self.optimizations.use(
            ball if self.game.value == BALL else None
        )  # a build's shapes are unknown until it starts
        refusal = why_no_stock(self.game.value != BALL)
        reveal(self.loops["stock"], not refusal)
        write(self.stock_note, paragraph(refusal and f"No stock loop: {refusal}.", "quiet"))

    def _game(self) -> NamedValues:
        """Return the arguments of `trial` that describe the chosen game."""
        game = {"build": self.game.value, "num_envs": 1 if self.game.value == EDITOR else counts_in(self.players.value)}
        game |= {
            name: path_in(widget) if name in PATH_INPUTS else widget.value for name, widget in self._inputs.items()
        }
        if not (game["build"] and game.get("config", True)):
            raise InputError("Give the path of the trainer config, and that of your build if you play one.")
        try:
            words = shlex.split(game.get("env_args", ""), posix=False)  # keeps backslashes
        except ValueError as error:
            raise InputError(f"The build's arguments cannot be read: {error}.") from None
        return game | {"env_args": [word.strip("\"'") for word in words]}

    @property
    def _loops(self) -> list[str]:
        ticked = [name for name, box in self.loops.items() if box.value]
        return [name for name in ticked if name != "stock" or not why_no_stock(self.game.value != BALL)]

    def settings(self) -> Settings:
        return {
            "the game": self._game(),
            "the loops": self._loops,
            "the seconds": self.seconds.value,
            **variant_settings(self.optimizations.variant),
        }

    def job(self) -> Job:
        options = {"seconds": self.seconds.value, "loops": self._loops, "optimizations": self.optimizations.variant}
        return partial(trial, **self._game() | options)

    def figures(self, outcome: Trial) -> Plots:
        return trial_plots(outcome, COMPACT_WIDTH)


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
        self.paths = [
            text_field(label, 470, "results/<run-id> folder, or a zip of it", path) for label, path in given.items()
        ]
        super().__init__(row(*self.paths), folder=folder)

    def settings(self) -> Settings:
        return {f"the {path.description}": path_in(path) for path in self.paths}

    def job(self) -> Job:
        first, second = map(path_in, self.paths)
        if not (first and second):
            raise InputError("Give the folders of two runs.")
        return lambda monitor: compare_runs(opened(first), opened(second))
