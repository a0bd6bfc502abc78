"""From raw samples to a speed-up with its interval, and from spans to time per phase."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

FEWEST_ROUNDS = 3
# Two processes that run the same code differ by a little, however long they are timed (memory layout, mostly).
# Rounds cannot see that, so this standard deviation of the log ratio is added to what they show.
BETWEEN_PROCESSES = 0.015

Rounds = Mapping[int, Sequence[float]]  # seconds per call, by round


class Speedup(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "unclear"


def paired_speedup(baseline: Rounds, variant: Rounds) -> Speedup | None:
    """The geometric mean of the ratio of medians over the shared rounds, with a 95% interval."""
    ratios = [math.log(np.median(baseline[key]) / np.median(variant[key])) for key in variant if key in baseline]
    if len(ratios) < FEWEST_ROUNDS:
        return None
    within = stdtrit(len(ratios) - 1, 0.975) * np.std(ratios, ddof=1) / math.sqrt(len(ratios))
    mean, margin = float(np.mean(ratios)), math.hypot(within, 1.96 * BETWEEN_PROCESSES)
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def phase_seconds(spans: Sequence[tuple[str, str, float, float]]) -> dict[str, float]:
    """Wall time per phase. Spans that run at once share that time equally, so the parts never exceed the whole."""
    edges = sorted(
        (moment, change, phase) for phase, _, start, end in spans for moment, change in ((start, 1), (end, -1))
    )
    seconds: dict[str, float] = defaultdict(float)
    running: dict[str, int] = defaultdict(int)
    previous = 0.0
    for moment, change, phase in edges:
        if (total := sum(running.values())) > 0:
            for name, count in running.items():
                seconds[name] += (moment - previous) * count / total
        running[phase] += change
        previous = moment
    return dict(seconds)
