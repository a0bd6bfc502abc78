"""The actor, Q1, Q2, V and the target V, each with an encoder of its own, and the entropy coefficients."""

import copy

import torch
from torch import Tensor, nn

from sacnb.algorithms.sac.passes import EncodedQPass, OnlyQPass, QEncoder, QPass
from sacnb.core.networks import POLICY, Networks, Passes
from sacnb.nets.actor import Actor
from sacnb.nets.body import Critic
from sacnb.nets.heads import SquashedGaussian
from sacnb.workloads.workload import Workload

COEFFICIENTS = "sacnb:entropy_coefficients"
LOG_OF_ZERO = -1e30  # for init_entcoef: 0. It acts as ML-Agents' -inf does, and keeps the state finite.


class SacNetworks(Networks):
    def __init__(self, workload: Workload, shared_normalizer: bool) -> None:
        super().__init__(workload, shared_normalizer)
        own = not shared_normalizer
        choices = max(sum(workload.branches), 1)
        self.actor = Actor(workload, own, SquashedGaussian)
        self.q1 = Critic(workload, workload.continuous, choices, own)
        self.q2 = Critic(workload, workload.continuous, choices, own)
        self.value = Critic(workload, 0, 1, own)
        self.target = copy.deepcopy(self.value).requires_grad_(False)
        log_coef = torch.tensor(workload.init_entcoef).log().clamp(min=LOG_OF_ZERO)
        self.log_discrete_coefs = nn.Parameter(log_coef.repeat(len(workload.branches)))
        self.log_continuous_coef = nn.Parameter(log_coef.repeat(1))

    def trained(self) -> dict[str, list[Tensor]]:
        return {
            "policy": [*self.actor.parameters()],
            "value": [*self.q1.parameters(), *self.q2.parameters(), *self.value.parameters()],
            "entropy": [self.log_discrete_coefs, self.log_continuous_coef],
        }

    def followers(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target, self.value)]

    def sections(self) -> dict[str, dict[str, nn.Module]]:
        return {
            POLICY: {"": self.actor},
            "Optimizer:q_network": {"q1_network.": self.q1, "q2_network.": self.q2},
            "Optimizer:value_network": {"": self.value},
            "Optimizer:target_network": {"": self.target},
        }

    def own_sections(self) -> dict[str, dict[str, Tensor]]:
        return {COEFFICIENTS: {"log_discrete": self.log_discrete_coefs, "log_continuous": self.log_continuous_coef}}

    def _four_passes(self) -> list[QPass]:
        return [
            QPass(self.q1, on_sampled=True, needs_grad=True),
            QPass(self.q1, on_sampled=False, needs_grad=True),
            QPass(self.q2, on_sampled=True, needs_grad=False),
            QPass(self.q2, on_sampled=False, needs_grad=True),
        ]

    def stock_passes(self, workload: Workload) -> Passes:
        return Passes(self._four_passes())

    def fewest_passes(self, workload: Workload) -> Passes:
        if not workload.continuous:
            return Passes([OnlyQPass(self.q1), OnlyQPass(self.q2)])
        critics = [self.q1, self.q2]
        passes = [EncodedQPass(each, critics.index(each.critic)) for each in self._four_passes()]
        return Passes(passes, [QEncoder(critic) for critic in critics])
