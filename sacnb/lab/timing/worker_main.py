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

_telling = threading.Lock()


class Interim(NamedTuple):
    """A reply sent in the middle of a request. The worker pauses until the parent's next message."""

    value: object


def kill_tree(process: psutil.Process) -> None:
    """Kill a process and its descendants.

    torch.compile starts child processes, and on Windows a venv's python.exe is only a launcher.
    """
    members = [process]
    with suppress(psutil.Error, OSError):  # listing fails if some process ends meanwhile
        members[:0] = process.children(recursive=True)
    for member in members:
        with suppress(psutil.Error):
            member.kill()


def _end_with(parent_id: int) -> None:
    """Wait until the parent process ends, then kill this worker and its descendants."""
    try:
        with suppress(psutil.Error):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        kill_tree(psutil.Process())
    finally:
        os._exit(1)


def _interrupted(*details: object) -> None:
    """Handle SIGINT: kill the children and exit. A Unity player is in a separate session and misses the signal."""
    with suppress(psutil.Error, OSError):
        for child in psutil.Process().children():
            kill_tree(child)
    os._exit(INTERRUPTED)


@cache
def _reply_stream() -> BinaryIO:
    """Return the original standard output, reserved for replies, and redirect printing to standard error."""
    stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a variant prints must not end up among the replies
    return stream


def _exchange(succeeded: bool, value: object) -> bytes:
    """Send a reply, and return the next pickled request."""
    _reply_stream().write(pickle.dumps((succeeded, value)))
    _reply_stream().flush()
    return pickle.load(sys.stdin.buffer)


def tell(value: object) -> None:
    """Send an interim reply in the middle of a request, and wait until the parent has handled it."""
    with _telling:
        _exchange(True, Interim(value))


def serve(parent_id: int) -> None:
    """Run requests until standard input closes. The first reply signals that the worker has started."""
    signal.signal(signal.SIGINT, _interrupted)
    threading.Thread(target=_end_with, args=(parent_id,), daemon=True).start()
    _reply_stream()
    from . import host  # noqa: F401  (import torch before the first reply)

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
