"""A clock that records which phase of an update ran when, and on which thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from .interrupts import Callback

_OFF = nullcontext()


class Span(NamedTuple):
    """One timed run of a phase. The times are `time.perf_counter` seconds."""

    phase: str
    thread: str
    start: float
    end: float


class PhaseClock:
    """A timer for `with clock("phase"):` blocks. Its overhead is negligible while it is not recording."""

    def __init__(self, synchronize: Callback) -> None:
        self._synchronize = synchronize
        self._spans: list[Span] | None = None

    def __call__(self, phase: str) -> AbstractContextManager[None]:
        return _OFF if self._spans is None else self._span(phase, self._spans)

    @contextmanager
    def _span(self, phase: str, spans: list[Span]) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._synchronize()
        spans.append(Span(phase, threading.current_thread().name, start, time.perf_counter()))

    def timed(self, phase: str, job: Callback) -> Callback:
        """Return a function that runs `job` as the named phase, on whichever thread calls the function."""

        def run() -> Any:
            with self(phase):
                return job()

        return run

    @contextmanager
    def recording(self, enabled: bool = True) -> Iterator[list[Span]]:
        """Turn recording on or off inside the block, and yield the list that collects the spans."""
        before = self._spans
        spans: list[Span] = []
        self._spans = spans if enabled else None
        try:
            yield spans
        finally:
            self._spans = before
