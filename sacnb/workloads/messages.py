"""Protobuf messages of other programs, declared with only the fields that sacnb reads."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

Field = descriptor_pb2.FieldDescriptorProto
Schema = Mapping[str, Mapping[str, tuple[int, str]]]  # by message and field: its number, and its type


def message_types(package: str, schema: Schema) -> dict[str, Any]:
    """A type is a scalar's name or another message's, and `[]` after it makes a list."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            label = Field.LABEL_OPTIONAL if kind == declared else Field.LABEL_REPEATED
            if kind in schema:
                message.field.add(
                    name=field, number=number, label=label, type=Field.TYPE_MESSAGE, type_name=f".{package}.{kind}"
                )
            else:
                message.field.add(name=field, number=number, label=label, type=Field.Type.Value(f"TYPE_{kind.upper()}"))
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{package}.{name}"] for name in schema}
