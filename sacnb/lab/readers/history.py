"""Establish what happened in a run folder: each launch of `mlagents-learn`, what it did, and which files are its own.

The evidence is what ML-Agents leaves:

- A launch starts one event file for each behaviour when Unity connects. `--force` deletes the earlier ones then.
- A launch that ends writes timers.json, configuration.yaml and training_status.json over the earlier ones. A launch
  that is killed leaves the earlier ones in place.
- sacnb writes its record when a launch begins.
"""

import math
import socket
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import psutil

from sacnb.core.aliases import NamedValues
from sacnb.core.description import plugin_trainers
from sacnb.core.errors import InputError
from sacnb.core.files import read_json
from sacnb.unity.record import RunRecord, read_record

from .config import NO_CONFIG, Behavior, Config, config_from, read_config
from .events import PATTERN, Log, read_log
from .run_folder import CONFIG
from .timers import (
    CHECKPOINTING,
    ENV_STEP,
    LEARNING,
    MAX_MEGABYTES,
    UPDATING,
    TimerFile,
    Timers,
    read_timer_file,
    timers_file,
    whole_number,
)

# ML-Agents' defaults
SUMMARY_FREQ = 50_000
CHECKPOINT_INTERVAL = 500_000
Checkpoints = dict[str, list[tuple[float, int]]]  # the time and the step of each, oldest first, by behaviour


class Activity(Enum):
    """What a launch did."""

    TRAINED = auto()
    WATCHED = auto()  # with --inference
    MADE_NO_UPDATE = auto()  # it collected steps. Without timers, that cannot be told from watching
    WAS_AT_MAX_STEPS = auto()
    GOT_NO_STEP = auto()  # from a Unity that had connected
    NEVER_CONNECTED = auto()


class Ending(Enum):
    """How a launch ended."""

    ENDED = auto()  # at max_steps, by Ctrl-C or by an error
    GOING = auto()
    KILLED = auto()
    UNKNOWN = auto()  # it has no timers, and its process cannot be seen from here


class StepRange(NamedTuple):
    """The steps at which a behaviour began and ended in one launch, and by how much each may be off."""

    first: int
    last: int
    doubt_of_first: float = 0
    doubt_of_last: float = 0

    @property
    def doubt(self) -> float:
        return self.doubt_of_first + self.doubt_of_last

    @property
    def made(self) -> int:
        return self.last - self.first


@dataclass
class Launch:
    """One start of `mlagents-learn`, with the files that it wrote."""

    began: float
    logs: dict[str, Log] = field(default_factory=dict)  # by behaviour
    timers: TimerFile | None = None
    config: Config = NO_CONFIG  # its configuration.yaml, or else the settings in its logs
    record: RunRecord | None = None
    ending: Ending = Ending.UNKNOWN
    steps: dict[str, StepRange] = field(default_factory=dict)  # by behaviour, where any file tells

    def was_given(self, flag: str) -> bool:
        """Return whether a flag such as "resume" was on the command line or in `checkpoint_settings`."""
        words = self.timers.command_line.split() if self.timers else []
        return f"--{flag}" in words or self.config.option("checkpoint_settings", flag) is True

    def behavior(self, name: str) -> Behavior | None:
        return self.config.behaviors.get(name, self.config.default)

    def interval(self, behavior: str, setting: str, default: int) -> int:
        """Return a behaviour's `summary_freq` or `checkpoint_interval`."""
        configured = self.behavior(behavior)
        return whole_number(configured and configured.section.get(setting), default)

    def max_steps(self, behavior: str) -> float:
        configured = self.behavior(behavior)
        return configured.settings["max_steps"] if configured else math.inf

    @property
    def has_stepped(self) -> bool:
        """Whether its timers show that Unity made a step. The loop's first turn may only have waited for one."""
        timers = self.timers.timers if self.timers else Timers()
        return bool(timers.named(UPDATING)) or timers.calls(ENV_STEP) > 1

    @property
    def activity(self) -> Activity:
        if not self.timers:
            has_updated = any(log.has_updated for log in self.logs.values())
            return Activity.TRAINED if has_updated else Activity.MADE_NO_UPDATE
        timers = self.timers.timers
        has_connected = self.logs or timers.named(ENV_STEP) or timers.named(CHECKPOINTING)
        if timers.named(LEARNING) and not has_connected:
            return Activity.NEVER_CONNECTED
        if self.was_given("inference"):
            return Activity.WATCHED
        if timers.named(UPDATING):
            return Activity.TRAINED
        if self.steps and all(steps.first >= self.max_steps(name) for name, steps in self.steps.items()):
            return Activity.WAS_AT_MAX_STEPS
        return Activity.MADE_NO_UPDATE if self.has_stepped else Activity.GOT_NO_STEP

    @property
    def is_training(self) -> bool:
        """Whether the launch is known to have made steps in order to learn from them."""
        activity = self.activity
        return activity is Activity.TRAINED or (activity is Activity.MADE_NO_UPDATE and self.timers is not None)

    @property
    def uses_plugin(self) -> bool:
        return any(behavior.trainer_type in plugin_trainers().values() for behavior in self.config.sections)


