"""The main loop of a worker process: pickled requests on standard input, pickled replies on standard output."""

import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from typing import BinaryIO, NamedTuple

import psutil

from sacnb.core.errors import describe

INTERRUPTED = 130


class Interim(NamedTuple):
    """A reply from the middle of a request. The worker stands still until it is told to go on."""

    value: object


def kill_tree(process: psutil.Process) -> None:
    """The children too: torch.compile starts its own, and on Windows a venv's python.exe is only a launcher."""
    members = [process]
    with suppress(psutil.Error, OSError):  # listing fails if some process ends meanwhile
        members[:0] = process.children(recursive=True)
    for member in members:
        with suppress(psutil.Error):
            member.kill()


def _end_with(parent_id: int) -> None:
    try:
        with suppress(psutil.Error):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        kill_tree(psutil.Process())
    finally:
        os._exit(1)


def _interrupted(*details: object) -> None:
    """A Unity player has a session of its own, so the interrupt does not reach it."""
    with suppress(psutil.Error, OSError):
        for child in psutil.Process().children():
            kill_tree(child)
    os._exit(INTERRUPTED)


@cache
def _reply_stream() -> BinaryIO:
    stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a variant prints must not end up among the replies
    return stream


def _exchange(succeeded: bool, value: object) -> bytes:
    """Give a reply, and wait for the next request."""
    _reply_stream().write(pickle.dumps((succeeded, value)))
    _reply_stream().flush()
    return pickle.load(sys.stdin.buffer)


def tell(value: object) -> None:
    """Give an interim reply from the middle of a request, and wait until the parent has handled it."""
    _exchange(True, Interim(value))


def serve(parent_id: int) -> None:
    signal.signal(signal.SIGINT, _interrupted)
    threading.Thread(target=_end_with, args=(parent_id,), daemon=True).start()
    _reply_stream()
    from . import host  # noqa: F401  (importing torch is a part of starting)

    reply: tuple[bool, object] = True, None
    while True:
        try:
            request = _exchange(*reply)
        except EOFError:
            return
        try:
            reply = True, pickle.loads(request)()
        except Exception as error:
            reply = False, describe(error)
