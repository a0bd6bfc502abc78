"""The memory that a workload needs, so that sizes that cannot fit are refused before they are built."""

import math

import psutil

from .errors import InputError
from .settings import ATTENTION_WIDTH
from .workload import Workload


def values_in_a_network(workload: Workload) -> tuple[int, int]:
    """Return rough counts of one network's weights, and of its activations for one row."""
    width = workload.hidden_units
    inputs = sum(workload.encoded_sizes) + workload.continuous
    outputs = 2 * workload.continuous + sum(workload.branches)
    weights = width * (inputs + workload.num_layers * width + outputs)
    weights += 2 * workload.memory_size * (width + workload.memory_size)
    activations = inputs + outputs + 3 * workload.num_layers * width + 4 * workload.memory_size
    for shape in workload.observations:
        if len(shape) == 3:
            per_pixel = {"match3": 144, "fully_connected": shape[0]}.get(workload.vis_encode_type, 1)
            weights += shape[1] * shape[2] * per_pixel * width
            activations += shape[1] * shape[2] * {"match3": 360, "resnet": 100}.get(workload.vis_encode_type, 5)
        elif len(shape) == 2:
            activations += shape[0] * (12 * ATTENTION_WIDTH + 8 * shape[0])
    if workload.has_hypernetwork:
        generated = width * (width if workload.num_layers > 1 else inputs)
        weights += generated * width
        activations += generated
    return weights, activations


def values_in_a_row(workload: Workload) -> int:
    """Return a rough count of one row's observations and of its activations in one network."""
    _, activations = values_in_a_network(workload)
    return activations + sum(map(math.prod, workload.observations))


def activation_bytes(workload: Workload) -> int:
    """Return a rough estimate of the memory that torch's passes take for one batch."""
    work = workload.work
    _, activations = values_in_a_network(workload)
    return 4 * (work.networks + work.has_target + work.shares_body) * workload.rows * activations


def estimated_bytes(workload: Workload) -> int:
    """Return a rough estimate of the memory of one learner with its buffer."""
    work = workload.work
    weights, _ = values_in_a_network(workload)
    copies = 4 * work.networks + work.has_target  # a trained network has a gradient and two Adam moments
    rows = workload.replay_rows + workload.rows
    return 4 * copies * weights + activation_bytes(workload) + workload.row_bytes * rows


def require_memory(workload: Workload) -> None:
    """Raise InputError if the workload cannot fit in this machine's memory."""
    needed = estimated_bytes(workload)
    installed = psutil.virtual_memory().total
    if needed > installed:
        raise InputError(
            f"these sizes need about {needed / 2**30:,.0f} GB, "
            f"and this machine has {installed / 2**30:,.0f} GB of memory"
        )
