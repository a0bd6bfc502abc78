"""Diagnosis of a finished run: where its time went and what to change. Nothing is timed here.

Each advice rule quotes the run's figures, and yields nothing unless they support it. `answer_for` writes the three
summary lines: what the run took, what it would take, and what to do next.
"""

from collections.abc import Iterator

from sacnb.core.files import PathLike
from sacnb.core.text import duration, duration_range, significant, version_of
from sacnb.core.workload import plugin_trainers
from sacnb.train.keys import OLDEST_MLAGENTS, UPGRADE_ADVICE
from sacnb.train.record import STOCK

from ..timing.run_figures import Advice, Diagnosis, RunProjection
from .estimate import has_trainer_for, rough_range
from .run import Run, read_run
from .timers import LOST, RunTimes

NOTICEABLE_SHARE = 0.05
LARGE_SHARE = 0.25
WORTHWHILE_GAIN = 1.2
SLOW_ACTING_SECONDS = 0.001  # a CPU needs less for a small vector network, even in ML-Agents
NOTICEABLE_FREEZE_SECONDS = 0.25
SMALL_WIDTH = 512
FEW_AGENTS = 8
# Not --torch-device cpu: importing ML-Agents 1.1.0 makes the GPU torch's default, and that flag does not undo it.
HIDE_GPU = (
    "To train on the CPU, set the environment variable CUDA_VISIBLE_DEVICES to -1 "
    "(in PowerShell: $env:CUDA_VISIBLE_DEVICES=-1)."
)


def _part(seconds: float, times: RunTimes) -> str:
    """Format a duration with its share of the run."""
    return f"{duration(seconds)} ({seconds / times.total_seconds:.0%} of the run)"


def _plugin(run: Run, times: RunTimes, is_timed: bool) -> Iterator[Advice]:
    """Suggest sacnb if Unity waited noticeably for Python, and an ML-Agents upgrade if sacnb needs one."""
    seconds = max(0.0, times.loop_seconds - times.unity_seconds)
    if times.used_plugin or seconds < NOTICEABLE_SHARE * times.total_seconds or not has_trainer_for(run, times):
        return
    text = f"Unity stood waiting for Python for {_part(seconds, times)}. sacnb shortens that."
    if not is_timed:
        text += " A timing (sacnb bench) tells how far."
    yield Advice(seconds, "trainer", text)
    if needs_upgrade(times):
        yield Advice(seconds, "version", f"This run used ML-Agents {times.version}. {UPGRADE_ADVICE}")


def needs_upgrade(times: RunTimes) -> bool:
    """Return whether the run's ML-Agents is too old for the plugin."""
    return bool(times.version) and version_of(times.version) < OLDEST_MLAGENTS


def _device(run: Run, times: RunTimes) -> Iterator[Advice]:
    """Suggest the CPU if a small vector network acted slowly on a GPU."""
    acting = times.others["acting"]
    widths = [behavior.settings.get("hidden_units", 0) for behavior in run.behaviors.values()]
    is_small = run.sees_only(1) and max(widths, default=0) <= SMALL_WIDTH
    is_slow = acting > max(SLOW_ACTING_SECONDS * times.acting_calls, NOTICEABLE_SHARE * times.total_seconds)
    if run.device == "cuda" and is_small and is_slow and times.acting_calls and not times.used_plugin:
        where = "a GPU" if run.stated_device else "a CUDA build of torch, so perhaps a GPU"
        yield Advice(
            acting,
            "device",
            f"Acting took {significant(1e3 * acting / times.acting_calls, 2)} ms a call on {where}: "
            f"{_part(acting, times)}. For a small vector network, handing each call to a GPU usually costs more than "
            f"computing it. {HIDE_GPU} Where there is a GPU, sacnb times both.",
        )


def waits_noticeably(times: RunTimes) -> bool:
    """Return whether waiting for Unity took a large share of the loop."""
    return times.others["environment"] >= LARGE_SHARE * times.loop_seconds


