"""Read and write Unity's messages directly in protobuf's wire format.

`outline` locates the parts of a step message, and raises `UnusualError` for any layout but the usual one, so that
callers fall back to protobuf. `ActionWriter` and `step_reply` encode the reply.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from mlagents_envs.base_env import ActionSpec, ActionTuple

ByteRange = tuple[int, int]
OK_HEADER = b"\x0a\x03\x08\xc8\x01"  # status 200
LONGEST_SIZE = 4  # bytes; it allows 256 MB


class UnusualError(Exception):
    """A message that the fast path cannot decode. It may still be valid protobuf."""


class Outline(NamedTuple):
    """The parts of a step message."""

    agents: dict[str, ByteRange]  # the position of each behaviour's agent list; empty lists are omitted
    side_channel: bytes


def varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def field_start(number: int, size: int) -> bytes:
    """Encode the tag and length of a length-delimited field: bytes, a string, a message or packed numbers."""
    return bytes([number << 3 | 2]) + varint(size)


def field(number: int, content: bytes) -> bytes:
    return field_start(number, len(content)) + content


def fields(data: bytes, start: int, end: int) -> list[tuple[int, int, int]]:
    """Return (number, start, end) for each field; raise `UnusualError` unless all are length-delimited."""
    found = []
    while start < end:
        tag = data[start]
        size = 0
        if tag & 0x87 != 2:
            raise UnusualError
        for place, digit in enumerate(data[start + 1 : start + 1 + LONGEST_SIZE]):
            size |= (digit & 0x7F) << 7 * place
            if digit < 0x80:
                break
        else:
            raise UnusualError
        first = start + place + 2
        start = first + size
        found.append((tag >> 3, first, start))
    if start > end:
        raise UnusualError
    return found


def _inside(data: bytes, start: int, end: int, number: int) -> ByteRange:
    """Return the byte range of field `number`; raise `UnusualError` unless it is the message's only field."""
    found = fields(data, start, end)
    if len(found) != 1 or found[0][0] != number:
        raise UnusualError
    return found[0][1:]


def _behavior(data: bytes, start: int, end: int) -> tuple[str, ByteRange]:
    """Return the behaviour's name and the byte range of its agent list, from one `agentInfos` map entry."""
    match fields(data, start, end):
        case [(1, name_start, name_end), (2, first, last)]:
            try:
                return data[name_start:name_end].decode(), (first, last)
            except UnicodeDecodeError:
                pass
    raise UnusualError


def outline(data: bytes) -> Outline:
    """Locate the parts of a `UnityMessageProto` that contains one step and announces no new behaviour."""
    if not data.startswith(OK_HEADER):
        raise UnusualError
    unity_output = _inside(data, len(OK_HEADER), len(data), 2)
    agents = {}
    side_channel = b""
    for number, start, end in fields(data, *_inside(data, *unity_output, 1)):
        if number == 3:
            side_channel = data[start:end]
        elif number == 2:
            name, span = _behavior(data, start, end)
            if name in agents:
                raise UnusualError
            agents[name] = span
        else:
            raise UnusualError
    return Outline({name: (start, end) for name, (start, end) in agents.items() if start < end}, side_channel)


MOST_CHOICES = 128  # in a branch, so that a choice takes one byte and every record has the same size
# Field numbers in `AgentActionProto`. The first has both kinds of action as floats, for older Unity versions.
OLD_ACTIONS = 1
CONTINUOUS_ACTIONS = 6
DISCRETE_ACTIONS = 7


class ActionWriter:
    """The encoder for one behaviour's actions, which fills in copies of a blank record."""

    def __init__(self, name: str, spec: ActionSpec) -> None:
        self._name = field(1, name.encode())
        self.is_able = max(spec.discrete_branches, default=0) <= MOST_CHOICES
        continuous = spec.continuous_size
        discrete = spec.discrete_size
        sizes = {
            OLD_ACTIONS: 4 * (continuous + discrete),
            CONTINUOUS_ACTIONS: 4 * continuous,
            DISCRETE_ACTIONS: discrete,
        }
        content = b""
        starts = {}
        for number, size in sizes.items():
            if size:
                content += field(number, bytes(size))
            starts[number] = len(content) - size
        self._blank = field(1, content)
        inside = len(field_start(1, len(content)))
        parts = {
            "old_continuous": ("<f4", continuous, starts[OLD_ACTIONS]),
            "old_discrete": ("<f4", discrete, starts[OLD_ACTIONS] + 4 * continuous),
            "continuous": ("<f4", continuous, starts[CONTINUOUS_ACTIONS]),
            "discrete": ("u1", discrete, starts[DISCRETE_ACTIONS]),
        }
        self._layout = np.dtype(
            {
                "names": list(parts),
                "formats": [(kind, (count,)) for kind, count, _ in parts.values()],
                "offsets": [inside + start for _, _, start in parts.values()],
                "itemsize": len(self._blank),
            }
        )

    def write(self, actions: ActionTuple) -> bytes:
        """Return the behaviour's entry for `step_reply`."""
        content = bytearray(self._blank * len(actions.continuous))
        records = np.frombuffer(content, self._layout)
        if actions.continuous.size:
            records["old_continuous"] = records["continuous"] = actions.continuous
        if actions.discrete.size:
            records["old_discrete"] = records["discrete"] = actions.discrete
        return field(1, self._name + field(2, bytes(content)))


def step_reply(entries: Iterable[bytes], side_channel: bytes) -> bytes:
    """Assemble the reply to a step from the behaviours' entries and the side-channel data."""
    rl_input = b"".join(entries)
    if side_channel:
        rl_input += field(5, side_channel)
    return OK_HEADER + field(3, field(1, rl_input))
