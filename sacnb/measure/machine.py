"""What a result needs to say about where it was measured. It names no host and no user."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

import sacnb
from sacnb.core.threads import available_cores


def describe_machine() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))[0]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor,
        "cores": available_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def describe_versions() -> dict[str, str]:
    versions = {"sacnb": sacnb.__version__, "python": platform.python_version()}
    for package in ("torch", "numpy", "numba", "mlagents-envs"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def peak_memory_mb() -> float:
    """The most that this process has held in memory so far."""
    if psutil.WINDOWS:  # first, since under Wine /proc/self is another process
        return psutil.Process().memory_info().peak_wset / 2**20  # type: ignore[attr-defined]
    with suppress(OSError, IndexError):  # on Linux, getrusage would report the parent's peak if that was higher
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
