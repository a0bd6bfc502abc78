"""Coordination of long jobs: progress, stopping, and a queue that runs one job at a time.

Concurrent jobs would distort each other's timings. So would drawing, which a user may request at any moment, so a timed
block that overlaps a drawing is repeated.
"""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from sacnb.core.errors import SacnbWarning

POLL_SECONDS = 0.05


class StoppedError(Exception):
    """The user asked for the job to end."""


class Progress(NamedTuple):
    """One progress update from a job. `fraction` runs from 0 to 1."""

    fraction: float
    message: str
    partial: Any  # the result so far, or None if there is no new one


class Monitor:
    """A handle that receives a job's progress and can stop the job.

    Args:
        on_progress: Called with a `Progress` (`fraction`, `message`, `partial`). It runs on the job's thread between
            timed blocks, so drawing in it never overlaps timed work.

    Example:
        monitor = sacnb.Monitor(lambda progress: print(progress.message))
        sacnb.bench(sacnb.load_workload("3DBall"), monitor=monitor)  # another thread may call monitor.stop()
    """

    def __init__(self, on_progress: Callable[[Progress], None] | None = None) -> None:
        self.on_progress = on_progress
        self._stop = threading.Event()

    def stop(self) -> None:
        """Ask the job to stop. Any thread may call this."""
        self._stop.set()

    @property
    def stopped(self) -> bool:
        return self._stop.is_set()

    def report(self, fraction: float, message: str, partial: Any = None) -> None:
        """Pass progress to the callback; raise `StoppedError` if a stop was requested."""
        if self.stopped:
            raise StoppedError
        if self.on_progress:
            self.on_progress(Progress(fraction, message, partial))

    def part(
        self, start: float, end: float, prefix: str = "", whole: Callable[[Any], Any] = lambda same: same
    ) -> "Monitor":
        """Return a monitor for the stage from fraction `start` to `end`, sharing the stop flag.

        `prefix` goes before the stage's messages. `whole` converts the stage's partial result into the job's.
        """

        def forward(inner: Progress) -> None:
            partial = None if inner.partial is None else whole(inner.partial)
            self.report(start + inner.fraction * (end - start), prefix + inner.message, partial)

        stage = Monitor(forward)
        stage._stop = self._stop
        return stage

    def step(self, index: int, count: int, prefix: str = "") -> "Monitor":
        """Return a monitor for one of `count` equal stages."""
        return self.part(index / count, (index + 1) / count, prefix)


Value = TypeVar("Value")

_line: list["Turn"] = []  # the job queue; its first entry is running
_held: ContextVar["Turn | None"] = ContextVar("turn", default=None)


class Turn:
    """A place in the job queue, reserved on construction. Entering waits until it is first; leaving frees it."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self.name = name
        self.monitor = monitor
        self.leftover: Future | None = None  # uninterruptible work that must finish before the next job starts
        _line.append(self)

    @property
    def is_running(self) -> bool:
        return self in _line[:1]

    def _wait_until_first(self) -> None:
        reported = 0
        while place := _line.index(self):
            if place != reported or self.monitor.stopped:  # then `report` raises
                more = f" and {place - 1} more" if place > 1 else ""
                self.monitor.report(0, f"Waiting for {_line[0].name}{more} to end")
                reported = place
            time.sleep(POLL_SECONDS)

    def __enter__(self) -> None:
        try:
            self._wait_until_first()
        except BaseException:
            _line.remove(self)
            raise
        self._token = _held.set(self)

    def __exit__(self, *details: object) -> None:
        _held.reset(self._token)
        if self.leftover:
            self.name = "a stopped set-up"
            self.leftover.add_done_callback(lambda _: _line.remove(self))
        else:
            _line.remove(self)


@contextmanager
def turn(name: str, monitor: Monitor) -> Iterator[None]:
    """Run the block as a queued job, unless this thread is in one. A stop while waiting raises `StoppedError`."""
    if _held.get():
        yield
        return
    if not monitor.on_progress and not is_idle():
        print(f"sacnb: {name} waits until the running experiments have ended.", file=sys.stderr, flush=True)
    with Turn(name, monitor):
        yield


def is_idle() -> bool:
    """Return whether no job is running or queued."""
    return not _line


def stop_all() -> None:
    """Ask the running job and all queued jobs to stop."""
    for job in _line.copy():
        job.monitor.stop()


def current_monitor() -> Monitor:
    """Return the monitor of this thread's job, or a new one outside a job.

    This serves code that a job reaches through a user's function, where no monitor can be passed.
    """
    return held.monitor if (held := _held.get()) else Monitor()


def stoppable(work: Callable[[], Value]) -> Value:
    """Call `work` so that a stop need not wait for it. Use this for imports and compilation, which check no monitor.

    In a background job, `work` runs on a helper thread. After a stop, the next job waits until `work` has ended.
    """
    held = _held.get()
    if held is None or threading.current_thread() is threading.main_thread():  # Ctrl+C works there
        return work()
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # an executor's thread would hold up the process's exit
    while not wait([future], POLL_SECONDS).done:
        if held.monitor.stopped:
            held.leftover = future
            raise StoppedError
    return future.result()


_drawing = threading.RLock()  # also needed because matplotlib is not thread-safe
_drawings = 0


@contextmanager
def drawing() -> Iterator[None]:
    """Mark a block as drawing. It never waits for a timed block, which may be long; that block is timed again."""
    global _drawings
    with _drawing:
        _drawings += 1
        yield


def wait_for_quiet() -> int:
    """Wait until no other thread is drawing, and return the number of drawings so far."""
    with _drawing:
        return _drawings


def undisturbed(time_block: Callable[[], Value]) -> Value:
    """Call `time_block` until one call overlaps no drawing, and return that call's result."""
    while True:
        before = wait_for_quiet()
        timing = time_block()
        if _drawings == before:
            return timing


def warn(text: str, stacklevel: int = 3) -> None:
    """Tell the user of a problem that does not stop the job. The default level is that of the caller's caller."""
    warnings.warn(text, SacnbWarning, stacklevel)
