"""Reader for a `results/<run-id>` folder: where it is, which files it has, and the shapes that they reveal.

A behaviour's observation and action shapes come from its ONNX model, or else from its checkpoint.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sacnb.core import (
    InputError,
    NamedValues,
    PathLike,
    Shape,
    prefix_errors,
    read_checkpoint,
    read_limited,
    starting_point,
    user_path,
)
from sacnb.train.record import CHECKPOINT

from .config import Behavior
from .events import PATTERN, logged_settings, message_type

CONFIG = "configuration.yaml"
SKIPPED = (".", "__MACOSX")
# Limits of the search for runs: its depth, and the folders on one level.
MAX_LEVELS = 8
MAX_FOLDERS = 5000
LATEST_RUNS = 10  # how many runs a listing names
# READ_FILES matches every file of a run that sacnb reads, by its path with forward slashes. Browser code uses it too.
_NAMES = r"configuration\.yaml|(timers|training_status|sacnb)\.json|checkpoint\.pt|events\.out\.tfevents\.[^/]*"
READ_FILES = rf"(^|/)({_NAMES}|[^/.][^/]*\.onnx)$"

_Model = message_type(
    "Model",
    """
    Model:       Graph graph = 7
    Graph:       Node[] nodes = 1, Tensor[] initializers = 5, Value[] inputs = 11, Value[] outputs = 12
    Node:        string[] inputs = 1, string[] outputs = 2, string operator = 4, Attribute[] attributes = 5
    Attribute:   Tensor tensor = 5
    Tensor:      int32 kind = 2, float[] floats = 4, int64[] integers = 7, string name = 8, bytes raw = 9
    Value:       string name = 1, Type type = 2
    Type:        TensorType tensor = 1
    TensorType:  Shape shape = 2
    Shape:       Size[] sizes = 1
    Size:        int64 value = 1
    """,
)
_NUMBER_TYPES = {1: "<f4", 6: "<i4", 7: "<i8"}
MAX_CONSTANT_BYTES = 2**12
MAX_MEGABYTES = 1024
# Whichever of observations, continuous, branches and goals are known. `guesses` maps uncertain ones to a warning.
ModelShapes = NamedValues
_OBSERVATION = re.compile(r"obs_\d+|vector_observation|visual_observation_\d+")  # the last two until release 16
_SIZES = ("continuous_action_output_shape", "discrete_action_output_shape", "version_number")


def _subfolders(folder: Path) -> list[Path]:
    """Return the sorted subfolders, without hidden ones, or [] if access is denied."""
    with suppress(PermissionError):  # every Windows home folder contains unreadable folders
        return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith(SKIPPED))
    return []


def _holds_a_behavior(folder: Path) -> bool:
    """Return whether the folder has a checkpoint or a TensorBoard file, as a behaviour's folder does."""
    return (folder / CHECKPOINT).is_file() or any(folder.glob(PATTERN))


def is_run(folder: Path) -> bool:
    written = (folder / CONFIG).is_file() or (folder / "run_logs/timers.json").is_file()
    return written or any(map(_holds_a_behavior, _subfolders(folder)))


def _changed_at(run: Path) -> float:
    return max(path.stat().st_mtime for path in (run, run / CONFIG) if path.exists())


def runs_in(path: PathLike) -> list[Path]:
    """Return the run at `path`, else the run that contains `path`, else the nearest runs below it, latest first."""
    folder = user_path(path)
    if folder.suffix.lower() == ".zip" and folder.is_file():
        raise InputError(f"{path}: unpack it and give the folder, or upload it in notebook 02")
    if not folder.is_dir():
        raise InputError(f"{path}: not a folder{starting_point(path)}; a run is a results/<run-id> folder")
    with prefix_errors(path):
        if is_run(folder):
            return [folder]
        if folder.name == "run_logs" or _holds_a_behavior(folder):
            return [folder.resolve().parent]
        level = _subfolders(folder / "results" if (folder / "results").is_dir() else folder)
        for _ in range(MAX_LEVELS):
            if runs := list(filter(is_run, level)):
                return sorted(runs, key=_changed_at, reverse=True)
            level = [inner for parent in level for inner in _subfolders(parent)]
            if len(level) > MAX_FOLDERS:
                break
    return []


def run_names(runs: list[Path]) -> dict[str, Path]:
    """Return the runs by their path relative to their common parent."""
    shared = os.path.commonpath([run.parent for run in runs]) if runs else ""
    return {run.relative_to(shared).as_posix(): run for run in runs}


def run_folder(path: PathLike) -> Path:
    """Return the one run at or near `path`; raise if there is none, or several."""
    if len(runs := runs_in(path)) == 1:
        return runs[0]
    if not runs:
        raise InputError(f"{path}: the folder holds no run: no {CONFIG}, timers.json, checkpoint or TensorBoard file")
    latest = ", ".join(list(run_names(runs))[:LATEST_RUNS])
    raise InputError(f"{path}: it holds {len(runs):,} runs; give one of them. The latest are {latest}")


def never_connected(run: Path) -> bool:
    """Return whether the timers show that the trainer started but never stepped the environment."""
    with suppress(OSError, InputError):
        timers = read_limited(run / "run_logs/timers.json", 1)
        return b"start_learning" in timers and b"env_step" not in timers
    return False


def config_of(run: Path) -> Path | None:
    """Return the path for `read_config`: configuration.yaml, else the run folder if it logged settings, else None."""
    return run / CONFIG if (run / CONFIG).exists() else run if logged_settings(run) else None


