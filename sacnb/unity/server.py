"""Serve gRPC calls from a single client, on the `cygrpc` layer beneath `grpc.server`.

`grpc.server` passes each call between three threads, and its replies wait for the GIL while the trainer computes. Here
one thread receives the calls of all servers, and a reply is sent on the thread that calls `reply`. `cygrpc` is private
API, so `self_test` checks that it works.
"""

from collections.abc import Callable
from threading import Event, Lock, Thread
from typing import Any

import grpc
from grpc._cython import cygrpc
from mlagents_envs.logging_util import get_logger

logger = get_logger(__name__)
METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
NO_FLAGS = 0
GRACE_SECONDS = 0.2
SELF_TEST_SECONDS = 10
TOO_LARGE = (
    " A message from Unity was probably too large: with any host but localhost, a step may have at most 4 MB. "
    "Use localhost, or fewer or smaller observations."
)


def _dispatch(queue: Any) -> None:
    """Call each event's tag, which is a callback, until the queue shuts down."""
    while (event := queue.poll()).completion_type != cygrpc.CompletionType.queue_shutdown:
        try:
            event.tag(event)
        except Exception:  # the other players still need this thread
            logger.exception("sacnb's link to Unity failed to handle a call, so that player gets no answer.")


class _Events:
    """The gRPC completion queue and dispatch thread that all servers share. Both live while any server does."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._servers = 0

    def join(self) -> Any:
        """Register a server and return the queue. The first server starts the queue and its thread."""
        with self._lock:
            if not self._servers:
                self._queue = cygrpc.CompletionQueue()
                Thread(target=_dispatch, args=[self._queue], name="sacnb-link", daemon=True).start()
            self._servers += 1
            return self._queue

    def leave(self) -> None:
        """Unregister a server. The last one shuts the queue down."""
        with self._lock:
            self._servers -= 1
            if not self._servers:
                self._queue.shutdown()


_EVENTS = _Events()


class Server:
    """A server that handles one call at a time, and passes its message to `on_message` on the dispatch thread."""

    def __init__(self, addresses: list[str], on_message: Callable[[bytes], None], any_size: bool = False) -> None:
        self._on_message = on_message
        self._any_size = any_size
        self.problem = ""  # a sentence to append to an error, if the latest message was lost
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
        """Start operations on the current call; `then` gets their completion event."""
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
            self.problem = "" if self._any_size else TOO_LARGE
            self._drop_call()
        else:
            self.problem = ""
            self._on_message(message)

    def _drop_call(self) -> None:
        """Cancel the call and await the next. Older gRPC does not end a call on a status if its message is unread."""
        with self._lock:
            if self._is_open:
                self._call.cancel()
        self._await_call()

    def reply(self, message: bytes) -> None:
        """Answer the current call. Call this exactly once per message."""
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
        self._call = None  # the shutdown completes only when no call is referenced
        has_closed.wait(SELF_TEST_SECONDS)
        _EVENTS.leave()


def self_test() -> None:
    """Make one call over loopback; raise if the installed grpcio does not behave as expected."""
    server = Server(["127.0.0.1:0"], lambda message: server.reply(message[::-1]))
    try:
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
            if channel.unary_unary(METHOD)(b"ping", timeout=SELF_TEST_SECONDS) != b"gnip":
                raise OSError("a reply came back changed")
    finally:
        server.close()
