"""Reader for ML-Agents' `timers.json`, which splits a run's time by activity."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_json, user_path
from sacnb.core.workload import DESCRIPTIONS, Workload
from sacnb.train.record import LOOP, LOST_PLAYER, MODULES, PLAYERS, START_UP_CHECK, UNITY_STEP, WAITING

from ..readers.events import Sample
from .timer_tree import LEARNING, RESET, WORKER, Timer, Timers, estimated_wait, is_count_or_time

MAX_MEGABYTES = 64
UPDATING = "_update_policy"
LOST = "waiting for a lost or paused player"
# the parts outside the loop
START_UP = "start-up and waiting for Play"
EXPORT = "export"
MESSAGES = "messages and collecting"
# ML-Agents' timer for Unity includes a pipe inside its worker. These constants come from benchmarks/projections.py.
PIPE_PER_WORKER_SECOND = 1.5
LONGEST_PIPE_SECONDS = 0.002
LONGEST_IDLE_SECONDS = 0.02  # per empty queue poll of a trainer thread: a Windows clock tick, plus the GIL


def whole_number(value: object, default: int) -> int:
    """Return `value` as a positive integer, else `default`. Like ML-Agents, accept a number in quotes.

    This never raises, so use it only for settings that merely add detail.
    """
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{0,14}", str(value)) else default


class Updates(NamedTuple):
    """Update counts and times for one algorithm."""

    calls: int
    optimizer_seconds: float
    loop_seconds: float  # with all the work around the optimizer
    rounds: int  # how often the trainer stopped to update


NO_UPDATES = Updates(0, 0.0, 0.0, 0)


class Gauge(NamedTuple):
    """The range of a statistic over a run's summaries, and their count."""

    lowest: float
    highest: float
    summaries: int


@dataclass(frozen=True)
class RunTimes:
    """A run's times and counts, from its timers.json. A player is one Unity environment."""

    total_seconds: float
    updates: int
    update_seconds: float  # inside the optimizer's update
    sample_and_update_seconds: float  # inside `_update_policy`
    threaded: bool
    others: dict[str, float]  # seconds of the loop's other activities
    version: str  # of ML-Agents
    algorithm: str = Workload.trainer_type  # the one that `updates` counts; sacnb's algorithms come first
    by_algorithm: dict[str, Updates] = field(default_factory=dict)
    acting_calls: int = 0
    stepping_seconds: float = 0.0  # in Unity's step, summed over all environments
    modules_seconds: float = 0.0
    has_sacnb_updates: bool = False
    torch_version: str = ""
    gauges: dict[str, Gauge] = field(default_factory=dict)
    loop: str = "stock"
    players: int = 1
    messages: int = 0  # from all players
    unity_seconds: float = 0.0  # mean working time per player, including message transport
    outside: dict[str, float] = field(default_factory=dict)  # start-up, export and lost players
    has_connected: bool = True
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def used_plugin(self) -> bool:
        return self.has_sacnb_updates or self.loop != "stock"

    @property
    def loop_seconds(self) -> float:
        """The total time without start-up, export and waiting for lost players."""
        return max(0.0, self.total_seconds - sum(self.outside.values()))

    @property
    def worker_seconds(self) -> float:
        """The seconds per message that ML-Agents' worker process spent outside Unity."""
        return max(0.0, self.stepping_seconds - self.unity_seconds * self.players) / max(1, self.messages)

    @property
    def step_seconds(self) -> float:
        """The estimated seconds from a reply to the player's next message, on sacnb's link."""
        timed = self.unity_seconds * self.players / max(1, self.messages)
        pipe = PIPE_PER_WORKER_SECOND * self.worker_seconds if self.loop == "stock" else 0.0
        return timed - min(pipe, LONGEST_PIPE_SECONDS, timed / 2)

    @property
    def shortest_loop(self) -> float:
        """The loop's seconds if the trainer took no time.

        With several players the pipes' time is not subtracted, because the players would lose it to each other.
        """
        return self.step_seconds * max(1, self.messages) if self.players == 1 else self.unity_seconds

    def has_flag(self, flag: str) -> bool:
        """Return whether the run's command line had this flag."""
        return flag in self.metadata.get("command_line_arguments", "").split()

    def gauge(self, behavior: str, statistic: str) -> Gauge | None:
        """Return the gauge of a behaviour's statistic, given by its TensorBoard tag, or None."""
        return self.gauges.get(f"{behavior}.{statistic}.mean".replace("/", ".").replace(" ", ""))

    def loop_breakdown(self) -> dict[str, float]:
        """Return the loop's seconds by activity. In a threaded run they overlap, and may exceed the loop's time."""
        around = self.sample_and_update_seconds - self.update_seconds - self.modules_seconds
        parts = {f"{self.algorithm.upper()} update": self.update_seconds, "sampling around it": around}
        parts |= {"reward modules": self.modules_seconds} | self.others
        parts["everything else"] = self.loop_seconds - sum(parts.values())
        return {name: seconds for name, seconds in parts.items() if seconds > 0}

    def breakdown(self) -> dict[str, float]:
        """Return the seconds by activity, including start-up, export and waiting for lost players."""
        return self.loop_breakdown() | {name: seconds for name, seconds in self.outside.items() if seconds > 0}

    def summary(self) -> dict[str, Any]:
        """Return the rounded figures that `sacnb inspect` shows."""
        figures: dict[str, Any] = {"updates": self.updates}
        if self.updates:
            figures["update_ms"] = round(1e3 * self.update_seconds / self.updates, 3)
            figures["update_share"] = round(self.update_seconds / self.total_seconds, 4)
            figures["sample_and_update_share"] = round(self.sample_and_update_seconds / self.total_seconds, 4)
        else:
            figures["note"] = "this run made no updates"
        seconds = {name: round(value, 1) for name, value in self.breakdown().items()}
        totals = {"total_seconds": round(self.total_seconds, 1), "loop_seconds": round(self.loop_seconds, 1)}
        return figures | totals | {"threaded": self.threaded, "seconds": seconds}


