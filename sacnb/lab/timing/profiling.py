"""Profile a variant with cProfile and torch's profiler, and read `.prof` files."""

import marshal
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_limited
from sacnb.core.optimizations.variants import Variant, variant_name
from sacnb.core.workload import Workload

from ..jobs import Monitor
from .bench import Comparison, method_from
from .host import Subject
from .result import Result
from .workers import RemoteSubject, Workers

MAX_MEGABYTES = 256


class ProfileRow(NamedTuple):
    """The call count and times of one Python function or torch operator."""

    name: str
    calls: float
    own_seconds: float
    total_seconds: float


@dataclass
class Profile:
    """One variant's Python and operator profiles, with its unprofiled timing."""

    variant: str
    result: Result  # the check, the timing and the phases, measured without a profiler
    functions: list[ProfileRow]  # per update, like the operators
    operators: list[ProfileRow]
    prof: bytes  # for pstats or snakeviz
    trace: bytes  # for chrome://tracing or Perfetto


def _entries(content: bytes, divisor: int = 1) -> list[ProfileRow]:
    """Parse cProfile data into rows, highest self time first. Counts and times are divided by `divisor`."""
    try:
        # A profile is a marshalled dict. Check the type byte before unmarshalling anything.
        statistics = marshal.loads(content) if content[0] & 0x7F == ord("{") else None
        entries = [
            ProfileRow(
                name if file == "~" else f"{name} ({'/'.join(PureWindowsPath(file).parts[-2:])}:{line})",
                *(float(value) / divisor for value in figures[1:4]),
            )
            for (file, line, name), figures in statistics.items()  # type: ignore[union-attr]
        ]
    except (ValueError, TypeError, EOFError, AttributeError, MemoryError, OverflowError):
        raise InputError("not a cProfile file, or cut short") from None
    return sorted(entries, key=lambda entry: -entry.own_seconds)


def read_prof(path: PathLike) -> list[ProfileRow]:
    """Read a cProfile `.prof` file.

    Args:
        path: A file written by cProfile, of at most 256 MB.

    Returns:
        One `ProfileRow` per function, highest self time (`own_seconds`) first.

    Example:
        for row in sacnb.read_prof("train.prof")[:10]:
            print(row.name, row.own_seconds)
    """
    with prefix_errors(path):
        return _entries(read_limited(path, MAX_MEGABYTES))


def profile(workload: Workload, variant: Variant, *, monitor: Monitor | None = None, **options: Any) -> Profile | None:
    """Check and time a variant, then profile its Python functions and torch operators.

    Args:
        workload: The network and settings to profile.
        variant: One variant, such as "baseline" or "fast".
        monitor: Receives progress, and can stop the run.
        options: The fields of `Method`.

    Returns:
        A `Profile`, or None if the run was stopped before profiling began.

    Example:
        profile = sacnb.profile(sacnb.load_workload("3DBall"), "baseline")
        print(profile.operators[:5])
    """
    name = variant_name(variant)
    monitor = monitor or Monitor()
    method = method_from(options)
    others = [] if name == "baseline" else [name]
    with Workers(monitor, reuse=True) as workers:
        result = Comparison(workload, others, method, workers).run()
        if result.stopped:
            return None
        subject = RemoteSubject(workers.take(1)[0], name, method)
        monitor.report(1, f"Profiling {name}")
        subject.prepare(workload)
        reply = subject.timed(Subject.profile, 5 * method.seconds)
    operators = sorted(map(ProfileRow._make, reply["operators"]), key=lambda entry: -entry.own_seconds)
    return Profile(name, result, _entries(reply["prof"], reply["calls"]), operators, reply["prof"], reply["trace"])
