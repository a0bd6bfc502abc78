"""An ML-Agents run: its history, its timers, and the facts derived from both."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sacnb.core.aliases import NamedTexts, Shape
from sacnb.core.description import TIME_HORIZON, plugin_trainers, trained_by
from sacnb.core.files import PathLike, user_path
from sacnb.unity.record import RunRecord

from ..jobs import warn
from ..readers.config import Behavior, Config
from ..readers.history import Activity, Ending, History, Launch, history_of_timers, read_history
from ..readers.run_folder import run_folder, trained_in
from ..readers.shapes import ModelShapes, shapes_in_run
from ..readers.timers import read_timer_file, whole_number
from .timers import MESSAGES, NO_TIMES, TOLERANCE, RunTimes, times_in

NO_TIMERS = "it has no timers.json, which ML-Agents writes when a run ends or is stopped with Ctrl+C"
OTHER_TIMERS = "its timers.json is that of an earlier launch, and ML-Agents writes a new one only when a run ends"
NOTHING_TO_MEASURE = {
    Activity.NEVER_CONNECTED: "Unity never connected in its last launch",
    Activity.WATCHED: "it last ran with --inference, which trains nothing and overwrites the timers of any training",
    Activity.WAS_AT_MAX_STEPS: "it was at max_steps already when it was last resumed, so its timers show no training",
    Activity.GOT_NO_STEP: "Unity connected in its last launch but made no step, so nothing was trained",
    Activity.MADE_NO_UPDATE: "it ended before its first update, so the update's time is unknown",
}
LOST_PLAYER = "a player was lost, and ML-Agents does not time the wait for it apart from Python's work"
TIMEOUT_SECONDS = 60  # ML-Agents' default
TIMEOUTS_PER_LOSS = 3  # to notice it, to end the player, and to start another


@dataclass
class Run:
    """One ML-Agents run. Without usable timers, `times` is `NO_TIMES` and `why_no_times` says why."""

    name: str
    path: Path  # its folder, or a timers.json that was given alone
    history: History
    image_layout: str | None = None

    @cached_property
    def config(self) -> Config:
        return self.history.config

    @cached_property
    def timed(self) -> Launch:
        """The launch that `times` describes. Without one, it is a launch with no files."""
        return self.history.timed or Launch(0)

    @cached_property
    def times(self) -> RunTimes:
        players = whole_number(self.timed.config.option("env_settings", "num_envs"), 0)
        return times_in(self.timed.timers, players) if self.timed.timers else NO_TIMES

    @property
    def record(self) -> RunRecord | None:
        """What sacnb recorded of the launch that is timed, or else of the one that last trained."""
        return (self.timed if self.timed.is_training else self.history.training).record

    @property
    def is_unfinished(self) -> bool:
        """Whether its last training is still going, or was killed."""
        training = self.history.training
        return training is self.history.latest and training.ending is not Ending.ENDED

    @property
    def why_no_times(self) -> str:
        if self.history.timers_problem:
            return self.history.timers_problem
        has_other_timers = self.history.has_leftovers or any(launch.timers for launch in self.history.launches)
        return OTHER_TIMERS if has_other_timers else NO_TIMERS

    @property
    def has_unknown_wait(self) -> bool:
        """Whether waiting for lost players may be a noticeable part of what looks like Python's work."""
        times = self.times
        timeout = whole_number(self.timed.config.option("env_settings", "timeout_wait"), TIMEOUT_SECONDS)
        longest = min(times.others[MESSAGES], times.lost_players * TIMEOUTS_PER_LOSS * timeout)
        return longest > TOLERANCE * (times.loop_seconds - times.unity_seconds)

    @property
    def why_no_speed(self) -> str | None:
        """The reason why the timers do not tell how fast it trains, or None. Advice and projections rest on that."""
        if not self.times:
            return self.why_no_times
        if self.timed.activity is not Activity.TRAINED:
            return NOTHING_TO_MEASURE[self.timed.activity]
        return LOST_PLAYER if self.has_unknown_wait else None

    @cached_property
    def behaviors(self) -> dict[str, Behavior]:
        """The configured behaviours that have files in the folder, or all of them if none has."""
        return trained_in(self.path, self.config.behaviors)

    @property
    def behavior_names(self) -> list[str]:
        """The names of `behaviors`, or else those in the timers' gauges."""
        return list(self.behaviors or self.timed.steps)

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
        """The known observation and action shapes, by behaviour. Unreadable files add to the history's notes."""
        history = self.history
        return {
            name: shapes_in_run(self.path, history, name, history.notes, self.image_layout) for name in self.behaviors
        }

    def sees_only(self, *ranks: int) -> bool:
        """Return whether all observations are known and each has one of these numbers of dimensions."""
        unknown: list[Shape] = [()]
        found = {len(shape) for shapes in self.shapes.values() for shape in shapes.observations or unknown}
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

    def steps_of(self, behavior: str) -> int:
        """Return a behaviour's steps within the timed launch. A resume resets the timers but not the step count."""
        steps = self.timed.steps.get(behavior)
        return steps.made if steps and self.timed.is_training else 0

    @cached_property
    def steps(self) -> int:
        """The steps of all behaviours within the timed launch, or 0 if the files leave too much doubt of them."""
        count = sum(map(self.steps_of, self.timed.steps))
        doubt = sum(steps.doubt for steps in self.timed.steps.values())
        return count if doubt <= TOLERANCE * count else 0

    @cached_property
    def total_steps(self) -> int:
        """The steps of all behaviours to which it was trained, or 0 if the files leave too much doubt of them."""
        launch = self.history.training
        counted = launch.is_training or launch.activity is Activity.WAS_AT_MAX_STEPS
        reached = launch.steps.values() if counted else []
        total = sum(steps.last for steps in reached)
        return total if sum(steps.doubt_of_last for steps in reached) <= TOLERANCE * total else 0

    @property
    def was_resumed(self) -> bool:
        """Whether the timers cover only a part of the training."""
        if not self.timed.is_training:
            return False
        has_started_later = any(steps.first for steps in self.timed.steps.values())
        return has_started_later or self.timed.was_given("resume") or self.timed is not self.history.training

    @property
    def timed_steps_text(self) -> str:
        """The steps that the timers cover, such as "the last 8,084 of its 16,066 steps"."""
        if self.timed is not self.history.training:
            return f"{self.steps:,} steps before the last resume" if self.steps else "a launch before the last resume"
        if self.steps and self.total_steps:
            return f"the last {self.steps:,} of its {self.total_steps:,} steps"
        return "the steps since the resume"

    @cached_property
    def trajectories(self) -> float:
        """The number of trajectories within the timed period, estimated from episode lengths and `time_horizon`."""
        count = 0.0
        for name in self.behavior_names:
            configured = self.behaviors.get(name)
            horizon = whole_number(configured and configured.section.get("time_horizon"), TIME_HORIZON)
            lengths = self.timed.timers and self.timed.timers.gauge(name, "Environment/Episode Length")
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


def read_run(path: PathLike, timers: PathLike | None = None) -> Run:
    """Read a run folder, or a timers.json alone. `timers` is used only if the folder has no readable timers."""
    given = user_path(path)
    if given.suffix.lower() == ".json":
        return Run(given.name, given, history_of_timers(read_timer_file(path)))
    folder = run_folder(path)
    spare = read_timer_file(timers) if timers else None
    history = read_history(folder, spare)
    if spare and not any(launch.timers == spare for launch in history.launches):
        warn(f"{timers} is left out, because the run has other timers of its own.")
    return Run(folder.resolve().name, folder, history)
