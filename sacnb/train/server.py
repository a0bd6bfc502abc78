"""A gRPC server for one caller, on the layer beneath `grpc.server`.

`grpc.server` passes each call between three threads, and its replies wait for the interpreter lock while the trainer
computes. Here one thread takes the calls of all servers, and a reply goes out on the thread that gives it.
That layer is not public, so `self_test` tries it first.
"""

from collections.abc import Callable
from threading import Event, Lock, Thread
from typing import Any

import grpc
from grpc._cython import cygrpc

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
NO_FLAGS = 0
GRACE_SECONDS = 0.2
SELF_TEST_SECONDS = 10


class _Events:
    """gRPC's queue of events, with a thread that hands each to its tag. Both last while any server does."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._servers = 0

    @staticmethod
    def _hand_out(queue: Any) -> None:
        while (event := queue.poll()).completion_type != cygrpc.CompletionType.queue_shutdown:
            event.tag(event)

    def join(self) -> Any:
        with self._lock:
            if not self._servers:
                self._queue = cygrpc.CompletionQueue()
                Thread(target=self._hand_out, args=[self._queue], name="sacnb-link", daemon=True).start()
            self._servers += 1
            return self._queue

    def leave(self) -> None:
        with self._lock:
            self._servers -= 1
            if not self._servers:
                self._queue.shutdown()


_EVENTS = _Events()


class Server:
    """It takes one call at a time, and hands its message to `on_message` on another thread."""

    def __init__(self, addresses: list[str], on_message: Callable[[bytes], None], any_size: bool = False) -> None:
        self._on_message = on_message
        self._lock = Lock()
        self._is_open = True
        self._call: Any = None
        self._is_idle = Event()
        options = [("grpc.so_reuseport", 0)]
        if any_size:
            options.append(("grpc.max_receive_message_length", -1))
        self._server = cygrpc.Server(tuple(options), False)
        for address in addresses:
            self.port = self._server.add_http2_port(address.encode())
            if not self.port:
                raise OSError(f"{address} cannot be served")
        self._queue = _EVENTS.join()
        self._server.register_completion_queue(self._queue)
        self._server.start()
        self._await_call()

    def _await_call(self, event: Any = None) -> None:
        with self._lock:
            self._is_idle.set()
            if self._is_open:
                self._server.request_call(self._queue, self._queue, self._take_call)

    def _start(self, operations: list[Any], then: Callable[[Any], None]) -> None:
        with self._lock:
            if self._is_open:  # else the queue may be gone
                self._call.start_server_batch(operations, then)

    def _take_call(self, event: Any) -> None:
        if not (event.success and self._is_open):
            return
        self._call = event.call
        self._is_idle.clear()
        if event.call_details.method == METHOD.encode():
            self._start([cygrpc.ReceiveMessageOperation(NO_FLAGS)], self._take_message)
        else:
            self._drop_call()

    def _take_message(self, event: Any) -> None:
        if (message := event.batch_operations[0].message()) is None:  # the caller has gone, or sent too much
            self._drop_call()
        else:
            self._on_message(message)

    def _drop_call(self) -> None:
        """A status would do, but older gRPC ends no call whose message is unread."""
        with self._lock:
            if self._is_open:
                self._call.cancel()
        self._await_call()

    def reply(self, message: bytes) -> None:
        """Once for each message."""
        operations = [
            cygrpc.SendInitialMetadataOperation((), NO_FLAGS),
            cygrpc.SendMessageOperation(message, NO_FLAGS),
            cygrpc.SendStatusFromServerOperation((), cygrpc.StatusCode.ok, b"", NO_FLAGS),
            cygrpc.ReceiveCloseOnServerOperation(NO_FLAGS),
        ]
        self._start(operations, self._await_call)

    def close(self) -> None:
        self._is_idle.wait(GRACE_SECONDS)  # for a last reply
        has_closed = Event()
        with self._lock:
            self._is_open = False
            self._server.shutdown(self._queue, lambda event: has_closed.set())
        if not has_closed.wait(GRACE_SECONDS):
            self._server.cancel_all_calls()
        self._call = None  # the server ends only once nothing holds a call
        has_closed.wait(SELF_TEST_SECONDS)
        _EVENTS.leave()


def self_test() -> None:
    """One call over loopback. It raises if this grpcio works otherwise."""
    server: Server = Server(["127.0.0.1:0"], lambda message: server.reply(message[::-1]))
    try:
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
            if channel.unary_unary(METHOD)(b"ping", timeout=SELF_TEST_SECONDS) != b"gnip":
                raise OSError("a reply came back changed")
    finally:
        server.close()
