"""The one place that knows ML-Agents' parameter names and the layout of its `checkpoint.pt`."""

import io
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sacnb.core.strategies import ADAM_EPSILON, BETA1, BETA2, Group
from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, read_limited, write_atomically
from sacnb.workloads.workload import Workload

if TYPE_CHECKING:
    from sacnb.learner import SAC

MAX_MEGABYTES = 4096
OWN_SECTION = "sacnb:entropy_coefficients"
GLOBAL_STEP = "_GlobalSteps__global_step"
_ENCODER = "network_body.observation_encoder."
_SENSOR = _ENCODER + r"processors.\1."
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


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
        (r"continuous.0.mean.", "action_model._continuous_distribution.mu."),
        (r"continuous.0.", "action_model._continuous_distribution."),
        (r"discrete.0.", "action_model._discrete_distribution."),
        (r"heads.", "value_heads.value_heads."),
    ]


def _named_tensors(sac: "SAC", network: nn.Module) -> dict[str, Tensor]:
    """A network's live parameters and the true normalizer, under ML-Agents' names and in its order."""
    renamings = _renamings(sac.workload)

    def rename(name: str) -> str:
        matching = (re.sub(f"^{ours}", theirs, name) for ours, theirs in renamings if re.match(ours, name))
        return next(matching, name)

    def sensor(item: tuple[str, Tensor]) -> tuple[float, bool]:
        found = re.search(r"processors.(\d+)", item[0])
        return float(found[1]) if found else float("inf"), ".sequential." in item[0]  # resnet's dense layer is first

    tensors = [*sac.networks.normalizer.named_buffers(), *network.named_parameters()]
    return dict(sorted(((rename(name), tensor) for name, tensor in tensors), key=sensor))


def live_sections(sac: "SAC") -> dict[str, dict[str, Tensor]]:
    """The learner's own tensors, not copies, by checkpoint section and name."""
    networks = sac.networks
    return {
        "Policy": _named_tensors(sac, networks.actor),
        "Optimizer:q_network": {
            f"{prefix}_network.{name}": tensor
            for prefix, q in (("q1", networks.q1), ("q2", networks.q2))
            for name, tensor in _named_tensors(sac, q).items()
        },
        "Optimizer:value_network": _named_tensors(sac, networks.value),
        "Optimizer:target_network": _named_tensors(sac, networks.target),
    }


def _export_constants(workload: Workload) -> dict[str, Tensor]:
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


def _adam_slots(sac: "SAC", group: Group, sections: dict[str, dict[str, Tensor]]) -> dict[int, dict[str, Tensor]]:
    """The live Adam state by ML-Agents' parameter index, which also counts the actor's constants."""
    position = {id(parameter): index for index, parameter in enumerate(group.parameters)}
    named = [position[id(tensor)] for part in sections.values() for tensor in part.values() if id(tensor) in position]
    first = len(_export_constants(sac.workload)) if group.name == "policy" else 0
    return {
        first + index: dict(zip(_ADAM_STATE, (group.steps[own], group.means[own], group.squares[own]), strict=True))
        for index, own in enumerate(named or position.values())
    }


def _coefficients(sac: "SAC") -> dict[str, Tensor]:
    return {"log_discrete": sac.networks.log_discrete_coefs, "log_continuous": sac.networks.log_continuous_coef}


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def step_section(step: int) -> dict[str, Tensor]:
    return {GLOBAL_STEP: torch.tensor([step], device="cpu")}


