"""Reader for ML-Agents' `timers.json`, which splits a run's time by activity."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from sacnb.core import DESCRIPTIONS, InputError, NamedTexts, NamedValues, PathLike, prefix_errors, read_json, user_path
from sacnb.train.record import LOOP, LOST_PLAYER, MODULES, PLAYERS, START_UP_CHECK, UNITY_STEP, WAITING

from ..readers.events import Sample

MAX_MEGABYTES = 64
MAX_DEPTH = 100
# the names of ML-Agents' timers
LEARNING = "TrainerController.start_learning"
RESET = "TrainerController._reset_env"
ENV_STEP = "env_step"
ACTING = "Policy.evaluate"
WORKER = "worker_root"
THREAD = "thread_root"
DECODING = "steps_from_proto"
PROCESSING = "process_trajectory"
UPDATING = "_update_policy"
# the names of a run's parts
LOST = "waiting for a lost or paused player"
MESSAGES = "messages and collecting"
# ML-Agents' timer for Unity includes a pipe inside its worker. These constants come from benchmarks/projections.py.
PIPE_PER_WORKER_SECOND = 1.5
LONGEST_PIPE_SECONDS = 0.002
LONGEST_IDLE_SECONDS = 0.02  # per empty queue poll of a trainer thread: a Windows clock tick, plus the GIL
LONGEST_WORKER_START = 10  # seconds in which a spawned worker imports, before its timers begin
Parts = dict[str, float]  # seconds, by part of a run


def whole_number(value: object, default: int) -> int:
    """Return `value` as a positive integer, else `default`. Like ML-Agents, accept a number in quotes.

    This never raises, so use it only for settings that merely add detail.
    """
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{0,14}", str(value)) else default


def _positive(parts: Parts) -> Parts:
    return {name: seconds for name, seconds in parts.items() if seconds > 0}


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
    loop_seconds: float  # without the parts in `outside`
    loop_parts: Parts  # seconds by activity; in a threaded run they overlap, and may exceed the loop's time
    others: Parts  # seconds of the loop's activities, except the counted updates
    outside: Parts  # seconds of start-up, export and waiting for lost players
    by_algorithm: dict[str, Updates]  # sacnb's algorithms first
    updates: int  # of the first algorithm
    loop: str
    players: int
    gauges: dict[str, Gauge]
    metadata: NamedTexts
    version: str  # of ML-Agents
    threaded: bool
    acting_calls: int
    messages: int  # from all players
    stepping_seconds: float  # in Unity's step, summed over all players
    waiting_seconds: float  # of the trainer, for Unity
    unity_seconds: float  # mean working time per player, including message transport
    has_connected: bool
    has_sacnb_updates: bool

    def __bool__(self) -> bool:
        """Return False for `NO_TIMES`."""
        return self.total_seconds > 0

    @property
    def caption(self) -> str:
        """The algorithms that made updates, for a plot."""
        return f"Trained with {' and '.join(self.by_algorithm).upper() or 'no update'}."

    @property
    def used_plugin(self) -> bool:
        return self.has_sacnb_updates or self.loop != "stock"

    @property
    def step_seconds(self) -> float:
        """The estimated seconds from a reply to the player's next message, on sacnb's link."""
        messages = max(1, self.messages)
        timed = self.unity_seconds * self.players / messages
        in_worker = max(0.0, self.stepping_seconds / messages - timed) if self.loop == "stock" else 0.0
        return timed - min(PIPE_PER_WORKER_SECOND * in_worker, LONGEST_PIPE_SECONDS, timed / 2)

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

    def breakdown(self) -> Parts:
        """Return the seconds by activity, including start-up, export and waiting for lost players."""
        return self.loop_parts | _positive(self.outside)

    def summary(self) -> NamedValues:
        """Return the rounded figures that `sacnb inspect` shows."""
        figures: NamedValues = {"updates": self.updates}
        if counted := next(iter(self.by_algorithm.values()), None):
            figures["update_ms"] = round(1e3 * counted.optimizer_seconds / self.updates, 3)
            figures["update_share"] = round(counted.optimizer_seconds / self.total_seconds, 4)
            figures["sample_and_update_share"] = round(counted.loop_seconds / self.total_seconds, 4)
        else:
            figures["note"] = "this run made no updates"
        return figures | {
            "total_seconds": round(self.total_seconds, 1),
            "loop_seconds": round(self.loop_seconds, 1),
            "threaded": self.threaded,
            "seconds": {name: round(seconds, 1) for name, seconds in self.breakdown().items()},
        }


class Timer(NamedTuple):
    """One node of the timer tree. `ancestors` starts at the root."""

    name: str
    seconds: float
    calls: int
    ancestors: tuple["Timer", ...]
    children: NamedValues  # as in the file

    def is_under(self, ending: str) -> bool:
        """Return whether an ancestor's name has this ending."""
        return any(above.name.endswith(ending) for above in self.ancestors)


