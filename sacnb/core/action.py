"""What a learner decides for a batch of agents."""

import math
from typing import NamedTuple

import numpy as np

from sacnb.nets.heads import EPSILON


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
