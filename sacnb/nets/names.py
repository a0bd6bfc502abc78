"""What ML-Agents calls each tensor of a network."""

import re

import torch
from torch import Tensor, nn

from sacnb.nets.layers import Normalizer
from sacnb.workloads.workload import Workload

GAUSSIAN, CATEGORICAL = "action_model._continuous_distribution", "action_model._discrete_distribution"
_ENCODER = "network_body.observation_encoder."
_SENSOR = _ENCODER + r"processors.\1."


def _renamings(workload: Workload) -> list[tuple[str, str]]:
    resnet = workload.vis_encode_type == "resnet"
    layers = "network_body._body_endoder." + ("layers." if workload.has_hypernetwork else "seq_layers.")
    goal = f"{layers}{2 * workload.num_layers - 2}."
    return [
        (r"sensors.(\d+).count", _SENSOR + "normalizer.normalization_steps"),
        (r"sensors.(\d+).mean", _SENSOR + "normalizer.running_mean"),
        (r"sensors.(\d+).spread", _SENSOR + "normalizer.running_variance"),
        (r"body.encoder.sensors.(\d+).convolutions.", _SENSOR + ("sequential." if resnet else "conv_layers.")),
        (r"body.encoder.sensors.(\d+).dense.", _SENSOR + ("dense." if resnet else "dense.0.")),
        (r"body.encoder.attention.0.embeddings.(\d+).layers.", _SENSOR + "self_ent_encoder.seq_layers."),
        (r"body.encoder.attention.0.agent.", _ENCODER + "x_self_encoder.seq_layers."),
        (r"body.encoder.attention.0.output.", _ENCODER + "rsa.fc_out."),
        (r"body.encoder.attention.0.([qkv])\w+", _ENCODER + r"rsa.fc_\1"),
        (r"body.layers.", layers),
        (r"body.goal.0.generator.", goal + "hypernet."),
        (r"body.goal.0.", goal),
        (r"body.memory.0.", "network_body.lstm."),
        (r"continuous.0.mean.", f"{GAUSSIAN}.mu."),
        (r"continuous.0.", f"{GAUSSIAN}."),
        (r"discrete.0.", f"{CATEGORICAL}."),
        (r"heads.", "value_heads.value_heads."),
    ]


def named_tensors(network: nn.Module, normalizer: Normalizer, workload: Workload) -> dict[str, Tensor]:
    """A network's live parameters and the true normalizer, under ML-Agents' names and in its order."""
    renamings = _renamings(workload)

    def rename(name: str) -> str:
        matching = (re.sub(f"^{ours}", theirs, name) for ours, theirs in renamings if re.match(ours, name))
        return next(matching, name)

    def sensor(item: tuple[str, Tensor]) -> tuple[float, bool]:
        found = re.search(r"processors.(\d+)", item[0])
        return float(found[1]) if found else float("inf"), ".sequential." in item[0]  # resnet's dense layer is first

    tensors = [*normalizer.named_buffers(), *network.named_parameters()]
    return dict(sorted(((rename(name), tensor) for name, tensor in tensors), key=sensor))


def second_name(name: str) -> str:
    """ML-Agents registers each sensor's encoder twice. Any other tensor has one name."""
    return name.replace("observation_encoder.processors", "processors")


def export_constants(workload: Workload) -> dict[str, Tensor]:
    """Untrained parameters that ML-Agents' actor carries for Unity."""
    values = {
        "version_number": 3,
        "is_continuous_int_deprecated": not workload.branches,
        "continuous_act_size_vector": workload.continuous,
        "discrete_act_size_vector": workload.branches,
        "act_size_vector_deprecated": workload.continuous + sum(workload.branches),
        "memory_size_vector": workload.memory_size,
    }
    return {name: torch.tensor([value], dtype=torch.float32, device="cpu") for name, value in values.items()}
