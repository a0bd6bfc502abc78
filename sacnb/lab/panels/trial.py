"""The panel that times the step loop, on the ball task or on the user's build."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike

from ..export import report_page
from ..plots import COMPACT_WIDTH, Plot
from ..plots.training import trial_plots
from ..readers.load import load_workload
from ..report import paragraph
from ..timing.result import csv_text
from ..trials.outcome import ROWS, Trial
from ..trials.runner import BALL, counts_in, trial, why_no_stock
from .controls import OptimizationControls, variant_settings
from .fields import algorithm_field, column, field, path_in, reveal, row, text_field, write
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

    name = "trial"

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
        self.game = field(widgets.Dropdown, "Play", 160, options=GAMES, value=bool(build))
        self.unity_ms = field(widgets.FloatText, "Unity's ms a step", 190, value=unity_ms)
        self.agents = field(widgets.IntText, "agents", 120, value=agents)
        self.algorithm = algorithm_field(trainer_type)
        self.build = text_field("build", 330, "path of the Unity build", build)
        self.config = text_field("config", 330, "its trainer YAML", config)
        self.no_graphics = field(widgets.Checkbox, "no graphics", 110, indent=False)
        self.behavior = text_field("behaviour", 330, "if there are several, and ML-Agents is absent")
        self.env_args = text_field("its arguments", 330, "as after --env-args")
        counts = [num_envs] if isinstance(num_envs, int) else num_envs
        self.players = field(widgets.Text, "players", 130, value=", ".join(map(str, counts)), placeholder="1, 2, 4")
        self.seconds = field(widgets.FloatText, "seconds each", 160, value=seconds)
        self.loops = {name: field(widgets.Checkbox, f"{name} loop", 120, value=True, indent=False) for name in ROWS[1:]}
        self.stock_note = widgets.HTML()
        self._stock_refusals = {has_build: why_no_stock(has_build) for has_build in GAMES.values()}
        self.optimizations = OptimizationControls(None)
        self.optimizations.toggles["fast"].box.value = True
        for source in (self.game, self.algorithm):
            source.observe(lambda _: self._follow_game(), "value")
        self._follow_game()
        scene = row(self.game, *self._of_the_ball, *self._of_a_build, self.players, self.seconds)
        super().__init__(scene, row(*self.loops.values(), self.stock_note), self.optimizations, folder=folder)

    @property
    def _of_the_ball(self) -> list[widgets.Widget]:
        return [self.unity_ms, self.agents, self.algorithm]

    @property
    def _of_a_build(self) -> list[widgets.Widget]:
        return [self.build, self.config, self.no_graphics, self.behavior, self.env_args]

    def _follow_game(self) -> None:
        """Check the optimizations against the chosen game. A build's shapes are unknown until it starts."""
        self.optimizations.use(None if self.game.value else load_workload("3DBall", trainer_type=self.algorithm.value))

    def arranged(self, *controls: widgets.Widget) -> list[widgets.Widget]:
        scene, loops, optimizations = controls
        choices = column(loops, optimizations, flex="1 1 370px", margin="0 12px 0 0")
        live = column(self.actions, self.message, self.answer, self.downloads, self.pictures, flex="9 1 400px")
        both = row(choices, live)
        both.layout.align_items = "flex-start"
        return [scene, both, self.reading, self.footnotes]

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        for widget in self._of_the_ball + self._of_a_build:
            reveal(widget, (widget in self._of_a_build) == self.game.value)
        refusal = self._stock_refusals[self.game.value]
        reveal(self.loops["stock"], not refusal)
        write(self.stock_note, paragraph(refusal and f"No stock loop: {refusal}.", "quiet"))

    def _game(self) -> dict[str, Any]:
        """Return the arguments of `trial` that describe the chosen game."""
        if not self.game.value:
            ball = {"unity_ms": self.unity_ms.value, "agents": self.agents.value, "trainer_type": self.algorithm.value}
            return {"build": BALL, **ball}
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
        return [name for name in ticked if name != "stock" or not self._stock_refusals[self.game.value]]

    def settings(self) -> Settings:
        extent = {"the players": counts_in(self.players.value), "the seconds": self.seconds.value}
        return {
            "the game": self._game(),
            "the loops": self._loops,
            **extent,
            **variant_settings([self.optimizations.variant]),
        }

    def job(self) -> Job:
        options = self._game()
        options |= {"num_envs": counts_in(self.players.value), "seconds": self.seconds.value}
        options |= {"loops": self._loops, "optimizations": self.optimizations.variant}
        return lambda monitor: trial(monitor=monitor, **options)

    def is_empty(self, outcome: Trial) -> bool:
        return not outcome.points

    def figures(self, outcome: Trial) -> Mapping[str, Plot]:
        return trial_plots(outcome, COMPACT_WIDTH)

    def files(self, outcome: Trial) -> Mapping[str, bytes]:
        return {
            "trial.csv": csv_text(outcome.csv_rows()).encode("utf-8-sig"),
            "trial.json": outcome.to_json().encode(),
            "report.html": report_page(outcome).encode(),
            "repeat.py": outcome.repeat_code().encode(),
        }
