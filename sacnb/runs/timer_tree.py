"""The tree in ML-Agents' `timers.json`, without what it holds twice."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sacnb.errors import InputError

MAX_DEPTH = 100
LEARNING, WORKER = "TrainerController.start_learning", "worker_root"


class Timer(NamedTuple):
    name: str
    seconds: float
    calls: int
    ancestors: tuple["Timer", ...]
    inherited: Any = None  # the tree that a restarted worker was forked with

    def is_under(self, *endings: str) -> bool:
        return any(above.name.endswith(endings) for above in self.ancestors)


def is_count_or_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15


def _walk(name: str, node: Any, ancestors: tuple[Timer, ...]) -> Iterator[Timer]:
    numbers = [node.get("total"), node.get("count")] if isinstance(node, dict) else [None]
    if not all(map(is_count_or_time, numbers)):
        raise InputError(f"not ML-Agents' timers.json: the timer {name!r} has no valid total and count")
    if not isinstance(children := node.get("children", {}), dict) or len(ancestors) > MAX_DEPTH:
        raise InputError(f"the timer {name!r} has damaged children, or lies more than {MAX_DEPTH} levels deep")
    inherited = children.get(LEARNING) if name == WORKER else None
    yield (timer := Timer(name, float(node["total"]), int(node["count"]), ancestors, inherited))
    for child, inner in children.items():
        # On Linux, a restarted worker is forked with all of the run's timers so far, and reports them as its own.
        if (name, child) != (WORKER, LEARNING):
            yield from _walk(child, inner, (*ancestors, timer))


class Timers(list[Timer]):
    @classmethod
    def of(cls, content: Any) -> "Timers":
        """The root comes first."""
        return cls(_walk("root", content, ()))

    def named(self, *endings: str) -> "Timers":
        """Timers nest under the same name, and the inner ones must not count again."""
        return Timers(timer for timer in self if timer.name.endswith(endings) and not timer.is_under(*endings))

    def under(self, *endings: str) -> "Timers":
        return Timers(timer for timer in self if timer.is_under(*endings))

    def outside(self, *endings: str) -> "Timers":
        return Timers(timer for timer in self if not timer.is_under(*endings))

    @property
    def seconds(self) -> float:
        return sum(timer.seconds for timer in self)

    @property
    def calls(self) -> int:
        return sum(timer.calls for timer in self)
