"""Choose what trains a behaviour: a learner that matches the stock update, and a device for it and for each module.

If there is a GPU and the user has named no device, the candidates are timed, and the fastest is chosen.
"""

import statistics
import threading
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from mlagents.torch_utils import default_device
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents_envs.base_env import DecisionSteps

from sacnb.core.aliases import Columns, NamedValues
from sacnb.core.batch import Batch
from sacnb.core.errors import RefusedError, describe
from sacnb.core.learner import Learner
from sacnb.core.memory import large_blocks_off_the_heap
from sacnb.core.plan import Caution, Plan
from sacnb.core.rows import observations_in, synthetic_rows, synthetic_transitions
from sacnb.core.text import significant
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import Variant, on_device, parse, resolve, variant_name
from sacnb.optimizations.verify import Verifier

from .buffers import to_buffer
from .modules import copy_of, driver_for, intrinsic_modules
from .run import logger
from .stock import Stock

TYPICAL_AGENTS = 12  # agents per timed acting call
TIMED_CALLS = 5


class Choice(NamedTuple):
    """What trains a behaviour."""

    learner: Learner | None  # None if ML-Agents' update is the fastest
    reason: str = ""  # for a choice by timing
    module_plans: dict[str, Plan] = {}  # by reward signal; a module without one follows the learner's plan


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


def _median_seconds(call: Callable) -> float:
    """Return a call's median duration. Every timed call reads its result, so it has waited for the GPU."""
    return statistics.median(timeit.repeat(call, number=1, repeat=TIMED_CALLS))


def _per_step(batch_seconds: float, workload: Workload) -> float:
    """Convert the time for a batch to the time per agent step."""
    return batch_seconds / workload.algorithm.steps_per_update(workload.settings())


def seconds_per_step(update: Callable, act: Callable, workload: Workload) -> float:
    """Return the time spent on updating and acting per agent step."""
    return _per_step(_median_seconds(update), workload) + _median_seconds(act) / TYPICAL_AGENTS


def module_seconds(module: Any, workload: Workload, plan: Plan | None) -> float:
    """Return a reward module's time per agent step under a plan, or as ML-Agents runs it. Only a copy is trained."""
    rows = synthetic_transitions(workload, workload.rows, np.random.default_rng(0))
    timed = copy_of(module)
    if plan:
        timed = driver_for(timed, workload, plan)
    batch = rows if plan else to_buffer(rows, workload)
    return _per_step(_median_seconds(lambda: (timed.evaluate(batch), timed.update(batch))), workload)


def _fastest_for_modules(modules: NamedValues, plans: list[Plan], workload: Workload) -> tuple[dict[str, Plan], float]:
    """Return the fastest plan for each reward module, and the modules' time per step under those plans.

    A module exchanges only arrays with the learner, so the two need not share a device.
    """
    chosen = {}
    total = 0.0
    for name, module in modules.items():
        seconds = {}
        failed = []
        for index, plan in enumerate(plans):
            try:
                seconds[index] = module_seconds(module, workload, plan)
            except Exception as error:  # such as a GPU that is out of memory
                failed.append(f"{name} failed on {plan.device}: {describe(error)}")
        if not seconds:
            raise RefusedError("; ".join(failed))
        for failure in failed:
            logger.warning(f"sacnb, for {workload.name}: {failure}")
        chosen[name] = plans[min(seconds, key=seconds.__getitem__)]
        total += min(seconds.values())
    return chosen, total


def _stock_seconds(stock: Stock, rows: Columns, agents: Columns, workload: Workload) -> float:
    """Return ML-Agents' own time per step, with its reward modules."""
    ids = np.arange(TYPICAL_AGENTS)
    steps = DecisionSteps(observations_in(agents), agents["masks"], ids, None, ids, agents["masks"])
    update = partial(stock.optimizer.update, to_buffer(rows, workload), 0)
    act = partial(TorchPolicy.evaluate, stock.optimizer.policy, steps, [""] * TYPICAL_AGENTS)
    modules = intrinsic_modules(stock.optimizer).values()
    for_modules = sum(module_seconds(module, workload, None) for module in modules)
    return seconds_per_step(update, act, workload) + for_modules


