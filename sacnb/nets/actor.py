"""The network that chooses actions."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from sacnb.nets.body import Body
from sacnb.nets.heads import MaskedCategorical
from sacnb.workloads.workload import Workload


class Policy(NamedTuple):
    actions: Tensor  # (rows, continuous size)
    log_prob: Tensor  # (rows,), of those actions
    choice_log_probs: Tensor  # (rows, choices)
    sigma: Tensor
    probabilities: Tensor
    memories: Tensor


class Actor(nn.Module):
    def __init__(self, workload: Workload, own_normalizer: bool, gaussian: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.body = Body(workload, 0, own_normalizer)
        size = self.body.size
        self.continuous = nn.ModuleList([gaussian(size, workload.continuous)] if workload.continuous else [])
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
