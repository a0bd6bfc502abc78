"""Run sweeps (comparisons over a grid of sizes) and ablations (a variant with one part added or removed)."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from operator import itemgetter
from pathlib import Path
from typing import Any

from sacnb.core.aliases import NamedTexts, NamedValues, Names
from sacnb.core.errors import InputError
from sacnb.core.files import MAX_CHECKPOINT_MEGABYTES, PathLike, prefix_errors, read_limited, read_stored, user_path
from sacnb.core.presets import as_workload
from sacnb.core.workload import Workload
from sacnb.optimizations.catalogue import CATALOGUE
from sacnb.optimizations.variants import Variant, own_optimizations, parts_of, variant_name, why_not

from ..jobs import Monitor, StoppedError, turn, warn
from ..report import Files, Report, bullets, paragraph, table
from ..stored import Stored, csv_text
from .bench import Comparison, Variants, bench, labelled, method_from, new_result
from .migrations import migrate_sweep
from .own_code import fingerprint
from .repeat import sweep_code
from .result import Result, csv_rows, times
from .statistics import Speedup
from .timings import CHANGES_MATHS
from .workers import Workers

GridPoint = dict[str, int]
AXIS_NAMES = {"hidden_units": "layer width", "num_layers": "layers", "replay_size": "replay rows"}


def axis_name(setting: str) -> str:
    """Return a setting's name in words."""
    return AXIS_NAMES.get(setting, setting.replace("_", " "))


def place_of(point: GridPoint) -> str:
    """Name a grid point, as in "batch size 64, layer width 128"."""
    return ", ".join(f"{axis_name(name)} {value}" for name, value in point.items())


def _cell(speedup: Speedup | None) -> str:
    if not speedup:
        return ""
    return "withheld" if speedup.verdict == "withheld" else f"{times(speedup)}, {speedup.verdict}"


@dataclass
class Sweep(Stored):
    """The results of a sweep, one per measured grid point."""

    identity: NamedValues  # what must be the same for a sweep to resume
    axes: dict[str, list[int]]
    labels: list[str]
    points: list[tuple[GridPoint, Result]] = field(default_factory=list)
    stopped: bool = False

    def __post_init__(self) -> None:
        self.sort_points()

    def sort_points(self) -> None:
        """Put the points in the grid's order, whenever each was measured."""
        self.points.sort(key=lambda pair: [pair[0].get(name, 0) for name in self.axes])

    @property
    def title(self) -> str:
        return f"sweep of {self.points[0][1].title}" if self.points else "sweep"

    @property
    def caption(self) -> str:
        """The caption for this sweep's tables and plots."""
        if not self.points:
            return "No point is measured yet."
        first = self.points[0][1]
        varied = f"The sweep varies {', '.join(map(axis_name, self.axes))}. Its first point is {first.caption}"
        if len(self.releases) == 1:
            return f"{varied} Measured with sacnb {self.releases[0]}."
        marks = (f"{'*' * age or 'no mark'} for {release}" for age, release in enumerate(self.releases))
        return f"{varied} The points come from different releases of sacnb: {', '.join(marks)}."

    @property
    def is_empty(self) -> bool:
        return not self.points

    @property
    def releases(self) -> list[str]:
        """The versions of sacnb that measured the points, the latest first."""
        by_age = sorted((result for _, result in self.points), key=lambda result: result.created, reverse=True)
        return list(dict.fromkeys(result.release for result in by_age))

    def mark(self, point: GridPoint) -> str:
        """Return asterisks for a point from an earlier release, whose variants may be implemented differently."""
        result = self.result_at(point)
        return "*" * self.releases.index(result.release) if result else ""

    def grid(self) -> list[GridPoint]:
        """Return every combination of the axes' values, measured or not."""
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    def result_at(self, point: GridPoint) -> Result | None:
        return next((result for measured, result in self.points if measured == point), None)

    def speedup(self, label: str, point: GridPoint) -> Speedup | None:
        """Return a variant's speed-up at a point, or None if it was not measured, was refused or failed."""
        if not (result := self.result_at(point)):
            return None
        named = (variant for variant in result.compared if variant.label == label and not variant.failed)
        return next(map(result.speedup, named), None)

    def marked(self, label: str) -> str:
        """Return a variant's label, with a mark if the variant changes the maths."""
        measured = (variant for _, result in self.points for variant in result.variants if variant.label == label)
        return label if all(variant.exact for variant in measured) else f"{label} ({CHANGES_MATHS})"

    def to_dict(self) -> NamedValues:
        return super().to_dict() | {"points": [(point, result.to_dict()) for point, result in self.points]}

    def files(self) -> Files:
        rows = [point | row | {"sacnb": result.release} for point, result in self.points for row in csv_rows(result)]
        files: Files = {"sweep.json": self.to_json(), "sweep.csv": csv_text(rows)}
        if self.points:
            files["repeat.py"] = sweep_code(self.points[0][1], self.identity.get("variant list", {}), self.axes)
        return files

    def _standing(self, label: str) -> str:
        """Describe a variant over all the points at which it has a verdict."""
        judged = [
            (speedup, point)
            for point, _ in self.points
            if (speedup := self.speedup(label, point)) and speedup.verdict != "withheld"
        ]
        if not judged:
            return f"{label} has no verdict at any point so far."
        verdicts = Counter(speedup.verdict for speedup, _ in judged)
        best, point = max(judged, key=itemgetter(0))
        return (
            f"{self.marked(label)} is faster at {verdicts['faster']} points and slower at {verdicts['slower']}. "
            f"Its best is {times(best)}, at {place_of(point)}{self.mark(point)}."
        )

    def report(self) -> Report:
        busy = sum(result.disturbed for _, result in self.points)
        notice = (
            busy and f"Other programs spoiled {busy} of the points, which get no verdict. Run measures those again."
        )
        failures = dict.fromkeys(line for _, result in self.points for line in result.failures)
        headline = paragraph(f"{len(self.points)} of {len(self.grid())} points are measured.", "headline")
        lines = bullets([*map(self._standing, self.labels), *failures])
        rows = [
            [place_of(point) + self.mark(point), *(_cell(self.speedup(label, point)) for label in self.labels)]
            for point, _ in self.points
        ]
        speedups = table([["point", *map(self.marked, self.labels)], *rows])
        return Report([paragraph(notice, "notice")], [headline, paragraph(self.caption, "quiet"), lines], [speedups])


