"""Many comparisons at once: over a grid of sizes, or over the neighbours of one variant."""

import hashlib
import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sacnb.core.errors import InputError, SacnbWarning
from sacnb.core.files import (
    MAX_CHECKPOINT_MEGABYTES,
    PathLike,
    prefix_errors,
    read_json,
    read_limited,
    user_path,
    write_atomically,
)
from sacnb.core.optimizations.catalogue import CATALOGUE
from sacnb.core.optimizations.variants import Variant, own_optimizations, parts_of, variant_name, why_not
from sacnb.core.workload import Workload

from ..jobs import Monitor, StoppedError, turn
from .bench import Comparison, Variants, bench, labelled, method_from, new_result
from .own_code import fingerprint
from .result import FORMAT_VERSION, MAX_MEGABYTES, Result, check_version, structured
from .statistics import Speedup
from .workers import Workers

GridPoint = dict[str, int]


@dataclass
class Sweep:
    identity: dict[str, Any]  # what must be the same for a sweep to resume
    axes: dict[str, list[int]]
    labels: list[str]
    points: list[tuple[GridPoint, Result]] = field(default_factory=list)
    stopped: bool = False

    @property
    def caption(self) -> str:
        """What every table and plot of this sweep says about itself."""
        if not self.points:
            return "No point is measured yet."
        first = self.points[0][1]
        varied = f"The first point is {first.description}. The sweep varies {', '.join(self.axes)}. {first.method}."
        if len(self.releases) == 1:
            return f"{varied} Measured with sacnb {self.releases[0]}."
        marks = (f"{self.mark(result) or 'no mark'} for {result.release}" for _, result in self.points)
        return f"{varied} The points come from different releases of sacnb: {', '.join(dict.fromkeys(marks))}."

    @property
    def releases(self) -> list[str]:
        """The versions of sacnb that measured the points, the latest first."""
        by_age = sorted((result for _, result in self.points), key=lambda result: result.created, reverse=True)
        return list(dict.fromkeys(result.release for result in by_age))

    def mark(self, result: Result | None) -> str:
        """Return asterisks for a point from an earlier release, whose variants may have been implemented otherwise."""
        return "*" * self.releases.index(result.release) if result else ""

    def grid(self) -> list[GridPoint]:
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    def result_at(self, point: GridPoint) -> Result | None:
        return next((result for at, result in self.points if at == point), None)

    def speedup(self, label: str, point: GridPoint) -> Speedup | None:
        """None where the variant was not measured, was refused or failed."""
        result = self.result_at(point)
        ranked = result.ranking() if result else []
        return next((speedup for variant, speedup in ranked if variant.label == label), None)

    def to_json(self) -> str:
        points = [(point, result.to_dict()) for point, result in self.points]
        return json.dumps({"format_version": FORMAT_VERSION} | vars(self) | {"points": points})


def load_sweep(path: PathLike) -> Sweep:
    with prefix_errors(path):
        content = read_json(path, MAX_MEGABYTES)
        check_version(content, "points", "sweep")
        loaded = structured(Sweep, content | {"points": []}, "the sweep")
        points = structured(list[tuple[GridPoint, Any]], content["points"], "points")
        loaded.points = [(point, Result.from_dict(result)) for point, result in points]
        return loaded


def _source_by_content(workload: Workload) -> dict[str, Any]:
    """Files count for what they hold, wherever they lie. What a config holds is among the workload's settings."""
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


def _in_any_release(identity: dict[str, Any]) -> dict[str, Any]:
    """A sweep goes on after an upgrade of sacnb, in the file that the first release would have named."""
    versions = identity.get("versions")
    workload = identity.get("workload")
    if isinstance(workload, dict):  # SAC was not named then
        identity = identity | {"workload": dict(item for item in workload.items() if item != ("trainer_type", "sac"))}
    return identity | {"versions": versions | {"sacnb": "0.1.0"}} if isinstance(versions, dict) else identity


def _saved(state: Sweep, path: PathLike, source: dict[str, Any]) -> tuple[Path, list[tuple[GridPoint, Result]]]:
    """The sweep's file and the points in it. In a folder, each different sweep gets a file of its own."""
    file = user_path(path)
    identity = _in_any_release(state.identity)
    if file.suffix != ".json":
        file /= f"sweep-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:10]}.json"
    if file.exists():
        saved = load_sweep(file)
        other = _in_any_release(saved.identity)
        if other.get("source") == source:  # sacnb 0.1.0 knew files by their paths
            other["source"] = identity["source"]
        if differing := [name for name, value in identity.items() if other.get(name) != value]:
            raise InputError(f"{file}: it holds a sweep with another {differing[0]}; choose a new file")
        return file, saved.points
    return file, []