def model_of(run: Path, behavior: str) -> Path | None:
    """Return the behaviour's final ONNX model, else its latest one, else None."""
    if (final := run / f"{behavior}.onnx").is_file():
        return final
    files = (run / behavior).glob("[!.]*.onnx")
    by_step = {int(found[1]): file for file in files if (found := re.search(r"-(\d+)$", file.stem))}
    return by_step[max(by_step)] if by_step else None


def trained_in(run: Path, behaviors: dict[str, Behavior]) -> dict[str, Behavior]:
    """Return the behaviours that have files in the run, or all of them if none has.

    One config often serves several scenes, so it may name behaviours that the run never trained.
    """
    return {
        name: behavior for name, behavior in behaviors.items() if (run / name).is_dir() or model_of(run, name)
    } or behaviors


def _shapes(values: Any) -> dict[str, Shape]:
    """Return the shapes of a model's inputs or outputs, without the batch dimension."""
    return {value.name: tuple(size.value for size in value.type.tensor.shape.sizes[1:]) for value in values}


def _numbers(tensor: Any) -> list[int]:
    """Return a tensor's values as integers, or [] if its raw data is too large or its type is unsupported."""
    if len(tensor.raw) > MAX_CONSTANT_BYTES or tensor.kind not in _NUMBER_TYPES:
        return []
    raw = np.frombuffer(tensor.raw, _NUMBER_TYPES[tensor.kind]).tolist()
    return [int(number) for number in (*raw, *tensor.floats, *tensor.integers)]


def _read_graph(content: bytes) -> tuple[Any, list[list[int]]]:
    """Return an ONNX model's graph, and the values of the constants in _SIZES. No weights are needed."""
    try:
        graph = _Model.FromString(content).graph
        tensors = {tensor.name: tensor for tensor in graph.initializers}
        for node in graph.nodes:  # ONNX sorts nodes topologically
            if node.operator == "Constant":
                tensors[node.outputs[0]] = node.attributes[0].tensor
            elif node.operator == "Identity" and node.inputs[0] in tensors:
                tensors[node.outputs[0]] = tensors[node.inputs[0]]
        return graph, [_numbers(tensors[name]) if name in tensors else [] for name in _SIZES]
    except (DecodeError, IndexError, ValueError, OverflowError, RecursionError):
        raise InputError("it cannot be read as an ONNX model: it is cut short, or another kind of file") from None


def _channel_first(shape: Shape, layout: str | None) -> Shape:
    """Return an image shape as (channels, height, width), guessing the layout if it is None. Others pass through."""
    if len(shape) != 3:
        return shape
    first, middle, last = shape
    looks_channel_last = last < first and middle != last and (last <= 4 or first == middle)
    return (last, first, middle) if layout == "hwc" or (layout is None and looks_channel_last) else shape


def shapes_in_model(path: Path, image_layout: str | None) -> ModelShapes:
    """Return the shapes in an exported model; raise if ML-Agents did not export it."""
    with prefix_errors(path):
        content = read_limited(path, MAX_MEGABYTES)
        graph, (continuous, branches, version) = _read_graph(content)
        inputs = _shapes(graph.inputs)
        outputs = _shapes(graph.outputs)
        sent = [shape for name, shape in inputs.items() if _OBSERVATION.fullmatch(str(name)) and 0 not in shape]
        continuous = continuous or list(outputs.get("continuous_actions", ()))
        has_branches = "discrete_actions" in outputs
        if not sent or not (continuous or has_branches):
            raise InputError("it is not a model that ML-Agents exported")
    shapes = {
        "observations": [_channel_first(shape, image_layout) for shape in sent],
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

    def sizes(pattern: str) -> list[int]:
        return [
            tensor.shape[-1] for name, tensor in tensors.items() if re.search(pattern, str(name)) and np.ndim(tensor)
        ]

    shapes = {"continuous": sum(sizes(r"\.mu\.bias$")), "branches": sizes(r"\.branches\.\d+\.bias$")}
    if not any(shapes.values()):
        raise InputError(f"{path}: it holds no policy of ML-Agents")
    if not sizes(r"processors\.\d+\..*weight$|\.rsa\."):
        vectors = sizes(r"body\.processors\.\d+\.normalizer\.running_mean$")
        if not vectors and (vectors := sizes(r"(_body_endoder|linear_encoder)\.(seq_)?layers\.0\.weight$")):
            shapes["guesses"] = {
                "observations": "The observations are a guess: the checkpoint tells only their total size."
            }
        if vectors:
            shapes["observations"] = [(size,) for size in vectors]
    return shapes | {"goal_size": sum(sizes(r"hypernet\.0\.weight$"))}


def shapes_in_run(run: Path, behavior: str, notes: list[str], image_layout: str | None) -> ModelShapes:
    """Return the shapes that a behaviour's model and checkpoint reveal. Add a note for each unreadable file."""
    shapes = {}
    try:
        if model := model_of(run, behavior):
            shapes = shapes_in_model(model, image_layout)
    except InputError as error:
        notes.append(str(error))
    checkpoint = run / behavior / CHECKPOINT
    try:
        if (shapes.pop("has_goals", False) or "branches" not in shapes) and checkpoint.is_file():
            saved = shapes_in_checkpoint(checkpoint)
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
            guess = "The goals are a guess: several observations have the goals' size."
            shapes.setdefault("guesses", {})["goals"] = guess
    return shapes
