"""The engine with hand-derived gradients in Numba, for vector networks. Numba loads only when it starts.

Layers record their kernels on a tape once, and each update plays that tape without the interpreter.
"""

import pkgutil

import torch

from sacnb.core.plan import Plan
from sacnb.core.runner import Runner
from sacnb.core.state import LearnerState
from sacnb.errors import RefusedError
from sacnb.workloads.workload import Workload

# Each algorithm's `LossHead`. They are named and not imported, since they load Numba.
HEADS = {"sac": "sacnb.engines.native.sac:SacHead", "ppo": "sacnb.engines.native.ppo:PpoHead"}


def obstacle(workload: Workload, is_float32: bool, is_on_cpu: bool) -> str | None:
    if workload.trainer_type not in HEADS:
        return f"it has no kernels for {workload.algorithm.title}"
    obstacles = {
        "images": workload.has_images,
        "variable-length observations": workload.has_entities,
        "a hypernetwork": workload.has_hypernetwork,
        "a shared critic with memory": workload.memory_size and workload.algorithm.work(workload).shares_body,
        "float64": not is_float32,
        "a GPU": not is_on_cpu,
    }
    found = [name for name, present in obstacles.items() if present]
    return f"it covers networks on vectors in float32 on the CPU, not {found[0]}" if found else None


class NativeEngine:
    name = "native"
    honours = (
        *("threads", "interop_threads", "lanes", "tiles", "dtype", "device"),
        *("replay", "shared_normalizer", "engine", "acting"),
    )

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        from sacnb.engines.native.runner import NativeRunner

        if reason := obstacle(state.workload, plan.dtype == torch.float32, plan.device == "cpu"):
            raise RefusedError(f"native cannot run: {reason}")
        return NativeRunner(state, plan, pkgutil.resolve_name(HEADS[state.workload.trainer_type]))
