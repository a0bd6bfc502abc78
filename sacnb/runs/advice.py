"""What to change in a run. Each rule quotes the run's own figures, and is silent unless they support it."""

from collections.abc import Iterator

from sacnb.measure.run_figures import Advice
from sacnb.runs.estimate import has_trainer_for
from sacnb.runs.run import Run
from sacnb.runs.timers import RunTimes
from sacnb.text import duration, significant, version_of
from sacnb.workloads.config import OLDEST_MLAGENTS, UPGRADE_ADVICE

NOTICEABLE_SHARE = 0.05
LARGE_SHARE = 0.25
WORTHWHILE_GAIN = 1.2
SLOW_ACTING_SECONDS = 0.001  # a CPU needs less for a small vector network, even in ML-Agents
NOTICEABLE_FREEZE_SECONDS = 0.25
SMALL_WIDTH, FEW_AGENTS = 512, 8
# Not --torch-device cpu: importing ML-Agents 1.1.0 makes the GPU torch's default, and that flag does not take it back.
HIDE_GPU = (
    "To train on the CPU, set the environment variable CUDA_VISIBLE_DEVICES to -1 "
    "(in PowerShell: $env:CUDA_VISIBLE_DEVICES=-1)."
)


def _part(seconds: float, times: RunTimes) -> str:
    return f"{duration(seconds)} ({seconds / times.total_seconds:.0%} of the run)"


def _plugin(run: Run, times: RunTimes, is_timed: bool) -> Iterator[Advice]:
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
    return bool(times.version) and version_of(times.version) < OLDEST_MLAGENTS


def _device(run: Run, times: RunTimes) -> Iterator[Advice]:
    acting, widths = times.others["acting"], [each.settings.get("hidden_units", 0) for each in run.behaviors.values()]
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
    return times.others["environment"] >= LARGE_SHARE * times.loop_seconds


def ways_to_speed_unity(run: Run, times: RunTimes) -> list[str]:
    """Those that the run has not taken yet, if it waits for Unity long enough to gain from them."""
    if not waits_noticeably(times):
        return []
    option, agents = run.config.option, run.agents_per_call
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
    if not waits_noticeably(times):
        return
    waiting = times.others["environment"]
    text = f"Waiting for Unity took {_part(waiting, times)}."
    if ways := ways_to_speed_unity(run, times):
        text += f" What helps there: {'; '.join(ways)}."
    yield Advice(waiting, "Unity", text)


def gain_from_environments(times: RunTimes) -> float:
    """The most that more of them could speed the loop up: the trainer's own work stays."""
    working = times.loop_seconds - times.others["environment"]
    if times.threaded:
        working = max(working, sum(own.loop_seconds for own in times.by_algorithm.values()))
    return max(1, times.loop_seconds / working) if working > 0 else 1.0


def _environments(run: Run, times: RunTimes) -> Iterator[Advice]:
    if not times.stepping_seconds:
        return
    gain, who = gain_from_environments(times), f"Each of the {times.players} players" if times.players > 1 else "Unity"
    is_unity = times.others["environment"] > times.loop_seconds / 2
    text = f"The bottleneck was {'Unity' if is_unity else 'the main Python process'}. "
    text += f"{who} worked for {times.unity_seconds / times.loop_seconds:.0%} of the training. "
    if gain >= WORTHWHILE_GAIN:
        text += f"More environments would help, if there are cores for them: by up to {significant(gain, 2)}x."
    else:
        text += "More environments would hardly help, because they would all wait for that one process."
    yield Advice(times.others["environment"], "environments", text)


def _freeze(run: Run, times: RunTimes) -> Iterator[Advice]:
    if times.threaded:
        return
    for name, updates in times.by_algorithm.items():
        if updates.rounds and (each := updates.loop_seconds / updates.rounds) >= NOTICEABLE_FREEZE_SECONDS:
            often = "once" if updates.rounds == 1 else f"{updates.rounds:,} times"
            yield Advice(
                updates.loop_seconds,
                "freeze",
                f"Unity freezes for {duration(each)} whenever {name.upper()} updates, {often} in this run. "
                "That is no bug: it waits for the trainer, and a faster update shortens the wait.",
            )


def advice_for(run: Run, times: RunTimes, is_timed: bool) -> list[Advice]:
    """The most seconds at stake first."""
    found = list(_plugin(run, times, is_timed))
    for rule in (_device, _unity, _environments, _freeze):
        found += rule(run, times)
    return sorted(found, key=lambda advice: -advice.seconds)
