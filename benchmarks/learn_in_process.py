"""`mlagents-learn` with the ball task in its own process in place of Unity. Takes mlagents-learn's arguments."""

from functools import partial

import torch
from mlagents.trainers import learn
from mlagents.trainers.simple_env_manager import SimpleEnvManager
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from sacnb.training.ball import BallBalance


def ball_manager(factory: object, options: learn.RunOptions, count: int) -> SimpleEnvManager:
    return SimpleEnvManager(BallBalance(seed=options.env_settings.seed), EnvironmentParametersChannel())


if __name__ == "__main__":
    learn.SubprocessEnvManager = ball_manager
    if torch.__version__ >= "2.6":  # so that the stock trainer can export too, and both runs do the same work
        torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    learn.main()
