"""Python threads over independent work. Torch's operators release the interpreter lock while they compute."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import TypeVar

import torch

from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan, available_cores
from sacnb.core.strategies import Objective
from sacnb.learner import use_threads
from sacnb.optimizations.base import optimization
from sacnb.optimizations.lean import backward_into_own

FAMILY = "Threads"
TRAINED_NETWORKS = 4
Result = TypeVar("Result")


@cache
def _helper(index: int) -> ThreadPoolExecutor:
    """Job n always gets thread n, which keeps its data in one core's cache."""
    return ThreadPoolExecutor(1, thread_name_prefix=f"sacnb-{index}")


def run_on_threads(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run the first job here and each other on a thread of its own. An error is raised once all have ended."""
    if len(jobs) == 1:
        return [jobs[0]()]
    threads = torch.get_num_threads()

    def run(job: Callable[[], Result]) -> Result:
        use_threads(threads)
        return job()

    futures = [_helper(index).submit(run, job) for index, job in enumerate(jobs[1:], start=1)]
    try:
        first = jobs[0]()
    finally:
        wait(futures)
    return [first, *(future.result() for future in futures)]


@optimization("Independent forward passes on threads.", family=FAMILY)
def forward_threads(plan: Plan) -> Plan:
    return plan.replace(schedule=run_on_threads)


def _in_phase(clock: PhaseClock, phase: str, job: Callable[[], None]) -> None:
    with clock(phase):
        job()


def _step_on_threads(objectives: Sequence[Objective], clock: PhaseClock) -> None:
    """The policy's backward pass reads Q1's weights, so no step may start before every pass has ended."""
    run_on_threads([partial(_in_phase, clock, each.phase, each.step) for each in objectives])


def _descend_on_threads(objectives: Sequence[Objective], clock: PhaseClock) -> None:
    run_on_threads([partial(_in_phase, clock, each.phase, partial(backward_into_own, each)) for each in objectives])
    _step_on_threads(objectives, clock)


@optimization(
    "The three backward passes on threads.",
    family=FAMILY,
    includes=("no_wasted_gradients",),
)
def backward_threads(plan: Plan) -> Plan:
    return plan.replace(descend=_descend_on_threads)


def _descend_by_branch(objectives: Sequence[Objective], clock: PhaseClock) -> None:
    jobs = []
    for each in objectives:
        each.clear_gradients()
        jobs += [
            partial(_in_phase, clock, each.phase, partial(term.backward, inputs=each.parameters)) for term in each.terms
        ]
    run_on_threads(jobs)
    _step_on_threads(objectives, clock)


@optimization(
    "A thread per network, forward and backward.",
    family=FAMILY,
    includes=("no_wasted_gradients",),
    conflicts=dict.fromkeys(
        ["forward_threads", "backward_threads"], "branch_threads already has those passes on threads"
    ),
)
def branch_threads(plan: Plan) -> Plan:
    plan = plan.replace(schedule=run_on_threads, descend=_descend_by_branch, lanes=TRAINED_NETWORKS)
    return unless_threads_are_set(plan, max(1, min(available_cores() // TRAINED_NETWORKS, 4)))


def unless_threads_are_set(plan: Plan, count: int) -> Plan:
    return plan if any(part.startswith("threads=") for part in plan.parts) else plan.replace(threads=count)
