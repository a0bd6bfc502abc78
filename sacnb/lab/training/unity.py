"""Connect to a Unity build or the Editor, and read the player's settings from a trainer config.

The settings are the engine settings, the build's arguments and the environment parameters.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from mlagents_envs import exception as unity
from mlagents_envs.env_utils import validate_environment_path
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, user_path
from sacnb.core.interrupts import Callback
from sacnb.core.settings import Setting
from sacnb.unity.decoder import Steps
from sacnb.unity.player import Player
from sacnb.unity.players import MAX_ENVIRONMENTS
from sacnb.unity.sockets import LOOPBACK, check_host, waiting_for_play

from ..defaults import ENGINE_DEFAULTS, UNITY_TIMEOUT
from ..jobs import Monitor, StoppedError, current_monitor
from ..readers.config import Behavior, Config, algorithm_for, typed_value

LAST_PORT = 65_535
INT32 = Setting(int, -(2**31), 2**31 - 1)
LIMITS = dict.fromkeys([*ENGINE_DEFAULTS, "seed"], INT32) | {
    "time_scale": Setting(float, 0),
    "no_graphics": Setting(bool),
    "num_areas": Setting(int, 1, INT32.high),
    "timeout_wait": Setting(int, 1),
    "num_envs": Setting(int, 1, MAX_ENVIRONMENTS),
    "base_port": Setting(int, 1, LAST_PORT),
}
ENGINE_KEYS = [*ENGINE_DEFAULTS, "no_graphics"]
PLAYER_KEYS = [*ENGINE_KEYS, "num_areas", "timeout_wait", "env_args", "environment_parameters", "host"]
WORKLOAD_KEYS = ("trainer_type", "hyperparameters", "network_settings", "reward_signals", "max_steps")
# By sampler_type: the channel's method, and its parameters with ML-Agents' defaults.
SAMPLERS: dict[str, tuple[str, NamedValues]] = {
    "uniform": ("set_uniform_sampler_parameters", {"min_value": 0, "max_value": 1}),
    "gaussian": ("set_gaussian_sampler_parameters", {"mean": 1, "st_dev": 1}),
    "multirangeuniform": ("set_multirangeuniform_sampler_parameters", {"intervals": [[0, 1]]}),
}
OPEN_HOST = 'host="0.0.0.0"'
EACH_RUN = "Each run needs its own press."
SECONDS_TO_QUIT = 5
SECONDS_TO_QUIT_WHEN_STOPPED = 0.5


def checked(options: Mapping[str, Any]) -> NamedValues:
    """Return the players' options; raise if one is past its limits."""
    return {name: LIMITS[name].checked(name, value) for name, value in options.items()}


def read_options(config: Config, section: str, *names: str) -> NamedValues:
    """Return the checked values of those options that the config's section sets."""
    return checked(
        {
            name: typed_value(value, LIMITS[name].kind, name)
            for name in names
            if (value := config.option(section, name)) is not None
        }
    )


def player_settings(config: Config) -> NamedValues:
    """Return the config's settings for the players, as keywords of `UnityLink`."""
    settings = read_options(config, "engine_settings", *ENGINE_KEYS)
    settings |= read_options(config, "env_settings", "num_areas", "timeout_wait")
    if "timeout_wait" in settings:
        settings["timeout"] = settings.pop("timeout_wait")
    if arguments := config.option("env_settings", "env_args"):
        if not isinstance(arguments, list):
            raise InputError("env_args must be a list, such as [--level, 2]")
        settings["env_args"] = list(map(str, arguments))
    if parameters := config.document.get("environment_parameters"):
        parameters_channel(parameters, 0)  # validate before Unity is launched
        settings["parameters"] = parameters
    for behavior in config.sections:
        if (host := behavior.hyperparameters.get("host", LOOPBACK)) != LOOPBACK:
            settings["host"] = host
    return settings


def _numbers(value: Any) -> Any:
    """Convert a value, or nested lists of values, to floats."""
    return list(map(_numbers, value)) if isinstance(value, list) else float(value)


def _send_parameter(channel: EnvironmentParametersChannel, name: str, value: Any, seed: int) -> None:
    """Queue one environment parameter: a number, a sampler, or a curriculum's first lesson."""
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
    sampler_seed = given.get("seed", -1)
    getattr(channel, method)(name, *arguments, seed if sampler_seed == -1 else sampler_seed)


def parameters_channel(parameters: Any, seed: int) -> EnvironmentParametersChannel:
    """Return a channel with a config's `environment_parameters` queued. A curriculum gives its first lesson."""
    channel = EnvironmentParametersChannel()
    name = ""
    try:
        for offset, (name, value) in enumerate(parameters.items()):
            _send_parameter(channel, str(name), value, seed + offset)
    except Exception:  # the YAML may have any structure
        raise InputError(f"environment_parameters: {name or 'it'} is not a number, a sampler or a curriculum") from None
    return channel


