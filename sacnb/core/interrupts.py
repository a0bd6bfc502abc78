"""Ctrl-C handling for code that would swallow an interrupt, or that an interrupt would leave half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

Callback = Callable[[], Any]


def current_reaction() -> Callback:
    """Return a function that calls the current Ctrl-C handler, which usually raises KeyboardInterrupt."""
    handler = signal.getsignal(signal.SIGINT)
    return partial(handler if callable(handler) else signal.default_int_handler, signal.SIGINT, None)


@contextmanager
def on_interrupt(handle: Callback) -> Iterator[None]:
    """Call `handle` on Ctrl-C inside the block. This has no effect off the main thread, or if Ctrl-C is ignored."""
    before = signal.getsignal(signal.SIGINT)
    # `before` is None if C code set the handler, which Python then cannot restore.
    if threading.current_thread() is not threading.main_thread() or before in (None, signal.SIG_IGN):
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Delay Ctrl-C until the block ends. Use this for short work."""
    interrupted = threading.Event()
    try:
        with on_interrupt(interrupted.set):
            yield
    finally:
        if interrupted.is_set():
            signal.raise_signal(signal.SIGINT)


@contextmanager
def interrupts_kept() -> Iterator[None]:
    """Let Ctrl-C act at once, and raise it again at the end in case a library swallowed it. Use this for long work."""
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
    """A Ctrl-C handler that lets the first interrupt through. Later ones, and any during a save, call `announce`."""

    def __init__(self, announce: Callback) -> None:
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
