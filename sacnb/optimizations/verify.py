"""Check variants: `verify` for a user, and `Verifier`, which builds learners for training only if they pass."""

from dataclasses import replace
from functools import partial

import psutil

from sacnb.core.check import Check, Reference, check, deviation, record_reference
from sacnb.core.errors import RefusedError
from sacnb.core.footprint import estimated_bytes, require_memory
from sacnb.core.learner import Learner
from sacnb.core.plan import Caution, Engine, Plan
from sacnb.core.workload import Workload

from .variants import Failures, Variant, build, inexact_parts, resolve, start_with_fallback

BATCHES_IN_THE_CHECK = 8  # copies of a batch's rows that the check keeps in memory at once
SHARE_OF_FREE_MEMORY = 0.5


def verify(workload: Workload | str, variant: Variant | Plan) -> Check:
    """Check that a variant updates and acts as the baseline does. `bench` makes the same check in its workers.

    Args:
        workload: The sizes and settings, from `load_workload`, or a preset's name.
        variant: Names such as "jit_script+fork", a list of names, or a `Plan`.

    Returns:
        A `Check`, which is true if the variant is equivalent. Printing it shows the largest errors, or the difference.

    Example:
        print(sacnb.verify(sacnb.load_workload("3DBall"), "jit_trace"))
    """
    return check(build(workload, variant), record_reference(build(workload)))


def _affordable(workload: Workload) -> Workload:
    """Return the workload to check, with its batch halved until the check fits in free memory."""
    budget = SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    while estimated_bytes(workload) + BATCHES_IN_THE_CHECK * workload.rows * workload.row_bytes > budget:
        length = workload.steps_per_sequence
        rows = workload.rows // length // 2 * length
        if rows < 2:
            raise RefusedError("there is too little free memory for the check")
        workload = replace(workload, batch_size=rows, replay_size=rows)
    return workload


def _filled(workload: Workload, engine: Engine | None, seed: int) -> Learner:
    learner = Learner(workload, Plan(engine=engine), seed, workload.replay_capacity)
    learner.fill_replay(seed)
    return learner


class Verifier:
    """A factory of learners that checks each one against the baseline, which runs on `engine` if one is given."""

    def __init__(
        self, workload: Workload, seed: int, engine: Engine | None = None, reference_name: str = "the baseline"
    ) -> None:
        self.workload = replace(workload, replay_size=workload.rows, episodes=())
        require_memory(self.workload)
        self.checked = _affordable(self.workload)
        self.seed = seed
        self.reference_name = reference_name
        self.reference = Reference.recorded(partial(_filled, self.checked, engine, seed))

    def _checked(self, plan: Plan, capacity: int) -> tuple[Learner, Check]:
        """Return a learner with untouched weights and its check; raise if that found a problem."""
        learner = Learner(self.checked, plan, self.seed, capacity)
        untouched = learner.state_dict()
        learner.fill_replay(self.seed)
        result = check(learner, self.reference)
        if result.problem:
            raise RefusedError(f"it differs from {self.reference_name}: {result.problem}")
        learner.load_state_dict(untouched)
        return learner, result

    def learner(self, variant: Variant, capacity: int, failures: Failures | None = None) -> Learner:
        """Return a new learner with an empty buffer; raise if the variant cannot run or fails the check."""

        def start(plan: Plan) -> Learner:
            learner, result = self._checked(plan, capacity)
            if not plan.exact:
                inexact = inexact_parts(plan.parts)
                others = [part for part in plan.parts if part.partition("=")[0] not in inexact]
                self._checked(resolve(self.checked, others), capacity)  # its other parts must still match
                change = f"{' and '.join(inexact)} changes the maths. Beside {self.reference_name}, "
                plan = plan.replace(Caution(f"{change}{deviation(result.errors)}."))
            if self.checked is not self.workload:
                plan = plan.replace(f"Memory is short, so the check had a batch of {self.checked.rows}.")
            if plan is not learner.plan:  # an optimizer that is not exact may also have kept state from the check
                return Learner(self.workload, plan, self.seed, capacity)
            learner.replay = plan.replay(self.workload, capacity, plan)  # a cleared buffer would keep its memory
            return learner

        return start_with_fallback(self.workload, variant, start, failures)
