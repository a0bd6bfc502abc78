"""From trajectories to rows in a learner's buffer. Each algorithm says what it stores, and when that earns updates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .guard import Guard
from .layers import RunningStatistics
from .networks import Networks
from .rows import observations_in, padded
from .storage import Replay
from .workload import Columns, Workload


class Trajectory(NamedTuple):
    """Consecutive steps of one agent's episode.

    The columns are named as in a batch: `obs/0` and so on, the actions as sampled, `action_masks`, the actor's
    `memories` before each step, and `log_probs` if the algorithm stores them. `reward` and `group_reward` followed.
    """

    agent: Hashable
    columns: Columns
    final_obs: Sequence[np.ndarray]
    ended: bool
    interrupted: bool  # it ended at the step limit, where the task itself would have gone on

    @property
    def length(self) -> int:
        return len(self.columns["reward"])


class Recorded(NamedTuple):
    """One trajectory's. The arrays have a row per reward signal."""

    trajectory: Trajectory
    rows: slice  # of the columns
    rewards: np.ndarray
    values: np.ndarray  # V at each step, and then at the final observation


class Recorder(ABC):
    """It takes many trajectories at once, with the same outcome as one after the other."""

    needs_values = False  # from `networks.value`
    observations_per_step = 1  # how often the normalizer sees each

    def __init__(self, workload: Workload, networks: Networks, replay: Replay, guard: Guard) -> None:
        self.workload = workload
        self.networks = networks
        self.replay = replay
        self.guard = guard
        self.intrinsic_rewards: Callable[[Columns, Sequence[slice]], Columns] | None = None  # with each one's rows
        self._critic_memories: dict[Hashable, Tensor] = {}

    @abstractmethod
    def store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        """Add the algorithm's own columns, and put the rows into the buffer."""

    @abstractmethod
    def take_updates(self) -> int:
        """How many updates the steps so far have earned, that were not taken before."""

    def ending(self, trajectory: Trajectory) -> tuple[Sequence[np.ndarray], bool]:
        """The observation after the last step, and whether that step counts as done."""
        return trajectory.final_obs, trajectory.ended

    def in_sequences(self, columns: Columns, recorded: Sequence[Recorded]) -> list[Columns]:
        """The rows as a buffer takes them: with an LSTM, each trajectory is padded to whole sequences."""
        length = self.workload.steps_per_sequence
        if length == 1:
            return [columns]
        return [padded({name: values[each.rows] for name, values in columns.items()}, length) for each in recorded]

    def _visited(self, trajectories: Sequence[Trajectory]) -> list[np.ndarray]:
        """For each observation: every trajectory's steps, each followed by its final one."""
        parts: list[Sequence[np.ndarray]] = []
        for trajectory in trajectories:
            final_obs, _ = self.ending(trajectory)
            parts += [observations_in(trajectory.columns), [values[None] for values in final_obs]]
        visited = [np.concatenate(sensor, dtype=np.float32) for sensor in zip(*parts, strict=True)]
        self.guard.admit("observation", visited)
        return visited

    def _columns(self, trajectories: Sequence[Trajectory], visited: list[np.ndarray]) -> Columns:
        names = [name for name in trajectories[0].columns if not name.startswith("obs/")]
        columns = {name: np.concatenate([each.columns[name] for each in trajectories]) for name in names}
        rewards = columns.pop("reward") + columns.pop("group_reward")
        self.guard.admit("reward", [rewards])
        for signal in self.workload.reward_signals:
            strength = signal.strength if signal.name == "extrinsic" else 0
            columns[f"rewards/{signal.name}"] = strength * rewards

        lengths = [each.length for each in trajectories]
        columns["masks"] = np.ones_like(rewards)
        columns["dones"] = np.zeros_like(rewards)
        columns["dones"][np.cumsum(lengths) - 1] = [self.ending(each)[1] for each in trajectories]

        finals_before = np.repeat(np.arange(len(lengths)), lengths)
        places = np.arange(len(rewards)) + finals_before
        for index, values in enumerate(visited):
            columns[f"obs/{index}"] = values[places]
            if self.intrinsic_rewards or f"next_obs/{index}" in self.replay.shapes:
                columns[f"next_obs/{index}"] = values[places + 1]
        return columns

    def _normalized(self, visited: list[np.ndarray], spans: list[slice], observe: bool) -> list[Tensor]:
        """Each trajectory moves the normalizer, and is normalized before the next one does."""
        observations = self.observations_per_step if observe else 0
        obs = []
        for sensor, values in zip(self.networks.normalizer.sensors, visited, strict=True):
            if isinstance(sensor, RunningStatistics):
                values = sensor.normalize_in_turn(values, spans, observations)
            obs.append(torch.as_tensor(values, dtype=self.replay.dtype, device=self.replay.device))
        return obs

    def _remembering(self, trajectory: Trajectory, features: Tensor) -> tuple[Tensor, Tensor]:
        """V sequence by sequence, and at each step the memory that its sequence started with."""
        critic = self.networks.value
        length = self.workload.sequence_length
        memory = self._critic_memories.pop(trajectory.agent, features.new_zeros((1, self.workload.memory_size)))
        values = []
        memories = []
        for sequence in features[:-1].split(length):
            memories.append(memory.expand(len(sequence), -1))
            value, memory = critic.evaluate(sequence, memory[:, :0], memory)
            values.append(value)
        if not trajectory.ended:
            self._critic_memories[trajectory.agent] = memory
        values.append(critic.evaluate(features[-1:], memory[:, :0], memory)[0])
        return torch.cat(values, dim=1), torch.cat(memories)

    def _values(
        self, trajectories: Sequence[Trajectory], obs: list[Tensor], spans: list[slice], columns: Columns
    ) -> Tensor:
        """With an LSTM, it adds V's memories to the columns."""
        critic = self.networks.value
        features = critic.body.encoder(obs)
        if not self.workload.memory_size:
            return critic.evaluate(features, features[:, :0], features[:, :0])[0]
        passes = (self._remembering(each, features[span]) for each, span in zip(trajectories, spans, strict=True))
        values, memories = zip(*passes, strict=True)
        columns["critic_memories"] = torch.cat(memories).float().cpu().numpy()
        return torch.cat(values, dim=1)

    @torch.no_grad()
    def record(self, trajectories: Sequence[Trajectory], observe: bool = True, store: bool = True) -> list[Recorded]:
        edges = [0, *accumulate(each.length for each in trajectories)]
        rows = [slice(*pair) for pair in pairwise(edges)]
        spans = [slice(own.start + number, own.stop + number + 1) for number, own in enumerate(rows)]  # of `visited`
        visited = self._visited(trajectories)
        columns = self._columns(trajectories, visited)
        obs = self._normalized(visited, spans, observe)
        if self.intrinsic_rewards:
            columns |= self.intrinsic_rewards(columns, rows)
        rewards = np.array([columns[f"rewards/{signal.name}"] for signal in self.workload.reward_signals])
        values = rewards[:, :0]
        if self.needs_values or self.workload.memory_size:
            values = self._values(trajectories, obs, spans, columns)[..., 0].cpu().numpy()
        recorded = [
            Recorded(trajectory, own, rewards[:, own], values[:, span])
            for trajectory, own, span in zip(trajectories, rows, spans, strict=True)
        ]
        if store:
            self.store(columns, recorded)
        return recorded

    def forget_agents(self) -> None:
        self._critic_memories.clear()
