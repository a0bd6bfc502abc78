"""What a run would take with sacnb, from its files alone. It rests on what sacnb usually gains, so it is a range."""

from typing import NamedTuple

from sacnb.runs.overlap import Burst, Cost, Loop
from sacnb.runs.run import Run
from sacnb.runs.timers import MESSAGES, RunTimes
from sacnb.text import version_of
from sacnb.workloads.config import KNOWN_MLAGENTS
from sacnb.workloads.description import plugin_trainers, trained_by
from sacnb.workloads.workload import DEFAULTS


class Usual(NamedTuple):
    """What is left of each part with sacnb, and the seconds that it takes to start."""

    acting: float
    messages: float
    trajectories: float
    modules: float
    unity: float  # it shares the cores with the trainer
    start_up: float


AT_BEST, AT_WORST = Usual(0.05, 0.1, 0.1, 0.15, 0.8, 1), Usual(0.5, 0.5, 0.6, 0.9, 1.15, 8)
# How many times as fast the update gets, at best and at worst, by its batch size times the weights of the layers.
SMALL, MEDIUM = 5e6, 1e8
SMALL_GAINS, MEDIUM_GAINS, LARGE_GAINS = (70, 15), (25, 4), (6, 1.7)


def has_trainer_for(run: Run, times: RunTimes) -> bool:
    """Whether sacnb can train any of its behaviours."""
    if run.behaviors:
        return any(trained_by(behavior.trainer_type) for behavior in run.behaviors.values())
    return not times.by_algorithm or bool(times.by_algorithm.keys() & plugin_trainers())


def gets_own_loop(times: RunTimes) -> bool:
    """An older ML-Agents has to be upgraded anyway."""
    return version_of(times.version) <= KNOWN_MLAGENTS


def _update_gains(run: Run) -> tuple[float, float]:
    settings = [DEFAULTS | behavior.settings for behavior in run.behaviors.values()]
    if not settings:
        return SMALL_GAINS[0], LARGE_GAINS[1]
    work = max(own["batch_size"] * own["num_layers"] * own["hidden_units"] ** 2 for own in settings)
    has_memory = any(own["memory_size"] for own in settings)
    gains = LARGE_GAINS if work > MEDIUM else MEDIUM_GAINS if work > SMALL or has_memory else SMALL_GAINS
    if not run.sees_only(1):  # cameras and entities, or shapes that are unknown
        gains = (LARGE_GAINS if run.knows_its_observations else gains)[0], LARGE_GAINS[1]
    return (gains[0], 1) if run.device == "cuda" and gains[1] == LARGE_GAINS[1] else gains


def _updates(run: Run, times: RunTimes, gain: float, modules_left: float) -> list[Burst]:
    has_modules = any(map(run.modules_of, run.behaviors))
    bursts = []
    for name, own in times.by_algorithm.items():
        seconds = own.loop_seconds
        if name in plugin_trainers() and not times.used_plugin:
            modules = own.loop_seconds - own.optimizer_seconds if has_modules else 0
            seconds = (own.loop_seconds - modules) / gain + modules * modules_left
        bursts.append(Burst(min(own.rounds, run.trajectories or own.rounds), seconds))
    return bursts


def _estimate(run: Run, times: RunTimes, usual: Usual, gain: float) -> float:
    if times.used_plugin:  # only the loop is left to gain
        usual = usual._replace(acting=1, trajectories=1, start_up=0)
    if times.loop != "stock":
        usual = usual._replace(messages=1, unity=1)
    share = run.share_of_sacnb
    acting = times.others["acting"] * (1 - share + share * usual.acting)
    trajectories = times.others["trajectories"] * (1 - share + share * usual.trajectories)
    bursts = [Burst(run.trajectories or times.messages, trajectories), *_updates(run, times, gain, usual.modules)]
    outside = times.total_seconds - times.loop_seconds + times.others["checkpoints"] + usual.start_up
    if not (gets_own_loop(times) and times.messages):
        serving = times.others["environment"] + times.others[MESSAGES]
        working = acting + sum(burst.total_seconds for burst in bursts)
        return outside + max(min(serving + working, times.loop_seconds), times.unity_seconds)
    messages = times.others[MESSAGES] * (1 - share + share * usual.messages)
    if times.threaded:  # that part then holds the waits for the trainer
        messages = min(messages, times.others["acting"] * usual.messages)
    answering, collecting = (acting + messages / 2) / times.messages, messages / 2 / times.messages
    batching = (times.players + 1) / 2 if times.loop == "stock" else times.players
    unity = usual.unity * times.step_seconds
    costs = Cost(answering, answering * batching), Cost(collecting, collecting * batching)
    played = Loop(times.messages, times.players, unity, *costs, bursts).played()
    return outside + max(played.loop, times.shortest_loop)


def rough_range(run: Run, times: RunTimes) -> tuple[float, float] | None:
    """Seconds for the whole run. None if sacnb has nothing, or nothing more, to give it."""
    is_at_its_best = times.loop == "fast" or (times.used_plugin and not gets_own_loop(times))
    if is_at_its_best or not has_trainer_for(run, times):
        return None
    best_gain, worst_gain = _update_gains(run)
    best, worst = _estimate(run, times, AT_BEST, best_gain), _estimate(run, times, AT_WORST, worst_gain)
    return min(best, worst), max(best, worst)
