"""The progress and outcome of a training run in the kit."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from sacnb.core.aliases import NamedFloats
from sacnb.core.learner import Learner

from ..timing.timings import CHANGES_MATHS


@dataclass
class Training:
    """The progress and outcome of one training run."""

    variant: str
    seed: int
    steps: int = 0  # including those before a resume
    updates: int = 0  # in this call
    episodes: list[tuple[int, float, float]] = field(default_factory=list)  # (step, second, return) per episode
    seconds: NamedFloats = field(
        default_factory=lambda: dict.fromkeys(["set-up", "environment", "acting", "storing", "updating"], 0.0)
    )
    stopped: bool = False
    learner: Learner | None = field(default=None, repr=False)
    description: str = ""  # of the workload, with the environment's shapes
    checkpoint: Path | None = None
    exact: bool = True  # False if the variant changes the maths on purpose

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

    def __str__(self) -> str:
        saved = f"\n{'Stopped; saved' if self.stopped else 'Saved'} {self.checkpoint}" if self.checkpoint else ""
        return self.status + saved
