"""Reader for a behaviour's observation and action shapes, from its ONNX model or else its checkpoint.

Only the model's inputs, outputs and constants are used. Weights in a separate file are not read.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from sacnb.core.errors import InputError
from sacnb.core.files import prefix_errors, read_checkpoint, read_limited
from sacnb.core.workload import Shape
from sacnb.train.record import CHECKPOINT

from .events import message_types
from .run_folder import model_of

_Model = message_types(
    "sacnb_onnx",
    {
        "Model": {"graph": (7, "Graph")},
        "Graph": {
            "nodes": (1, "Node[]"),
            "initializers": (5, "Tensor[]"),
            "inputs": (11, "Value[]"),
            "outputs": (12, "Value[]"),
        },
        "Node": {
            "inputs": (1, "string[]"),
            "outputs": (2, "string[]"),
            "operator": (4, "string"),
            "attributes": (5, "Attribute[]"),
        },
        "Attribute": {"tensor": (5, "Tensor")},
        "Tensor": {
            "kind": (2, "int32"),
            "floats": (4, "float[]"),
            "integers": (7, "int64[]"),
            "name": (8, "string"),
            "raw": (9, "bytes"),
        },
        "Value": {"name": (1, "string"), "type": (2, "Type")},
        "Type": {"tensor": (1, "TensorType")},
        "TensorType": {"shape": (2, "Shape")},
        "Shape": {"sizes": (1, "Size[]")},
        "Size": {"value": (1, "int64")},
    },
)["Model"]
_NUMBER_TYPES = {1: "<f4", 6: "<i4", 7: "<i8"}
MOST_CONSTANT_BYTES = 2**12


class Signature(NamedTuple):
    """An ONNX model's inputs, outputs and constants. The shapes omit the batch dimension."""

    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    constants: dict[str, list[int]]  # constant outputs whose values are in this file


def _shapes(values: Any) -> dict[str, Shape]:
    return {value.name: tuple(size.value for size in value.type.tensor.shape.sizes[1:]) for value in values}


def _numbers(tensor: Any) -> list[int]:
    """Return a tensor's values as integers, or [] if its raw data is too large or its type is unsupported."""
    if len(tensor.raw) > MOST_CONSTANT_BYTES or tensor.kind not in _NUMBER_TYPES:
        return []
    raw = np.frombuffer(tensor.raw, _NUMBER_TYPES[tensor.kind]).tolist()
    return [int(number) for number in (*raw, *tensor.floats, *tensor.integers)]


def read_signature(content: bytes) -> Signature:
    """Parse the bytes of an ONNX model; raise `InputError` if they are damaged."""
    try:
        graph = _Model.FromString(content).graph
        tensors = {tensor.name: tensor for tensor in graph.initializers}
        for node in graph.nodes:  # ONNX sorts nodes topologically
            if node.operator == "Constant":
                tensors[node.outputs[0]] = node.attributes[0].tensor
            elif node.operator == "Identity" and node.inputs[0] in tensors:
                tensors[node.outputs[0]] = tensors[node.inputs[0]]
        constants = {output.name: _numbers(tensors[output.name]) for output in graph.outputs if output.name in tensors}
    except (DecodeError, IndexError, ValueError, OverflowError, RecursionError):
        raise InputError("it cannot be read as an ONNX model: it is cut short, or another kind of file") from None
    return Signature(_shapes(graph.inputs), _shapes(graph.outputs), constants)


MAX_MEGABYTES = 1024
# Whichever of observations, continuous, branches and goals are known. `guesses` maps uncertain ones to the reason.
ModelShapes = dict[str, Any]
_OBSERVATION = re.compile(r"obs_\d+|vector_observation|visual_observation_\d+")  # the last two until release 16
_SIZES = ("continuous_action_output_shape", "discrete_action_output_shape", "version_number")


def _channel_first(shape: Shape, layout: str | None) -> Shape:
    """Return an image shape as (channels, height, width), guessing the layout if it is None. Others pass through."""
    if len(shape) != 3:
        return shape
    first, middle, last = shape
    looks_channel_last = last < first and middle != last and (last <= 4 or first == middle)
    return (last, first, middle) if layout == "hwc" or (layout is None and looks_channel_last) else shape


def shapes_in_model(path: Path, image_layout: str | None = None) -> ModelShapes:
    """Return the shapes in an exported model; raise if ML-Agents did not export it."""
    with prefix_errors(path):
        content = read_limited(path, MAX_MEGABYTES)
        inputs, outputs, constants = read_signature(content)
        sent = [shape for name, shape in inputs.items() if _OBSERVATION.fullmatch(str(name)) and 0 not in shape]
        continuous, branches, version = (constants.get(name, []) for name in _SIZES)
        continuous = continuous or list(outputs.get("continuous_actions", ()))
        has_branches = "discrete_actions" in outputs
        if not sent or not (continuous or has_branches):
            raise InputError("it is not a model that ML-Agents exported")
    observations = [_channel_first(shape, image_layout) for shape in sent]
    shapes: ModelShapes = {
        "observations": observations,
        "continuous": sum(continuous),
        "has_goals": b"hypernet" in content,
    }
    if not has_branches or (branches and version >= [3]):  # older models have only the sum of the branches
        shapes["branches"] = branches
    elif outputs["discrete_actions"] == (1,) and "action_masks" in inputs:
        shapes["branches"] = list(inputs["action_masks"])
    return shapes


def shapes_in_checkpoint(path: Path) -> ModelShapes:
    """Infer the shapes from a checkpoint's policy weights.

    Image shapes cannot be inferred. Without a normalizer, only the total size of the vector observations is known.
    """
    policy = read_checkpoint(path).get("Policy")
    tensors = policy if isinstance(policy, dict) else {}

    def sizes(pattern: str, axis: int = -1) -> list[int]:
        matching = [tensor for name, tensor in tensors.items() if re.search(pattern, str(name))]
        return [tensor.shape[axis] for tensor in matching if np.ndim(tensor)]

    shapes: ModelShapes = {"continuous": sum(sizes(r"\.mu\.bias$")), "branches": sizes(r"\.branches\.\d+\.bias$")}
    if not any(shapes.values()):
        raise InputError(f"{path}: it holds no policy of ML-Agents")
    if not sizes(r"processors\.\d+\..*weight$|\.rsa\."):
        vectors = sizes(r"body\.processors\.\d+\.normalizer\.running_mean$")
        if not vectors and (vectors := sizes(r"(_body_endoder|linear_encoder)\.(seq_)?layers\.0\.weight$")):
            shapes["guesses"] = {"observations": "the checkpoint tells only their total size"}
        shapes |= {"observations": [(size,) for size in vectors]} if vectors else {}
    return shapes | {"goal_size": sum(sizes(r"hypernet\.0\.weight$"))}


def is_complete(shapes: ModelShapes) -> bool:
    return {"observations", "continuous", "branches"} <= shapes.keys()


def shapes_in_run(run: Path, behavior: str, notes: list[str], image_layout: str | None = None) -> ModelShapes:
    """Return the shapes that a behaviour's model and checkpoint reveal. Add a note for each unreadable file."""
    shapes: ModelShapes = {}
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


def guess_notes(shapes: ModelShapes) -> dict[str, str]:
    """Return a warning for each guessed shape, by the shape's name."""
    return {name: f"The {name} are a guess: {reason}." for name, reason in shapes.get("guesses", {}).items()}
