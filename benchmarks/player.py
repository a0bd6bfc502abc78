"""A player for timing: the ball task behind Unity's protocol, on loopback. Each of its steps takes a given time.

That time includes its own work, and it sleeps for the rest. The ball's state is repeated to fill its sensors.
"""

import argparse
import io
import json
import math
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import ObservationProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto
from PIL import Image

from sacnb.link.server import METHOD
from sacnb.link.wire import OK_HEADER, field, varint
from sacnb.training.ball import NAME, BallBalance

BEHAVIOR = f"{NAME}?team=0"
HELLO = {"communication_version": "1.5.0", "package_version": "3.0.0", "capabilities": {"baseRLCapabilities": True}}
TILTS = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1], [1, 1], [-1, -1]], np.float32)  # by discrete choice
PICTURES = 32


class Scene(NamedTuple):
    unity_ms: float
    agents: int = 12
    sensors: tuple[tuple[int, ...], ...] = ((8,),)  # one of three dimensions is a PNG camera
    choices: int = 0  # in one branch; without any, there are two continuous actions
    decision_period: int = 1


def picture(shape: tuple[int, ...], seed: int) -> bytes:
    """Blocks of flat colour, as in Unity's examples."""
    blocks = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(shape[:0:-1], Image.NEAREST).save(content := io.BytesIO(), "PNG")
    return ObservationProto(shape=shape, compression_type=1, compressed_data=content.getvalue()).SerializeToString()


class Sensor:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.pictures = [field(13, picture(shape, seed)) for seed in range(PICTURES) if len(shape) == 3]
        self.columns = np.arange(math.prod(shape)) % 8
        blank = ObservationProto(shape=shape, float_data={"data": [0] * len(self.columns)})
        self.start = field(13, blank.SerializeToString())[: -4 * len(self.columns)]

    def write(self, states: np.ndarray) -> list[bytes]:
        if self.pictures:
            return [self.pictures[int(4 * state[2]) % PICTURES] for state in states]
        return [self.start + row.tobytes() for row in states[:, self.columns]]


class Player:
    def __init__(self, scene: Scene, seed: int) -> None:
        self.scene, self.sensors = scene, [Sensor(tuple(shape)) for shape in scene.sensors]
        self.ball = BallBalance(agents=scene.agents, seed=seed, decision_period=scene.decision_period)
        self.episode_ids = np.arange(1, scene.agents + 1)

    def _records(self, steps: Any, ended: bool) -> list[bytes]:
        observations = zip(*(sensor.write(steps.obs[0]) for sensor in self.sensors), strict=True)
        records = []
        for row, (agent, seen) in enumerate(zip(self.episode_ids[steps.agent_id].tolist(), observations, strict=True)):
            record = b"\x3d" + struct.pack("<f", steps.reward[row])
            if ended:
                record += b"\x40\x01\x48\x01" if steps.interrupted[row] else b"\x40\x01"
            records.append(field(1, record + b"\x50" + varint(agent) + b"".join(seen)))
        return records

    def obey(self, command: Any) -> None:
        if command.command == RESET:
            self.ball.reset()
            return
        actions = command.agent_actions[BEHAVIOR].value[: len(self.ball.get_steps(NAME)[0])]
        if self.scene.choices:
            tilts = TILTS[[each.discrete_actions[0] for each in actions]]
        else:
            tilts = np.array([each.continuous_actions[:] for each in actions], np.float32).reshape(-1, 2)
        self.ball.set_actions(NAME, ActionTuple(tilts))
        self.ball.step()

    def message(self, is_first: bool) -> bytes:
        decisions, endings = self.ball.get_steps(NAME)
        records = self._records(endings, ended=True) if len(endings) else []
        self.episode_ids[endings.agent_id] += self.scene.agents
        records += self._records(decisions, ended=False)
        output = field(1, field(2, field(1, BEHAVIOR.encode()) + field(2, b"".join(records))))
        if is_first:
            actions: dict[str, Any] = {"num_continuous_actions": 2}
            if self.scene.choices:
                actions = {"num_discrete_actions": 1, "discrete_branch_sizes": [self.scene.choices]}
            brains = {"brain_parameters": [{"brain_name": BEHAVIOR, "action_spec": actions}]}
            output += UnityOutputProto(rl_initialization_output=brains).SerializeToString()
        return OK_HEADER + field(2, output)


def play(port: int, scene: Scene) -> dict[str, float]:
    """Its figures, from the first actions that it got to the last."""
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", options=[("grpc.enable_http_proxy", 0)])
    exchange = channel.unary_unary(METHOD, response_deserializer=UnityMessageProto.FromString)
    hello = UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": HELLO})
    player = Player(scene, exchange(hello.SerializeToString()).unity_input.rl_initialization_input.seed)
    reply, figures = exchange(OK_HEADER), {"decisions": 0, "steps": 0, "unity_seconds": 0.0}
    with suppress(grpc.RpcError):
        while reply.header.status == 200:
            began, command = time.perf_counter(), reply.unity_input.rl_input
            if command.command != RESET:
                figures["last"] = time.time()
                figures.setdefault("first", figures["last"])
                figures["decisions"] += len(player.ball.get_steps(NAME)[0])
            player.obey(command)
            message = player.message(is_first=not figures["steps"])
            time.sleep(max(0, began + scene.unity_ms / 1e3 - time.perf_counter()))
            figures["steps"] += 1
            figures["unity_seconds"] += time.perf_counter() - began
            reply = exchange(message)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scene", type=json.loads)
    parser.add_argument("folder", type=Path, help="for its figures")
    parser.add_argument("--mlagents-port", type=int)
    options, _ = parser.parse_known_args()
    measured = play(options.mlagents_port, Scene(*options.scene))
    (options.folder / f"player-{options.mlagents_port}.json").write_text(json.dumps(measured), encoding="utf-8")
