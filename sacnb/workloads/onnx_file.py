"""An ONNX model's inputs, outputs and constants. Its weights may lie in a second file, which is not read."""

from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from sacnb.errors import InputError
from sacnb.workloads.messages import message_types
from sacnb.workloads.workload import Shape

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
    """The shapes are without the batch."""

    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    constants: dict[str, list[int]]  # the outputs that never change, if the file itself holds them


def _shapes(values: Any) -> dict[str, Shape]:
    return {value.name: tuple(size.value for size in value.type.tensor.shape.sizes[1:]) for value in values}


def _numbers(tensor: Any) -> list[int]:
    if len(tensor.raw) > MOST_CONSTANT_BYTES or tensor.kind not in _NUMBER_TYPES:
        return []
    raw = np.frombuffer(tensor.raw, _NUMBER_TYPES[tensor.kind]).tolist()
    return [int(number) for number in (*raw, *tensor.floats, *tensor.integers)]


def read_signature(content: bytes) -> Signature:
    try:
        graph = _Model.FromString(content).graph
        tensors = {tensor.name: tensor for tensor in graph.initializers}
        for node in graph.nodes:  # they are in the order of their use
            if node.operator == "Constant":
                tensors[node.outputs[0]] = node.attributes[0].tensor
            elif node.operator == "Identity" and node.inputs[0] in tensors:
                tensors[node.outputs[0]] = tensors[node.inputs[0]]
        constants = {each.name: _numbers(tensors[each.name]) for each in graph.outputs if each.name in tensors}
    except (DecodeError, IndexError, ValueError, OverflowError, RecursionError):
        raise InputError("it cannot be read as an ONNX model: it is cut short, or another kind of file") from None
    return Signature(_shapes(graph.inputs), _shapes(graph.outputs), constants)
