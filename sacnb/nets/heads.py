"""The distributions of actions."""

import math

import torch
from torch import Tensor, nn

from sacnb.nets.layers import dense

EPSILON = 1e-7
LOG_SIGMA_RANGE = (-20.0, 2.0)
BLOCKED_LOGIT = -1e8
LOG_ROOT_2_PI = 0.5 * math.log(2 * math.pi)


def gaussian_log_density(offset: Tensor, sigma: Tensor, epsilon: float) -> Tensor:
    return -(offset**2) / (2 * sigma**2 + epsilon) - torch.log(sigma + epsilon) - 0.5 * math.log(2 * math.pi)


class SquashedGaussian(nn.Module):
    """Continuous actions: tanh of a normal draw whose mean and sigma both depend on the state."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.epsilon = EPSILON
        self.lowest, self.highest = LOG_SIGMA_RANGE
        self.mean = dense(inputs, actions, gain=0.2)
        self.log_sigma = dense(inputs, actions, gain=0.2)

    def distribution(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean(hidden), torch.clamp(self.log_sigma(hidden), self.lowest, self.highest).exp()

    def sample(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action and sigma alone."""
        mean, sigma = self.distribution(hidden)
        return torch.addcmul(mean, noise, sigma).tanh(), sigma

    def forward(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action, its log-probability per row, and sigma."""
        mean, sigma = self.distribution(hidden)
        drawn = mean + noise * sigma
        density = gaussian_log_density(drawn - mean, sigma, self.epsilon)
        log_slope = 2.0 * (math.log(2.0) - drawn - nn.functional.softplus(-2.0 * drawn))  # of tanh
        return torch.tanh(drawn), (density - log_slope).sum(dim=1), sigma


class PlainGaussian(nn.Module):
    """Continuous actions: a normal draw whose sigma is a parameter, the same in every state."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.epsilon = EPSILON
        self.log_sigma = nn.Parameter(torch.zeros(1, actions))
        self.mean = dense(inputs, actions, gain=0.2)

    def sample(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action and sigma alone."""
        mean = self.mean(hidden)
        sigma = self.log_sigma.exp().expand_as(mean)
        return torch.addcmul(mean, noise, sigma), sigma

    def forward(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action, its log-probability per row, and sigma."""
        action, sigma = self.sample(hidden, noise)
        return action, gaussian_log_density(noise * sigma, sigma, self.epsilon).sum(dim=1), sigma


class MaskedCategorical(nn.Module):
    """Discrete actions: the probability of every choice in every branch, side by side."""

    def __init__(self, inputs: int, branches: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes, self.blocked, self.epsilon = list(branches), BLOCKED_LOGIT, EPSILON
        self.branches = nn.ModuleList(dense(inputs, size, gain=0.1) for size in branches)

    def probabilities(self, hidden: Tensor, action_masks: Tensor) -> Tensor:
        masks = action_masks.split(self.sizes, dim=1)
        parts = []
        for index, branch in enumerate(self.branches):
            parts.append(torch.softmax(branch(hidden) * masks[index] + self.blocked * (1 - masks[index]), dim=1))
        return torch.cat(parts, dim=1)

    def forward(self, hidden: Tensor, action_masks: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.probabilities(hidden, action_masks)
        return probabilities, torch.log(probabilities + self.epsilon)
