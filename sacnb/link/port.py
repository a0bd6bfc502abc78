"""The port of one player. Unity calls it with a message, and stands still until the reply comes."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.exception import UnityTimeOutException, UnityWorkerInUseException
from mlagents_envs.rpc_communicator import RpcCommunicator

from sacnb.link.server import Server

EVERY_INTERFACE = "[::]"
OK, GOODBYE = 200, 400
CHECK_SECONDS = 0.25  # a wait is cut this often, to notice a dead player, and Ctrl-C on Windows


def free_port(count: int = 1) -> int:
    """The first of that many free ports in a row."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe, suppress(OSError, OverflowError):
            first = probe.getsockname()[1]
            for port in range(first + 1, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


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
        self.check_port(self.port)
        try:
            self.server = Server(f"{self.host}:{self.port}", self._take, any_size=self.host != EVERY_INTERFACE)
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

    def require_life(self, poll_process: Callable[[], None]) -> None:
        self.check()
        if self.request is None:
            poll_process()
            if time.perf_counter() > self.replied_at + self.timeout_wait:
                raise UnityTimeOutException(
                    f"Unity gave no answer on port {self.port} for {self.timeout_wait:g} s. It must start on its own "
                    "(in the Editor, press Play), and its agents' Behavior Type must be Default."
                )

    def wait(self, poll_process: Callable[[], None]) -> bytes:
        while self.request is None:
            try:
                self.bell.get(timeout=CHECK_SECONDS)
            except Empty:
                self.require_life(poll_process)
        return self.request

    def initialize(self, inputs: Any, poll_callback: Any = None) -> Any:
        """Unity says who it is, gets the settings, and then asks for its first command."""
        greeting = UnityMessageProto.FromString(self.wait(poll_callback))
        self.reply(wrapped(inputs))
        self.wait(poll_callback)
        return greeting.unity_output

    def close(self, patience: float = 0) -> None:
        """A player in the middle of a step gets that long to call, and to hear that it should quit."""
        if not self.is_open:
            return
        self.is_open, deadline = False, time.monotonic() + patience
        while self.request is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if self.request is not None:
            self.reply(UnityMessageProto(header={"status": GOODBYE}).SerializeToString())
        self.server.close()