def _has_numbers(node: Any, *keys: str) -> bool:
    """Return whether a JSON node has a valid count or time under each key."""
    return isinstance(node, dict) and all(type(node.get(key)) in (int, float) and 0 <= node[key] < 1e15 for key in keys)


def _walk(node: Any, name: str = "root", ancestors: tuple[Timer, ...] = ()) -> Iterator[Timer]:
    """Yield a timer and its descendants, without duplicates from forked workers; raise if a node is damaged."""
    if not _has_numbers(node, "total", "count"):
        raise InputError(f"not ML-Agents' timers.json: the timer {name!r} has no valid total and count")
    if not isinstance(children := node.get("children", {}), dict) or len(ancestors) > MAX_DEPTH:
        raise InputError(f"the timer {name!r} has damaged children, or lies more than {MAX_DEPTH} levels deep")
    yield (timer := Timer(name, float(node["total"]), int(node["count"]), ancestors, children))
    for child, inner in children.items():
        # On Linux, a restarted worker is forked with a copy of the run's timers so far, and reports them again.
        if (name, child) != (WORKER, LEARNING):
            yield from _walk(inner, child, (*ancestors, timer))


class Timers(list[Timer]):
    """A flat list of timers, with filters that match the endings of their names."""

    def named(self, ending: str) -> "Timers":
        """Return the timers with this name ending. Nested matches are skipped, so that no time counts twice."""
        return Timers(timer for timer in self if timer.name.endswith(ending) and not timer.is_under(ending))

    def under(self, ending: str) -> "Timers":
        """Return the timers that have an ancestor with this name ending."""
        return Timers(timer for timer in self if timer.is_under(ending))

    def outside(self, ending: str) -> "Timers":
        """Return the timers that have no ancestor with this name ending."""
        return Timers(timer for timer in self if not timer.is_under(ending))

    def seconds(self, ending: str) -> float:
        return sum(timer.seconds for timer in self.named(ending))

    def calls(self, ending: str) -> int:
        return sum(timer.calls for timer in self.named(ending))


def _overhead(timers: Timers, players: int) -> float:
    """Return the time in `env_step` that is neither acting nor Unity's step."""
    return timers.seconds(ENV_STEP) - timers.seconds(ACTING) - timers.seconds(UNITY_STEP) / players


def _by_worker_lives(timers: Timers, players: int) -> float:
    """Estimate the wait for lost players as the loop time that the workers did not report.

    A worker that hangs, or waits for Play in vain, never reports that time.
    """
    if not (lived := timers.seconds(WORKER) / players):
        return 0.0
    unreported = timers.seconds("TrainerController.advance") - lived
    with_start_up = unreported + timers.seconds(RESET)
    return with_start_up if with_start_up > LONGEST_WORKER_START else unreported


