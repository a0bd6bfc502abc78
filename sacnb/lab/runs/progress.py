"""How far a launch has come by its TensorBoard summaries: its step, its pace and the time left."""

import time
from dataclasses import dataclass

from sacnb.core.text import duration, significant

from ..readers.history import Activity, Ending, History, Launch

RECENT_SUMMARIES = 10  # that give the pace
OVERDUE_SECONDS = 60  # beyond two intervals between summaries
ENDINGS = {
    Ending.GOING: "It is still going.",
    Ending.KILLED: "It was killed: its process is gone, and wrote no timers.",
    Ending.UNKNOWN: "Its files do not tell whether it is still going.",
}


@dataclass(frozen=True)
class Progress:
    """One behaviour's progress. A figure that the files do not give is None."""

    step: int | None  # at the last summary
    steps_per_second: float | None
    seconds_left: int | None  # from that summary to max_steps
    is_going: bool | None
    sentence: str


def _pace(summaries: list[tuple[int, float]]) -> float | None:
    """Return the steps per second over the recent summaries."""
    first_step, first_seconds = summaries[-RECENT_SUMMARIES:][0]
    last_step, last_seconds = summaries[-1]
    if last_step <= first_step or last_seconds <= first_seconds:
        return None
    return (last_step - first_step) / (last_seconds - first_seconds)


def _outlook(launch: Launch, left: float, silence: float, interval: float) -> str:
    """Say how long the rest takes. `silence` has passed since the last summary, and `interval` usually does."""
    if launch.ending is Ending.KILLED:
        return f"At that pace the rest takes about {duration(left)}. --resume goes on from the last checkpoint."
    if silence > 2 * interval + OVERDUE_SECONDS:
        cause = "Unity may be paused" if launch.ending is Ending.GOING else "it is paused or was killed"
        return f"Its next summary is overdue, so {cause}. At that pace the rest takes about {duration(left)}."
    lead = "It has" if launch.ending is Ending.GOING else "If so, it has"
    return f"{lead} about {duration(max(0, left - min(silence, interval)))} left."


def progress_of(launch: Launch, behavior: str) -> Progress:
    """Return a behaviour's progress in a launch that has not ended."""
    log = launch.logs[behavior]
    is_going = {Ending.GOING: True, Ending.KILLED: False}.get(launch.ending)
    ending = ENDINGS[launch.ending]
    if not log.summaries:
        return Progress(
            None, None, None, is_going, f"{behavior} has written no summary, so its step is unknown. {ending}"
        )
    step, seconds = log.summaries[-1]
    silence = max(0, time.time() - log.began - seconds)
    goal = launch.max_steps(behavior)
    reached = f"{behavior} reached step {step:,}"
    if not log.has_updated:
        why = "It has made no update in this launch: it only watches (--inference), or has too few steps for one."
        return Progress(step, None, None, is_going, f"{reached}, {duration(silence)} ago. {why} {ending}")
    if not (pace := _pace(log.summaries)):
        return Progress(step, None, None, is_going, f"{reached}. Its pace needs a second summary. {ending}")
    lately = f"lately at {significant(pace)} steps per second. That was {duration(silence)} ago. {ending}"
    if not launch.behavior(behavior):
        return Progress(step, round(pace, 1), None, is_going, f"{reached}, {lately}")
    left = max(0, goal - step) / pace
    outlook = _outlook(launch, left, silence, (step - log.summaries[-2][0]) / pace)
    return Progress(step, round(pace, 1), round(left), is_going, f"{reached} of {goal:,}, {lately} {outlook}")


def current_progress(history: History) -> dict[str, Progress]:
    """Return the progress of each behaviour, if the latest launch has not ended."""
    launch = history.latest
    return {} if launch.timers else {name: progress_of(launch, name) for name in launch.logs}


def earlier_training(history: History) -> str:
    """Say how far the run had trained before its latest launch, or return "" if it had not."""
    launch = history.training
    if launch is history.latest or launch.activity is not Activity.TRAINED:
        return ""
    parts = []
    for name, steps in launch.steps.items():
        pace = _pace(launch.logs[name].summaries) if name in launch.logs and launch.logs[name].summaries else None
        lately = f", lately at {significant(pace)} steps per second" if pace else ""
        parts.append(f"{name} to step {steps.last:,}{lately}")
    return f"Before that, it trained {' and '.join(parts)}." if parts else ""
