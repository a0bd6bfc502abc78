"""A player for timing: the ball scene with the sensors and actions of Unity's examples, which counts its own steps.

The ball's state is repeated to fill its sensors.
"""

import argparse
import io
import json
import math
import time
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mlagents_envs.communicator_objects.observation_pb2 import ObservationProto
from PIL import Image

from sacnb.lab.training.ball import NAME
from sacnb.lab.training.ball_player import BallScene, action_bytes, play
from sacnb.unity.decoder import OBSERVATION_FIELD
from sacnb.unity.wire import DISCRETE_ACTIONS, field

TILTS = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1], [1, 1], [-1, -1]], np.float32)  # by discrete choice
PICTURES = 32
ENTITY_AXES = [4, 1]  # Unity's dimension properties: of variable size, and plain


class Scene(NamedTuple):
    unity_ms: float
    agents: int = 12
    sensors: tuple[tuple[int, ...], ...] = ((8,),)  # two dimensions make a buffer sensor, and three a PNG camera
    choices: int = 0  # in one branch; without any, there are two continuous actions
    decision_period: int = 1
    repeats_pictures: bool = True  # that is quick, but a replay buffer may store equal ones once
    is_solved: bool = False  # no ball falls, so each episode has 200 steps
    behaviors: int = 1  # each has all the agents
    has_goal: bool = False  # the last sensor is a goal signal
    has_one_hot_goal: bool = False  # as in Unity's GridWorld
    present: float = 1.0  # the mean share of a buffer sensor's entities that are not padding

    @property
    def names(self) -> list[str]:
        return [NAME, *(f"{NAME}{number}" for number in range(1, self.behaviors))]


def picture(shape: tuple[int, ...], seed: int) -> bytes:
    """Blocks of flat colour, as in Unity's examples."""
    blocks = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(shape[:0:-1], Image.NEAREST).save(content := io.BytesIO(), "PNG")
    return ObservationProto(shape=shape, compression_type=1, compressed_data=content.getvalue()).SerializeToString()


class Sensor:
    def __init__(self, shape: tuple[int, ...], scene: Scene, is_goal: bool) -> None:
        self.shape = shape
        self.repeats_pictures = scene.repeats_pictures
        self.present = scene.present
        self.is_one_hot = is_goal and scene.has_one_hot_goal
        self.random = np.random.default_rng(0)
        self.seeds = count()
        self.pictures = [field(OBSERVATION_FIELD, picture(shape, seed)) for seed in range(PICTURES) if len(shape) == 3]
        self.columns = np.arange(math.prod(shape)) % 8
        axes = ENTITY_AXES if len(shape) == 2 else []
        self.end = ObservationProto(dimension_properties=axes, observation_type=int(is_goal)).SerializeToString()
        blank = ObservationProto(shape=shape, float_data={"data": [0] * len(self.columns)}).SerializeToString()
        self.start = field(OBSERVATION_FIELD, blank + self.end)[: -4 * len(self.columns) - len(self.end)]

    def values(self, states: np.ndarray) -> np.ndarray:
        values = states[:, self.columns].reshape(-1, *self.shape)
        if len(self.shape) == 2:  # as in Unity, the entities that are present come first
            counts = self.random.binomial(self.shape[0], self.present, (len(states), 1, 1))
            return np.where(np.arange(self.shape[0])[:, None] < counts, values + 1, 0)
        if self.is_one_hot:
            return np.eye(self.shape[0], dtype=np.float32)[values.argmax(axis=1)]
        return values

    def write(self, states: np.ndarray) -> list[bytes]:
        if self.pictures and not self.repeats_pictures:
            return [field(OBSERVATION_FIELD, picture(self.shape, next(self.seeds))) for _ in states]
        if self.pictures:
            return [self.pictures[int(4 * state[2]) % PICTURES] for state in states]
        return [self.start + row.tobytes() + self.end for row in self.values(states)]


class Player(BallScene):
    """Its figures reach from the first actions that it got to the last."""

    def __init__(self, scene: Scene, seed: int) -> None:
        super().__init__(scene.unity_ms, scene.agents, seed, scene.decision_period)
        self.choices = scene.choices
        self.is_solved = scene.is_solved
        self.behaviors = [f"{name}?team=0" for name in scene.names]
        goal = len(scene.sensors) - 1 if scene.has_goal else None
        self.sensors = [Sensor(tuple(shape), scene, index == goal) for index, shape in enumerate(scene.sensors)]
        if scene.choices:
            self.action_spec = {"num_discrete_actions": 1, "discrete_branch_sizes": [scene.choices]}
        self.figures = {"decisions": 0, "steps": 0, "unity_seconds": 0.0}

    def observations(self, states: np.ndarray) -> list[bytes]:
        return list(map(b"".join, zip(*(sensor.write(states) for sensor in self.sensors), strict=True)))

    def tilts(self, reply: bytes) -> np.ndarray:
        tilts = TILTS[action_bytes(reply, DISCRETE_ACTIONS).ravel()] if self.choices else super().tilts(reply)
        self.figures["last"] = time.time()
        self.figures.setdefault("first", self.figures["last"])
        self.figures["decisions"] += len(self.ball.get_steps(NAME)[0])
        return tilts

    def step(self, reply: bytes) -> bytes:
        began = time.perf_counter()
        if self.is_solved:
            self.ball._position[:] = self.ball._velocity[:] = 0
        message = super().step(reply)
        self.figures["steps"] += 1
        self.figures["unity_seconds"] += time.perf_counter() - began
        return message


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scene", type=json.loads)
    parser.add_argument("folder", type=Path, help="for its figures")
    parser.add_argument("--mlagents-port", type=int)
    options, _ = parser.parse_known_args()
    measured = play(options.mlagents_port, partial(Player, Scene(*options.scene))).figures
    (options.folder / f"player-{options.mlagents_port}.json").write_text(json.dumps(measured), encoding="utf-8")
