"""Decode one behaviour's part of a Unity message into arrays with one row per agent.

The agent records of a behaviour differ in only a few values, so one regular expression parses them without protobuf.
Compressed or channel-last images and unusual records go through protobuf.
"""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from mlagents_envs.base_env import BehaviorSpec, DecisionSteps, TerminalSteps
from mlagents_envs.communicator_objects.unity_rl_output_pb2 import UnityRLOutputProto
from mlagents_envs.exception import UnityObservationException
from mlagents_envs.rpc_utils import steps_from_proto

from sacnb.core.aliases import Array
from sacnb.core.errors import InputError

from .observations import ObservationReader
from .wire import UnusualError, field_start, fields

Steps = tuple[DecisionSteps, TerminalSteps]
Record = tuple[bytes, ...]  # the groups that the regular expression captures for one agent
POSITIVE = rb"[\x80-\xff]{0,3}[\x00-\x7f]|[\x80-\xff]{4}[\x00-\x07]"
NEGATIVE = rb"[\x80-\xff]{4}[\xf8-\xff]\xff{4}\x01"  # older Unity versions send negative ids
NUMBER = b"(%s|%s)" % (POSITIVE, NEGATIVE)  # an int32
REWARD = rb"(?:\x3d(.{4}))?"
DONE = rb"(\x40\x01)?"
INTERRUPTED = rb"(\x48\x01)?"
ID = rb"(?:\x50%s)?" % NUMBER
GROUP = rb"(?:\x70%s)?" % NUMBER
GROUP_REWARD = rb"(?:\x7d(.{4}))?"
MASK_FIELD = 11
OBSERVATION_FIELD = 13
ABSENT = bytes(4)  # protobuf omits zero fields; these bytes decode to zero both as a varint and as a float
MIN_BYTES_FOR_THREADS = 4000  # of an agent's PNGs; smaller ones take more time in Python than in zlib
_DECODERS = ThreadPoolExecutor(4, "png")


@lru_cache(2**16)
def _number(digits: bytes) -> int:
    """Decode a protobuf varint as a signed integer."""
    unsigned = sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits))
    return unsigned - 2**64 if unsigned >= 2**63 else unsigned


def _observation_pattern(observation: Any) -> bytes:
    """Return a regular expression that captures an observation's floats and matches all its other bytes exactly."""
    serialized = observation.SerializeToString()
    trailer = observation.FromString(serialized)
    for name in ("shape", "compression_type", "float_data"):
        trailer.ClearField(name)
    size = 4 * math.prod(observation.shape)
    end = len(serialized) - trailer.ByteSize()
    prefix = field_start(OBSERVATION_FIELD, len(serialized)) + serialized[: end - size]
    return b"%s(.{%d})%s" % (re.escape(prefix), size, re.escape(serialized[end:]))


class RecordPattern:
    """A regex decoder for a behaviour without compressed observations, built from its first agent's record."""

    def __init__(self, spec: BehaviorSpec, first_agent: Any, nobody: Steps) -> None:
        self._shapes = [tuple(observation.shape) for observation in first_agent.observations]
        edges = [0, *accumulate(spec.action_spec.discrete_branches)]
        self._branches = list(pairwise(edges))
        self._choices = edges[-1]
        mask = rb"(?:%s([\x00\x01]{%d}))?" % (re.escape(field_start(MASK_FIELD, self._choices)), self._choices)
        observations = map(_observation_pattern, first_agent.observations)
        parts = [REWARD, DONE, INTERRUPTED, ID, mask, *observations, GROUP, GROUP_REWARD]
        self._match = re.compile(b"".join(parts), re.DOTALL).fullmatch
        self._nobody = nobody

    def _masks(self, masks: Sequence[bytes]) -> list[Array] | None:
        """Return one mask of blocked choices per branch, or None without discrete actions."""
        if not self._branches:
            return None
        none_blocked = bytes(self._choices)
        joined = bytearray().join([none_blocked if mask is ABSENT else mask for mask in masks])
        blocked = np.frombuffer(joined, bool).reshape(len(masks), self._choices)
        return [blocked[:, first:last] for first, last in self._branches]

    def _steps(self, records: list[Record], ended: bool) -> Any:
        """Convert matched records to `TerminalSteps` if `ended`, else to `DecisionSteps`."""
        rewards, _, interrupted, ids, masks, *sensors, groups, group_rewards = zip(*records, strict=True)
        count = len(records)
        floats = np.frombuffer(bytearray().join(chain(rewards, group_rewards, *sensors)), "<f4")
        if not np.isfinite(floats).all():
            raise UnusualError
        reward = floats[:count]
        group_reward = floats[count : 2 * count]
        obs = []
        start = 2 * count
        for shape in self._shapes:
            end = start + count * math.prod(shape)
            obs.append(floats[start:end].reshape(count, *shape))
            start = end
        agent_ids = np.array(list(map(_number, ids)), np.int32)
        group_ids = list(map(_number, groups))
        if ended:
            at_limit = np.array([flag is not ABSENT for flag in interrupted])
            return TerminalSteps(obs, reward, at_limit, agent_ids, group_ids, group_reward)
        return DecisionSteps(obs, reward, agent_ids, self._masks(masks), group_ids, group_reward)

    def read(self, data: bytes, start: int, end: int) -> Steps:
        """Decode the agent list in `data[start:end]`; raise `UnusualError` on a mismatch or a non-finite value."""
        deciding: list[Record] = []
        ended: list[Record] = []
        for number, first, last in fields(data, start, end):
            if number != 1 or not (match := self._match(data, first, last)):
                raise UnusualError
            record = match.groups(ABSENT)
            (deciding if record[1] is ABSENT else ended).append(record)
        decisions, terminals = self._nobody
        if deciding:
            decisions = self._steps(deciding, ended=False)
        if ended:
            terminals = self._steps(ended, ended=True)
        return decisions, terminals


