"""The progress and outcome of training runs in the kit, with their report and their files."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from sacnb.core.aliases import NamedValues, Names
from sacnb.core.files import FORMAT_VERSION, PathLike, read_stored
from sacnb.core.learner import Learner
from sacnb.core.text import counted, significant

from ..report import Files, Report, bullets, paragraph, summary, table
from ..runs.comparison import welch_interval
from ..stored import Number, Stored, csv_text
from ..timing.advice import config_advice
from ..timing.migrations import migrate_training
from ..timing.result import times
from ..timing.statistics import MIN_ROUNDS, paired_speedup
from ..timing.timings import CHANGES_MATHS

ACTIVITIES = ("set-up", "environment", "acting", "storing", "updating")
HEADINGS = ["variant", "recent return, by seed", "steps", "training seconds", "set-up seconds"]
WHOLE_SHARE = 0.95  # runs end a few steps apart; one with less than this share of the longest's steps is unfinished


@dataclass
class Training(Stored):
    """The progress and outcome of one training run."""

    variant: str
    seed: int
    steps: int = 0  # including those before a resume
    updates: int = 0  # in this call
    episodes: list[tuple[int, Number, Number]] = field(default_factory=list)  # (step, second, return) per episode
    seconds: dict[str, Number] = field(default_factory=dict)  # by activity
    stopped: bool = False
    learner: Learner | None = field(default=None, repr=False)
    description: str = ""  # of the workload, with the environment's shapes
    checkpoint: Path | None = None
    exact: bool = True  # False if the variant changes the maths on purpose

    def __post_init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0) | self.seconds

    @property
    def label(self) -> str:
        return self.variant if self.exact else f"{self.variant} ({CHANGES_MATHS})"

    @property
    def total_seconds(self) -> float:
        """The run's time, excluding reporting, drawing and saving."""
        return sum(self.seconds.values())

    @property
    def training_seconds(self) -> float:
        """The run's time excluding set-up, which includes all compilation."""
        return self.total_seconds - self.seconds["set-up"]

    def recent_return(self, episodes: int = 24) -> float:
        """Return the mean return of the last episodes, or NaN if none has ended."""
        return fmean(total for *_, total in self.episodes[-episodes:]) if self.episodes else math.nan

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Add the block's duration to `seconds[activity]`, without that of any timed block inside it."""
        start = time.perf_counter() - self.total_seconds
        yield
        self.seconds[activity] += time.perf_counter() - self.total_seconds - start

    @property
    def status(self) -> str:
        """One line with the steps, the recent return and the time by activity."""
        split = ", ".join(f"{activity} {seconds:.1f} s" for activity, seconds in self.seconds.items())
        recent = f"recent mean return {self.recent_return():.2f}" if self.episodes else "no episode has ended"
        return f"{self.label}: step {self.steps:,}, {self.updates:,} updates, {recent} ({split})"

    @property
    def title(self) -> str:
        return Curves([self]).title

    def report(self) -> Report:
        saved = self.checkpoint and f"{'Stopped; saved' if self.stopped else 'Saved'} {self.checkpoint}"
        return Report([paragraph(self.status, "headline")], Curves([self]).report().findings, [paragraph(saved)])

    def to_dict(self) -> NamedValues:
        return Curves([self]).to_dict()

    def files(self) -> Files:
        return Curves([self]).files()


def _cells(run: Training) -> Names:
    """Return one run's table cells, in the order of `HEADINGS[1:]`."""
    recent = f"{run.recent_return():.1f}" if run.episodes else "no episode yet"
    return recent, f"{run.steps:,}", significant(run.training_seconds, 2), significant(run.seconds["set-up"], 2)


