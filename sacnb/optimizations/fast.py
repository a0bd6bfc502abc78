"""The tuned recipe. It looks at shapes and cores, never at a workload's name."""

import math

import psutil
import torch

from sacnb.core.threads import available_cores
from sacnb.engines.native import obstacle
from sacnb.optimizations import engines, images, lean, settings, threads
from sacnb.optimizations.base import CATALOGUE, Chosen, Recipe, Transform, name_of
from sacnb.workloads.workload import Workload

MOST_LANES = 8
TILES_BEAT_BLAS = ("AVX2", "AVX512")  # where that was measured; `tune` tries both on any processor
FEWEST_ROWS_PER_LANE = 32
LEAST_WORK_PER_LANE = 1.5e6  # multiply-adds in one forward pass; below it, waking a thread costs more than it saves
WORK_PER_ENTITY, WORK_PER_PIXEL = 80_000, 64


def _useful_cores(workload: Workload) -> int:
    width = workload.hidden_units
    per_row = width * ((workload.num_layers - 1) * width + 2 * workload.memory_size)
    for shape in workload.observations:
        if len(shape) == 1:
            per_row += shape[0] * width
        elif len(shape) == 2:
            per_row += shape[0] * WORK_PER_ENTITY
        else:
            per_row += math.prod(shape) * WORK_PER_PIXEL
    cores = min(available_cores(), psutil.cpu_count(logical=False) or MOST_LANES, MOST_LANES)
    return min(cores, int(per_row * workload.rows / LEAST_WORK_PER_LANE))


def _candidates(workload: Workload, chosen: Chosen) -> Chosen:
    parts: list[Transform] = [
        engines.native,
        engines.cuda_graphs,
        lean.tensor_replay,
        images.compact_images,
        lean.shared_normalizer,
        lean.no_wasted_passes,
        lean.no_wasted_gradients,
        lean.fused_activations,
        lean.fused_adam,
        lean.foreach_adam,
        lean.batched_soft_update,
        lean.lean_acting,
    ]
    candidates: Chosen = dict.fromkeys(map(name_of, parts))
    if torch.backends.cpu.get_cpu_capability() in TILES_BEAT_BLAS:
        candidates[name_of(engines.products)] = "tiles"
    cores = 1 if name_of(settings.threads) in chosen or settings.on_gpu(chosen) else _useful_cores(workload)
    if (lanes := min(cores, workload.rows // max(FEWEST_ROWS_PER_LANE, workload.steps_per_sequence))) > 1:
        candidates[name_of(engines.lanes)] = lanes
    if cores > 1:
        candidates[name_of(threads.branch_threads)] = None
    networks = workload.algorithm.work(workload).networks
    has_spare_cores = networks < threads.TRAINED_NETWORKS and cores // networks > 1
    if has_spare_cores and obstacle(workload, is_float32=True, is_on_cpu=True):
        candidates[name_of(settings.threads)] = min(cores // networks, 4)
    return candidates


CATALOGUE["fast"] = Recipe(
    name="fast", summary="Every tuned part that suits this workload.", family="Recipe", candidates=_candidates
)
