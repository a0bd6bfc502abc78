"""Python threads over independent work. Torch's operators release the interpreter lock while they compute."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from sacnb.optimizations.base import Option, optimization
from sacnb.optimizations.lean import backward_into_own
from sacnb.optimizations.settings import on_gpu
from sacnb.sac.agent import use_threads
from sacnb.sac.batch import Batch
from sacnb.sac.clock import PhaseClock
from sacnb.sac.losses import Losses, RowWeights
from sacnb.sac.plan import Plan, available_cores
from sacnb.sac.steps import Objective
from sacnb.sac.update import Update
from sacnb.workloads.workload import Workload

FAMILY = "Threads"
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


@optimization("Run the independent forward passes on threads.", family=FAMILY)
def forward_threads(plan: Plan) -> Plan:
    return plan.replace(schedule=run_on_threads)


def _in_phase(clock: PhaseClock, phase: str, job: Callable[[], None]) -> None:
    with clock(phase):
        job()


def _descend_on_threads(objectives: Sequence[Objective], clock: PhaseClock) -> None:
    run_on_threads([partial(_in_phase, clock, each.phase, partial(backward_into_own, each)) for each in objectives])
    # The policy's backward pass reads Q1's weights, so no step may start before every pass has ended.
    run_on_threads([partial(_in_phase, clock, each.phase, each.step) for each in objectives])


@optimization(
    "Run the three backward passes on threads, each into its own gradients.",
    family=FAMILY,
    includes=("no_wasted_gradients",),
)
def backward_threads(plan: Plan) -> Plan:
    return plan.replace(descend=_descend_on_threads)


def lane_slices(rows: int, lanes: int, multiple: int = 1) -> list[slice]:
    """Nearly equal, non-empty parts whose bounds are multiples of `multiple`."""
    lanes = min(lanes, rows // multiple)
    bounds = [rows // multiple * lane // lanes * multiple for lane in range(lanes + 1)]
    return list(map(slice, bounds, bounds[1:]))


class LanedUpdate(Update):
    """Each lane takes its share of the rows through every forward and backward pass; then the gradients add up."""

    def _lane(self, batch: Batch, noise: Tensor, weights: RowWeights, rows: slice) -> tuple[Losses, list[Any]]:
        gradients = []
        with torch.enable_grad():
            own_weights = RowWeights(weights.masked[rows], weights.unmasked)
            losses = self.losses(batch.map(lambda column: column[rows]), noise[rows], own_weights)
            for objective in self.objectives(losses, 0.0):
                with self.clock(objective.phase):
                    gradients.append(torch.autograd.grad(objective.loss, objective.parameters, allow_unused=True))
        return losses, gradients

    def _step(self, objective: Objective, by_lane: Sequence[Sequence[Tensor | None]]) -> None:
        with self.clock(objective.phase):
            for parameter, first, *others in zip(objective.parameters, *by_lane, strict=True):
                parameter.grad = first if first is None else sum(others, first).contiguous()
            objective.step()

    def learn(self, batch: Batch, noise: Tensor, learning_rate: float | Tensor) -> Losses:
        shares = lane_slices(len(noise), self.plan.lanes, self.workload.steps_per_sequence)
        lane = partial(self._lane, batch, noise, RowWeights.of(batch.masks))
        losses, gradients = zip(*run_on_threads([partial(lane, rows) for rows in shares]), strict=True)
        with torch.no_grad():
            total = Losses._make(sum(parts[1:], parts[0]) for parts in zip(*losses, strict=True))
        work = zip(self.objectives(total, learning_rate), zip(*gradients, strict=True), strict=True)
        run_on_threads([partial(self._step, objective, by_lane) for objective, by_lane in work])
        return total


def _no_lanes(workload: Workload, chosen: Mapping[str, Any]) -> str | None:
    if on_gpu(chosen):
        return "lanes are CPU threads"
    return None if workload.rows > workload.steps_per_sequence else "a batch of one sequence cannot be split"


@optimization(
    "Split the batch over lanes that each run every pass on one core.",
    family=FAMILY,
    option=Option.count(default=str(max(2, min(available_cores(), 4)))),
    includes=("no_wasted_gradients",),
    conflicts=dict.fromkeys(["forward_threads", "backward_threads"], "lanes already run those passes on threads"),
    unsuited=_no_lanes,
)
def lanes(plan: Plan, count: int) -> Plan:
    threads_were_set = any(part.startswith("threads=") for part in plan.parts)
    return plan.replace(lanes=count, update=LanedUpdate, threads=plan.threads if threads_were_set else 1)