def export_state(sac: "SAC") -> dict[str, Any]:
    sections = live_sections(sac)
    state: dict[str, Any] = {}
    for section, tensors in sections.items():
        copies = _copies(tensors)
        # ML-Agents registers each sensor's encoder twice.
        state[section] = copies | {name.replace("observation_encoder.proc", "proc"): copies[name] for name in copies}
    state["Policy"] = _export_constants(sac.workload) | state["Policy"]
    state["global_step"] = step_section(sac.global_step)
    settings = {"lr": sac.learning_rate, "betas": (BETA1, BETA2), "eps": ADAM_EPSILON, "weight_decay": 0}
    for group in sac.groups:
        slots = _adam_slots(sac, group, sections)
        state[f"Optimizer:{group.name}_optimizer"] = {
            "state": {index: _copies(slot) for index, slot in slots.items() if slot["step"] > 0},
            "param_groups": [settings | {"amsgrad": False, "params": list(range(max(slots) + 1))}],
        }
    state[OWN_SECTION] = _copies(_coefficients(sac))
    return state


def _pairs(place: str, live: Mapping[str, Tensor], saved: Any) -> list[tuple[Tensor, Tensor]]:
    if not isinstance(saved, Mapping):
        raise InputError(f"there is no section {place!r}: this is not the checkpoint of a SAC run")
    pairs = []
    for name, tensor in live.items():
        value = saved.get(name, saved.get(name.replace("observation_encoder.proc", "proc")))
        if name == "step" and isinstance(value, int):  # as torch saved it before 1.12
            value = torch.tensor(value)
        if not isinstance(value, Tensor):
            raise InputError(f"{place} lacks {name}: it was saved with other network settings")
        if value.shape != tensor.shape:
            raise InputError(f"{place} has {name} as {tuple(value.shape)}; this workload needs {tuple(tensor.shape)}")
        if not value.isfinite().all():
            raise InputError(f"{place} has NaN or infinity in {name}")
        pairs.append((tensor, value))
    return pairs


def import_state(sac: "SAC", state: Mapping[str, Any]) -> None:
    """The four networks are required. Adam state that is absent starts afresh; the rest stays as it is."""
    sections = live_sections(sac)
    pairs = []
    for section, tensors in sections.items():
        found = _pairs(section, tensors, state.get(section))
        # Only the policy's normalizer is true; the others may be stale copies.
        pairs += [pair for pair in found if section == "Policy" or isinstance(pair[0], nn.Parameter)]
        trained = (name for name in state[section] if re.search("weight|running_mean", str(name)))
        if extra := [name for name in trained if name.replace("network_body.proc", _ENCODER + "proc") not in tensors]:
            raise InputError(f"{section} has {extra[0]}, which this workload lacks: its network settings differ")
    for group in sac.groups:
        section = f"Optimizer:{group.name}_optimizer"
        saved = state.get(section, {"state": {}})
        if not isinstance(saved, Mapping) or not isinstance(saved.get("state"), Mapping):
            raise InputError(f"{section} is not the state of an Adam optimizer")
        # Absent entries go first: a variant may keep one step count for the whole group, and the saved one must win.
        for index, slot in sorted(
            _adam_slots(sac, group, sections).items(), key=lambda item: item[0] in saved["state"]
        ):
            fresh = {name: torch.zeros_like(tensor) for name, tensor in slot.items()}
            pairs += _pairs(section, slot, saved["state"].get(index, fresh))
    if OWN_SECTION in state:
        pairs += _pairs(OWN_SECTION, _coefficients(sac), state[OWN_SECTION])
    step = step_section(sac.global_step)
    pairs += _pairs("global_step", step, state.get("global_step", step))
    with torch.no_grad():
        for tensor, value in pairs:
            tensor.copy_(value)
    sac.global_step = int(step[GLOBAL_STEP])


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    with blaming(path):
        content = read_limited(path, MAX_MEGABYTES)
        try:
            state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:  # torch raises a dozen kinds here, and its advice is to load unsafely
            raise InputError("not a PyTorch checkpoint of plain tensors, or cut short") from None
        if not isinstance(state, dict):
            raise InputError("not an ML-Agents checkpoint: it has no sections")
    return state


def write_checkpoint(path: PathLike, state: Mapping[str, Any]) -> None:
    content = io.BytesIO()
    torch.save(state, content)
    write_atomically(path, content.getvalue())
