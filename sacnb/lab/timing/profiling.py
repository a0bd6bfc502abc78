"""A variant under cProfile and under torch.profiler, and the reading of `.prof` files."""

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
    """A Python function or a torch operator."""

    name: str
    calls: float
    own_seconds: float
    total_seconds: float


@dataclass
class Profile:
    variant: str
    result: Result  # the check, the timing and the phases, measured without a profiler
    functions: list[ProfileRow]  # per update, like the operators
    operators: list[ProfileRow]
    prof: bytes  # for pstats or snakeviz
    trace: bytes  # for chrome://tracing or Perfetto


def _entries(content: bytes, divisor: int = 1) -> list[ProfileRow]:
    try:
        # A profile is a marshalled dictionary; the first byte says so before anything is built.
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
    """The functions in a `.prof` file, the most own time first."""
    with prefix_errors(path):
        return _entries(read_limited(path, MAX_MEGABYTES))


def profile(workload: Workload, variant: Variant, *, monitor: Monitor | None = None, **options: Any) -> Profile | None:
    """None if it was stopped first."""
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
