"""The one queue in which a process's jobs take turns: two at once would time each other."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from sacnb.measure.monitor import Monitor, StoppedError

POLL_SECONDS = 0.1
Value = TypeVar("Value")

_line: list["Turn"] = []  # the first one is running
_line_moved = threading.Condition()
_held: ContextVar["Turn | None"] = ContextVar("turn", default=None)


class Turn:
    """A place in the queue, taken when it is made. Entering waits until it is first, and leaving gives it up."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self.name, self.monitor = name, monitor
        self.leftover: Future | None = None  # stopped work that cannot be cut short, and must end before the next job
        with _line_moved:
            _line.append(self)

    def _what_is_ahead(self) -> str | None:
        with _line_moved:
            if not (ahead := _line[: _line.index(self)]):
                return None
        more = f" and {len(ahead) - 1} more" if len(ahead) > 1 else ""
        return f"Waiting for {ahead[0].name}{more} to end"

    @property
    def is_running(self) -> bool:
        with _line_moved:
            return self in _line[:1]

    def _leave(self, *details: object) -> None:
        with _line_moved:
            _line.remove(self)
            _line_moved.notify_all()

    def __enter__(self) -> None:
        said = None
        try:
            while (waiting := self._what_is_ahead()) and not self.monitor.stopped:
                if waiting != said:
                    self.monitor.report(0, said := waiting)
                with _line_moved:
                    _line_moved.wait(POLL_SECONDS)
            if waiting:
                raise StoppedError
        except BaseException:
            self._leave()
            raise
        self._token = _held.set(self)

    def __exit__(self, *details: object) -> None:
        _held.reset(self._token)
        if self.leftover:
            self.name = "a stopped set-up"
            self.leftover.add_done_callback(self._leave)
        else:
            self._leave()


@contextmanager
def turn(name: str, monitor: Monitor) -> Iterator[None]:
    """Wait for a turn, unless this thread has one. A stop while it waits raises `StoppedError`."""
    if _held.get():
        yield
        return
    if not monitor.watched and not is_idle():
        print(f"sacnb: {name} waits until the running experiments have ended.", file=sys.stderr, flush=True)
    with Turn(name, monitor):
        yield


def is_idle() -> bool:
    return not _line


def stop_all() -> None:
    """Stop the running job, and drop those that wait."""
    with _line_moved:
        for each in _line:
            each.monitor.stop()
        _line_moved.notify_all()


def current_monitor() -> Monitor:
    """That of the job on this thread, for code that the job reaches through a user's function."""
    return held.monitor if (held := _held.get()) else Monitor()


def stoppable(work: Callable[[], Value]) -> Value:
    """Do work that never looks at a monitor, such as importing or compiling, so that a stop need not wait for it."""
    held = _held.get()
    if held is None or threading.current_thread() is threading.main_thread():  # there, an interrupt cuts it short
        return work()
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], POLL_SECONDS).done:
        if held.monitor.stopped:
            held.leftover = future
            raise StoppedError
    return future.result()
