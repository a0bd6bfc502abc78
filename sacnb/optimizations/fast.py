"""The `fast` recipe, which picks optimizations from a workload's shapes and the core count, never from its name."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from sacnb.core.threads import available_cores, physical_cores, trainer_cores
from sacnb.core.workload import Workload

from .catalogue import CATALOGUE, Chosen, Recipe, add_entry
from .graphs import WHOLE
from .settings import on_gpu
from .threads import MAX_THREADS_PER_NETWORK

# In order of preference. Each is taken unless it cannot run, or conflicts with an earlier one.
ALWAYS_TRIED = (
    "native",
    "cuda_graphs",
    "tensor_replay",
    "compact_images",
    "shared_normalizer",
    "no_wasted_passes",
    "no_wasted_gradients",
    "fused_activations",
    "fused_adam",
    "foreach_adam",
    "batched_soft_update",
    "lean_acting",
)
MAX_LANES = 8
TILES_BEAT_BLAS = ("AVX2", "AVX512")  # measured on these; `tune` tries both on any processor
MIN_ROWS_PER_LANE = 32
MIN_LARGE_ROWS_PER_LANE = 8  # with images or entities
MIN_WORK_PER_LANE = 1.5e6  # multiply-adds in one forward pass; below it, waking a thread takes longer than it saves
MAX_WORK_FOR_A_GRAPH = 5e7  # far above it, forks are no faster than threads, and take more memory
WORK_PER_ENTITY = 80_000
WORK_PER_PIXEL = 64

Candidates = Iterator[tuple[str, Any]]


def _work(workload: Workload) -> int:
    """Return an estimate of the multiply-adds in one forward pass."""
    width = workload.hidden_units
    per_row = width * ((workload.num_layers - 1) * width + 2 * workload.memory_size)
    for shape in workload.observations:
        if len(shape) == 1:
            per_row += shape[0] * width
        elif len(shape) == 2:
            per_row += shape[0] * WORK_PER_ENTITY
        else:
            per_row += math.prod(shape) * WORK_PER_PIXEL
    if workload.has_hypernetwork:  # it generates the weights of the last layer
        per_row += width * width * (width if workload.num_layers > 1 else sum(workload.encoded_sizes))
    return per_row * workload.rows


def _on_several_cores(workload: Workload, chosen: Chosen, cores: int) -> Candidates:
    """Yield the ways to use several cores on torch: a future or a thread per network, and threads in an operator."""
    networks = workload.work.networks
    # Without a core to spare, the networks' threads share what there is. Otherwise they must not take Unity's.
    if cores > 1 and networks > 1 and min(networks, physical_cores()) <= trainer_cores():
        can_fork = WHOLE in (chosen.get("jit_trace"), chosen.get("jit_script"))
        yield "fork" if can_fork else "branch_threads", None
    if chosen.keys() & {"fork", "branch_threads"}:
        cores = max(1, cores // networks)
    if cores > 1 or available_cores() > 2:  # on two cores, one thread is the default
        yield "threads", min(cores, MAX_THREADS_PER_NETWORK)


def _candidates(workload: Workload, chosen: Chosen) -> Candidates:
    """Yield the optimizations that `fast` tries, with their values, in order of preference."""
    # A graph would run a user's strategies once, and replay only their operators. So the user has to ask for that.
    is_all_built_in = all(CATALOGUE[name].is_built_in for name in chosen)
    work = _work(workload)
    cores = 1 if "threads" in chosen else max(1, min(trainer_cores(), MAX_LANES, int(work / MIN_WORK_PER_LANE)))
    yield from ((name, None) for name in ALWAYS_TRIED)
    if on_gpu(chosen):
        if is_all_built_in and "cuda_graphs" not in chosen:
            yield "jit_trace", WHOLE
        return
    if torch.backends.cpu.get_cpu_capability() in TILES_BEAT_BLAS:
        yield "products", "tiles"
    fewest_rows = MIN_LARGE_ROWS_PER_LANE if workload.has_images or workload.has_entities else MIN_ROWS_PER_LANE
    if (lanes := min(cores, workload.rows // max(fewest_rows, workload.steps_per_sequence))) > 1:
        yield "lanes", lanes
    if "native" not in chosen:
        if is_all_built_in and work <= MAX_WORK_FOR_A_GRAPH:
            yield "jit_trace", WHOLE
        yield "distinct_goals", None
        yield from _on_several_cores(workload, chosen, cores)


add_entry(
    Recipe(name="fast", summary="Every tuned part that suits this workload.", family="Recipe", candidates=_candidates)
)
