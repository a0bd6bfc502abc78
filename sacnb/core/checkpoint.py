"""Conversion between a learner's state and the layout and tensor names of ML-Agents' `checkpoint.pt`."""

import io
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .algorithm import LEARNING_RATE, LearnerState
from .aliases import NamedTexts
from .errors import InputError
from .files import PathLike, write_atomically
from .guard import Checkpoint, is_finite
from .networks import POLICY, NamedTensors, Sections
from .strategies import ADAM_EPSILON, BETA1, BETA2, Group
from .workload import Workload

GAUSSIAN = "action_model._continuous_distribution"
CATEGORICAL = "action_model._discrete_distribution"
_ENCODER = "network_body.observation_encoder."
_SENSOR = _ENCODER + r"processors.\1."
GLOBAL_STEP = "_GlobalSteps__global_step"

Pairs = list[tuple[Tensor, Tensor]]  # live tensors and their saved values


def _renamings(workload: Workload) -> NamedTexts:
    """Map patterns of sacnb's tensor names to ML-Agents' names. The first match wins."""
    resnet = workload.vis_encode_type == "resnet"
    layers = "network_body._body_endoder." + ("layers." if workload.has_hypernetwork else "seq_layers.")
    goal = f"{layers}{2 * workload.num_layers - 2}."
    return {
        r"sensors.(\d+).count": f"{_SENSOR}normalizer.normalization_steps",
        r"sensors.(\d+).mean": f"{_SENSOR}normalizer.running_mean",
        r"sensors.(\d+).spread": f"{_SENSOR}normalizer.running_variance",
        r"body.encoder.sensors.(\d+).convolutions.": _SENSOR + ("sequential." if resnet else "conv_layers."),
        r"body.encoder.sensors.(\d+).dense.": _SENSOR + ("dense." if resnet else "dense.0."),
        r"body.encoder.attention.0.embeddings.(\d+).": f"{_SENSOR}self_ent_encoder.seq_layers.",
        r"body.encoder.attention.0.agent.": f"{_ENCODER}x_self_encoder.seq_layers.",
        r"body.encoder.attention.0.output.": f"{_ENCODER}rsa.fc_out.",
        r"body.encoder.attention.0.([qkv])\w+": rf"{_ENCODER}rsa.fc_\1",
        r"body.layers.": layers,
        r"body.goal.0.generator.": f"{goal}hypernet.",
        r"body.goal.0.": goal,
        r"body.memory.0.": "network_body.lstm.",
        r"continuous.0.mean.": f"{GAUSSIAN}.mu.",
        r"continuous.0.": f"{GAUSSIAN}.",
        r"discrete.0.": f"{CATEGORICAL}.",
        r"heads.": "value_heads.value_heads.",
    }


def _sensor_order(name: str) -> tuple[float, bool]:
    """Return the sort key that puts the sensors' tensors first, by sensor. A resnet's dense layer leads its sensor."""
    found = re.search(r"processors.(\d+)", name)
    return int(found[1]) if found else math.inf, ".sequential." in name


def _renamed(name: str, renamings: NamedTexts) -> str:
    for ours, theirs in renamings.items():
        if re.match(ours, name):
            return re.sub(f"^{ours}", theirs, name)
    return name


def _named_tensors(network: nn.Module, state: LearnerState) -> NamedTensors:
    """Return a network's live parameters and the normalizer's buffers, with ML-Agents' names and order."""
    renamings = _renamings(state.workload)
    tensors = {}
    for name, tensor in [*state.networks.normalizer.named_buffers(), *network.named_parameters()]:
        tensors[_renamed(name, renamings)] = tensor
    return {name: tensors[name] for name in sorted(tensors, key=_sensor_order)}


def second_name(name: str) -> str:
    """Return a tensor's alias: ML-Agents registers each sensor's encoder twice. Other names are unchanged."""
    return name.replace("observation_encoder.processors", "processors")


def export_constants(workload: Workload) -> NamedTensors:
    """Return the untrained parameters that ML-Agents' actor carries for Unity."""
    values = {
        "version_number": 3,
        "is_continuous_int_deprecated": not workload.branches,
        "continuous_act_size_vector": workload.continuous,
        "discrete_act_size_vector": workload.branches,
        "act_size_vector_deprecated": workload.continuous + sum(workload.branches),
        "memory_size_vector": workload.memory_size,
    }
    return {name: torch.tensor([value], dtype=torch.float32, device="cpu") for name, value in values.items()}


def live_sections(state: LearnerState) -> Sections:
    """Return the networks' tensors, not copies, by checkpoint section and name."""
    return {
        section: {
            prefix + name: tensor
            for prefix, network in members.items()
            for name, tensor in _named_tensors(network, state).items()
        }
        for section, members in state.networks.sections().items()
    }


def optimizer_section(group: Group) -> str:
    return f"Optimizer:{group.name}_optimizer"


def adam_slots(state: LearnerState, group: Group, sections: Sections) -> dict[int, NamedTensors]:
    """Return the live Adam state by ML-Agents' parameter index, which also counts the actor's constants."""
    slots = group.slots()
    ordered = {tensor: slots[tensor] for tensors in sections.values() for tensor in tensors.values() if tensor in slots}
    trains_actor = any(tensor in slots for tensor in sections[POLICY].values())
    first = len(export_constants(state.workload)) if trains_actor else 0
    return dict(enumerate((ordered or slots).values(), first))


