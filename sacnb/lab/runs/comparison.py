"""Comparison of two runs, or of two groups of seeds: their speed, their learning, and the settings that differed.

Speeds come from timers.json, and learning curves from the TensorBoard files.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, mean
from typing import Any

import numpy as np

from sacnb.core.aliases import NamedFloats, NamedTexts, NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike
from sacnb.core.text import counted, duration, significant
from sacnb.unity.keys import PLUGIN_KEYS
from sacnb.unity.record import STOCK

from ..readers.events import MEASURES, Log, Sample
from ..readers.shapes import ModelShapes
from ..report import Files, Report, Reported, bullets, summary, table
from ..stored import Number
from ..timing.run_figures import label_of
from .run import Run, read_run

MIN_POINTS = 3
END_SHARE = 0.2  # the means over this final share of the common steps are compared
# A difference is small if it is within NOISES times the scatter, or within SMALL_SHARE of the values' range.
NOISES = 2
SMALL_SHARE = 0.1
SEED = "env_settings.seed"
WHOLE = "whole run"  # the key of the loop's time
LEADS = {"alike": "They learned alike", "unclear": "More seeds must tell whether they learned alike"}
ONE_SEED = (
    "One run of each proves little: two runs of one config often differ too. "
    "Repeat both with other seeds, and give several runs a side (to the command: A1 A2 A3 --against B1 B2 B3)."
)
# Options that affect where a run's files go or how it starts, but not how it trains.
UNIMPORTANT = {"run_id", "results_dir", "force", "base_port", "debug", "train_model", "load_model", "default_settings"}
VERSIONS = {"mlagents_version": "ML-Agents", "pytorch_version": "torch", "python_version": "Python"}
NOTICEABLY_LONGER = 1.1
RUN_TO_RUN = 1.05  # two runs of one config differ in speed by at least about this factor
NAMED_DIFFERENCES = 6  # in the summary
WHAT_RAN = ("trainer_type", "update", "loop")  # the summary names these differences first
# A fact about what ran, and the setting that only repeats it.
REPEATED = {"environments": "env_settings.num_envs", "loop": "hyperparameters.loop", "device": "torch_settings.device"}
Interval = tuple[Number, Number] | None  # 95%, over the seeds; None unless each side has several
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
    curves: list[Curve]  # each side's mean
    verdict: str  # alike, different, unclear or too short
    sentence: str
    threshold: float | None = None  # the largest difference that counts as alike
    interval: Interval = None  # of the second side's final value minus the first's


def _training_logs(run: Run) -> Logs:
    """Return the logs of the launches that trained, by behaviour."""
    logs: Logs = {}
    for launch in run.history.launches:
        for behavior, log in launch.logs.items():
            if launch.is_training and log.summaries:
                logs.setdefault(behavior, []).append(log)
    return logs


def _curve(logs: list[Log], tag: str) -> Curve | None:
    """Join a statistic's samples from a run's successive starts into one curve, or return None if it has none."""
    points: list[Sample] = []
    elapsed = 0.0
    for log in logs:
        if samples := log.statistics.get(tag):
            points = [point for point in points if point.step < samples[0].step]  # a resume may go back to a checkpoint
            points += [point._replace(seconds=elapsed + point.seconds) for point in samples]
        elapsed += log.summaries[-1][1]
    return Curve(*map(list, zip(*points, strict=True))) if points else None


def _reward_text(value: float) -> str:
    return significant(round(value, 5) or 0, 4 if abs(value) >= 1000 else 3)


def welch_interval(ones: Sequence[float], others: Sequence[float]) -> Interval:
    """Return Welch's interval for the mean of `others` minus the mean of `ones`."""
    if min(len(ones), len(others)) < 2:
        return None
    from scipy.stats import ttest_ind

    if len(set(ones)) == len(set(others)) == 1:  # without any scatter, the test is undefined
        return others[0] - ones[0], others[0] - ones[0]
    low, high = ttest_ind(others, ones, equal_var=False).confidence_interval()
    return float(low), float(high)


def _mean_curve(seeds: list[Curve]) -> Curve:
    """Return the seeds' mean, at the summaries of the one that ended first."""
    steps = min(seeds, key=lambda curve: curve.steps[-1]).steps
    seconds, values = np.mean(
        [[np.interp(steps, curve.steps, series) for series in (curve.seconds, curve.values)] for curve in seeds], axis=0
    )
    return Curve(steps, seconds.tolist(), values.tolist())