def sweep(
    workload: Workload,
    variants: Variants,
    axes: Mapping[str, Sequence[int]],
    *,
    path: PathLike | None = None,
    resume: bool = True,
    monitor: Monitor | None = None,
    **options: Any,
) -> Sweep:
    """Compare at every point of a grid. An axis is a size of the workload, or `threads` for the variants.

    With a `path` (a .json file or a folder) each finished point is saved, and the same call later resumes;
    `resume=False` measures them again. Points where a variant failed or the machine was busy are always measured again.
    """
    monitor = monitor or Monitor()
    method = method_from(options)
    names = labelled(variants)
    if not axes or not all(len(values) for values in axes.values()):
        raise InputError("a sweep needs at least one axis, and values on each")
    blank = new_result(workload, method).to_dict()
    identity = {name: blank[name] for name in ("workload", "source", "method", "machine", "versions")}
    own_code = fingerprint(entry for name in names.values() for entry in own_optimizations(name))
    identity |= {"source": _source_by_content(workload), "variant list": names, "optimization of your own": own_code}
    sorted_axes = {name: sorted(set(map(int, values))) for name, values in axes.items()}
    state = Sweep(json.loads(json.dumps(identity)), sorted_axes, list(names))
    by_path = {name: value for name, value in workload.source.items() if name != "run"}
    file, saved = _saved(state, path, json.loads(json.dumps(by_path))) if path else (None, [])
    grid = state.grid()
    sound = [(at, old) for at, old in saved if not any(each.failed or each.disturbed for each in old.variants)]
    state.points = [(at, old) for at, old in sound if resume and at in grid]
    if earlier := [release for release in state.releases if release != blank["versions"]["sacnb"]]:
        text = f"This sweep keeps points from sacnb {' and '.join(earlier)}. Pass resume=False to measure them again."
        warnings.warn(text, SacnbWarning, stacklevel=2)
    sized = [workload.resized(**{name: point[name] for name in point if name != "threads"}) for point in grid]
    try:
        with turn("a sweep", monitor), Workers(monitor, reuse=True) as workers:
            for index, (point, resized) in enumerate(zip(grid, sized, strict=True)):
                if state.result_at(point):
                    continue
                place = ", ".join(f"{name} {value}" for name, value in point.items())
                workers.monitor = monitor.part(index / len(grid), (index + 1) / len(grid), f"{place}: ")
                suffix = f"+threads={point['threads']}" if "threads" in point else ""
                here = {label: name + suffix for label, name in names.items()}
                result = Comparison(resized, here, method, workers, skip_refused=True).run()
                if result.stopped:
                    raise StoppedError
                state.points.append((point, result))
                if file:
                    others = [(at, old) for at, old in saved if not state.result_at(at)]
                    write_atomically(file, replace(state, points=state.points + others).to_json())
                monitor.report((index + 1) / len(grid), f"{place}: done", state)
    except (StoppedError, KeyboardInterrupt):
        state.stopped = True
    return state


def neighbours(workload: Workload, variant: Variant, add: Sequence[str] | None = None) -> dict[str, str]:
    """The variant, then it without each of its parts, then with each other toggle that can join it."""
    parts = parts_of(workload, variant)
    if add is None:
        add = [
            name
            for name, each in CATALOGUE.items()
            if not (each.is_setting or each.typical_setup_seconds or name == "fast")
        ]
    candidates = {variant_name(variant) if parts else "baseline (control)": parts}
    candidates |= {f"without {part}": tuple(other for other in parts if other != part) for part in parts}
    candidates |= {f"with {name}": (*parts, name) for name in add}
    distinct: dict[tuple[str, ...], str] = {}
    for label, names in candidates.items():
        if not why_not(workload, names):
            distinct.setdefault(parts_of(workload, names), label)  # a part that another includes comes back
    return {label: variant_name(names) for names, label in distinct.items()}


def ablate(workload: Workload, variant: Variant, add: Sequence[str] | None = None, **options: Any) -> Result:
    """Time a variant beside its neighbours. `add` names the toggles to try adding; by default all quick ones."""
    parts = parts_of(workload, variant)
    result = bench(workload, neighbours(workload, variant, add), reuse_workers=True, **options)
    result.skipped |= {f"with {name}": why for name in add or () if (why := why_not(workload, (*parts, name)))}
    return result
