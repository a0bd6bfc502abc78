"""Optimizations that run independent passes on Python threads. Torch's operators release the GIL as they compute."""

from collections.abc import Sequence
from functools import partial

from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Caution, Plan
from sacnb.core.strategies import Objective
from sacnb.core.text import counted
from sacnb.core.threads import available_cores, run_on_threads, trainer_cores
from sacnb.core.workload import Workload

from .catalogue import FORKS, THREADS, optimization, strategies_touched, unless
from .graphs import one_pass_only
from .lean import no_wasted_gradients
from .settings import unless_threads_are_chosen

FAMILY = "Threads"
MAX_THREADS_PER_NETWORK = 4


def busy_threads(plan: Plan, workload: Workload) -> int:
    """Return how many threads the plan's declared parts can keep busy at once."""
    lanes = plan.lanes
    if strategies_touched(plan.parts) & {THREADS, FORKS}:
        lanes = max(lanes, workload.work.networks, 2)
    return plan.threads * lanes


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
    replaces="schedule",
    uses=THREADS,
    unsuited=one_pass_only,
)
def forward_threads(plan: Plan) -> Plan:
    return plan.replace(schedule=run_on_threads)


def _descend_on_threads(objectives: Sequence[Objective], clock: PhaseClock, by_network: bool = False) -> None:
    """Run the backward pass of each objective, or of each network, on a thread. Then run the Adam steps on threads.

    The steps wait for every backward pass, since the policy's backward pass reads Q1's weights.
    """
    backward_passes = []
    for objective in objectives:
        objective.clear_gradients()
        for loss in objective.terms if by_network else [objective.loss]:
            backward_passes.append(clock.timed(objective.phase, partial(loss.backward, inputs=objective.parameters)))
    run_on_threads(backward_passes)
    run_on_threads([clock.timed(objective.phase, objective.step) for objective in objectives])


@optimization(
    "The three backward passes on threads.",
    family=FAMILY,
    includes=no_wasted_gradients,
    replaces="descend",
    uses=THREADS,
    idle=unless(lambda work: work.backward_passes > 1, "has one backward pass; branch_threads splits it by network"),
)
def backward_threads(plan: Plan) -> Plan:
    return plan.replace(descend=_descend_on_threads)


@optimization(
    "A thread per network, forward and backward.",
    family=FAMILY,
    includes=no_wasted_gradients,
    replaces=("schedule", "descend"),
    uses=THREADS,
    unsuited=one_pass_only,
)
def branch_threads(plan: Plan) -> Plan:
    return plan.replace(schedule=run_on_threads, descend=partial(_descend_on_threads, by_network=True))


def fitted_to_networks(plan: Plan, workload: Workload) -> Plan:
    """Return a plan of `branch_threads` with a lane per network, and the trainer's cores shared among the lanes."""
    networks = workload.work.networks
    threads = max(1, min(trainer_cores() // networks, MAX_THREADS_PER_NETWORK))
    return unless_threads_are_chosen(plan.replace(lanes=networks), threads)
