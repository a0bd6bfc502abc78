"""Does a variant compute what the baseline computes? Both go through the same trials, and the outcomes are compared."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from sacnb.core.algorithm import Checkpoint
from sacnb.core.plan import Plan
from sacnb.core.precision import full_float32
from sacnb.learner import Learner
from sacnb.measure.timings import Method
from sacnb.measure.trials import Outcome, starting_state, trials
from sacnb.optimizations.variants import Variant, build
from sacnb.workloads.workload import Workload

TOLERANCES = {
    "statistics": 2e-4,  # relative, with a floor of 0.1 on the scale
    "weights": 0.02,  # as a share of how far a network moved
    "gradients": 0.02,  # as Adam's moments hold them: Adam hides a gradient's scale from the weights
    "moments": 1e-5,  # Adam's, where they only decay
    "actions": 2e-3,  # relative, with a floor of 0.1 on the scale
}


class Reference(NamedTuple):
    start: Checkpoint
    outcomes: dict[str, Outcome]  # by trial


class Check(NamedTuple):
    problem: str | None  # None: equivalent
    errors: dict[str, float]  # the worst of each kind

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        worst = ", ".join(f"{kind} {error:.1g} (limit {TOLERANCES[kind]:g})" for kind, error in self.errors.items())
        return f"It differs: {self.problem}." if self.problem else f"It is equivalent. The largest errors: {worst}."


def _error(kind: str, actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if kind in ("statistics", "actions"):
        return float((np.abs(actual - expected) / np.maximum(np.abs(expected), 0.1)).max(initial=0))
    # The floor is a few float32 roundings of a weight, for a network that hardly moves.
    floor = {"weights": 1e-6 * math.sqrt(expected.size), "gradients": 1e-9, "moments": 1e-20}[kind]
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), floor))


@contextmanager
def _on_trial(learner: Learner) -> Iterator[None]:
    """The learner's state is as before afterwards. Meanwhile a GPU computes in full float32, as the CPU does."""
    own = learner.state_dict()
    try:
        with full_float32():
            yield
    finally:
        learner.load_state_dict(own)


def record_reference(baseline: Learner) -> Reference:
    with _on_trial(baseline):
        start = starting_state(baseline)
        return Reference(start, dict(trials(baseline, start)))


def check(learner: Learner, reference: Reference) -> Check:
    """Take the very learner that is timed through the trials."""
    worst, outcomes = dict[str, float](), trials(learner, reference.start)
    with _on_trial(learner):
        for trial, expected in reference.outcomes.items():
            try:
                outcome = next(outcomes)[1]
            except ValueError as error:  # sacnb's own errors, such as losses that are not finite
                return Check(f"in the {trial}, {error}", worst)
            for (kind, name), values in expected.items():
                error_size = _error(kind, outcome.get((kind, name), np.empty(0)), values)
                if not math.isfinite(error_size):
                    return Check(f"in the {trial}, the {kind} ({name}) are missing or not finite", worst)
                worst[kind] = max(worst.get(kind, 0.0), error_size)
                if error_size > TOLERANCES[kind]:
                    limit = f"the limit is {TOLERANCES[kind]:g}"
                    return Check(f"in the {trial}, the {kind} differ by {error_size:.2g} ({name}); {limit}", worst)
    return Check(None, worst)


def verify(workload: Workload, variant: Variant | Plan, mode: str = "update") -> Check:
    """Check a variant or a plan against the baseline in this process, as `bench` does in its workers.

    Updates and acting are both checked, whatever the mode.
    """
    Method(mode=mode)
    return check(build(workload, variant), record_reference(build(workload)))
