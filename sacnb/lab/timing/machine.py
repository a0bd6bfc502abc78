"""Describe the machine for a result, and measure its memory use and CPU load.

The description includes no host name and no user name.
"""

import os
import platform
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from sacnb.core.aliases import NamedValues
from sacnb.core.threads import available_cores

from ..stored import installed_versions

SHORTEST_SECONDS = 0.5  # the system counts processor time in ticks of up to 16 ms
NOTICEABLE_CORES = 0.4
SLACK_CORES = 0.25


def _found_in(file: str, pattern: str) -> Any:
    """Return the first match of a pattern in a Linux system file, or None if there is none."""
    with suppress(OSError, IndexError):
        return re.findall(pattern, Path(file).read_text("utf-8"))[0]


def provenance() -> NamedValues:
    """Return the `machine`, the `versions` and the time `created`, which every stored result has."""
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _found_in("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor() or platform.machine(),
        "cores": available_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }
    versions = installed_versions("torch", "numpy", "numba", "mlagents-envs")
    return {
        "machine": machine,
        "versions": versions,
        "created": time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime()),
    }


def peak_memory_mb() -> float:
    """Return this process's peak resident memory in MiB."""
    if psutil.WINDOWS:  # first, since under Wine /proc/self is another process
        return psutil.Process().memory_info().peak_wset / 2**20  # type: ignore[attr-defined]
    if kilobytes := _found_in("/proc/self/status", r"VmHWM:\s*(\d+)"):  # getrusage may give the parent's peak on Linux
        return int(kilobytes) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _container_seconds() -> float:
    """Return the CPU seconds used by this cgroup (v2 or v1), or 0 if unknown."""
    if microseconds := _found_in("/sys/fs/cgroup/cpu.stat", r"usage_usec (\d+)"):
        return int(microseconds) / 1e6
    return int(_found_in("/sys/fs/cgroup/cpuacct/cpuacct.usage", r"\d+") or 0) / 1e9


def _busy_seconds() -> float:
    """Return the CPU seconds used so far on the cores that this process may use.

    Under a CPU quota only the container's processes compete, so only their time counts.
    """
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cores = [core for number, core in enumerate(cores) if number in allowed] or cores
    if available_cores() < len(cores):
        return _container_seconds()
    return sum(core.user + core.system + getattr(core, "nice", 0) for core in cores)


def seconds_by_process(roots: Iterable[int]) -> dict[int, float]:
    """Return the CPU seconds of these processes and their descendants, by process id."""
    seconds = {}
    for root in roots:
        with suppress(psutil.Error):
            for process in (psutil.Process(root), *psutil.Process(root).children(recursive=True)):
                seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


class LoadMeter:
    """A meter of how many cores other programs keep busy during timing."""

    _elapsed = 0.0
    _competing = 0.0

    @contextmanager
    def watching(self, workers: list[int]) -> Iterator[None]:
        """Measure the block's CPU load, except that of `workers` and their descendants.

        Every other process counts as competing, even the notebook's kernel.
        """
        workers_before = seconds_by_process(workers)
        start = time.monotonic()
        busy_before = _busy_seconds()
        yield
        busy = _busy_seconds() - busy_before
        elapsed = time.monotonic() - start
        workers_after = seconds_by_process(workers)
        if workers_before.keys() <= workers_after.keys():  # a dead worker's CPU time is unknown
            self._elapsed += elapsed
            self._competing += busy - (sum(workers_after.values()) - sum(workers_before.values()))

    @property
    def competing_cores(self) -> float | None:
        """The mean number of cores that other programs used, or None if the measurement was too short."""
        return max(0.0, self._competing / self._elapsed) if self._elapsed >= SHORTEST_SECONDS else None


def is_crowded(competing_cores: float | None, needed_cores: float) -> bool:
    """Return whether other programs left too few cores for a reliable timing."""
    if competing_cores is None or competing_cores < NOTICEABLE_CORES:
        return False
    return competing_cores + min(needed_cores, available_cores()) > available_cores() + SLACK_CORES
