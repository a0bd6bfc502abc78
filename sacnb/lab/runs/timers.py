"""ML-Agents' `timers.json`: where a run's time went, and what a faster update alone would make of it."""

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
# ML-Agents' timer for Unity also holds a pipe inside its worker. These follow from benchmarks/projections.py.
PIPE_PER_WORKER_SECOND = 1.5
LONGEST_PIPE_SECONDS = 0.002
LONGEST_IDLE_SECONDS = 0.02  # of a trainer's thread that finds no trajectory: a tick of Windows' clock, and the GIL


def whole_number(value: object, default: int) -> int:
    """For settings that only add detail. ML-Agents also takes a number in quotes."""
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{0,14}", str(value)) else default


class Updates(NamedTuple):
    """One algorithm's."""

    calls: int
    optimizer_seconds: float
    loop_seconds: float  # with all the work around the optimizer
    rounds: int  # how often the trainer stopped to update


NO_UPDATES = Updates(0, 0.0, 0.0, 0)


class Gauge(NamedTuple):
    """A statistic, over all the summaries of a run."""

    lowest: float
    highest: float
    summaries: int


@dataclass(frozen=True)
class RunTimes:
    total_seconds: float
    updates: int
    update_seconds: float  # inside the optimizer's update
    sample_and_update_seconds: float  # inside `_update_policy`
    threaded: bool
    others: dict[str, float]
    version: str
    algorithm: str = Workload.trainer_type  # whose updates are counted: the first of sacnb's that the run has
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
    unity_seconds: float = 0.0  # for which a player worked, on average; with the way of its messages
    outside: dict[str, float] = field(default_factory=dict)  # start-up, export and lost players
    has_connected: bool = True
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def used_plugin(self) -> bool:
        return self.has_sacnb_updates or self.loop != "stock"

    @property
    def loop_seconds(self) -> float:
        return max(0.0, self.total_seconds - sum(self.outside.values()))

    @property
    def worker_seconds(self) -> float:
        """What ML-Agents' worker itself spent on each message."""
        return max(0.0, self.stepping_seconds - self.unity_seconds * self.players) / max(1, self.messages)

    @property
    def step_seconds(self) -> float:
        """From a reply to the player's next message, on sacnb's link."""
        timed = self.unity_seconds * self.players / max(1, self.messages)
        pipe = PIPE_PER_WORKER_SECOND * self.worker_seconds if self.loop == "stock" else 0.0
        return timed - min(pipe, LONGEST_PIPE_SECONDS, timed / 2)

    @property
    def shortest_loop(self) -> float:
        """Seconds with a trainer that cost nothing. Several players would lose the pipes' time to each other."""
        return self.step_seconds * max(1, self.messages) if self.players == 1 else self.unity_seconds

    def has_flag(self, flag: str) -> bool:
        return flag in self.metadata.get("command_line_arguments", "").split()

    def gauge(self, behavior: str, statistic: str) -> Gauge | None:
        return self.gauges.get(f"{behavior}.{statistic}.mean".replace("/", ".").replace(" ", ""))

    def loop_breakdown(self) -> dict[str, float]:
        """Seconds by activity. In a threaded run they overlap, and may add up to more than the loop."""
        around = self.sample_and_update_seconds - self.update_seconds - self.modules_seconds
        parts = {f"{self.algorithm.upper()} update": self.update_seconds, "sampling around it": around}
        parts |= {"reward modules": self.modules_seconds} | self.others
        parts["everything else"] = self.loop_seconds - sum(parts.values())
        return {name: seconds for name, seconds in parts.items() if seconds > 0}

    def breakdown(self) -> dict[str, float]:
        """With start-up and export."""
        return self.loop_breakdown() | {name: seconds for name, seconds in self.outside.items() if seconds > 0}

    def summary(self) -> dict[str, Any]:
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
    file = user_path(path)
    if file.is_dir():
        return file / "timers.json" if (file / "timers.json").exists() else file / "run_logs" / "timers.json"
    return file


