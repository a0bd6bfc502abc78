"""Diagnosis of a finished run: where its time went and what to change. Nothing is timed here.

Each piece of advice quotes the run's figures, and appears only if they support it. `answer_for` writes the three
summary lines: what the run took, what it would take, and what to do next.
"""

from collections.abc import Iterator

from sacnb.core.description import plugin_trainers
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike
from sacnb.core.text import duration, duration_range, significant, version_of
from sacnb.unity.keys import OLDEST_MLAGENTS, UPGRADE_ADVICE
from sacnb.unity.record import STOCK

from ..readers.history import Activity
from ..timing.run_figures import Advice, Diagnosis, RunProjection
from .estimate import has_trainer_for, rough_range
from .progress import earlier_training
from .run import Run, read_run
from .timers import LOST, RunTimes

SMALLEST_LISTED_SHARE = 0.02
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


def _needs_upgrade(times: RunTimes) -> bool:
    """Return whether the run's ML-Agents is too old for the plugin."""
    return bool(times.version) and version_of(times.version) < OLDEST_MLAGENTS


def _gain_from_environments(times: RunTimes) -> float:
    """Return the largest speed-up that more environments could give. The trainer's work does not shrink."""
    working = times.loop_seconds - times.waiting_seconds
    if times.threaded:
        working = max(working, sum(updates.loop_seconds for updates in times.by_algorithm.values()))
    return times.loop_seconds / working if working > 0 else 1.0


def _ways_to_speed_unity(run: Run) -> list[str]:
    """Return the Unity speed-ups that the run has not used, or [] if it hardly waited for Unity."""
    times = run.times
    more_would_help = _gain_from_environments(times) >= WORTHWHILE_GAIN
    if not more_would_help and times.waiting_seconds < LARGE_SHARE * times.loop_seconds:
        return []
    in_editor = "env_settings" in run.config.document and not run.config.option("env_settings", "env_path")
    renders_in_vain = run.config.option("engine_settings", "no_graphics") is False and run.sees_only(1, 2)
    agents = run.agents_per_call
    more = "several" if times.players == 1 else f"more than {times.players}"
    ways = []
    if in_editor:
        ways.append("train on a build (--env) instead of the Editor")
    if more_would_help:
        ways.append(f"run {more} builds at once (--num-envs)")
    if renders_in_vain:
        ways.append("skip rendering (--no-graphics), since no agent has a camera")
    if 0 < agents < FEW_AGENTS:
        ways.append(f"put more agents in the scene (about {agents:.0f} acted at a time)")
    return ways


def _unity_advice(run: Run) -> Advice:
    """Report the wait for Unity, the bottleneck, and what would shorten the wait."""
    times = run.times
    waiting = times.waiting_seconds
    bottleneck = "Unity" if waiting > times.loop_seconds / 2 else "the main Python process"
    text = f"Waiting for Unity took {_part(waiting, times)}. The bottleneck was {bottleneck}."
    if times.stepping_seconds:
        who = f"Each of the {times.players} players" if times.players > 1 else "Unity"
        text += f" {who} worked for {times.unity_seconds / times.loop_seconds:.0%} of the training."
    if (gain := _gain_from_environments(times)) >= WORTHWHILE_GAIN:
        text += f" More environments would help, if there are cores for them: by up to {significant(gain, 2)}x."
    else:
        text += " More environments would hardly help, because they would all wait for that one process."
    if ways := _ways_to_speed_unity(run):
        text += f" To wait less: {'; '.join(ways)}."
    return Advice(waiting, "Unity", text)


