"""Comparison of two runs: their speed, their learning curves, and the settings that differed.

Speeds come from timers.json, and learning curves from the TensorBoard files.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sacnb.core import InputError, PathLike, duration, significant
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
MIN_POINTS = 3
END_SHARE = 0.2  # the means over this final share of the common steps are compared
# A difference is small if it is within NOISES times the scatter, or within SMALL_SHARE of the values' range.
NOISES = 2
SMALL_SHARE = 0.1
WHOLE = "whole run"  # the key of the loop's time
ONE_SEED = "One run of each proves little: two runs of one config often differ too. Repeat both with other seeds."
# Options that affect where a run's files go or how it starts, but not how it trains.
UNIMPORTANT = {"run_id", "results_dir", "force", "base_port", "debug", "train_model", "load_model", "default_settings"}
VERSIONS = {"mlagents_version": "ML-Agents", "pytorch_version": "torch", "python_version": "Python"}
NOTICEABLY_LONGER = 1.1
# A fact about what ran, and the setting that only repeats it.
REPEATED = {"environments": "env_settings.num_envs", "loop": "hyperparameters.loop", "device": "torch_settings.device"}
Texts = tuple[str, str]  # for the first run and for the second
Logs = dict[str, list[Log]]  # by behaviour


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
    curves: list[Curve]
    verdict: str  # alike, different or too short
    sentence: str


def _training_logs(run: Run, notes: list[str]) -> Logs:
    """Return the training logs by behaviour. Add a note for each unreadable file."""
    logs: Logs = {}
    for file in sorted(run.path.glob(f"*/{PATTERN}")):
        try:
            log = read_log(file, [*MEASURES, IS_TRAINING])
        except InputError as error:
            notes.append(f"{error}.")
            continue
        flags = [point.value for point in log.statistics.get(IS_TRAINING, ())]
        if log.statistics and (any(flags) or not flags):  # --inference writes files too
            logs.setdefault(file.parent.name, []).append(log)
    return logs


def _curve(logs: list[Log], tag: str) -> Curve | None:
    """Join a statistic's samples from a run's successive starts into one curve, or return None if it has none."""
    points: list[Sample] = []
    elapsed = 0.0
    for log in sorted(logs, key=lambda log: log.began):
        if samples := log.statistics.get(tag):
            points = [point for point in points if point.step < samples[0].step]  # a resume may go back to a checkpoint
            points += [point._replace(seconds=elapsed + point.seconds) for point in samples]
        elapsed += max(series[-1].seconds for series in log.statistics.values())
    return Curve(*map(list, zip(*points, strict=True))) if points else None


def _reward_text(value: float) -> str:
    return significant(value, 4 if abs(value) >= 1000 else 3)


def _judged(measure: str, curves: list[Curve], names: Texts) -> tuple[str, str]:
    """Compare two curves at the end of their common steps. Return (verdict, sentence)."""
    first = max(curve.steps[0] for curve in curves)
    last = min(curve.steps[-1] for curve in curves)
    shared = [
        [value for step, value in zip(curve.steps, curve.values, strict=True) if first <= step <= last]
        for curve in curves
    ]
    if min(map(len, shared)) < MIN_POINTS:
        return "too short", f"The runs share fewer than {MIN_POINTS} summaries of {measure}, too few to compare."
    final_steps = np.linspace(last - END_SHARE * (last - first), last, 50)
    ends = [np.interp(final_steps, curve.steps, curve.values).mean() for curve in curves]
    scatter = max(np.median(abs(np.diff(curve.values))) for curve in curves)  # the median ignores a steep rise
    tolerance = max(NOISES * scatter, SMALL_SHARE * np.ptp(shared[0] + shared[1]))
    is_alike = abs(ends[0] - ends[1]) <= tolerance
    lead = "They learned alike" if is_alike else f"{names[np.argmax(ends)]} learned more"
    reached = f"{_reward_text(ends[0])} in {names[0]} and {_reward_text(ends[1])} in {names[1]}"
    sentence = f"{lead}: up to step {last:,}, {measure} came to {reached}."
    level = min(*ends, *(max(curve.values) for curve in curves)) - tolerance / 2
    if level > max(values[0] for values in shared):
        times = [duration(curve.seconds[np.argmax(np.array(curve.values) >= level)]) for curve in curves]
        sentence += f" To reach {_reward_text(level)}, {names[0]} took {times[0]} and {names[1]} {times[1]}."
    return "alike" if is_alike else "different", sentence


def _learning(logs: list[Logs], names: Texts) -> Iterator[Learning]:
    """Compare the curves of each behaviour and measure that both runs logged."""
    for behavior in logs[0]:
        for tag, measure in MEASURES.items():
            curves = [curve for of_run in logs if (curve := _curve(of_run.get(behavior, []), tag))]
            if len(curves) == 2:
                yield Learning(behavior, measure, curves, *_judged(measure, curves, names))


@dataclass(frozen=True)
class RunComparison(Reported):
    """The result of `compare_runs`. Each pair is (first run, second run)."""

    names: Texts
    steps: tuple[int, int]
    ms_per_step: dict[str, tuple[float, float]]  # by part of the loop, and then "whole run" for all of the loop
    outside_seconds: tuple[float, float]  # start-up, waiting for Play and export
    learning: list[Learning]
    differences: dict[str, Texts]
    notes: list[str]
    total_steps: tuple[int, int]  # with those before a resume, which have no timers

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
        if not self.learning:
            unknown = "Whether they learned the same is unknown: no behaviour has TensorBoard rewards in both."
            return [self.headline, unknown]
        has_several = len({item.behavior for item in self.learning}) > 1
        learned = [f"{item.behavior}: {item.sentence}" if has_several else item.sentence for item in self.learning]
        return [self.headline, *learned, ONE_SEED]

    def report(self) -> Report:
        speeds = []
        for part, (first, second) in self.ms_per_step.items():
            label = "all of the training" if part == WHOLE else label_of(part)
            times = [significant(ms) if ms else "" for ms in (first, second)]
            speeds.append([label, *times, f"{significant(first / second)}x" if first and second else ""])
        outside = [
            "left out: start-up, waiting for Play or a lost player, export",
            *map(duration, self.outside_seconds),
            "",
        ]
        differing = [[name, *both] for name, both in self.differences.items()]
        details = [
            table(speeds and [["ms per step", *self.names, "speed"], *speeds, outside]),
            table(differing and [["what differed", *self.names], *differing], "words"),
        ]
        return Report(findings=[summary(self.answer), bullets(self.notes)], details=details)

    @property
    def title(self) -> str:
        return " and ".join(self.names)

    def files(self) -> Files:
        return {"comparison.json": self.to_json()}

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"answer": self.answer}, indent=2)


def _ms_per_step(run: Run, problems: list[str]) -> dict[str, float]:
    """Return the milliseconds per step for each part of the loop and the whole. If unknown, add to `problems`."""
    if run.why_no_training or run.steps <= 0 or not run.times.loop_seconds:
        reason = run.why_no_training or "its files do not tell how many steps it made"
        problems.append(f"{run.name}: {reason}.")
        return {}
    parts = run.times.loop_parts | {WHOLE: run.times.loop_seconds}
    return {part: 1e3 * seconds / run.steps for part, seconds in parts.items()}


def _options(section: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield (dotted name, value) for each option in a nested section, except the UNIMPORTANT ones."""
    for name, value in section.items():
        if name in UNIMPORTANT:
            continue
        if isinstance(value, dict):
            yield from _options(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", str(value)[:200]


def _facts(run: Run, logs: Logs) -> dict[str, str]:
    """Return a run's settings, machine and versions as text, by name."""
    sections = {name: behavior.section for name, behavior in run.behaviors.items()}
    facts = {"behaviours": ", ".join(sorted(run.behavior_names))}
    facts |= _options(next(iter(sections.values())) if len(sections) == 1 else sections)
    facts |= _options(run.config.document | {"behaviors": {}})
    facts["machine"] = ", ".join(sorted({log.host for group in logs.values() for log in group}))
    if run.times:
        facts |= {label: run.times.metadata.get(name, "").partition(" ")[0] for name, label in VERSIONS.items()}
        facts |= {"loop": run.times.loop, "environments": str(run.times.players)}
    if run.record:  # report what ran, not what the config requested
        facts = {name: value for name, value in facts.items() if name.rpartition(".")[2] not in PLUGIN_KEYS}
        facts["update"] = ", ".join(dict.fromkeys(record.update for record in run.record.behaviors.values())) or STOCK
    elif run.times and not run.times.has_sacnb_updates:
        facts["update"] = STOCK
    facts["device"] = run.stated_device or ""
    return facts


def _differences(runs: list[Run], logs: list[Logs]) -> dict[str, Texts]:
    """Return the facts that differ between the runs.

    A setting in only one config counts as a difference. Any other fact must be known for both runs.
    """
    ones, others = map(_facts, runs, logs)
    absent = "not set" if all(run.behaviors for run in runs) else ""
    found = {}
    for name in ones | others:
        default = absent if "." in name else ""
        both = ones.get(name, default), others.get(name, default)
        if all(both) and len({"not set" if value in ("None", "[]") else value for value in both}) > 1:
            found[name] = both
    for fact, setting in REPEATED.items():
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
    runs = [read_run(first), read_run(second)]
    one, other = runs
    if one.name == other.name:
        one.name = f"the first {one.name}"
        other.name = f"the second {other.name}"
    names = one.name, other.name
    notes: list[str] = []
    ones, others = (_ms_per_step(run, notes) for run in runs)
    parts = sorted(ones | others, key=lambda part: (part == WHOLE, -ones.get(part, 0)))
    speeds = {part: (ones.get(part, 0.0), others.get(part, 0.0)) for part in parts if ones and others}
    logs = [_training_logs(run, notes) for run in runs]
    learning = list(_learning(logs, names))
    if not (speeds or learning):
        raise InputError(" ".join(notes))
    return RunComparison(
        names,
        (one.steps, other.steps),
        speeds,
        (sum(one.times.outside.values()), sum(other.times.outside.values())),
        learning,
        _differences(runs, logs),
        notes + [f"In {run.name}, {sentence}" for run in runs for sentence in run.fallbacks.values()],
        (one.total_steps, other.total_steps),
    )
