"""Cores, torch's thread counts, and jobs side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

from .errors import RefusedError

Result = TypeVar("Result")


def available_cores() -> int:
    """Logical cores that this process may use, within a container's quota if it has one."""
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


def mlagents_threads() -> int:
    """ML-Agents' rule: half the cores, from 1 to 4."""
    return max(1, min(available_cores() // 2, 4))


def use_threads(count: int) -> None:
    """The count belongs to the process, and another learner in it may have changed it."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def threads_restored() -> Iterator[None]:
    """For a learner that is a guest in another program's process."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        use_threads(before)


def use_interop_threads(count: int | None) -> None:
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
    """Job n always gets thread n, which keeps its data in one core's cache."""
    return ThreadPoolExecutor(1, thread_name_prefix=f"sacnb-{index}")


def run_on_threads(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run the first job here and each other on a thread of its own. An error is raised once all have ended."""
    if len(jobs) == 1:
        return [jobs[0]()]
    threads = torch.get_num_threads()

    def run(job: Callable[[], Result]) -> Result:
        use_threads(threads)
        return job()

    futures = [_helper(index).submit(run, job) for index, job in enumerate(jobs[1:], start=1)]
    try:
        first = jobs[0]()
    finally:
        wait(futures)
    return [first, *(future.result() for future in futures)]