def load_sweep(path: PathLike) -> Sweep:
    """Read a sweep that `sweep(..., path=...)` saved.

    Args:
        path: The JSON file.

    Returns:
        A `Sweep` with the saved points.

    Example:
        sacnb.plot_sweep(sacnb.load_sweep("sweep.json"))
    """
    return read_stored(path, Sweep, "sweep", "points", migrate_sweep)


def _source_by_content(workload: Workload) -> NamedValues:
    """Return the workload's source with content hashes in place of paths, so that files may move.

    The config needs no hash, because its content is in the workload's settings.
    """
    source = {name: value for name, value in workload.source.items() if name not in ("config", "demo", "run")}
    if workload.episodes:
        digest = hashlib.sha256()
        for column in (column for episode in workload.episodes for column in episode.values()):
            digest.update(column.tobytes())
        source["demo"] = digest.hexdigest()
    if path := source.get("checkpoint"):
        with prefix_errors(path):
            source["checkpoint"] = hashlib.sha256(read_limited(path, MAX_CHECKPOINT_MEGABYTES)).hexdigest()
    return source


def _saved(state: Sweep, path: PathLike) -> tuple[Path, list[tuple[GridPoint, Result]]]:
    """Return the sweep's file and its saved points; raise if the file contains a different sweep.

    In a folder, the file is the one with the same identity. A new one is named after a hash of the identity.
    """
    file = user_path(path)
    if file.suffix != ".json":
        for candidate in sorted(file.glob("sweep-*.json")):
            with suppress(InputError):  # it may be another sweep's
                if (saved := load_sweep(candidate)).identity == state.identity:
                    return candidate, saved.points
        file /= f"sweep-{hashlib.sha256(json.dumps(state.identity).encode()).hexdigest()[:10]}.json"
    if not file.exists():
        return file, []
    saved = load_sweep(file)
    if differing := [name for name, value in state.identity.items() if saved.identity.get(name) != value]:
        raise InputError(f"{file}: it holds a sweep with another {differing[0]}; choose a new file")
    return file, saved.points


