"""SAC's losses, as pure functions of the networks' outputs. docs/method.md lists the quirks kept from ML-Agents."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, masked_weights
from ..networks import Policy
from ..workload import Workload

DISCRETE_ENTROPY_SHARE = 0.2  # of a branch's largest possible entropy


class Values(NamedTuple):
    """The outputs of Q1, Q2, V and the target V, each shaped (signals, rows, choices or 1)."""

    q1_sampled: Tensor
    q1_replayed: Tensor
    q2_sampled: Tensor
    q2_replayed: Tensor
    value: Tensor
    target: Tensor


class Losses(NamedTuple):
    """The scalar losses of one SAC update."""

    policy: Tensor
    value: Tensor
    q1: Tensor
    q2: Tensor
    entropy: Tensor


class Constants:
    """The values in the losses that depend only on the workload. The tensors have the device and dtype of `like`."""

    def __init__(self, workload: Workload, like: Tensor) -> None:
        signals = workload.reward_signals
        branches = workload.branches
        self.signals = [signal.name for signal in signals]
        self.gammas = like.new_tensor([[signal.gamma] for signal in signals])
        self.ends_with_episode = like.new_tensor([[signal.ends_with_episode] for signal in signals])
        self.continuous_size = workload.continuous
        self.branches = len(branches)
        # (choices, branches): 1 where a choice belongs to a branch
        self.membership = like.new_tensor(np.eye(self.branches).repeat(branches, axis=0))
        self.first_choices = like.new_tensor(workload.first_choices).long()
        self.discrete_entropy_targets = like.new_tensor([DISCRETE_ENTROPY_SHARE * math.log(size) for size in branches])


def _half_squared_error(estimate: Tensor, backup: Tensor, row_weight: Tensor) -> Tensor:
    return (estimate - backup).square().sum() * (row_weight * (0.5 / len(estimate)))


def q_losses(values: Values, batch: Batch, row_weight: Tensor, constants: Constants) -> list[Tensor]:
    """Return Q1's and Q2's losses against the one-step backup from the target V."""
    assert batch.dones is not None
    rewards = torch.stack([batch.rewards[name] for name in constants.signals])
    backup = rewards + (1 - constants.ends_with_episode * batch.dones) * constants.gammas * values.target[..., 0]
    estimates = [values.q1_replayed, values.q2_replayed]
    if constants.branches:
        taken = (batch.discrete_actions + constants.first_choices).expand(len(rewards), -1, -1)
        estimates = [q.gather(2, taken) for q in estimates]
    return [_half_squared_error(q.mean(dim=2), backup, row_weight) for q in estimates]


def sac_losses(
    policy: Policy,
    values: Values,
    batch: Batch,
    log_coefs: tuple[Tensor, Tensor],
    constants: Constants,
) -> Losses:
    """Return the policy, value, Q and entropy losses. `log_coefs` are the (discrete, continuous) log-coefficients."""
    masks = batch.masks
    weights = masked_weights(masks)  # the policy and entropy losses skip padding
    row_weight = masks.any().to(masks.dtype) / len(masks)  # Q and V errors are averaged before the mask applies
    log_discrete, log_continuous = log_coefs  # the entropy loss is linear in these, not in the coefficients
    q1 = values.q1_sampled
    q2 = values.q2_sampled.detach()
    policy_terms = []
    entropy_terms = []
    if constants.branches:
        probabilities = policy.choice_log_probs.exp()
        negative_entropies = (probabilities * policy.choice_log_probs) @ constants.membership
        bonus = (log_discrete.exp() * negative_entropies).sum(dim=1)
        q1 = (q1 * probabilities).sum(dim=2)
        q2 = (q2 * probabilities.detach()).sum(dim=2)
        backup = (torch.minimum(q1.detach(), q2) - bonus.detach()) / constants.branches
        policy_terms.append(bonus - q1.mean(dim=0))
        shortfall = negative_entropies.detach() + constants.discrete_entropy_targets
        entropy_terms.append((log_discrete * shortfall).mean(dim=1))
    else:
        q1 = q1[..., 0]
        q2 = q2[..., 0]
        backup = torch.minimum(q1.detach(), q2)
    if constants.continuous_size:
        bonus = log_continuous.exp() * policy.log_prob
        # With hybrid actions ML-Agents adds this term where it otherwise subtracts it.
        backup = backup + bonus.detach() if constants.branches else backup - bonus.detach()
        policy_terms.append(bonus - q1.mean(dim=0))
        entropy_terms.append(log_continuous * (policy.log_prob.detach() - constants.continuous_size))
    q1_loss, q2_loss = q_losses(values, batch, row_weight, constants)
    return Losses(
        policy=(sum(policy_terms[1:], policy_terms[0]) * weights).sum(),
        value=_half_squared_error(values.value[..., 0], backup, row_weight),
        q1=q1_loss,
        q2=q2_loss,
        entropy=-(sum(entropy_terms[1:], entropy_terms[0]) * weights).sum(),
    )
