"""ML-Agents' `timers.json`: where a run's time went, and what a faster update alone would make of it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, read_json, user_path
from sacnb.text import duration
from sacnb.workloads.description import DESCRIPTIONS, all_titles
from sacnb.workloads.workload import Workload

MAX_MEGABYTES = 64
MAX_DEPTH = 100
START_UP_CHECK = "sacnb start-up check"  # the plugin's timer; the updates under it are no training
MODULES = "sacnb reward modules"  # the plugin's timer; ML-Agents has none for them
WAITING = "sacnb waits for Unity"  # a timer of sacnb's loop
LOOP, PLAYERS = "sacnb_loop", "sacnb_players"  # its metadata
UNITY_STEP = "UnityEnvironment.step"
OTHER_UPDATE_TIMERS = {"poca": ("POCAOptimizer.update",)}  # of algorithms that sacnb lacks


class Timer(NamedTuple):
    name: str
    seconds: float
    calls: int
    ancestors: tuple["Timer", ...]


def whole_number(value: object, default: int) -> int:
    """For settings that only add detail. ML-Agents also takes a number in quotes."""
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{0,14}", str(value)) else default


def _is_count_or_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15


def _walk(name: str, node: Any, ancestors: tuple[Timer, ...]) -> Iterator[Timer]:
    numbers = [node.get("total"), node.get("count")] if isinstance(node, dict) else [None]
    if not all(map(_is_count_or_time, numbers)):
        raise InputError(f"not ML-Agents' timers.json: the timer {name!r} has no valid total and count")
    if not isinstance(children := node.get("children", {}), dict) or len(ancestors) > MAX_DEPTH:
        raise InputError(f"the timer {name!r} has damaged children, or lies more than {MAX_DEPTH} levels deep")
    yield (timer := Timer(name, float(node["total"]), int(node["count"]), ancestors))
    for child, inner in children.items():
        yield from _walk(child, inner, (*ancestors, timer))


def _outermost(timers: list[Timer], *endings: str) -> list[Timer]:
    """Timers nest under the same name, and the inner ones must not count again."""
    matching = (timer for timer in timers if timer.name.endswith(endings))
    return [timer for timer in matching if not any(above.name.endswith(endings) for above in timer.ancestors)]


class Updates(NamedTuple):
    """One algorithm's."""

    calls: int
    optimizer_seconds: float
    loop_seconds: float  # with all the work around the optimizer
    rounds: int  # how often the trainer stopped to update


class Gauge(NamedTuple):
    """A statistic, over all the summaries of a run."""

    lowest: float
    highest: float
    summaries: int


@dataclass(frozen=True)
class Projection:
    before: float
    after: float
    assumptions: tuple[str, ...]

    def __str__(self) -> str:
        return f"This run took {duration(self.before)}; with this variant, about {duration(self.after)}."


@dataclass(frozen=True)
class RunTimes:
    total_seconds: float
    updates: int
    update_seconds: float  # inside the optimizer's update
    sample_and_update_seconds: float  # inside `_update_policy`
    threaded: bool
    others: dict[str, float]
    version: str
    algorithm: str = Workload.trainer_type  # whose updates are counted: the first of sacnb's that the run has
    by_algorithm: dict[str, Updates] = field(default_factory=dict)
    acting_calls: int = 0
    stepping_seconds: float = 0.0  # in Unity's step, summed over all environments
    modules_seconds: float = 0.0
    used_plugin: bool = False
    torch_version: str = ""
    gauges: dict[str, Gauge] = field(default_factory=dict)
    loop: str = "stock"
    overlapped_seconds: float = 0.0  # of the trainer's work, done while a player was working too

    def gauge(self, behavior: str, statistic: str) -> Gauge | None:
        return self.gauges.get(f"{behavior}.{statistic}.mean".replace("/", ".").replace(" ", ""))

    def breakdown(self) -> dict[str, float]:
        """Seconds by activity. In a threaded run they overlap, and may add up to more than the run."""
        around = self.sample_and_update_seconds - self.update_seconds - self.modules_seconds
        parts = {f"{self.algorithm.upper()} update": self.update_seconds, "sampling around it": around}
        parts |= {"reward modules": self.modules_seconds} | self.others
        parts["everything else"] = self.total_seconds - sum(parts.values())
        return {name: seconds for name, seconds in parts.items() if seconds > 0}

    def summary(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"updates": self.updates}
        if self.updates:
            figures["update_ms"] = round(1e3 * self.update_seconds / self.updates, 3)
            figures["update_share"] = round(self.update_seconds / self.total_seconds, 4)
            figures["sample_and_update_share"] = round(self.sample_and_update_seconds / self.total_seconds, 4)
        else:
            figures["note"] = f"this run has no {all_titles()} updates"
        seconds = {name: round(value, 1) for name, value in self.breakdown().items()}
        return figures | {"total_seconds": round(self.total_seconds, 1), "threaded": self.threaded, "seconds": seconds}

    def project(self, speedup: float) -> Projection:
        """The run's time if sampling and updating were `speedup` times as fast."""
        if not self.updates:
            raise InputError(f"this run has no {all_titles()} updates, so a faster update would not change it")
        if not speedup > 0:
            raise InputError(f"a speed-up must be above 0, not {speedup!r}")
        after = self.total_seconds - min(self.sample_and_update_seconds, self.total_seconds) * (1 - 1 / speedup)
        assumptions = [
            f"Sampling and updating ({duration(self.sample_and_update_seconds)}) get {speedup:.3g} times as fast; "
            "the environment, acting and everything else stay as they were.",
            "The speed-up measured here holds on the run's own machine and device, and the run had this workload.",
            "The speed-up is over sacnb's baseline, which is itself as fast as ML-Agents or faster.",
            "Curiosity, GAIL, RND and cloning count as sampling here but gain less: with them, expect less.",
        ]
        if self.threaded:
            main_loop = self.others["acting"] + self.others["environment"]
            after = max(after, min(main_loop, self.total_seconds))
            assumptions.append(
                "The run was threaded, so its updates overlapped with stepping. The projection takes the trainer to "
                "have been the bottleneck, and goes no lower than the time spent acting and in the environment."
            )
        return Projection(self.total_seconds, after, tuple(assumptions))


