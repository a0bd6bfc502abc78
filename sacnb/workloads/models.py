"""A behaviour's observations and actions, from its exported model or else from its checkpoint."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from sacnb.errors import InputError
from sacnb.files import blaming, read_limited
from sacnb.workloads.checkpoint_file import read_checkpoint
from sacnb.workloads.run_folder import CHECKPOINT, model_of
from sacnb.workloads.workload import Shape

MAX_MEGABYTES = 1024
MOST_INPUT_VALUES = 10**8
Shapes = dict[str, Any]  # those of a workload's observations, continuous, branches and goals that are known
_OBSERVATION = re.compile(r"obs_\d+|vector_observation|visual_observation_\d+")  # the last two until release 16
_SIZES = ("continuous_action_output_shape", "discrete_action_output_shape", "version_number")


def _channel_first(shape: Shape, layout: str | None) -> Shape:
    if len(shape) != 3:
        return shape
    first, middle, last = shape
    looks_channel_last = last < first and middle != last and (last <= 4 or first == middle)
    return (last, first, middle) if layout == "hwc" or (layout is None and looks_channel_last) else shape


def _run_once(content: bytes) -> tuple[dict[str, Shape], dict[str, np.ndarray]]:
    """The inputs' shapes without the batch, and the constant outputs that hold the actions' sizes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    inputs = {each.name: tuple(map(int, each.shape[1:])) for each in session.get_inputs()}
    if sum(np.prod(shape, dtype=float) for shape in inputs.values()) > MOST_INPUT_VALUES:
        raise ValueError(f"its inputs have more than {MOST_INPUT_VALUES:,} values")
    names = [each.name for each in session.get_outputs() if each.name in _SIZES]
    given = {name: np.ones((1, *shape), np.float32) for name, shape in inputs.items()}
    return inputs, dict(zip(names, session.run(names, given), strict=False))


def shapes_in_model(path: Path, image_layout: str | None = None) -> Shapes:
    with blaming(path):
        content = read_limited(path, MAX_MEGABYTES)
        try:
            inputs, sizes = _run_once(content)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise InputError(f"it cannot be read as an ONNX model ({str(error).strip()[-120:]})") from None
        observations = [
            _channel_first(shape, image_layout) for name, shape in inputs.items() if _OBSERVATION.fullmatch(name)
        ]
        continuous, branches, version = (sizes.get(name, np.zeros(0)).ravel().astype(int).tolist() for name in _SIZES)
        if not observations or not (continuous or branches):
            raise InputError("it is not a model that ML-Agents exported")
    shapes: Shapes = {
        "observations": [shape for shape in observations if 0 not in shape],
        "continuous": sum(continuous),
    }
    has_only_their_sum = branches and version < [3]
    return shapes if has_only_their_sum else shapes | {"branches": branches}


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
        vectors = vectors or sizes(r"(_body_endoder|linear_encoder)\.(seq_)?layers\.0\.weight$")
        shapes |= {"observations": [(size,) for size in vectors]} if vectors else {}
    return shapes | {"goal_size": sum(sizes(r"hypernet\.0\.weight$"))}


def is_complete(shapes: Shapes) -> bool:
    return {"observations", "continuous", "branches"} <= shapes.keys()


def shapes_in_run(run: Path, behavior: str, notes: list[str], image_layout: str | None = None) -> Shapes:
    """As much as the files tell. One that cannot be read costs a note."""
    shapes: Shapes = {}
    has_goals = False
    try:
        if model := model_of(run, behavior):
            shapes, has_goals = shapes_in_model(model, image_layout), b"hypernet" in model.read_bytes()
    except InputError as error:
        notes.append(str(error))
    try:
        if (has_goals or not is_complete(shapes)) and (run / behavior / CHECKPOINT).is_file():
            shapes = shapes_in_checkpoint(run / behavior / CHECKPOINT) | shapes
    except InputError as error:
        notes.append(str(error))
    if goal_size := shapes.pop("goal_size", 0):
        shapes["goals"] = [
            index for index, shape in enumerate(shapes.get("observations", ())) if shape == (goal_size,)
        ][-1:]
        notes += [] if shapes["goals"] else [f"{behavior} has goal signals: say which observations they are (--goals)."]
    return shapes
