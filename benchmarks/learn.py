"""`mlagents-learn` with the ball task in its own process in place of Unity. Takes mlagents-learn's arguments."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from mlagents.trainers import learn
from mlagents.trainers.simple_env_manager import SimpleEnvManager
from mlagents_envs.base_env import BaseEnv
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from sacnb.training.ball import BallBalance


def learn_on(make_environment: Callable[[int], BaseEnv], arguments: list[str]) -> None:
    def manager(factory: object, options: learn.RunOptions, count: int) -> SimpleEnvManager:
        return SimpleEnvManager(make_environment(options.env_settings.seed), EnvironmentParametersChannel())

    learn.SubprocessEnvManager = manager
    if torch.__version__ >= "2.6":  # so that the stock trainer can export too, and both runs do the same work
        torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    learn.run_cli(learn.parse_command_line(arguments))


if __name__ == "__main__":
    learn_on(lambda seed: BallBalance(seed=seed), sys.argv[1:])
