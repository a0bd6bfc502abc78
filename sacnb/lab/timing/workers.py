"""Start worker processes, send them requests, and kill them when their job ends."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil

from sacnb.core.errors import SacnbError
from sacnb.core.interrupts import Callback
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import own_optimizations

from ..jobs import Monitor, StoppedError, is_idle, turn, undisturbed
from . import host
from .host import Facts, Subject
from .method import Method
from .timings import Measurement
from .worker_main import INTERRUPTED, Interim, kill_tree

# A fresh interpreter, unlike multiprocessing, never runs the user's script again.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; from sacnb.lab.timing.worker_main import serve; serve(int(sys.argv[1]))"
)
START_TIMEOUT = 300
STANDBY_SECONDS = 300  # an unused standby worker is then killed to free its memory


Reply = TypeVar("Reply")


class WorkerError(SacnbError):
    """A failed request, or a worker that crashed or hung."""


def _surroundings() -> object:
    """Return the state that a new worker inherits: `sys.path`, environment and working directory."""
    paths = [path for path in sys.path if not path.endswith("_vendor")]  # importing setuptools adds this path
    return paths, dict(os.environ), Path.cwd()


class Worker:
    """The parent's handle on one worker process."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.surroundings = _surroundings()
        self._unread = 1  # the first reply signals that the worker has started
        self._start_failure: WorkerError | None = None
        self._replies: queue.Queue[Any] = queue.Queue()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed in kill)
        command = [sys.executable, "-c", _BOOTSTRAP, str(os.getpid()), *map(str, sys.path)]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self.process_id: int = self._process.pid
        threading.Thread(target=self._read_replies, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _read_replies(self) -> None:
        """Queue the worker's replies, then None when its output ends."""
        with suppress(Exception), self._process.stdout as stream:  # a killed worker may end mid-message
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(None)

    def _crash(self) -> Exception:
        """Clean up a dead worker, and return the exception to raise: `StoppedError` after Ctrl-C."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode
        self._log.seek(0)
        last_line = self._log.read().decode("utf-8", "replace").strip().rpartition("\n")[2][-200:]
        self.kill()
        if code in (INTERRUPTED, -signal.SIGINT) or last_line == "KeyboardInterrupt":
            self.monitor.stop()  # an interrupt goes to the whole process group
            return StoppedError()
        return WorkerError(f"its worker crashed with exit code {code}" + (f" ({last_line})" if last_line else ""))

    def _reply(self, timeout: float) -> Any:
        """Return the next reply; raise on a failure, a crash, a timeout or a stop."""
        deadline = time.monotonic() + timeout
        while not self.monitor.stopped:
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
        """Wait for the start-up replies. A failure is kept for `ask` to raise."""
        while self._unread and not self._start_failure:
            self._unread -= 1
            try:
                self._reply(START_TIMEOUT)
            except WorkerError as error:
                self._start_failure = error  # fails only the variant that gets this worker

    def _send(self, request: Callback) -> None:
        try:
            message = cloudpickle.dumps(request)  # it can carry functions from a notebook cell
        except Exception as error:  # a user's object may raise anything while it is pickled
            raise WorkerError(f"it uses something that cannot be sent to a worker ({error})") from None
        with suppress(OSError):  # a dead worker is reported when its reply is due
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def preload(self) -> None:
        """Have the worker do the baseline's slow imports during its start-up."""
        self._send(host.preload)
        self._unread += 1

    def ask(self, request: Callable[[], Reply], timeout: float) -> Reply:
        """Call a function in the worker, and return its result."""
        self.wait_until_ready()
        if self._start_failure:
            raise self._start_failure
        self._send(request)
        return self._reply(timeout)

    def converse(self, request: Callable[[], None], timeout: float) -> Iterator[Any]:
        """Yield the values that the function passes to `tell`. The worker waits while each one is handled."""
        reply: Any = self.ask(request, timeout)
        while isinstance(reply, Interim):
            yield reply.value
            reply = self.ask(lambda: None, timeout)  # the worker does not call this; any message lets it go on

    def kill(self) -> None:
        if self.alive:
            with suppress(psutil.Error):
                kill_tree(psutil.Process(self.process_id))
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()
        self._log.close()


@dataclass(eq=False)
class RemoteSubject:
    """The client for one variant's `Subject` in a worker. It fills in the variant's `Measurement`."""

    worker: Worker
    variant: Measurement
    method: Method

    def _ask(self, function: Callable[..., Any], *arguments: Any, timeout: float = 0) -> Any:
        return self.worker.ask(partial(function, *arguments), timeout or self.method.timeout)

    def update(self, facts: Facts) -> None:
        vars(self.variant).update(facts)

    def prepare(self, workload: Workload, timeout: float = 0) -> None:
        name = self.variant.name
        self.update(
            self._ask(host.prepare, Subject(workload, name, self.method), own_optimizations(name), timeout=timeout)
        )

    def call(self, request: Callable[..., Reply], *arguments: Any, timeout: float = 0) -> Reply:
        """Call a method of the subject, as in `call(Subject.check, reference)`."""
        return self._ask(host.call_subject, self.variant.name, request, *arguments, timeout=timeout)

    def timed(self, request: Callable[[Subject, float], Reply], seconds: float) -> Reply:
        """Call a method that times the subject. The call is repeated if a plot was drawn meanwhile."""
        return undisturbed(partial(self.call, request, seconds))

    def drop(self) -> None:
        self._ask(host.drop, self.variant.name)


_standby: list[Worker] = []  # at most one, started in advance so that the next job need not wait for torch to import


def start_standby() -> None:
    """Start the standby worker, unless there is one, or its imports would disturb a running job."""
    if is_idle() and not _standby:
        worker = Worker(Monitor())
        worker.preload()
        _standby.append(worker)
        expiry = threading.Timer(STANDBY_SECONDS, _expire, [worker])
        expiry.daemon = True
        expiry.start()


def _expire(worker: Worker) -> None:
    with suppress(ValueError):  # a job has taken it
        _standby.remove(worker)
        worker.kill()


def _new_worker(monitor: Monitor) -> Worker:
    """Return the standby worker, or a new one if there is none, it died, or its surroundings are stale."""
    with suppress(IndexError):
        worker = _standby.pop()
        if worker.alive and worker.surroundings == _surroundings():
            worker.monitor = monitor
            return worker
        worker.kill()
    return Worker(monitor)


class Workers(ExitStack):
    """A context manager for a job's workers and its turn in the job queue. Leaving it kills the workers.

    It waits for the turn when the first worker is needed. With `reuse`, a worker serves one variant after another,
    which saves start-ups.
    """

    def __init__(self, monitor: Monitor | None, reuse: bool = False) -> None:
        super().__init__()
        self.monitor = monitor or Monitor()
        self.reuse = reuse
        self._idle: list[Worker] = []

    def wait_for_turn(self) -> None:
        self.enter_context(turn("a measurement", self.monitor))

    def take(self, count: int) -> list[Worker]:
        """Return `count` workers once all have finished starting. New workers start in parallel."""
        self.wait_for_turn()
        taken = [self._idle.pop() for _ in range(min(count, len(self._idle)))]
        while len(taken) < count:
            taken.append(worker := _new_worker(self.monitor))
            self.callback(worker.kill)
        for worker in taken:
            worker.wait_until_ready()
        return taken

    def start_subject(self, workload: Workload, variant: str, method: Method) -> RemoteSubject:
        """Take a worker, and set up a variant in it."""
        subject = RemoteSubject(self.take(1)[0], Measurement(variant, variant), method)
        self.monitor.report(0, f"Setting up {variant}")
        subject.prepare(workload)
        return subject

    def release(self, subject: RemoteSubject) -> None:
        """Keep the subject's worker for reuse if possible, or else kill it."""
        worker = subject.worker
        if self.reuse and worker.alive and "interop_threads" not in subject.variant.name:  # torch sets them only once
            with suppress(WorkerError):
                subject.drop()
                self._idle.append(worker)
                return
        worker.kill()
