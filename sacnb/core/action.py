"""The policy on a batch of agents: arrays in, arrays out."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sacnb.algorithms.sac.losses import Policy
from sacnb.algorithms.sac.networks import EPSILON

if TYPE_CHECKING:
    from sacnb.learner import SAC


class Action(NamedTuple):
    """One row per agent. An unused field has width 0."""

    continuous: np.ndarray
    discrete: np.ndarray
    memories: np.ndarray
    sigma: np.ndarray
    probabilities: np.ndarray

    @property
    def entropy(self) -> np.ndarray:
        """What ML-Agents reports as `Policy/Entropy`."""
        gaussian = 0.5 * np.log(2 * math.pi * math.e * self.sigma**2 + EPSILON).sum(axis=1)
        categorical = -(self.probabilities * np.log(self.probabilities + EPSILON)).sum(axis=1)
        return gaussian / max(self.sigma.shape[1], 1) + categorical


class Acting:
    """Returns the continuous actions, next memories, sigma and choice probabilities. ML-Agents' whole actor runs."""

    def __init__(self, sac: "SAC") -> None:
        self.plan, self.networks = sac.plan, sac.networks
        self.actor: Callable[..., Any] | None = None

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=self.plan.dtype, device=self.plan.device)

    def evaluate(self, obs: list[Tensor], action_masks: Tensor, memories: Tensor, noise: Tensor) -> Sequence[Tensor]:
        inputs = obs, action_masks, memories, noise
        if self.actor is None:  # not the update's graph, which is specialised for gradients and its batch size
            self.actor = self.plan.wrap(self.networks.actor, "policy", inputs)
        policy = Policy(*self.actor(*inputs))
        return policy.actions, policy.memories, policy.sigma, policy.probabilities

    def __call__(self, obs: Sequence[np.ndarray], *others: np.ndarray) -> Sequence[np.ndarray]:
        with torch.no_grad():
            normalized = self.networks.shared([self._tensor(values) for values in obs])
            return [tensor.cpu().numpy() for tensor in self.evaluate(normalized, *map(self._tensor, others))]
