"""Conversion of trajectories to rows in a learner's buffer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .aliases import Array, Arrays, Columns
from .guard import Guard
from .layers import RunningStatistics
from .networks import Networks
from .rows import observations_in, padded
from .storage import Replay, laid_out_as_in
from .workload import Workload


class Trajectory(NamedTuple):
    """Consecutive steps of one agent's episode.

    The columns are named as in a batch: `obs/0` and so on, the actions as sampled, `action_masks`, the actor's
    `memories` before each step, and `log_probs` if the algorithm stores them. `reward` and `group_reward` are the
    rewards received after each step.
    """

    agent: Hashable
    columns: Columns
    final_obs: Arrays
    ended: bool
    interrupted: bool  # the episode was cut off at the step limit

    @property
    def length(self) -> int:
        return len(self.columns["reward"])


class Recorded(NamedTuple):
    """One trajectory's rows, rewards and value estimates. The arrays have one row per reward signal."""

    trajectory: Trajectory
    rows: slice  # its rows in the concatenated columns
    rewards: Array
    values: Array  # V at each step, and then at the final observation


@dataclass(eq=False)
class Recorder(ABC):
    """The base class for storing trajectories. A subclass defines what is stored and when updates are due.

    Recording many trajectories at once gives the same result as recording them one by one.
    """

    workload: Workload
    networks: Networks
    replay: Replay
    guard: Guard
    steps: int = 0  # of the environment, with those before a resume
    # Takes the columns and each trajectory's rows, and returns reward columns.
    intrinsic_rewards: Callable[[Columns, Sequence[slice]], Columns] | None = None
    engine_values: Callable[[Arrays], Array | None] | None = None  # `Runner.values`
    _critic_memories: dict[Hashable, Tensor] = field(default_factory=dict)

    needs_values = False  # whether `store` needs estimates from `networks.value`
    observations_per_step = 1  # how often the normalizer observes each step

    @abstractmethod
    def store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        """Add the algorithm-specific columns, and put the rows into the buffer."""

    @abstractmethod
    def take_updates(self) -> int:
        """Return the number of updates that have become due since the last call."""

    def ending(self, trajectory: Trajectory) -> tuple[Arrays, bool]:
        """Return the observations after the last step, and whether that step counts as done."""
        return trajectory.final_obs, trajectory.ended

    def in_sequences(self, columns: Columns, recorded: Sequence[Recorded]) -> list[Columns]:
        """Return the rows in chunks for the buffer. With an LSTM, each trajectory is padded to whole sequences."""
        length = self.workload.steps_per_sequence
        if length == 1:
            return [columns]
        return [padded({name: values[record.rows] for name, values in columns.items()}, length) for record in recorded]

    def _visited(self, trajectories: Sequence[Trajectory]) -> list[Array]:
        """Return one array per observation, with each trajectory's steps followed by its final observation."""
        parts = []
        for trajectory in trajectories:
            final_obs, _ = self.ending(trajectory)
            parts += [observations_in(trajectory.columns), [values[None] for values in final_obs]]
        visited = [np.concatenate(sensor, dtype=np.float32) for sensor in zip(*parts, strict=True)]
        self.guard.admit("observation", visited)
        return visited

    def _columns(self, trajectories: Sequence[Trajectory], visited: list[Array]) -> Columns:
        """Concatenate the trajectories' columns, and add the scaled rewards, masks, dones and observations."""
        names = [name for name in trajectories[0].columns if not name.startswith("obs/")]
        columns = {name: np.concatenate([trajectory.columns[name] for trajectory in trajectories]) for name in names}
        rewards = columns.pop("reward") + columns.pop("group_reward")
        self.guard.admit("reward", [rewards])
        for signal in self.workload.reward_signals:
            strength = signal.strength if signal.name == "extrinsic" else 0
            columns[f"rewards/{signal.name}"] = strength * rewards

        lengths = [trajectory.length for trajectory in trajectories]
        columns["masks"] = np.ones_like(rewards)
        columns["dones"] = np.zeros_like(rewards)
        columns["dones"][np.cumsum(lengths) - 1] = [self.ending(trajectory)[1] for trajectory in trajectories]

        finals_before = np.repeat(np.arange(len(lengths)), lengths)
        places = np.arange(len(rewards)) + finals_before
        for index, values in enumerate(visited):
            columns[f"obs/{index}"] = values[places]
            if self.intrinsic_rewards or f"next_obs/{index}" in self.replay.shapes:
                columns[f"next_obs/{index}"] = values[places + 1]
        return columns

    def _normalized(self, visited: list[Array], spans: list[slice], observe: bool) -> Arrays:
        """Return the normalized observations. With `observe`, each trajectory first updates the normalizer, in turn."""
        observations = self.observations_per_step if observe else 0
        obs = []
        for sensor, values in zip(self.networks.normalizer.sensors, visited, strict=True):
            if isinstance(sensor, RunningStatistics):
                values = sensor.normalize_in_turn(values, spans, observations)
            obs.append(values)
        return obs

    def _remembering(self, trajectory: Trajectory, features: Tensor) -> tuple[Tensor, Tensor]:
        """Run the recurrent critic over a trajectory; return its values and each step's sequence-start memory."""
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

    def _values(self, trajectories: Sequence[Trajectory], obs: Arrays, spans: list[slice], columns: Columns) -> Array:
        """Return V at every visited observation. With an LSTM, also add `critic_memories` to `columns`."""
        has_memory = self.workload.memory_size > 0
        if self.engine_values and not has_memory and (from_engine := self.engine_values(obs)) is not None:
            return from_engine
        place = partial(torch.as_tensor, dtype=self.replay.dtype, device=self.replay.device)
        tensors = [laid_out_as_in(self.replay, place(values)) for values in obs]
        if not has_memory:
            return self.networks.value.estimates(tensors).cpu().numpy()
        features = self.networks.value.body.encoder(tensors)
        passes = (
            self._remembering(trajectory, features[span]) for trajectory, span in zip(trajectories, spans, strict=True)
        )
        values, memories = zip(*passes, strict=True)
        columns["critic_memories"] = torch.cat(memories).float().cpu().numpy()
        return torch.cat(values, dim=1)[..., 0].cpu().numpy()

    @torch.no_grad()
    def record(self, trajectories: Sequence[Trajectory], observe: bool = True, store: bool = True) -> list[Recorded]:
        """Compute the trajectories' rewards and any values needed, and return one `Recorded` for each.

        `observe` updates the normalizer, and `store` adds the rows to the buffer.
        """
        edges = [0, *accumulate(trajectory.length for trajectory in trajectories)]
        rows = [slice(*pair) for pair in pairwise(edges)]
        # `visited` has one more row per trajectory, for the final observation.
        spans = [slice(steps.start + number, steps.stop + number + 1) for number, steps in enumerate(rows)]
        visited = self._visited(trajectories)
        columns = self._columns(trajectories, visited)
        obs = self._normalized(visited, spans, observe)
        if self.intrinsic_rewards:
            columns |= self.intrinsic_rewards(columns, rows)
        rewards = np.array([columns[f"rewards/{signal.name}"] for signal in self.workload.reward_signals])
        values = rewards[:, :0]
        if self.needs_values or self.workload.memory_size:
            values = self._values(trajectories, obs, spans, columns)
        recorded = [
            Recorded(trajectory, steps, rewards[:, steps], values[:, span])
            for trajectory, steps, span in zip(trajectories, rows, spans, strict=True)
        ]
        self.steps += edges[-1]
        if store:
            self.store(columns, recorded)
        return recorded

    def forget_agents(self) -> None:
        """Drop the critic's memories of unfinished episodes."""
        self._critic_memories.clear()
