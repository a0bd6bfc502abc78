"""The `fast` recipe, which picks optimizations from a workload's shapes and the core count, never from its name."""

import math

import torch

from ..threads import available_cores, physical_cores, trainer_cores
from ..workload import Workload
from .catalogue import CATALOGUE, Chosen, Recipe
from .settings import on_gpu
from .threads import MAX_THREADS_PER_NETWORK

# In order of preference. Each is taken unless it cannot run, or conflicts with an earlier one.
ALWAYS_TRIED = """
native cuda_graphs tensor_replay compact_images shared_normalizer no_wasted_passes no_wasted_gradients
fused_activations fused_adam foreach_adam batched_soft_update lean_acting
""".split()  # noqa: SIM905
MAX_LANES = 8
TILES_BEAT_BLAS = ("AVX2", "AVX512")  # measured on these; `tune` tries both on any processor
MIN_ROWS_PER_LANE = 32
MIN_IMAGES_PER_LANE = 8
MIN_WORK_PER_LANE = 1.5e6  # multiply-adds in one forward pass; below it, waking a thread takes longer than it saves
WORK_PER_ENTITY = 80_000
WORK_PER_PIXEL = 64


def _useful_cores(workload: Workload) -> int:
    """Return how many cores the workload can keep busy, from an estimate of its multiply-adds. It is at least 1."""
    width = workload.hidden_units
    per_row = width * ((workload.num_layers - 1) * width + 2 * workload.memory_size)
    for shape in workload.observations:
        if len(shape) == 1:
            per_row += shape[0] * width
        elif len(shape) == 2:
            per_row += shape[0] * WORK_PER_ENTITY
        else:
            per_row += math.prod(shape) * WORK_PER_PIXEL
    return max(1, min(trainer_cores(), MAX_LANES, int(per_row * workload.rows / MIN_WORK_PER_LANE)))


def _candidates(workload: Workload, chosen: Chosen) -> Chosen:
    """Return the optimizations that `fast` tries, with their values, in order of preference."""
    candidates = dict.fromkeys(ALWAYS_TRIED)
    if torch.backends.cpu.get_cpu_capability() in TILES_BEAT_BLAS:
        candidates["products"] = "tiles"
    cores = 1 if "threads" in chosen or on_gpu(chosen) else _useful_cores(workload)
    fewest_rows = MIN_IMAGES_PER_LANE if workload.has_images else MIN_ROWS_PER_LANE
    lanes = min(cores, workload.rows // max(fewest_rows, workload.steps_per_sequence))
    if lanes > 1:
        candidates["lanes"] = lanes
    networks = workload.algorithm.work(workload).networks
    # Without a core to spare, the networks' threads share what there is. Otherwise they must not take Unity's.
    if cores > 1 and networks > 1 and min(networks, physical_cores()) <= trainer_cores():
        candidates["branch_threads"] = None
        cores = max(1, cores // networks)
    is_on_torch = CATALOGUE["native"].unsuited(workload, chosen) and not on_gpu(chosen)
    if is_on_torch and (cores > 1 or available_cores() > 2):  # on two cores, one thread is the default
        candidates["threads"] = min(cores, MAX_THREADS_PER_NETWORK)
    return candidates


CATALOGUE["fast"] = Recipe(
    name="fast", summary="Every tuned part that suits this workload.", family="Recipe", candidates=_candidates
)
