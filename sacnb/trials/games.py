"""What a trial plays: the user's build with their config, or the ball task."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mlagents_envs.env_utils import validate_environment_path

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, starting_point, user_path
from sacnb.link.player import Player
from sacnb.training.ball import NAME
from sacnb.training.ball_player import BallPlayer, check_scene
from sacnb.training.unity import UnityLink
from sacnb.workloads.config import Config, read_config, typed_value
from sacnb.workloads.description import description_of, trained_by
from sacnb.workloads.load import load_workload, shapes_of
from sacnb.workloads.setting import Setting
from sacnb.workloads.workload import Workload

# What `mlagents-learn` reads from a config that decides how fast a player is, by section.
WHOLE = Setting(int, -1, 2**16)
PLAYER_SETTINGS = {
    "engine_settings": {
        **dict.fromkeys(["width", "height", "quality_level", "target_frame_rate", "capture_frame_rate"], WHOLE),
        "time_scale": Setting(float, 1e-3, 1e6),
        "no_graphics": Setting(bool),
    },
    "env_settings": {"num_areas": Setting(int, 1, 2**16), "timeout_wait": Setting(int, 1, 10**6)},
}


def quoted(word: str, is_windows: bool = os.name == "nt") -> str:
    """Double quotes suit both of Windows' shells. Only PowerShell's single ones keep every character as it is."""
    if not is_windows:
        return shlex.quote(word)
    if re.fullmatch(r"[\w.:\\/=-]+", word):
        return word
    return "'" + word.replace("'", "''") + "'" if re.search(r'[$`%!"]|\\$', word) else f'"{word}"'


@dataclass
class BallGame:
    unity_ms: float
    agents: int
    trainer_type: str

    def __post_init__(self) -> None:
        check_scene(self.unity_ms, self.agents)
        description_of(self.trainer_type)

    def __str__(self) -> str:
        title = description_of(self.trainer_type).title
        return (
            f"The ball task with 3DBall's {title} settings, {self.agents} agents a player, {self.unity_ms:g} ms a step"
        )

    @property
    def trainer_types(self) -> list[str]:
        return [self.trainer_type]

    def player(self, first_port: int, number: int) -> Player:
        return BallPlayer(self.unity_ms, self.agents, seed=number, port=first_port + number)

    def workload(self, specs: dict[str, Any]) -> Workload:
        return load_workload("3DBall", trainer_type=self.trainer_type, name=NAME)


@dataclass
class BuildGame:
    build: str
    config_path: str
    behavior: str | None
    flags: dict[str, Any]  # settings of the player that win over the config's
    env_args: Sequence[str]
    config: Config = field(init=False)
    settings: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.build = str(user_path(self.build))
        if not validate_environment_path(self.build):
            raise InputError(f"{self.build}: there is no Unity build here{starting_point(self.build)}")
        self.config = read_config(self.config_path)
        with blaming(self.config_path):
            if self.behavior or not self.trainer_types:
                self.config.choose(self.behavior or next(iter(self.config.behaviors), None))  # it says why not
            self.settings = {
                name: setting.checked(name, typed_value(value, setting.kind, name))
                for section, settings in PLAYER_SETTINGS.items()
                for name, setting in settings.items()
                if (value := self.config.option(section, name)) is not None
            }
        known = PLAYER_SETTINGS["engine_settings"] | PLAYER_SETTINGS["env_settings"]
        self.settings |= {name: known[name].checked(name, value) for name, value in self.flags.items()}

    def __str__(self) -> str:
        return f"{self.build} with {self.config_path}"

    @property
    def trainer_types(self) -> list[str]:
        """Those in the config that sacnb has."""
        algorithms = (trained_by(each.trainer_type) for each in self.config.behaviors.values() or self.config.sections)
        return list(dict.fromkeys(algorithm.name for algorithm in algorithms if algorithm))

    def player(self, first_port: int, number: int) -> Player:
        settings = dict(self.settings)
        timeout = settings.pop("timeout_wait", 60)
        env_args = list(map(str, self.env_args or self.config.option("env_settings", "env_args") or ()))
        return UnityLink(
            self.build, port=first_port, worker_id=number, seed=number, timeout=timeout, env_args=env_args, **settings
        )

    def workload(self, specs: dict[str, Any]) -> Workload:
        """`specs` are the player's, by behaviour."""
        if not self.behavior and len(specs) != 1:
            raise InputError(f"choose one of the build's behaviours (--behavior): {', '.join(specs) or 'it has none'}")
        name = self.behavior or next(iter(specs))
        if name not in specs:
            raise InputError(f"the build has no behaviour {name!r}; it has {', '.join(specs)}")
        return load_workload(config=self.config_path, behavior=name, **shapes_of(specs[name]))

    def learn_words(self, config: PathLike, num_envs: int, *more: str) -> list[str]:
        """What follows `mlagents-learn`."""
        words = [str(config), "--env", self.build, "--num-envs", str(num_envs), *more]
        for name, value in self.flags.items():
            flag = "--" + name.replace("_", "-")
            words += [flag] if value is True else [flag, f"{value:g}"]
        return [*words, "--env-args", *self.env_args] if self.env_args else words


Game = BallGame | BuildGame
