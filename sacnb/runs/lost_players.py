"""Estimates how long ML-Agents' own loop waited for lost players. It has no timer for that wait.

Each estimate sees a different part of the wait, so the largest one counts.
"""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from sacnb.runs.timer_tree import WORKER, Timers
from sacnb.workloads.events import Point

UNITY_STEP, RESET = "UnityEnvironment.step", "TrainerController._reset_env"
LONGEST_WORKER_START = 10  # seconds in which a spawned worker imports, before its timers begin


def _overhead(timers: Timers, players: int) -> tuple[float, int]:
    """Return the time in `env_step` that is neither acting nor Unity's step, and the number of steps."""
    steps = timers.named("env_step")
    return steps.seconds - timers.named("Policy.evaluate").seconds - timers.named(
        UNITY_STEP
    ).seconds / players, steps.calls


def _by_earlier_pace(timers: Timers, players: int) -> float:
    """On Linux a restarted worker reports a copy of the timers from before the loss."""
    inherited = next((worker.inherited for worker in timers.named(WORKER) if worker.inherited), None)
    if not inherited:
        return 0.0
    seconds, steps = _overhead(timers, players)
    seconds_before, steps_before = _overhead(Timers.of(inherited), players)
    return seconds - steps * seconds_before / max(1, steps_before)


def _by_worker_lives(timers: Timers, players: int) -> float:
    """A worker that hangs, or waits for Play in vain, never reports that time."""
    lived = timers.named(WORKER).seconds / players
    if not lived:
        return 0.0
    unreported = timers.named("TrainerController.advance").seconds - lived
    with_start_up = unreported + timers.named(RESET).seconds
    return with_start_up if with_start_up > LONGEST_WORKER_START else unreported


def _restarts(timers: Timers, players: int) -> int:
    """A restart resets every player without the controller's timer. Only a reset decodes outside a step."""
    if any(worker.inherited for worker in timers.named(WORKER)):
        return 1
    decoding = timers.named("steps_from_proto")
    per_message = decoding.under(UNITY_STEP).calls / max(1, timers.named(UNITY_STEP).calls)
    if not per_message:
        return 0
    return max(0, round(decoding.outside(UNITY_STEP).calls / per_message / players) - timers.named(RESET).calls)


def _by_summaries(summaries: Sequence[Point], restarts: int) -> float:
    """A restart delays one TensorBoard summary, compared with the run's usual pace."""
    gaps = [(b.step - a.step, b.seconds - a.seconds) for a, b in pairwise(summaries) if b.step > a.step]
    if len(gaps) <= 2 * restarts:
        return 0.0
    pace = statistics.median(seconds / steps for steps, seconds in gaps)
    delays = sorted((seconds - pace * steps for steps, seconds in gaps), reverse=True)
    return sum(delays[:restarts])


def estimated_wait(timers: Timers, players: int, summaries: Sequence[Point]) -> float:
    by_summaries = _by_summaries(summaries, _restarts(timers, players))
    return max(0.0, _by_earlier_pace(timers, players), _by_worker_lives(timers, players), by_summaries)
