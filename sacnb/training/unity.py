"""The kit's player: it listens on loopback, takes images in either layout, and stops when its job does."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlagents_envs import exception as unity
from mlagents_envs.env_utils import validate_environment_path
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

from sacnb.errors import InputError
from sacnb.files import PathLike, user_path
from sacnb.link.player import Player
from sacnb.link.records import Steps
from sacnb.link.sockets import check_host, waiting_for_play
from sacnb.measure.monitor import Monitor, StoppedError
from sacnb.measure.turns import current_monitor
from sacnb.training.player_settings import INT32, parameters_channel

OPEN_HOST, EACH_RUN = 'host="0.0.0.0"', "Each run needs its own press."
SECONDS_TO_QUIT, SECONDS_TO_QUIT_WHEN_STOPPED = 5, 0.5


class UnityLink(Player):
    """Launches `build`, or without one waits for Play in the Editor. Observations come out channel-first.

    Each of several builds needs a `worker_id` of its own, which is added to the port.
    The engine's defaults are those of `mlagents-learn`. `parameters` are a config's `environment_parameters`.
    """

    def __init__(
        self,
        build: PathLike | None = None,
        *,
        port: int | None = None,
        host: str = "localhost",
        timeout: float = 60,
        seed: int = 0,
        no_graphics: bool = False,
        time_scale: float = 20,
        image_layout: str | None = None,
        monitor: Monitor | None = None,
        width: int = 84,
        height: int = 84,
        worker_id: int = 0,
        env_args: Sequence[str] = (),
        num_areas: int = 1,
        quality_level: int = 5,
        target_frame_rate: int = -1,
        capture_frame_rate: int = 60,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        build = build and user_path(build)
        if build and not validate_environment_path(str(build)):
            raise InputError(f"{build}: there is no Unity build here")
        if port is not None and not 0 < port + worker_id < 2**16:
            raise InputError(f"a port is a number from 1 to 65535, not {port + worker_id}")
        for name, value in (("width", width), ("height", height)):
            INT32.checked(name, value)
        check_host(host)
        self._monitor, self.image_layout = monitor or current_monitor(), image_layout
        engine = EngineConfigurationChannel()
        engine.set_configuration_parameters(
            width, height, quality_level, time_scale, target_frame_rate, capture_frame_rate
        )
        options: dict[str, Any] = {"base_port": port, "seed": seed, "no_graphics": no_graphics, "timeout_wait": timeout}
        options |= {"file_name": str(build) if build else None, "worker_id": worker_id}
        options["side_channels"] = [engine, parameters_channel(parameters or {}, seed)]
        options |= {"additional_args": list(env_args), "num_areas": num_areas}
        self._monitor.report(0, f"Starting {build}" if build else f"{waiting_for_play(host, OPEN_HOST)} {EACH_RUN}")
        try:
            super().__init__(host, self._raise_if_stopped, **options)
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
        self._readers[name] = self._new_reader(name, first_agent)
        self._env_specs[name] = self._readers[name].spec

    def _stock_steps(self, name: str, agents: Any) -> Steps:
        """mlagents-envs reads only the image layout of its own release."""
        if any(len(sensor.shape) == 3 for sensor in self._env_specs[name].observation_specs):
            return self._readers[name].read_parsed(agents)
        return super()._stock_steps(name, agents)