def _judged(behavior: str, measure: str, sides: list[list[Curve]], names: Texts) -> Learning:
    """Compare two sides' curves at the end of their common steps."""
    curves = list(map(_mean_curve, sides))
    first = max(curve.steps[0] for curve in curves)
    last = min(curve.steps[-1] for curve in curves)
    shared = [
        [value for step, value in zip(curve.steps, curve.values, strict=True) if first <= step <= last]
        for curve in curves
    ]
    if min(map(len, shared)) < MIN_POINTS:
        sentence = f"The runs share fewer than {MIN_POINTS} summaries of {measure}, too few to compare."
        return Learning(behavior, measure, curves, "too short", sentence)
    final_steps = np.linspace(last - END_SHARE * (last - first), last, 50)
    by_seed = [[fmean(np.interp(final_steps, curve.steps, curve.values)) for curve in side] for side in sides]
    ends = list(map(fmean, by_seed))
    scatter = max(np.median(abs(np.diff(curve.values))) for curve in curves)  # the median ignores a steep rise
    threshold = float(max(NOISES * scatter, SMALL_SHARE * np.ptp(shared[0] + shared[1])))
    difference = ends[1] - ends[0]
    interval = welch_interval(*by_seed)
    low, high = interval or (difference, difference)
    if max(-low, high) <= threshold:
        verdict = "alike"
    else:
        verdict = "different" if abs(difference) > threshold and low * high > 0 else "unclear"
    lead = LEADS.get(verdict, f"{names[difference > 0]} learned more")
    spread = f" (95% interval: {_reward_text(low)} to {_reward_text(high)})" if interval else ""
    sentence = (
        f"{lead}: up to step {last:,}, {measure} came to {_reward_text(ends[0])} in {names[0]} and "
        f"{_reward_text(ends[1])} in {names[1]}. The difference is {_reward_text(difference)}{spread}, "
        f"and up to ±{_reward_text(threshold)} counts as alike."
    )
    level = min(*ends, *(max(curve.values) for curve in curves)) - threshold / 2
    if level > max(values[0] for values in shared):
        times = [duration(curve.seconds[np.argmax(np.array(curve.values) >= level)]) for curve in curves]
        sentence += f" To reach {_reward_text(level)}, {names[0]} took {times[0]} and {names[1]} {times[1]}."
    return Learning(behavior, measure, curves, verdict, sentence, threshold, interval)


def _learning(logs: list[list[Logs]], names: Texts) -> Iterator[Learning]:
    """Compare the curves of each behaviour and measure that both sides logged."""
    for behavior in dict.fromkeys(name for of_run in logs[0] for name in of_run):
        for tag, measure in MEASURES.items():
            sides = [[curve for of_run in side if (curve := _curve(of_run.get(behavior, []), tag))] for side in logs]
            if all(sides):
                yield _judged(behavior, measure, sides, names)


@dataclass(frozen=True)
class RunComparison(Reported):
    """The result of `compare_runs`. Each pair is (first side, second side), and a side's figure is its seeds' mean."""

    names: Texts
    steps: tuple[int, int]
    ms_per_step: dict[str, tuple[Number, Number]]  # by part of the loop, and then "whole run" for all of the loop
    outside_seconds: tuple[Number, Number]  # start-up, waiting for Play and export
    learning: list[Learning]
    differences: dict[str, Texts]
    notes: list[str]
    total_steps: tuple[int, int]  # with those before a resume, which have no timers
    seeds: tuple[int, int] = (1, 1)
    speed_interval: Interval = None  # of the second side's speed over the first's
    caption: str = ""  # for plots
    other_task: str = ""  # what shows that the runs are of different tasks, if they are

    @property
    def headline(self) -> str:
        """A sentence that compares the speeds per step."""
        if self.other_task:
            return f"No verdict on speed: the runs are of different tasks. {self.other_task}."
        if not all(self.ms_per_step.get(WHOLE, [0])):
            return "Their speeds per step cannot be compared."
        first, second = self.ms_per_step[WHOLE]
        counts = [
            f"{timed:,.0f} of its {total:,.0f} steps, as it was resumed" if total > timed else f"{timed:,.0f} steps"
            for timed, total in zip(self.steps, self.total_steps, strict=True)
        ]
        spread = f" (95% interval: {' to '.join(map(significant, self.speed_interval))})" if self.speed_interval else ""
        low, high = self.speed_interval or (first / second / RUN_TO_RUN, first / second * RUN_TO_RUN)
        lead = "Neither was clearly faster" if low <= 1 <= high else f"{self.names[low > 1]} was faster"
        return (
            f"{lead}. Per step, {self.names[1]} ({counts[1]}) trained at {significant(first / second)}x{spread} "
            f"the speed of {self.names[0]} ({counts[0]})."
        )

    @property
    def answer(self) -> list[str]:
        """The summary lines: the speed, what else differed, and the learning."""
        lines = [self.headline]
        ranked = sorted(self.differences.items(), key=lambda item: item[0] not in WHAT_RAN)
        named = [f"{name.rpartition('.')[2]} ({one} against {other})" for name, (one, other) in ranked]
        if named:
            more = " and more, listed below" * (len(named) > NAMED_DIFFERENCES)
            lines.append(f"What else differed: {', '.join(named[:NAMED_DIFFERENCES])}{more}.")
        if not self.learning:
            unknown = "Whether they learned the same is unknown: no behaviour has TensorBoard rewards in both."
            return [*lines, unknown]
        has_several = len({item.behavior for item in self.learning}) > 1
        learned = [f"{item.behavior}: {item.sentence}" if has_several else item.sentence for item in self.learning]
        return [*lines, *learned, *([ONE_SEED] if min(self.seeds) < 2 else [])]

    def report(self) -> Report:
        speeds = []
        for part, (first, second) in self.ms_per_step.items():
            label = "all of the training" if part == WHOLE else label_of(part)
            times = [significant(ms) if ms else "" for ms in (first, second)]
            has_ratio = first and second and not self.other_task
            speeds.append([label, *times, f"{significant(first / second)}x" if has_ratio else ""])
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


