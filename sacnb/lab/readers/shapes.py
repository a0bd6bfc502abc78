"""Read a behaviour's observation and action shapes from its ONNX model, or else from its checkpoint."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sacnb.core.aliases import NamedTexts, NamedValues, Shape
from sacnb.core.errors import InputError
from sacnb.core.files import prefix_errors, read_checkpoint, read_limited
from sacnb.unity.record import CHECKPOINT

from .history import History
from .onnx import Model
from .run_folder import model_of

_NUMBER_TYPES = {1: "<f4", 6: "<i4", 7: "<i8"}
MAX_CONSTANT_BYTES = 2**12
MAX_MEGABYTES = 1024
SHAPES = ("observations", "continuous", "branches", "goals")
_OBSERVATION = re.compile(r"obs_\d+|vector_observation|visual_observation_\d+")  # the last two until release 16
_SIZES = ("continuous_action_output_shape", "discrete_action_output_shape", "version_number")


@dataclass
class ModelShapes:
    """What a run's files tell of a behaviour's shapes. A shape that they do not tell is None."""

    observations: list[Shape] | None = None
    continuous: int | None = None
    branches: list[int] | None = None
    goals: list[int] | None = None
    guesses: NamedTexts = field(default_factory=dict)  # a warning for each uncertain shape, by its name
    has_goals: bool = False
    goal_size: int = 0  # the total size of the goal signals, which only a checkpoint tells

    @property
    def known(self) -> NamedValues:
        """The shapes that are told, as arguments of `Workload`."""
        shapes = {name: getattr(self, name) for name in SHAPES}
        return {name: shape for name, shape in shapes.items() if shape is not None}

    @property
    def has_only_total(self) -> bool:
        """Whether only the total size of the observations is certain."""
        return "observations" in self.guesses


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
        graph = Model.FromString(content).graph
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
    observations = [_channel_first(shape, image_layout) for shape in sent]
    shapes = ModelShapes(observations, sum(continuous), has_goals=b"hypernet" in content)
    if not has_branches or (branches and version >= [3]):  # older models have only the sum of the branches
        shapes.branches = branches
    elif outputs["discrete_actions"] == (1,) and "action_masks" in inputs:
        shapes.branches = list(inputs["action_masks"])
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

    shapes = ModelShapes(continuous=sum(sizes(r"\.mu\.bias$")), branches=sizes(r"\.branches\.\d+\.bias$"))
    if not (shapes.continuous or shapes.branches):
        raise InputError(f"{path}: it holds no policy of ML-Agents")
    shapes.goal_size = sum(sizes(r"hypernet\.0\.weight$"))
    if sizes(r"processors\.\d+\..*weight$|\.rsa\."):  # it has images or entities
        return shapes
    vectors = sizes(r"body\.processors\.\d+\.normalizer\.running_mean$")
    if not vectors and (vectors := sizes(r"(_body_endoder|linear_encoder)\.(seq_)?layers\.0\.weight$")):
        shapes.guesses["observations"] = "The observations are a guess: the checkpoint tells only their total size."
    shapes.observations = [(size,) for size in vectors] or None
    return shapes


def _find_goals(shapes: ModelShapes, behavior: str, notes: list[str]) -> None:
    """Take the last observation that has the goals' size for the goal signal."""
    fitting = [index for index, shape in enumerate(shapes.observations or ()) if shape == (shapes.goal_size,)]
    shapes.goals = fitting[-1:]
    if not fitting:
        notes.append(f"{behavior} has goal signals: say which observations they are (--goals).")
    elif fitting[1:]:
        shapes.guesses["goals"] = "The goals are a guess: several observations have the goals' size."


def shapes_in_run(
    run: Path, history: History, behavior: str, notes: list[str], image_layout: str | None
) -> ModelShapes:
    """Return the shapes that a behaviour's model and checkpoint reveal. Add a note for each unreadable file."""
    shapes = ModelShapes()
    try:
        if model := model_of(run, behavior):
            shapes = shapes_in_model(model, image_layout)
    except InputError as error:
        notes.append(str(error))
    checkpoint = run / behavior / CHECKPOINT
    try:
        if (shapes.has_goals or shapes.branches is None) and checkpoint.is_file():
            saved = shapes_in_checkpoint(checkpoint)
            guesses = {} if shapes.observations else saved.guesses
            shapes = replace(saved, **shapes.known, guesses=guesses)
    except InputError as error:
        notes.append(str(error))
    if shapes.known and (history.has_leftovers or not history.has_saved(behavior)):
        guess = "The shapes are a guess: they come from a model of the earlier run that --force replaced."
        shapes.guesses["continuous"] = guess
    if shapes.goal_size:
        _find_goals(shapes, behavior, notes)
    return shapes
