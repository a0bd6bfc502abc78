"""Look inside a variant: its cProfile and torch profiles, and its TorchScript graphs. Also read `.prof` files."""

import marshal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from sacnb.core.aliases import NamedTexts
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_limited
from sacnb.core.presets import as_workload
from sacnb.core.text import significant
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import Variant, parts_of, variant_name

from ..jobs import Monitor
from ..report import Block, Files, Report, Reported, bullets, folded, paragraph, table
from .bench import Comparison, method_from
from .host import Subject
from .method import Method
from .result import Result
from .workers import WorkerError, Workers

MAX_MEGABYTES = 256
ROWS_SHOWN = 15


class ProfileRow(NamedTuple):
    """The call count and times of one Python function or torch operator."""

    name: str
    calls: float
    own_seconds: float
    total_seconds: float


def profile_table(entries: Iterable[ProfileRow]) -> Block:
    rows = [
        (name, f"{calls:,.6g}", significant(1e3 * own_seconds), significant(1e3 * total_seconds))
        for name, calls, own_seconds, total_seconds in entries
    ]
    return table(rows and [("name", "calls", "own ms", "total ms"), *rows])


@dataclass
class Profile(Reported):
    """One variant's Python and operator profiles, with its unprofiled timing."""

    variant: str
    result: Result  # the check, the timing and the phases, measured without a profiler
    functions: list[ProfileRow]  # per update, like the operators
    operators: list[ProfileRow]
    prof: bytes  # for pstats or snakeviz
    trace: bytes  # for chrome://tracing or Perfetto

    @property
    def title(self) -> str:
        return f"profile of {self.variant} on {self.result.title}"

    def report(self) -> Report:
        top = self.functions[0]
        share = top.own_seconds / sum(row.own_seconds for row in self.functions)
        calls = sum(row.calls for row in self.operators if row.name.startswith("aten::"))
        headline = paragraph(
            f"One call of {self.variant} runs {calls:,.0f} torch operators, nested ones included. "
            f"Under cProfile, most time ({share:.0%}) is spent in {top.name}.",
            "headline",
        )
        caption = paragraph(f"Profiles of {self.variant}, per call. {self.result.caption}", "quiet")
        slowest = profile_table(self.functions[:ROWS_SHOWN])
        return Report([], [headline, caption, bullets(self.result.failures)], [slowest])

    def files(self) -> Files:
        return {"update.prof": self.prof, "trace.json": self.trace}


def _slowest_first(rows: Iterable[ProfileRow]) -> list[ProfileRow]:
    return sorted(rows, key=lambda row: -row.own_seconds)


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
    return _slowest_first(entries)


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


def profile(
    workload: Workload | str, variant: Variant, *, monitor: Monitor | None = None, **options: Any
) -> Profile | None:
    """Check and time a variant, then profile its Python functions and torch operators.

    Args:
        workload: The network and settings to profile, or a preset's name.
        variant: One variant, such as "baseline" or "fast".
        monitor: Receives progress, and can stop the run.
        options: The fields of `Method`.

    Returns:
        A `Profile`, or None if the run was stopped before profiling began.

    Example:
        profile = sacnb.profile(sacnb.load_workload("3DBall"), "baseline")
        print(profile.operators[:5])
    """
    workload = as_workload(workload)
    name = variant_name(variant)
    method = method_from(options)
    stage = monitor and monitor.part(0, 1, whole=lambda _: None)  # a partial comparison is no partial profile
    with Workers(stage, reuse=True) as workers:
        comparison = Comparison(workload, {name} - {"baseline"}, method, workers)
        if (result := comparison.run()).stopped:
            return None
        subject = workers.start_subject(workload, name, method)
        with suppress(WorkerError):  # the result lists that failure
            subject.call(Subject.admit, comparison.reference)  # so that it falls back as the timed learner did
        workers.monitor.report(1, f"Profiling {name}")
        reply = subject.timed(Subject.profile, 5 * method.seconds)
    operators = _slowest_first(map(ProfileRow._make, reply["operators"]))
    return Profile(name, result, _entries(reply["prof"], reply["calls"]), operators, reply["prof"], reply["trace"])


@dataclass
class Graphs(Reported):
    """The TorchScript of each pass of a variant that has any."""

    caption: str
    texts: NamedTexts

    def report(self) -> Report:
        kinds = {"operators": "= aten::", "forks": "= prim::fork", "Python branches": "prim::If"}
        blocks = [paragraph(self.caption, "quiet")]
        for name, text in self.texts.items():
            counts = ", ".join(f"{text.count(sign)} {kind}" for kind, sign in kinds.items())
            blocks.append(folded(f"{name}: {counts}", text))
        if not self.texts:
            blocks.append(paragraph("This variant has no TorchScript: add jit_trace or jit_script."))
        return Report(findings=blocks)

    def files(self) -> Files:
        return {f"{name.replace(' ', '_')}.txt": text for name, text in self.texts.items()}


def graphs_of(workload: Workload, variant: str, monitor: Monitor) -> Graphs:
    """Return a variant's graphs. A worker builds them, so a stop takes effect at once."""
    parts_of(workload, variant)  # raises a refusal before a worker starts
    with Workers(monitor) as workers:
        texts = workers.start_subject(workload, variant, Method()).call(Subject.graphs)
    return Graphs(f"The update's graphs under {variant}. {workload}.", texts)
