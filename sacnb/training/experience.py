"""From agents' consecutive steps to rows in a learner's buffer. The kit and the plugin both go through here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sacnb.learner import Learner
from sacnb.training.guard import Guard
from sacnb.workloads.transitions import padded
from sacnb.workloads.workload import Columns


class Step(NamedTuple):
    obs: Sequence[np.ndarray]
    continuous: np.ndarray  # as sampled
    discrete: np.ndarray
    allowed: np.ndarray
    memory: np.ndarray  # the actor's, before it decided
    log_probs: np.ndarray
    reward: float = 0.0  # what followed


class Segment(NamedTuple):
    """Some steps of one agent's episode: what ML-Agents calls a trajectory."""

    agent: Hashable
    steps: Sequence[Step]
    final_obs: Sequence[np.ndarray]
    ended: bool
    interrupted: bool  # it ended at the step limit, where the task itself would have gone on


class Recorded(NamedTuple):
    """One segment's. The arrays have a row per reward signal."""

    segment: Segment
    rows: slice  # of the columns
    rewards: np.ndarray
    values: np.ndarray  # V at each step, and then at the final observation


class Recorder(ABC):
    """It takes many segments at once, with the same outcome as one after the other."""

    needs_values = True
    observations_per_step = 1  # how often the normalizer sees each

    def __init__(self, learner: Learner, guard: Guard) -> None:
        self.learner, self.workload, self.guard = learner, learner.workload, guard
        self.intrinsic_rewards: Callable[[Columns, Sequence[slice]], Columns] | None = None  # gets each segment's rows
        self._critic_memories: dict[Hashable, Tensor] = {}

    @abstractmethod
    def _ending(self, segment: Segment) -> tuple[Sequence[np.ndarray], bool]:
        """The observation after the last step, and whether that step counts as done."""

    @abstractmethod
    def _store(self, columns: Columns, recorded: Sequence[Recorded]) -> None: ...

    @abstractmethod
    def take_updates(self) -> int:
        """How many updates the steps so far have earned, that were not taken before."""

    def _visited(self, segments: Sequence[Segment]) -> list[np.ndarray]:
        """For each observation: every segment's steps, each followed by its final one."""
        moments = [obs for each in segments for obs in (*(step.obs for step in each.steps), self._ending(each)[0])]
        visited = [np.array(values, np.float32) for values in zip(*moments, strict=True)]
        self.guard.admit("observation", visited)
        return visited

    def _columns(self, segments: Sequence[Segment], visited: list[np.ndarray], ends: list[int]) -> Columns:
        steps = (step for segment in segments for step in segment.steps)
        _, continuous, discrete, allowed, memories, log_probs, rewards = zip(*steps, strict=True)
        self.guard.admit("reward", [np.array(rewards)])
        columns: Columns = {
            "continuous_actions": np.array(continuous, np.float32),
            "discrete_actions": np.array(discrete, np.int64),
            "action_masks": np.array(allowed, np.float32),
            "memories": np.array(memories, np.float32),
            "log_probs": np.array(log_probs, np.float32),
            "masks": np.ones(len(rewards), np.float32),
            "dones": np.zeros(len(rewards), np.float32),
        }
        columns["dones"][[end - 1 for end in ends]] = [self._ending(segment)[1] for segment in segments]
        places = np.arange(len(rewards)) + np.searchsorted(ends, np.arange(len(rewards)), side="right")
        for index, values in enumerate(visited):
            columns[f"obs/{index}"], columns[f"next_obs/{index}"] = values[places], values[places + 1]
        for signal in self.workload.reward_signals:
            strength = signal.strength if signal.name == "extrinsic" else 0
            columns[f"rewards/{signal.name}"] = strength * np.array(rewards, np.float32)
        return columns

    def _normalized(self, visited: list[np.ndarray], spans: list[slice], observe: bool) -> list[Tensor]:
        """Each segment moves the normalizer, and is normalized before the next one does."""
        plan, normalizer = self.learner.plan, self.learner.networks.normalizer
        obs = [torch.as_tensor(values, dtype=plan.dtype, device=plan.device) for values in visited]
        if not self.workload.normalize:
            return obs
        parts = []
        for span in spans:
            for _ in range(self.observations_per_step if observe else 0):
                normalizer.observe([values[span.start : span.stop - 1] for values in obs])
            parts.append(normalizer([values[span] for values in obs]))
        return [torch.cat(values) for values in zip(*parts, strict=True)]

    def _remembering(self, segment: Segment, features: Tensor) -> tuple[Tensor, Tensor]:
        """V sequence by sequence, and at each step the memory that its sequence started with."""
        critic, length = self.learner.networks.value, self.workload.sequence_length
        memory = self._critic_memories.pop(segment.agent, features.new_zeros((1, self.workload.memory_size)))
        values, memories = [], []
        for sequence in features[:-1].split(length):
            memories.append(memory.expand(len(sequence), -1))
            value, memory = critic.evaluate(sequence, memory[:, :0], memory)
            values.append(value)
        if not segment.ended:
            self._critic_memories[segment.agent] = memory
        values.append(critic.evaluate(features[-1:], memory[:, :0], memory)[0])
        return torch.cat(values, dim=1), torch.cat(memories)

    def _values(self, segments: Sequence[Segment], obs: list[Tensor], spans: list[slice], columns: Columns) -> Tensor:
        """With an LSTM, it adds V's memories to the columns."""
        critic = self.learner.networks.value
        features = critic.body.encoder(obs)
        if not self.workload.memory_size:
            return critic.evaluate(features, features[:, :0], features[:, :0])[0]
        passes = (self._remembering(segment, features[span]) for segment, span in zip(segments, spans, strict=True))
        values, memories = zip(*passes, strict=True)
        columns["critic_memories"] = torch.cat(memories).float().cpu().numpy()
        return torch.cat(values, dim=1)

    @torch.no_grad()
    def record(self, segments: Sequence[Segment], observe: bool = True, store: bool = True) -> list[Recorded]:
        edges = [0, *accumulate(len(segment.steps) for segment in segments)]
        rows = [slice(*pair) for pair in pairwise(edges)]
        spans = [slice(own.start + number, own.stop + number + 1) for number, own in enumerate(rows)]
        visited = self._visited(segments)
        columns, obs = self._columns(segments, visited, edges[1:]), self._normalized(visited, spans, observe)
        if self.intrinsic_rewards:
            columns |= self.intrinsic_rewards(columns, rows)
        rewards = np.array([columns[f"rewards/{signal.name}"] for signal in self.workload.reward_signals])
        values = rewards[:, :0]
        if self.needs_values or self.workload.memory_size:
            values = self._values(segments, obs, spans, columns)[..., 0].cpu().numpy()
        recorded = [
            Recorded(segment, own, rewards[:, own], values[:, span])
            for segment, own, span in zip(segments, rows, spans, strict=True)
        ]
        if store:
            self._store(columns, recorded)
        return recorded

    def _padded(self, columns: Columns, recorded: Sequence[Recorded]) -> list[Columns]:
        """In whole sequences."""
        if (length := self.workload.steps_per_sequence) == 1:
            return [columns]
        return [padded({name: values[each.rows] for name, values in columns.items()}, length) for each in recorded]

    def forget_agents(self) -> None:
        self._critic_memories.clear()


class ReplayRecorder(Recorder):
    """For SAC."""

    _owed = 0.0  # updates; only steps stored here earn them, so a resume brings no burst

    def _ending(self, segment: Segment) -> tuple[Sequence[np.ndarray], bool]:
        """An interrupted episode is not done, and as in ML-Agents it bootstraps from its own last observation."""
        return (segment.steps[-1].obs, False) if segment.interrupted else (segment.final_obs, segment.ended)

    def _store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        replay, workload = self.learner.replay, self.workload
        for sequences in self._padded(columns, recorded):
            replay.add(sequences)
        if len(replay) >= min(max(workload.rows, workload.buffer_init_steps), replay.capacity):
            self._owed += len(columns["masks"]) / workload.steps_per_update

    def take_updates(self) -> int:
        count, self._owed = divmod(self._owed, 1)
        return int(count)
