"""The passes of an update. Together they return the means, the choices' probabilities and the values."""

from torch import Tensor, nn

from sacnb.nets.actor import Actor
from sacnb.nets.body import Critic


class PolicyPass(nn.Module):
    __constants__ = ["needs_grad"]
    role = "policy"

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.body, self.continuous, self.discrete = actor.body, actor.continuous, actor.discrete
        self.needs_grad = True

    def distribution(self, hidden: Tensor, action_masks: Tensor) -> list[Tensor]:
        means, probabilities = action_masks[:, :0], action_masks
        for gaussian in self.continuous:
            means = gaussian.mean(hidden)  # type: ignore[operator]
        for categorical in self.discrete:
            probabilities = categorical.probabilities(hidden, action_masks)  # type: ignore[operator]
        return [means, probabilities]

    def forward(
        self, obs: list[Tensor], action_masks: Tensor, memories: Tensor, critic_memories: Tensor
    ) -> list[Tensor]:
        hidden, _ = self.body(self.body.encode(obs), action_masks, memories)
        return self.distribution(hidden, action_masks)


class ValuePass(nn.Module):
    __constants__ = ["needs_grad"]
    role = "value"

    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.critic, self.needs_grad = critic, True

    def forward(
        self, obs: list[Tensor], action_masks: Tensor, memories: Tensor, critic_memories: Tensor
    ) -> list[Tensor]:
        return [self.critic(obs, action_masks, critic_memories)[0]]


class SharedPass(PolicyPass):
    """A shared critic has the actor's features. Without an LSTM it has its hidden values too."""

    __constants__ = ["needs_grad", "has_memory"]

    def __init__(self, actor: Actor, critic: Critic) -> None:
        super().__init__(actor)
        self.critic, self.has_memory = critic, len(actor.body.memory) > 0

    def forward(
        self, obs: list[Tensor], action_masks: Tensor, memories: Tensor, critic_memories: Tensor
    ) -> list[Tensor]:
        features = self.body.encode(obs)
        hidden, _ = self.body(features, action_masks, memories)
        outputs = self.distribution(hidden, action_masks)
        if self.has_memory:
            hidden, _ = self.body(features, action_masks, critic_memories)
        return outputs + [self.critic.values(hidden)]
