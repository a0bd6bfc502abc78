"""The one update: forward passes, losses, three descents and the soft update."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sacnb.algorithms.sac.losses import Constants, Losses, Policy, Values, sac_losses
from sacnb.core.batch import Batch, equal_slices
from sacnb.core.strategies import Objective, Task
from sacnb.workloads.transitions import synthetic_rows

if TYPE_CHECKING:
    from sacnb.learner import SAC


class Update:
    def __init__(self, sac: "SAC") -> None:
        self.workload, self.plan, self.networks, self.clock = sac.workload, sac.plan, sac.networks, sac.clock
        self.groups = sac.groups
        self.constants = Constants.of(self.workload, self.plan.device, self.plan.dtype)
        self.adams = [self.plan.adam(group) for group in self.groups]
        self.blended = list[Tensor](self.networks.target.parameters()), list[Tensor](self.networks.value.parameters())
        self.log_coefs = self.networks.log_discrete_coefs, self.networks.log_continuous_coef
        self._wrap_networks()

    def _wrap_networks(self) -> None:
        networks, wrap = self.networks, self.plan.wrap
        rows = synthetic_rows(self.workload, self.workload.rows, np.random.default_rng(0))
        example = Batch.from_columns(rows).map(lambda x: x.to(self.plan.device, self.plan.dtype))
        obs, actions, memories = example.obs, example.continuous_actions, self._first(example, "memories")
        self.actor = wrap(networks.actor, "policy", (obs, example.action_masks, memories, actions))
        self.value = wrap(networks.value, "value", (obs, actions, memories))
        self.target = wrap(networks.target, "value", (obs, actions, memories))
        passes, encoders = self.plan.q_passes(networks, self.workload)
        self.q_encoders = [wrap(encoder, "q", (obs,)) for encoder in encoders]
        inputs = [encoder(obs).detach() for encoder in encoders] or obs
        self.q_passes = [
            (wrap(q, "q", (inputs, actions, actions.clone(), memories)), bool(q.needs_grad)) for q in passes
        ]

    @property
    def wrapped(self) -> dict[str, Any]:
        """What runs in place of each network, by name."""
        named = {"policy": self.actor, "V": self.value, "target V": self.target}
        named |= {f"Q encoder {number}": each for number, each in enumerate(self.q_encoders, 1)}
        return named | {f"Q pass {number}": each for number, (each, _) in enumerate(self.q_passes, 1)}

    def _first(self, batch: Batch, name: str) -> Tensor:
        """The memory at the start of each sequence; of width 0 without an LSTM."""
        if not self.workload.memory_size:
            return batch.dones.new_empty((len(batch.dones), 0))
        return getattr(batch, name)[:: self.workload.sequence_length]

    def _task(self, phase: str, function: Callable[..., Any], *inputs: Any, needs_grad: bool = True) -> Task:
        def run() -> Any:
            with self.clock(phase):
                return function(*inputs)

        return Task(run, needs_grad)

    def _target_values(self, batch: Batch, memories: Tensor) -> Tensor:
        actions, length = batch.continuous_actions, self.workload.sequence_length
        if self.workload.memory_size:  # the next step's memory is not stored, so V takes one step to get it
            memories = self.value([obs[::length] for obs in batch.obs], actions[::length], memories)[1]
        return self.target(batch.next_obs, actions, memories)[0]

    def forward(self, batch: Batch, noise: Tensor) -> tuple[Policy, Values]:
        with self.clock("conversion"):
            self.plan.sync_normalizers(self.networks)
            batch = replace(batch, obs=self.networks.shared(batch.obs), next_obs=self.networks.shared(batch.next_obs))
            memories, critic_memories = self._first(batch, "memories"), self._first(batch, "critic_memories")
        obs, replayed = batch.obs, batch.continuous_actions

        def q_tasks(inputs: list[Tensor], sampled: Tensor) -> list[Task]:
            arguments = inputs, sampled, replayed, torch.zeros_like(critic_memories)  # Q never sees a stored memory
            return [self._task("Q forward", q, *arguments, needs_grad=needs_grad) for q, needs_grad in self.q_passes]

        q_waits = bool(self.workload.continuous or self.q_encoders)  # for the sampled actions, or its features
        outputs, (value, _), target, *q_outputs = self.plan.schedule(
            [
                self._task("policy forward", self.actor, obs, batch.action_masks, memories, noise),
                self._task("V forward", self.value, obs, replayed, critic_memories),
                self._task("target", self._target_values, batch, critic_memories, needs_grad=False),
                *(self._task("Q forward", encoder, obs) for encoder in self.q_encoders),
                *([] if q_waits else q_tasks(obs, replayed)),
            ]
        )
        policy = Policy(*outputs)
        if q_waits:
            q_outputs = self.plan.schedule(q_tasks(q_outputs or obs, policy.actions))
        return policy, Values._make([*(q for own in q_outputs for q in own), value, target])

    def objectives(self, losses: Losses, learning_rate: float | Tensor) -> list[Objective]:
        terms = [losses.policy], [losses.q1, losses.q2, losses.value], [losses.entropy]
        return [
            Objective(f"{group.name} backward + step", own, group.parameters, partial(adam, learning_rate))
            for group, own, adam in zip(self.groups, terms, self.adams, strict=True)
        ]

    def run(self, batch: Batch, noise: Tensor, learning_rate: float | Tensor) -> Tensor:
        """The whole update. It never waits for the device."""
        with torch.enable_grad():
            policy, values = self.forward(batch, noise)
            with self.clock("losses"):
                losses = sac_losses(policy, values, batch, self.log_coefs, self.constants)
            self.plan.descend(self.objectives(losses, learning_rate), self.clock)
        with torch.no_grad():
            with self.clock("soft update"):
                self.plan.soft_update(*self.blended, self.workload.tau)
            with self.clock("statistics"):
                return torch.stack([*losses[:4], *(log_coef.exp().mean() for log_coef in self.log_coefs)])

    def one(self, batch: Batch, noise: Tensor, learning_rate: float) -> list[float]:
        """The four losses and the two mean entropy coefficients, in the order of `STATISTICS`."""
        return self.run(batch, noise, learning_rate).tolist()

    def __call__(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> list[list[float]]:
        """One update on each of as many equal parts of the batch."""
        if updates == 1:
            return [self.one(batch, noise, learning_rate)]
        parts = equal_slices(len(noise), updates)
        return [self.one(batch.part(rows), noise[rows], learning_rate) for rows in parts]