def _advice(run: Run, is_timed: bool) -> Iterator[Advice]:
    """Yield the advice on sacnb, an upgrade, the device, the wait for Unity, and the pauses that updates cause."""
    times = run.times
    noticeable = NOTICEABLE_SHARE * times.total_seconds
    idle = times.loop_seconds - times.unity_seconds
    if idle >= noticeable and has_trainer_for(run) and not times.used_plugin:
        hint = "" if is_timed else " A timing (sacnb bench) tells how far."
        yield Advice(
            idle, "trainer", f"Unity stood waiting for Python for {_part(idle, times)}. sacnb shortens that.{hint}"
        )
        if _needs_upgrade(times):
            yield Advice(idle, "version", f"This run used ML-Agents {times.version}. {UPGRADE_ADVICE}")

    acting = times.others["acting"]
    is_narrow = all(behavior.settings.get("hidden_units", 0) <= SMALL_WIDTH for behavior in run.behaviors.values())
    is_slow = times.acting_calls and acting > max(SLOW_ACTING_SECONDS * times.acting_calls, noticeable)
    if run.device == "cuda" and is_slow and is_narrow and run.sees_only(1) and not times.used_plugin:
        where = "a GPU" if run.stated_device else "a CUDA build of torch, so perhaps a GPU"
        yield Advice(
            acting,
            "device",
            f"Acting took {significant(1e3 * acting / times.acting_calls, 2)} ms a call on {where}: "
            f"{_part(acting, times)}. For a small vector network, handing each call to a GPU usually costs more than "
            f"computing it. {HIDE_GPU} Where there is a GPU, sacnb times both.",
        )

    if times.waiting_seconds or times.stepping_seconds:
        yield _unity_advice(run)

    for name, updates in times.by_algorithm.items():
        pause = updates.loop_seconds / updates.rounds
        if pause >= NOTICEABLE_FREEZE_SECONDS and not times.threaded:
            often = "once" if updates.rounds == 1 else f"{updates.rounds:,} times"
            yield Advice(
                updates.loop_seconds,
                "freeze",
                f"Unity freezes for {duration(pause)} whenever {name.upper()} updates, {often} in this run. "
                "That is no bug: it waits for the trainer, and a faster update shortens the wait.",
            )


def _where_it_went(run: Run) -> str:
    """Return the first summary line: the run's duration and its main shares."""
    times = run.times
    total = times.total_seconds
    parts = {
        "Unity's own work": times.unity_seconds,
        "Python and waiting for a lost player"
        if run.has_unknown_wait
        else "Python while Unity waited": times.loop_seconds - times.unity_seconds,
        LOST: times.outside[LOST],
    }
    parts["start-up, waiting for Play and export"] = total - sum(parts.values())
    listed = [
        f"{seconds / total:.0%} {name}" for name, seconds in parts.items() if seconds / total >= SMALLEST_LISTED_SHARE
    ]
    subject = run.name
    if run.was_resumed:
        subject = f"{run.name} was resumed, and its timers cover only {run.timed_steps_text}. That part"
    return f"{subject} took {duration(total)}: {'; '.join(listed)}."


def _why_no_gain(run: Run) -> str:
    """Return the second summary line for a run that sacnb cannot shorten."""
    if run.record and (on_gpu := [name for name, record in run.record.behaviors.items() if record.update == STOCK]):
        return f"It used sacnb, which kept ML-Agents' own update for {' and '.join(on_gpu)}, as the fastest there."
    if run.times.used_plugin:
        return "It used sacnb already, so that gain is in this time."
    return f"sacnb has no trainer for {' or '.join(run.trainer_types).upper()}, so it cannot shorten this run."


def _take_sacnb(run: Run) -> str:
    """Return the instruction for enabling sacnb, or its loop, in this run."""
    if run.record and run.record.loop_reason:
        return f"let sacnb's loop run. It was left out because {run.record.loop_reason}"
    if run.times.used_plugin:
        return "train with the latest sacnb, and with no `loop` line in the config"
    used = [name for name in run.trainer_types if name in plugin_trainers()] or plugin_trainers()
    changes = " and ".join(f"from {name} to {plugin_trainers()[name]}" for name in used)
    upgrade = f"upgrade ML-Agents from {run.times.version} to 1.1.0, " if _needs_upgrade(run.times) else ""
    return f"{upgrade}install sacnb beside ML-Agents, and change trainer_type in the config {changes}"


def _next_step(run: Run, saved: float) -> str:
    """Return the most useful next step. `saved` is the estimate of the seconds that sacnb would save."""
    times = run.times
    ways = _ways_to_speed_unity(run)
    mostly_waits = times.waiting_seconds > times.loop_seconds / 2
    is_worthwhile = saved > times.loop_seconds * (1 - 1 / WORTHWHILE_GAIN)
    if is_worthwhile or (saved > 0 and not (ways and mostly_waits)):
        return _take_sacnb(run)
    if ways:
        return ways[0]
    if mostly_waits:
        return "look at the scene with Unity's Profiler, since Unity's own work is what is left"
    if has_trainer_for(run) and not times.used_plugin:
        return "keep the trainer that you have for a run as short as this"
    return "nothing is left that keeps the training the same. Fewer updates or a smaller network would be faster"


