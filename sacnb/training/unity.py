"""A link to a Unity build or the Editor that listens on loopback, and takes images in either layout."""

import atexit
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
from mlagents_envs import exception as unity
from mlagents_envs.base_env import BehaviorSpec
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import add_UnityToExternalProtoServicer_to_server
from mlagents_envs.env_utils import validate_environment_path
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.rpc_communicator import RpcCommunicator, UnityToExternalServicerImplementation
from mlagents_envs.rpc_utils import steps_from_proto
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.measure.monitor import Monitor, StoppedError
from sacnb.measure.turns import current_monitor
from sacnb.workloads.observations import ObservationReader

SECONDS_TO_QUIT, SECONDS_TO_QUIT_WHEN_STOPPED = 5, 0.5
ENGINE_DEFAULTS = {"quality_level": 5, "target_frame_rate": -1, "capture_frame_rate": 60}  # as in mlagents-learn

vars(np).setdefault("bool", np.bool_)  # mlagents-envs 0.28 uses this name, which numpy 1.24 to 1.26 lack


class _Communicator(RpcCommunicator):
    """mlagents-envs would listen on every interface, with no authentication."""

    def __init__(self, host: str, port: int, timeout: float, monitor: Monitor) -> None:
        self.host, self.monitor = host, monitor
        super().__init__(0, port, timeout)

    def create_server(self) -> None:
        self.server = grpc.server(
            ThreadPoolExecutor(4), options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)]
        )
        self.unity_to_external = UnityToExternalServicerImplementation()
        add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
        with suppress(RuntimeError, unity.UnityWorkerInUseException):
            self.check_port(self.port)
            self.is_open = bool(self.server.add_insecure_port(f"{self.host}:{self.port}"))
        if not self.is_open:
            raise InputError(
                f"port {self.port} on {self.host} is busy or unusable: end the other trainer, or choose another port"
            )
        self.server.start()

    def poll_for_timeout(self, poll_callback: Any = None) -> None:
        deadline = time.monotonic() + self.timeout_wait
        while not self.unity_to_external.parent_conn.poll(0.2):
            if self.monitor.stopped:
                raise StoppedError
            if poll_callback:
                poll_callback()
            if time.monotonic() > deadline:
                raise unity.UnityTimeOutException(f"Unity gave no answer for {self.timeout_wait:g} s")


class UnityLink(UnityEnvironment):
    """Launches `build`, or without one waits for Play in the Editor. Observations come out channel-first."""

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
    ) -> None:
        if build and not validate_environment_path(str(build)):
            raise InputError(f"{build}: there is no Unity build here")
        if port is not None and not 0 < port < 2**16:
            raise InputError(f"a port is a number from 1 to 65535, not {port}")
        if not (0 < width < 2**16 and 0 < height < 2**16):
            raise InputError(f"a window's width and height are from 1 to 65535 pixels, not {width} and {height}")
        self._host, self._monitor, self._layout = host, monitor or current_monitor(), image_layout
        self._readers: dict[str, list[ObservationReader]] = {}
        engine = EngineConfigurationChannel()
        engine.set_configuration_parameters(width, height, time_scale=time_scale, **ENGINE_DEFAULTS)
        options = {"base_port": port, "seed": seed, "no_graphics": no_graphics, "timeout_wait": timeout}
        self._monitor.report(0, f"Starting {build}" if build else "Waiting for the Unity Editor: press Play there")
        try:
            super().__init__(str(build) if build else None, side_channels=[engine], **options)
        except BaseException as error:
            self._close(0)
            if not isinstance(error, unity.UnityException):
                raise
            advice = "press Play in the Editor while sacnb waits" if not build else f"check that {build} starts"
            raise InputError(
                f"no Unity connected on port {self._port} ({error}): {advice}, and that Behavior Type is Default"
            ) from None

    def _get_communicator(self, worker_id: int, base_port: int, timeout_wait: float) -> _Communicator:
        return _Communicator(self._host, base_port, timeout_wait, self._monitor)

    def _close(self, timeout: float | None = None) -> None:
        atexit.unregister(self._close)
        if hasattr(self, "_communicator"):
            patience = SECONDS_TO_QUIT_WHEN_STOPPED if self._monitor.stopped else SECONDS_TO_QUIT
            super()._close(patience if timeout is None else timeout)

    def _update_behavior_specs(self, output: Any) -> None:
        super()._update_behavior_specs(output)
        for brain in output.rl_initialization_output.brain_parameters:
            for agent in output.rl_output.agentInfos[name := brain.brain_name].value[:1]:
                self._readers[name] = [ObservationReader(message, self._layout) for message in agent.observations]
                sensors, actions = self._env_specs[name]
                shaped = zip(sensors, self._readers[name], strict=True)
                self._env_specs[name] = BehaviorSpec(
                    [own._replace(shape=reader.shape) for own, reader in shaped], actions
                )

    def _update_state(self, output: Any) -> None:
        """mlagents-envs reads only the image layout of its own release, so observations are decoded here."""
        for name, spec in self._env_specs.items():
            agents = output.agentInfos[name].value
            self._env_state[name] = both = steps_from_proto(agents, BehaviorSpec([], spec.action_spec))
            for steps, done in zip(both, (False, True), strict=True):
                own = [agent for agent in agents if agent.done == done]
                try:
                    steps.obs = [
                        np.array([reader.read(agent.observations[index]) for agent in own], np.float32).reshape(
                            len(own), *reader.shape
                        )
                        for index, reader in enumerate(self._readers[name])
                    ]
                except InputError as error:
                    raise unity.UnityObservationException(str(error)) from None
        self._side_channel_manager.process_side_channel_message(output.side_channel)
