"""`mlagents-learn` with the ball task in place of Unity, in a worker of ML-Agents' own environment manager.

The ball's state is repeated to fill observations of the given shape, such as 8 or 1x84x84.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from mlagents.trainers import learn
from stock import behavior_spec

from sacnb.training.ball import BallBalance


class Ball(BallBalance):
    academy_capabilities = None

    def __init__(self, shape: tuple[int, ...], **options: Any) -> None:
        self.shape = shape
        super().__init__(**options)
        self._spec = self._spec._replace(observation_specs=behavior_spec({"observations": [shape]}).observation_specs)

    def _observe(self, chosen: np.ndarray) -> list[np.ndarray]:
        (state,), size = super()._observe(chosen), math.prod(self.shape)
        return [state[:, np.arange(size) % 8].reshape(len(chosen), *self.shape)]


def learn_on_ball(arguments: list[str], shape: tuple[int, ...] = (8,), **task: Any) -> None:
    options = learn.parse_command_line(arguments)
    seed = max(options.env_settings.seed, 0)
    learn.create_environment_factory = lambda *_: lambda worker, channels: Ball(shape, seed=seed + worker, **task)
    if torch.__version__ >= "2.6":  # so that the stock trainer can export too, and both runs do the same work
        torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    learn.run_cli(options)


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))
