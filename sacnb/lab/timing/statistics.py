"""Compute speed-ups with confidence intervals from samples, and time per phase from spans."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sacnb.core.aliases import NamedFloats

MIN_ROUNDS = 3
# Two processes that run the same code differ by a little, however long they are timed (memory layout, mostly).
# Rounds cannot see that, so this standard deviation of the log ratio is added to what they show.
BETWEEN_PROCESSES = 0.015

Rounds = Mapping[int, Sequence[float]]  # seconds per call, by round
Spans = Sequence[tuple[str, str, float, float]]  # phase, thread, start, end


class Speedup(NamedTuple):
    """A speed ratio with its 95% confidence interval. Above 1 is faster than the reference."""

    estimate: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "unclear"


class Withheld(Speedup):
    """A speed-up measured on a busy machine. It gives no verdict, and no report, plot or table shows its figures."""

    @property
    def verdict(self) -> str:
        return "withheld"

    def __repr__(self) -> str:
        return "Speedup(withheld: the machine was busy)"


def log_ratios(reference: Rounds, variant: Rounds) -> list[float]:
    """Return log(reference median / variant median) for each round that both took part in."""
    return [math.log(np.median(reference[key]) / np.median(variant[key])) for key in variant if key in reference]


def paired_speedup(reference: Rounds, variant: Rounds) -> Speedup | None:
    """Return the geometric mean of the shared rounds' median ratios, or None with too few rounds."""
    ratios = log_ratios(reference, variant)
    if len(ratios) < MIN_ROUNDS:
        return None
    within = stdtrit(len(ratios) - 1, 0.975) * np.std(ratios, ddof=1) / math.sqrt(len(ratios))
    mean = float(np.mean(ratios))
    margin = math.hypot(within, 1.96 * BETWEEN_PROCESSES)
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def chained_speedup(reference: Speedup, variant: Speedup) -> Speedup:
    """Return the variant's speed-up over the reference, given each one's speed-up over the baseline.

    The two must come from different rounds, so that their errors are independent.
    """
    ratio = variant.estimate / reference.estimate
    margin = math.hypot(*(math.log(speedup.high / speedup.estimate) for speedup in (reference, variant)))
    return Speedup(ratio, ratio * math.exp(-margin), ratio * math.exp(margin))


def _stretches(spans: Iterable[tuple[str, float, float]]) -> Iterator[tuple[float, Counter[str]]]:
    """Yield the seconds between consecutive span edges, and the count of open spans by name in that time."""
    edges = sorted((moment, change, name) for name, start, end in spans for moment, change in ((start, 1), (end, -1)))
    running: Counter[str] = Counter()
    for (moment, change, name), (following, _, _) in pairwise(edges):
        running[name] += change
        yield following - moment, +running


def phase_seconds(spans: Spans) -> NamedFloats:
    """Return the wall time per phase. Concurrent spans share time equally, so the sum never exceeds the whole."""
    seconds: NamedFloats = defaultdict(float)
    for length, running in _stretches((phase, start, end) for phase, _, start, end in spans):
        for phase, count in running.items():
            seconds[phase] += length * count / running.total()
    return dict(seconds)


def overlap(spans: Spans) -> float:
    """Return the fraction of the busy time in which several threads are inside a span."""
    busy = several = 0.0
    for length, running in _stretches((thread, start, end) for _, thread, start, end in spans):
        busy += length * (len(running) > 0)
        several += length * (len(running) > 1)
    return several / busy if busy else 0.0
