"""Reader for ML-Agents' `timers.json`: a tree of timers, some gauges, and facts about the launch that wrote it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sacnb.core.aliases import NamedTexts, NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_json, user_path
from sacnb.unity.record import START_UP_CHECK

from .kinds import TIMERS, require_kind

MAX_MEGABYTES = 64
MAX_DEPTH = 100
# the names of ML-Agents' timers
SETUP = "run_training.setup"
LEARNING = "TrainerController.start_learning"
RESET = "TrainerController._reset_env"
ADVANCE = "TrainerController.advance"
SAVING = "TrainerController._save_models"
CHECKPOINTING = "._checkpoint"
ENV_STEP = "env_step"
ACTING = "Policy.evaluate"
WORKERS = "workers"
WORKER = "worker_root"
THREAD = "thread_root"
EXCHANGE = "communicator.exchange"
DECODING = "steps_from_proto"
PROCESSING = "process_trajectory"
UPDATING = "_update_policy"


def whole_number(value: object, default: int) -> int:
    """Return `value` as a positive integer, else `default`. Like ML-Agents, accept a number in quotes.

    This never raises, so use it only for settings that merely add detail.
    """
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{0,14}", str(value)) else default


class Gauge(NamedTuple):
    """The range of a statistic over a launch's summaries, and their count."""

    lowest: float
    highest: float
    summaries: int


class Timer(NamedTuple):
    """One node of the timer tree. `ancestors` starts at the root."""

    name: str
    seconds: float
    calls: int
    ancestors: tuple["Timer", ...]

    def is_under(self, ending: str) -> bool:
        """Return whether an ancestor's name has this ending."""
        return any(above.name.endswith(ending) for above in self.ancestors)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a copy. On Linux, a restarted worker is forked with the timers so far, and reports them."""
        names = [above.name for above in self.ancestors] + [self.name]
        return names.count(LEARNING) > 1


class Timers(list[Timer]):
    """A flat list of timers, with filters that match the endings of their names."""

    def named(self, ending: str) -> "Timers":
        """Return the timers with this name ending. Nested matches are skipped, so that no time counts twice."""
        return Timers(timer for timer in self if timer.name.endswith(ending) and not timer.is_under(ending))

    def under(self, ending: str) -> "Timers":
        """Return the timers that have an ancestor with this name ending."""
        return Timers(timer for timer in self if timer.is_under(ending))

    def outside(self, ending: str) -> "Timers":
        """Return the timers that have no ancestor with this name ending."""
        return Timers(timer for timer in self if not timer.is_under(ending))

    def seconds(self, ending: str) -> float:
        return sum(timer.seconds for timer in self.named(ending))

    def calls(self, ending: str) -> int:
        return sum(timer.calls for timer in self.named(ending))


@dataclass(frozen=True)
class TimerFile:
    """The contents of a timers.json. ML-Agents writes it when a launch ends, over the one before."""

    timers: Timers  # the root first; without inherited copies, and without the inside of sacnb's start-up check
    forked_restarts: int  # of workers, which leave those copies
    gauges: dict[str, Gauge]
    metadata: NamedTexts

    @property
    def started(self) -> int:
        """The time at which the launch began, or 0 if the file does not say."""
        return whole_number(self.metadata.get("start_time_seconds"), 0)

    @property
    def ended(self) -> float:
        """The time by which the launch was over. The file's times are rounded down."""
        return 1 + whole_number(self.metadata.get("end_time_seconds"), self.started + int(self.timers[0].seconds) + 1)

    @property
    def command_line(self) -> str:
        return self.metadata.get("command_line_arguments", "")

    @property
    def gauged_behaviors(self) -> list[str]:
        """The behaviours that wrote a summary. Their names have lost any spaces."""
        return [name.removesuffix(".Step.mean") for name in self.gauges if name.endswith(".Step.mean")]

    def gauge(self, behavior: str, statistic: str) -> Gauge | None:
        """Return the gauge of a behaviour's statistic, given by its TensorBoard tag, or None."""
        return self.gauges.get(f"{behavior}.{statistic}.mean".replace("/", ".").replace(" ", ""))


def _has_numbers(node: Any, *keys: str) -> bool:
    """Return whether a JSON node has a valid count or time under each key."""
    return isinstance(node, dict) and all(type(node.get(key)) in (int, float) and 0 <= node[key] < 1e15 for key in keys)


def _walk(node: Any, name: str = "root", ancestors: tuple[Timer, ...] = ()) -> Iterator[Timer]:
    """Yield a timer and its descendants; raise if a node is damaged."""
    if not _has_numbers(node, "total", "count"):
        raise InputError(f"not ML-Agents' timers.json: the timer {name!r} has no valid total and count")
    if not isinstance(children := node.get("children", {}), dict) or len(ancestors) > MAX_DEPTH:
        raise InputError(f"the timer {name!r} has damaged children, or lies more than {MAX_DEPTH} levels deep")
    timer = Timer(name, float(node["total"]), int(node["count"]), ancestors)
    yield timer
    for child, inner in children.items():
        yield from _walk(inner, child, (*ancestors, timer))


def _section(content: NamedValues, name: str) -> NamedValues:
    """Return the file's gauges or metadata. They are optional detail, so a damaged section counts as empty."""
    return content[name] if isinstance(content.get(name), dict) else {}


def timers_file(path: PathLike) -> Path:
    """Return the path of a folder's timers.json, which may not exist. A file's path is returned as it is."""
    file = user_path(path)
    if not file.is_dir():
        return file
    return file / "timers.json" if (file / "timers.json").exists() else file / "run_logs/timers.json"


def read_timer_file(path: PathLike) -> TimerFile:
    """Read a timers.json, or that of a run folder."""
    with prefix_errors(file := timers_file(path)):
        require_kind(file, TIMERS)
        content = read_json(file, MAX_MEGABYTES)
        every_timer = Timers(_walk(content))
        if not every_timer[0].seconds:
            raise InputError("the run's total time is 0")
    gauges = {
        name: Gauge(gauge["min"], gauge["max"], gauge["count"])
        for name, gauge in _section(content, "gauges").items()
        if _has_numbers(gauge, "min", "max", "count")
    }
    return TimerFile(
        Timers(timer for timer in every_timer.outside(START_UP_CHECK) if not timer.is_inherited),
        sum(timer.name == LEARNING and timer.is_inherited for timer in every_timer),
        gauges,
        {name: str(value) for name, value in _section(content, "metadata").items()},
    )
