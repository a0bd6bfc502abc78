"""The panel that times the step loops on the ball task, a Unity build or the Editor."""

import shlex
from collections.abc import Sequence
from functools import partial

from ipywidgets import HTML, Dropdown, FloatText, Text

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike

from ..defaults import AGENTS, TRIAL_ALGORITHM, UNITY_MS
from ..plots import COMPACT_WIDTH, Plots
from ..plots.training import trial_plots
from ..readers.load import load_workload
from ..readers.run_folder import stamps_of
from ..report import paragraph
from ..trials.games import EDITOR
from ..trials.outcome import ROWS, Trial
from ..trials.runner import BALL, counts_in, trial, why_no_stock
from . import algorithm_field, checkbox, field, follow, number_field, path_in, reveal, row, text_field, write
from .controls import OptimizationControls, variant_settings
from .panel import Job, Panel
from .state import Settings

PATH_INPUTS = ("build", "config", "behavior")
GAMES = {"the ball task": BALL, "your build": "build", "the Editor": EDITOR}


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
        # A build's shapes are unknown until it starts.
        self.optimizations.use(ball if self.game.value == BALL else None)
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
            raise InputError(f"The build's arguments {game['env_args']!r} cannot be read: {error}.") from None
        return game | {"env_args": [word.strip("\"'") for word in words]}

    @property
    def _loops(self) -> list[str]:
        ticked = [name for name, box in self.loops.items() if box.value]
        return [name for name in ticked if name != "stock" or not why_no_stock(self.game.value != BALL)]

    def settings(self) -> Settings:
        game = self._game()
        return {
            "the game": game,
            "the config's file": stamps_of(game.get("config")),
            "the loops": self._loops,
            "the seconds": self.seconds.value,
            **variant_settings(self.optimizations.variant),
        }

    def job(self) -> Job:
        options = {"seconds": self.seconds.value, "loops": self._loops, "optimizations": self.optimizations.variant}
        return partial(trial, **self._game() | options)

    def figures(self, outcome: Trial) -> Plots:
        return trial_plots(outcome, COMPACT_WIDTH)
