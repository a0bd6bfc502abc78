"""Real ML-Agents 1.1.0, set up for given shapes. Runs in ML-Agents' own environment and imports no sacnb."""

from typing import Any

import numpy as np
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers.action_info import ActionInfo  # noqa: F401  (ML-Agents' imports are circular without it)
from mlagents.trainers.buffer import AgentBuffer, BufferKey
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.ppo.trainer import PPOTrainer
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents.trainers.settings import RunOptions
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.trajectory import AgentExperience, Trajectory
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, DimensionProperty, ObservationSpec, ObservationType


def behavior_spec(shapes: dict[str, Any]) -> BehaviorSpec:
    plain = DimensionProperty.NONE
    spatial = DimensionProperty.TRANSLATIONAL_EQUIVARIANCE
    by_rank = [None, (plain,), (DimensionProperty.VARIABLE_SIZE, plain), (plain, spatial, spatial)]
    sensors = [
        ObservationSpec(tuple(shape), by_rank[len(shape)], ObservationType(int(i in shapes.get("goals", ()))), str(i))
        for i, shape in enumerate(shapes["observations"])
    ]
    return BehaviorSpec(sensors, ActionSpec(shapes.get("continuous", 0), tuple(shapes.get("branches", ()))))


def optimizer_for(shapes: dict[str, Any], behavior: dict[str, Any]) -> Any:
    register_trainer_plugins()
    settings = RunOptions.from_dict({"behaviors": {"Agent": {"trainer_type": "sac", **behavior}}}).behaviors["Agent"]
    trainer = {"sac": SACTrainer, "ppo": PPOTrainer}[settings.trainer_type]("Agent", 1, settings, True, False, 0, "")
    trainer.policy = trainer.create_policy(None, behavior_spec(shapes))
    return trainer.create_optimizer()


def random_episode(policy: TorchPolicy, steps: int, random: np.random.Generator) -> AgentBuffer:
    """With every field that a real trajectory has, since sampling copies them all."""
    sensors, actions = policy.behavior_spec

    def observe() -> list[np.ndarray]:
        return [random.random(sensor.shape, dtype=np.float32) for sensor in sensors]

    def experience(done: bool) -> AgentExperience:
        drawn = actions.random_action(1)
        action = type(drawn)(continuous=drawn.continuous[0], discrete=drawn.discrete[0])
        log_probs = LogProbsTuple(continuous=0 * action.continuous - 1, discrete=0 * action.discrete - 1)
        mask = [
            np.arange(size) == (chosen + 1) % size
            for size, chosen in zip(actions.discrete_branches, action.discrete, strict=True)
        ]
        memory = 0.1 * random.standard_normal(policy.m_size, dtype=np.float32) if policy.use_recurrent else None
        return AgentExperience(
            observe(),
            float(random.normal()),
            done,
            action,
            log_probs,
            mask or None,
            action.discrete,
            False,
            memory,
            [],
            0.0,
        )

    episode = Trajectory(
        [experience(step == steps - 1) for step in range(steps)], observe(), [], "0", "Agent"
    ).to_agentbuffer()
    if policy.use_recurrent:
        episode[BufferKey.CRITIC_MEMORY].set([-memory for memory in episode[BufferKey.MEMORY]])
    return episode
