"""A ball-balancing task with 3DBall's shapes, so that training needs no Unity."""

import numpy as np
from mlagents_envs import base_env as api

from sacnb.core.aliases import Array, NamedValues
from sacnb.core.errors import InputError
from sacnb.core.workload import Workload

from ..readers.load import load_workload

NAME = "Ball"
SECONDS_PER_STEP = 0.1
ROLLING_GRAVITY = 5 / 7 * 9.81  # a solid sphere that rolls without slipping
TILT_PER_STEP = np.radians(8)
STEEPEST_TILT = np.radians(28)
HALF_WIDTH = 3.0
STEP_REWARD = 0.1
FALL_REWARD = -1.0
EPISODE_STEPS = 200
# What each algorithm needs beyond 3DBall's settings, to learn the task in a short run.
QUICK_SETTINGS: dict[str, NamedValues] = {
    "sac": {"learning_rate": 2e-3, "init_entcoef": 0.1, "tau": 0.02, "max_steps": 20_000},
    "ppo": {"learning_rate": 1e-3, "buffer_size": 2048, "max_steps": 80_000},
}


def ball_workload(trainer_type: str = Workload.trainer_type) -> Workload:
    """Return a workload with 3DBall's sizes, and settings that learn the ball task in a short run."""
    return load_workload("3DBall", trainer_type=trainer_type, name=NAME, **QUICK_SETTINGS.get(trainer_type, {}))


class BallBalance(api.BaseEnv):
    """A ball-balancing environment with 3DBall's shapes that runs without Unity.

    Each agent tilts a square platform about two axes, and is rewarded while its ball stays on. It observes the two
    tilts and the ball's 3D position and velocity. The behaviour's name is "Ball".

    Args:
        discrete: If true, each axis has the actions down, hold and up, masked at the steepest tilt. Otherwise the
            actions are the two tilting speeds.
        agents: The number of agents, each with one platform.
        seed: The seed for the episodes' starting states.
        decision_period: The steps between an agent's decisions. Above 1, the agents take turns to decide, and repeat
            their action in between.

    Example:
        print(sacnb.train(sacnb.BallBalance(), sacnb.load_workload("3DBall"), steps=5000))
    """

    def __init__(self, discrete: bool = False, agents: int = 12, seed: int = 0, decision_period: int = 1) -> None:
        sensor = api.ObservationSpec((8,), (api.DimensionProperty.NONE,), api.ObservationType.DEFAULT, "ball")
        self._spec = api.BehaviorSpec([sensor], api.ActionSpec(0, (3, 3)) if discrete else api.ActionSpec(2, ()))
        self._discrete = discrete
        self._period = decision_period
        self._random = np.random.default_rng(seed)
        self._tilt, self._position, self._velocity, self._command = np.zeros((4, agents, 2))
        self._ids = np.arange(agents, dtype=np.int32)
        self._age = np.zeros(agents, int)
        self._reward = np.zeros(agents)
        self.reset()

    @property
    def behavior_specs(self) -> api.BehaviorMapping:
        return api.BehaviorMapping({NAME: self._spec})

    def _restart(self, chosen: Array) -> None:
        """Start new episodes for the chosen agents."""
        for state, extent in ((self._tilt, np.radians(10)), (self._position, 1.5), (self._velocity, 0.5)):
            state[chosen] = self._random.uniform(-extent, extent, (len(chosen), 2))
        self._age[chosen] = self._reward[chosen] = self._command[chosen] = 0

    def _report(self, chosen: Array) -> NamedValues:
        """Return the fields that decision steps and terminal steps share, for the chosen agents."""
        tilt = self._tilt[chosen]
        position = self._position[chosen]
        velocity = self._velocity[chosen]
        height, climb = (-(along * np.sin(tilt)).sum(axis=1) for along in (position, velocity))
        return {
            "obs": [np.column_stack([tilt, position, height, velocity, climb]).astype(np.float32)],
            "reward": self._reward[chosen].astype(np.float32),
            "agent_id": chosen,
            "group_id": np.zeros_like(chosen),
            "group_reward": np.zeros(len(chosen), np.float32),
        }

    def _publish(self, ended: Array, interrupted: Array) -> None:
        """Build the steps that `get_steps` returns, and restart the agents whose episodes ended."""

        self._terminal = api.TerminalSteps(interrupted=interrupted, **self._report(ended))
        self._restart(ended)
        deciding = self._ids[((self._age + self._ids) % self._period == 0) | (self._age == 0)]
        blocked = None
        if self._discrete:
            blocked = [tilts[:, None] * [-1, 0, 1] >= STEEPEST_TILT for tilts in self._tilt[deciding].T]
        self._decisions = api.DecisionSteps(action_mask=blocked, **self._report(deciding))
        self._reward[deciding] = 0

    def reset(self) -> None:
        self._restart(self._ids)
        self._publish(self._ids[:0], np.zeros(0, bool))

    def step(self) -> None:
        self._tilt[:] = np.clip(self._tilt + TILT_PER_STEP * self._command, -STEEPEST_TILT, STEEPEST_TILT)
        self._velocity += SECONDS_PER_STEP * ROLLING_GRAVITY * np.sin(self._tilt)
        self._position += SECONDS_PER_STEP * self._velocity
        self._age += 1
        fallen = np.abs(self._position).max(axis=1) > HALF_WIDTH
        self._reward += np.where(fallen, FALL_REWARD, STEP_REWARD)
        ended = self._ids[fallen | (self._age >= EPISODE_STEPS)]
        self._publish(ended, ~fallen[ended])

    def _command_of(self, action: api.ActionTuple) -> Array:
        """Convert actions to tilting speeds from -1 to 1."""
        return action.discrete - 1 if self._discrete else np.clip(action.continuous, -1, 1)

    def set_actions(self, behavior_name: str, action: api.ActionTuple) -> None:
        self._command[self._decisions.agent_id] = self._command_of(action)

    def set_action_for_agent(self, behavior_name: str, agent_id: int, action: api.ActionTuple) -> None:
        self._command[agent_id] = self._command_of(action)[0]

    def get_steps(self, behavior_name: str) -> tuple[api.DecisionSteps, api.TerminalSteps]:
        if behavior_name != NAME:
            raise InputError(f"the ball task's behaviour is {NAME!r}, not {behavior_name!r}")
        return self._decisions, self._terminal

    def close(self) -> None:
        """Do nothing, since there is nothing to release."""
