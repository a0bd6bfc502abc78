"""Split the time in ML-Agents' timers by activity."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from sacnb.core.aliases import NamedTexts, NamedValues
from sacnb.core.description import DESCRIPTIONS
from sacnb.core.files import PathLike
from sacnb.unity.record import LOOP, LOST_PLAYER, MODULES, PLAYERS, START_UP_CHECK, UNITY_STEP, UPDATE_TIMERS, WAITING

from ..readers.timers import (
    ACTING,
    ADVANCE,
    CHECKPOINTING,
    DECODING,
    ENV_STEP,
    EXCHANGE,
    LEARNING,
    PROCESSING,
    RESET,
    SAVING,
    SETUP,
    THREAD,
    UPDATING,
    WORKER,
    WORKERS,
    Timer,
    TimerFile,
    Timers,
    read_timer_file,
    whole_number,
)

# the names of a run's parts
LOST = "waiting for a lost or paused player"
MESSAGES = "messages and collecting"
MESSAGES_AND_LOST = "messages, collecting and waiting for a lost player"
# ML-Agents' timer for Unity includes a pipe inside its worker. These constants come from benchmarks/projections.py.
PIPE_PER_WORKER_SECOND = 1.5
LONGEST_PIPE_SECONDS = 0.002
LONGEST_IDLE_SECONDS = 0.02  # per empty queue poll of a trainer thread: a Windows clock tick, plus the GIL
SHORTEST_SILENCE_SECONDS = 1  # the clocks of a worker and the trainer start up to this far apart
TOLERANCE = 0.1  # a figure that may be off by a larger share is withheld
Parts = dict[str, float]  # seconds, by part of a run


def _positive(parts: Parts) -> Parts:
    return {name: seconds for name, seconds in parts.items() if seconds > 0}


class Updates(NamedTuple):
    """Update counts and times for one algorithm."""

    calls: int
    optimizer_seconds: float
    loop_seconds: float  # with all the work around the optimizer
    rounds: int  # how often the trainer stopped to update


NO_UPDATES = Updates(0, 0.0, 0.0, 0)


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
    lost_players: int  # whose wait is among the messages, since ML-Agents' loop has no timer for it
    metadata: NamedTexts
    version: str  # of ML-Agents
    threaded: bool
    acting_calls: int
    messages: int  # from all players
    stepping_seconds: float  # in Unity's step, summed over all players
    waiting_seconds: float  # of the trainer, for Unity
    unity_seconds: float  # mean working time per player, including message transport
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


def _algorithm_of(timer: Timer) -> str | None:
    """Return the algorithm's name if the timer is an optimizer's update, else None.

    Other plugins follow ML-Agents' naming, such as `DQNOptimizer.update`.
    """
    for name, plugin_timer in UPDATE_TIMERS.items():
        if timer.name.endswith((plugin_timer, f"{name.upper()}Optimizer.update", f"{name.upper()}Policy.update")):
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


def _players(file: TimerFile) -> int:
    """Count the players by their workers' lifetimes, unless a forked worker reports the run's time as its own."""
    timers = file.timers
    lives = 1 if timers.under(WORKER).calls(SETUP) else timers.seconds(WORKER) / (timers[0].seconds or 1)
    return whole_number(file.metadata.get(PLAYERS), max(1, round(lives)))


def _restarts(file: TimerFile, players: int) -> int:
    """Count how often ML-Agents' loop restarted a player.

    A restart resets every player outside the controller's reset timer, and only a reset decodes outside a step.
    """
    timers = file.timers
    if not (per_message := timers.under(UNITY_STEP).calls(DECODING) / max(1, timers.calls(UNITY_STEP))):
        return file.forked_restarts
    resets = round(timers.outside(UNITY_STEP).calls(DECODING) / per_message / players)
    return max(file.forked_restarts, resets - timers.calls(RESET))


def _lost_players(file: TimerFile, players: int) -> tuple[float, int]:
    """Return the seconds for which ML-Agents' loop waited for lost players, and the losses that those leave out.

    The loop has no timer for that wait. But with each step, a worker reports the time since its last report, and a
    lost player's worker reports nothing more. So the wait is the loop's time that no worker reported.
    """
    timers = file.timers
    restarts = _restarts(file, players)
    ended_waiting = 0 < timers.calls(WORKERS) < timers.calls(ENV_STEP)
    if not (restarts or ended_waiting):
        return 0.0, 0
    is_forked = timers.under(WORKER).named(SETUP)  # then its clock started with the trainer's
    before_the_loop = timers.outside(WORKER).seconds(SETUP) + timers.seconds(RESET) if is_forked else 0
    silence = before_the_loop + timers.seconds(ADVANCE) - timers.seconds(WORKER) / players
    if not restarts and silence < SHORTEST_SILENCE_SECONDS:
        return 0.0, 0
    may_be_the_trainer = timers.under(THREAD) and not ended_waiting
    if players > 1 or file.forked_restarts or may_be_the_trainer:
        return 0.0, restarts + ended_waiting
    return max(0.0, silence), 0


def _waiting(timers: Timers, players: int, stepping: float, unity: float, loop_seconds: float) -> float:
    """Return the part of `stepping` in which ML-Agents' loop waited for Unity. `unity` is a player's working time."""
    if players == 1 or not timers.calls(UNITY_STEP):
        return min(stepping, unity)
    # The loop waits only while all players work, which they do independently, and never in an update.
    moving = loop_seconds - timers.outside(THREAD).seconds(UPDATING)
    return min(stepping, moving * min(1, unity / moving) ** players) if moving > 0 else 0.0


def _trajectories(timers: Timers) -> float:
    """Return the time for trajectories. A trainer thread's timer includes its waits, which may hide that time."""
    seconds = timers.seconds(PROCESSING) - timers.under(PROCESSING).seconds(CHECKPOINTING)
    most_idle = LONGEST_IDLE_SECONDS * timers.under(THREAD).calls(PROCESSING)
    return seconds - most_idle if most_idle <= TOLERANCE * seconds else 0.0


