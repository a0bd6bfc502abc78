"""The update with hand-derived gradients in Numba, for plain vector networks. Numba loads only when it is built."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from sacnb.core.plan import Plan, available_cores
from sacnb.optimizations.base import Option, optimization
from sacnb.optimizations.settings import on_gpu
from sacnb.optimizations.threads import unless_threads_are_set
from sacnb.workloads.workload import Workload

_TORCH_STRATEGIES = [
    *["jit_trace", "jit_script", "compile", "fork", "forward_threads", "backward_threads", "branch_threads"],
    *["fused_adam", "foreach_adam", "batched_soft_update", "lean_acting", "fused_activations"],
]


def _unsuited(workload: Workload, chosen: Mapping[str, Any]) -> str | None:
    obstacles = {
        "images": workload.has_images,
        "variable-length observations": workload.has_entities,
        "a hypernetwork": workload.has_hypernetwork,
        "memory": workload.memory_size,
        "float64": chosen.get("dtype") == "float64",
        "a GPU": on_gpu(chosen),
    }
    found = [name for name, present in obstacles.items() if present]
    return f"it covers plain vector networks in float32 on the CPU, not {found[0]}" if found else None


@optimization(
    "The whole update as Numba kernels.",
    family="Fused",
    includes=("shared_normalizer", "no_wasted_passes", "no_wasted_gradients"),
    conflicts=dict.fromkeys(_TORCH_STRATEGIES, "native runs no torch operators for it to change"),
    unavailable=lambda: None if importlib.util.find_spec("numba") else "Numba is not installed",
    unsuited=_unsuited,
)
def native(plan: Plan) -> Plan:
    from sacnb.optimizations.native.engine import NativeActing, NativeUpdate

    note = "native fuses the forward passes, losses and backward passes into one phase, and all steps into another."
    return plan.replace(update=NativeUpdate, acting=NativeActing, note=note)


@optimization(
    "Split native's batch over several cores.",
    family="Fused",
    option=Option.count(default=str(max(2, min(available_cores(), 4)))),
    includes=("native",),
)
def lanes(plan: Plan, count: int) -> Plan:
    return unless_threads_are_set(plan.replace(lanes=count), 1)
