"""The gRPC server for one player. Unity calls it with a message, and stands still until the reply comes."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

import grpc
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.exception import UnityTimeOutException, UnityWorkerInUseException
from mlagents_envs.rpc_communicator import RpcCommunicator

SERVICE = "communicator_objects.UnityToExternalProto"
EVERY_INTERFACE = "[::]"
OK, GOODBYE = 200, 400
CHECK_SECONDS = 0.25  # a wait is cut this often, to notice a dead player, and Ctrl-C on Windows
SENDING_SECONDS = 1.0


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
        self._replies: SimpleQueue[bytes] = SimpleQueue()
        self._call_has_ended = Event()
        super().__init__(worker_id, base_port, timeout)

    def create_server(self) -> None:
        self.check_port(self.port)
        options = [("grpc.so_reuseport", 0)]
        if self.host != EVERY_INTERFACE:
            options.append(("grpc.max_receive_message_length", -1))
        methods = {"Exchange": grpc.unary_unary_rpc_method_handler(self._exchange)}
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        self.server = grpc.server(ThreadPoolExecutor(1), [handler], options=options)
        with suppress(RuntimeError):
            self.is_open = bool(self.server.add_insecure_port(f"{self.host}:{self.port}"))
        if not self.is_open:
            raise UnityWorkerInUseException(self.worker_id)
        self.server.start()

    def _exchange(self, request: bytes, context: Any) -> bytes:
        """On gRPC's thread."""
        self.called_at, self._call_has_ended = time.perf_counter(), Event()
        if not context.add_callback(self._call_has_ended.set):
            self._call_has_ended.set()
        self.request = request
        self.bell.put(None)
        return self._replies.get()

    def reply(self, message: bytes) -> Event:
        """It returns an event that is set once the reply is out."""
        has_ended, self.request, self.replied_at = self._call_has_ended, None, time.perf_counter()
        self._replies.put(message)
        return has_ended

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

    def close(self, patience: float = SENDING_SECONDS) -> None:
        """A player in the middle of a step gets that long to call, and to hear that it should quit."""
        if not self.is_open:
            return
        self.is_open, deadline = False, time.monotonic() + patience
        while self.request is None and time.monotonic() < deadline:
            time.sleep(0.01)
        goodbye = UnityMessageProto(header={"status": GOODBYE}).SerializeToString()
        for _ in range(2):  # Unity may answer with a goodbye of its own
            self._replies.put(goodbye)
        self.server.stop(SENDING_SECONDS if self.request else None).wait()
