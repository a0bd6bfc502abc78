"""Comparison of two runs: their speed, their learning curves, and the settings that differed.

Speeds come from timers.json, and learning curves from the TensorBoard files.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike
from sacnb.core.text import duration, significant
from sacnb.train.keys import PLUGIN_KEYS
from sacnb.train.record import STOCK

from ..readers.events import IS_TRAINING, PATTERN, Log, Sample, read_log
from ..report import Files, Report, Reported, bullets, summary, table
from ..timing.run_figures import label_of
from .run import Run, read_run

MEASURES = {
    "Environment/Cumulative Reward": "reward",
    "Environment/Group Cumulative Reward": "group reward",
    "Self-play/ELO": "ELO",
}
FEWEST_POINTS = 3
END_SHARE = 0.2  # the means over this final share of the common steps are compared
# A difference is small if it is within NOISES times the scatter, or within SMALL_SHARE of the values' range.
NOISES = 2
SMALL_SHARE = 0.1


@dataclass(frozen=True)
class Curve:
    """One statistic over the course of a run."""

    steps: list[int]
    seconds: list[float]  # since Unity connected, without the pauses before a resume
    values: list[float]


@dataclass(frozen=True)
class Learning:
    """The comparison of two runs' curves for one behaviour and one measure."""

    behavior: str
    measure: str
    curves: tuple[Curve, Curve]
    verdict: str  # alike, different or too short
    sentence: str


def training_logs(folder: Path | None, notes: list[str]) -> dict[str, list[Log]]:
    """Return the training logs by behaviour, earliest first. Add a note for each unreadable file."""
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
    return {behavior: sorted(group, key=lambda log: log.began) for behavior, group in logs.items()}


def curve_of(logs: list[Log], tag: str) -> Curve:
    """Join a statistic's samples from a run's successive starts into one curve."""
    points: list[Sample] = []
    elapsed = 0.0
    for log in logs:
        if samples := log.statistics.get(tag):
            points = [point for point in points if point.step < samples[0].step]  # a resume may go back to a checkpoint
            points += [point._replace(seconds=elapsed + point.seconds) for point in samples]
        elapsed += max(series[-1].seconds for series in log.statistics.values())
    return Curve(*([point[field] for point in points] for field in range(len(Sample._fields))))  # type: ignore[arg-type]


def _reward_text(value: float) -> str:
    return significant(value, 4 if abs(value) >= 1000 else 3)


def _level(curve: Curve, first: float, last: float) -> float:
    """Return the curve's mean between steps `first` and `last`."""
    return float(np.interp(np.linspace(first, last, 50), curve.steps, curve.values).mean())


def _scatter(curve: Curve) -> float:
    """Return the median absolute change between summaries. The median ignores a steep rise."""
    return float(np.median(np.abs(np.diff(curve.values))))


def _reached(curve: Curve, level: float) -> str:
    """Return the formatted time at which the curve first reached `level`."""
    return duration(next(time for time, value in zip(curve.seconds, curve.values, strict=True) if value >= level))


def _judged(measure: str, curves: tuple[Curve, Curve], names: tuple[str, str]) -> tuple[str, str]:
    """Compare two curves at the end of their common steps. Return (verdict, sentence)."""
    first = max(curve.steps[0] for curve in curves)
    last = min(curve.steps[-1] for curve in curves)
    shared = [
        [value for step, value in zip(curve.steps, curve.values, strict=True) if first <= step <= last]
        for curve in curves
    ]
    if min(map(len, shared)) < FEWEST_POINTS:
        return "too short", f"The runs share fewer than {FEWEST_POINTS} summaries of {measure}, too few to compare."
    ends = [_level(curve, last - END_SHARE * (last - first), last) for curve in curves]
    tolerance = max(NOISES * max(map(_scatter, curves)), SMALL_SHARE * np.ptp([*shared[0], *shared[1]]))
    is_alike = abs(ends[0] - ends[1]) <= tolerance
    lead = "They learned alike" if is_alike else f"{names[ends[1] > ends[0]]} learned more"
    reached = " and ".join(f"{_reward_text(end)} in {name}" for end, name in zip(ends, names, strict=True))
    sentence = f"{lead}: up to step {last:,}, {measure} came to {reached}."
    level = min(*ends, *(max(curve.values) for curve in curves)) - tolerance / 2
    if level > max(values[0] for values in shared):
        times = [_reached(curve, level) for curve in curves]
        sentence += f" To reach {_reward_text(level)}, {names[0]} took {times[0]} and {names[1]} {times[1]}."
    return "alike" if is_alike else "different", sentence