def timers_file(path: PathLike) -> Path:
    """Return the path of a folder's timers.json, which may not exist. A file's path is returned as it is."""
    file = user_path(path)
    if file.is_dir():
        return file / "timers.json" if (file / "timers.json").exists() else file / "run_logs" / "timers.json"
    return file


def _algorithm_of(timer: Timer) -> str | None:
    """Return the algorithm's name if the timer is an optimizer's update, else None.

    Other plugins follow ML-Agents' naming, such as `DQNOptimizer.update`.
    """
    for name, algorithm in DESCRIPTIONS.items():
        if algorithm.plugin_timer and timer.name.endswith((*algorithm.update_timers, algorithm.plugin_timer)):
            return name
    found = re.fullmatch(r"(?:Torch)?(\w{1,40}?)Optimizer\.update", timer.name)
    return found[1].lower() if found else None


def _updates(timers: Timers) -> dict[str, Updates]:
    """Return the update counts and times by algorithm, sacnb's algorithms first.

    Optimizers under one `_update_policy` share its time in proportion to their times.
    """
    optimizers = [
        (name, timer, next((above for above in reversed(timer.ancestors) if above.name.endswith(UPDATING)), timer))
        for timer in timers
        if timer.calls and (name := _algorithm_of(timer)) and not any(map(_algorithm_of, timer.ancestors))
    ]
    updates = dict.fromkeys(DESCRIPTIONS, NO_UPDATES)
    for name, timer, loop in optimizers:
        inner = Timers(child for child in timers if child.name.endswith(UPDATING) and child.ancestors[-1] is loop)
        sharing = sum(other.seconds for _, other, its_loop in optimizers if its_loop is loop)
        seconds = max(timer.seconds, (loop.seconds - inner.seconds) * timer.seconds / (sharing or 1))
        before = updates.get(name, NO_UPDATES)
        updates[name] = Updates(
            before.calls + timer.calls,
            before.optimizer_seconds + timer.seconds,
            before.loop_seconds + seconds,
            before.rounds + max(1, loop.calls - inner.calls),
        )
    return {name: totals for name, totals in updates.items() if totals.calls}


def _gauges(content: dict[str, Any]) -> dict[str, Gauge]:
    """Return the gauges by name. They are optional detail, so a damaged gauge is skipped."""
    listed = content["gauges"].items() if isinstance(content.get("gauges"), dict) else ()
    figures = {
        name: [gauge.get(key) for key in ("min", "max", "count")] for name, gauge in listed if isinstance(gauge, dict)
    }
    return {name: Gauge(*gauge) for name, gauge in figures.items() if all(map(is_count_or_time, gauge))}  # type: ignore[arg-type]


def _players(timers: Timers, metadata: dict[str, str]) -> int:
    """Return the number of players, from sacnb's metadata or else from the workers' summed lifetimes."""
    lives = timers.named(WORKER).seconds / timers[0].seconds
    was_forked_again = timers.under(WORKER).named("run_training.setup").calls  # it then reports the run's time too
    return whole_number(metadata.get(PLAYERS), 1 if was_forked_again else max(1, round(lives)))


def _outside_the_loop(timers: Timers) -> dict[str, float]:
    """Return the seconds of start-up and export.

    Curriculum resets count as start-up, because they share a timer with the first reset, which waits for Play.
    """
    learning = timers.named(LEARNING).seconds or timers[0].seconds
    start_up = timers[0].seconds - learning + timers.named(RESET).seconds
    start_up -= timers.under(RESET).named(LOST_PLAYER).seconds
    start_up += timers.under("env_step").named(START_UP_CHECK).seconds  # for a behaviour that appeared later
    return {START_UP: start_up, EXPORT: timers.named("TrainerController._save_models").seconds}


