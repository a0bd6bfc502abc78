"""Ctrl-C in code that would swallow it, or that it would leave half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_interrupt(handle: Callable[[], object]) -> Iterator[None]:
    """Call `handle` in place of the usual reaction. Only the main thread ever sees an interrupt."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or before is None:  # None: set from C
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

    def interrupt() -> None:
        interrupted.set()
        raise KeyboardInterrupt

    try:
        with on_interrupt(interrupt):
            yield
    finally:
        if interrupted.is_set():
            raise KeyboardInterrupt
