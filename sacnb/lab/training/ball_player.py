"""Play the ball task over Unity's protocol: `python -m sacnb.lab.training.ball_player`.

Each step takes a given time: the player does the scene's work, and sleeps for the rest.
Steps are read and written without protobuf, whose parser is slow from Python 3.11 on.

The player is a separate process, like a Unity build.
"""

import os
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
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

from sacnb.core.aliases import Array, NamedValues
from sacnb.core.errors import InputError
from sacnb.unity.decoder import OBSERVATION_FIELD
from sacnb.unity.player import Player, Port
from sacnb.unity.server import METHOD
from sacnb.unity.sockets import free_port
from sacnb.unity.wire import CONTINUOUS_ACTIONS, OK_HEADER, UnusualError, field, fields, varint

from .ball import NAME, BallBalance

BEHAVIOR = f"{NAME}?team=0"
HELLO = {"communication_version": "1.5.0", "package_version": "3.0.0", "capabilities": {"baseRLCapabilities": True}}
WAY_TO_ACTIONS = (3, 1, 1, 2)  # field numbers: the input, its step, the behaviour's entry, and its list
REWARD_TAG = b"\x3d"
ID_TAG = b"\x50"
DONE = b"\x40\x01"
INTERRUPTED = b"\x48\x01"
MAX_AGENTS = 10_000
MAX_MS = 1000


def vector_start(shape: tuple[int, ...]) -> bytes:
    """Return the encoded bytes that precede a vector observation's values in an agent's record."""
    count = int(np.prod(shape))
    blank = ObservationProto(shape=shape, float_data={"data": [0] * count})
    return field(OBSERVATION_FIELD, blank.SerializeToString())[: -4 * count]


def action_bytes(reply: bytes, number: int) -> Array:
    """Return the bytes of field `number` of each agent's action, one row per agent.

    All agents' records must have the same size.
    """

    def inside(wanted: int, start: int, end: int) -> Sequence[int]:
        return next((span for found, *span in fields(reply, start, end) if found == wanted), (0, 0))

    start = 0
    end = len(reply)
    for wanted in WAY_TO_ACTIONS:
        start, end = inside(wanted, start, end)
    if start == end:
        return np.empty((0, 0), np.uint8)
    records = fields(reply, start, end)
    first, last = inside(number, *records[0][1:])
    rows = np.frombuffer(reply[start:end], np.uint8).reshape(len(records), -1)
    return rows[:, first - start : last - start].copy()


class BallScene:
    """The ball task on Unity's side of the protocol. It turns the trainer's replies into step messages."""

    action_spec: NamedValues = {"num_continuous_actions": 2}
    behaviors: Sequence[str] = (BEHAVIOR,)  # all get the same steps, and the first in a reply moves the balls

    def __init__(self, unity_ms: float, agents: int, seed: int, decision_period: int = 1) -> None:
        self.unity_ms = unity_ms
        self.steps = 0
        self.ball = BallBalance(agents=agents, seed=seed, decision_period=decision_period)
        self._episode_ids = np.arange(1, agents + 1)
        self._vector_start = vector_start((8,))

    def observations(self, states: Array) -> list[bytes]:
        """Return each agent's encoded observation."""
        return [self._vector_start + row.tobytes() for row in states]

    def tilts(self, reply: bytes) -> Array:
        """Return the two continuous actions of each agent in the trainer's reply."""
        return action_bytes(reply, CONTINUOUS_ACTIONS).reshape(-1, 8).view("<f4")

    def _records(self, steps: Any, ended: bool) -> list[bytes]:
        """Return one encoded record per agent: reward, end flags, episode id and observation."""
        ids = self._episode_ids[steps.agent_id].tolist()
        records = []
        for row, observation in enumerate(self.observations(steps.obs[0])):
            record = REWARD_TAG + struct.pack("<f", steps.reward[row])
            if ended:
                record += DONE + INTERRUPTED if steps.interrupted[row] else DONE
            records.append(field(1, record + ID_TAG + varint(ids[row]) + observation))
        return records

    def _message(self) -> bytes:
        """Encode the current step. The first message also declares the behaviours."""
        decisions, endings = self.ball.get_steps(NAME)
        records = self._records(endings, ended=True) if len(endings) else []
        self._episode_ids[endings.agent_id] += len(self._episode_ids)
        records += self._records(decisions, ended=False)
        agents = field(2, b"".join(records))
        output = field(1, b"".join([field(2, field(1, name.encode()) + agents) for name in self.behaviors]))
        if not self.steps:
            brains = [{"brain_name": name, "action_spec": self.action_spec} for name in self.behaviors]
            output += UnityOutputProto(rl_initialization_output={"brain_parameters": brains}).SerializeToString()
        return OK_HEADER + field(2, output)

    def _obey(self, reply: bytes) -> None:
        """Apply the trainer's reply: step with its actions, or reset."""
        try:
            tilts = self.tilts(reply)
        except UnusualError:  # the reply contains a command
            if UnityMessageProto.FromString(reply).unity_input.rl_input.command != RESET:
                raise
            self.ball.reset()
            return
        self.ball.set_actions(NAME, ActionTuple(tilts[: len(self.ball.get_steps(NAME)[0])]))
        self.ball.step()

    def step(self, reply: bytes) -> bytes:
        """Apply the trainer's reply and return the next message, taking at least `unity_ms`."""
        end = time.perf_counter() + self.unity_ms / 1e3
        self._obey(reply)
        message = self._message()
        self.steps += 1
        time.sleep(max(0, end - time.perf_counter()))
        return message