def compare_learning(
    ones: dict[str, list[Log]], others: dict[str, list[Log]], names: tuple[str, str]
) -> list[Learning]:
    """Compare the curves of each behaviour and measure that both runs logged."""
    found = []
    for behavior in (name for name in ones if name in others):
        for tag, measure in MEASURES.items():
            curves = curve_of(ones[behavior], tag), curve_of(others[behavior], tag)
            if all(curve.steps for curve in curves):
                found.append(Learning(behavior, measure, curves, *_judged(measure, curves, names)))
    return found


WHOLE = "whole run"  # the key of the loop's time
ONE_SEED = "One run of each proves little: two runs of one config often differ too. Repeat both with other seeds."
# Options that affect where a run's files go or how it starts, but not how it trains.
UNIMPORTANT = {"run_id", "results_dir", "force", "base_port", "debug", "train_model", "load_model", "default_settings"}
VERSIONS = {"mlagents_version": "ML-Agents", "pytorch_version": "torch", "python_version": "Python"}
NOTICEABLY_LONGER = 1.1


@dataclass(frozen=True)
class RunComparison(Reported):
    """The result of `compare_runs`. Each pair is (first run, second run)."""

    names: tuple[str, str]
    steps: tuple[int, int]
    ms_per_step: dict[str, tuple[float, float]]  # by part of the loop, and then "whole run" for all of the loop
    outside_seconds: tuple[float, float] = (0.0, 0.0)  # start-up, waiting for Play and export
    learning: list[Learning] = field(default_factory=list)
    differences: dict[str, tuple[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    total_steps: tuple[int, int] = (0, 0)  # with those before a resume, which have no timers

    @property
    def headline(self) -> str:
        """A sentence that compares the speeds per step."""
        if WHOLE not in self.ms_per_step:
            return "Their speeds per step cannot be compared."
        first, second = self.ms_per_step[WHOLE]
        counts = [
            f"the last {timed:,} of its {total:,} steps, since a resume" if total > timed else f"{timed:,} steps"
            for timed, total in zip(self.steps, self.total_steps, strict=True)
        ]
        return (
            f"Per step, {self.names[1]} ({counts[1]}) trained at {significant(first / second)}x the speed "
            f"of {self.names[0]} ({counts[0]})."
        )

    @property
    def answer(self) -> list[str]:
        """The summary lines: the speed, then the learning."""
        has_several = len({item.behavior for item in self.learning}) > 1
        learned = [f"{item.behavior}: {item.sentence}" if has_several else item.sentence for item in self.learning]
        if not learned:
            return [
                self.headline,
                "Whether they learned the same is unknown: no behaviour has TensorBoard rewards in both.",
            ]
        return [self.headline, *learned, ONE_SEED]

    def _speed_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("ms per step", *self.names, "speed")]
        for part, both in self.ms_per_step.items():
            times = (significant(ms) if ms else "" for ms in both)
            speed = f"{significant(both[0] / both[1])}x" if all(both) else ""
            rows.append(("all of the training" if part == WHOLE else label_of(part), *times, speed))
        return [
            *rows,
            ("left out: start-up, waiting for Play or a lost player, export", *map(duration, self.outside_seconds), ""),
        ]

    def report(self) -> Report:
        differing = [(name, *both) for name, both in self.differences.items()]
        speeds = table(self._speed_rows() if self.ms_per_step else [])
        differences = table(differing and [("what differed", *self.names), *differing], "words")
        return Report(findings=[summary(self.answer), bullets(self.notes)], details=[speeds, differences])

    @property
    def title(self) -> str:
        return " and ".join(self.names)

    def files(self) -> Files:
        return {"comparison.json": self.to_json()}

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"answer": self.answer}, indent=2)


def _ms_per_step(run: Run) -> dict[str, float]:
    """Return the milliseconds per step for each part of the loop and for the whole; raise if they are unknown."""
    times = run.require_training()
    if run.steps <= 0 or not times.loop_seconds:
        raise InputError("its files do not tell how many steps it made")
    parts = times.loop_breakdown() | {WHOLE: times.loop_seconds}
    return {part: 1e3 * seconds / run.steps for part, seconds in parts.items()}


