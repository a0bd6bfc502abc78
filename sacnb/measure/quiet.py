"""Keeps drawing, which a user may ask for at any moment, out of the timings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Value = TypeVar("Value")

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
