"""The actor, Q1, Q2, V and the target V, each with an encoder of its own.

An unused input (actions, masks, memories, noise) is a tensor of width 0, which keeps every call traceable.
"""

import copy
import math

import torch
from torch import Tensor, nn

from sacnb.nets.encoders import Encoder
from sacnb.nets.layers import GoalLayer, Memory, Normalizer, dense, swish_layers
from sacnb.workloads.workload import Workload

EPSILON = 1e-7
LOG_SIGMA_RANGE = (-20.0, 2.0)
BLOCKED_LOGIT = -1e8


class Body(nn.Module):
    def __init__(self, workload: Workload, actions: int, own_normalizer: bool) -> None:
        super().__init__()
        self.normalizer = Normalizer(workload, own_normalizer)
        self.encoder = Encoder(workload)
        inputs, width = self.encoder.size + actions, workload.hidden_units
        depth = workload.num_layers - workload.has_hypernetwork
        self.takes_actions = actions > 0
        self.layers = nn.Sequential(*swish_layers(inputs, width, depth))
        self.goal = nn.ModuleList()
        if workload.has_hypernetwork:
            owners = [i for i in range(len(workload.observations)) for _ in range(workload.encoded_size(i))]
            columns = [column for column, owner in enumerate(owners) if owner in workload.goals]
            self.goal.append(GoalLayer(width if depth else inputs, width, columns))
        self.memory = nn.ModuleList([Memory(width, workload.memory_size)] if workload.memory_size else [])
        self.size = workload.memory_size // 2 or width

    def encode(self, observations: list[Tensor]) -> Tensor:
        return self.encoder(self.normalizer(observations))

    def forward(self, features: Tensor, actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.layers(torch.cat([features, actions], dim=1) if self.takes_actions else features)
        for goal in self.goal:
            hidden = goal(hidden, features)
        for memory in self.memory:
            hidden, memories = memory(hidden, memories)
        return hidden, memories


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

    def forward(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action, its log-probability per row, and sigma."""
        mean, sigma = self.distribution(hidden)
        drawn = mean + noise * sigma
        density = -((drawn - mean) ** 2) / (2 * sigma**2 + self.epsilon) - torch.log(sigma + self.epsilon)
        log_slope = 2.0 * (math.log(2.0) - drawn - nn.functional.softplus(-2.0 * drawn))  # of tanh
        return torch.tanh(drawn), (density - 0.5 * math.log(2 * math.pi) - log_slope).sum(dim=1), sigma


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


class Actor(nn.Module):
    def __init__(self, workload: Workload, own_normalizer: bool) -> None:
        super().__init__()
        self.body = Body(workload, 0, own_normalizer)
        size = self.body.size
        self.continuous = nn.ModuleList([SquashedGaussian(size, workload.continuous)] if workload.continuous else [])
        self.discrete = nn.ModuleList([MaskedCategorical(size, workload.branches)] if workload.branches else [])

    def forward(
        self, observations: list[Tensor], action_masks: Tensor, memories: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The fields of `Policy`, as a plain tuple for TorchScript's sake."""
        hidden, memories = self.body(self.body.encode(observations), noise, memories)
        actions, log_prob, sigma = noise, noise, noise
        for gaussian in self.continuous:
            actions, log_prob, sigma = gaussian(hidden, noise)
        probabilities, choice_log_probs = action_masks, action_masks
        for categorical in self.discrete:
            probabilities, choice_log_probs = categorical(hidden, action_masks)
        return actions, log_prob, choice_log_probs, sigma.detach(), probabilities.detach(), memories.detach()


class Critic(nn.Module):
    """Q or V, with one head per reward signal. Values are shaped (signals, rows, outputs)."""

    def __init__(self, workload: Workload, actions: int, outputs: int, own_normalizer: bool) -> None:
        super().__init__()
        self.body = Body(workload, actions, own_normalizer)
        self.heads = nn.ModuleDict()
        for signal in workload.reward_signals:
            self.heads[signal.name] = head = dense(self.body.size, outputs)
            nn.init.xavier_uniform_(head.weight)

    def evaluate(self, features: Tensor, actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        hidden, memories = self.body(features, actions, memories)
        values = []
        for head in self.heads.values():
            values.append(head(hidden))
        return torch.stack(values), memories.detach()

    def forward(self, observations: list[Tensor], actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        return self.evaluate(self.body.encode(observations), actions, memories)


class Networks(nn.Module):
    """With a shared normalizer the networks have none, and expect observations that went through `shared`."""

    def __init__(self, workload: Workload, shared_normalizer: bool) -> None:
        super().__init__()
        own = not shared_normalizer
        choices = max(sum(workload.branches), 1)
        self.shared = Normalizer(workload, shared_normalizer)
        self.actor = Actor(workload, own)
        self.q1 = Critic(workload, workload.continuous, choices, own)
        self.q2 = Critic(workload, workload.continuous, choices, own)
        self.value = Critic(workload, 0, 1, own)
        self.target = copy.deepcopy(self.value).requires_grad_(False)
        self.log_discrete_coefs = nn.Parameter(torch.full((len(workload.branches),), workload.init_entcoef).log())
        self.log_continuous_coef = nn.Parameter(torch.full((1,), workload.init_entcoef).log())
        self._shares_normalizer = shared_normalizer

    @property
    def normalizer(self) -> Normalizer:
        """The one that holds the true statistics."""
        return self.shared if self._shares_normalizer else self.actor.body.normalizer

    @property
    def critics(self) -> list[Critic]:
        return [self.q1, self.q2, self.value, self.target]
