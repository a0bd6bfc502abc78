"""Connect to one Unity player.

mlagents-envs launches the player and does the handshake; this module decodes its steps and encodes the replies. Unity
calls the port with a message and blocks until it gets the reply.
"""

import atexit
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any
from uuid import UUID

from google.protobuf.message import DecodeError
from mlagents_envs import exception as unity
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.rpc_communicator import RpcCommunicator
from mlagents_envs.rpc_utils import steps_from_proto
from mlagents_envs.side_channel import IncomingMessage, SideChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from sacnb.core.errors import describe
from sacnb.core.interrupts import Callback

from .decoder import StepReader, Steps, difference
from .server import Server, logger
from .sockets import EDITOR_IS_GONE, LOOPBACK, is_connected, listening_addresses, pause_notice
from .wire import ActionWriter, UnusualError, outline, step_reply

OK = 200
GOODBYE = UnityMessageProto(header={"status": 400}).SerializeToString()
CHECK_SECONDS = 0.25  # waits wake up this often, to notice a dead player or Ctrl-C on Windows
CHECKED_MESSAGES = 3  # compared with mlagents-envs, per behaviour and kind: decisions, endings and actions
SUSPICIOUS_SILENCE_SECONDS = 1
HOW_TO_START = " It must start on its own (in the Editor, press Play), and its agents' Behavior Type must be Default."
LOST = (
    unity.UnityCommunicationException,
    unity.UnityCommunicatorStoppedException,
    unity.UnityEnvironmentException,
    unity.UnityTimeOutException,
)


def wrapped(unity_input: Any) -> bytes:
    """Serialize a `UnityInputProto` as a message with status 200."""
    return UnityMessageProto(header={"status": OK}, unity_input=unity_input).SerializeToString()


class Port(RpcCommunicator):
    """The gRPC endpoint for one player.

    An incoming message is stored in `request` and signalled on the queue `bell`, which several ports may share.
    """

    def __init__(self, host: str, worker_id: int, base_port: int, timeout: float) -> None:
        self.host = host
        self.request: bytes | None = None
        self.bell: SimpleQueue[None] = SimpleQueue()
        self.replied_at = self.called_at = time.perf_counter()
        super().__init__(worker_id, base_port, timeout)

    def create_server(self) -> None:
        try:
            addresses = listening_addresses(self.host, self.port)
            self.server = Server(addresses, self._take, any_size=self.host == LOOPBACK)
        except OSError:
            raise unity.UnityWorkerInUseException(self.worker_id) from None
        self.is_open = True

    def _take(self, request: bytes) -> None:
        """Store an incoming message and signal it. This runs on the server's thread."""
        self.called_at = time.perf_counter()
        self.request = request
        self.bell.put(None)

    def reply(self, message: bytes) -> None:
        self.request = None
        self.replied_at = time.perf_counter()
        self.server.reply(message)

    def wait(self, poll_player: Callback) -> bytes:
        """Block until the next message and return it. `poll_player` is called periodically, and may raise."""
        while self.request is None:
            try:
                self.bell.get(timeout=CHECK_SECONDS)
            except Empty:
                poll_player()
        return self.request

    def initialize(self, inputs: Any, poll_callback: Any = None) -> Any:
        """Do the handshake: receive Unity's greeting, send the settings, and wait for its first request."""
        while True:
            greeting = UnityMessageProto.FromString(self.wait(poll_callback)).unity_output
            if greeting.rl_initialization_output.communication_version:
                break
            self.reply(GOODBYE)  # to an Editor that is still playing for an earlier trainer
        self.reply(wrapped(inputs))
        self.wait(poll_callback)
        return greeting

    def close(self, patience: float = 0) -> None:
        """Tell the player to quit, and stop the server. Wait up to `patience` seconds for a step in progress."""
        if not self.is_open:
            return
        self.is_open = False
        deadline = time.monotonic() + patience
        while self.request is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if self.request is not None:
            self.reply(GOODBYE)
        self.server.close()


class _UnreadChannel(SideChannel):
    """A side channel that discards its messages."""

    def on_message_received(self, message: IncomingMessage) -> None:
        pass


class _Channels(dict[UUID, SideChannel]):
    """Side channels by id. An unknown id logs one warning, where mlagents-envs logs n(n+1)/2 for n messages."""

    def __contains__(self, channel_id: Any) -> bool:
        if self.get(channel_id) is None:
            logger.warning(f"Unity sends messages on the side channel {channel_id}, and nothing here reads them.")
            self[channel_id] = _UnreadChannel(channel_id)
        return True


