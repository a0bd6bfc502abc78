"""Calls that stand for the plugin's work beside the update. A worker times them, on each variant's learner."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType
from mlagents_envs.communicator_objects.observation_pb2 import ObservationProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from sacnb.core.action import Action
from sacnb.core.guard import Guard
from sacnb.core.recorder import Trajectory
from sacnb.learner import Learner
from sacnb.link.reader import StepReader
from sacnb.link.records import Steps
from sacnb.link.replies import ActionWriter, step_reply
from sacnb.link.wire import OK_HEADER, field, outline, varint
from sacnb.measure.host import Paced
from sacnb.training.team import Team, stores_log_probs
from sacnb.workloads.columns import observations_in
from sacnb.workloads.transitions import synthetic_rows
from sacnb.workloads.workload import Workload

Call = Callable[[], object]
SLICES, HORIZON, BEHAVIOR = 1000, 16, "probe"


def acting(agents: int, learner: Learner) -> Call:
    """With all that ML-Agents asks of a policy."""
    rows, guard = synthetic_rows(learner.workload, agents, np.random.default_rng(0)), Guard(dict)
    obs = observations_in(rows)

    def call() -> object:
        guard.admit("observation", obs)
        action = learner.act(obs, rows["action_masks"], rows.get("memories"))
        return action.entropy, action.log_probs if stores_log_probs(learner) else None

    return call


def _message(workload: Workload, agents: int) -> bytes:
    """As Unity sends it, with every agent asking for a decision."""
    sensors = b""
    for shape in workload.observations:
        values = field(4, field(1, bytes(4 * math.prod(shape))))
        sensors += field(13, ObservationProto(shape=shape).SerializeToString() + values)
    records = b"".join(field(1, b"\x50" + varint(agent) + sensors) for agent in range(1, agents + 1))
    return OK_HEADER + field(2, field(1, field(2, field(1, BEHAVIOR.encode()) + field(2, records))))


class _Serving:
    """The loop's work for some players' messages. As in a run, it follows a wait, which leaves the caches cold."""

    def __init__(self, learner: Learner, agents: int, players: int, pause: float) -> None:
        self.learner, self.players, self.pause, workload = learner, players, pause, learner.workload
        self.message, self.guard = _message(workload, agents), Guard(dict)
        output = UnityMessageProto.FromString(_message(workload, 1)).unity_output.rl_output
        first_agent = output.agentInfos[BEHAVIOR].value[0]
        sensors = [ObservationSpec(shape, (), ObservationType.DEFAULT, "") for shape in workload.observations]
        spec = BehaviorSpec(sensors, ActionSpec(workload.continuous, workload.branches))
        self.reader, self.writer = (
            StepReader(BEHAVIOR, spec, first_agent, "chw"),
            ActionWriter(BEHAVIOR, spec.action_spec),
        )
        self.team = Team(HORIZON, workload.memory_size)

    def _act(self, obs: list[np.ndarray], allowed: np.ndarray, memories: np.ndarray) -> Action:
        self.guard.admit("observation", obs)
        return self.learner.act(obs, allowed, memories)

    def _read(self) -> Steps:
        return self.reader.read(self.message, *outline(self.message).agents[BEHAVIOR])

    def answer(self) -> None:
        self.team.receive({player: self._read() for player in range(self.players)})
        for actions in self.team.decide(self.learner, self._act).values():
            step_reply([self.writer.write(actions)], b"")

    def collect(self) -> object:
        self.team.finish()
        action = self.team.begin()
        return action and action.entropy

    def collect_and_wait(self) -> None:
        self.collect()
        time.sleep(self.pause)

    def wait_and_answer(self) -> None:
        time.sleep(self.pause)
        self.answer()


def answering(agents: int, players: int, pause: float, learner: Learner) -> Paced:
    serving = _Serving(learner, agents, players, pause)
    serving.answer()
    return Paced(serving.collect_and_wait, serving.answer)


def collecting(agents: int, players: int, pause: float, learner: Learner) -> Paced:
    serving = _Serving(learner, agents, players, pause)
    return Paced(serving.wait_and_answer, serving.collect)


def recording(steps: int, pause: float, learner: Learner) -> Paced:
    """One trajectory. It changes the learner's buffer and normalizer."""
    rows = synthetic_rows(learner.workload, steps, np.random.default_rng(0))
    decided = ("obs/", "continuous_actions", "discrete_actions", "action_masks", "memories", "log_probs")
    columns = {name: values for name, values in rows.items() if name.startswith(decided)}
    columns["reward"] = columns["group_reward"] = np.zeros(steps, np.float32)
    trajectory = Trajectory(0, columns, [values[0] for values in observations_in(rows)], ended=True, interrupted=False)
    recorder = learner.recorder(Guard(dict))
    recorder.needs_values = True  # for the statistics
    return Paced(partial(time.sleep, pause), partial(recorder.record, [trajectory]))


class _Field(list):
    """Costs what a field of ML-Agents' buffer does: a list whose slices are made in Python, and have an attribute."""

    def __init__(self, *arguments: Any) -> None:
        self.padding = 0
        super().__init__(*arguments)

    def __getitem__(self, rows: Any) -> Any:
        taken = super().__getitem__(rows)
        return _Field(taken) if isinstance(taken, list) else taken


def slicing(learner: Learner) -> Call:
    """`SLICES` sequences from such a field."""
    length = learner.workload.steps_per_sequence
    field = _Field(np.zeros((SLICES + length, 1)))
    return lambda: [row for start in range(SLICES) for row in field[start : start + length]]
