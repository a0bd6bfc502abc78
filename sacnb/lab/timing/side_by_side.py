"""Saved results or sweeps side by side, as from two machines."""

import json
from dataclasses import dataclass

from sacnb.core.text import significant

from ..report import Files, Report, Reported, bullets, paragraph, summary, table
from ..stored import csv_text
from .result import Result, conclusion, csv_rows, problems, standing, times
from .sweeps import Sweep, place_of

Places = dict[str, Result]  # a sweep's results by point; a single result has the place ""


def places_of(saved: Result | Sweep) -> Places:
    """Return the results by place, each against its baseline, so that their speed-ups mean the same."""
    if isinstance(saved, Result):
        return {"": saved.against("baseline")}
    return {place_of(point): result for point, result in saved.points}


def _machine(result: Result) -> str:
    machine = result.machine
    parts = [machine.get("processor"), f"{machine.get('cores')} cores", machine.get("gpu"), machine.get("system")]
    versions = [f"torch {result.versions.get('torch')}", f"sacnb {result.release}"]
    return ", ".join(str(part) for part in parts + versions if part)


def _cells(result: Result | None, label: str) -> list[str]:
    """Return a variant's median time, and its speed-up with the verdict."""
    if not result or label not in [variant.label for variant in result.variants]:
        return ["", "not measured"]
    variant = result[label]
    seconds = result.seconds(variant)
    verdict = standing(result, variant)
    if variant in result.compared and result.ratio_so_far(variant) and (speedup := result.speedup(variant)):
        verdict = verdict if variant.failed else f"{times(speedup)}, {verdict}"
    return [significant(1e3 * seconds) if seconds else "", verdict]


def _work(result: Result) -> tuple:
    """Return all that decides the work in one sample. A behaviour's name does not."""
    return result.workload | {"name": ""}, str(result.method)


@dataclass
class SideBySide(Reported):
    """The result of `compare_results`. Each speed-up is over the baseline of its own side."""

    sides: dict[str, Places]  # by name; none is empty

    @property
    def title(self) -> str:
        return " and ".join(self.sides)

    @property
    def places(self) -> list[str]:
        return list(dict.fromkeys(place for side in self.sides.values() for place in side))

    def _at(self, place: str) -> list[Result]:
        return [side[place] for side in self.sides.values() if place in side]

    @property
    def labelled_results(self) -> dict[str, Result]:
        """Every result, by its side's name and its place."""
        return {
            f"{name}, {place}" if place else name: side[place]
            for place in self.places
            for name, side in self.sides.items()
            if place in side
        }

    @property
    def descriptions(self) -> list[str]:
        """A line for each side: its machine, and what it timed."""
        firsts = {name: next(iter(side.values())) for name, side in self.sides.items()}
        return [f"{name}: {_machine(result)}. {result.caption}" for name, result in firsts.items()]

    @property
    def caption(self) -> str:
        return " ".join([*self.descriptions, self.warning]).strip()

    @property
    def warning(self) -> str:
        """A sentence if the sides did not time the same work, else ""."""
        for first, *others in map(self._at, self.places):
            if any(_work(other) != _work(first) for other in others):
                return "These timed different workloads or modes, so their differences are not only the machines'."
        return ""

    def report(self) -> Report:
        rows = [["variant", *(f"{name}: {column}" for name in self.sides for column in ("median ms", "speed-up"))]]
        for place in self.places:
            for label in dict.fromkeys(variant.label for result in self._at(place) for variant in result.variants):
                cells = [cell for side in self.sides.values() for cell in _cells(side.get(place), label)]
                rows.append([f"{label}, at {place}" if place else label, *cells])
        answer = [f"{name}: {conclusion(side[''])}" for name, side in self.sides.items() if "" in side]
        troubles = [f"{name}: {line}" for name, result in self.labelled_results.items() for line in problems(result)]
        meaning = paragraph("A speed-up is over the baseline on the same machine, with its 95% interval.", "quiet")
        return Report(
            [summary(answer), paragraph(self.warning, "notice")],
            [bullets(self.descriptions, "quiet"), table(rows), meaning, bullets(troubles)],
        )

    def _rows(self) -> list[dict]:
        return [{"side": name} | row for name, result in self.labelled_results.items() for row in csv_rows(result)]

    def to_json(self) -> str:
        return json.dumps({"sides": self.descriptions, "warning": self.warning, "rows": self._rows()}, indent=2)

    def files(self) -> Files:
        return {"comparison.csv": csv_text(self._rows())}
