"""Starting workers, asking them things, and making sure that none is left."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import psutil

from sacnb.errors import SacnbError
from sacnb.measure.monitor import Monitor, StoppedError
from sacnb.measure.turns import turn
from sacnb.measure.worker import INTERRUPTED, kill_tree

# A fresh interpreter, unlike multiprocessing, never runs the user's script again.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from sacnb.measure.worker import serve; serve(int(sys.argv[1]))"
START_TIMEOUT = 300


class WorkerError(SacnbError):
    """A request failed, or its worker crashed or hung."""


class Worker:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._ready = monitor, False
        self._start_failure: WorkerError | None = None
        self._replies: queue.Queue[tuple[bool, Any] | None] = queue.Queue()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed in kill)
        command = [sys.executable, "-c", _BOOTSTRAP, str(os.getpid()), *map(str, sys.path)]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        threading.Thread(target=self._read_replies, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _read_replies(self) -> None:
        with suppress(Exception), self._process.stdout as stream:  # a killed worker may end mid-message
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(None)

    def _crash(self) -> Exception:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode
        self._log.seek(0)
        last_words = self._log.read().decode("utf-8", "replace").strip().rpartition("\n")[2][-200:]
        self.kill()
        if code in (INTERRUPTED, -signal.SIGINT) or last_words == "KeyboardInterrupt":
            self._monitor.stop()  # an interrupt goes to the whole process group
            return StoppedError()
        return WorkerError(f"its worker crashed with exit code {code}" + (f" ({last_words})" if last_words else ""))

    def _reply(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while not self._monitor.stopped:
            try:
                reply = self._replies.get(timeout=0.1)
            except queue.Empty:
                if time.monotonic() > deadline:
                    self.kill()
                    raise WorkerError(f"its worker gave no answer in {timeout:.0f} s") from None
                continue
            if reply is None:
                raise self._crash()
            succeeded, value = reply
            if not succeeded:
                raise WorkerError(value)
            return value
        raise StoppedError

    def wait_until_ready(self) -> None:
        if not self._ready:
            self._ready = True
            try:
                self._reply(START_TIMEOUT)
            except WorkerError as error:
                self._start_failure = error  # for the variant that gets this worker, and no other

    def ask(self, request: str, *arguments: Any, timeout: float) -> Any:
        """Call a method of `Host` in the worker."""
        self.wait_until_ready()
        if self._start_failure:
            raise self._start_failure
        try:
            message = cloudpickle.dumps((request, arguments))  # it can carry functions from a notebook cell
        except Exception as error:  # a user's object may raise anything while it is pickled
            raise WorkerError(f"it uses something that cannot be sent to a worker ({error})") from None
        with suppress(OSError):  # a dead worker is reported below
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
        return self._reply(timeout)

    def kill(self) -> None:
        if self.alive:
            with suppress(psutil.Error):
                kill_tree(psutil.Process(self._process.pid))
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()
        self._log.close()


class Workers:
    """Owns every worker of a job, and its turn in the queue, for which it waits when the first worker is needed.

    With `reuse`, one worker serves variant after variant, which saves its start-up.
    """

    def __init__(self, monitor: Monitor, reuse: bool = False) -> None:
        self.monitor, self.reuse = monitor, reuse
        self._owned = ExitStack()
        self._idle: list[Worker] = []

    def wait_for_turn(self) -> None:
        self._owned.enter_context(turn("a comparison", self.monitor))

    def take(self, count: int) -> list[Worker]:
        """New ones start side by side, and all are quiet by the time this returns."""
        self.wait_for_turn()
        taken = [self._idle.pop() for _ in range(min(count, len(self._idle)))]
        while len(taken) < count:
            taken.append(worker := Worker(self.monitor))
            self._owned.callback(worker.kill)
        for worker in taken:
            worker.wait_until_ready()
        return taken

    def release(self, worker: Worker, variant: str) -> None:
        if self.reuse and worker.alive and "interop_threads" not in variant:  # that setting stays with its process
            with suppress(WorkerError):
                worker.ask("drop", variant, timeout=START_TIMEOUT)
                self._idle.append(worker)
                return
        worker.kill()

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *details: object) -> None:
        self._owned.close()
