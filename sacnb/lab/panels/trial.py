"""The panel that times the step loop, on the ball task or on the user's build."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ipywidgets import HTML, Checkbox, Dropdown, FloatText, IntText, Text, Widget

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike

from ..plots import COMPACT_WIDTH, Plot
from ..plots.training import trial_plots
from ..readers.load import load_workload
from ..report import paragraph
from ..trials.outcome import ROWS, Trial
from ..trials.runner import counts_in, trial, why_no_stock
from .controls import OptimizationControls, variant_settings
from .fields import algorithm_field, field, follow, path_in, reveal, row, text_field, write
from .panel import Job, Panel
from .state import PanelState, Settings

GAMES = {"the ball task": False, "your build": True}


class LoopPanel(Panel):
    """A panel for `trial`: it times the step loops on the ball task or on a Unity build.

    Args:
        build: The path of a Unity build. Without one, the panel uses the ball task.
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
        unity_ms: float = 4,
        agents: int = 12,
        trainer_type: str = "ppo",
        folder: PathLike = "exports",
    ) -> None:
        self.game = field(Dropdown, "Play", 160, options=GAMES, value=bool(build))
        self.unity_ms = field(FloatText, "Unity's ms a step", 190, value=unity_ms)
        self.agents = field(IntText, "agents", 120, value=agents)
        self.algorithm = algorithm_field(trainer_type)
        self.build = text_field("build", 330, "path of the Unity build", build)
        self.config = text_field("config", 330, "its trainer YAML", config)
        self.no_graphics = field(Checkbox, "no graphics", 110, indent=False)
        self.behavior = text_field("behaviour", 330, "if there are several, and ML-Agents is absent")
        self.env_args = text_field("its arguments", 330, "as after --env-args")
        self.players = field(
            Text, "players", 130, value=", ".join(map(str, counts_in(num_envs))), placeholder="1, 2, 4"
        )
        self.seconds = field(FloatText, "seconds each", 160, value=seconds)
        self.loops = {name: field(Checkbox, f"{name} loop", 120, value=True, indent=False) for name in ROWS[1:]}
        self.stock_note = HTML()
        self.optimizations = OptimizationControls(None)
        self.optimizations.toggles["fast"].box.value = True
        for source in (self.game, self.algorithm):
            follow(source, self._follow_game)
        self._follow_game()
        self._of_the_ball = [self.unity_ms, self.agents, self.algorithm]
        self._of_a_build = [self.build, self.config, self.no_graphics, self.behavior, self.env_args]
        scene = row(self.game, *self._of_the_ball, *self._of_a_build, self.players, self.seconds)
        super().__init__(scene, row(*self.loops.values(), self.stock_note), self.optimizations, folder=folder)

    def _follow_game(self) -> None:
        """Check the optimizations against the chosen game. A build's shapes are unknown until it starts."""
        self.optimizations.use(None if self.game.value else load_workload("3DBall", trainer_type=self.algorithm.value))

    def arranged(self, *controls: Widget) -> list[Widget]:
        scene, *choices = controls
        return [scene, self.beside_outcome(*choices), self.reading, self.footnotes]

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        for widget in self._of_the_ball + self._of_a_build:
            reveal(widget, (widget in self._of_a_build) == self.game.value)
        refusal = why_no_stock(self.game.value)
        reveal(self.loops["stock"], not refusal)
        write(self.stock_note, paragraph(refusal and f"No stock loop: {refusal}.", "quiet"))

    def _game(self) -> dict[str, Any]:
        """Return the arguments of `trial` that describe the chosen game."""
        if not self.game.value:
            return {"unity_ms": self.unity_ms.value, "agents": self.agents.value, "trainer_type": self.algorithm.value}
        build = path_in(self.build)
        config = path_in(self.config)
        if not (build and config):
            raise InputError("Give the paths of your build and of its trainer config.")
        try:
            words = [word.strip("\"'") for word in shlex.split(self.env_args.value, posix=False)]  # keeps backslashes
        except ValueError as error:
            raise InputError(f"The build's arguments cannot be read: {error}.") from None
        options = {"no_graphics": self.no_graphics.value, "behavior": path_in(self.behavior), "env_args": words}
        return {"build": build, "config": config, **options}

    @property
    def _loops(self) -> list[str]:
        ticked = [name for name, box in self.loops.items() if box.value]
        return [name for name in ticked if name != "stock" or not why_no_stock(self.game.value)]

    def settings(self) -> Settings:
        return {
            "the game": self._game(),
            "the loops": self._loops,
            "the players": counts_in(self.players.value),
            "the seconds": self.seconds.value,
            **variant_settings([self.optimizations.variant]),
        }

    def job(self) -> Job:
        extent = {"num_envs": counts_in(self.players.value), "seconds": self.seconds.value, "loops": self._loops}
        return partial(trial, **self._game() | extent, optimizations=self.optimizations.variant)

    def figures(self, outcome: Trial) -> Mapping[str, Plot]:
        return trial_plots(outcome, COMPACT_WIDTH)
