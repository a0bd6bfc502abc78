"""Does a variant compute what the baseline computes? Both go through the same trials, and the outcomes are compared.

Starts learners for training, and gives out only those that pass the check.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil

from .check_cases import Outcome, run_cases, starting_state
from .cuda import full_float32
from .errors import RefusedError
from .guard import Checkpoint
from .learner import Learner
from .optimizations.variants import Failures, Variant, build, started
from .plan import Plan
from .workload import Workload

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
        return Reference(start, dict(run_cases(baseline, start)))


def check(learner: Learner, reference: Reference) -> Check:
    """Take the very learner that is timed through the run_cases."""
    worst = dict[str, float]()
    outcomes = run_cases(learner, reference.start)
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


def verify(workload: Workload, variant: Variant | Plan) -> Check:
    """Check that a variant updates and acts as the baseline does. `bench` makes the same check in its workers.

    Args:
        workload: The sizes and settings, from `load_workload`.
        variant: Names such as "jit_script+fork", a list of names, or a `Plan`.

    Returns:
        A `Check`, which is true if the variant is equivalent. Printing it shows the largest errors, or the difference.

    Example:
        print(sacnb.verify(sacnb.load_workload("3DBall"), "jit_trace"))
    """
    return check(build(workload, variant), record_reference(build(workload)))


BATCHES_IN_THE_CHECK = 8  # copies of a batch's rows that it holds at once
SHARE_OF_FREE_MEMORY = 0.5


def _affordable(workload: Workload) -> Workload:
    """Return the workload to check. If memory is short, it has a smaller batch."""
    budget = SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    while workload.estimated_bytes + BATCHES_IN_THE_CHECK * workload.rows * workload.row_bytes > budget:
        length = workload.steps_per_sequence
        rows = workload.rows // length // 2 * length
        if rows < 2:
            raise RefusedError("there is too little free memory for the check")
        workload = replace(workload, batch_size=rows, replay_size=rows)
    return workload


def baseline_reference(workload: Workload, seed: int) -> Reference:
    learner = Learner(workload, Plan(), seed, workload.replay_capacity)
    learner.fill_replay(seed)
    return record_reference(learner)


class Verifier:
    """Holds one reference, and checks any number of variants against it."""

    def __init__(
        self,
        workload: Workload,
        seed: int,
        record: Callable[[Workload, int], Reference] = baseline_reference,
        reference_name: str = "the baseline",
    ) -> None:
        self.workload = replace(workload, replay_size=workload.rows, episodes=())
        self.checked = _affordable(self.workload)
        self.seed = seed
        self.reference_name = reference_name
        self.reference = record(self.checked, seed)

    def learner(self, variant: Variant, capacity: int, failures: Failures | None = None) -> Learner:
        """Return a new learner with an empty buffer, or raise the reason why the variant must not train."""

        def start(plan: Plan) -> Learner:
            learner = Learner(self.checked, plan, self.seed, capacity)
            untouched = learner.state_dict()
            learner.fill_replay(self.seed)
            if problem := check(learner, self.reference).problem:
                raise RefusedError(f"it differs from {self.reference_name}: {problem}")
            if self.checked is not self.workload:
                note = f"Memory is short, so the check had a batch of {self.checked.rows}."
                return Learner(self.workload, plan.replace(note), self.seed, capacity)
            learner.load_state_dict(untouched)
            learner.replay = plan.replay(self.workload, capacity, plan)  # an emptied one would keep its memory
            return learner

        return started(self.workload, variant, start, failures)
