"""A finished or unfinished ML-Agents run: its settings, its timers, and the facts derived from both."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sacnb.core import (
    DEFAULTS,
    InputError,
    NamedTexts,
    PathLike,
    Workload,
    plugin_trainers,
    read_json,
    trained_by,
    user_path,
)
from sacnb.train.record import RunRecord, read_record

from ..jobs import warn
from ..readers.config import NO_CONFIG, Behavior, Config, algorithm_for, read_config
from ..readers.events import IS_TRAINING, PATTERN, Log, read_log
from ..readers.run_folder import ModelShapes, config_of, run_folder, shapes_in_run, trained_in
from .timers import MAX_MEGABYTES, NO_TIMES, RunTimes, read_timers, timers_file, whole_number

NO_TIMERS = "it has no timers.json, which ML-Agents writes when a run ends or is stopped with Ctrl+C"


@dataclass
class Run:
    """One ML-Agents run. If its timers are missing or damaged, `times` is `NO_TIMES` and `why_no_times` says why."""

    name: str
    path: Path  # its folder, or a timers.json that was given alone
    times: RunTimes
    config: Config = NO_CONFIG
    notes: list[str] = field(default_factory=list)
    why_no_times: str = NO_TIMERS
    record: RunRecord | None = None
    image_layout: str | None = None

    def _was_given(self, flag: str) -> bool:
        """Return whether a flag such as "resume" was set on the command line or in `checkpoint_settings`."""
        return self.times.has_flag(f"--{flag}") or self.config.option("checkpoint_settings", flag) is True

    @property
    def why_no_training(self) -> str | None:
        """The reason why the timers do not describe any training, or None."""
        if not self.times:
            return self.why_no_times
        if not self.times.has_connected:
            return "Unity never connected"
        if self._was_given("inference"):
            return "it last ran with --inference, which trains nothing and overwrites the timers of any training"
        return None

    @cached_property
    def behaviors(self) -> dict[str, Behavior]:
        """The configured behaviours that have files in the folder, or all of them if none has."""
        return trained_in(self.path, self.config.behaviors)

    @property
    def behavior_names(self) -> list[str]:
        """The names of `behaviors`, or else those in the timers' gauges, which omit spaces."""
        gauged = [name.removesuffix(".Step.mean") for name in self.times.gauges if name.endswith(".Step.mean")]
        return list(self.behaviors or gauged)

    @property
    def trainer_types(self) -> list[str]:
        """The behaviours' distinct trainer types, or else the algorithms in the timers."""
        configured = dict.fromkeys(behavior.trainer_type for behavior in self.behaviors.values())
        return list(configured or self.times.by_algorithm)

    @property
    def caption(self) -> str:
        """The run's name and algorithms, for a plot."""
        titles = (getattr(trained_by(name), "title", name.upper()) for name in self.trainer_types)
        return f"{self.name}: {' and '.join(titles) or 'no update'}."

    @cached_property
    def shapes(self) -> dict[str, ModelShapes]:
        """The known observation and action shapes, by behaviour. Unreadable files add to `notes`."""
        return {name: shapes_in_run(self.path, name, self.notes, self.image_layout) for name in self.behaviors}

    def sees_only(self, *ranks: int) -> bool:
        """Return whether all observations are known and each has one of these numbers of dimensions."""
        unknown = [()]
        found = {len(shape) for shapes in self.shapes.values() for shape in shapes.get("observations", unknown)}
        return bool(found) and found.issubset(ranks)

    @property
    def has_modules(self) -> bool:
        """Whether any behaviour has an intrinsic reward signal, or uses cloning."""
        return any(
            behavior.section.get("behavioral_cloning")
            or any(signal.name != "extrinsic" for signal in behavior.settings.get("reward_signals", ()))
            for behavior in self.behaviors.values()
        )

    @property
    def fallbacks(self) -> NamedTexts:
        """A sentence for each behaviour that requested sacnb's update but got ML-Agents', by name."""
        if self.record:
            return {
                name: f"{name} trained with ML-Agents' own update, not {record.asked}: {record.reason.rstrip('.')}."
                for name, record in self.record.behaviors.items()
                if record.fell_back
            }
        if self.times.has_sacnb_updates or not self.times.updates:
            return {}
        return {
            name: f"{name} trained with ML-Agents' own update, not sacnb's. The run's log says why."
            for name, behavior in self.behaviors.items()
            if behavior.trainer_type in plugin_trainers().values()
        }

    @property
    def changed_maths(self) -> list[str]:
        """A sentence for each behaviour that trained with an optimization that is not exact."""
        records = self.record.behaviors if self.record else {}
        return [
            f"{name} trained with {record.asked}, which changes the maths."
            for name, record in records.items()
            if not record.exact
        ]

    @property
    def stated_device(self) -> str | None:
        """The device type in sacnb's record, the config or the command line, or None."""
        if self.record and len(devices := {record.device for record in self.record.behaviors.values()}) == 1:
            return devices.pop().partition(":")[0]
        flag = re.search(r"--torch-device[ =](\w+)", self.times.metadata.get("command_line_arguments", ""))
        stated = self.config.option("torch_settings", "device") or (flag and flag[1])
        return str(stated).partition(":")[0] if stated else None

    @property
    def device(self) -> str:
        """The stated device, or else a guess: "cuda" for a CUDA build of torch, as ML-Agents prefers a GPU."""
        return self.stated_device or ("cuda" if "+cu" in self.times.metadata.get("pytorch_version", "") else "cpu")

    @property
    def device_sentence(self) -> str:
        if self.stated_device or self.device == "cpu":
            return f"The run trained on {self.device}"
        return "The run may have trained on cuda (a guess: its files tell only that torch was built for it)"

    def _checkpoints(self, behavior: str) -> list[tuple[float, int]]:
        """Return (creation time, step) for the checkpoints in training_status.json, oldest first."""
        with suppress(InputError, OSError, KeyError, TypeError, ValueError):
            status = read_json(self.path / "run_logs/training_status.json", MAX_MEGABYTES)[behavior]
            return sorted((float(saved["creation_time"]), int(saved["steps"])) for saved in status["checkpoints"])
        return []

    def _steps_by_updates(self, behavior: Behavior) -> int:
        """Estimate a behaviour's steps from the number of updates, or return 0 if that is impossible."""
        algorithm = algorithm_for(behavior.trainer_type)
        name = algorithm.name if trained_by(behavior.trainer_type) else behavior.trainer_type
        updates = self.times.by_algorithm.get(name)
        if not updates or name not in (algorithm.name, "poca"):  # another plugin's update rate is unknown
            return 0
        return round(updates.calls * algorithm.steps_per_update(DEFAULTS | behavior.settings) / len(self.behaviors))

    def steps_of(self, behavior: str) -> int:
        """Return a behaviour's steps within the timed period. A resume resets the timers but not the step count."""
        if not self.times:
            return 0
        configured = self.behaviors.get(behavior)
        gauge = self.times.gauge(behavior, "Step")
        started_at = whole_number(self.times.metadata.get("start_time_seconds"), 0)
        checkpoints = self._checkpoints(behavior)
        earlier = [step for time, step in checkpoints if time < started_at]
        since = [step for time, step in checkpoints if time >= started_at]
        if not (last := max([*since, gauge.highest if gauge else 0])):
            return self._steps_by_updates(configured) if configured else 0
        first = 0.0
        if earlier and earlier[-1] < last:
            first = earlier[-1]
        elif gauge:
            interval: float = whole_number(configured and configured.section.get("summary_freq"), round(gauge.lowest))
            if gauge.summaries > 1:
                interval = (gauge.highest - gauge.lowest) / (gauge.summaries - 1)
            if self._was_given("resume") or gauge.lowest > 1.5 * interval:
                first = max(0, gauge.lowest - interval / 2)  # assume it resumed midway between summaries
        return round(last - first)

    @cached_property
    def steps(self) -> int:
        """The steps of all behaviours within the timed period."""
        return sum(map(self.steps_of, self.behavior_names))

    @cached_property
    def total_steps(self) -> int:
        """The steps of all behaviours, including those before a resume."""
        total = 0.0
        for name in self.behavior_names:
            gauge = self.times.gauge(name, "Step")
            saved = [step for _, step in self._checkpoints(name)]
            total += max(*saved[-1:], gauge.highest if gauge else 0, self.steps_of(name))
        return round(total)

    @property
    def was_resumed(self) -> bool:
        return self._was_given("resume") or self.total_steps > self.steps

    @property
    def timed_steps_text(self) -> str:
        """The steps that the timers cover, such as "the last 8,084 of its 16,066 steps"."""
        if self.total_steps > self.steps:
            return f"the last {self.steps:,} of its {self.total_steps:,} steps"
        return "the steps since the resume" if self.was_resumed else f"{self.steps:,} steps"

    @cached_property
    def trajectories(self) -> float:
        """The number of trajectories within the timed period, estimated from episode lengths and `time_horizon`."""
        count = 0.0
        for name in self.behavior_names:
            configured = self.behaviors.get(name)
            horizon = whole_number(configured and configured.section.get("time_horizon"), Workload.time_horizon)
            lengths = self.times.gauge(name, "Environment/Episode Length")
            episode = math.sqrt((lengths.lowest + 1) * (lengths.highest + 1)) if lengths else horizon
            count += self.steps_of(name) / round(episode / math.ceil(episode / horizon))
        return count

    @property
    def agents_per_call(self) -> float:
        """The mean number of agents that act per step of one player, or 0 if unknown."""
        times = self.times
        if not (times.acting_calls and self.steps):
            return 0
        # With self-play the opponents act too, but their steps are not counted.
        teams = 2 if any(behavior.section.get("self_play") for behavior in self.behaviors.values()) else 1
        return max(1, teams * self.steps / (times.acting_calls if times.loop == "stock" else times.messages or 1))