def _restarts(timers: Timers, players: int) -> int:
    """Estimate the number of player restarts from the untimed resets.

    A restart resets every player outside the controller's reset timer, and only a reset decodes outside a step.
    """
    if not (per_message := timers.under(UNITY_STEP).calls(DECODING) / max(1, timers.calls(UNITY_STEP))):
        return 0
    return max(0, round(timers.outside(UNITY_STEP).calls(DECODING) / per_message / players) - timers.calls(RESET))


def _by_summaries(summaries: Sequence[Sample], restarts: int) -> float:
    """Estimate the wait from the most delayed TensorBoard summaries, one per restart, against the median pace."""
    gaps = [
        (later.step - earlier.step, later.seconds - earlier.seconds)
        for earlier, later in pairwise(summaries)
        if later.step > earlier.step
    ]
    if len(gaps) <= 2 * restarts:
        return 0.0
    pace = statistics.median(seconds / steps for steps, seconds in gaps)
    delays = sorted((seconds - pace * steps for steps, seconds in gaps), reverse=True)
    return sum(delays[:restarts])


def _estimated_wait(timers: Timers, players: int, summaries: Sequence[Sample]) -> float:
    """Estimate the seconds that ML-Agents' loop waited for lost players.

    That loop has no timer for the wait. Each of three estimates sees a different part of it, so the largest is used.
    """
    restarts = _restarts(timers, players)
    by_earlier_pace = 0.0
    for worker in timers.named(WORKER):
        if inherited := worker.children.get(LEARNING):  # the timers from before the loss, as only Linux reports them
            before = Timers(_walk(inherited))
            usual = timers.calls(ENV_STEP) * _overhead(before, players) / max(1, before.calls(ENV_STEP))
            by_earlier_pace = _overhead(timers, players) - usual
            restarts = 1
    return max(0.0, by_earlier_pace, _by_worker_lives(timers, players), _by_summaries(summaries, restarts))


def timers_file(path: PathLike) -> Path:
    """Return the path of a folder's timers.json, which may not exist. A file's path is returned as it is."""
    file = user_path(path)
    if not file.is_dir():
        return file
    return file / "timers.json" if (file / "timers.json").exists() else file / "run_logs/timers.json"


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
        inner = [child for child in timers if child.name.endswith(UPDATING) and child.ancestors[-1] is loop]
        sharing = sum(other.seconds for _, other, its_loop in optimizers if its_loop is loop)
        seconds = max(
            timer.seconds, (loop.seconds - sum(child.seconds for child in inner)) * timer.seconds / (sharing or 1)
        )
        before = updates.get(name, NO_UPDATES)
        updates[name] = Updates(
            before.calls + timer.calls,
            before.optimizer_seconds + timer.seconds,
            before.loop_seconds + seconds,
            before.rounds + max(1, loop.calls - sum(child.calls for child in inner)),
        )
    return {name: totals for name, totals in updates.items() if totals.calls}


def _section(content: Any, name: str) -> NamedValues:
    """Return the file's gauges or metadata. They are optional detail, so a damaged section counts as empty."""
    return content[name] if isinstance(content.get(name), dict) else {}