def times_in(file: TimerFile, players: int | None = None) -> RunTimes:
    """Split a launch's time by activity."""
    timers = file.timers
    total = timers[0].seconds
    players = players or _players(file)
    loop = file.metadata.get(LOOP, "stock")

    # The time in steps, and Unity's share of it.
    steps = timers.calls(UNITY_STEP)
    in_a_step = timers.under(ENV_STEP)
    acting = timers.seconds(ACTING)
    late_check = in_a_step.seconds(START_UP_CHECK)  # for a behaviour that appeared later
    stepping = max(0.0, timers.seconds(ENV_STEP) - acting - late_check - in_a_step.seconds(LOST_PLAYER))
    paused = timers.under(UNITY_STEP).seconds(LOST_PLAYER)
    unity = ((timers.seconds(EXCHANGE) or timers.seconds(UNITY_STEP)) - paused) / players
    silence, lost_players = _lost_players(file, players) if loop == "stock" else (0.0, 0)
    silence = min(silence, max(0.0, stepping - unity))
    stepping -= silence
    if not steps and loop == "stock":  # an environment that has no timers
        unity = stepping / players

    # Curriculum resets count as start-up, because they share a timer with the first reset, which waits for Play.
    resetting = timers.seconds(RESET) - timers.under(RESET).seconds(LOST_PLAYER)
    outside = {
        "start-up and waiting for Play": total - (timers.seconds(LEARNING) or total) + resetting + late_check,
        "export": timers.seconds(SAVING),
        LOST: timers.seconds(LOST_PLAYER) + silence,
    }
    loop_seconds = max(0.0, total - sum(outside.values()))
    waiting = _waiting(timers, players, stepping, unity, loop_seconds) if loop == "stock" else timers.seconds(WAITING)

    updates = _updates(timers)
    algorithm, counted = next(iter(updates.items()), ("", NO_UPDATES))
    modules = timers.seconds(MODULES)
    others = {
        "reward modules": modules,
        "other trainers' updates": timers.seconds(UPDATING) - counted.loop_seconds if len(updates) != 1 else 0.0,
        "trajectories": _trajectories(timers),
        "checkpoints": timers.under(PROCESSING).seconds(CHECKPOINTING),
        "acting": acting,
        "environment": waiting,
        MESSAGES: max(0.0, stepping - waiting),
    }
    around = counted.loop_seconds - counted.optimizer_seconds - modules
    parts = {f"{algorithm.upper()} update": counted.optimizer_seconds, "sampling around it": around} | others
    if lost_players:
        parts[MESSAGES_AND_LOST] = parts.pop(MESSAGES)
    parts["everything else"] = loop_seconds - sum(parts.values())
    return RunTimes(
        total_seconds=total,
        loop_seconds=loop_seconds,
        loop_parts=_positive(parts),
        others=others,
        outside=outside,
        by_algorithm=updates,
        updates=counted.calls,
        loop=loop,
        players=players,
        lost_players=lost_players,
        metadata=file.metadata,
        version=file.metadata.get("mlagents_version", ""),
        threaded=bool(timers.under(THREAD)),
        acting_calls=timers.calls(ACTING),
        messages=max(steps, timers.calls(ENV_STEP)) if steps else timers.calls(ACTING),
        stepping_seconds=timers.seconds(UNITY_STEP) - paused,
        waiting_seconds=waiting,
        unity_seconds=min(unity, loop_seconds),
        has_sacnb_updates=any(timer.name.startswith("Sacnb") for timer in timers),
    )


NO_TIMES = times_in(TimerFile(Timers([Timer("root", 0, 0, ())]), 0, {}, {}))  # for missing or damaged timers


def read_timers(path: PathLike, players: int | None = None) -> RunTimes:
    """Read ML-Agents' timers.json, and split the run's time by activity.

    The file covers the last launch that ended. `diagnose` also tells whether that launch trained, and is the latest.

    Args:
        path: A timers.json, or the `results/<run-id>` folder that has it.
        players: The run's `num_envs`. The default is inferred from the timers.

    Returns:
        A `RunTimes`.

    Example:
        print(sacnb.read_timers("results/my-run").breakdown())
    """
    return times_in(read_timer_file(path), players)
