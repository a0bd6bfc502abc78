"""The port of one player. Unity calls it with a message, and stands still until the reply comes."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.exception import UnityWorkerInUseException
from mlagents_envs.rpc_communicator import RpcCommunicator

from sacnb.link.server import Server
from sacnb.link.sockets import LOOPBACK, listening_addresses

OK = 200
GOODBYE = UnityMessageProto(header={"status": 400}).SerializeToString()
CHECK_SECONDS = 0.25  # a wait is cut this often, to notice a dead player, and Ctrl-C on Windows


def wrapped(unity_input: Any) -> bytes:
    return UnityMessageProto(header={"status": OK}, unity_input=unity_input).SerializeToString()


class Port(RpcCommunicator):
    """It holds the player's message in `request`, and rings `bell`, which several ports may share."""

    def __init__(self, host: str, worker_id: int, base_port: int, timeout: float, check: Callable[[], None]) -> None:
        """`check` is called during a wait, and may raise to end it."""
        self.host, self.check = host, check
        self.request: bytes | None = None
        self.bell: SimpleQueue[None] = SimpleQueue()
        self.replied_at = self.called_at = time.perf_counter()
        super().__init__(worker_id, base_port, timeout)

    def create_server(self) -> None:
        try:
            addresses = listening_addresses(self.host, self.port)
            self.server = Server(addresses, self._take, any_size=self.host == LOOPBACK)
        except OSError:
            raise UnityWorkerInUseException(self.worker_id) from None
        self.is_open = True

    def _take(self, request: bytes) -> None:
        """On the server's thread."""
        self.called_at, self.request = time.perf_counter(), request
        self.bell.put(None)

    def reply(self, message: bytes) -> None:
        self.request, self.replied_at = None, time.perf_counter()
        self.server.reply(message)

    @property
    def silent_seconds(self) -> float:
        """How long the player has been working on its step."""
        return time.perf_counter() - self.replied_at

    def require_life(self, poll_player: Callable[[], None]) -> None:
        self.check()
        if self.request is None:
            poll_player()

    def wait(self, poll_player: Callable[[], None]) -> bytes:
        """Return the next message. `poll_player` raises if the player is lost."""
        while self.request is None:
            try:
                self.bell.get(timeout=CHECK_SECONDS)
            except Empty:
                self.require_life(poll_player)
        return self.request

    def initialize(self, inputs: Any, poll_callback: Any = None) -> Any:
        """Unity says who it is, gets the settings, and then asks for its first command."""
        while True:
            greeting = UnityMessageProto.FromString(self.wait(poll_callback)).unity_output
            if greeting.rl_initialization_output.communication_version:
                break
            self.reply(GOODBYE)  # to an Editor that is still playing for an earlier trainer
        self.reply(wrapped(inputs))
        self.wait(poll_callback)
        return greeting

    def close(self, patience: float = 0) -> None:
        """A player in the middle of a step gets that long to call, and to hear that it should quit."""
        if not self.is_open:
            return
        self.is_open, deadline = False, time.monotonic() + patience
        while self.request is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if self.request is not None:
            self.reply(GOODBYE)
        self.server.close()