def timers_file(path: PathLike) -> Path:
    file = user_path(path)
    if file.is_dir():
        return file / "timers.json" if (file / "timers.json").exists() else file / "run_logs" / "timers.json"
    return file


def timers_if_any(path: PathLike | None) -> RunTimes | None:
    """A run that is still going, or was killed, has a folder but no timers yet."""
    return None if not path or (user_path(path).is_dir() and not timers_file(path).exists()) else read_timers(path)


def _seconds(timers: list[Timer]) -> float:
    return sum(timer.seconds for timer in timers)


def _calls(timers: list[Timer]) -> int:
    return sum(timer.calls for timer in timers)


def _updates(timers: list[Timer]) -> dict[str, Updates]:
    """Trainers with no timer of their own share `_update_policy`, which is split by the time of their optimizers."""
    endings = {
        name: (*each.update_timers, each.plugin_timer) for name, each in DESCRIPTIONS.items() if each.plugin_timer
    }
    optimizers = {name: _outermost(timers, *own) for name, own in (endings | OTHER_UPDATE_TIMERS).items()}
    own_loops = {name: _outermost(timers, each.loop_timer) for name, each in DESCRIPTIONS.items() if each.loop_timer}
    all_loops = _outermost(timers, "_update_policy")
    shared_seconds = _seconds(all_loops) - sum(map(_seconds, own_loops.values()))
    shared_rounds = _calls(all_loops) - sum(map(_calls, own_loops.values()))
    sharing_seconds = sum(_seconds(own) for name, own in optimizers.items() if not own_loops.get(name))
    updates = {}
    for name, optimizer in optimizers.items():
        if loop := own_loops.get(name):
            loop_seconds, rounds = _seconds(loop), _calls(loop)
        else:
            loop_seconds = shared_seconds * _seconds(optimizer) / sharing_seconds if sharing_seconds else 0.0
            rounds = shared_rounds
        updates[name] = Updates(_calls(optimizer), _seconds(optimizer), max(loop_seconds, _seconds(optimizer)), rounds)
    return {name: own for name, own in updates.items() if own.calls}


def _gauges(content: dict[str, Any]) -> dict[str, Gauge]:
    """They add detail, so a damaged one is left out."""
    listed = content["gauges"].items() if isinstance(content.get("gauges"), dict) else ()
    figures = {name: [own.get(key) for key in ("min", "max", "count")] for name, own in listed if isinstance(own, dict)}
    return {name: Gauge(*own) for name, own in figures.items() if all(map(_is_count_or_time, own))}  # type: ignore[arg-type]


def read_timers(path: PathLike) -> RunTimes:
    """From the file, or from a run's `results/<run-id>` folder."""
    with blaming(file := timers_file(path)):
        content = read_json(file, MAX_MEGABYTES)
        timers = list(_walk("root", content, ()))
        if timers[0].seconds <= 0:
            raise InputError("the run's total time is 0")
    timers = [timer for timer in timers if all(above.name != START_UP_CHECK for above in timer.ancestors)]

    def seconds(*endings: str) -> float:
        return _seconds(_outermost(timers, *endings))

    updates = _updates(timers)
    algorithm = next(iter(updates), Workload.trainer_type)
    counted = updates.get(algorithm, Updates(0, 0.0, 0.0, 0))
    threaded = any(above.name == "thread_root" for timer in timers for above in timer.ancestors)
    acting, stepping = seconds("Policy.evaluate"), seconds(UNITY_STEP)
    waiting = max(0, seconds("env_step") - acting)
    others = {
        "other trainers' updates": sum(own.loop_seconds for name, own in updates.items() if name != algorithm),
        "trajectories": seconds("process_trajectory"),
        "acting": acting,
        "environment": min(waiting, stepping) if threaded else waiting,  # env_step then also waits for the trainer
    }
    metadata = content["metadata"] if isinstance(content.get("metadata"), dict) else {}
    overlapped = 0.0
    if loop := str(metadata.get(LOOP, "")):
        others["environment"] = seconds(WAITING)
        others["messages and collecting"] = max(0, waiting - seconds(WAITING))
        overlapped = max(0, stepping / whole_number(metadata.get(PLAYERS), 1) - seconds(WAITING))
    return RunTimes(
        timers[0].seconds,
        counted.calls if algorithm in DESCRIPTIONS else 0,
        counted.optimizer_seconds,
        counted.loop_seconds,
        threaded,
        others,
        str(metadata.get("mlagents_version", "")),
        algorithm,
        updates,
        acting_calls=_calls(_outermost(timers, "Policy.evaluate")),
        stepping_seconds=stepping,
        modules_seconds=seconds(MODULES),
        used_plugin=bool(loop) or any(timer.name.startswith("Sacnb") for timer in timers),
        torch_version=str(metadata.get("pytorch_version", "")),
        gauges=_gauges(content),
        loop=loop or "stock",
        overlapped_seconds=overlapped,
    )
