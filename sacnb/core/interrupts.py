"""Ctrl-C in code that would swallow it, or that it would leave half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


def current_reaction() -> Callable[[], object]:
    """Return what a Ctrl-C would call now. Usually that raises KeyboardInterrupt."""
    handler = signal.getsignal(signal.SIGINT)
    return partial(handler if callable(handler) else signal.default_int_handler, signal.SIGINT, None)


@contextmanager
def on_interrupt(handle: Callable[[], object]) -> Iterator[None]:
    """Call `handle` in place of the usual reaction. Only the main thread ever sees an interrupt."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or before in (
        None,
        signal.SIG_IGN,
    ):  # None: set from C
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """For short work. An interrupt takes effect at its end."""
    interrupted = threading.Event()
    try:
        with on_interrupt(interrupted.set):
            yield
    finally:
        if interrupted.is_set():
            signal.raise_signal(signal.SIGINT)


@contextmanager
def interrupts_kept() -> Iterator[None]:
    """For long work. An interrupt takes effect at once, and again at the end in case a library swallowed it."""
    interrupted = threading.Event()

    react = current_reaction()

    def interrupt() -> None:
        try:
            react()
        except KeyboardInterrupt:
            interrupted.set()
            raise

    try:
        with on_interrupt(interrupt):
            yield
    finally:
        if interrupted.is_set():
            raise KeyboardInterrupt


class SaveShield:
    """A Ctrl-C handler that lets the first interrupt through, and no other until the run is saved."""

    def __init__(self, announce: Callable[[], object]) -> None:
        self._announce = announce
        self._react = current_reaction()
        self.was_interrupted = False
        self.is_saving = False

    def __call__(self) -> None:
        if self.was_interrupted or self.is_saving:
            self._announce()
        else:
            self.was_interrupted = True
            self._react()
