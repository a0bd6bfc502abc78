"""The equivalence check: run a variant and the baseline through the same cases, and compare the outcomes.

`Verifier` builds learners for training, and returns only those that pass.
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
    "gradients": 0.02,  # read from Adam's moments, because Adam hides a gradient's scale from the weights
    "moments": 1e-5,  # Adam's moments in cases with zero gradients
    "actions": 2e-3,  # relative, with a floor of 0.1 on the scale
}


class Reference(NamedTuple):
    """The starting state and the expected outcomes that variants are compared with."""

    start: Checkpoint
    outcomes: dict[str, Outcome]  # by case


class Check(NamedTuple):
    """The result of an equivalence check. It is truthy if the variant is equivalent."""

    problem: str | None  # None: equivalent
    errors: dict[str, float]  # the largest error of each kind in TOLERANCES

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        worst = ", ".join(f"{kind} {error:.1g} (limit {TOLERANCES[kind]:g})" for kind, error in self.errors.items())
        return f"It differs: {self.problem}." if self.problem else f"It is equivalent. The largest errors: {worst}."


def _error(kind: str, actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative error that `TOLERANCES[kind]` limits, or infinity if the shapes differ."""
    if actual.shape != expected.shape:
        return math.inf
    if kind in ("statistics", "actions"):
        return float((np.abs(actual - expected) / np.maximum(np.abs(expected), 0.1)).max(initial=0))
    # The floor is a few float32 roundings of a weight, for a network that hardly moves.
    floor = {"weights": 1e-6 * math.sqrt(expected.size), "gradients": 1e-9, "moments": 1e-20}[kind]
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), floor))


@contextmanager
def _on_trial(learner: Learner) -> Iterator[None]:
    """Disable TF32 inside the block, so that a GPU matches the CPU, and restore the learner's state afterwards."""
    saved = learner.state_dict()
    try:
        with full_float32():
            yield
    finally:
        learner.load_state_dict(saved)


def record_reference(baseline: Learner) -> Reference:
    """Run `baseline` through the cases and return its outcomes."""
    with _on_trial(baseline):
        start = starting_state(baseline)
        return Reference(start, dict(run_cases(baseline, start)))


def check(learner: Learner, reference: Reference) -> Check:
    """Run `learner` through the cases, and stop at the first outcome that differs from the reference.

    The learner's state is restored afterwards, so the same learner can then be timed.
    """
    worst = dict[str, float]()
    outcomes = run_cases(learner, reference.start)
    with _on_trial(learner):
        for case, expected in reference.outcomes.items():
            try:
                outcome = next(outcomes)[1]
            except ValueError as error:  # SacnbErrors, such as losses that are not finite
                return Check(f"in the {case}, {error}", worst)
            for (kind, name), values in expected.items():
                error_size = _error(kind, outcome.get((kind, name), np.empty(0)), values)
                if not math.isfinite(error_size):
                    return Check(f"in the {case}, the {kind} ({name}) are missing or not finite", worst)
                worst[kind] = max(worst.get(kind, 0.0), error_size)
                if error_size > TOLERANCES[kind]:
                    limit = f"the limit is {TOLERANCES[kind]:g}"
                    return Check(f"in the {case}, the {kind} differ by {error_size:.2g} ({name}); {limit}", worst)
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


BATCHES_IN_THE_CHECK = 8  # copies of a batch's rows that the check keeps in memory at once
SHARE_OF_FREE_MEMORY = 0.5


def _affordable(workload: Workload) -> Workload:
    """Return the workload to check, with its batch halved until the check fits in free memory."""
    budget = SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    while workload.estimated_bytes + BATCHES_IN_THE_CHECK * workload.rows * workload.row_bytes > budget:
        length = workload.steps_per_sequence
        rows = workload.rows // length // 2 * length
        if rows < 2:
            raise RefusedError("there is too little free memory for the check")
        workload = replace(workload, batch_size=rows, replay_size=rows)
    return workload


def baseline_reference(workload: Workload, seed: int) -> Reference:
    """Build the baseline learner and record its reference."""
    learner = Learner(workload, Plan(), seed, workload.replay_capacity)
    learner.fill_replay(seed)
    return record_reference(learner)


class Verifier:
    """A factory of learners that checks each one against a reference recorded once."""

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
        """Return a new learner with an empty buffer; raise if the variant cannot run or fails the check."""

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
            learner.replay = plan.replay(self.workload, capacity, plan)  # a cleared buffer would keep its memory
            return learner

        return started(self.workload, variant, start, failures)
