"""Unity's side of the protocol, with the ball task as its scene: `python -m sacnb.lab.training.ball_player`.

Each step takes a given time. That includes the scene's own work, and it sleeps for the rest.
It reads and writes its steps without protobuf, whose parser is slow from Python 3.11 on.

The ball task as a player: a process of its own that speaks Unity's protocol.
"""

import argparse
import os
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import ObservationProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto

from sacnb.core.errors import InputError
from sacnb.train.decoder import OBSERVATION_FIELD
from sacnb.train.player import Player, Port
from sacnb.train.server import METHOD
from sacnb.train.sockets import free_port
from sacnb.train.wire import CONTINUOUS_ACTIONS, OK_HEADER, UnusualError, field, fields, varint

from .ball import NAME, BallBalance

BEHAVIOR = f"{NAME}?team=0"
HELLO = {"communication_version": "1.5.0", "package_version": "3.0.0", "capabilities": {"baseRLCapabilities": True}}
WAY_TO_ACTIONS = (3, 1, 1, 2)  # field numbers: the input, its step, the behaviour's entry, and its list
REWARD_TAG = b"\x3d"
ID_TAG = b"\x50"
DONE = b"\x40\x01"
INTERRUPTED = b"\x48\x01"


def vector_start(shape: tuple[int, ...]) -> bytes:
    """An observation in an agent's record, up to its values."""
    count = int(np.prod(shape))
    blank = ObservationProto(shape=shape, float_data={"data": [0] * count})
    return field(OBSERVATION_FIELD, blank.SerializeToString())[: -4 * count]


def action_bytes(reply: bytes, number: int) -> np.ndarray:
    """That field of each agent's action, with a row per agent. All records have the same size."""
    start = 0
    end = len(reply)
    for wanted in WAY_TO_ACTIONS:
        start, end = next(((a, b) for own, a, b in fields(reply, start, end) if own == wanted), (0, 0))
    if start == end:
        return np.empty((0, 0), np.uint8)
    records = fields(reply, start, end)
    first, last = next((a, b) for own, a, b in fields(reply, *records[0][1:]) if own == number)
    rows = np.frombuffer(reply[start:end], np.uint8).reshape(len(records), -1)
    return rows[:, first - start : last - start].copy()


class BallScene:
    action_spec: dict[str, Any] = {"num_continuous_actions": 2}

    def __init__(self, unity_ms: float, agents: int, seed: int, decision_period: int = 1) -> None:
        self.unity_ms = unity_ms
        self.steps = 0
        self.ball = BallBalance(agents=agents, seed=seed, decision_period=decision_period)
        self._episode_ids = np.arange(1, agents + 1)
        self._vector_start = vector_start((8,))

    def observations(self, states: np.ndarray) -> list[bytes]:
        return [self._vector_start + row.tobytes() for row in states]

    def tilts(self, reply: bytes) -> np.ndarray:
        return action_bytes(reply, CONTINUOUS_ACTIONS).reshape(-1, 8).view("<f4")

    def _records(self, steps: Any, ended: bool) -> list[bytes]:
        ids = self._episode_ids[steps.agent_id].tolist()
        records = []
        for row, seen in enumerate(self.observations(steps.obs[0])):
            record = REWARD_TAG + struct.pack("<f", steps.reward[row])
            if ended:
                record += DONE + INTERRUPTED if steps.interrupted[row] else DONE
            records.append(field(1, record + ID_TAG + varint(ids[row]) + seen))
        return records

    def _message(self) -> bytes:
        decisions, endings = self.ball.get_steps(NAME)
        records = self._records(endings, ended=True) if len(endings) else []
        self._episode_ids[endings.agent_id] += len(self._episode_ids)
        records += self._records(decisions, ended=False)
        output = field(1, field(2, field(1, BEHAVIOR.encode()) + field(2, b"".join(records))))
        if not self.steps:
            brains = {"brain_parameters": [{"brain_name": BEHAVIOR, "action_spec": self.action_spec}]}
            output += UnityOutputProto(rl_initialization_output=brains).SerializeToString()
        return OK_HEADER + field(2, output)

    def _obey(self, reply: bytes) -> None:
        try:
            tilts = self.tilts(reply)
        except UnusualError:  # it holds a command
            if UnityMessageProto.FromString(reply).unity_input.rl_input.command != RESET:
                raise
            self.ball.reset()
            return
        self.ball.set_actions(NAME, ActionTuple(tilts[: len(self.ball.get_steps(NAME)[0])]))
        self.ball.step()

    def step(self, reply: bytes) -> bytes:
        """From the trainer's reply to the next message."""
        end = time.perf_counter() + self.unity_ms / 1e3
        self._obey(reply)
        message = self._message()
        self.steps += 1
        time.sleep(max(0, end - time.perf_counter()))
        return message


def play(port: int, make_scene: Callable[[int], BallScene]) -> BallScene:
    """Until the trainer says goodbye, or has gone. The scene is made from the trainer's seed."""
    exchange = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]).unary_unary(METHOD)
    hello = UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": HELLO})
    greeting = UnityMessageProto.FromString(exchange(hello.SerializeToString()))
    scene = make_scene(greeting.unity_input.rl_initialization_input.seed)
    with suppress(grpc.RpcError):
        reply = exchange(OK_HEADER)
        while reply.startswith(OK_HEADER):
            reply = exchange(scene.step(reply))
    return scene


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unity_ms", type=float)
    parser.add_argument("agents", type=int)
    parser.add_argument("--mlagents-port", type=int, required=True)
    options = parser.parse_args()
    play(options.mlagents_port, partial(BallScene, options.unity_ms, options.agents))


MOST_AGENTS = 10_000
MOST_MS = 1000


def check_scene(unity_ms: float, agents: int) -> None:
    if not 0 <= unity_ms <= MOST_MS:
        raise InputError(f"Unity's time for a step must be from 0 to {MOST_MS:,} ms, not {unity_ms:g}")
    if not (isinstance(agents, int) and 1 <= agents <= MOST_AGENTS):
        raise InputError(f"agents must be a whole number from 1 to {MOST_AGENTS:,}, not {agents!r}")


class BallPlayer(Player):
    """Each of its steps takes `unity_ms`. `answer` lets it work, `listen` waits for its message, `step` does both."""

    def __init__(self, unity_ms: float = 4, agents: int = 12, seed: int = 0, port: int | None = None) -> None:
        check_scene(unity_ms, agents)
        self._command = [sys.executable, "-m", "sacnb.lab.training.ball_player", str(unity_ms), str(agents)]
        super().__init__("localhost", lambda: None, base_port=port or free_port(), seed=seed)

    def _get_communicator(self, worker_id: int, base_port: int, timeout_wait: float) -> Port:
        """mlagents-envs launches only builds, so the process starts here, once its port is open."""
        port = super()._get_communicator(worker_id, base_port, timeout_wait)
        self._process = subprocess.Popen(
            [*self._command, "--mlagents-port", str(base_port)],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        return port
