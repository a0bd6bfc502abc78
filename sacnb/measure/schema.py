"""Parsed JSON to dataclasses, checked against their annotations."""

import dataclasses
import types
from typing import Any, get_args, get_origin, get_type_hints

from sacnb.errors import InputError

LARGEST_NUMBER = 1e30


def structured(kind: Any, value: Any, place: str) -> Any:
    """Keys that `kind` does not have are left out."""
    origin, members = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and type(None) in members):
        return value
    if origin is types.UnionType:
        return structured(members[0], value, place)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind).items()
        values = {name: structured(hint, value[name], f"{place}: {name}") for name, hint in hints if name in value}
        for field in dataclasses.fields(kind):
            if field.name not in values and field.default is field.default_factory:
                raise InputError(f"{place} lacks {field.name}")
        return kind(**values)
    if origin is list and isinstance(value, list | tuple):
        return [structured(members[0], item, place) for item in value]
    if origin is tuple and isinstance(value, list | tuple) and len(value) == len(members):
        return tuple(structured(member, item, place) for member, item in zip(members, value, strict=True))
    if origin is dict and isinstance(value, dict):
        if members[0] is int:  # JSON has only text keys
            value = {int(key) if str(key).isdecimal() and len(str(key)) < 19 else key: v for key, v in value.items()}
        return {structured(members[0], k, place): structured(members[1], v, place) for k, v in value.items()}
    if kind is float and type(value) in (int, float) and abs(value) < LARGEST_NUMBER:
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise InputError(f"{place} holds {repr(value)[:40]} where it needs a {getattr(origin or kind, '__name__', kind)}")
