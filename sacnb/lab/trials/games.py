"""The games that a trial can run: the user's build or the Editor with a config, or the ball task."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from mlagents_envs.env_utils import validate_environment_path

from sacnb.core.aliases import NamedValues
from sacnb.core.description import Description, description_of, trained_by
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, starting_point, user_path
from sacnb.core.workload import Workload
from sacnb.optimizations.catalogue import run_imports
from sacnb.optimizations.variants import variant_name
from sacnb.unity.player import Player
from sacnb.unity.sockets import EDITOR_PORT, HOST_KEY, LOOPBACK, PRESS_PLAY, free_port, waiting_for_play

from ..readers.config import Behavior, read_config
from ..readers.load import load_workload
from ..training.ball import NAME
from ..training.ball_player import BallPlayer, check_scene
from ..training.train import choose_behavior
from ..training.unity import UnityLink, checked, player_settings
from ..usage import flag_of

EDITOR = "editor"
PLAY_SECONDS = 600
SECOND_PLAY_SECONDS = 60  # the trial is complete without the row that needs it
Trained = dict[str, tuple[Description, str]]  # the algorithm and the variant, by behaviour


def quoted(word: str, is_windows: bool = os.name == "nt") -> str:
    """Quote a word for the user's shell.

    On Windows, double quotes work in both cmd and PowerShell. A word with characters that they would not protect
    gets PowerShell's single quotes.
    """
    if not is_windows:
        return shlex.quote(word)
    if re.fullmatch(r"[\w.:\\/=-]+", word):
        return word
    return "'" + word.replace("'", "''") + "'" if re.search(r'[$`%!"]|\\$', word) else f'"{word}"'


class _Launched:
    """What all games share: where their players connect."""

    is_editor = False
    host = LOOPBACK
    base_port: int | None = None

    def first_port(self, count: int) -> int:
        return EDITOR_PORT if self.is_editor else self.base_port or free_port(count)

    def awaited(self, rows: Sequence[str]) -> str:
        """Return the prompt to press Play in the Editor for these rows."""
        if "stock" in rows:
            purpose = "for ML-Agents' own row. The others stand without it."
            return f"{PRESS_PLAY} again within {SECOND_PLAY_SECONDS} s, {purpose}"
        return waiting_for_play(self.host, HOST_KEY)


@dataclass
class BallGame(_Launched):
    """The ball task with 3DBall's settings, which needs no Unity."""

    unity_ms: float
    agents: int
    trainer_type: str
    variant: str | None = None

    def __post_init__(self) -> None:
        check_scene(self.unity_ms, self.agents)

    def __str__(self) -> str:
        padding = f"each step padded to {self.unity_ms:g} ms" if self.unity_ms else "steps without padding"
        algorithm = description_of(self.trainer_type).title
        return f"The ball task with 3DBall's {algorithm} settings, {self.agents} agents a player, {padding}"

    @property
    def trained(self) -> Trained:
        return {NAME: (description_of(self.trainer_type), self.variant or "fast")}

    def player(self, first_port: int, number: int) -> Player:
        return BallPlayer(self.unity_ms, self.agents, seed=number, port=first_port + number)

    def workload(self, player: Player) -> tuple[Workload, str]:
        return load_workload("3DBall", trainer_type=self.trainer_type, name=NAME), self.variant or "fast"


@dataclass
class BuildGame(_Launched):
    """A Unity build or the Editor, with a trainer config. Creating one validates both and runs the config's imports."""

    build: str
    config_path: str
    behavior: str | None
    flags: NamedValues  # player settings that override the config's
    env_args: Sequence[str]
    variant: str | None = None  # overrides every behaviour's optimizations

    def __post_init__(self) -> None:
        self.is_editor = self.build == EDITOR
        self.build = str(user_path(self.build))
        self.config_path = str(user_path(self.config_path))  # mlagents-learn would not expand a ~
        if not (self.is_editor or validate_environment_path(self.build)):
            raise InputError(f"{self.build}: there is no Unity build here{starting_point(self.build)}")
        self.config = read_config(self.config_path)
        for behavior in self.config.sections:
            run_imports(behavior.imports(self.config_path))
        with prefix_errors(self.config_path):
            if self.behavior or not self.trained:
                self.config.choose(self.behavior or next(iter(self.config.behaviors), None))  # raises with the reason
            self.settings = player_settings(self.config)  # keywords of `UnityLink`
        self.settings |= checked(self.flags)
        self.host = self.settings.get("host", LOOPBACK)
        if self.is_editor:
            self.settings["timeout"] = PLAY_SECONDS
        if self.env_args:
            self.settings["env_args"] = list(self.env_args)

    def __str__(self) -> str:
        titles = " and ".join(sorted({algorithm.title for algorithm, _ in self.trained.values()}))
        return f"{'The Editor' if self.is_editor else self.build} with {self.config_path} ({titles})"

    def variant_of(self, behavior: Behavior) -> str:
        return self.variant or variant_name(behavior.optimizations)

    @property
    def trained(self) -> Trained:
        """The algorithm and variant of each behaviour that sacnb has a trainer for, by name."""
        behaviors = self.config.behaviors or {"default_settings": self.config.sections[0]}
        return {
            name: (algorithm, self.variant_of(behavior))
            for name, behavior in behaviors.items()
            if (algorithm := trained_by(behavior.trainer_type))
        }

    def player(self, first_port: int, number: int) -> Player:
        return UnityLink(
            None if self.is_editor else self.build, port=first_port, worker_id=number, seed=number, **self.settings
        )

    def workload(self, player: Player) -> tuple[Workload, str]:
        """Return the chosen behaviour's workload, with the player's shapes, and its variant."""
        name, spec = choose_behavior(player, self.behavior)
        workload = load_workload(config=self.config_path, behavior=name, spec=spec)
        return workload, self.variant_of(self.config.choose(name)[1])

    def learn_words(self, config: PathLike, num_envs: int, *more: str) -> list[str]:
        """Return the command-line arguments for `mlagents-learn`."""
        players = [] if self.is_editor else ["--env", self.build, "--num-envs", str(num_envs)]
        words = [str(config), *players, *more]
        for name, value in self.flags.items():
            words += [flag_of(name)] if value is True else [flag_of(name), f"{value:g}"]
        return [*words, "--env-args", *self.env_args] if self.env_args else words


Game = BallGame | BuildGame