@dataclass
class History:
    """A run folder's launches since the last `--force`, oldest first. It has none until Unity first connects."""

    launches: list[Launch]
    notes: list[str] = field(default_factory=list)  # on files that cannot be read
    timers_problem: str = ""  # why the folder's timers.json cannot be read
    has_leftovers: bool = False  # of a run that `--force` replaced

    @property
    def latest(self) -> Launch:
        return self.launches[-1] if self.launches else Launch(0)

    @property
    def training(self) -> Launch:
        """The launch whose settings are the run's: the last that trained, else the last that met a behaviour."""
        trained = [launch for launch in self.launches if launch.is_training]
        configured = [launch for launch in self.launches if launch.config.sections]
        return (trained or configured or [self.latest])[-1]

    @property
    def timed(self) -> Launch | None:
        """The launch that wrote timers.json, unless a later one makes those timers beside the point."""
        launch = next((launch for launch in self.launches if launch.timers), None)
        if not launch or launch is self.latest:
            return launch
        return launch if launch.is_training and _work_of(launch) == _work_of(self.training) else None

    @property
    def config(self) -> Config:
        """The run's settings. Only a launch that ended has any besides those of its behaviours."""
        if self.timed and self.timed.is_training:
            return replace(self.timed.config, behaviors=self.training.config.behaviors)
        return self.training.config

    def has_saved(self, behavior: str) -> bool:
        """Return False if a checkpoint in the folder can only be that of a run that `--force` replaced."""
        launch = self.latest
        if len(self.launches) != 1 or launch.timers or not launch.logs:
            return True
        if launch.ending is Ending.UNKNOWN and not self.has_leftovers:
            return True
        reached = launch.steps[behavior].last if behavior in launch.steps else 0
        return reached >= launch.interval(behavior, "checkpoint_interval", CHECKPOINT_INTERVAL)


def _work_of(launch: Launch) -> NamedValues:
    """Return the settings that decide how long a step takes. People raise `max_steps` to resume."""
    return {
        name: (behavior.trainer_type, behavior.settings | {"max_steps": None})
        for name, behavior in launch.config.behaviors.items()
        if name in launch.logs or not launch.logs
    }


def _logged_launches(folder: Path, notes: list[str]) -> list[Launch]:
    """Group the folder's event files by the launch that wrote them."""
    logs = []
    for file in folder.glob(f"*/{PATTERN}"):
        try:
            logs.append(read_log(file))
        except InputError as error:
            notes.append(str(error))
    launches: list[Launch] = []
    writer = None
    for log in sorted(logs, key=lambda log: log.began):
        # In a container, every launch may get the same process id.
        if not launches or (log.host, log.process_id) != writer or log.behavior in launches[-1].logs:
            launches.append(Launch(log.began))
        launches[-1].logs[log.behavior] = log
        writer = log.host, log.process_id
    for launch in launches:
        if sections := {name: log.settings for name, log in launch.logs.items() if log.settings}:
            try:
                launch.config = config_from({"behaviors": sections})
            except InputError as error:
                notes.append(f"{folder}: the settings in a TensorBoard file cannot be used: {error}")
    return launches


def _add_timers(history: History, timers: TimerFile, config: Config) -> None:
    """Give timers.json and configuration.yaml to the launch that wrote them, which may have left no event file."""
    launches = history.launches
    if timers.started:
        own = [launch for launch in launches if timers.started <= launch.began <= timers.ended]
    else:
        own = launches[-1:]
    launch = own[0] if own else Launch(timers.started)
    launch.timers = timers
    launch.config = config if config.sections else replace(config, behaviors=launch.config.behaviors)
    if own:
        return
    is_followed = any(later.began > launch.began for later in launches)
    if is_followed and launch.activity is not Activity.NEVER_CONNECTED:  # its event files were deleted
        history.has_leftovers = True
    else:
        launches.append(launch)
        launches.sort(key=lambda launch: launch.began)


def _add_record(launches: list[Launch], record: RunRecord) -> None:
    """Give sacnb's record to the launch that wrote it. That launch may have left no other file."""
    started = whole_number(record.started, 0)
    if not launches:  # `sacnb train` writes nothing else but a checkpoint
        launches.append(Launch(started, record=record))
    launch = next((launch for launch in launches if launch.began >= started), None)
    if launch and (launch.timers.started == started if launch.timers else launch.uses_plugin):
        launch.record = record


def _ending(launch: Launch, is_latest: bool, is_missing_timers: bool) -> Ending:
    """Tell how a launch ended. An event file's name has the computer and the process that wrote it."""
    if launch.timers:
        return Ending.ENDED
    if not launch.logs or not is_latest:
        return Ending.UNKNOWN
    log = next(iter(launch.logs.values()))
    if log.host != socket.gethostname() or not log.process_id:
        return Ending.UNKNOWN
    with suppress(psutil.NoSuchProcess, OverflowError):
        try:
            process = psutil.Process(log.process_id)
            if process.create_time() <= log.began + 1 and process.status() != psutil.STATUS_ZOMBIE:
                return Ending.GOING
        except psutil.AccessDenied:
            return Ending.UNKNOWN
    return Ending.UNKNOWN if is_missing_timers else Ending.KILLED


