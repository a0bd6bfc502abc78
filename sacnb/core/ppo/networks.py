"""PPO's networks, and the forward passes of an update.

Together, the passes return the means, the choices' probabilities and the values, in that order.
"""

from torch import Tensor

from ..layers import Tensors
from ..networks import POLICY, Actor, Critic, Networks, NetworkSections, Pass, Passes, PlainGaussian
from ..workload import Workload
from . import PpoSettings


class PolicyPass(Pass):
    """The actor's forward pass."""

    role = "policy"

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.body = actor.body
        self.continuous = actor.continuous
        self.discrete = actor.discrete

    def distribution(self, hidden: Tensor, action_masks: Tensor) -> Tensors:
        """Return [means, probabilities]. An action type that the policy lacks has no columns."""
        means = action_masks[:, :0]
        probabilities = action_masks
        for gaussian in self.continuous:
            means = gaussian.mean(hidden)  # type: ignore[operator]
        for categorical in self.discrete:
            probabilities = categorical.probabilities(hidden, action_masks)  # type: ignore[operator]
        return [means, probabilities]

    def forward(self, obs: Tensors, action_masks: Tensor, memories: Tensor, critic_memories: Tensor) -> Tensors:
        hidden, _ = self.body(self.body.encode(obs), action_masks, memories)
        return self.distribution(hidden, action_masks)


class ValuePass(Pass):
    """The critic's forward pass."""

    role = "value"

    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.critic = critic

    def forward(self, obs: Tensors, action_masks: Tensor, memories: Tensor, critic_memories: Tensor) -> Tensors:
        return [self.critic(obs, action_masks, critic_memories)[0]]


class SharedPass(PolicyPass):
    """One pass for the actor and a shared critic.

    The critic reuses the actor's features and, without an LSTM, the actor's hidden activations too.
    """

    __constants__ = ["needs_grad", "has_memory"]

    def __init__(self, actor: Actor, critic: Critic) -> None:
        super().__init__(actor)
        self.critic = critic
        self.has_memory = len(actor.body.memory) > 0

    def forward(self, obs: Tensors, action_masks: Tensor, memories: Tensor, critic_memories: Tensor) -> Tensors:
        features = self.body.encode(obs)
        hidden, _ = self.body(features, action_masks, memories)
        outputs = self.distribution(hidden, action_masks)
        if self.has_memory:
            hidden, _ = self.body(features, action_masks, critic_memories)
        return outputs + [self.critic.values(hidden)]


class PpoNetworks(Networks):
    """The actor and the critic, with separate bodies or, under `shared_critic`, one shared body."""

    def __init__(self, workload: Workload, shared_normalizer: bool) -> None:
        super().__init__(workload, shared_normalizer)
        self.actor = Actor(workload, not shared_normalizer, PlainGaussian)
        self.value = Critic(workload, 0, 1, not shared_normalizer)
        self.shares_body = PpoSettings.of(workload).shared_critic
        if self.shares_body:  # ML-Agents then has one network, the actor, which carries the value heads too
            self.value.body = self.actor.body
            self.actor.heads = self.value.heads

    def trained(self) -> dict[str, Tensors]:
        return {"value": [*self.parameters()]}  # ML-Agents' name for the one Adam

    def sections(self) -> NetworkSections:
        return {POLICY: {"": self.actor}, "Optimizer:critic": {"": self.actor if self.shares_body else self.value}}

    def stock_passes(self) -> Passes:
        return Passes([PolicyPass(self.actor), ValuePass(self.value)])

    def fewest_passes(self) -> Passes:
        return Passes([SharedPass(self.actor, self.value)]) if self.shares_body else self.stock_passes()
