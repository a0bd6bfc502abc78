"""What a trainer's learning costs for each step.

Learning comes in bursts, and a short run may meet one too many or none. So a trial takes the bursts that it met out of
its time, and puts their mean cost for each of its steps back in.
"""

import math
import time
from collections.abc import Callable, Iterable
from itertools import cycle
from typing import Any

import numpy as np
from scipy.special import stdtrit

KEPT_TRAJECTORIES = 64
REHEARSAL_SECONDS = 0.5


class Account(list[tuple[float, int]]):
    """Pieces of work: the seconds of each, and the steps that it was for."""

    @property
    def seconds_per_step(self) -> float:
        seconds, steps = np.reshape(self, (-1, 2)).sum(axis=0)
        return float(seconds / steps) if steps else 0.0

    @property
    def margin(self) -> float:
        """Half of that figure's 95% interval. One piece alone shows none."""
        seconds, steps = np.reshape(self, (-1, 2)).T
        if len(self) < 2 or not steps.any():
            return 0.0
        scatter = np.std(seconds - self.seconds_per_step * steps, ddof=1)
        return float(stdtrit(len(self) - 1, 0.975) * scatter / math.sqrt(len(self)) / steps.mean())


class Ledger:
    """One trainer's. `learn_from` hands it a trajectory, and lets it make the updates that are then due."""

    def __init__(self, learn_from: Callable[[Any], object]) -> None:
        self._learn_from = learn_from
        self.recording, self.updating = Account(), Account()
        self.steps = 0  # that its agents made in the timed blocks
        self.spans: list[tuple[str, float, float]] = []  # since they were last taken
        self.trajectories: list[Any] = []
        self._steps_since_update = 0

    def record(self, work: Callable[[], Any], trajectories: Iterable[Any], steps: int) -> Any:
        start, outcome, end = time.perf_counter(), work(), time.perf_counter()
        self.recording.append((end - start, steps))
        self.spans.append(("recording", start, end))
        self._steps_since_update += steps
        if len(self.trajectories) < KEPT_TRAJECTORIES:
            self.trajectories += trajectories
        return outcome

    def update(self, work: Callable[[], bool]) -> bool:
        """`work` says whether it made any update."""
        start, has_updated, end = time.perf_counter(), work(), time.perf_counter()
        if has_updated:
            self.updating.append((end - start, self._steps_since_update))
            self.spans.append(("updating", start, end))
            self._steps_since_update = 0
        return has_updated

    def rehearse(self) -> None:
        """Hand it its own trajectories again until it has updated, so that this cost is known from the start."""
        trajectories, end = cycle(list(self.trajectories)), time.monotonic() + REHEARSAL_SECONDS
        recordings = len(self.recording)
        while not self.updating or time.monotonic() < end:
            self._learn_from(next(trajectories))
        del self.recording[recordings:]  # they had warm caches, which a run's never have
        if len(self.updating) > 1:
            del self.updating[0]  # it paid for first calls, and perhaps for filling the buffer
