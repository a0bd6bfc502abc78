"""Two runs side by side: which was faster, whether they learned the same, and what else differed."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from sacnb import markup
from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.measure.run_figures import label_of
from sacnb.runs.learning import Learning, compare_learning, training_logs
from sacnb.runs.run import Run, read_run
from sacnb.text import duration, plain_table, significant, wrapped
from sacnb.workloads.config import PLUGIN_KEYS
from sacnb.workloads.events import Log
from sacnb.workloads.run_record import STOCK

WHOLE = "whole run"  # the key of the loop's time
ONE_SEED = "One run of each proves little: two runs of one config often differ too. Repeat both with other seeds."
# Options that say where a run's files lie or how it was started, and not how it trained.
UNIMPORTANT = {"run_id", "results_dir", "force", "base_port", "debug", "train_model", "load_model", "default_settings"}
VERSIONS = {"mlagents_version": "ML-Agents", "pytorch_version": "torch", "python_version": "Python"}
NOTICEABLY_LONGER = 1.1


@dataclass(frozen=True)
class RunComparison:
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
        has_several = len({each.behavior for each in self.learning}) > 1
        learned = [f"{each.behavior}: {each.sentence}" if has_several else each.sentence for each in self.learning]
        if not learned:
            return [
                self.headline,
                "Whether they learned the same is unknown: no behaviour has TensorBoard rewards in both.",
            ]
        return [self.headline, *learned, ONE_SEED]

    def _speed_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("ms per step", *self.names, "speed")]
        for part, both in self.ms_per_step.items():
            times = (significant(own) if own else "" for own in both)
            speed = f"{significant(both[0] / both[1])}x" if all(both) else ""
            rows.append(("all of the training" if part == WHOLE else label_of(part), *times, speed))
        return [
            *rows,
            ("left out: start-up, waiting for Play or a lost player, export", *map(duration, self.outside_seconds), ""),
        ]

    def _tables(self) -> dict[str, list[tuple[str, ...]]]:
        """By their kind of markup."""
        tables = {"": self._speed_rows()} if self.ms_per_step else {}
        differing = [(name, *both) for name, both in self.differences.items()]
        return tables | ({"words": [("what differed", *self.names), *differing]} if differing else {})

    def __str__(self) -> str:
        notes = "\n".join(map(wrapped, self.notes))
        return "\n\n".join(filter(None, ["\n".join(self.answer), notes, *map(plain_table, self._tables().values())]))

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"answer": self.answer}, indent=2)

    def answer_html(self) -> str:
        return markup.answer(self.answer, ends_with_advice=False) + markup.bullets(self.notes, "")

    def details_html(self) -> str:
        return "".join(markup.table(rows, kind) for kind, rows in self._tables().items())

    def _repr_html_(self) -> str:
        return markup.styled(self.answer_html(), self.details_html())


def _ms_per_step(run: Run) -> dict[str, float]:
    times = run.require_training()
    if run.steps <= 0 or not times.loop_seconds:
        raise InputError("its files do not tell how many steps it made")
    parts = times.loop_breakdown() | {WHOLE: times.loop_seconds}
    return {part: 1e3 * seconds / run.steps for part, seconds in parts.items()}


def _speeds(runs: tuple[Run, Run], names: tuple[str, str], problems: list[str]) -> dict[str, tuple[float, float]]:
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
    if not isinstance(section, dict):
        yield ".".join(path), str(section)[:200]
        return
    for name, inner in section.items():
        if name not in UNIMPORTANT:
            yield from _options(inner, (*path, str(name)))


def _facts(run: Run, logs: dict[str, list[Log]]) -> dict[str, str]:
    sections = {name: behavior.section for name, behavior in run.behaviors.items()}
    general = {name: own for name, own in run.config.document.items() if name != "behaviors"}
    facts = {"behaviours": ", ".join(sorted(sections) or run.gauged_behaviors)}
    facts |= _options(next(iter(sections.values())) if len(sections) == 1 else sections)
    facts |= _options(general)
    facts["machine"] = ", ".join(sorted({log.host for own in logs.values() for log in own}))
    if run.times:
        facts |= {label: run.times.metadata.get(name, "").partition(" ")[0] for name, label in VERSIONS.items()}
        facts |= {"loop": run.times.loop, "environments": str(run.times.players)}
    if run.record:  # what ran takes the place of what the config asked for
        facts = {name: value for name, value in facts.items() if name.rpartition(".")[2] not in PLUGIN_KEYS}
    if run.record or (run.times and not run.times.has_sacnb_updates):
        records = run.record.behaviors.values() if run.record else ()
        facts["update"] = ", ".join(dict.fromkeys(own.update for own in records)) or STOCK
    facts["device"] = run.stated_device or ""
    return facts


def _differences(runs: tuple[Run, Run], logs: list[dict[str, list[Log]]]) -> dict[str, tuple[str, str]]:
    """A setting that only one config has is listed. What only one run's files tell is not."""
    ones, others = map(_facts, runs, logs)
    absent = "not set" if all(run.behaviors for run in runs) else ""
    found = {}
    for name in ones | others:
        both = ones.get(name, absent if "." in name else ""), others.get(name, absent if "." in name else "")
        if all(both) and len({"not set" if each in ("None", "[]") else each for each in both}) > 1:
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
    """The speeds are per environment step and without start-up, so that the runs may differ in length."""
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
