"""The two-way line to a running job: progress comes out, a stop goes in.

The one queue in which a process's jobs take turns: two at once would time each other.

Keeps drawing, which a user may ask for at any moment, out of the timings.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar


class StoppedError(Exception):
    """The user asked for the job to end."""


class Progress(NamedTuple):
    fraction: float
    message: str
    partial: Any  # what there is so far, if it has changed


class Monitor:
    """`on_progress` runs on the job's thread between timed blocks, so drawing in it never overlaps timed work."""

    def __init__(self, on_progress: Callable[[Progress], None] | None = None) -> None:
        self._on_progress = on_progress
        self._stop = threading.Event()

    @property
    def watched(self) -> bool:
        return self._on_progress is not None

    def stop(self) -> None:
        self._stop.set()

    @property
    def stopped(self) -> bool:
        return self._stop.is_set()

    def report(self, fraction: float, message: str, partial: Any = None) -> None:
        if self.stopped:
            raise StoppedError
        if self._on_progress:
            self._on_progress(Progress(fraction, message, partial))

    def part(self, start: float, end: float, prefix: str = "", whole: Callable[[Any], Any] | None = None) -> "Monitor":
        """A monitor for one stage of the job, with the same stop. `whole` makes the job's outcome from the stage's."""

        def forward(inner: Progress) -> None:
            partial = whole(inner.partial) if whole and inner.partial is not None else None
            self.report(start + inner.fraction * (end - start), prefix + inner.message, partial)

        stage = Monitor(forward)
        stage._stop = self._stop
        return stage


POLL_SECONDS = 0.1
Value = TypeVar("Value")

_line: list["Turn"] = []  # the first one is running
_line_moved = threading.Condition()
_held: ContextVar["Turn | None"] = ContextVar("turn", default=None)


class Turn:
    """A place in the queue, taken when it is made. Entering waits until it is first, and leaving gives it up."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self.name = name
        self.monitor = monitor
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


_drawing = threading.RLock()  # matplotlib is not safe on two threads at once, either
_drawings = 0


@contextmanager
def drawing() -> Iterator[None]:
    """It never waits for a timed block, which may be long: the block is timed again instead."""
    global _drawings
    with _drawing:
        _drawings += 1
        yield


def wait_for_quiet() -> int:
    """Returns how many drawings there have been."""
    with _drawing:
        return _drawings


def undisturbed(time_block: Callable[[], Value]) -> Value:
    """The first timing during which nothing was drawn."""
    while True:
        before = wait_for_quiet()
        timing = time_block()
        if _drawings == before:
            return timing
