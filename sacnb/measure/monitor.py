"""The two-way line to a running job: progress comes out, a stop goes in."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple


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