def _times_in(content: Any, players: int | None = None, summaries: Sequence[Sample] = ()) -> RunTimes:
    """Split the time in a parsed timers.json by activity."""
    timers = Timers(_walk(content)).outside(START_UP_CHECK)
    total = timers[0].seconds
    metadata = {name: str(value) for name, value in _section(content, "metadata").items()}
    if not players:  # Count the workers' lifetimes, unless a restarted worker reports the run's time too.
        lives = 1 if timers.under(WORKER).calls("run_training.setup") else timers.seconds(WORKER) / (total or 1)
        players = whole_number(metadata.get(PLAYERS), max(1, round(lives)))
    loop = metadata.get(LOOP, "stock")

    # The time in steps, and Unity's share of it.
    steps = timers.calls(UNITY_STEP)
    in_a_step = timers.under(ENV_STEP)
    acting = timers.seconds(ACTING)
    late_check = in_a_step.seconds(START_UP_CHECK)  # for a behaviour that appeared later
    stepping = max(0.0, timers.seconds(ENV_STEP) - acting - late_check - in_a_step.seconds(LOST_PLAYER))
    paused = timers.under(UNITY_STEP).seconds(LOST_PLAYER)
    exchanging = (timers.seconds("communicator.exchange") or timers.seconds(UNITY_STEP)) - paused
    untimed = 0.0
    if loop == "stock":
        untimed = min(_estimated_wait(timers, players, summaries), max(0.0, stepping - exchanging / players))
    stepping -= untimed

    # Curriculum resets count as start-up, because they share a timer with the first reset, which waits for Play.
    resetting = timers.seconds(RESET) - timers.under(RESET).seconds(LOST_PLAYER)
    outside = {
        "start-up and waiting for Play": total - (timers.seconds(LEARNING) or total) + resetting + late_check,
        "export": timers.seconds("TrainerController._save_models"),
        LOST: timers.seconds(LOST_PLAYER) + untimed,
    }
    loop_seconds = max(0.0, total - sum(outside.values()))

    if loop != "stock":
        waiting = timers.seconds(WAITING)
    elif not steps:  # an environment that has no timers
        waiting = exchanging = stepping
    elif players == 1:
        waiting = min(stepping, exchanging)
    else:  # The main process waits only while all players work, which they do independently, and never in an update.
        moving = loop_seconds - timers.outside(THREAD).seconds(UPDATING)
        waiting = min(stepping, moving * min(1, exchanging / players / moving) ** players) if moving > 0 else 0.0

    updates = _updates(timers)
    algorithm, counted = next(iter(updates.items()), ("", NO_UPDATES))
    modules = timers.seconds(MODULES)
    checkpoints = timers.under(PROCESSING).seconds("._checkpoint")
    most_idle = LONGEST_IDLE_SECONDS * timers.under(THREAD).calls(PROCESSING)  # a thread's timer includes its waits
    others = {
        "reward modules": modules,
        "other trainers' updates": timers.seconds(UPDATING) - counted.loop_seconds if len(updates) != 1 else 0.0,
        "trajectories": max(0.0, timers.seconds(PROCESSING) - checkpoints - most_idle),
        "checkpoints": checkpoints,
        "acting": acting,
        "environment": waiting,
        MESSAGES: max(0.0, stepping - waiting),
    }
    around = counted.loop_seconds - counted.optimizer_seconds - modules
    parts = {f"{algorithm.upper()} update": counted.optimizer_seconds, "sampling around it": around} | others
    parts["everything else"] = loop_seconds - sum(parts.values())
    gauges = {
        name: Gauge(gauge["min"], gauge["max"], gauge["count"])
        for name, gauge in _section(content, "gauges").items()
        if _has_numbers(gauge, "min", "max", "count")
    }
    return RunTimes(
        total,
        loop_seconds,
        _positive(parts),
        others,
        outside,
        updates,
        counted.calls,
        loop,
        players,
        gauges,
        metadata,
        version=metadata.get("mlagents_version", ""),
        threaded=bool(timers.under(THREAD)),
        acting_calls=timers.calls(ACTING),
        messages=max(steps, timers.calls(ENV_STEP)) if steps else timers.calls(ACTING),
        stepping_seconds=timers.seconds(UNITY_STEP) - paused,
        waiting_seconds=waiting,
        unity_seconds=min(exchanging / players, loop_seconds),
        has_connected=not timers.named(LEARNING) or bool(timers.named(ENV_STEP)),
        has_sacnb_updates=any(timer.name.startswith("Sacnb") for timer in timers),
    )


NO_TIMES = _times_in({"total": 0, "count": 0})  # stands in for missing or damaged timers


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
        if not (times := _times_in(read_json(file, MAX_MEGABYTES), players, summaries)):
            raise InputError("the run's total time is 0")
    return times
