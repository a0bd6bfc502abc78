"""A behaviour's observations and actions, from its exported model or else from its checkpoint."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from sacnb.errors import InputError
from sacnb.files import blaming, read_limited
from sacnb.workloads.checkpoint_file import read_checkpoint
from sacnb.workloads.onnx_file import read_signature
from sacnb.workloads.run_folder import CHECKPOINT, model_of
from sacnb.workloads.workload import Shape

MAX_MEGABYTES = 1024
# Those of a workload's observations, continuous, branches and goals that are known. `guesses` says why any is unsure.
Shapes = dict[str, Any]
_OBSERVATION = re.compile(r"obs_\d+|vector_observation|visual_observation_\d+")  # the last two until release 16
_SIZES = ("continuous_action_output_shape", "discrete_action_output_shape", "version_number")


def _channel_first(shape: Shape, layout: str | None) -> Shape:
    if len(shape) != 3:
        return shape
    first, middle, last = shape
    looks_channel_last = last < first and middle != last and (last <= 4 or first == middle)
    return (last, first, middle) if layout == "hwc" or (layout is None and looks_channel_last) else shape


def shapes_in_model(path: Path, image_layout: str | None = None) -> Shapes:
    with blaming(path):
        content = read_limited(path, MAX_MEGABYTES)
        inputs, outputs, constants = read_signature(content)
        sent = [shape for name, shape in inputs.items() if _OBSERVATION.fullmatch(str(name)) and 0 not in shape]
        continuous, branches, version = (constants.get(name, []) for name in _SIZES)
        continuous = continuous or list(outputs.get("continuous_actions", ()))
        has_branches = "discrete_actions" in outputs
        if not sent or not (continuous or has_branches):
            raise InputError("it is not a model that ML-Agents exported")
    observations = [_channel_first(shape, image_layout) for shape in sent]
    shapes: Shapes = {"observations": observations, "continuous": sum(continuous), "has_goals": b"hypernet" in content}
    if not has_branches or (branches and version >= [3]):  # older models have only the sum of the branches
        shapes["branches"] = branches
    elif outputs["discrete_actions"] == (1,) and "action_masks" in inputs:
        shapes["branches"] = list(inputs["action_masks"])
    return shapes


def shapes_in_checkpoint(path: Path) -> Shapes:
    """It knows the sizes of vectors, though without a normalizer only their sum. It cannot tell those of images."""
    policy = read_checkpoint(path).get("Policy")
    tensors = policy if isinstance(policy, dict) else {}

    def sizes(pattern: str, axis: int = -1) -> list[int]:
        matching = [tensor for name, tensor in tensors.items() if re.search(pattern, str(name))]
        return [tensor.shape[axis] for tensor in matching if np.ndim(tensor)]

    shapes: Shapes = {"continuous": sum(sizes(r"\.mu\.bias$")), "branches": sizes(r"\.branches\.\d+\.bias$")}
    if not any(shapes.values()):
        raise InputError(f"{path}: it holds no policy of ML-Agents")
    if not sizes(r"processors\.\d+\..*weight$|\.rsa\."):
        vectors = sizes(r"body\.processors\.\d+\.normalizer\.running_mean$")
        if not vectors and (vectors := sizes(r"(_body_endoder|linear_encoder)\.(seq_)?layers\.0\.weight$")):
            shapes["guesses"] = {"observations": "the checkpoint tells only their total size"}
        shapes |= {"observations": [(size,) for size in vectors]} if vectors else {}
    return shapes | {"goal_size": sum(sizes(r"hypernet\.0\.weight$"))}


def is_complete(shapes: Shapes) -> bool:
    return {"observations", "continuous", "branches"} <= shapes.keys()


def shapes_in_run(run: Path, behavior: str, notes: list[str], image_layout: str | None = None) -> Shapes:
    """As much as the files tell. One that cannot be read costs a note."""
    shapes: Shapes = {}
    try:
        if model := model_of(run, behavior):
            shapes = shapes_in_model(model, image_layout)
    except InputError as error:
        notes.append(str(error))
    try:
        if (shapes.pop("has_goals", False) or not is_complete(shapes)) and (run / behavior / CHECKPOINT).is_file():
            saved = shapes_in_checkpoint(run / behavior / CHECKPOINT)
            if "observations" in shapes:
                saved.pop("guesses", None)
            shapes = saved | shapes
    except InputError as error:
        notes.append(str(error))
    if goal_size := shapes.pop("goal_size", 0):
        fitting = [index for index, shape in enumerate(shapes.get("observations", ())) if shape == (goal_size,)]
        shapes["goals"] = fitting[-1:]
        if not fitting:
            notes.append(f"{behavior} has goal signals: say which observations they are (--goals).")
        elif fitting[1:]:
            shapes["guesses"] = shapes.get("guesses", {}) | {"goals": "several observations have the goals' size"}
    return shapes


def guess_notes(shapes: Shapes) -> dict[str, str]:
    return {name: f"The {name} are a guess: {reason}." for name, reason in shapes.get("guesses", {}).items()}