def fastest(variants: list[str], verified: Callable[[str], Learner], stock: Stock, workload: Workload) -> Choice:
    """Time each variant that passes its check, and ML-Agents' update on its device; return the fastest."""
    random = np.random.default_rng(0)
    rows = synthetic_rows(workload, workload.rows, random)
    agents = synthetic_rows(workload, TYPICAL_AGENTS, random)
    learners = {}
    seconds = {}
    remarks = []
    for variant in variants:
        try:
            learner = verified(variant)
            update = partial(learner.update, Batch.from_columns(rows))
            act = partial(learner.act, observations_in(agents), agents["action_masks"], agents.get("memories"))
            seconds[variant] = seconds_per_step(update, act, workload)
            learners[variant] = learner
        except Exception as error:  # such as a GPU that is out of memory
            remarks.append(f"{variant} failed: {describe(error)}")
    if not seconds:
        raise RefusedError("; ".join(remarks))
    plans = [learner.plan for learner in learners.values()]
    module_plans, for_modules = _fastest_for_modules(intrinsic_modules(stock.optimizer), plans, workload)
    seconds = {variant: own + for_modules for variant, own in seconds.items()}
    if not stock.why_it_cannot_update(workload):
        seconds[f"ML-Agents on {default_device()}"] = _stock_seconds(stock, rows, agents, workload)
    ranked = sorted(seconds, key=lambda label: seconds[label])
    figures = ", ".join(f"{label} {significant(1e3 * seconds[label])} ms" for label in ranked)
    if ranked[0] in learners:
        remarks += [f"{name} is fastest on {plan.device}" for name, plan in module_plans.items()]
    reason = "; ".join([f"it was the fastest at start-up. Per step: {figures}", *remarks])
    return Choice(learners.get(ranked[0]), reason, module_plans)


def _why_no_graph(checks_whole_batch: bool) -> str | None:
    """Return why CUDA graphs cannot be used in this run, or None."""
    if not checks_whole_batch:
        return "the check needs a batch_size with a small divisor, such as a multiple of 32"
    if any("trainer_update_func" in thread.name for thread in threading.enumerate()):
        return "another trainer's thread may draw random numbers on the GPU, which fails during a capture"
    return None


def verified_learner(stock: Stock, name: str, variant: Variant, seed: int, run_names_device: bool = False) -> Choice:
    """Choose a verified learner, and load the optimizer's state into it. The optimizer is left unchanged."""
    workload = stock.workload(name)
    variants = variants_to_try(variant, run_names_device)
    if len(variants) == 1:
        resolve(workload, variants[0])  # a refusal need not wait for the reference

    def verified(variant: str) -> Learner:
        reason = _why_no_graph(verifier.checks_whole_batch)
        failures = {"cuda_graphs": reason} if reason and "cuda_graphs" in resolve(workload, variant).parts else {}
        return verifier.learner(variant, workload.algorithm.capacity(workload, workload.max_steps), failures)

    # With images, the check would else leave the run a fragmented heap. Without, this would only take time.
    with stock.restored(), large_blocks_off_the_heap() if workload.has_images else nullcontext():
        engine = None if stock.why_it_cannot_update(workload) else stock
        verifier = Verifier(workload, seed, engine, "the stock update")
        choice = fastest(variants, verified, stock, workload) if variants[1:] else Choice(verified(variants[0]))
    if choice.learner:
        choice.learner.load_state_dict(stock.read_state())
        choice.learner.reseed(seed)
    return choice


def announce(name: str, learner: Learner, stock: Stock, reason_for_device: str) -> str:
    """Log which optimizations and device train a behaviour. Return the cautions for the run's record."""
    parts = "+".join(learner.parts)
    device = learner.plan.device
    reference = "the stock update"
    if reason := stock.why_it_cannot_update(learner.workload):
        reference = f"sacnb's baseline. The stock update fails {reason}"
    cautions: list[str] = [note for note in learner.notes if isinstance(note, Caution)]
    remarks = [note for note in learner.notes if note not in cautions]
    relation = "matches" if learner.plan.exact else "differs on purpose from"
    trains = f"sacnb trains {name} with {parts or 'its baseline'}, which {relation} {reference}."
    logger.info(" ".join([trains, *remarks]))
    for caution in cautions:
        logger.warning(f"sacnb, for {name}: {caution}")
    if device != default_device().type:
        reason_for_device = reason_for_device or f"its optimizations say device={device}"
    if reason_for_device:
        cautions.append(f"{name} trains on {device}, because {reason_for_device}.")
        logger.info(cautions[-1])
    return " ".join(cautions)