def sweep(
    workload: Workload | str,
    variants: Variants,
    axes: Mapping[str, Sequence[int]],
    *,
    path: PathLike | None = None,
    resume: bool = True,
    monitor: Monitor | None = None,
    **options: Any,
) -> Sweep:
    """Compare variants with the baseline at every point of a grid.

    Args:
        workload: The workload to resize for each point, or a preset's name.
        variants: As for `bench`. A variant that is refused at a point is skipped there.
        axes: The values for each axis. An axis is a size of the workload, or `threads` for the variants.
        path: A .json file or a folder. Each finished point is saved there, and the same call later resumes.
        resume: If false, measure saved points again. Points where a variant failed or the machine was busy are always
            measured again.
        monitor: Receives progress, and can stop the sweep.
        options: The fields of `Method`.

    Returns:
        A `Sweep`. After a stop or an interrupt it has the finished points, and `stopped` is set.

    Example:
        workload = sacnb.load_workload("3DBall")
        sacnb.plot_sweep(sacnb.sweep(workload, ["fast"], {"batch_size": [64, 256]}, path="sweep.json"))
    """
    workload = as_workload(workload)
    monitor = monitor or Monitor()
    method = method_from(options)
    names = labelled(variants)
    if not axes or not all(len(values) for values in axes.values()):
        raise InputError("a sweep needs at least one axis, and values on each")
    for name, values in axes.items():
        if not all(isinstance(value, Real) and value % 1 == 0 for value in values):
            raise InputError(f"the axis {name} takes whole numbers, not {list(values)}")
    blank = new_result(workload, method).to_dict()
    identity = {name: blank[name] for name in ("workload", "source", "method", "machine")}
    identity["versions"] = {name: version for name, version in blank["versions"].items() if name != "sacnb"}
    code_digest = fingerprint(entry for name in names.values() for entry in own_optimizations(name))
    identity |= {"source": _source_by_content(workload), "variant list": names, "optimization of your own": code_digest}
    sorted_axes = {name: sorted(set(map(int, values))) for name, values in axes.items()}
    state = Sweep(json.loads(json.dumps(identity)), sorted_axes, list(names))
    file, saved = _saved(state, path) if path else (None, [])
    grid = state.grid()
    for point, result in saved:
        if resume and point in grid and not (result.disturbed or result.failures):
            state.points.append((point, result))
    state.sort_points()
    if earlier := [release for release in state.releases if release != blank["versions"]["sacnb"]]:
        warn(f"This sweep keeps points from sacnb {' and '.join(earlier)}. Pass resume=False to measure them again.")
    sized = [workload.resized(**{name: point[name] for name in point.keys() - {"threads"}}) for point in grid]
    try:
        with turn("a sweep", monitor), Workers(monitor, reuse=True) as workers:
            for index, point in enumerate(grid):
                if state.result_at(point):
                    continue
                stage = monitor.step(index, len(grid), f"{place_of(point)}: ")
                workers.monitor = stage.part(0, 1, whole=lambda _: None)
                suffix = f"+threads={point['threads']}" if "threads" in point else ""
                point_variants = {label: name + suffix for label, name in names.items()}
                result = Comparison(sized[index], point_variants, method, workers, skip_refused=True).run()
                if result.stopped:
                    raise StoppedError
                state.points.append((point, result))
                state.sort_points()
                if file:
                    others = [pair for pair in saved if not state.result_at(pair[0])]
                    replace(state, points=state.points + others).save(file)
                stage.report(1, "done", state)
    except (StoppedError, KeyboardInterrupt):
        state.stopped = True
    return state


def neighbours(workload: Workload, variant: Variant, add: Sequence[str] | None = None) -> NamedTexts:
    """Return an ablation's variants by label: the variant, then without each part, then with each addition.

    Refused and duplicate combinations are left out.
    """
    parts = parts_of(workload, variant)
    if add is None:
        add = [
            name
            for name, entry in CATALOGUE.items()
            if entry.exact and not (entry.is_setting or entry.typical_setup_seconds or name == "fast")
        ]
    candidates = {variant_name(variant) if parts else "baseline (control)": parts}
    candidates |= {f"without {part}": tuple(other for other in parts if other != part) for part in parts}
    candidates |= {f"with {name}": (*parts, name) for name in add}
    distinct: dict[Names, str] = {}
    for label, names in candidates.items():
        if not why_not(workload, names):
            distinct.setdefault(parts_of(workload, names), label)  # removing an implied part gives a duplicate
    return {label: variant_name(names) for names, label in distinct.items()}


def ablate(workload: Workload | str, variant: Variant, add: Sequence[str] | None = None, **options: Any) -> Result:
    """Time a variant, and the same variant with each part removed and with other optimizations added.

    Args:
        workload: The network and settings to time, or a preset's name.
        variant: The variant to start from.
        add: The optimizations to try adding, one at a time. The default is every toggle with a quick set-up.
        options: `monitor`, and the fields of `Method`.

    Returns:
        A `Result` whose labels include "without <part>" and "with <name>".

    Example:
        print(sacnb.ablate(sacnb.load_workload("3DBall"), "jit_script+fork", add=[]))
    """
    workload = as_workload(workload)
    parts = parts_of(workload, variant)
    add = [add] if isinstance(add, str) else add
    result = bench(workload, neighbours(workload, variant, add), reuse_workers=True, **options)
    result.skipped |= {f"with {name}": why for name in add or () if (why := why_not(workload, (*parts, name)))}
    return result
