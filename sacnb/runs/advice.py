"""What to change in a run. Each rule quotes the run's own figures, and is silent unless they support it."""

from collections.abc import Iterator

from sacnb.measure.run_figures import Advice
from sacnb.runs.run import Run
from sacnb.runs.timers import RunTimes, whole_number
from sacnb.text import duration, significant, version_of
from sacnb.workloads.config import OLDEST_MLAGENTS, UPGRADE_ADVICE
from sacnb.workloads.description import plugin_trainers

NOTICEABLE_SHARE = 0.05
LARGE_SHARE = 0.25
SLOW_ACTING_SECONDS = 0.001  # a CPU needs less for a small vector network, even in ML-Agents
NOTICEABLE_FREEZE_SECONDS = 0.25
SMALL_WIDTH, FEW_AGENTS = 512, 8
# Not --torch-device cpu: importing ML-Agents 1.1.0 makes the GPU torch's default, and that flag does not take it back.
HIDE_GPU = (
    "To train on the CPU, set the environment variable CUDA_VISIBLE_DEVICES to -1 "
    "(in PowerShell: $env:CUDA_VISIBLE_DEVICES=-1)."
)


def trainer_seconds(times: RunTimes) -> float:
    """The most that any trainer could save: its own work, unless Unity was working meanwhile."""
    parts = times.breakdown()
    own = sum(seconds for name, seconds in parts.items() if name not in ("environment", "everything else"))
    own = max(0, own - times.overlapped_seconds)
    return min(own, times.total_seconds - parts.get("environment", 0))


def _part(seconds: float, times: RunTimes) -> str:
    return f"{duration(seconds)} ({seconds / times.total_seconds:.0%} of the run)"


def _sees_only(run: Run, *ranks: int) -> bool:
    """Whether all observations are known, and have these numbers of dimensions."""
    known = [shapes.get("observations") for shapes in run.shapes.values()]
    return bool(known) and all(own and all(len(shape) in ranks for shape in own) for own in known)


def _plugin(run: Run, times: RunTimes) -> Iterator[Advice]:
    seconds = trainer_seconds(times)
    if times.used_plugin or seconds < NOTICEABLE_SHARE * times.total_seconds:
        return
    taken = f"The Python trainer took {_part(seconds, times)}."
    if not (trainers := [own for name, own in plugin_trainers().items() if name in times.by_algorithm]):
        if "poca" in times.by_algorithm:
            yield Advice(seconds, "trainer", f"{taken} sacnb has no trainer for POCA, so it cannot shorten that.")
        return
    way = f"The trainer_type {' or '.join(trainers)} can shorten that, and a timing (sacnb bench --run) tells how far."
    yield Advice(seconds, "trainer", f"{taken} {way}")
    if times.version and version_of(times.version) < OLDEST_MLAGENTS:
        yield Advice(seconds, "version", f"This run used ML-Agents {times.version}. {UPGRADE_ADVICE}")


def _device(run: Run, times: RunTimes) -> Iterator[Advice]:
    acting, widths = times.others["acting"], [each.settings.get("hidden_units", 0) for each in run.behaviors.values()]
    is_small = _sees_only(run, 1) and max(widths, default=0) <= SMALL_WIDTH
    is_slow = acting > max(SLOW_ACTING_SECONDS * times.acting_calls, NOTICEABLE_SHARE * times.total_seconds)
    if run.device == "cuda" and is_small and is_slow and times.acting_calls and not times.used_plugin:
        where = (
            "a GPU" if run.config.option("torch_settings", "device") else "a CUDA build of torch, so most likely a GPU"
        )
        yield Advice(
            acting,
            "device",
            f"Acting took {significant(1e3 * acting / times.acting_calls, 2)} ms a call on {where}: "
            f"{_part(acting, times)}. For a small vector network, handing each call to a GPU usually costs more than "
            f"computing it. {HIDE_GPU} Where there is a GPU, sacnb times both.",
        )


def _ways_to_speed_unity(run: Run) -> list[str]:
    option, agents = run.config.option, run.agents_per_call
    ways = {
        "train on a build (--env) instead of the Editor": "env_settings" in run.config.document
        and not option("env_settings", "env_path"),
        "run several builds at once (--num-envs)": whole_number(option("env_settings", "num_envs"), 0) == 1,
        "skip rendering (--no-graphics), since no agent has a camera": option("engine_settings", "no_graphics") is False
        and _sees_only(run, 1, 2),
        f"put more agents in the scene (about {agents or 0:.0f} acted at a time)": agents and agents < FEW_AGENTS,
    }
    return [way for way, applies in ways.items() if applies]


def _unity(run: Run, times: RunTimes) -> Iterator[Advice]:
    if (waiting := times.others["environment"]) < LARGE_SHARE * times.total_seconds:
        return
    text = f"Waiting for Unity took {_part(waiting, times)}."
    if waiting > times.total_seconds / 2:
        most = times.total_seconds / (times.total_seconds - trainer_seconds(times))
        text = f"This run mostly waits for Unity: {_part(waiting, times)}."
        if times.loop == "stock":
            text += f" sacnb will gain it little, at most {most:.2f}x."
    ways = _ways_to_speed_unity(run)
    yield Advice(waiting, "Unity", text + (f" What helps there: {'; '.join(ways)}." if ways else ""))


def _freeze(run: Run, times: RunTimes) -> Iterator[Advice]:
    if times.threaded:
        return
    for name, updates in times.by_algorithm.items():
        if updates.rounds and (each := updates.loop_seconds / updates.rounds) >= NOTICEABLE_FREEZE_SECONDS:
            yield Advice(
                updates.loop_seconds,
                "freeze",
                f"Unity freezes for {duration(each)} whenever {name.upper()} updates, {updates.rounds:,} times in this "
                "run. That is no bug: it waits for the trainer, and a faster update shortens the wait.",
            )


def advice_for(run: Run, times: RunTimes) -> list[Advice]:
    """The most seconds at stake first."""
    found = (advice for rule in (_plugin, _device, _unity, _freeze) for advice in rule(run, times))
    return sorted(found, key=lambda advice: -advice.seconds)