def unused_keys(config: Config, behaviors: Collection[Behavior], used: Collection[str]) -> list[str]:
    """Return the keys that the config sets, except those that the workload reads and those in `used`."""
    given: NamedValues = {}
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


class UnityLink(Player):
    """A connection to a Unity build or the Editor, as an `mlagents_envs` environment.

    Image observations are channel-first. The engine settings default to those of `mlagents-learn`.

    Args:
        build: The build to launch. Without one, wait for Play in the Editor.
        port: The base port. The default is ML-Agents' port for a build or for the Editor.
        host: The address to listen on.
        timeout: The seconds to wait for Unity.
        seed: The seed for the environment and its parameter samplers.
        no_graphics: Run the build without rendering.
        image_layout: The layout of Unity's uncompressed images, "chw" or "hwc". The default is to detect it.
        monitor: Receives progress, and can stop a wait for Unity.
        worker_id: An offset for the port. Builds that run at once need different ones.
        env_args: Command-line arguments for the build.
        num_areas: The number of training areas, for scenes that replicate them.
        parameters: A config's `environment_parameters`.
        on_listening: Called once the port is open. The default tells the monitor, for the Editor to press Play.
        engine_settings: `width`, `height`, `time_scale`, `quality_level`, `target_frame_rate` and `capture_frame_rate`.

    Example:
        with contextlib.closing(sacnb.UnityLink("builds/3DBall", no_graphics=True)) as env:
            print(sacnb.train(env, sacnb.load_workload("3DBall"), steps=5000))
    """

    def __init__(
        self,
        build: PathLike | None = None,
        *,
        port: int | None = None,
        host: str = "localhost",
        timeout: float = UNITY_TIMEOUT,
        seed: int = 0,
        no_graphics: bool = False,
        image_layout: str | None = None,
        monitor: Monitor | None = None,
        worker_id: int = 0,
        env_args: Sequence[str] = (),
        num_areas: int = 1,
        parameters: Mapping[str, Any] | None = None,
        on_listening: Callback | None = None,
        **engine_settings: float,
    ) -> None:
        build = user_path(build) if build else None
        if build and not validate_environment_path(str(build)):
            raise InputError(f"{build}: there is no Unity build here")
        if port is not None and not 0 < port + worker_id <= LAST_PORT:
            raise InputError(f"a port is a number from 1 to 65535, not {port + worker_id}")
        if unknown := engine_settings.keys() - ENGINE_DEFAULTS:
            raise InputError(f"UnityLink has no option {min(unknown)!r}")
        check_host(host)
        self._monitor = monitor or current_monitor()
        self.image_layout = image_layout
        engine = EngineConfigurationChannel()
        engine.set_configuration_parameters(**ENGINE_DEFAULTS | checked(engine_settings))
        prompt = f"Starting {build}" if build else f"{waiting_for_play(host, OPEN_HOST)} {EACH_RUN}"
        try:
            super().__init__(
                host,
                self._raise_if_stopped,
                on_listening or partial(self._monitor.report, 0, prompt),
                file_name=build and str(build),
                worker_id=worker_id,
                base_port=port,
                seed=seed,
                no_graphics=no_graphics,
                timeout_wait=timeout,
                additional_args=list(env_args),
                side_channels=[engine, parameters_channel(parameters or {}, seed)],
                num_areas=num_areas,
            )
        except unity.UnityWorkerInUseException:
            raise InputError(
                f"port {self._port} on {host} is busy or unusable: end the other trainer, or choose another port"
            ) from None
        except unity.UnityException as error:
            advice = f"check that {build} starts" if build else "press Play in the Editor while sacnb waits"
            raise InputError(f"no Unity connected on port {self._port}: {advice}. ({error})") from None

    def _raise_if_stopped(self) -> None:
        if self._monitor.stopped:
            raise StoppedError

    def _close(self, timeout: float | None = None) -> None:
        self.seconds_to_quit = SECONDS_TO_QUIT_WHEN_STOPPED if self._monitor.stopped else SECONDS_TO_QUIT
        super()._close(timeout)

    def _meet(self, name: str, first_agent: Any) -> None:
        """Create a new behaviour's reader, and adopt its channel-first spec."""
        self._readers[name] = self._new_reader(name, first_agent)
        self._env_specs[name] = self._readers[name].spec

    def _stock_steps(self, name: str, agents: Any) -> Steps:
        """Convert parsed agent records to steps, using sacnb's reader if there are images.

        mlagents-envs reads only the image layout of its release.
        """
        if any(len(sensor.shape) == 3 for sensor in self._env_specs[name].observation_specs):
            return self._readers[name].read_parsed(agents)
        return super()._stock_steps(name, agents)