def ways_to_speed_unity(run: Run, times: RunTimes) -> list[str]:
    """Return the Unity speed-ups that the run has not used, or [] if it hardly waited for Unity."""
    if not waits_noticeably(times):
        return []
    option = run.config.option
    agents = run.agents_per_call
    in_editor = "env_settings" in run.config.document and not option("env_settings", "env_path")
    renders_in_vain = option("engine_settings", "no_graphics") is False and run.sees_only(1, 2)
    more = "several" if times.players == 1 else f"more than {times.players}"
    ways = {
        "train on a build (--env) instead of the Editor": in_editor,
        f"run {more} builds at once (--num-envs)": gain_from_environments(times) >= WORTHWHILE_GAIN,
        "skip rendering (--no-graphics), since no agent has a camera": renders_in_vain,
        f"put more agents in the scene (about {agents or 0:.0f} acted at a time)": agents and agents < FEW_AGENTS,
    }
    return [way for way, applies in ways.items() if applies]


def _unity(run: Run, times: RunTimes) -> Iterator[Advice]:
    """Report a long wait for Unity, with ways to shorten it."""
    if not waits_noticeably(times):
        return
    waiting = times.others["environment"]
    text = f"Waiting for Unity took {_part(waiting, times)}."
    if ways := ways_to_speed_unity(run, times):
        text += f" What helps there: {'; '.join(ways)}."
    yield Advice(waiting, "Unity", text)


def gain_from_environments(times: RunTimes) -> float:
    """Return the largest speed-up that more environments could give. The trainer's work does not shrink."""
    working = times.loop_seconds - times.others["environment"]
    if times.threaded:
        working = max(working, sum(updates.loop_seconds for updates in times.by_algorithm.values()))
    return max(1, times.loop_seconds / working) if working > 0 else 1.0


def _environments(run: Run, times: RunTimes) -> Iterator[Advice]:
    """Name the bottleneck, and say whether more environments would help."""
    if not times.stepping_seconds:
        return
    gain = gain_from_environments(times)
    who = f"Each of the {times.players} players" if times.players > 1 else "Unity"
    is_unity = times.others["environment"] > times.loop_seconds / 2
    text = f"The bottleneck was {'Unity' if is_unity else 'the main Python process'}. "
    text += f"{who} worked for {times.unity_seconds / times.loop_seconds:.0%} of the training. "
    if gain >= WORTHWHILE_GAIN:
        text += f"More environments would help, if there are cores for them: by up to {significant(gain, 2)}x."
    else:
        text += "More environments would hardly help, because they would all wait for that one process."
    yield Advice(times.others["environment"], "environments", text)


def _freeze(run: Run, times: RunTimes) -> Iterator[Advice]:
    """Explain the pauses in Unity that long updates cause."""
    if times.threaded:
        return
    for name, updates in times.by_algorithm.items():
        if updates.rounds and (pause := updates.loop_seconds / updates.rounds) >= NOTICEABLE_FREEZE_SECONDS:
            often = "once" if updates.rounds == 1 else f"{updates.rounds:,} times"
            yield Advice(
                updates.loop_seconds,
                "freeze",
                f"Unity freezes for {duration(pause)} whenever {name.upper()} updates, {often} in this run. "
                "That is no bug: it waits for the trainer, and a faster update shortens the wait.",
            )


def advice_for(run: Run, times: RunTimes, is_timed: bool) -> list[Advice]:
    """Return the advice of all rules, sorted by the seconds at stake, largest first."""
    found = list(_plugin(run, times, is_timed))
    for rule in (_device, _unity, _environments, _freeze):
        found += rule(run, times)
    return sorted(found, key=lambda advice: -advice.seconds)


SMALLEST_LISTED_SHARE = 0.02


def _where_it_went(run: Run, times: RunTimes) -> str:
    """Return the first summary line: the run's duration and its main shares."""
    total = times.total_seconds
    lost = times.outside.get(LOST, 0)
    shares = {
        "Unity's own work": times.unity_seconds / total,
        "Python while Unity waited": (times.loop_seconds - times.unity_seconds) / total,
        LOST: lost / total,
        "start-up, waiting for Play and export": 1 - (times.loop_seconds + lost) / total,
    }
    listed = [f"{share:.0%} {name}" for name, share in shares.items() if share >= SMALLEST_LISTED_SHARE]
    subject = run.name
    if run.was_resumed:
        subject = f"{run.name} was resumed, and its timers cover only {run.timed_steps_text}. That part"
    return f"{subject} took {duration(total)}: {'; '.join(listed)}."


