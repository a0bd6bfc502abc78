"""Core counts, torch's thread settings, and running jobs in parallel."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from .errors import RefusedError

SETTLE_SECONDS = 0.05

Result = TypeVar("Result")

_busy_helpers: set[int] = set()
_helpers_lock = threading.Lock()


def available_cores() -> int:
    """Return the number of logical cores that this process may use, within any container quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join(Path("/sys/fs/cgroup", name).read_text(encoding="ascii") for name in files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(1, min(cores, quota // period))
    return cores


def physical_cores() -> int:
    """Return the number of usable cores, without the second hardware thread of each."""
    return min(available_cores(), psutil.cpu_count(logical=False) or available_cores())


def trainer_cores() -> int:
    """Return how many physical cores an update may keep busy, so that Unity keeps some for its own threads.

    A machine with two cores has none to spare.
    """
    cores = physical_cores()
    for_unity = 0 if cores <= 2 else 1 if cores <= 5 else 2
    return cores - for_unity


def mlagents_threads() -> int:
    """Return ML-Agents' thread count: half the cores, from 1 to 4."""
    return max(1, min(available_cores() // 2, 4))


def use_threads(count: int) -> None:
    """Set torch's thread count if it differs. The count is process-wide, so another learner may have changed it."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def threads_restored() -> Iterator[None]:
    """Restore torch's thread count after the block, for a learner that runs inside another program."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        use_threads(before)


def let_forks_settle() -> None:
    """Give the threads of TorchScript's futures time to clean up. torch has no call that waits for that.

    A future is done before its thread is. If torch's profiler or the interpreter ends in between, the process crashes.
    """
    time.sleep(SETTLE_SECONDS)


def use_interop_threads(count: int | None) -> None:
    """Set torch's inter-op thread count, if given; raise RefusedError if torch no longer allows a change."""
    if count and count != torch.get_num_interop_threads():
        try:
            torch.set_num_interop_threads(count)
        except RuntimeError:
            raise RefusedError(
                "interop_threads can be set once per process, before any fork has run: "
                "restart the kernel, or use sacnb.bench, which starts a fresh process"
            ) from None


@cache
def _helper(index: int) -> ThreadPoolExecutor:
    """Return the single-thread executor for job `index`. Reusing a thread keeps the job's data in one core's cache."""
    return ThreadPoolExecutor(1, thread_name_prefix=f"sacnb-{index}")


def _reserve_helpers(count: int) -> list[int]:
    """Return the first idle helpers, now marked as busy. A nested call would wait for ever for its own thread."""
    with _helpers_lock:
        idle = (index for index in itertools.count(1) if index not in _busy_helpers)
        reserved = list(itertools.islice(idle, count))
        _busy_helpers.update(reserved)
    return reserved


def run_on_threads(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run jobs in parallel: the first on the calling thread, and each other job on a separate thread.

    If a job raises, the error is re-raised after all jobs have ended. A job may call this function too.

    Args:
        jobs: One or more functions that take no arguments.

    Returns:
        The jobs' results, in order.

    Example:
        sacnb.run_on_threads([lambda: 1 + 1, lambda: 2 * 3])  # [2, 6]
    """
    if len(jobs) == 1:
        return [jobs[0]()]
    threads = torch.get_num_threads()

    def run(job: Callable[[], Result]) -> Result:
        use_threads(threads)
        return job()

    helpers = _reserve_helpers(len(jobs) - 1)
    futures = [_helper(index).submit(run, job) for index, job in zip(helpers, jobs[1:], strict=True)]
    try:
        first = jobs[0]()
    finally:
        wait(futures)
        _busy_helpers.difference_update(helpers)
    return [first, *(future.result() for future in futures)]