def _speeds(runs: tuple[Run, Run], names: tuple[str, str], problems: list[str]) -> dict[str, tuple[float, float]]:
    """Return both runs' milliseconds per step, by part. If either is unknown, add to `problems` and return {}."""
    both = []
    for run, name in zip(runs, names, strict=True):
        try:
            both.append(_ms_per_step(run))
        except InputError as error:
            problems.append(f"{name}: {error}.")
    if problems:
        return {}
    ones, others = both
    parts = sorted(ones | others, key=lambda part: (part == WHOLE, -ones.get(part, 0)))
    return {part: (ones.get(part, 0.0), others.get(part, 0.0)) for part in parts}


def _options(section: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield (dotted name, value) for each option in a nested section, except the UNIMPORTANT ones."""
    if not isinstance(section, dict):
        yield ".".join(path), str(section)[:200]
        return
    for name, inner in section.items():
        if name not in UNIMPORTANT:
            yield from _options(inner, (*path, str(name)))


def _facts(run: Run, logs: dict[str, list[Log]]) -> dict[str, str]:
    """Return a run's settings, machine and versions as text, by name."""
    sections = {name: behavior.section for name, behavior in run.behaviors.items()}
    general = {name: section for name, section in run.config.document.items() if name != "behaviors"}
    facts = {"behaviours": ", ".join(sorted(sections) or run.gauged_behaviors)}
    facts |= _options(next(iter(sections.values())) if len(sections) == 1 else sections)
    facts |= _options(general)
    facts["machine"] = ", ".join(sorted({log.host for group in logs.values() for log in group}))
    if run.times:
        facts |= {label: run.times.metadata.get(name, "").partition(" ")[0] for name, label in VERSIONS.items()}
        facts |= {"loop": run.times.loop, "environments": str(run.times.players)}
    if run.record:  # report what ran, not what the config requested
        facts = {name: value for name, value in facts.items() if name.rpartition(".")[2] not in PLUGIN_KEYS}
    if run.record or (run.times and not run.times.has_sacnb_updates):
        records = run.record.behaviors.values() if run.record else ()
        facts["update"] = ", ".join(dict.fromkeys(record.update for record in records)) or STOCK
    facts["device"] = run.stated_device or ""
    return facts


def _differences(runs: tuple[Run, Run], logs: list[dict[str, list[Log]]]) -> dict[str, tuple[str, str]]:
    """Return the facts that differ between the runs.

    A setting in only one config counts as a difference. Any other fact must be known for both runs.
    """
    ones, others = map(_facts, runs, logs)
    absent = "not set" if all(run.behaviors for run in runs) else ""
    found = {}
    for name in ones | others:
        both = ones.get(name, absent if "." in name else ""), others.get(name, absent if "." in name else "")
        if all(both) and len({"not set" if value in ("None", "[]") else value for value in both}) > 1:
            found[name] = both
    for fact, setting in {
        "environments": "env_settings.num_envs",
        "loop": "hyperparameters.loop",
        "device": "torch_settings.device",
    }.items():
        if fact in found:
            found.pop(setting, None)
    steps = sorted(run.total_steps for run in runs)
    if 0 < NOTICEABLY_LONGER * steps[0] < steps[1]:
        found["steps"] = f"{runs[0].total_steps:,}", f"{runs[1].total_steps:,}"
    return found


def compare_runs(first: PathLike, second: PathLike) -> RunComparison:
    """Compare two runs' speed, learning curves and settings.

    Speeds are per environment step and exclude start-up, so the runs may differ in length.

    Args:
        first: The reference run: a `results/<run-id>` folder, or its timers.json alone.
        second: The run to compare with it.

    Returns:
        A `RunComparison`. Print it, or pass it to `plot_comparison` or `report`.

    Example:
        print(sacnb.compare_runs("results/slow", "results/fast"))
    """
    runs = read_run(first), read_run(second)
    names = runs[0].name, runs[1].name
    if names[0] == names[1]:
        names = f"the first {names[0]}", f"the second {names[1]}"
    notes: list[str] = []
    speeds = _speeds(runs, names, notes)
    logs = [training_logs(run.folder, notes) for run in runs]
    learning = compare_learning(logs[0], logs[1], names)
    if not (speeds or learning):
        raise InputError(" ".join(notes))
    outside = [sum(run.times.outside.values()) if run.times else 0.0 for run in runs]
    for run, name in zip(runs, names, strict=True):
        notes += [f"In {name}, {sentence}" for sentence in run.fallbacks.values()]
    steps = runs[0].steps, runs[1].steps
    totals = runs[0].total_steps, runs[1].total_steps
    differences = _differences(runs, logs)
    return RunComparison(names, steps, speeds, (outside[0], outside[1]), learning, differences, notes, totals)
