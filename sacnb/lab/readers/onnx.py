"""The few fields of ONNX's protobuf schema that tell a model's shapes.

The `onnx` package has all of them, but needs a newer protobuf than mlagents-envs allows.
"""

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto as Field, FileDescriptorProto

PACKAGE = "sacnb_onnx"


def _field(name: str, number: int, kind: int | str, repeated: bool = False) -> Field:
    """Describe a field. `kind` is a scalar type, or the name of a message."""
    label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
    if isinstance(kind, str):
        return Field(name=name, number=number, label=label, type=Field.TYPE_MESSAGE, type_name=f".{PACKAGE}.{kind}")
    return Field(name=name, number=number, label=label, type=kind)


_MESSAGES = {
    "Model": [_field("graph", 7, "Graph")],
    "Graph": [
        _field("nodes", 1, "Node", repeated=True),
        _field("initializers", 5, "Tensor", repeated=True),
        _field("inputs", 11, "Value", repeated=True),
        _field("outputs", 12, "Value", repeated=True),
    ],
    "Node": [
        _field("inputs", 1, Field.TYPE_STRING, repeated=True),
        _field("outputs", 2, Field.TYPE_STRING, repeated=True),
        _field("operator", 4, Field.TYPE_STRING),
        _field("attributes", 5, "Attribute", repeated=True),
    ],
    "Attribute": [_field("tensor", 5, "Tensor")],
    "Tensor": [
        _field("kind", 2, Field.TYPE_INT32),
        _field("floats", 4, Field.TYPE_FLOAT, repeated=True),
        _field("integers", 7, Field.TYPE_INT64, repeated=True),
        _field("name", 8, Field.TYPE_STRING),
        _field("raw", 9, Field.TYPE_BYTES),
    ],
    "Value": [_field("name", 1, Field.TYPE_STRING), _field("type", 2, "Type")],
    "Type": [_field("tensor", 1, "TensorType")],
    "TensorType": [_field("shape", 2, "Shape")],
    "Shape": [_field("sizes", 1, "Size", repeated=True)],
    "Size": [_field("value", 1, Field.TYPE_INT64)],
}
_FILE = FileDescriptorProto(
    name=f"{PACKAGE}.proto",
    package=PACKAGE,
    message_type=[DescriptorProto(name=name, field=fields) for name, fields in _MESSAGES.items()],
)
Model = message_factory.GetMessages([_FILE])[f"{PACKAGE}.Model"]
