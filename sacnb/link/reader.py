"""One behaviour's part of a message, as arrays with a row per agent."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from mlagents_envs.base_env import BehaviorSpec, DecisionSteps, TerminalSteps
from mlagents_envs.communicator_objects.unity_rl_output_pb2 import UnityRLOutputProto
from mlagents_envs.exception import UnityObservationException
from mlagents_envs.rpc_utils import steps_from_proto

from sacnb.errors import InputError
from sacnb.link.records import RecordPattern, Steps
from sacnb.link.wire import UnusualError
from sacnb.workloads.observations import ObservationReader


class StepReader:
    """Images come out channel-first, and `spec` has their shapes so."""

    def __init__(self, name: str, sent: BehaviorSpec, first_agent: Any, image_layout: str | None) -> None:
        self.name = name
        self._sensors = [ObservationReader(message, image_layout) for message in first_agent.observations]
        shaped = zip(sent.observation_specs, self._sensors, strict=True)
        self.spec = BehaviorSpec([own._replace(shape=sensor.shape) for own, sensor in shaped], sent.action_spec)
        self.nobody = DecisionSteps.empty(self.spec), TerminalSteps.empty(self.spec)
        self._pattern = None
        is_compressed = any(message.compression_type for message in first_agent.observations)
        if not is_compressed and not any(sensor.channels_last for sensor in self._sensors):
            self._pattern = RecordPattern(self.spec, first_agent, self.nobody)

    def read(self, data: bytes, start: int, end: int) -> Steps:
        if self._pattern:
            with suppress(UnusualError):
                return self._pattern.read(data, start, end)
        return self.read_parsed(UnityRLOutputProto.ListAgentInfoProto.FromString(data[start:end]).value)

    def _error(self, agent: Any, problem: str) -> UnityObservationException:
        return UnityObservationException(f"behaviour {self.name}, agent {agent.id}: {problem}")

    def _observations(self, agents: Sequence[Any]) -> list[np.ndarray]:
        obs = [np.empty((len(agents), *sensor.shape), np.float32) for sensor in self._sensors]
        for row, agent in enumerate(agents):
            for index, message in enumerate(agent.observations):
                try:
                    obs[index][row] = self._sensors[index].read(message)
                except InputError as error:
                    sensor = self.spec.observation_specs[index].name or f"number {index}"
                    raise self._error(agent, f"in the sensor {sensor}, {error}") from None
        return obs

    def read_parsed(self, agents: Sequence[Any]) -> Steps:
        """The slower way, for images, for unusual records, and to say what is wrong with one."""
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
    """The name of the first field that differs."""
    for own, other in zip(ours, theirs, strict=True):
        if len(own) != len(other):
            return "number of agents"
        if not len(own):
            continue
        for name in ("agent_id", "reward", "group_id", "group_reward", "interrupted"):
            if not np.array_equal(getattr(own, name, ()), getattr(other, name, ())):
                return name
        for name in ("obs", "action_mask"):
            own_parts, other_parts = getattr(own, name, None) or [], getattr(other, name, None) or []
            if len(own_parts) != len(other_parts) or not all(map(np.array_equal, own_parts, other_parts)):
                return name
    return None
