"""The passes through Q1 and Q2. Together they return Q1 sampled, Q1 replayed, Q2 sampled and Q2 replayed."""

from torch import Tensor, nn

from sacnb.nets.body import Critic


class QPass(nn.Module):
    """One Q network on either the sampled or the replayed actions."""

    __constants__ = ["on_sampled", "needs_grad"]  # so that TorchScript keeps only the branch that is taken

    def __init__(self, critic: Critic, on_sampled: bool, needs_grad: bool) -> None:
        super().__init__()
        self.critic, self.on_sampled, self.needs_grad = critic, on_sampled, needs_grad

    def forward(self, inputs: list[Tensor], sampled: Tensor, replayed: Tensor, memories: Tensor) -> list[Tensor]:
        return [self.critic(inputs, sampled if self.on_sampled else replayed, memories)[0]]


class OnlyQPass(nn.Module):
    """Without continuous actions, Q on the sampled and on the replayed action is one computation."""

    __constants__ = ["needs_grad"]

    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.critic, self.needs_grad = critic, True

    def forward(self, inputs: list[Tensor], sampled: Tensor, replayed: Tensor, memories: Tensor) -> list[Tensor]:
        values = self.critic(inputs, replayed, memories)[0]
        return [values.detach(), values]


class QEncoder(nn.Module):
    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.body = critic.body

    def forward(self, observations: list[Tensor]) -> Tensor:
        return self.body.encode(observations)


class EncodedQPass(QPass):
    """A pass that starts from the features of Q encoder number `index`."""

    def __init__(self, original: QPass, index: int) -> None:
        super().__init__(original.critic, original.on_sampled, original.needs_grad)
        self.index = index

    def forward(self, inputs: list[Tensor], sampled: Tensor, replayed: Tensor, memories: Tensor) -> list[Tensor]:
        if self.on_sampled:  # the policy learns through the actions alone
            return [self.critic.evaluate(inputs[self.index].detach(), sampled, memories)[0]]
        return [self.critic.evaluate(inputs[self.index], replayed, memories)[0]]
