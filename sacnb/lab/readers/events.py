"""Reader for a run's TensorBoard event files.

They contain the run's statistics, and its settings even before configuration.yaml is written. `message_type` declares
only the protobuf fields that sacnb reads; the ONNX reader uses it too.
"""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from sacnb.core import NamedValues, prefix_errors, read_limited


def message_type(root: str, schema: str) -> Any:
    """Build the protobuf class `root`.

    Each line of the schema is `Message: type field = number, ...`. A type with `[]` is repeated.
    """
    package = f"sacnb_{root}"
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for name, fields in re.findall(r"(\w+):(.+)", schema):
        message = file.message_type.add(name=name)
        for kind, repeats, field, number in re.findall(r"(\w+)(\[\])? (\w+) = (\d+)", fields):
            label = "LABEL_REPEATED" if repeats else "LABEL_OPTIONAL"
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": f".{package}.{kind}"}
            message.field.add(name=field, number=int(number), label=label, **{"type": "TYPE_MESSAGE"} | typed)
    return message_factory.GetMessages([file])[f"{package}.{root}"]


PATTERN = "events.out.tfevents.*"
IS_TRAINING = "Is Training"  # every summary has this tag
MAX_MEGABYTES = 1024
HEAD_BYTES = 2**16  # ML-Agents writes the settings first
LENGTH_BYTES = 8
CHECKSUM_BYTES = 4
Event = message_type(
    "Event",
    """
    Event:    double time = 1, int64 step = 2, Summary summary = 5
    Summary:  Value[] values = 1
    Value:    string tag = 1, float number = 2, Tensor tensor = 8
    Tensor:   bytes[] texts = 8
    """,
)


class Sample(NamedTuple):
    """One logged value of a statistic."""

    step: int
    seconds: float  # since the file's first event
    value: float


class Log(NamedTuple):
    """The statistics in one event file, which covers one start of the trainer."""

    began: float
    host: str
    statistics: dict[str, list[Sample]]


def _events(content: bytes, tags: list[str]) -> Iterator[Any]:
    """Yield a TFRecord file's first event, and every event whose bytes contain one of the tags.

    Stop at a damaged event, or at a truncated one, which a run in progress may leave.
    """
    wanted = [tag.encode() for tag in tags]
    position = 0
    with suppress(DecodeError, UnicodeDecodeError):
        while (start := position + LENGTH_BYTES + CHECKSUM_BYTES) <= len(content):
            end = start + struct.unpack_from("<Q", content, position)[0]
            if not start < end <= len(content):
                return
            record = content[start:end]
            if not position or any(tag in record for tag in wanted):
                yield Event.FromString(record)
            position = end + CHECKSUM_BYTES


def read_log(file: Path, tags: list[str]) -> Log:
    """Read the finite values of these tags from one event file."""
    with prefix_errors(file):
        events = list(_events(read_limited(file, MAX_MEGABYTES), tags))
    statistics: dict[str, list[Sample]] = {}
    began = events[0].time if events else 0.0
    for event in events:
        for value in event.summary.values:
            if value.tag in tags and math.isfinite(value.number + event.time - began):
                statistics.setdefault(value.tag, []).append(Sample(event.step, event.time - began, value.number))
    host = re.sub(r"^events\.out\.tfevents\.\d*\.?|(\.\d+){1,2}$", "", file.name)
    return Log(began, host, statistics)


def _settings_in(file: Path) -> Any:
    """Return the behaviour's settings that ML-Agents logged at the start of an event file, or None."""
    with file.open("rb") as stream:
        events = _events(stream.read(HEAD_BYTES), ["\ttrainer_type:\t"])
    texts = (text for event in events for value in event.summary.values for text in value.tensor.texts)
    text = next(texts, b"").decode("utf-8", "replace")
    try:
        return yaml.safe_load(re.sub(r"(?m)^\t", "", text).replace(":\tNone", ":").replace(":\t", ": "))
    except (yaml.YAMLError, ValueError, RecursionError):
        return None


def logged_settings(run: Path) -> NamedValues:
    """Return each behaviour's config section, from its latest event file that has one."""
    found = ((file.parent.name, _settings_in(file)) for file in sorted(run.glob(f"*/{PATTERN}")))
    return {behavior: settings for behavior, settings in found if settings}