def _over_seeds(baselines: list[Training], runs: list[Training]) -> str:
    """Compare a variant's speed and return with the baseline's, given one run of each for every seed."""
    returns = [[run.recent_return() for run in side] for side in (baselines, runs)]
    paces = [{run.seed: [run.training_seconds / run.steps] for run in side} for side in (baselines, runs)]
    lead = f"Over {counted(len(runs), 'seed')}, {runs[0].label}"
    reached = f"a recent return of {fmean(returns[1]):.1f}, against the baseline's {fmean(returns[0]):.1f}"
    speedup = paired_speedup(*paces)
    interval = welch_interval(*returns)
    if not (speedup and interval):
        return f"{lead} reached {reached}. A speed-up and intervals need {MIN_ROUNDS} seeds."
    return (
        f"{lead} trained at {times(speedup)} the baseline's speed. It reached {reached}. "
        f"The 95% interval of that difference is {interval[0]:+.1f} to {interval[1]:+.1f}."
    )


class Curves(list[Training], Stored):
    """Training runs of some variants and seeds."""

    config_lines = ""

    @property
    def title(self) -> str:
        return f"training with {' and '.join(self.by_variant)}" if self else "training"

    @property
    def is_empty(self) -> bool:
        return not self

    @property
    def caption(self) -> str:
        return " ".join([*dict.fromkeys(f"{run.description}." for run in self), "Mode training."])

    @property
    def by_variant(self) -> dict[str, list[Training]]:
        return {run.label: [other for other in self if other.variant == run.variant] for run in self}

    @property
    def answer(self) -> list[str]:
        """A line that sets each variant beside the baseline, over the seeds on which both have finished."""
        enough_steps = max([1, *(WHOLE_SHARE * run.steps for run in self)])
        whole = Curves(run for run in self if run.steps >= enough_steps and run.episodes and run.training_seconds > 0)
        variants = whole.by_variant
        baselines = {run.seed: run for run in variants.pop("baseline", [])}
        paired = ([run for run in runs if run.seed in baselines] for runs in variants.values())
        return [_over_seeds([baselines[run.seed] for run in runs], runs) for runs in paired if runs]

    def report(self) -> Report:
        rows = [HEADINGS]
        for name, runs in self.by_variant.items():
            rows.append([name, *map(" / ".join, zip(*map(_cells, runs), strict=True))])
        saved = [run.checkpoint for run in self if run.checkpoint and run.checkpoint.exists()]
        places = bullets((f"Checkpoint: {file}" for file in saved), "quiet")
        findings = [paragraph(self.caption, "quiet"), table(rows)]
        return Report([summary(self.answer)], findings, [*config_advice(self.config_lines), places])

    def to_dict(self) -> NamedValues:
        runs = msgspec.to_builtins([replace(run, learner=None) for run in self], enc_hook=_plain)
        return {
            "format_version": FORMAT_VERSION,
            "runs": runs,
            "config_lines": self.config_lines,
            "answer": self.answer,
        }

    def files(self) -> Files:
        rows = []
        splits = []
        for run in self:
            identity = {"workload": run.description, "mode": "training", "variant": run.variant, "seed": run.seed}
            rows += [
                identity | {"step": step, "seconds": seconds, "return": total} for step, seconds, total in run.episodes
            ]
            splits.append(identity | {"seconds": run.seconds})
        return {"training.json": self.to_json(), "episodes.csv": csv_text(rows), "times.json": json.dumps(splits)}


def _plain(value: Any) -> str | float:
    return str(value) if isinstance(value, Path) else float(value)


@dataclass
class _File:
    runs: list[Training]
    config_lines: str = ""


def load_training(path: PathLike) -> Curves:
    """Read a training that `save` or Export wrote.

    Args:
        path: The JSON file.

    Returns:
        A list with a `Training` for each variant and seed. It prints as a table, and `plot_training` draws it.

    Example:
        print(sacnb.load_training("training.json"))
    """
    saved = read_stored(path, _File, "training", "runs", migrate_training)
    curves = Curves(saved.runs)
    curves.config_lines = saved.config_lines
    return curves