def latest_log(folder: Path, behavior: str = "*") -> Log:
    """Return a behaviour's TensorBoard summaries since the latest start; by default any behaviour's."""
    files = [file for file in folder.glob(f"*/{PATTERN}") if behavior in ("*", file.parent.name)]
    with suppress(InputError, ValueError):
        return read_log(max(files, key=lambda file: file.name), [IS_TRAINING])
    return Log(0, "", {})


def read_run(path: PathLike, timers: PathLike | None = None) -> Run:
    """Read a run folder, or a timers.json alone. `timers` is used only if the folder has no readable timers."""
    given = user_path(path)
    if given.suffix == ".json" or (given.is_file() and given.suffix.lower() != ".zip"):
        return Run(given.name, given, read_timers(path))
    folder = run_folder(path)
    config = read_config(file) if (file := config_of(folder)) else NO_CONFIG
    run = Run(folder.resolve().name, folder, NO_TIMES, config)
    players = whole_number(config.option("env_settings", "num_envs"), 0)
    if timers_file(folder).exists():  # a run that is still going, or was killed, has none
        try:
            run.times = read_timers(folder, players, latest_log(folder).statistics.get(IS_TRAINING, ()))
        except InputError as error:
            run.why_no_times = str(error)
    if timers:
        other = read_timers(timers, players)
        if not run.times:
            run.times = other
        elif other != read_timers(folder, players):
            warn(f"{timers} is left out, because the run has other timers of its own.")
    try:
        run.record = read_record(folder)
    except InputError as error:
        run.notes.append(str(error))
    if run.record and run.times and run.record.started != run.times.metadata.get("start_time_seconds"):
        run.record = None  # the record and the timers come from different starts
    return run
