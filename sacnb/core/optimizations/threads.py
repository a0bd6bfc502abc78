"""Optimizations that run independent passes on Python threads. Torch's operators release the GIL as they compute."""

from collections.abc import Callable, Sequence
from functools import partial

from ..clock import PhaseClock
from ..plan import Caution, Plan
from ..strategies import Objective
from ..text import counted
from ..threads import available_cores, run_on_threads
from .catalogue import THREADS, optimization, unless
from .graphs import one_pass_only
from .lean import backward_into_own, no_wasted_gradients
from .settings import unless_threads_are_chosen

FAMILY = "Threads"
TRAINED_NETWORKS = 4


def too_many_threads(plan: Plan) -> str:
    """Return a caution if the plan needs more threads than there are usable cores, else "".

    One Python thread per network does not count: unlike intra-op threads, those can share a core without harm.
    """
    concurrent = plan.threads
    if plan.engine or plan.threads > 1:
        concurrent *= plan.lanes
    threads = max(concurrent, plan.interop_threads or 0)
    cores = available_cores()
    if threads <= cores:
        return ""
    return Caution(f"It asks for {threads} threads with {counted(cores, 'usable core')}, so they wait for each other.")


@optimization(
    "Independent forward passes on threads.",
    family=FAMILY,
    replaces=("schedule",),
    uses=(THREADS,),
    unsuited=one_pass_only,
)
def forward_threads(plan: Plan) -> Plan:
    return plan.replace(schedule=run_on_threads)


def _in_phase(clock: PhaseClock, phase: str, job: Callable[[], None]) -> None:
    with clock(phase):
        job()


def _step_on_threads(objectives: Sequence[Objective], clock: PhaseClock) -> None:
    """Run the objectives' Adam steps on threads.

    Call it only after every backward pass has ended, since the policy's backward pass reads Q1's weights.
    """
    run_on_threads([partial(_in_phase, clock, objective.phase, objective.step) for objective in objectives])


def _descend_on_threads(objectives: Sequence[Objective], clock: PhaseClock) -> None:
    """Run each objective's backward pass on a thread, and then the Adam steps."""
    run_on_threads(
        [partial(_in_phase, clock, objective.phase, partial(backward_into_own, objective)) for objective in objectives]
    )
    _step_on_threads(objectives, clock)


@optimization(
    "The three backward passes on threads.",
    family=FAMILY,
    includes=(no_wasted_gradients,),
    replaces=("descend",),
    uses=(THREADS,),
    idle=unless(lambda work: work.backward_passes > 1, "has one backward pass; branch_threads splits it by network"),
)
def backward_threads(plan: Plan) -> Plan:
    return plan.replace(descend=_descend_on_threads)


def _descend_by_branch(objectives: Sequence[Objective], clock: PhaseClock) -> None:
    """Run each network's backward pass on a thread, and then the Adam steps."""
    jobs = []
    for objective in objectives:
        objective.clear_gradients()
        jobs += [
            partial(_in_phase, clock, objective.phase, partial(term.backward, inputs=objective.parameters))
            for term in objective.terms
        ]
    run_on_threads(jobs)
    _step_on_threads(objectives, clock)


@optimization(
    "A thread per network, forward and backward.",
    family=FAMILY,
    includes=(no_wasted_gradients,),
    replaces=("schedule", "descend"),
    uses=("lanes", THREADS),
    unsuited=one_pass_only,
)
def branch_threads(plan: Plan) -> Plan:
    plan = plan.replace(schedule=run_on_threads, descend=_descend_by_branch, lanes=TRAINED_NETWORKS)
    return unless_threads_are_chosen(plan, max(1, min(available_cores() // TRAINED_NETWORKS, 4)))
