"""ML-Agents' `timers.json`: where a run's time went, and what a faster update would make of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, read_json, user_path
from sacnb.text import duration

MAX_MEGABYTES = 64
MAX_DEPTH = 100
START_UP_CHECK = "sacnb start-up check"  # the plugin's timer; the updates under it are no training
UPDATES = {
    "sac": ("SACOptimizer.update", "SACPolicy.update", "SacnbOptimizer.update"),
    "ppo": ("PPOOptimizer.update", "PPOPolicy.update", "SacnbPpoOptimizer.update"),
}


class Timer(NamedTuple):
    name: str
    seconds: float
    calls: int
    ancestors: tuple["Timer", ...]


def _walk(name: str, node: Any, ancestors: tuple[Timer, ...]) -> Iterator[Timer]:
    numbers = [node.get("total"), node.get("count")] if isinstance(node, dict) else [None]
    if not all(type(number) in (int, float) and 0 <= number < 1e15 for number in numbers):  # type: ignore[operator]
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
    algorithm: str = "sac"  # whose updates are counted: SAC's if the run has any

    def breakdown(self) -> dict[str, float]:
        """Seconds by activity. In a threaded run they overlap, and may add up to more than the run."""
        around = self.sample_and_update_seconds - self.update_seconds
        parts = {f"{self.algorithm.upper()} update": self.update_seconds, "sampling around it": around} | self.others
        parts["everything else"] = self.total_seconds - sum(parts.values())
        return {name: seconds for name, seconds in parts.items() if seconds > 0}

    def summary(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"updates": self.updates}
        if self.updates:
            figures["update_ms"] = round(1e3 * self.update_seconds / self.updates, 3)
            figures["update_share"] = round(self.update_seconds / self.total_seconds, 4)
            figures["sample_and_update_share"] = round(self.sample_and_update_seconds / self.total_seconds, 4)
        else:
            figures["note"] = "this run has no SAC or PPO updates"
        seconds = {name: round(value, 1) for name, value in self.breakdown().items()}
        return figures | {"total_seconds": round(self.total_seconds, 1), "threaded": self.threaded, "seconds": seconds}

    def project(self, speedup: float) -> Projection:
        """The run's time if sampling and updating were `speedup` times as fast."""
        if not self.updates:
            raise InputError("this run has no SAC or PPO updates, so a faster update would not change it")
        if not speedup > 0:
            raise InputError(f"a speed-up must be above 0, not {speedup!r}")
        after = self.total_seconds - min(self.sample_and_update_seconds, self.total_seconds) * (1 - 1 / speedup)
        assumptions = [
            f"Sampling and updating ({duration(self.sample_and_update_seconds)}) get {speedup:.3g} times as fast; "
            "the environment, acting and everything else stay as they were.",
            "The speed-up measured here holds on the run's own machine and device, and the run had this workload.",
            "The speed-up is over sacnb's baseline, which is itself as fast as ML-Agents or faster.",
            "Curiosity, GAIL, RND and cloning count as sampling here but do not get faster: with them, expect less.",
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


def read_timers(path: PathLike) -> RunTimes:
    """From the file, or from a run's `results/<run-id>` folder."""
    with blaming(file := timers_file(path)):
        content = read_json(file, MAX_MEGABYTES)
        timers = list(_walk("root", content, ()))
        if timers[0].seconds <= 0:
            raise InputError("the run's total time is 0")

    def seconds(*endings: str) -> float:
        return sum(timer.seconds for timer in _outermost(timers, *endings))

    timers = [timer for timer in timers if all(above.name != START_UP_CHECK for above in timer.ancestors)]
    algorithm = next((name for name, endings in UPDATES.items() if _outermost(timers, *endings)), "sac")
    updates = _outermost(timers, *UPDATES[algorithm])
    # The innermost `_update_policy` belongs to the SAC trainer alone; the outer one is shared with PPO behaviours.
    loops = [([above for above in each.ancestors if "_update_policy" in above.name] or [each])[-1] for each in updates]
    threaded = any(above.name == "thread_root" for timer in timers for above in timer.ancestors)
    acting, in_loops = seconds("Policy.evaluate"), sum({id(loop): loop.seconds for loop in loops}.values())
    # In a threaded run, env_step also holds the waiting for the trainer.
    environment = seconds("UnityEnvironment.step") if threaded else seconds("env_step") - acting
    others = {
        "other trainers' updates": max(0, seconds("_update_policy") - in_loops)
        * (seconds("Optimizer.update") > seconds(*UPDATES[algorithm])),
        "trajectories": seconds("process_trajectory"),
        "acting": acting,
        "environment": max(0, min(environment, seconds("env_step") - acting)),
    }
    version = content["metadata"].get("mlagents_version", "") if isinstance(content.get("metadata"), dict) else ""
    count = sum(each.calls for each in updates)
    return RunTimes(
        timers[0].seconds, count, seconds(*UPDATES[algorithm]), in_loops, threaded, others, str(version), algorithm
    )