def _checkpoints(folder: Path) -> Checkpoints:
    """Read the checkpoints in training_status.json. It lacks those that a killed launch saved."""
    with suppress(InputError, OSError, AttributeError, KeyError, TypeError, ValueError, OverflowError):
        status = read_json(folder / "run_logs/training_status.json", MAX_MEGABYTES)
        return {
            name: sorted((float(saved["creation_time"]), int(saved["steps"])) for saved in entry["checkpoints"])
            for name, entry in status.items()
            if "checkpoints" in entry
        }
    return {}


def _summary_steps(launch: Launch, behavior: str) -> tuple[list[int], int]:
    """Return the steps of a behaviour's first and last summary, if it has any, and the steps between two summaries."""
    interval = launch.interval(behavior, "summary_freq", SUMMARY_FREQ)
    log = launch.logs.get(behavior)
    gauge = launch.timers.gauge(behavior, "Step") if launch.timers else None
    if gauge:
        if gauge.summaries > 1:
            interval = round((gauge.highest - gauge.lowest) / (gauge.summaries - 1))
        return [round(gauge.lowest), round(gauge.highest)], interval
    return [log.summaries[0][0], log.summaries[-1][0]] if log and log.summaries else [], interval


def _steps(launch: Launch, behavior: str, resumable: int | None, saved: list[int]) -> StepRange | None:
    """Return where a behaviour's steps began and ended in a launch, or None if no file tells.

    `resumable` is the step in checkpoint.pt when the launch began, if known. `saved` are the launch's own checkpoints.
    """
    summaries, interval = _summary_steps(launch, behavior)
    if not (summaries or saved):
        return None
    last = max(summaries + saved)
    has_final_checkpoint = saved and launch.timers and not launch.was_given("inference")
    doubt = 0 if has_final_checkpoint else max(0, min(interval, launch.max_steps(behavior) - last))
    if launch.timers and not launch.has_stepped:
        return StepRange(last, last)
    if launch.config.option("checkpoint_settings", "resume") is False:
        return StepRange(0, last, 0, doubt)

    # A launch begins at most one interval before its first summary. `init_path` may put it at any step.
    highest = min(summaries + saved)
    lowest = max(0, highest - interval) if summaries else 0
    if resumable is not None and lowest - interval / 2 <= resumable <= highest:
        return StepRange(resumable, last, 0, doubt)
    if lowest < interval / 2 and not launch.was_given("resume"):
        return StepRange(0, last, 0, doubt)
    return StepRange((lowest + highest) // 2, last, (highest - lowest) / 2, doubt)


def _add_steps(launches: list[Launch], checkpoints: Checkpoints) -> None:
    """Establish each launch's steps. A checkpoint belongs to the last launch that began before it was saved."""
    if not launches:
        return
    resumable = {name: step for name, saved in checkpoints.items() for time, step in saved if time < launches[0].began}
    ends = [later.began for later in launches[1:]] + [math.inf]
    for launch, end in zip(launches, ends, strict=True):
        gauged = launch.timers.gauged_behaviors if launch.timers else []
        for name in launch.logs or launch.config.behaviors or gauged:
            saved = [step for time, step in checkpoints.get(name, []) if launch.began <= time < end]
            if not (steps := _steps(launch, name, resumable.get(name), saved)):
                continue
            launch.steps[name] = steps
            interval = launch.interval(name, "checkpoint_interval", CHECKPOINT_INTERVAL)
            if saved:
                resumable[name] = saved[-1]
            elif (
                steps.last + steps.doubt_of_last
            ) // interval > steps.first // interval:  # it was killed after saving one
                resumable.pop(name, None)


def history_of_timers(timers: TimerFile) -> History:
    """Return the one launch that a timers.json alone tells of."""
    launch = Launch(timers.started, timers=timers, ending=Ending.ENDED)
    _add_steps([launch], {})
    return History([launch])


def read_history(folder: Path, spare_timers: TimerFile | None = None) -> History:
    """Read what happened in a run folder. `spare_timers` stand in if the folder has none that can be read."""
    notes: list[str] = []
    history = History(_logged_launches(folder, notes), notes)
    has_config = (folder / CONFIG).exists()
    config = read_config(folder / CONFIG, may_be_empty=True) if has_config else NO_CONFIG
    timers = spare_timers
    if timers_file(folder).exists():
        try:
            timers = read_timer_file(folder)
        except InputError as error:
            history.timers_problem = str(error)
    if timers:
        _add_timers(history, timers, config)
    elif has_config and not history.launches:
        history.launches.append(Launch(0, config=config))
    elif has_config and not history.latest.config.sections:
        history.latest.config = config
    try:
        if record := read_record(folder):
            _add_record(history.launches, record)
    except InputError as error:
        notes.append(str(error))
    for launch in history.launches:
        # ML-Agents writes configuration.yaml and the timers together, so someone has removed the timers.
        launch.ending = _ending(launch, launch is history.latest, is_missing_timers=has_config and not timers)
    _add_steps(history.launches, {} if history.has_leftovers else _checkpoints(folder))
    return history
