"""The actor and the critic, each with an encoder of its own or with one body between them."""

from torch import Tensor, nn

from sacnb.algorithms.ppo.passes import PolicyPass, SharedPass, ValuePass
from sacnb.core.networks import POLICY, Networks, Passes
from sacnb.nets.actor import Actor
from sacnb.nets.body import Critic
from sacnb.nets.heads import PlainGaussian
from sacnb.workloads.workload import Workload


class PpoNetworks(Networks):
    def __init__(self, workload: Workload, shared_normalizer: bool) -> None:
        super().__init__(workload, shared_normalizer)
        self.actor = Actor(workload, not shared_normalizer, PlainGaussian)
        self.value = Critic(workload, 0, 1, not shared_normalizer)
        self.shares_body = workload.shared_critic
        if self.shares_body:  # ML-Agents then has one network, the actor, which carries the value heads too
            self.value.body, self.actor.heads = self.actor.body, self.value.heads

    def trained(self) -> dict[str, list[Tensor]]:
        return {"value": [*self.parameters()]}  # ML-Agents' name for the one Adam

    def sections(self) -> dict[str, dict[str, nn.Module]]:
        return {POLICY: {"": self.actor}, "Optimizer:critic": {"": self.actor if self.shares_body else self.value}}

    def stock_passes(self, workload: Workload) -> Passes:
        return Passes([PolicyPass(self.actor), ValuePass(self.value)])

    def fewest_passes(self, workload: Workload) -> Passes:
        return Passes([SharedPass(self.actor, self.value)]) if self.shares_body else self.stock_passes(workload)
