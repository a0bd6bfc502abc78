"""What a learner decides for a batch of agents."""

import math
from typing import NamedTuple

import numpy as np

from sacnb.nets.heads import EPSILON, LOG_ROOT_2_PI


class _Fields(NamedTuple):
    continuous: np.ndarray  # for the environment
    discrete: np.ndarray
    memories: np.ndarray
    sigma: np.ndarray
    probabilities: np.ndarray


class Action(_Fields):
    """One row per agent. An unused field has width 0."""

    sampled: np.ndarray  # the continuous actions for a batch: PPO's are not yet clipped and scaled
    noise: np.ndarray  # the standard normal draw behind them
    first_choices: np.ndarray  # where each branch starts among the probabilities

    @property
    def log_probs(self) -> np.ndarray:
        """As PPO stores them: a column per continuous action, then one per branch."""
        variance = self.sigma**2
        gaussian = -variance * self.noise**2 / (2 * variance + EPSILON) - np.log(self.sigma + EPSILON) - LOG_ROOT_2_PI
        if not self.discrete.size:
            return gaussian
        chosen = self.probabilities[np.arange(len(gaussian))[:, None], self.discrete + self.first_choices]
        return np.concatenate([gaussian, np.log(chosen + EPSILON)], axis=1)

    @property
    def entropy(self) -> np.ndarray:
        """What ML-Agents reports as `Policy/Entropy`."""
        gaussian = 0.5 * np.log(2 * math.pi * math.e * self.sigma**2 + EPSILON).sum(axis=1)
        categorical = -(self.probabilities * np.log(self.probabilities + EPSILON)).sum(axis=1)
        return gaussian / max(self.sigma.shape[1], 1) + categorical
