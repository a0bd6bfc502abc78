"""A finished or unfinished ML-Agents run: its settings, its timers, and the facts derived from both."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, read_json, user_path
from sacnb.core.workload import DEFAULTS, Workload, plugin_trainers, trained_by
from sacnb.train.record import RunRecord, read_record

from ..jobs import warn
from ..readers import events
from ..readers.config import NO_CONFIG, Behavior, Config, algorithm_for, read_config
from ..readers.events import Sample
from ..readers.models import ModelShapes, shapes_in_run
from ..readers.run_folder import config_of, run_folder, was_trained
from .timers import MAX_MEGABYTES, RunTimes, read_timers, timers_file, whole_number

NO_TIMERS = "it has no timers.json, which ML-Agents writes when a run ends or is stopped with Ctrl+C"


@dataclass
class Run:
    """One ML-Agents run. `times` is None if its timers are missing or damaged; `why_no_times` gives the reason."""

    name: str
    times: RunTimes | None
    config: Config = NO_CONFIG
    folder: Path | None = None
    notes: list[str] = field(default_factory=list)
    why_no_times: str = NO_TIMERS
    record: RunRecord | None = None
    image_layout: str | None = None

    def require_times(self) -> RunTimes:
        """Return the timers; raise if there are none."""
        if not self.times:
            raise InputError(f"{self.name}: {self.why_no_times}")
        return self.times

    def _was_given(self, flag: str) -> bool:
        """Return whether a flag such as "resume" was set on the command line or in `checkpoint_settings`."""
        in_command = bool(self.times and self.times.has_flag(f"--{flag}"))
        return in_command or self.config.option("checkpoint_settings", flag) is True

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

    def require_training(self) -> RunTimes:
        """Return the timers; raise unless they describe training."""
        if reason := self.why_no_training:
            raise InputError(reason)
        return self.require_times()

    @cached_property
    def behaviors(self) -> dict[str, Behavior]:
        """The configured behaviours that have files in the folder, or all of them if none has."""
        configured = self.config.behaviors
        return {
            name: behavior for name, behavior in configured.items() if self.folder and was_trained(self.folder, name)
        } or configured

    @cached_property
    def shapes(self) -> dict[str, ModelShapes]:
        """The known observation and action shapes, by behaviour. Unreadable files add to `notes`."""
        return (
            {name: shapes_in_run(self.folder, name, self.notes, self.image_layout) for name in self.behaviors}
            if self.folder
            else {}
        )

    @property
    def knows_its_observations(self) -> bool:
        return bool(self.shapes) and all("observations" in shapes for shapes in self.shapes.values())

    def sees_only(self, *ranks: int) -> bool:
        """Return whether all observations are known and each has one of these numbers of dimensions."""
        every = (shape for shapes in self.shapes.values() for shape in shapes["observations"])
        return self.knows_its_observations and all(len(shape) in ranks for shape in every)

    def modules_of(self, behavior: str) -> list[str]:
        """Return the names of a behaviour's intrinsic reward signals, plus "cloning" if it uses that."""
        if not (configured := self.behaviors.get(behavior)):
            return []
        signals = [signal.name for signal in configured.settings.get("reward_signals", ())]
        cloning = ["cloning"] if configured.section.get("behavioral_cloning") else []
        return [name for name in signals if name != "extrinsic"] + cloning

    @property
    def fallbacks(self) -> dict[str, str]:
        """A sentence for each behaviour that requested sacnb's update but got ML-Agents', by name."""
        if self.record:
            return {
                name: f"{name} trained with ML-Agents' own update, not {record.asked}: {record.reason.rstrip('.')}."
                for name, record in self.record.behaviors.items()
                if record.fell_back
            }
        if not self.times or self.times.has_sacnb_updates or not self.times.updates:
            return {}
        return {
            name: f"{name} trained with ML-Agents' own update, not sacnb's. The run's log says why."
            for name, behavior in self.behaviors.items()
            if behavior.trainer_type in plugin_trainers().values()
        }

    @property
    def stated_device(self) -> str | None:
        """The device type in sacnb's record, the config or the command line, or None."""
        if self.record and len(devices := {record.device for record in self.record.behaviors.values()}) == 1:
            return devices.pop().partition(":")[0]
        command = self.times.metadata.get("command_line_arguments", "") if self.times else ""
        flags = re.findall(r"--torch-device[ =](\w+)", command)
        stated = self.config.option("torch_settings", "device") or next(iter(flags), None)
        return str(stated).partition(":")[0] if stated else None

    @property
    def device(self) -> str:
        """The stated device, or else a guess: "cuda" for a CUDA build of torch, as ML-Agents prefers a GPU."""
        return self.stated_device or ("cuda" if self.times and "+cu" in self.times.torch_version else "cpu")

    @property
    def device_sentence(self) -> str:
        if self.stated_device or self.device == "cpu":
            return f"The run trained on {self.device}"
        return "The run may have trained on cuda (a guess: its files tell only that torch was built for it)"

    def _checkpoints(self, behavior: str) -> list[tuple[float, int]]:
        """Return (creation time, step) for the checkpoints in training_status.json, oldest first."""
        with suppress(InputError, OSError, KeyError, TypeError, ValueError):
            if self.folder:
                status = read_json(self.folder / "run_logs" / "training_status.json", MAX_MEGABYTES)[behavior]
                return sorted((float(saved["creation_time"]), int(saved["steps"])) for saved in status["checkpoints"])
        return []

    def _steps_by_updates(self, behavior: Behavior) -> float:
        """Estimate a behaviour's steps from the number of updates, or return 0 if that is impossible."""
        algorithm = trained_by(behavior.trainer_type)
        updates = self.times and self.times.by_algorithm.get(algorithm.name if algorithm else behavior.trainer_type)
        if not algorithm and behavior.trainer_type != "poca":  # another plugin's update rate is unknown
            return 0
        per_update = algorithm_for(behavior.trainer_type).steps_per_update(DEFAULTS | behavior.settings)
        return updates.calls * per_update / len(self.behaviors) if updates else 0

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
            return round(self._steps_by_updates(configured)) if configured else 0
        if earlier and earlier[-1] < last:
            return round(last - earlier[-1])
        if not gauge:
            return round(last)
        if gauge.summaries > 1:
            interval = (gauge.highest - gauge.lowest) / (gauge.summaries - 1)
        else:
            interval = whole_number(configured and configured.section.get("summary_freq"), round(gauge.lowest))
        if not (self._was_given("resume") or gauge.lowest > 1.5 * interval):
            return round(last)
        return round(last - max(0, gauge.lowest - interval / 2))  # assume it resumed midway between summaries

    @property
    def gauged_behaviors(self) -> list[str]:
        """The behaviour names in the timers' gauges, which omit spaces."""
        names = self.times.gauges if self.times else ()
        return [name.removesuffix(".Step.mean") for name in names if name.endswith(".Step.mean")]

    @cached_property
    def steps(self) -> int:
        """The steps of all behaviours within the timed period."""
        return sum(map(self.steps_of, self.behaviors or self.gauged_behaviors))

    @cached_property
    def total_steps(self) -> int:
        """The steps of all behaviours, including those before a resume."""
        total = 0.0
        for name in self.behaviors or self.gauged_behaviors:
            gauge = self.times and self.times.gauge(name, "Step")
            saved = [step for _, step in self._checkpoints(name)]
            total += max([*saved[-1:], gauge.highest if gauge else 0, self.steps_of(name)])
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

    @property
    def share_of_sacnb(self) -> float:
        """The share of the steps made by behaviours that sacnb can train."""
        others = [name for name, behavior in self.behaviors.items() if not trained_by(behavior.trainer_type)]
        return 1 - sum(map(self.steps_of, others)) / self.steps if self.steps else 1.0

    @property
    def trajectories(self) -> float:
        """The estimated number of trajectories within the timed period."""
        names = self.behaviors or self.gauged_behaviors
        return sum(self.steps_of(name) / self.steps_per_trajectory(name) for name in names)

    @property
    def has_self_play(self) -> bool:
        return any(behavior.section.get("self_play") for behavior in self.behaviors.values())

    @property
    def agents_per_call(self) -> float | None:
        """The mean number of agents that act per step of one player, or None if unknown.

        With self-play the steps are doubled, because the opponents act but their steps are not counted.
        """
        if not (self.times and self.times.acting_calls and self.steps):
            return None
        acted = self.steps * (2 if self.has_self_play else 1)
        return max(1, acted / (self.times.acting_calls if self.times.loop == "stock" else self.times.messages or 1))

    def steps_per_trajectory(self, behavior: str) -> int:
        """Estimate a trajectory's length from the episode length and `time_horizon`."""
        configured = self.behaviors.get(behavior)
        horizon = whole_number(configured and configured.section.get("time_horizon"), Workload.time_horizon)
        lengths = self.times and self.times.gauge(behavior, "Environment/Episode Length")
        episode = math.sqrt((lengths.lowest + 1) * (lengths.highest + 1)) if lengths else horizon
        return round(episode / math.ceil(episode / horizon))


