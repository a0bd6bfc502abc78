"""Did two runs learn the same? Their TensorBoard files tell."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sacnb.errors import InputError
from sacnb.text import duration, significant
from sacnb.workloads.events import IS_TRAINING, PATTERN, Log, Point, read_log

MEASURES = {
    "Environment/Cumulative Reward": "reward",
    "Environment/Group Cumulative Reward": "group reward",
    "Self-play/ELO": "ELO",
}
FEWEST_POINTS = 3
END_SHARE = 0.2  # of the steps that both runs made; their mean there is compared
NOISES, SMALL_SHARE = 2, 0.1  # a difference within so many times the scatter, or this share of all change, is small


@dataclass(frozen=True)
class Curve:
    steps: list[int]
    seconds: list[float]  # since Unity connected, without the pauses before a resume
    values: list[float]


@dataclass(frozen=True)
class Learning:
    behavior: str
    measure: str
    curves: tuple[Curve, Curve]
    verdict: str  # alike, different or too short
    sentence: str


def training_logs(folder: Path | None, notes: list[str]) -> dict[str, list[Log]]:
    """By behaviour, the earliest first. A file that cannot be read costs a note."""
    logs: dict[str, list[Log]] = {}
    for file in sorted(folder.glob(f"*/{PATTERN}")) if folder else ():
        try:
            log = read_log(file, [*MEASURES, IS_TRAINING])
        except InputError as error:
            notes.append(f"{error}.")
            continue
        flags = [point.value for point in log.statistics.get(IS_TRAINING, ())]
        if log.statistics and (any(flags) or not flags):  # --inference writes files too
            logs.setdefault(file.parent.name, []).append(log)
    return {behavior: sorted(own, key=lambda log: log.began) for behavior, own in logs.items()}


def curve_of(logs: list[Log], tag: str) -> Curve:
    points: list[Point] = []
    elapsed = 0.0
    for log in logs:
        if own := log.statistics.get(tag):
            points = [point for point in points if point.step < own[0].step]  # a resume may go back to a checkpoint
            points += [point._replace(seconds=elapsed + point.seconds) for point in own]
        elapsed += max(each[-1].seconds for each in log.statistics.values())
    return Curve(*([point[field] for point in points] for field in range(len(Point._fields))))  # type: ignore[arg-type]


def _shown(value: float) -> str:
    return significant(value, 4 if abs(value) >= 1000 else 3)


def _level(curve: Curve, first: float, last: float) -> float:
    """The mean between these steps."""
    return float(np.interp(np.linspace(first, last, 50), curve.steps, curve.values).mean())


def _scatter(curve: Curve) -> float:
    """From one summary to the next. The median leaves out a steep rise."""
    return float(np.median(np.abs(np.diff(curve.values))))


def _reached(curve: Curve, level: float) -> str:
    return duration(next(time for time, value in zip(curve.seconds, curve.values, strict=True) if value >= level))


def _judged(measure: str, curves: tuple[Curve, Curve], names: tuple[str, str]) -> tuple[str, str]:
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    shared = [[value for step, value in zip(c.steps, c.values, strict=True) if first <= step <= last] for c in curves]
    if min(map(len, shared)) < FEWEST_POINTS:
        return "too short", f"The runs share fewer than {FEWEST_POINTS} summaries of {measure}, too few to compare."
    ends = [_level(curve, last - END_SHARE * (last - first), last) for curve in curves]
    small = max(NOISES * max(map(_scatter, curves)), SMALL_SHARE * np.ptp([*shared[0], *shared[1]]))
    is_alike = abs(ends[0] - ends[1]) <= small
    lead = "They learned alike" if is_alike else f"{names[ends[1] > ends[0]]} learned more"
    reached = " and ".join(f"{_shown(end)} in {name}" for end, name in zip(ends, names, strict=True))
    sentence = f"{lead}: up to step {last:,}, {measure} came to {reached}."
    level = min(*ends, *(max(curve.values) for curve in curves)) - small / 2
    if level > max(own[0] for own in shared):
        times = [_reached(curve, level) for curve in curves]
        sentence += f" To reach {_shown(level)}, {names[0]} took {times[0]} and {names[1]} {times[1]}."
    return "alike" if is_alike else "different", sentence


def compare_learning(
    ones: dict[str, list[Log]], others: dict[str, list[Log]], names: tuple[str, str]
) -> list[Learning]:
    """For each behaviour and measure that both have."""
    found = []
    for behavior in (name for name in ones if name in others):
        for tag, measure in MEASURES.items():
            curves = curve_of(ones[behavior], tag), curve_of(others[behavior], tag)
            if all(curve.steps for curve in curves):
                found.append(Learning(behavior, measure, curves, *_judged(measure, curves, names)))
    return found
