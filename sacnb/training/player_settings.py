"""What a trainer config tells the players: engine settings, arguments and environment parameters."""

from collections.abc import Collection, Mapping
from typing import Any

from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from sacnb.errors import InputError
from sacnb.workloads.config import Behavior, Config, algorithm_for, typed_value
from sacnb.workloads.setting import Setting

INT32 = Setting(int, -(2**31), 2**31 - 1)
ENGINE_SETTINGS = {
    **dict.fromkeys(["width", "height", "quality_level", "target_frame_rate", "capture_frame_rate"], INT32),
    "time_scale": Setting(float, 0),
    "no_graphics": Setting(bool),
}
ENV_SETTINGS = {"num_areas": Setting(int, 1, 2**31 - 1), "timeout_wait": Setting(int, 1)}
PLAYER_KEYS = [*ENGINE_SETTINGS, *ENV_SETTINGS, "env_args", "environment_parameters"]
WORKLOAD_KEYS = ("trainer_type", "hyperparameters", "network_settings", "reward_signals", "max_steps")
# By sampler_type: the channel's method, and its parameters with ML-Agents' defaults.
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "uniform": ("set_uniform_sampler_parameters", {"min_value": 0, "max_value": 1}),
    "gaussian": ("set_gaussian_sampler_parameters", {"mean": 1, "st_dev": 1}),
    "multirangeuniform": ("set_multirangeuniform_sampler_parameters", {"intervals": [[0, 1]]}),
}


def read_options(config: Config, section: str, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Return those of the settings that the config's section gives, checked."""
    return {
        name: setting.checked(name, typed_value(value, setting.kind, name))
        for name, setting in settings.items()
        if (value := config.option(section, name)) is not None
    }


def player_settings(config: Config) -> dict[str, Any]:
    """Return the config's settings for the players, as keywords of `UnityLink`."""
    settings = read_options(config, "engine_settings", ENGINE_SETTINGS)
    settings |= read_options(config, "env_settings", ENV_SETTINGS)
    if "timeout_wait" in settings:
        settings["timeout"] = settings.pop("timeout_wait")
    if arguments := config.option("env_settings", "env_args"):
        if not isinstance(arguments, list):
            raise InputError("env_args must be a list, such as [--level, 2]")
        settings["env_args"] = list(map(str, arguments))
    if parameters := config.document.get("environment_parameters"):
        parameters_channel(parameters, 0)  # a mistake should not cost a launch of Unity
        settings["parameters"] = parameters
    return settings


def _numbers(value: Any) -> Any:
    return list(map(_numbers, value)) if isinstance(value, list) else float(value)


def _send_parameter(channel: EnvironmentParametersChannel, name: str, value: Any, seed: int) -> None:
    if isinstance(value, dict) and "curriculum" in value:
        value = value["curriculum"][0]["value"]
    if not isinstance(value, dict):
        channel.set_float_parameter(name, float(value))
        return
    given = value["sampler_parameters"]
    if value["sampler_type"] == "constant":
        channel.set_float_parameter(name, float(given.get("value", 0)))
        return
    method, defaults = SAMPLERS[value["sampler_type"]]
    arguments = [_numbers(given.get(key, default)) for key, default in defaults.items()]
    own_seed = given.get("seed", -1)
    getattr(channel, method)(name, *arguments, seed if own_seed == -1 else own_seed)


def parameters_channel(parameters: Any, seed: int) -> EnvironmentParametersChannel:
    """Return a channel with a config's `environment_parameters` queued. A curriculum gives its first lesson."""
    channel = EnvironmentParametersChannel()
    name = ""
    try:
        for offset, (name, value) in enumerate(parameters.items()):
            _send_parameter(channel, str(name), value, seed + offset)
    except Exception:  # any shape of YAML may stand here
        raise InputError(f"environment_parameters: {name or 'it'} is not a number, a sampler or a curriculum") from None
    return channel


def unused_keys(config: Config, behaviors: Collection[Behavior], used: Collection[str]) -> list[str]:
    """Return the keys that the config sets, and that neither the workload reads nor `used` names."""
    given: dict[str, Any] = {}
    read = {*used, *WORKLOAD_KEYS, "behaviors", "default_settings"}
    for behavior in behaviors:
        algorithm = algorithm_for(behavior.trainer_type)
        given |= behavior.section | behavior.hyperparameters
        read |= {*algorithm.settings, *behavior.hyperparameters} - {*algorithm.unread_hyperparameters, "loop", "host"}
    for name, value in config.document.items():
        given |= value if name.endswith("_settings") and name not in read and isinstance(value, dict) else {name: value}
    unused = [str(name) for name, value in given.items() if name not in read and (value or value == {})]
    parameters = given.get("environment_parameters")
    if isinstance(parameters, dict) and "environment_parameters" in used and "curriculum" not in used:
        lessons = (value.get("curriculum", ()) for value in parameters.values() if isinstance(value, dict))
        if any(len(curriculum) > 1 for curriculum in lessons):
            unused.append("lessons after the first")
    return unused
