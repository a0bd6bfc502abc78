"""A clock that records which phase of an update ran when, and on which thread."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

_OFF = nullcontext()


class Span(NamedTuple):
    """One timed run of a phase. The times are `time.perf_counter` seconds."""

    phase: str
    thread: str
    start: float
    end: float


class PhaseClock:
    """A timer for `with clock("phase"):` blocks. Its overhead is negligible while it is not recording."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._spans: list[Span] | None = None

    def __call__(self, phase: str) -> AbstractContextManager[None]:
        return _OFF if self._spans is None else self._timed(phase, self._spans)

    @contextmanager
    def _timed(self, phase: str, spans: list[Span]) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._synchronize()
        spans.append(Span(phase, threading.current_thread().name, start, time.perf_counter()))

    @contextmanager
    def _writing_to(self, spans: Any) -> Iterator[Any]:
        before = self._spans
        self._spans = spans
        try:
            yield spans
        finally:
            self._spans = before

    def recording(self) -> AbstractContextManager[list[Span]]:
        """Return a context manager that turns recording on and yields the list that collects the spans."""
        return self._writing_to([])

    def paused(self) -> AbstractContextManager[None]:
        """Return a context manager that turns recording off."""
        return self._writing_to(None)