def renumbered(adam: Any, count: int) -> Any:
    """Return an Adam's saved state as for an optimizer of `count` parameters.

    The numbers start with the actor's untrained constants, and ML-Agents after 1.1.0 has two fewer of those.
    """
    match adam:
        case {"state": dict(slots), "param_groups": [{"params": list(numbers)} as group]}:
            moved = {number + count - len(numbers): slot for number, slot in slots.items() if isinstance(number, int)}
            return {"state": moved, "param_groups": [group | {"params": list(range(count))}]}
    return adam


def _copies(tensors: NamedTensors) -> NamedTensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def step_section(step: int) -> NamedTensors:
    return {GLOBAL_STEP: torch.tensor([step], device="cpu")}


def export_state(state: LearnerState) -> Checkpoint:
    """Return a CPU copy of the state in the layout of `checkpoint.pt`."""
    sections = live_sections(state)
    saved: Checkpoint = {}
    for section, members in state.networks.sections().items():
        constants = export_constants(state.workload) if state.networks.actor in members.values() else {}
        copies = _copies(sections[section])
        saved[section] = constants | copies | {second_name(name): copy for name, copy in copies.items()}
    saved["global_step"] = step_section(state.global_step)
    settings = {"lr": state.rates[LEARNING_RATE], "betas": (BETA1, BETA2), "eps": ADAM_EPSILON, "weight_decay": 0}
    for group in state.groups:
        slots = adam_slots(state, group, sections)
        saved[optimizer_section(group)] = {
            "state": {index: _copies(slot) for index, slot in slots.items() if slot["step"] > 0},
            "param_groups": [settings | {"amsgrad": False, "params": list(range(max(slots) + 1))}],
        }
    return saved | {section: _copies(tensors) for section, tensors in state.networks.own_sections().items()}


def _pairs(place: str, live: NamedTensors, saved: Any) -> Pairs:
    """Pair each live tensor with its saved value; raise InputError if one is missing, misshapen or not finite."""
    if not isinstance(saved, Mapping):
        raise InputError(f"there is no section {place!r}: it is the checkpoint of another kind of run")
    pairs = []
    for name, tensor in live.items():
        value = saved.get(name, saved.get(second_name(name)))
        if name == "step" and isinstance(value, int):  # as torch saved it before 1.12
            value = torch.tensor(value)
        if not isinstance(value, Tensor):
            raise InputError(f"{place} lacks {name}: it was saved with other network settings")
        if value.shape != tensor.shape:
            raise InputError(f"{place} has {name} as {tuple(value.shape)}; this workload needs {tuple(tensor.shape)}")
        if not is_finite(value):
            raise InputError(f"{place} has NaN or infinity in {name}")
        pairs.append((tensor, value))
    return pairs


def _network_pairs(section: str, live: NamedTensors, saved: Any) -> Pairs:
    """Return the (live, saved) pairs of a network section; raise InputError if `saved` has extra layers."""
    pairs = _pairs(section, live, saved)
    known = {*live, *map(second_name, live)}
    if extra := [name for name in saved if re.search("weight|running_mean", str(name)) and name not in known]:
        raise InputError(f"{section} has {extra[0]}, which this workload lacks: its network settings differ")
    # Only the policy's normalizer is authoritative; the others may be stale copies.
    return [(tensor, value) for tensor, value in pairs if section == POLICY or isinstance(tensor, nn.Parameter)]


def _adam_pairs(section: str, slots: dict[int, NamedTensors], saved: Any) -> Pairs:
    """Return the (live, saved) pairs of an optimizer section, with zeros for the entries that `saved` lacks."""
    saved = renumbered(saved, max(slots) + 1)
    if not isinstance(saved, Mapping) or not isinstance(saved.get("state"), Mapping):
        raise InputError(f"{section} is not the state of an Adam optimizer")
    pairs = []
    # Absent entries go first: a variant may keep one step count for the whole group, and the saved one must win.
    for index in sorted(slots, key=lambda index: index in saved["state"]):
        if index in saved["state"]:
            pairs += _pairs(section, slots[index], saved["state"][index])
        else:
            pairs += [(tensor, tensor.new_zeros(())) for tensor in slots[index].values()]
    return pairs


def import_state(state: LearnerState, saved: Checkpoint) -> None:
    """Copy a checkpoint into the state in place; raise InputError before any change if it does not fit.

    The networks are required. Missing Adam state is reset, and any other missing section is left unchanged.
    """
    sections = live_sections(state)
    pairs: Pairs = []
    for section, tensors in sections.items():
        # Later pairs overwrite earlier ones. For a shared critic, the first section's copy, the policy's, must win.
        pairs = _network_pairs(section, tensors, saved.get(section)) + pairs
    for group in state.groups:
        section = optimizer_section(group)
        pairs += _adam_pairs(section, adam_slots(state, group, sections), saved.get(section, {"state": {}}))
    step = step_section(state.global_step)
    for section, tensors in (state.networks.own_sections() | {"global_step": step}).items():
        pairs += _pairs(section, tensors, saved.get(section, tensors))
    with torch.no_grad():
        for tensor, value in pairs:
            tensor.copy_(value)
    state.global_step = int(step[GLOBAL_STEP])


def write_checkpoint(path: PathLike, state: Checkpoint) -> None:
    content = io.BytesIO()
    torch.save(state, content)
    write_atomically(path, content.getvalue())
