"""An estimate of how long a run would take with sacnb.

Each part of the run shrinks by sacnb's usual gain on it, at best and at worst, so the estimate is a range. A measured
speed-up of the update replaces the usual one.
"""

from typing import NamedTuple

from sacnb.core.aliases import NamedFloats
from sacnb.core.description import plugin_trainers, trained_by

from .run import Run
from .timers import MESSAGES, Parts, RunTimes

Gains = tuple[float, float]  # a speed-up, at best and at worst


class Remaining(NamedTuple):
    """The share of each part's time that remains with sacnb, and the seconds that sacnb takes to start."""

    acting: float
    messages: float
    trajectories: float
    modules: float
    unity: float  # may exceed 1, since Unity shares the cores with the trainer
    start_up: float


class Burst(NamedTuple):
    """Work that occurs on only some steps, such as processing trajectories and updating."""

    times: float  # how often it occurs
    seconds: float  # in total


AT_BEST = Remaining(0.05, 0.1, 0.1, 0.05, 0.8, 1)
AT_WORST = Remaining(0.5, 0.5, 0.6, 0.9, 1.15, 8)
# The update's usual gain, at best and at worst, by its batch size times the weights of its layers.
SMALL = 5e6
MEDIUM = 1e8
SMALL_GAINS = (70, 15)
MEDIUM_GAINS = (25, 4)
LARGE_GAINS = (6, 1.7)
UPDATE = "update, with the work around it"
OUTSIDE = "start-up, with sacnb's check, and export"


def has_trainer_for(run: Run) -> bool:
    """Return whether sacnb can train any of the run's behaviours."""
    return any(map(trained_by, run.trainer_types)) or not run.trainer_types


def usual_update_gains(run: Run) -> Gains:
    """Return the update's usual (best, worst) speed-up for the run's network sizes and device."""
    settings = [behavior.settings for behavior in run.behaviors.values()]
    if not settings:
        return SMALL_GAINS[0], LARGE_GAINS[1]
    work = max(sizes["batch_size"] * sizes["num_layers"] * sizes["hidden_units"] ** 2 for sizes in settings)
    has_memory = any(sizes["memory_size"] for sizes in settings)
    gains = LARGE_GAINS if work > MEDIUM else MEDIUM_GAINS if work > SMALL or has_memory else SMALL_GAINS
    if not run.sees_only(1):  # cameras and entities, or shapes that are unknown
        gains = LARGE_GAINS if run.sees_only(1, 2, 3) else (gains[0], LARGE_GAINS[1])
    return (gains[0], 1) if run.device == "cuda" and gains[1] == LARGE_GAINS[1] else gains


def fast_loop_seconds(unity: float, answering: float, collecting: float, bursts: list[Burst], times: RunTimes) -> float:
    """Return the length of the loop `fast`. `unity` is one step's time, and the other times are the run's totals.

    A player waits for its answer, and for the part of a burst that outlasts its step. The rest of the trainer's work
    hides behind Unity's, unless the trainer is the bottleneck.
    """
    stalls = sum(max(0, burst.seconds - burst.times * unity) for burst in bursts)
    one_player = (unity * times.messages + answering) / times.players + stalls
    trainer = answering + collecting + sum(burst.seconds for burst in bursts)
    return max(one_player, trainer)


def parts_before(times: RunTimes) -> Parts:
    """Return the run's seconds, in the parts that `parts_after` estimates."""
    return {
        UPDATE: sum(updates.loop_seconds for updates in times.by_algorithm.values()),
        **{part: times.others[part] for part in ("trajectories", "acting", MESSAGES, "environment")},
        OUTSIDE: times.total_seconds - times.loop_seconds + times.others["checkpoints"],
    }


def parts_after(run: Run, remaining: Remaining, gains: NamedFloats) -> Parts:
    """Return each part's seconds with sacnb. `gains` is the update's speed-up, by algorithm."""
    times = run.times
    if times.used_plugin:  # only the loop is left to gain
        remaining = remaining._replace(acting=1, trajectories=1, start_up=0)
    if times.loop != "stock" or not times.messages:
        remaining = remaining._replace(messages=1, unity=1)
    parts = parts_before(times)
    unsupported = [name for name, behavior in run.behaviors.items() if not trained_by(behavior.trainer_type)]
    unchanged = sum(map(run.steps_of, unsupported)) / (
        sum(map(run.steps_of, run.behaviors)) or 1
    )  # the share of their steps
    shrinking = {"acting": remaining.acting, "trajectories": remaining.trajectories, MESSAGES: remaining.messages}
    for part, left in shrinking.items():
        parts[part] *= unchanged + (1 - unchanged) * left
    bursts = []
    for name, updates in times.by_algorithm.items():
        seconds = updates.loop_seconds
        if name in gains and not times.used_plugin:
            modules = seconds - updates.optimizer_seconds if run.has_modules else 0
            seconds = (seconds - modules) / gains[name] + modules * remaining.modules
        bursts.append(Burst(min(updates.rounds, run.trajectories or updates.rounds), seconds))
    parts[UPDATE] = sum(burst.seconds for burst in bursts)
    if times.messages:
        if times.threaded:  # this part then includes waiting for the trainer
            parts[MESSAGES] = min(parts[MESSAGES], times.others["acting"] * remaining.messages)
        bursts.append(Burst(run.trajectories or times.messages, parts["trajectories"]))
        collecting = parts[MESSAGES] / 2
        unity = remaining.unity * times.step_seconds
        loop = max(
            fast_loop_seconds(unity, parts["acting"] + collecting, collecting, bursts, times), times.shortest_loop
        )
    else:
        loop = max(min(sum(parts.values()) - parts[OUTSIDE], times.loop_seconds), times.unity_seconds)
    parts["environment"] = loop - parts[UPDATE] - sum(parts[part] for part in shrinking)
    parts[OUTSIDE] += remaining.start_up
    return parts


def best_and_worst(run: Run, measured: dict[str, Gains]) -> list[Parts]:
    """Return the parts' seconds at best and at worst. `measured` is the (best, worst) speed-up, by algorithm."""
    gains = dict.fromkeys(plugin_trainers(), usual_update_gains(run)) | measured
    return [
        parts_after(run, remaining, {name: both[end] for name, both in gains.items()})
        for end, remaining in enumerate([AT_BEST, AT_WORST])
    ]


def rough_range(run: Run) -> list[float] | None:
    """Return the whole run's seconds at best and at worst, or None if sacnb cannot speed it up further."""
    if run.times.loop == "fast" or not has_trainer_for(run):
        return None
    return sorted(sum(parts.values()) for parts in best_and_worst(run, {}))
