"""Settings: optimizations that need a value, such as `threads=2`. The baseline uses ML-Agents' values."""

import torch

from sacnb.core.plan import Plan

from .catalogue import Chosen, Option, optimization

FAMILY = "Settings"


def on_gpu(chosen: Chosen) -> bool:
    return chosen.get("device") == "cuda"


def no_gpu() -> str | None:
    """Return why torch cannot use a CUDA GPU, or None if it can."""
    if torch.cuda.is_available():
        return None
    return "torch finds no CUDA GPU" if torch.version.cuda else "this build of torch has no CUDA"


@optimization(
    "Threads inside one operator. ML-Agents takes half the cores, 1 to 4.",
    family=FAMILY,
    option=Option.count(),
    replaces="threads",
)
def threads(plan: Plan, count: int) -> Plan:
    return plan.replace(threads=count, threads_are_chosen=True)


def unless_threads_are_chosen(plan: Plan, count: int) -> Plan:
    """Return the plan with `count` intra-op threads, unless the user has set `threads`."""
    return plan if plan.threads_are_chosen else plan.replace(threads=count)


@optimization("Threads that run TorchScript forks.", family=FAMILY, option=Option.count(), replaces="interop_threads")
def interop_threads(plan: Plan, count: int) -> Plan:
    return plan.replace(interop_threads=count)


@optimization("The floating-point type.", family=FAMILY, option=Option.one_of("float32", "float64"), replaces="dtype")
def dtype(plan: Plan, name: str) -> Plan:
    return plan.replace(dtype=getattr(torch, name))


@optimization(
    "Where the networks run.",
    family=FAMILY,
    option=Option.one_of("cpu", "cuda"),
    replaces="device",
    unsuited=lambda workload, chosen: no_gpu() if on_gpu(chosen) else None,
    limitation=no_gpu,
)
def device(plan: Plan, name: str) -> Plan:
    return plan.replace(device=name)