def _algorithm_of(timer: Timer) -> str | None:
    """If it is an optimizer's update. Other plugins name theirs as ML-Agents does, such as `DQNOptimizer.update`."""
    for name, each in DESCRIPTIONS.items():
        if each.plugin_timer and timer.name.endswith((*each.update_timers, each.plugin_timer)):
            return name
    found = re.fullmatch(r"(?:Torch)?(\w{1,40}?)Optimizer\.update", timer.name)
    return found[1].lower() if found else None


def _updates(timers: Timers) -> dict[str, Updates]:
    """Optimizers under one `_update_policy` share its time by theirs. Those that sacnb has come first."""
    optimizers = [
        (name, timer, next((above for above in reversed(timer.ancestors) if above.name.endswith(UPDATING)), timer))
        for timer in timers
        if timer.calls and (name := _algorithm_of(timer)) and not any(map(_algorithm_of, timer.ancestors))
    ]
    updates = dict.fromkeys(DESCRIPTIONS, NO_UPDATES)
    for name, timer, loop in optimizers:
        inner = Timers(each for each in timers if each.name.endswith(UPDATING) and each.ancestors[-1] is loop)
        sharing = sum(other.seconds for _, other, its_loop in optimizers if its_loop is loop)
        seconds = max(timer.seconds, (loop.seconds - inner.seconds) * timer.seconds / (sharing or 1))
        before = updates.get(name, NO_UPDATES)
        updates[name] = Updates(
            before.calls + timer.calls,
            before.optimizer_seconds + timer.seconds,
            before.loop_seconds + seconds,
            before.rounds + max(1, loop.calls - inner.calls),
        )
    return {name: own for name, own in updates.items() if own.calls}


def _gauges(content: dict[str, Any]) -> dict[str, Gauge]:
    """They add detail, so a damaged one is left out."""
    listed = content["gauges"].items() if isinstance(content.get("gauges"), dict) else ()
    figures = {name: [own.get(key) for key in ("min", "max", "count")] for name, own in listed if isinstance(own, dict)}
    return {name: Gauge(*own) for name, own in figures.items() if all(map(is_count_or_time, own))}  # type: ignore[arg-type]


def _players(timers: Timers, metadata: dict[str, str]) -> int:
    """Each of ML-Agents' workers reports how long it lived."""
    lives = timers.named(WORKER).seconds / timers[0].seconds
    was_forked_again = timers.under(WORKER).named("run_training.setup").calls  # and reports the run's time too
    return whole_number(metadata.get(PLAYERS), 1 if was_forked_again else max(1, round(lives)))


def _outside_the_loop(timers: Timers) -> dict[str, float]:
    """A curriculum's resets share the timer of the first, which waits for Play."""
    learning = timers.named(LEARNING).seconds or timers[0].seconds
    start_up = timers[0].seconds - learning + timers.named(RESET).seconds
    start_up -= timers.under(RESET).named(LOST_PLAYER).seconds
    start_up += timers.under("env_step").named(START_UP_CHECK).seconds  # of a behaviour that came late
    return {START_UP: start_up, EXPORT: timers.named("TrainerController._save_models").seconds}


def _trainers_parts(timers: Timers, updates: dict[str, Updates]) -> dict[str, float]:
    """All but the first algorithm's updates. A trainer's thread that waits for trajectories counts that as work."""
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
    """For how long all players were working at once, if each worked for `seconds` whenever it pleased."""
    return loop_seconds * min(1, seconds / loop_seconds) ** players if loop_seconds > 0 else 0.0


def read_timers(path: PathLike, players: int | None = None, summaries: Sequence[Sample] = ()) -> RunTimes:
    """Read the file, or that of a run's `results/<run-id>` folder.

    `players` is the run's `num_envs` and `summaries` are its TensorBoard summaries, where those are known.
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
    elif steps:  # the main process waits only while no player's message is there; during an update they all are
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
