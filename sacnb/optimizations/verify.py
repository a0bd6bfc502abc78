"""Check variants: `verify` for a user, and `Verifier`, which builds learners for training only if they pass."""

from dataclasses import replace
from functools import partial

from sacnb.core.check import Check, Reference, check, deviation, record_reference
from sacnb.core.errors import RefusedError
from sacnb.core.footprint import require_memory
from sacnb.core.graph.runner import undone
from sacnb.core.learner import Learner
from sacnb.core.memory import give_back_memory
from sacnb.core.plan import Caution, Engine, Plan
from sacnb.core.repeated import SmallView, copies_to_fill, small_batch
from sacnb.core.workload import Workload

from .variants import Failures, Variant, build, inexact_parts, resolve, start_with_fallback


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
        self.checked = small_batch(self.workload)
        self.checks_whole_batch = copies_to_fill(self.workload, self.checked) > 0
        self.seed = seed
        self.reference_name = reference_name
        self.reference = Reference.recorded(partial(_filled, self.checked, engine, seed))
        if self.checked is not self.workload:
            give_back_memory()  # of the reference's learner

    def _checked(self, plan: Plan, capacity: int) -> tuple[Learner, Check]:
        """Return a learner with untouched weights and its check; raise if that found a problem."""
        learner = Learner(self.workload, plan, self.seed, capacity)
        view = SmallView(learner, self.checked)
        with undone(list(learner.networks.buffers())):  # the rows change the normalizer
            view.fill_replay(self.seed)
            result = check(view, self.reference)
        if result.problem:
            raise RefusedError(f"it differs from {self.reference_name}: {result.problem}")
        return learner, result

    def learner(self, variant: Variant, capacity: int, failures: Failures | None = None) -> Learner:
        """Return a new learner with an empty buffer; raise if the variant cannot run or fails the check."""

        def start(plan: Plan) -> Learner:
            learner, result = self._checked(plan, capacity)
            if plan.exact:
                return learner
            inexact = inexact_parts(plan.parts)
            others = [part for part in plan.parts if part.partition("=")[0] not in inexact]
            self._checked(resolve(self.workload, others), capacity)  # its other parts must still match
            change = f"{' and '.join(inexact)} changes the maths. Beside {self.reference_name}, "
            plan = plan.replace(Caution(f"{change}{deviation(result.errors)}."))
            return Learner(self.workload, plan, self.seed, capacity)  # its optimizer may have kept state from the check

        return start_with_fallback(self.workload, variant, start, failures)