def _latest_summaries(folder: Path) -> list[Sample]:
    """Return one behaviour's TensorBoard summaries since the latest start."""
    with suppress(InputError, ValueError):
        latest = max(folder.glob(f"*/{events.PATTERN}"), key=lambda file: file.name)
        return events.read_log(latest, [events.IS_TRAINING]).statistics.get(events.IS_TRAINING, [])
    return []


def read_run(path: PathLike, timers: PathLike | None = None) -> Run:
    """Read a run folder, or a timers.json alone. `timers` is used only if the folder has no readable timers."""
    if user_path(path).is_file():
        return Run(user_path(path).name, read_timers(path))
    folder = run_folder(path)
    config = read_config(file) if (file := config_of(folder)) else NO_CONFIG
    run = Run(folder.resolve().name, None, config, folder)
    players = whole_number(config.option("env_settings", "num_envs"), 0)
    if timers_file(folder).exists():  # a run that is still going, or was killed, has none
        try:
            run.times = read_timers(folder, players, _latest_summaries(folder))
        except InputError as error:
            run.why_no_times = str(error)
    if timers and run.times and read_timers(timers, players) != read_timers(folder, players):
        warn(f"{timers} is left out, because the run has other timers of its own.")
    elif timers and not run.times:
        run.times = read_timers(timers, players)
    try:
        run.record = read_record(folder)
    except InputError as error:
        run.notes.append(str(error))
    if run.record and run.times and run.record.started != run.times.metadata.get("start_time_seconds"):
        run.record = None  # the record and the timers come from different starts
    return run