class Player(UnityEnvironment):
    """A `UnityEnvironment` whose step is split in two: `answer` sends the actions, and `listen` reads the result.

    Each behaviour's first messages and replies are compared with those of mlagents-envs. After a mismatch, the player
    falls back to mlagents-envs' functions.
    """

    image_layout: str | None = "chw"  # ML-Agents never transposes a shape
    seconds_to_quit = 10.0
    is_trusted = True  # sacnb's codec has agreed with mlagents-envs so far
    is_working = False  # the player has an answer, and its next message is still unread
    is_paused = False  # the Editor is connected, but silent for longer than the timeout
    _shows_connection = False  # the system listed the Editor's connection, so its absence means something
    loss: Exception | None = None  # the error that ended the connection
    working_seconds = 0.0
    steps = 0

    def __init__(self, host: str, check: Callback, on_listening: Callback = lambda: None, **options: Any) -> None:
        """Launch or await the player. `options` go to `UnityEnvironment`; `check` may raise to abort a wait."""
        self._host = host
        self._on_listening = on_listening
        self._check = check
        self._readers: dict[str, StepReader] = {}
        self._writers: dict[str, ActionWriter] = {}
        self._checked: Counter[tuple[str, str]] = Counter()
        try:
            super().__init__(**options)
        except BaseException:
            self._close(0)
            raise
        self._shows_connection = not self._process and is_connected(self.port.port)
        statistics = StatsSideChannel().channel_id  # any game with a StatsRecorder sends on it
        manager = self._side_channel_manager
        manager._side_channels_dict = _Channels({statistics: _UnreadChannel(statistics)} | manager._side_channels_dict)

    def _get_communicator(self, worker_id: int, base_port: int, timeout_wait: float) -> Port:
        self.port = Port(self._host, worker_id, base_port, timeout_wait)
        self._on_listening()
        return self.port

    def _close(self, timeout: float | None = None) -> None:
        atexit.unregister(self._close)
        if not hasattr(self, "port"):
            return
        if timeout is None:
            timeout = 0 if isinstance(self.loss, unity.UnityTimeOutException) else self.seconds_to_quit
        process = self._process
        self.port.close(0 if self.loss else min(timeout, 1))
        super()._close(timeout)
        if process:
            process.wait()  # it may just have been killed

    def _distrust(self, problem: str) -> None:
        """Fall back to mlagents-envs for decoding and encoding, with a warning."""
        self.is_trusted = False
        logger.warning(f"sacnb's fast codec disagrees with ML-Agents on {problem}. Using ML-Agents' slower code.")

    def _is_due_a_check(self, name: str, kind: str) -> bool:
        """Count a message of this behaviour and kind, and return whether to compare it with mlagents-envs."""
        self._checked[name, kind] += 1
        return self._checked[name, kind] <= CHECKED_MESSAGES

    def _update_behavior_specs(self, output: Any) -> None:
        super()._update_behavior_specs(output)
        for brain in output.rl_initialization_output.brain_parameters:
            name = brain.brain_name
            if agents := output.rl_output.agentInfos[name].value:
                self._writers[name] = ActionWriter(name, self._env_specs[name].action_spec)
                self._meet(name, agents[0])

    def _new_reader(self, name: str, first_agent: Any) -> StepReader:
        return StepReader(name, self._env_specs[name], first_agent, self.image_layout)

    def _meet(self, name: str, first_agent: Any) -> None:
        """Create the reader for a new behaviour; fall back to mlagents-envs if that fails."""
        try:
            self._readers[name] = self._new_reader(name, first_agent)
        except Exception as error:
            self._distrust(f"cannot read {name}: {describe(error)}")

    def _stock_steps(self, name: str, agents: Any) -> Steps:
        try:
            return steps_from_proto(agents, self._env_specs[name])
        except Exception:
            if name in self._readers:
                self._readers[name].read_parsed(agents)  # its error names the sensor
            raise

    def _read_with_protobuf(self, data: bytes) -> bytes:
        """Decode a message with mlagents-envs, store its steps, and return its side-channel data."""
        try:
            message = UnityMessageProto.FromString(data)
        except DecodeError as error:
            raise unity.UnityCommunicationException(f"Unity's message is damaged: {error}") from None
        if message.header.status != OK:
            raise unity.UnityCommunicatorStoppedException("Communicator has exited.")
        if message.unity_output.rl_initialization_output.communication_version:  # only a greeting has one
            raise unity.UnityEnvironmentException("Unity was lost, and another Play has begun in its place.")
        self._update_behavior_specs(message.unity_output)
        output = message.unity_output.rl_output
        self._env_state = {name: self._stock_steps(name, output.agentInfos[name].value) for name in self._env_specs}
        return output.side_channel

    def _read_outlined(self, data: bytes) -> bytes:
        """Decode a message with sacnb's readers, store its steps, and return its side-channel data.

        A message that is due a check is also decoded with mlagents-envs, whose result is kept.
        """
        spans, our_side_channel = outline(data)
        ours = {name: reader.read(data, *spans.get(name, (0, 0))) for name, reader in self._readers.items()}
        due = [
            self._is_due_a_check(name, kind)
            for name, (decisions, terminals) in ours.items()
            for kind, steps in (("decisions", decisions), ("endings", terminals))
            if steps
        ]
        if not any(due):
            self._env_state = ours
            return our_side_channel
        side_channel = self._read_with_protobuf(data)
        for name, steps in ours.items():
            if field := difference(steps, self._env_state[name]):
                self._distrust(f"{name}'s {field}")
        if side_channel != our_side_channel:
            self._distrust("the side channels")
        return side_channel

    def _read(self, data: bytes) -> bytes:
        if self.is_trusted:
            # If ML-Agents rejects this message too, the fallback raises the error again.
            with suppress(UnusualError, DecodeError, unity.UnityObservationException):
                return self._read_outlined(data)
        return self._read_with_protobuf(data)

    def _poll_process(self) -> None:
        """Raise if `check` aborts the run, or if the player has died or timed out. Waits call this periodically."""
        self._check()
        port = self.port
        if port.request is not None:
            return
        silent_seconds = time.perf_counter() - port.replied_at
        return_code = self._process.poll() if self._process else None
        # A script may start the player in the background and return 0. Then only the connection shows it is alive.
        is_detached = return_code == 0
        is_suspicious = self.steps and silent_seconds > SUSPICIOUS_SILENCE_SECONDS
        if return_code or (is_detached and is_suspicious and not is_connected(port.port)):
            raise unity.UnityEnvironmentException(self._returncode_to_env_message(return_code) + port.server.problem)
        if self._shows_connection and is_suspicious and not is_connected(port.port):
            raise unity.UnityEnvironmentException(EDITOR_IS_GONE + port.server.problem)
        if silent_seconds < port.timeout_wait:
            return
        if self._process or port.server.problem or not self.steps or not is_connected(port.port):
            advice = port.server.problem or HOW_TO_START
            raise unity.UnityTimeOutException(
                f"Unity gave no answer on port {port.port} for {port.timeout_wait:g} s.{advice}"
            )
        if not self.is_paused:
            self.is_paused = True
            logger.warning(pause_notice(port.timeout_wait))

    def require_life(self) -> None:
        """Raise if the player is lost or `check` aborts the run."""
        try:
            self._poll_process()
        except LOST as error:
            self.loss = error
            raise

    def listen(self) -> dict[str, Steps]:
        """Wait for the player's next message, and return its steps by behaviour."""
        try:
            data = self.port.wait(self._poll_process)
            self.is_working = False
            self._side_channel_manager.process_side_channel_message(self._read(data))
        except LOST as error:
            self.loss = error
            raise
        if not self.is_paused:
            self.working_seconds += self.port.called_at - self.port.replied_at
        self.steps += 1
        self.is_paused = False
        return self._env_state

    def _step_reply(self, actions: dict[str, ActionTuple]) -> bytes:
        """Encode the actions as a reply. The first replies are compared with those of mlagents-envs."""
        if not (self.is_trusted and all(self._writers[name].is_able for name in actions)):
            return wrapped(self._generate_step_input(actions))
        entries = [self._writers[name].write(action) for name, action in actions.items()]
        due = [self._is_due_a_check(name, "actions") for name in actions]
        if not any(due):
            return step_reply(entries, bytes(self._side_channel_manager.generate_side_channel_messages()))
        unity_input = self._generate_step_input(actions)
        ours = step_reply(entries, unity_input.rl_input.side_channel)
        theirs = wrapped(unity_input)
        with suppress(DecodeError):
            if UnityMessageProto.FromString(ours) == UnityMessageProto.FromString(theirs):
                return theirs
        self._distrust("a reply")
        return theirs

    def _send(self, message: bytes) -> None:
        if not self._loaded:
            raise unity.UnityEnvironmentException("No Unity environment is loaded.")
        self.is_working = True
        self._is_first_message = False
        self._env_actions.clear()
        self.port.reply(message)

    def answer(self, given: Mapping[str, ActionTuple]) -> None:
        """Send the actions without waiting for the result. A behaviour missing from `given` gets zeros."""
        actions = {}
        for name, (decisions, _) in self._env_state.items():
            if decisions:
                actions[name] = given.get(name) or self._env_specs[name].action_spec.empty_action(len(decisions))
        self._send(self._step_reply(actions))

    def ask_for_reset(self) -> None:
        self._send(wrapped(self._generate_reset_input()))

    def reset(self) -> None:
        if self.is_working:
            self.listen()
        self.ask_for_reset()
        self.listen()

    def step(self) -> None:
        if self._is_first_message:
            self.ask_for_reset()
        elif not self.is_working:
            self.answer(self._env_actions)
        self.listen()
