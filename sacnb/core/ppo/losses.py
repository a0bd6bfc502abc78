"""PPO's losses, as pure functions of the networks' outputs. docs/method.md lists the quirks kept from ML-Agents."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Batch, masked_weights
from ..networks import EPSILON, gaussian_log_density
from ..strategies import Rate

VALUE_WEIGHT = 0.5


class Losses(NamedTuple):
    """The scalar terms of PPO's loss, before weighting."""

    policy: Tensor
    entropy: Tensor
    value: Tensor


def log_probs_and_entropy(
    means: Tensor, sigma: Tensor, probabilities: Tensor, batch: Batch, first_choices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the stored actions' log-probabilities and each row's entropy.

    `means` is (rows, continuous size), `sigma` is (1, continuous size), and `probabilities` is (rows, choices).
    The log-probabilities have one column per continuous action and per branch.
    """
    log_probs = []
    entropies = []
    if means.shape[1]:
        log_probs.append(gaussian_log_density(batch.continuous_actions - means, sigma, EPSILON))
        entropies.append(0.5 * torch.log(2 * math.pi * math.e * sigma**2 + EPSILON).mean(dim=1))
    if len(first_choices):
        choice_log_probs = torch.log(probabilities + EPSILON)
        log_probs.append(choice_log_probs.gather(1, batch.discrete_actions + first_choices))
        entropies.append(-(probabilities * choice_log_probs).sum(dim=1))
    return torch.cat(log_probs, dim=1), sum(entropies[1:], entropies[0])


def value_errors(values: Tensor, returns: Tensor, batch: Batch, epsilon: Rate) -> Tensor:
    """Return the squared errors of the values.

    If the batch has old values, the error is clipped: moving further than epsilon from them gains nothing.
    """
    errors = (values - returns).square()
    if not (stored := [column for name, column in batch.others.items() if name.startswith("old_values/")]):
        return errors
    old_values = torch.stack(stored)
    clipped = old_values + (values - old_values).clamp(-epsilon, epsilon)  # type: ignore[arg-type]
    return torch.maximum(errors, (clipped - returns).square())


def ppo_losses(
    log_probs: Tensor, entropy: Tensor, values: Tensor, returns: Tensor, batch: Batch, epsilon: Rate
) -> Losses:
    """Return the clipped policy loss, the entropy and the value loss. `values` and `returns` are (signals, rows)."""
    assert batch.log_probs is not None
    assert batch.advantages is not None
    weights = masked_weights(batch.masks)
    advantages = batch.advantages[:, None]
    ratios = torch.exp(log_probs - batch.log_probs)  # each column is clipped separately
    clipped = ratios.clamp(1 - epsilon, 1 + epsilon)  # type: ignore[arg-type]
    gains = torch.minimum(ratios * advantages, clipped * advantages)
    return Losses(
        policy=-(gains.mean(dim=1) * weights).sum(),
        entropy=(entropy * weights).sum(),
        value=(value_errors(values, returns, batch, epsilon).mean(dim=0) * weights).sum(),
    )
