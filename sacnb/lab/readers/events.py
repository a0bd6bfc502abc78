"""Reader for a run's TensorBoard event files.

ML-Agents starts a file for each behaviour once Unity has connected. It writes the behaviour's settings first, and then
a summary every `summary_freq` steps.
"""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import prefix_errors, read_limited

PATTERN = "events.out.tfevents.*"
FILE_NAME = re.compile(r"events\.out\.tfevents\.\d*\.?(?P<host>.*?)(\.(?P<process>\d+)\.\d+|\.\d+)?")
MEASURES = {
    "Environment/Cumulative Reward": "reward",
    "Environment/Group Cumulative Reward": "group reward",
    "Self-play/ELO": "ELO",
}
SETTINGS = "Hyperparameters"
ENTROPY = "Policy/Entropy"  # every summary has it, even if no episode ended
LOSSES = "Losses/"  # only an update reports any
WANTED_TAGS = tuple(tag.encode() for tag in (*MEASURES, SETTINGS, ENTROPY, LOSSES))
HISTOGRAM = b"Reward_hist"  # large, and not needed
MAX_MEGABYTES = 1024
LENGTH_BYTES = 8
CHECKSUM_BYTES = 4


class Sample(NamedTuple):
    """One logged value of a statistic."""

    step: int
    seconds: float  # since the file's first event
    value: float


@dataclass(frozen=True)
class Log:
    """One event file, which covers one behaviour in one launch of `mlagents-learn`."""

    behavior: str
    began: float
    host: str
    process_id: int | None
    settings: NamedValues  # the behaviour's section of the config
    statistics: dict[str, list[Sample]]  # by tag
    summaries: list[tuple[int, float]]  # the step of each, and its seconds since `began`

    @property
    def has_updated(self) -> bool:
        return any(tag.startswith(LOSSES) for tag in self.statistics)


def _events(content: bytes) -> Iterator[Event]:
    """Yield a TFRecord file's first event, and those with a wanted tag. Stop at one that is damaged or cut short.

    TensorBoard's own reader parses every record and computes its checksum in Python, which is many times slower.
    """
    position = 0
    with suppress(DecodeError, UnicodeDecodeError):
        while (start := position + LENGTH_BYTES + CHECKSUM_BYTES) <= len(content):
            end = start + struct.unpack_from("<Q", content, position)[0]
            if not start < end <= len(content):
                return
            record = content[start:end]
            if not position or (any(tag in record for tag in WANTED_TAGS) and HISTOGRAM not in record):
                yield Event.FromString(record)
            position = end + CHECKSUM_BYTES


def _parse_settings(logged: bytes) -> NamedValues:
    """Parse the settings, which ML-Agents prints as YAML with tabs and Python's `None`. Return {} if that fails."""
    text = re.sub(r"(?m)^\t", "", logged.decode("utf-8", "replace"))
    text = re.sub(r"(?m):\tNone$", ":", text).replace(":\t", ": ")
    try:
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return settings if isinstance(settings, dict) else {}


def read_log(file: Path) -> Log:
    """Read a behaviour's settings, rewards and losses from one event file. Values that are not finite are left out."""
    with prefix_errors(file):
        if not (events := list(_events(read_limited(file, MAX_MEGABYTES)))):
            raise InputError("not a TensorBoard file, or cut short")
    began = events[0].wall_time
    settings: NamedValues = {}
    statistics: dict[str, list[Sample]] = {}
    summaries: dict[int, float] = {}
    for event in events:
        seconds = event.wall_time - began
        for value in event.summary.value:
            if value.tag.startswith(SETTINGS) and value.tensor.string_val:
                settings = _parse_settings(value.tensor.string_val[0])
            elif value.HasField("simple_value") and math.isfinite(value.simple_value + seconds):
                statistics.setdefault(value.tag, []).append(Sample(event.step, seconds, value.simple_value))
                summaries.setdefault(event.step, seconds)
    name = FILE_NAME.fullmatch(file.name)
    host = name["host"] if name else ""
    process_id = int(name["process"]) if name and name["process"] else None
    return Log(file.parent.name, began, host, process_id, settings, statistics, list(summaries.items()))
