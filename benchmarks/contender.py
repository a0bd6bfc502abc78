"""One implementation, in its own environment, timed on request: `contender.py KIND OPTION SETTINGS_JSON`.

For each line of input, a number of seconds, it steps that long and prints the median seconds per update.
"""

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

Settings = dict[str, Any]
Stepper = tuple[Callable[[], object], int, str]  # one call, the updates in it, and the library's version


def is_ppo(settings: Settings) -> bool:
    return settings.get("trainer_type") == "ppo"


def minibatches(settings: Settings) -> int:
    """PPO is timed in whole epochs, so that the shuffle counts."""
    return settings["replay_size"] // settings["batch_size"]


def sacnb_stepper(option: str, settings: Settings) -> Stepper:
    import sacnb

    variant, _, updates = option.partition("/")
    learner = sacnb.build(sacnb.Workload(**settings), variant)
    count = int(updates or 1)
    calls = minibatches(settings) if is_ppo(settings) else 1
    return lambda: [learner.step(count) for _ in range(calls)], calls * count, sacnb.__version__


def mlagents_stepper(threads: str, settings: Settings) -> Stepper:
    """The body of the loop in ML-Agents' `_update_policy`, without its statistics reporting."""
    import stock
    import torch
    from mlagents.trainers.buffer import AgentBuffer, BufferKey, RewardSignalUtil

    if threads != "default":
        torch.set_num_threads(int(threads))
    network = {name: settings[name] for name in ("hidden_units", "num_layers", "normalize")}
    if settings["memory_size"]:
        network["memory"] = {name: settings[name] for name in ("memory_size", "sequence_length")}
    hyperparameters = {name: settings[name] for name in ("batch_size", "beta" if is_ppo(settings) else "init_entcoef")}
    behavior = {"hyperparameters": hyperparameters, "network_settings": network}
    optimizer = stock.optimizer_for(settings, behavior | {"trainer_type": settings.get("trainer_type", "sac")})
    policy = optimizer.policy
    buffer = AgentBuffer()
    random = np.random.default_rng(0)
    while buffer.num_experiences < settings["replay_size"]:
        episode = stock.random_episode(policy, 64, random)
        policy.actor.update_normalization(episode)
        if is_ppo(settings):
            per_signal = (RewardSignalUtil.rewards_key, RewardSignalUtil.returns_key, RewardSignalUtil.advantage_key)
            for key in (BufferKey.ADVANTAGES, BufferKey.DISCOUNTED_RETURNS, *(key("extrinsic") for key in per_signal)):
                episode[key].set(random.standard_normal(64, dtype=np.float32))
        episode.resequence_and_append(buffer, training_length=policy.sequence_length)

    def step() -> None:
        batch = buffer.sample_mini_batch(settings["batch_size"], policy.sequence_length)
        for name, signal in optimizer.reward_signals.items():
            batch[RewardSignalUtil.rewards_key(name)] = signal.evaluate(batch) * signal.strength
        optimizer.update(batch, settings["batch_size"] // policy.sequence_length)

    def epoch() -> None:
        buffer.shuffle(policy.sequence_length)
        size = settings["batch_size"]
        for first in range(0, minibatches(settings) * size, size):
            batch = buffer.make_mini_batch(first, first + size)
            optimizer.update(batch, size // policy.sequence_length)
            optimizer.update_reward_signals(batch)

    version = f"1.1.0, {torch.get_num_threads()} threads"
    return (epoch, minibatches(settings), version) if is_ppo(settings) else (step, 1, version)


def _has_camera(settings: Settings) -> bool:
    return len(settings["observations"][0]) == 3


def _spaces(settings: Settings) -> Any:
    """SB3's SAC has only continuous actions, so it gets one for each branch."""
    import gymnasium

    spaces = gymnasium.Env()
    spaces.observation_space = gymnasium.spaces.Box(-10, 10, (sum(shape[0] for shape in settings["observations"]),))
    if _has_camera(settings):
        spaces.observation_space = gymnasium.spaces.Box(0, 255, tuple(settings["observations"][0]), np.uint8)
    if settings["continuous"] or not is_ppo(settings):
        spaces.action_space = gymnasium.spaces.Box(-1, 1, (settings["continuous"] + len(settings["branches"]),))
    else:
        spaces.action_space = gymnasium.spaces.Discrete(*settings["branches"])
    return spaces


def _policy(settings: Settings) -> dict[str, Any]:
    """With a camera, the actor and the critic each get an encoder with the sizes of ML-Agents' `simple`."""
    width = settings["hidden_units"]
    layers = {"net_arch": [width] * settings["num_layers"]}
    if not _has_camera(settings):
        return {"policy": "MlpPolicy", "policy_kwargs": layers}
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Simple(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, width)
            channels, *sides = space.shape
            flat_size = 32 * np.prod([((side - 8) // 4 - 3) // 2 + 1 for side in sides])
            convolutions = nn.Conv2d(channels, 16, 8, 4), nn.LeakyReLU(), nn.Conv2d(16, 32, 4, 2), nn.LeakyReLU()
            self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(flat_size, width), nn.LeakyReLU())

        def forward(self, images: Any) -> Any:
            return self.layers(images)

    encoders = {"features_extractor_class": Simple, "share_features_extractor": False}
    return {"policy": "CnnPolicy", "policy_kwargs": layers | encoders}


def _observations(settings: Settings, random: Any, shape: tuple[int, ...]) -> Any:
    return random.integers(256, size=shape, dtype=np.uint8) if _has_camera(settings) else random.standard_normal(shape)


def _filled_ppo(algorithm: Any, settings: Settings) -> Any:
    """One `train` is one epoch."""
    from stable_baselines3.common.logger import Logger

    sizes = {"batch_size": settings["batch_size"], "n_steps": minibatches(settings) * settings["batch_size"]}
    model = algorithm(env=_spaces(settings), n_epochs=1, **_policy(settings), **sizes)
    model.set_logger(Logger(None, []))
    buffer = model.rollout_buffer
    random = np.random.default_rng(0)
    buffer.observations[:] = _observations(settings, random, buffer.observations.shape)
    for name in ("returns", "advantages", "values", *["actions"] * bool(settings["continuous"])):
        getattr(buffer, name)[:] = random.standard_normal(getattr(buffer, name).shape)
    buffer.log_probs[:] = -1.4 * (settings["continuous"] or 1)
    buffer.full = True
    return model


def _filled_model(algorithm: Any, settings: Settings) -> Any:
    from stable_baselines3.common.logger import Logger

    spaces = _spaces(settings)
    rows = settings["replay_size"]
    model = algorithm(env=spaces, batch_size=settings["batch_size"], buffer_size=rows, **_policy(settings))
    model.set_logger(Logger(None, []))
    random = np.random.default_rng(0)
    for _ in range(rows):
        obs, next_obs = _observations(settings, random, (2, 1, *spaces.observation_space.shape))
        actions = random.uniform(-1, 1, (1, *spaces.action_space.shape))
        model.replay_buffer.add(obs, next_obs, actions, random.normal(size=1), np.zeros(1), [{}])
    return model


def sb3_stepper(threads: str, settings: Settings) -> Stepper:
    import stable_baselines3
    import torch

    torch.set_num_threads(int(threads))
    if is_ppo(settings):
        return _filled_ppo(stable_baselines3.PPO, settings).train, minibatches(settings), stable_baselines3.__version__
    model = _filled_model(stable_baselines3.SAC, settings)
    return lambda: model.train(1, settings["batch_size"]), 1, stable_baselines3.__version__


def sbx_stepper(updates: str, settings: Settings) -> Stepper:
    import jax
    import sbx

    model = _filled_ppo(sbx.PPO, settings) if is_ppo(settings) else _filled_model(sbx.SAC, settings)
    count = minibatches(settings) if is_ppo(settings) else int(updates)

    def step() -> None:
        model.train(*() if is_ppo(settings) else (count, settings["batch_size"]))
        jax.block_until_ready(model.policy.actor_state)

    return step, count, f"{sbx.__version__}, JAX {jax.__version__}"


def rltools_stepper(option: str, settings: Settings) -> Stepper:
    """It cannot update alone, so each step also acts once in an environment that does nothing."""
    from importlib.metadata import version

    from rltools import SAC

    def environment() -> Any:
        spaces = _spaces(settings)
        obs = itertools.cycle(np.random.default_rng(0).standard_normal((1000, *spaces.observation_space.shape)))
        spaces.spec = SimpleNamespace(max_episode_steps=1000)
        spaces.reset = lambda seed=None: (next(obs), {})
        spaces.step = lambda action: (next(obs), 0.1, False, False, {})
        return spaces

    network = {"BATCH_SIZE": settings["batch_size"], "HIDDEN_DIM": settings["hidden_units"]}
    network["NUM_LAYERS"] = settings["num_layers"] + 1  # it counts the head
    sizes = {f"{role}_{name}": value for role in ("ACTOR", "CRITIC") for name, value in network.items()}
    sizes |= {"STEP_LIMIT": 10**9, "REPLAY_BUFFER_CAP": settings["replay_size"]}
    name = "_".join(map(str, ["size", settings["continuous"], *network.values()]))  # of its compiled module
    state = SAC(environment, enable_evaluation=False, interface_name=name, **sizes).State(0)
    for _ in range(settings["batch_size"] + 1):  # it starts to update once it has a batch
        state.step()
    return state.step, 1, version("rltools")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # RLtools prints from C++
    kind, option, settings = sys.argv[1:]
    steppers = {"sacnb": sacnb_stepper, "mlagents": mlagents_stepper, "sb3": sb3_stepper, "sbx": sbx_stepper}
    steppers["rltools"] = rltools_stepper
    step, updates, version = steppers[kind](option, json.loads(settings))
    for _ in range(1 if updates > 3 else 3):
        step()
    print(version, file=answers, flush=True)
    for line in sys.stdin:
        samples: list[float] = []
        end = time.perf_counter() + float(line)
        while time.perf_counter() < end or len(samples) * updates < 3:
            start = time.perf_counter()
            step()
            samples.append((time.perf_counter() - start) / updates)
        print(statistics.median(samples), file=answers, flush=True)


if __name__ == "__main__":
    main()
