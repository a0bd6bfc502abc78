"""One PPO update on one minibatch: the forward passes, the losses and one optimizer step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithm import Executor
from ..batch import Batch
from ..strategies import Rate
from ..workload import Workload
from .losses import VALUE_WEIGHT, Distribution, log_probs_and_entropy, ppo_losses
from .networks import PpoNetworks

NAMES = {"policy": "policy", "value": "V", "q": "policy and V"}  # the name of a pass, by role


class PpoUpdate:
    """A callable that runs one PPO update on a minibatch and returns the statistics."""

    def __init__(self, workload: Workload, networks: PpoNetworks, executor: Executor) -> None:
        self.workload = workload
        self.executor = executor
        example = executor.example()
        no_sigma = example.masks.new_zeros((1, 0))
        self.log_sigma: Any = networks.actor.continuous[0].log_sigma if workload.continuous else no_sigma
        self.first_choices = torch.tensor(np.cumsum([0, *workload.branches])[:-1], device=no_sigma.device)
        memories, critic_memories = example.first_memories(workload)
        arguments = example.obs, example.action_masks, memories, critic_memories.clone()
        self.passes = [
            (
                f"{NAMES[str(module.role)]} forward",
                executor.wrap(NAMES[str(module.role)], module, str(module.role), arguments),
            )
            for module in executor.q_passes().passes
        ]

    def __call__(self, batch: Batch, noise: Tensor, rates: Sequence[Rate]) -> list[Tensor]:
        executor = self.executor
        learning_rate, epsilon, beta = rates

        arguments = batch.obs, batch.action_masks, *batch.first_memories(self.workload)
        passes = [executor.later(phase, partial(forward, *arguments)) for phase, forward in self.passes]
        means, probabilities, values = (output for outputs in passes for output in outputs())

        with executor.phase("losses"):
            policy = Distribution(means, self.log_sigma.exp(), probabilities)
            log_probs, entropy = log_probs_and_entropy(policy, batch, self.first_choices)
            returns = torch.stack([batch.returns[signal.name] for signal in self.workload.reward_signals])
            losses = ppo_losses(log_probs, entropy, values[..., 0], returns, batch, epsilon)
            actor_loss = losses.policy - beta * losses.entropy
            critic_loss = VALUE_WEIGHT * losses.value

        executor.descend(
            learning_rate,
            value=[actor_loss + critic_loss] if self.workload.shared_critic else [actor_loss, critic_loss],
        )
        return [losses.policy.abs(), losses.value]
