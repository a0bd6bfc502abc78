"""One SAC update: forward passes, losses, three optimizer steps and the soft update."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..algorithm import Executor
from ..batch import Batch
from ..networks import Policy
from ..strategies import Rate
from ..workload import Workload
from .losses import Constants, Values, sac_losses
from .networks import SacNetworks


class SacUpdate:
    """A callable that runs one SAC update on a batch and returns the statistics."""

    def __init__(self, workload: Workload, networks: SacNetworks, executor: Executor) -> None:
        self.workload = workload
        self.executor = executor
        self.log_coefs = networks.log_discrete_coefs, networks.log_continuous_coef
        example = executor.example()
        wrap = executor.wrap
        obs = example.obs
        actions = example.continuous_actions
        memories, _ = example.first_memories(workload)
        self.constants = Constants.of(workload, str(actions.device), actions.dtype)
        self.actor = wrap("policy", networks.actor, "policy", (obs, example.action_masks, memories, actions))
        self.value = wrap("V", networks.value, "value", (obs, actions, memories))
        self.target = wrap("target V", networks.target, "value", (obs, actions, memories))
        passes, encoders = executor.q_passes()
        self.q_encoders = [wrap(f"Q encoder {n}", encoder, "q", (obs,)) for n, encoder in enumerate(encoders, 1)]
        q_example = [encoder(obs).detach() for encoder in encoders] or obs, actions, actions.clone(), memories
        self.q_passes = [(wrap(f"Q pass {n}", q, "q", q_example), bool(q.needs_grad)) for n, q in enumerate(passes, 1)]

    def _target_values(self, batch: Batch, memories: Tensor) -> Tensor:
        """Return the target V of the next observations."""
        actions = batch.continuous_actions
        length = self.workload.sequence_length
        if self.workload.memory_size:  # the next step's memory is not stored, so V takes one step to get it
            _, memories = self.value([obs[::length] for obs in batch.obs], actions[::length], memories)
        values, _ = self.target(batch.next_obs, actions, memories)
        return values

    def __call__(self, batch: Batch, noise: Tensor, rates: Sequence[Rate]) -> list[Tensor]:
        executor = self.executor
        later = self.executor.later
        (learning_rate,) = rates
        obs = batch.obs
        replayed = batch.continuous_actions
        memories, critic_memories = batch.first_memories(self.workload)

        # These passes need only the batch.
        policy = later("policy forward", lambda: Policy(*self.actor(obs, batch.action_masks, memories, noise)))
        value = later("V forward", lambda: self.value(obs, replayed, critic_memories)[0])
        target = later("target", lambda: self._target_values(batch, critic_memories), needs_grad=False)
        q_features = [later("Q forward", partial(encoder, obs)) for encoder in self.q_encoders]

        # Q waits for its features and for any sampled actions. Q always starts from a zero memory.
        q_inputs = [features() for features in q_features] or obs
        sampled = policy().actions if self.workload.continuous else replayed
        q_arguments = q_inputs, sampled, replayed, torch.zeros_like(critic_memories)
        q_passes = [later("Q forward", partial(q, *q_arguments), needs_grad) for q, needs_grad in self.q_passes]
        q1_sampled, q1_replayed, q2_sampled, q2_replayed = (q for outputs in q_passes for q in outputs())

        values = Values(q1_sampled, q1_replayed, q2_sampled, q2_replayed, value(), target())
        with executor.phase("losses"):
            losses = sac_losses(policy(), values, batch, self.log_coefs, self.constants)

        critics = [losses.q1, losses.q2, losses.value]
        executor.descend(learning_rate, policy=[losses.policy], value=critics, entropy=[losses.entropy])
        executor.update_targets()

        with executor.phase("statistics"):
            discrete_coef, continuous_coef = (log_coef.detach().exp().mean() for log_coef in self.log_coefs)
        return [losses.policy, losses.value, losses.q1, losses.q2, discrete_coef, continuous_coef]
