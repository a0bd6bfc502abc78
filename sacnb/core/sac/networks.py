"""SAC's networks, and the forward passes through Q1 and Q2.

Together, the passes return Q1 sampled, Q1 replayed, Q2 sampled and Q2 replayed, in that order.
"""

import copy

import torch
from torch import Tensor, nn

from ..layers import Tensors
from ..networks import POLICY, Actor, Critic, Networks, NetworkSections, Pass, Passes, Sections, SquashedGaussian
from ..workload import Workload
from . import SacSettings

COEFFICIENTS = "sacnb:entropy_coefficients"
LOG_OF_ZERO = -1e30  # for init_entcoef: 0; acts like ML-Agents' -inf, but keeps the state finite


class QPass(Pass):
    """Q network number `index`, on either the sampled or the replayed actions."""

    __constants__ = ["on_sampled", "needs_grad"]

    def __init__(self, critic: Critic, index: int, on_sampled: bool = False, needs_grad: bool = True) -> None:
        super().__init__()
        self.critic = critic
        self.index = index
        self.on_sampled = on_sampled
        self.needs_grad = needs_grad

    def forward(self, inputs: Tensors, sampled: Tensor, replayed: Tensor, memories: Tensor) -> Tensors:
        return [self.critic(inputs, sampled if self.on_sampled else replayed, memories)[0]]


class OnlyQPass(QPass):
    """One Q pass that serves as both the sampled and the replayed pass.

    Without continuous actions Q takes no action as input, so the two are the same computation.
    """

    def forward(self, inputs: Tensors, sampled: Tensor, replayed: Tensor, memories: Tensor) -> Tensors:
        values = self.critic(inputs, replayed, memories)[0]
        return [values.detach(), values]


class QEncoder(nn.Module):
    """A Q network's observation encoder, run once for both of that network's passes."""

    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.body = critic.body

    def forward(self, observations: Tensors) -> Tensor:
        return self.body.encode(observations)


class EncodedQPass(QPass):
    """A pass that starts from the features of Q encoder number `index`."""

    def forward(self, inputs: Tensors, sampled: Tensor, replayed: Tensor, memories: Tensor) -> Tensors:
        if self.on_sampled:  # the policy learns through the actions alone
            return [self.critic.evaluate(inputs[self.index].detach(), sampled, memories)[0]]
        return [self.critic.evaluate(inputs[self.index], replayed, memories)[0]]


class SacNetworks(Networks):
    """The actor, Q1, Q2, V and the target V, each with a separate encoder, and the entropy coefficients."""

    def __init__(self, workload: Workload, shared_normalizer: bool) -> None:
        super().__init__(workload, shared_normalizer)
        has_normalizer = not shared_normalizer
        choices = max(sum(workload.branches), 1)
        self.actor = Actor(workload, has_normalizer, SquashedGaussian)
        self.q1 = Critic(workload, workload.continuous, choices, has_normalizer)
        self.q2 = Critic(workload, workload.continuous, choices, has_normalizer)
        self.value = Critic(workload, 0, 1, has_normalizer)
        self.target = copy.deepcopy(self.value).requires_grad_(False)
        log_coef = torch.tensor(SacSettings.of(workload).init_entcoef).log().clamp(min=LOG_OF_ZERO)
        self.log_discrete_coefs = nn.Parameter(log_coef.repeat(len(workload.branches)))
        self.log_continuous_coef = nn.Parameter(log_coef.repeat(1))

    def trained(self) -> dict[str, Tensors]:
        return {
            "policy": [*self.actor.parameters()],
            "value": [*self.q1.parameters(), *self.q2.parameters(), *self.value.parameters()],
            "entropy": [self.log_discrete_coefs, self.log_continuous_coef],
        }

    def followers(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target, self.value)]

    def sections(self) -> NetworkSections:
        return {
            POLICY: {"": self.actor},
            "Optimizer:q_network": {"q1_network.": self.q1, "q2_network.": self.q2},
            "Optimizer:value_network": {"": self.value},
            "Optimizer:target_network": {"": self.target},
        }

    def own_sections(self) -> Sections:
        return {COEFFICIENTS: {"log_discrete": self.log_discrete_coefs, "log_continuous": self.log_continuous_coef}}

    def _four_passes(self, kind: type[QPass]) -> list[QPass]:
        return [
            kind(self.q1, 0, on_sampled=True),
            kind(self.q1, 0),
            kind(self.q2, 1, on_sampled=True, needs_grad=False),
            kind(self.q2, 1),
        ]

    def stock_passes(self) -> Passes:
        return Passes(self._four_passes(QPass))

    def fewest_passes(self) -> Passes:
        if not self.actor.continuous:
            return Passes([OnlyQPass(self.q1, 0), OnlyQPass(self.q2, 1)])
        return Passes(self._four_passes(EncodedQPass), [QEncoder(self.q1), QEncoder(self.q2)])
