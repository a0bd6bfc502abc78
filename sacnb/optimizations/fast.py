"""The tuned recipe. It looks at shapes and cores, never at a workload's name."""

from collections.abc import Mapping
from typing import Any

import psutil

from sacnb.core.plan import Plan, available_cores
from sacnb.optimizations.base import optimization
from sacnb.optimizations.settings import on_gpu
from sacnb.workloads.workload import Workload

MOST_LANES = 8
FEWEST_ROWS_PER_LANE = 32
LEAST_WORK_PER_LANE = 1.5e6  # multiply-adds in one forward pass; below it, waking a thread costs more than it saves


def _useful_cores(workload: Workload) -> int:
    width = workload.hidden_units
    per_row = width * ((workload.num_layers - 1) * width + 2 * workload.memory_size)
    for shape in workload.observations:
        per_row += shape[0] * (width if len(shape) == 1 else 80_000 if len(shape) == 2 else 64 * shape[1] * shape[2])
    cores = min(available_cores(), psutil.cpu_count(logical=False) or MOST_LANES, MOST_LANES)
    return min(cores, int(per_row * workload.rows / LEAST_WORK_PER_LANE))


def fast_candidates(workload: Workload, chosen: Mapping[str, Any]) -> list[str]:
    """In order of preference: each is taken unless it is refused beside those before it."""
    candidates = ["native", "cuda_graphs", "tensor_replay", "compact_images", "shared_normalizer", "no_wasted_passes"]
    candidates += ["no_wasted_gradients", "fused_activations", "fused_adam", "foreach_adam", "batched_soft_update"]
    cores = 1 if "threads" in chosen or on_gpu(chosen) else _useful_cores(workload)
    lanes = min(cores, workload.rows // FEWEST_ROWS_PER_LANE)
    return [*candidates, "lean_acting", *[f"lanes={lanes}"] * (lanes > 1), *["branch_threads"] * (cores > 1)]


@optimization("Every tuned part that suits this workload.", family="Recipe")
def fast(plan: Plan) -> Plan:
    """`variants.resolve` replaces this name with the parts that it stands for."""
    return plan
