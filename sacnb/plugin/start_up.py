"""A learner for one of ML-Agents' optimizers, once it has matched that optimizer's update."""

import ctypes
import gc
import sys
import threading
from dataclasses import replace

import psutil
import torch

from sacnb.core.plan import Plan
from sacnb.errors import RefusedError
from sacnb.learner import Learner
from sacnb.measure import equivalence
from sacnb.optimizations.variants import Failures, Variant, resolve, started
from sacnb.plugin.stock import Stock
from sacnb.workloads.workload import Workload

BATCHES_IN_THE_CHECK = 8  # copies of a batch's rows that it holds at once
SHARE_OF_FREE_MEMORY = 0.5


def _affordable(workload: Workload) -> Workload:
    """The workload to check. If memory is short, it has a smaller batch."""
    budget = SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    while workload.estimated_bytes + BATCHES_IN_THE_CHECK * workload.rows * workload.row_bytes > budget:
        length = workload.steps_per_sequence
        rows = workload.rows // length // 2 * length
        if rows < 2:
            raise RefusedError("there is too little free memory for the check")
        workload = replace(workload, batch_size=rows, replay_size=rows)
    return workload


def _why_no_graph(checked: Workload, workload: Workload) -> str | None:
    if checked is not workload:
        return "memory is too short to check the graph of a whole batch"
    if any("trainer_update_func" in thread.name for thread in threading.enumerate()):
        return "another trainer's thread may draw random numbers on the GPU, which fails during a capture"
    return None


def _reference(stock: Stock, workload: Workload, seed: int) -> equivalence.Reference:
    with stock.as_learner(workload, seed) as learner:
        if stock.why_it_cannot_update(workload):
            learner = Learner(workload, Plan(), seed, workload.replay_capacity)
        learner.fill_replay(seed)
        return equivalence.record_reference(learner)


def verified_learner(stock: Stock, name: str, variant: Variant, seed: int) -> Learner:
    """It has the optimizer's state, and the optimizer stays as it was."""
    workload = stock.workload(name)
    checked, capacity = _affordable(workload), workload.algorithm.capacity(workload, workload.max_steps)
    failures: Failures = {}
    if "cuda_graphs" in resolve(workload, variant).parts and (reason := _why_no_graph(checked, workload)):
        failures = {"cuda_graphs": reason}
    reference = _reference(stock, checked, seed)

    def start(plan: Plan) -> Learner:
        learner = Learner(checked, plan, seed, capacity)
        learner.fill_replay(seed)
        if problem := equivalence.check(learner, reference).problem:
            raise RefusedError(f"it differs from the stock update: {problem}")
        if checked is workload:
            learner.replay = plan.replay(workload, capacity, plan)  # an emptied one would keep its memory
            return learner
        note = f"Memory is short, so the check had a batch of {checked.rows}."
        return Learner(workload, plan.replace(note), seed, capacity)

    learner = started(workload, variant, start, failures)
    learner.load_state_dict(stock.read_state())
    learner.reseed(seed)
    return learner


def give_back_memory() -> None:
    """What the check has freed would otherwise stay with the process for the whole run."""
    gc.collect()
    torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # the allocators of Windows and macOS return large blocks on their own
