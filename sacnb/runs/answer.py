"""The three lines that every account of a run begins with: what it took, what it would take, and what to do next."""

from sacnb.measure.run_figures import RunProjection
from sacnb.runs.advice import WORTHWHILE_GAIN, needs_upgrade, ways_to_speed_unity
from sacnb.runs.estimate import has_trainer_for, rough_range
from sacnb.runs.run import Run
from sacnb.runs.timers import LOST, RunTimes
from sacnb.text import duration, duration_range, significant
from sacnb.workloads.description import plugin_trainers
from sacnb.workloads.run_record import STOCK

NOTICEABLE_SHARE = 0.02


def _where_it_went(run: Run, times: RunTimes) -> str:
    total, lost = times.total_seconds, times.outside.get(LOST, 0)
    shares = {
        "Unity's own work": times.unity_seconds / total,
        "Python while Unity waited": (times.loop_seconds - times.unity_seconds) / total,
        LOST: lost / total,
        "start-up, waiting for Play and export": 1 - (times.loop_seconds + lost) / total,
    }
    listed = [f"{share:.0%} {name}" for name, share in shares.items() if share >= NOTICEABLE_SHARE]
    subject = run.name
    if run.was_resumed:
        subject = f"{run.name} was resumed, and its timers cover only {run.timed_steps_text}. That part"
    return f"{subject} took {duration(total)}: {'; '.join(listed)}."


def _trainer_types(run: Run, times: RunTimes) -> list[str]:
    return list(dict.fromkeys([behavior.trainer_type for behavior in run.behaviors.values()] or times.by_algorithm))


def _why_no_gain(run: Run, times: RunTimes) -> str:
    if run.record and (on_gpu := [name for name, own in run.record.behaviors.items() if own.update == STOCK]):
        return f"It used sacnb, which kept ML-Agents' own update for {' and '.join(on_gpu)}, as the fastest there."
    if times.used_plugin:
        return "It used sacnb already, so that gain is in this time."
    return f"sacnb has no trainer for {' or '.join(_trainer_types(run, times)).upper()}, so it cannot shorten this run."


def _rough_gain(times: RunTimes, bounds: tuple[float, float]) -> str:
    best, worst = bounds
    gains = " to ".join(dict.fromkeys(f"{significant(times.total_seconds / each, 2)}x" for each in (worst, best)))
    lead = "It used sacnb's update already. With sacnb's fast loop too," if times.used_plugin else "With sacnb"
    return f"{lead} it would take roughly {duration_range(best, worst)} ({gains}), going by sacnb's usual gains."


def _take_sacnb(run: Run, times: RunTimes) -> str:
    if run.record and run.record.loop_reason:
        return f"let sacnb's loop run. It was left out because {run.record.loop_reason}"
    if times.used_plugin:
        return "train with the latest sacnb, and with no `loop` line in the config"
    used = [name for name in _trainer_types(run, times) if name in plugin_trainers()] or list(plugin_trainers())
    changes = " and ".join(f"from {name} to {plugin_trainers()[name]}" for name in used)
    upgrade = f"upgrade ML-Agents from {times.version} to 1.1.0, " if needs_upgrade(times) else ""
    return f"{upgrade}install sacnb beside ML-Agents, and change trainer_type in the config {changes}"


def _next_step(run: Run, times: RunTimes, after_seconds: float | None) -> str:
    saved = 0.0 if after_seconds is None else times.total_seconds - after_seconds
    ways, mostly_waits = ways_to_speed_unity(run, times), times.others["environment"] > times.loop_seconds / 2
    if saved > times.loop_seconds * (1 - 1 / WORTHWHILE_GAIN):
        return _take_sacnb(run, times)
    if ways and (mostly_waits or saved <= 0):
        return ways[0]
    if saved > 0:
        return _take_sacnb(run, times)
    if mostly_waits:
        return "look at the scene with Unity's Profiler, since Unity's own work is what is left"
    if has_trainer_for(run, times) and not times.used_plugin:
        return "keep the trainer that you have for a run as short as this"
    return "nothing is left that keeps the training the same. Fewer updates or a smaller network would be faster"


def _without_training(run: Run, times: RunTimes) -> list[str]:
    if not times.has_connected:
        return [
            f"{run.name} ended after {duration(times.total_seconds)}, and Unity never connected.",
            "Nothing was trained, so there is nothing to speed up yet.",
            "Next: start mlagents-learn again and press Play while it waits, or give it a build with --env. "
            "The agents' Behavior Type must be Default.",
        ]
    return [
        f"{run.name} last ran with --inference, for {duration(times.total_seconds)}.",
        "That trains nothing, and it overwrites the timers of any training. So they cannot tell what sacnb would save.",
        "Next: give a run that last trained. A few minutes under a new --run-id are enough.",
    ]


def answer_for(run: Run, projection: RunProjection | None = None) -> list[str]:
    times = run.require_times()
    if run.why_no_training:
        return _without_training(run, times)
    if run.fallbacks:
        step = "Next: remove that cause, or put `optimizations: [fast]` in the config, and train again."
        return [_where_it_went(run, times), " ".join(run.fallbacks.values()), step]
    after: float | None = None
    if projection:
        gain, after = projection.outlook, projection.after_seconds
    elif bounds := rough_range(run, times):
        gain, after = _rough_gain(times, bounds), sum(bounds) / 2
    else:
        gain = _why_no_gain(run, times)
    return [_where_it_went(run, times), gain, f"Next: {_next_step(run, times, after)}."]
