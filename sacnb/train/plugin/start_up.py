"""Build a learner for an ML-Agents optimizer, and verify it against that optimizer's update.

If there is a GPU and the user has named no device, the candidates are timed and the fastest is chosen.
"""

import ctypes
import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from mlagents.torch_utils import default_device

from sacnb.core.batch import Batch
from sacnb.core.check import Reference, Verifier, baseline_reference, record_reference
from sacnb.core.errors import RefusedError, describe
from sacnb.core.learner import Learner
from sacnb.core.optimizations.variants import Variant, on_device, parse, resolve, variant_name
from sacnb.core.rows import observations_in, synthetic_rows
from sacnb.core.text import significant
from sacnb.core.workload import Columns, Workload

from .stock import Stock

TYPICAL_AGENTS = 12  # agents per timed acting call
TIMED_CALLS = 5


class Choice(NamedTuple):
    """The learner to train with, and the reason if it was chosen by timing."""

    learner: Learner | None  # None: ML-Agents' update is the fastest
    reason: str = ""


class Candidate(NamedTuple):
    """One implementation to time, with its update and acting calls."""

    label: str
    update: Callable[[], object]
    act: Callable[[], object]


def variants_to_try(variant: Variant, run_names_device: bool) -> list[str]:
    """Return one variant if the user has named a device or there is no GPU, and else one for each device."""
    device = default_device()
    if "device" in parse(variant) or device.type == "cpu":
        return [variant_name(variant)]
    if device.type != "cuda":
        raise RefusedError(f"sacnb has no update for the device {device}")
    if device.index is not None:
        torch.cuda.set_device(device)  # which "cuda" then stands for
    devices = ["cuda"] if run_names_device else ["cpu", "cuda"]
    return [on_device(variant, name) for name in devices]


def _median_seconds(call: Callable[[], object]) -> float:
    """Return a call's median duration. Every timed call reads its result, so it has waited for the GPU."""
    samples = []
    for _ in range(TIMED_CALLS):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def seconds_per_step(candidate: Candidate, workload: Workload, timed_rows: int) -> float:
    """Return the time spent on updating and acting per agent step."""
    update_seconds = _median_seconds(candidate.update) * workload.rows / timed_rows
    steps_per_update = workload.algorithm.steps_per_update(workload.settings())
    return update_seconds / steps_per_update + _median_seconds(candidate.act) / TYPICAL_AGENTS


def _candidate(label: str, learner: Learner, rows: Columns, agents: Columns) -> Candidate:
    act = partial(learner.act, observations_in(agents), agents["action_masks"], agents.get("memories"))
    return Candidate(label, partial(learner.update, Batch.from_columns(rows)), act)


def fastest(
    variants: list[str], verified: Callable[[str], Learner], stock: Stock, workload: Workload, timed_rows: int
) -> Choice:
    """Time each variant that passes its check, and ML-Agents' update on its device; return the fastest."""
    random = np.random.default_rng(0)
    rows = synthetic_rows(workload, timed_rows, random)
    agents = synthetic_rows(workload, TYPICAL_AGENTS, random)
    timed: list[tuple[float, str, Learner | None]] = []
    failed = []
    for variant in variants:
        try:
            learner = verified(variant)
            timed.append(
                (seconds_per_step(_candidate(variant, learner, rows, agents), workload, timed_rows), variant, learner)
            )
        except Exception as error:  # such as a GPU that is out of memory
            failed.append(f"{variant} failed: {describe(error)}")
    if not timed:
        raise RefusedError("; ".join(failed))
    if not stock.why_it_cannot_update(workload):
        with stock.restored():
            candidate = Candidate(f"ML-Agents on {default_device()}", *stock.calls(workload, rows, agents))
            timed.append((seconds_per_step(candidate, workload, timed_rows), candidate.label, None))
    timed.sort(key=lambda entry: entry[0])
    figures = ", ".join(f"{label} {significant(1e3 * seconds)} ms" for seconds, label, _ in timed)
    return Choice(timed[0][2], "; ".join([f"it was the fastest at start-up. Per step: {figures}", *failed]))


def _why_no_graph(checked: Workload, workload: Workload) -> str | None:
    """Return why CUDA graphs cannot be used in this run, or None."""
    if checked is not workload:
        return "memory is too short to check the graph of a whole batch"
    if any("trainer_update_func" in thread.name for thread in threading.enumerate()):
        return "another trainer's thread may draw random numbers on the GPU, which fails during a capture"
    return None


def _reference(stock: Stock, workload: Workload, seed: int) -> Reference:
    """Record the results that a variant must match: the stock update's, or the baseline's if stock cannot update."""
    if stock.why_it_cannot_update(workload):
        return baseline_reference(workload, seed)
    with stock.restored():
        learner = stock.as_learner(workload, seed)
        learner.fill_replay(seed)
        return record_reference(learner)


def verified_learner(stock: Stock, name: str, variant: Variant, seed: int, run_names_device: bool = False) -> Choice:
    """Choose a verified learner, and load the optimizer's state into it. The optimizer is left unchanged."""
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
    """Return freed memory to the system. The process would otherwise keep the check's memory for the whole run."""
    gc.collect()
    torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # the allocators of Windows and macOS return large blocks automatically
