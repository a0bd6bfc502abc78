"""Read and write Unity's messages directly in protobuf's wire format.

`outline` locates the parts of a step message, and raises `UnusualError` for any layout but the usual one, so that
callers fall back to protobuf. `ActionWriter` and `step_reply` encode the reply.
"""

from collections.abc import Iterable

import numpy as np
from mlagents_envs.base_env import ActionSpec, ActionTuple

ByteRange = tuple[int, int]
OK_HEADER = b"\x0a\x03\x08\xc8\x01"  # status 200
LONGEST_SIZE = 4  # bytes; it allows 256 MB
MAX_CHOICES = 128  # in a branch, so that a choice takes one byte and every record has the same size
# Field numbers in `AgentActionProto`. The first has both kinds of action as floats, for older Unity versions.
OLD_ACTIONS = 1
CONTINUOUS_ACTIONS = 6
DISCRETE_ACTIONS = 7


class UnusualError(Exception):
    """A message that the fast path cannot decode. It may still be valid protobuf."""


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


def _only_field(data: bytes, start: int, end: int, number: int) -> ByteRange:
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


def outline(data: bytes) -> tuple[dict[str, ByteRange], bytes]:
    """Split a `UnityMessageProto` that contains one step and announces no new behaviour.

    Return the position of each behaviour's agent list, which may be empty, and the side-channel data.
    """
    if not data.startswith(OK_HEADER):
        raise UnusualError
    unity_output = _only_field(data, len(OK_HEADER), len(data), 2)
    agents = {}
    side_channel = b""
    for number, start, end in fields(data, *_only_field(data, *unity_output, 1)):
        if number == 3:
            side_channel = data[start:end]
            continue
        name, span = _behavior(data, start, end)
        if number != 2 or name in agents:
            raise UnusualError
        agents[name] = span
    return agents, side_channel


def _zeros(number: int, size: int) -> bytes:
    """Encode a field of `size` zero bytes. Protobuf omits an empty field."""
    return field(number, bytes(size)) if size else b""


class ActionWriter:
    """The encoder for one behaviour's actions, which fills in copies of a blank record."""

    def __init__(self, name: str, spec: ActionSpec) -> None:
        self._name = field(1, name.encode())
        self.is_able = max(spec.discrete_branches, default=0) <= MAX_CHOICES
        continuous = spec.continuous_size
        discrete = spec.discrete_size
        old_size = 4 * (continuous + discrete)
        floats = _zeros(CONTINUOUS_ACTIONS, 4 * continuous)
        choices = _zeros(DISCRETE_ACTIONS, discrete)
        self._blank = field(1, _zeros(OLD_ACTIONS, old_size) + floats + choices)
        # A field ends with its values, so their offsets are counted back from the end of the record.
        end = len(self._blank)
        floats_end = end - len(choices)
        old_end = floats_end - len(floats)
        self._layout = np.dtype(  # type: ignore[call-overload]
            {
                "old_continuous": (f"({continuous},)<f4", old_end - old_size),
                "old_discrete": (f"({discrete},)<f4", old_end - 4 * discrete),
                "continuous": (f"({continuous},)<f4", floats_end - 4 * continuous),
                "discrete": (f"({discrete},)u1", end - discrete),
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