def _trainer_types(run: Run, times: RunTimes) -> list[str]:
    return list(dict.fromkeys([behavior.trainer_type for behavior in run.behaviors.values()] or times.by_algorithm))


def _why_no_gain(run: Run, times: RunTimes) -> str:
    """Return the second summary line for a run that sacnb cannot shorten."""
    if run.record and (on_gpu := [name for name, record in run.record.behaviors.items() if record.update == STOCK]):
        return f"It used sacnb, which kept ML-Agents' own update for {' and '.join(on_gpu)}, as the fastest there."
    if times.used_plugin:
        return "It used sacnb already, so that gain is in this time."
    return f"sacnb has no trainer for {' or '.join(_trainer_types(run, times)).upper()}, so it cannot shorten this run."


def _rough_gain(times: RunTimes, bounds: list[float]) -> str:
    """Return the second summary line from the estimated (best, worst) seconds."""
    best, worst = bounds
    gains = " to ".join(dict.fromkeys(f"{significant(times.total_seconds / bound, 2)}x" for bound in (worst, best)))
    lead = "It used sacnb's update already. With sacnb's fast loop too," if times.used_plugin else "With sacnb"
    return f"{lead} it would take roughly {duration_range(best, worst)} ({gains}), going by sacnb's usual gains."


def _take_sacnb(run: Run, times: RunTimes) -> str:
    """Return the instruction for enabling sacnb, or its loop, in this run."""
    if run.record and run.record.loop_reason:
        return f"let sacnb's loop run. It was left out because {run.record.loop_reason}"
    if times.used_plugin:
        return "train with the latest sacnb, and with no `loop` line in the config"
    used = [name for name in _trainer_types(run, times) if name in plugin_trainers()] or list(plugin_trainers())
    changes = " and ".join(f"from {name} to {plugin_trainers()[name]}" for name in used)
    upgrade = f"upgrade ML-Agents from {times.version} to 1.1.0, " if needs_upgrade(times) else ""
    return f"{upgrade}install sacnb beside ML-Agents, and change trainer_type in the config {changes}"


def _next_step(run: Run, times: RunTimes, after_seconds: float | None) -> str:
    """Return the most useful next step. `after_seconds` is the estimated duration with sacnb, if any."""
    saved = 0.0 if after_seconds is None else times.total_seconds - after_seconds
    ways = ways_to_speed_unity(run, times)
    mostly_waits = times.others["environment"] > times.loop_seconds / 2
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
    """Return the summary lines for a run that never connected, or that last ran with --inference."""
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
    """Return the three summary lines: what the run took, what it would take with sacnb, and what to do next."""
    times = run.require_times()
    if run.why_no_training:
        return _without_training(run, times)
    if run.fallbacks:
        step = "Next: remove that cause, or put `optimizations: [fast]` in the config, and train again."
        return [_where_it_went(run, times), " ".join(run.fallbacks.values()), step]
    after: float | None = None
    if projection:
        gain = projection.outlook
        after = projection.after_seconds
    elif bounds := rough_range(run, times):
        gain = _rough_gain(times, bounds)
        after = sum(bounds) / 2
    else:
        gain = _why_no_gain(run, times)
    return [_where_it_went(run, times), gain, f"Next: {_next_step(run, times, after)}."]


def diagnosis_of(run: Run, is_timed: bool = False) -> Diagnosis:
    """Diagnose a run. With `is_timed`, a timing accompanies the diagnosis, so the advice does not suggest one."""
    times = run.require_times()
    has_trained = not run.why_no_training
    return Diagnosis(
        run.name,
        times.total_seconds,
        dict(sorted(times.breakdown().items(), key=lambda part: -part[1])),
        max(0.0, times.loop_seconds - times.shortest_loop) if has_trained else 0.0,
        times.threaded,
        advice_for(run, times, is_timed) if has_trained and times.loop_seconds else [],
        answer_for(run),
    )


def diagnose(run: PathLike) -> Diagnosis:
    """Report where a finished run's time went and what to change, without timing anything.

    Args:
        run: A `results/<run-id>` folder, or its timers.json alone.

    Returns:
        A `Diagnosis`, with the `seconds` by part, the `advice`, and a three-line `answer`.

    Example:
        print(sacnb.diagnose("results/my-run"))
    """
    return diagnosis_of(read_run(run))