def _answer_without_speed(run: Run) -> list[str]:
    """Return the three summary lines for a run whose timers do not tell how fast it trains."""
    seconds = duration(run.times.total_seconds)
    earlier = earlier_training(run.history)
    no_estimate = "The timers are only of that launch, so they cannot tell what sacnb saves."
    outlook = f"{earlier} {no_estimate}" if earlier else "Nothing was trained, so there is nothing to speed up yet."
    train_anew = "Next: give a run that last trained. A few minutes under a new --run-id are enough."
    match run.timed.activity:
        case Activity.NEVER_CONNECTED:
            if run.timed.was_given("resume") and not earlier:
                outlook = no_estimate
            return [
                f"{run.name} last ran for {seconds}, and Unity never connected, or never answered.",
                outlook,
                "Next: start mlagents-learn again and press Play while it waits, or give it a build with --env. "
                "The agents' Behavior Type must be Default.",
            ]
        case Activity.GOT_NO_STEP:
            return [
                f"{run.name} last ran for {seconds}. Unity connected but made no step, so nothing was trained.",
                outlook,
                "Next: look for an error in Unity's console or log, and check that the agents request decisions.",
            ]
        case Activity.WAS_AT_MAX_STEPS:
            return [
                f"{run.name} was at max_steps already when it was last resumed, so that launch trained nothing.",
                f"{earlier} {no_estimate}".strip(),
                "Next: to train on, raise max_steps in the config, and resume again.",
            ]
        case Activity.WATCHED:
            return [
                f"{run.name} last ran with --inference, for {seconds}. That trains nothing.",
                f"{earlier} {no_estimate}".strip(),
                train_anew,
            ]
    step = "train until it has made a few updates"
    if run.timed.activity is Activity.TRAINED:
        step = "give a run that lost no player"
    return [_where_it_went(run), f"What sacnb would save is unknown: {run.why_no_speed}.", f"Next: {step}."]


def answer_for(run: Run, projection: RunProjection | None = None) -> list[str]:
    """Return the three summary lines: what the run took, what it would take with sacnb, and what to do next."""
    times = run.times
    if run.why_no_speed:
        return _answer_without_speed(run)
    if run.fallbacks:
        step = "Next: remove that cause, or put `optimizations: [fast]` in the config, and train again."
        return [_where_it_went(run), " ".join(run.fallbacks.values()), step]
    after = times.total_seconds
    if projection:
        gain = projection.outlook
        after = projection.after_seconds
    elif bounds := rough_range(run):
        factors = dict.fromkeys(f"{significant(times.total_seconds / bound, 2)}x" for bound in reversed(bounds))
        lead = "It used sacnb's update already. With sacnb's fast loop too," if times.used_plugin else "With sacnb"
        span = f"{duration_range(*bounds)} ({' to '.join(factors)})"
        gain = f"{lead} it would take roughly {span}, going by sacnb's usual gains."
        after = sum(bounds) / 2
    else:
        gain = _why_no_gain(run)
    step = _next_step(run, times.total_seconds - after)
    return [_where_it_went(run), gain, f"Next: {step}."]


def diagnosis_of(run: Run, is_timed: bool = False) -> Diagnosis:
    """Diagnose a run. With `is_timed`, a timing accompanies the diagnosis, so the advice does not suggest one."""
    if not (times := run.times):
        raise InputError(f"{run.name}: {run.why_no_times}")
    has_trained = times.loop_seconds and not run.why_no_speed
    return Diagnosis(
        run.name,
        times.total_seconds,
        dict(sorted(times.breakdown().items(), key=lambda part: -part[1])),
        max(0.0, times.loop_seconds - times.shortest_loop) if has_trained else 0.0,
        times.threaded,
        sorted(_advice(run, is_timed), key=lambda advice: -advice.seconds) if has_trained else [],
        answer_for(run),
        run.caption,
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
