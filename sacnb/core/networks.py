"""The actor, the critic, their action distributions, and the base class of an algorithm's networks.

An unused input (actions, masks, memories, noise) is a tensor of width 0, which keeps every call traceable.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .errors import InputError
from .layers import Encoder, GoalLayer, Memory, Normalizer, Tensors, dense, swish_layers
from .workload import Workload

EPSILON = 1e-7
LOG_SIGMA_RANGE = (-20.0, 2.0)
BLOCKED_LOGIT = -1e8
LOG_ROOT_2_PI = 0.5 * math.log(2 * math.pi)
POLICY = "Policy"  # the actor's section of a checkpoint

NamedTensors = dict[str, Tensor]
Sections = dict[str, NamedTensors]  # by checkpoint section
NetworkSections = dict[str, dict[str, nn.Module]]  # by checkpoint section, and by the prefix of the tensors' names


def gaussian_log_density(offset: Tensor, sigma: Tensor, epsilon: float) -> Tensor:
    """Return the elementwise normal log-density at `offset` from the mean, with `epsilon` where ML-Agents adds it."""
    return -(offset**2) / (2 * sigma**2 + epsilon) - torch.log(sigma + epsilon) - 0.5 * math.log(2 * math.pi)


class SquashedGaussian(nn.Module):
    """A distribution of continuous actions: tanh of a normal draw whose mean and sigma depend on the state."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.epsilon = EPSILON
        self.lowest, self.highest = LOG_SIGMA_RANGE
        self.mean = dense(inputs, actions, gain=0.2)
        self.log_sigma = dense(inputs, actions, gain=0.2)

    def distribution(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and sigma."""
        return self.mean(hidden), torch.clamp(self.log_sigma(hidden), self.lowest, self.highest).exp()

    def sample(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action and sigma, without computing the log-probability."""
        mean, sigma = self.distribution(hidden)
        return torch.addcmul(mean, noise, sigma).tanh(), sigma

    def forward(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, its log-probability per row, and sigma."""
        mean, sigma = self.distribution(hidden)
        drawn = mean + noise * sigma
        density = gaussian_log_density(drawn - mean, sigma, self.epsilon)
        log_slope = 2.0 * (math.log(2.0) - drawn - nn.functional.softplus(-2.0 * drawn))  # of tanh
        return torch.tanh(drawn), (density - log_slope).sum(dim=1), sigma


class PlainGaussian(nn.Module):
    """A distribution of continuous actions: a normal draw whose sigma is a parameter, the same in every state."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.epsilon = EPSILON
        self.log_sigma = nn.Parameter(torch.zeros(1, actions))
        self.mean = dense(inputs, actions, gain=0.2)

    def sample(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action and sigma, without computing the log-probability."""
        mean = self.mean(hidden)
        sigma = self.log_sigma.exp().expand_as(mean)
        return torch.addcmul(mean, noise, sigma), sigma

    def forward(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, its log-probability per row, and sigma."""
        action, sigma = self.sample(hidden, noise)
        return action, gaussian_log_density(noise * sigma, sigma, self.epsilon).sum(dim=1), sigma


class MaskedCategorical(nn.Module):
    """A distribution of discrete actions: a masked softmax per branch, concatenated along the columns."""

    def __init__(self, inputs: int, branches: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes = list(branches)
        self.blocked = BLOCKED_LOGIT
        self.epsilon = EPSILON
        self.branches = nn.ModuleList(dense(inputs, size, gain=0.1) for size in branches)

    def probabilities(self, hidden: Tensor, action_masks: Tensor) -> Tensor:
        masks = action_masks.split(self.sizes, dim=1)
        parts = [
            torch.softmax(branch(hidden) * masks[index] + self.blocked * (1 - masks[index]), dim=1)
            for index, branch in enumerate(self.branches)
        ]
        return torch.cat(parts, dim=1)

    def forward(self, hidden: Tensor, action_masks: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.probabilities(hidden, action_masks)
        return probabilities, torch.log(probabilities + self.epsilon)


class Body(nn.Module):
    """The trunk of every network: normalizer, encoder and dense layers, then an optional goal layer and LSTM."""

    def __init__(self, workload: Workload, actions: int, has_normalizer: bool) -> None:
        super().__init__()
        self.normalizer = Normalizer(workload, has_normalizer)
        self.encoder = Encoder(workload)
        inputs = self.encoder.size + actions
        width = workload.hidden_units
        depth = workload.num_layers - workload.has_hypernetwork
        self.takes_actions = actions > 0
        self.layers = nn.Sequential(*swish_layers(inputs, width, depth))
        self.goal = nn.ModuleList()
        if workload.has_hypernetwork:
            owners = [index for index, size in enumerate(workload.encoded_sizes) for _ in range(size)]
            columns = [column for column, owner in enumerate(owners) if owner in workload.goals]
            self.goal.append(GoalLayer(width if depth else inputs, width, columns))
        self.memory = nn.ModuleList([Memory(width, workload.memory_size)] if workload.memory_size else [])
        self.size = workload.memory_size // 2 or width

    def encode(self, observations: Tensors) -> Tensor:
        return self.encoder(self.normalizer(observations))

    def forward(self, features: Tensor, actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.layers(torch.cat([features, actions], dim=1) if self.takes_actions else features)
        for goal in self.goal:
            hidden = goal(hidden, features)
        for memory in self.memory:
            hidden, memories = memory(hidden, memories)
        return hidden, memories


class ValueHeads(nn.ModuleDict):
    """One linear head per reward signal.

    The order of the names is a constant, and so part of the TorchScript type. TorchScript would otherwise treat two
    dictionaries with the same keys as one type, and use the first one's order.
    """

    __constants__ = ["order"]

    def __init__(self, workload: Workload, inputs: int, outputs: int) -> None:
        super().__init__()
        for signal in workload.reward_signals:
            self[signal.name] = head = dense(inputs, outputs)
            nn.init.xavier_uniform_(head.weight)
        self.order = " ".join(self)


class Critic(nn.Module):
    """A Q or V network, with one head per reward signal. Values are shaped (signals, rows, outputs)."""

    def __init__(self, workload: Workload, actions: int, outputs: int, has_normalizer: bool) -> None:
        super().__init__()
        self.body = Body(workload, actions, has_normalizer)
        self.heads = ValueHeads(workload, self.body.size, outputs)

    def values(self, hidden: Tensor) -> Tensor:
        return torch.stack([head(hidden) for head in self.heads.values()])

    def evaluate(self, features: Tensor, actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and the next memories for features that are already encoded."""
        hidden, memories = self.body(features, actions, memories)
        return self.values(hidden), memories.detach()

    @torch.no_grad()
    def estimates(self, normalized: Tensors) -> Tensor:
        """Return the values of a V network that has no LSTM, shaped (signals, rows)."""
        features = self.body.encoder(normalized)
        return self.evaluate(features, features[:, :0], features[:, :0])[0][..., 0]

    def forward(self, observations: Tensors, actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        return self.evaluate(self.body.encode(observations), actions, memories)


class Policy(NamedTuple):
    """The actor's outputs for a batch."""

    actions: Tensor  # (rows, continuous size)
    log_prob: Tensor  # (rows,), of those actions
    choice_log_probs: Tensor  # (rows, choices)
    sigma: Tensor
    probabilities: Tensor
    memories: Tensor


class Actor(nn.Module):
    """The policy network: a body with a continuous head, a discrete head, or both."""

    def __init__(self, workload: Workload, has_normalizer: bool, gaussian: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.body = Body(workload, 0, has_normalizer)
        size = self.body.size
        self.continuous = nn.ModuleList([gaussian(size, workload.continuous)] if workload.continuous else [])
        self.discrete = nn.ModuleList([MaskedCategorical(size, workload.branches)] if workload.branches else [])

    def forward(
        self, observations: Tensors, action_masks: Tensor, memories: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the fields of `Policy` as a plain tuple, for TorchScript."""
        hidden, memories = self.body(self.body.encode(observations), noise, memories)
        actions = noise
        log_prob = noise
        sigma = noise
        for gaussian in self.continuous:
            actions, log_prob, sigma = gaussian(hidden, noise)
        probabilities = action_masks
        choice_log_probs = action_masks
        for categorical in self.discrete:
            probabilities, choice_log_probs = categorical(hidden, action_masks)
        return actions, log_prob, choice_log_probs, sigma.detach(), probabilities.detach(), memories.detach()


class Pass(nn.Module):
    """The base class of a forward pass that can be forked.

    A pass takes a list of inputs and three tensors, and returns a list of tensors.
    """

    __constants__ = ["needs_grad"]  # so that TorchScript keeps only the branch that is taken
    needs_grad = True
    role = "q"  # for the `wrap` strategy


class Passes(NamedTuple):
    """Independent forward passes with the same arguments, which can be forked.

    For SAC these are the Q passes; for PPO, the actor and the critic.
    Their inputs are the outputs of `encoders`, or else the observations.
    """

    passes: Sequence[Pass]
    encoders: Sequence[nn.Module] = ()


class Networks(nn.Module, ABC):
    """The base class for all the networks of one algorithm.

    With a shared normalizer, the individual networks have none, and expect observations normalized by `shared`.
    """

    actor: Actor
    value: Critic

    def __init__(self, workload: Workload, shared_normalizer: bool) -> None:
        super().__init__()
        self.shared = Normalizer(workload, shared_normalizer)
        self._shares_normalizer = shared_normalizer

    @property
    def normalizer(self) -> Normalizer:
        """The normalizer with the authoritative statistics. The critics' copies may be stale."""
        return self.shared if self._shares_normalizer else self.actor.body.normalizer

    @property
    def critics(self) -> list[Critic]:
        return [child for child in self.children() if isinstance(child, Critic)]

    @abstractmethod
    def trained(self) -> dict[str, Tensors]:
        """Return the parameters that each Adam optimizer trains, by optimizer name."""

    def followers(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return the (target, source) pairs of networks. A target moves towards its source after every update."""
        return []

    @abstractmethod
    def sections(self) -> NetworkSections:
        """Return the networks in each section of ML-Agents' checkpoint, keyed by the prefix of their tensor names."""

    def require_whole_sections(self) -> None:
        """Raise InputError if a network has parameters that are in no checkpoint section.

        A checkpoint would lose those parameters, and the equivalence check would fail for no visible reason.
        """
        saved = [network for section in self.sections().values() for network in section.values()]
        weights = set(nn.ModuleList(saved).parameters())
        for name, network in self.named_children():
            if not weights.issuperset(network.parameters()):
                raise InputError(f"the network {name} is in none of the sections() of {type(self).__name__}")

    def own_sections(self) -> Sections:
        """Return the trained tensors that ML-Agents does not save, by section and name."""
        return {}

    def stock_passes(self) -> Passes:
        """Return the forkable passes as ML-Agents runs them."""
        return Passes([])

    def fewest_passes(self) -> Passes:
        """Return passes with the same outputs as `stock_passes`, but no repeated work."""
        return self.stock_passes()
