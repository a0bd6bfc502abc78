"""From an agent's consecutive steps to rows in the replay buffer. The kit and the plugin both go through here."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from sacnb.learner import Learner
from sacnb.training.guard import Guard
from sacnb.workloads.transitions import padded
from sacnb.workloads.workload import Columns


class Step(NamedTuple):
    obs: Sequence[np.ndarray]
    continuous: np.ndarray
    discrete: np.ndarray
    allowed: np.ndarray
    memory: np.ndarray  # the actor's, before it decided
    reward: float = 0.0  # what followed


class Recorder:
    def __init__(self, learner: Learner, guard: Guard) -> None:
        self.learner, self.guard = learner, guard
        self._critic_memories: dict[Hashable, torch.Tensor] = {}

    def columns(
        self, steps: Sequence[Step], final_obs: Sequence[np.ndarray], ended: bool, interrupted: bool
    ) -> Columns:
        """An interrupted episode is not done, and as in ML-Agents it bootstraps from its own last observation."""
        obs, continuous, discrete, allowed, memories, rewards = zip(*steps, strict=True)
        self.guard.admit("reward", [np.array(rewards)])
        columns = {}
        for index, last in enumerate(steps[-1].obs if interrupted else final_obs):
            values = np.array([*(step[index] for step in obs), last], np.float32)
            self.guard.admit("observation", [values])
            columns[f"obs/{index}"], columns[f"next_obs/{index}"] = values[:-1], values[1:]
        dones = np.zeros(len(steps), np.float32)
        dones[-1] = ended and not interrupted
        columns |= {
            "continuous_actions": np.array(continuous, np.float32),
            "discrete_actions": np.array(discrete, np.int64),
            "action_masks": np.array(allowed, np.float32),
            "dones": dones,
            "masks": np.ones_like(dones),
        }
        for signal in self.learner.workload.reward_signals:  # intrinsic rewards are computed when they are sampled
            columns[f"rewards/{signal.name}"] = np.array(rewards, np.float32) * (
                signal.strength * (signal.name == "extrinsic")
            )
        return columns | ({"memories": np.array(memories, np.float32)} if self.learner.workload.memory_size else {})

    def observations(self, columns: Columns) -> list[np.ndarray]:
        return [columns[f"obs/{index}"] for index in range(len(self.learner.workload.observations))]

    @torch.no_grad()
    def evaluate(self, agent: Hashable, columns: Columns, ended: bool) -> np.ndarray:
        """V's mean per reward signal. With an LSTM it adds V's memories to the columns, and keeps the last one."""
        workload, plan, networks = self.learner.workload, self.learner.plan, self.learner.networks
        plan.sync_normalizers(networks)
        obs = networks.shared(
            [torch.as_tensor(x, dtype=plan.dtype, device=plan.device) for x in self.observations(columns)]
        )
        rows = len(obs[0])
        length = workload.sequence_length if workload.memory_size else rows
        memory = self._critic_memories.pop(agent, obs[0].new_zeros((1, workload.memory_size)))
        values, memories = [], []
        for start in range(0, rows, length):
            memories.append(memory)
            value, memory = networks.value([x[start : start + length] for x in obs], memory[:, :0], memory)
            values.append(value)
        if workload.memory_size:
            columns["critic_memories"] = torch.cat(memories).repeat_interleave(length, 0)[:rows].float().cpu().numpy()
            if not ended:
                self._critic_memories[agent] = memory
        return torch.cat(values, dim=1).mean(dim=(1, 2)).cpu().numpy()

    def store(self, columns: Columns) -> None:
        self.learner.replay.add(padded(columns, self.learner.workload.steps_per_sequence))

    def forget_agents(self) -> None:
        self._critic_memories.clear()
