"""Starts learners for training, and gives out only those that pass the check."""

from collections.abc import Callable
from dataclasses import replace

import psutil

from sacnb.core.plan import Plan
from sacnb.errors import RefusedError
from sacnb.learner import Learner
from sacnb.measure import equivalence
from sacnb.optimizations.variants import Failures, Variant, started
from sacnb.workloads.workload import Workload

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


def baseline_reference(workload: Workload, seed: int) -> equivalence.Reference:
    learner = Learner(workload, Plan(), seed, workload.replay_capacity)
    learner.fill_replay(seed)
    return equivalence.record_reference(learner)


class Verifier:
    """Holds one reference, and checks any number of variants against it."""

    def __init__(
        self,
        workload: Workload,
        seed: int,
        record: Callable[[Workload, int], equivalence.Reference] = baseline_reference,
        reference_name: str = "the baseline",
    ) -> None:
        self.workload = replace(workload, replay_size=workload.rows, episodes=())
        self.checked = _affordable(self.workload)
        self.seed, self.reference_name = seed, reference_name
        self.reference = record(self.checked, seed)

    def learner(self, variant: Variant, capacity: int, failures: Failures | None = None) -> Learner:
        """Return a new learner with an empty buffer, or raise the reason why the variant must not train."""

        def start(plan: Plan) -> Learner:
            learner = Learner(self.checked, plan, self.seed, capacity)
            untouched = learner.state_dict()
            learner.fill_replay(self.seed)
            if problem := equivalence.check(learner, self.reference).problem:
                raise RefusedError(f"it differs from {self.reference_name}: {problem}")
            if self.checked is not self.workload:
                note = f"Memory is short, so the check had a batch of {self.checked.rows}."
                return Learner(self.workload, plan.replace(note), self.seed, capacity)
            learner.load_state_dict(untouched)
            learner.replay = plan.replay(self.workload, capacity, plan)  # an emptied one would keep its memory
            return learner

        return started(self.workload, variant, start, failures)