def play(port: int, make_scene: Callable[[int], BallScene]) -> BallScene:
    """Play until the trainer closes or disconnects, and return the scene. `make_scene` gets the trainer's seed."""
    exchange = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]).unary_unary(METHOD)
    hello = UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": HELLO})
    greeting = UnityMessageProto.FromString(exchange(hello.SerializeToString()))
    scene = make_scene(greeting.unity_input.rl_initialization_input.seed)
    with suppress(grpc.RpcError):
        reply = exchange(OK_HEADER)
        while reply.startswith(OK_HEADER):
            reply = exchange(scene.step(reply))
    return scene


def check_scene(unity_ms: float, agents: int) -> None:
    """Raise `InputError` if the step time or the number of agents is out of range."""
    if not 0 <= unity_ms <= MAX_MS:
        raise InputError(f"Unity's time for a step must be from 0 to {MAX_MS:,} ms, not {unity_ms:g}")
    if not (isinstance(agents, int) and 1 <= agents <= MAX_AGENTS):
        raise InputError(f"agents must be a whole number from 1 to {MAX_AGENTS:,}, not {agents!r}")


class BallPlayer(Player):
    """The ball task in a separate process that speaks Unity's protocol, as a substitute for a build.

    `answer` sends the actions and starts a step, `listen` waits for the step's message, and `step` does both.

    Args:
        unity_ms: The time that each step takes, from 0 to 1,000 ms.
        agents: The number of agents, from 1 to 10,000.
        seed: The seed for the episodes' starting states.
        port: The port to listen on. The default is a free one.

    Example:
        with contextlib.closing(sacnb.BallPlayer(unity_ms=4)) as player:
            player.reset()
            player.step()
    """

    def __init__(self, unity_ms: float = 4, agents: int = 12, seed: int = 0, port: int | None = None) -> None:
        check_scene(unity_ms, agents)
        self._command = [sys.executable, "-m", "sacnb.lab.training.ball_player", str(unity_ms), str(agents)]
        super().__init__("localhost", lambda: None, base_port=port or free_port(), seed=seed)

    def _get_communicator(self, worker_id: int, base_port: int, timeout_wait: float) -> Port:
        """Open the port, then start the player's process, since mlagents-envs launches only builds."""
        port = super()._get_communicator(worker_id, base_port, timeout_wait)
        self._process = subprocess.Popen(
            [*self._command, "--mlagents-port", str(base_port)],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        return port


if __name__ == "__main__":
    _, milliseconds, count, _, port = sys.argv
    play(int(port), partial(BallScene, float(milliseconds), int(count)))