def _ms_per_step(run: Run, problems: list[str]) -> NamedFloats:
    """Return the milliseconds per step for each part of the loop and the whole. If unknown, add to `problems`."""
    if run.why_no_speed or run.steps <= 0 or not run.times.loop_seconds:
        reason = run.why_no_speed or "its files do not tell closely enough how many steps it made"
        problems.append(f"The speed of {run.name} is unknown: {reason}.")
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


def _facts(run: Run) -> NamedTexts:
    """Return a run's settings, machine and versions as text, by name."""
    sections = {name: behavior.section for name, behavior in run.behaviors.items()}
    facts = {"behaviours": ", ".join(sorted(run.behavior_names))}
    facts |= _options(next(iter(sections.values())) if len(sections) == 1 else sections)
    facts |= _options(run.config.document | {"behaviors": {}})
    facts["machine"] = ", ".join(sorted({log.host for logs in _training_logs(run).values() for log in logs}))
    if run.record:  # report what ran, not what the config requested
        facts = {name: value for name, value in facts.items() if name.rpartition(".")[2] not in PLUGIN_KEYS}
        facts["update"] = ", ".join(dict.fromkeys(record.update for record in run.record.behaviors.values())) or STOCK
        facts["loop"] = run.record.loop
    elif run.behaviors and not run.history.training.uses_plugin:
        facts |= {"update": STOCK, "loop": STOCK}
    if run.timed.is_training:
        facts |= {label: run.times.metadata.get(name, "").partition(" ")[0] for name, label in VERSIONS.items()}
        facts |= {"loop": run.times.loop, "environments": str(run.times.players)}
        if not run.times.has_sacnb_updates and run.times.updates:
            facts["update"] = STOCK
    facts["device"] = run.stated_device or ""
    return facts


def _differences(*runs: Run) -> dict[str, Texts]:
    """Return the facts that differ between the runs.

    A setting in only one config counts, if both configs have its section. Any other fact must be known for both runs.
    """
    ones, others = map(_facts, runs)
    sections = [run.config.document.keys() for run in runs]
    one_sided = sections[0] ^ sections[1]  # a launch that has not ended tells only its behaviours' settings
    absent = "not set" if all(run.behaviors for run in runs) else ""
    found = {}
    for name in ones | others:
        default = absent if "." in name and name.partition(".")[0] not in one_sided else ""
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


def _task_of(run: Run, behavior: str) -> NamedValues:
    """Return the sizes of a behaviour's observations and actions, as far as the run's files tell them."""
    shapes = run.shapes.get(behavior, ModelShapes())
    sizes = {
        "observed values": shapes.observations and sum(map(math.prod, shapes.observations)),
        "continuous actions": shapes.continuous,
        "action branches": shapes.branches,
    }
    return {name: size for name, size in sizes.items() if size is not None}


