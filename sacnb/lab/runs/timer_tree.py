"""The timer tree in ML-Agents' `timers.json`, and an estimate of the time spent waiting for lost players.

ML-Agents' loop has no timer for that wait. Each of three estimates sees a different part of it, so the largest is used.
"""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from sacnb.core.errors import InputError
from sacnb.train.record import UNITY_STEP

from ..readers.events import Sample

MAX_DEPTH = 100
LEARNING = "TrainerController.start_learning"
WORKER = "worker_root"


class Timer(NamedTuple):
    """One node of the timer tree. `ancestors` starts at the root."""

    name: str
    seconds: float
    calls: int
    ancestors: tuple["Timer", ...]
    inherited: Any = None  # the tree that a restarted worker was forked with

    def is_under(self, *endings: str) -> bool:
        """Return whether an ancestor's name has one of these endings."""
        return any(above.name.endswith(endings) for above in self.ancestors)


def is_count_or_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15


def _walk(name: str, node: Any, ancestors: tuple[Timer, ...]) -> Iterator[Timer]:
    """Yield a timer and its descendants, without duplicates from forked workers; raise if a node is damaged."""
    numbers = [node.get("total"), node.get("count")] if isinstance(node, dict) else [None]
    if not all(map(is_count_or_time, numbers)):
        raise InputError(f"not ML-Agents' timers.json: the timer {name!r} has no valid total and count")
    if not isinstance(children := node.get("children", {}), dict) or len(ancestors) > MAX_DEPTH:
        raise InputError(f"the timer {name!r} has damaged children, or lies more than {MAX_DEPTH} levels deep")
    inherited = children.get(LEARNING) if name == WORKER else None
    yield (timer := Timer(name, float(node["total"]), int(node["count"]), ancestors, inherited))
    for child, inner in children.items():
        # On Linux, a restarted worker is forked with a copy of the run's timers so far, and reports them again.
        if (name, child) != (WORKER, LEARNING):
            yield from _walk(child, inner, (*ancestors, timer))


class Timers(list[Timer]):
    """A flat list of timers, with filters that match the endings of their names."""

    @classmethod
    def of(cls, content: Any) -> "Timers":
        """Flatten a parsed timer tree, root first."""
        return cls(_walk("root", content, ()))

    def named(self, *endings: str) -> "Timers":
        """Return the timers with these name endings. Nested matches are skipped, so that no time counts twice."""
        return Timers(timer for timer in self if timer.name.endswith(endings) and not timer.is_under(*endings))

    def under(self, *endings: str) -> "Timers":
        """Return the timers that have an ancestor with one of these name endings."""
        return Timers(timer for timer in self if timer.is_under(*endings))

    def outside(self, *endings: str) -> "Timers":
        """Return the timers that have no ancestor with one of these name endings."""
        return Timers(timer for timer in self if not timer.is_under(*endings))

    @property
    def seconds(self) -> float:
        return sum(timer.seconds for timer in self)

    @property
    def calls(self) -> int:
        return sum(timer.calls for timer in self)


RESET = "TrainerController._reset_env"
LONGEST_WORKER_START = 10  # seconds in which a spawned worker imports, before its timers begin


def _overhead(timers: Timers, players: int) -> tuple[float, int]:
    """Return the time in `env_step` that is neither acting nor Unity's step, and the number of steps."""
    steps = timers.named("env_step")
    return steps.seconds - timers.named("Policy.evaluate").seconds - timers.named(
        UNITY_STEP
    ).seconds / players, steps.calls


def _by_earlier_pace(timers: Timers, players: int) -> float:
    """Estimate the wait as the overhead beyond the per-step overhead before the loss.

    On Linux, a restarted worker reports a copy of the timers from before the loss.
    """
    inherited = next((worker.inherited for worker in timers.named(WORKER) if worker.inherited), None)
    if not inherited:
        return 0.0
    seconds, steps = _overhead(timers, players)
    seconds_before, steps_before = _overhead(Timers.of(inherited), players)
    return seconds - steps * seconds_before / max(1, steps_before)


def _by_worker_lives(timers: Timers, players: int) -> float:
    """Estimate the wait as the loop time that the workers did not report.

    A worker that hangs, or waits for Play in vain, never reports that time.
    """
    lived = timers.named(WORKER).seconds / players
    if not lived:
        return 0.0
    unreported = timers.named("TrainerController.advance").seconds - lived
    with_start_up = unreported + timers.named(RESET).seconds
    return with_start_up if with_start_up > LONGEST_WORKER_START else unreported


def _restarts(timers: Timers, players: int) -> int:
    """Estimate the number of player restarts from the untimed resets.

    A restart resets every player outside the controller's reset timer, and only a reset decodes outside a step.
    """
    if any(worker.inherited for worker in timers.named(WORKER)):
        return 1
    decoding = timers.named("steps_from_proto")
    per_message = decoding.under(UNITY_STEP).calls / max(1, timers.named(UNITY_STEP).calls)
    if not per_message:
        return 0
    return max(0, round(decoding.outside(UNITY_STEP).calls / per_message / players) - timers.named(RESET).calls)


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


def estimated_wait(timers: Timers, players: int, summaries: Sequence[Sample]) -> float:
    """Return the estimated seconds that ML-Agents' loop waited for lost players."""
    by_summaries = _by_summaries(summaries, _restarts(timers, players))
    return max(0.0, _by_earlier_pace(timers, players), _by_worker_lives(timers, players), by_summaries)