def _trainers_parts(timers: Timers, updates: dict[str, Updates]) -> dict[str, float]:
    """Return the seconds of trajectories, checkpoints, and the updates of all algorithms but the first.

    A trainer thread's timer includes waiting for trajectories, so LONGEST_IDLE_SECONDS is subtracted per call.
    """
    processing = timers.named("process_trajectory")
    checkpoints = timers.under("process_trajectory").named("._checkpoint")
    most_idle = LONGEST_IDLE_SECONDS * processing.under("thread_root").calls
    counted = next(iter(updates.values()), NO_UPDATES)
    other_updates = timers.named(UPDATING).seconds - counted.loop_seconds
    return {
        "other trainers' updates": other_updates if len(updates) != 1 else 0.0,
        "trajectories": max(0.0, processing.seconds - checkpoints.seconds - most_idle),
        "checkpoints": checkpoints.seconds,
    }


def all_at_work(seconds: float, players: int, loop_seconds: float) -> float:
    """Return the expected time that all players work at once, if each works for `seconds` at independent times."""
    return loop_seconds * min(1, seconds / loop_seconds) ** players if loop_seconds > 0 else 0.0


def read_timers(path: PathLike, players: int | None = None, summaries: Sequence[Sample] = ()) -> RunTimes:
    """Read ML-Agents' timers.json, and split the run's time by activity.

    Args:
        path: A timers.json, or the `results/<run-id>` folder that has it.
        players: The run's `num_envs`. The default is inferred from the timers.
        summaries: The run's TensorBoard summaries, which improve the estimate of waiting for lost players.

    Returns:
        A `RunTimes`.

    Example:
        print(sacnb.read_timers("results/my-run").breakdown())
    """
    with prefix_errors(file := timers_file(path)):
        content = read_json(file, MAX_MEGABYTES)
        timers = Timers.of(content).outside(START_UP_CHECK)
        if (total := timers[0].seconds) <= 0:
            raise InputError("the run's total time is 0")
    given = content["metadata"] if isinstance(content.get("metadata"), dict) else {}
    metadata = {name: str(value) for name, value in given.items()}
    players = players or _players(timers, metadata)
    loop = metadata.get(LOOP, "stock")
    updates = _updates(timers)
    algorithm, counted = next(iter(updates.items()), (Workload.trainer_type, NO_UPDATES))

    acting = timers.named("Policy.evaluate")
    steps = timers.named(UNITY_STEP)
    in_a_step = timers.under("env_step")
    not_stepping = in_a_step.named(START_UP_CHECK).seconds + in_a_step.named(LOST_PLAYER).seconds
    stepping = max(0.0, timers.named("env_step").seconds - acting.seconds - not_stepping)
    paused = timers.under(UNITY_STEP).named(LOST_PLAYER).seconds
    exchanging = (timers.named("communicator.exchange").seconds or steps.seconds) - paused
    untimed = 0.0
    if loop == "stock":
        with prefix_errors(file):
            untimed = min(estimated_wait(timers, players, summaries), max(0.0, stepping - exchanging / players))
    stepping -= untimed
    outside = _outside_the_loop(timers) | {LOST: timers.named(LOST_PLAYER).seconds + untimed}
    if loop != "stock":
        waiting = timers.named(WAITING).seconds
    elif steps:  # the main process waits only while all players are busy, and during an update none is
        moving = total - sum(outside.values()) - timers.outside("thread_root").named(UPDATING).seconds
        waiting = min(stepping, exchanging if players == 1 else all_at_work(exchanging / players, players, moving))
    else:  # an environment that has no timers
        waiting = exchanging = stepping
    others = {"acting": acting.seconds, "environment": waiting, MESSAGES: max(0.0, stepping - waiting)}
    return RunTimes(
        total,
        counted.calls,
        counted.optimizer_seconds,
        counted.loop_seconds,
        threaded=bool(timers.under("thread_root")),
        others=_trainers_parts(timers, updates) | others,
        version=metadata.get("mlagents_version", ""),
        algorithm=algorithm,
        by_algorithm=updates,
        acting_calls=acting.calls,
        stepping_seconds=steps.seconds - paused,
        modules_seconds=timers.named(MODULES).seconds,
        torch_version=metadata.get("pytorch_version", ""),
        gauges=_gauges(content),
        loop=loop,
        players=players,
        messages=max(steps.calls, timers.named("env_step").calls) if steps else acting.calls,
        unity_seconds=min(exchanging / players, max(0.0, total - sum(outside.values()))),
        outside=outside,
        has_connected=not timers.named(LEARNING) or bool(timers.named("env_step")),
        metadata=metadata,
        has_sacnb_updates=any(timer.name.startswith("Sacnb") for timer in timers),
    )