class StepReader:
    """The decoder for one behaviour. Images are channel-first, both in its output and in `spec`."""

    def __init__(self, name: str, sent: BehaviorSpec, first_agent: Any, image_layout: str | None) -> None:
        self.name = name
        self._sensors = [ObservationReader(message, image_layout) for message in first_agent.observations]
        shaped = zip(sent.observation_specs, self._sensors, strict=True)
        self.spec = BehaviorSpec([spec._replace(shape=sensor.shape) for spec, sensor in shaped], sent.action_spec)
        self._nobody = DecisionSteps.empty(self.spec), TerminalSteps.empty(self.spec)
        self._pattern = None
        if not any(sensor.is_compressed or sensor.channels_last for sensor in self._sensors):
            self._pattern = RecordPattern(self.spec, first_agent, self._nobody)

    def read(self, data: bytes, start: int, end: int) -> Steps:
        """Decode the agent list in `data[start:end]`, with the regex if possible and else with protobuf."""
        if start == end:
            return self._nobody
        if self._pattern:
            with suppress(UnusualError):
                return self._pattern.read(data, start, end)
        return self.read_parsed(UnityRLOutputProto.ListAgentInfoProto.FromString(data[start:end]).value)

    def _error(self, agent: Any, problem: str) -> UnityObservationException:
        return UnityObservationException(f"behaviour {self.name}, agent {agent.id}: {problem}")

    def _read_sensors(self, agent: Any) -> list[Array]:
        values = []
        for index, message in enumerate(agent.observations):
            try:
                values.append(self._sensors[index].read(message))
            except InputError as error:
                sensor = self.spec.observation_specs[index].name or f"number {index}"
                raise self._error(agent, f"in the sensor {sensor}, {error}") from None
        return values

    def _observations(self, agents: Sequence[Any]) -> list[Array]:
        """Return one array per sensor. A PNG's pixels stay channels-last in memory, which is how native reads them."""
        if not agents:
            return self._nobody[0].obs
        png_bytes = sum(len(message.compressed_data) for message in agents[0].observations)
        by_agent = (_DECODERS.map if png_bytes > MIN_BYTES_FOR_THREADS else map)(self._read_sensors, agents)
        return [np.stack(values) for values in zip(*by_agent, strict=True)]

    def read_parsed(self, agents: Sequence[Any]) -> Steps:
        """Convert agent records that protobuf has parsed; raise an error that names the agent if one is invalid.

        This is the slower path, for images and unusual records.
        """
        for agent in agents:
            if len(agent.observations) != len(self._sensors):
                raise self._error(agent, f"it has {len(agent.observations)} sensors, not {len(self._sensors)}")
            if not math.isfinite(agent.reward + agent.group_reward):
                raise self._error(agent, "its reward is NaN or infinite")
        decisions, terminals = steps_from_proto(agents, BehaviorSpec([], self.spec.action_spec))
        decisions.obs = self._observations([agent for agent in agents if not agent.done])
        terminals.obs = self._observations([agent for agent in agents if agent.done])
        return decisions, terminals


def difference(ours: Steps, theirs: Steps) -> str | None:
    """Return the name of the first field that differs, or None if the steps are equal."""
    for our_steps, their_steps in zip(ours, theirs, strict=True):
        if not (our_steps or their_steps):  # the arrays of empty steps have no fixed shapes
            continue
        for name in ("agent_id", "reward", "group_id", "group_reward", "interrupted", "obs", "action_mask"):
            try:
                np.testing.assert_equal(getattr(our_steps, name, None), getattr(their_steps, name, None))
            except AssertionError:
                return name
    return None
