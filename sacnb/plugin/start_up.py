"""A learner for one of ML-Agents' optimizers, once it has matched that optimizer's update."""

import ctypes
import gc
import sys
import threading
from functools import partial

import torch

from sacnb.learner import Learner
from sacnb.measure import equivalence
from sacnb.measure.verified import Verifier, baseline_reference
from sacnb.optimizations.variants import Variant, resolve
from sacnb.plugin.devices import Choice, fastest, variants_to_try
from sacnb.plugin.stock import Stock
from sacnb.workloads.workload import Workload


def _why_no_graph(checked: Workload, workload: Workload) -> str | None:
    if checked is not workload:
        return "memory is too short to check the graph of a whole batch"
    if any("trainer_update_func" in thread.name for thread in threading.enumerate()):
        return "another trainer's thread may draw random numbers on the GPU, which fails during a capture"
    return None


def _reference(stock: Stock, workload: Workload, seed: int) -> equivalence.Reference:
    if stock.why_it_cannot_update(workload):
        return baseline_reference(workload, seed)
    with stock.restored():
        learner = stock.as_learner(workload, seed)
        learner.fill_replay(seed)
        return equivalence.record_reference(learner)


def verified_learner(stock: Stock, name: str, variant: Variant, seed: int, run_names_device: bool = False) -> Choice:
    """Return the learner to train with. It has the optimizer's state, and the optimizer stays as it was."""
    workload = stock.workload(name)
    variants = variants_to_try(variant, run_names_device)
    if len(variants) == 1:
        resolve(workload, variants[0])  # a refusal need not wait for the reference
    verifier = Verifier(workload, seed, partial(_reference, stock), "the stock update")

    def verified(variant: str) -> Learner:
        reason = _why_no_graph(verifier.checked, verifier.workload)
        failures = {"cuda_graphs": reason} if reason and "cuda_graphs" in resolve(workload, variant).parts else {}
        return verifier.learner(variant, workload.algorithm.capacity(workload, workload.max_steps), failures)

    if len(variants) == 1:
        choice = Choice(verified(variants[0]))
    else:
        choice = fastest(variants, verified, stock, workload, verifier.checked.rows)
    if choice.learner:
        choice.learner.load_state_dict(stock.read_state())
        choice.learner.reseed(seed)
    return choice


def give_back_memory() -> None:
    """What the check has freed would otherwise stay with the process for the whole run."""
    gc.collect()
    torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # the allocators of Windows and macOS return large blocks on their own