def _other_task(one: Run, other: Run) -> str:
    """Return what shows that two runs are of different tasks, or "" if nothing does."""
    ones, others = ({name.replace(" ", "") for name in run.behavior_names} for run in (one, other))
    has_all_names = one.behaviors and other.behaviors  # timers alone lack a behaviour that wrote no summary
    if ones and others and (ones != others if has_all_names else ones.isdisjoint(others)):
        return f"One trained {' and '.join(one.behavior_names)}, and the other {' and '.join(other.behavior_names)}"
    for behavior in one.behaviors:
        first, second = _task_of(one, behavior), _task_of(other, behavior)
        for name, size in first.items():
            if second.get(name, size) != size:
                return f"The {name} of {behavior} are {size} in one, and {second[name]} in the other"
    return ""


def _means(sides: Iterable[list], figure: Callable[..., float]) -> Any:
    """Return the mean of a figure for each side. A mean of whole numbers that is whole stays an int."""
    return tuple(mean(map(figure, side)) for side in sides)


def _side(paths: Any, notes: list[str]) -> list[Run]:
    """Read one run or several seeds; raise if there is none, or if one is given twice.

    An unfinished seed is left out beside finished ones, since it would cut all their curves short.
    """
    runs = list(map(read_run, paths if isinstance(paths, list | tuple) else [paths]))
    if not runs or len({run.path.resolve() for run in runs}) < len(runs):
        raise InputError("each side needs at least one run, and none may be given twice")
    finished = [run for run in runs if not run.is_unfinished]
    if not finished:
        return runs
    notes += [f"{run.name} is left out, because it has not ended." for run in runs if run.is_unfinished]
    return finished


def compare_runs(first: PathLike | Sequence[PathLike], second: PathLike | Sequence[PathLike]) -> RunComparison:
    """Compare two runs' speed, learning curves and settings.

    Speeds are per environment step and exclude start-up, so the runs may differ in length.

    Args:
        first: The reference run: a `results/<run-id>` folder, or its timers.json alone. A list is several seeds.
        second: The run or the seeds to compare with it.

    Returns:
        A `RunComparison`. Print it, or pass it to `plot_comparison` or `report`.

    Example:
        print(sacnb.compare_runs("results/slow", "results/fast"))
    """
    notes: list[str] = []
    sides = _side(first, notes), _side(second, notes)
    one, other = (
        f"{side[0].name} and {counted(len(side) - 1, 'other seed')}" if side[1:] else side[0].name for side in sides
    )
    names = (f"Run 1 ({one})", f"Run 2 ({other})") if one == other else (one, other)
    timed = [[parts for run in side if (parts := _ms_per_step(run, notes))] for side in sides]
    timed_runs = [[run for run in side if run.steps and not run.why_no_speed] or side for side in sides]
    labels = dict.fromkeys(part for side in timed for parts in side for part in parts if all(timed))
    speeds = {part: _means(timed, lambda parts, part=part: parts.get(part, 0)) for part in labels}
    notes += [f"{note}." for side in sides for run in side for note in run.history.notes]
    learning = list(_learning([list(map(_training_logs, side)) for side in sides], names))
    other_task = next(filter(None, (_other_task(sides[0][0], run) for run in sides[0][1:] + sides[1])), "")
    if not (speeds or learning):
        raise InputError(f"the runs are of different tasks. {other_task}." if other_task else " ".join(notes))
    for side in sides:
        for run in side:
            notes += [f"In {run.name}, {sentence}" for sentence in (*run.fallbacks.values(), *run.changed_maths)]
            if unlike := _differences(side[0], run).keys() - {SEED}:
                notes.append(
                    f"{run.name} differs from {side[0].name} in more than its seed: {', '.join(sorted(unlike))}."
                )
    log_speeds = ([-math.log(parts[WHOLE]) for parts in side] for side in timed)
    log_interval = None if other_task else welch_interval(*log_speeds)
    return RunComparison(
        names,
        _means(timed_runs, lambda run: run.steps),
        dict(sorted(speeds.items(), key=lambda item: (item[0] == WHOLE, -item[1][0]))),
        _means(timed_runs, lambda run: sum(run.times.outside.values())),
        learning,
        _differences(sides[0][0], sides[1][0]),
        notes,
        _means(timed_runs, lambda run: run.total_steps),
        (len(sides[0]), len(sides[1])),
        log_interval and (math.exp(log_interval[0]), math.exp(log_interval[1])),
        " ".join(side[0].caption for side in sides),
        other_task,
    )
