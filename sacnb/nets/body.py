"""The trunk of every network, and the critic that puts value heads on it.

An unused input (actions, masks, memories, noise) is a tensor of width 0, which keeps every call traceable.
"""

import torch
from torch import Tensor, nn

from sacnb.nets.encoders import Encoder
from sacnb.nets.layers import GoalLayer, Memory, Normalizer, dense, swish_layers
from sacnb.workloads.workload import Workload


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


class OrderedHeads(nn.ModuleDict):
    """TorchScript would take two dictionaries with the same keys for one type, and give both the first one's order."""

    __constants__ = ["order"]

    def __init__(self, heads: dict[str, nn.Module]) -> None:
        super().__init__(heads)
        self.order = " ".join(heads)


def _value_head(inputs: int, outputs: int) -> nn.Module:
    head = dense(inputs, outputs)
    nn.init.xavier_uniform_(head.weight)
    return head


class Critic(nn.Module):
    """Q or V, with one head per reward signal. Values are shaped (signals, rows, outputs)."""

    def __init__(self, workload: Workload, actions: int, outputs: int, own_normalizer: bool) -> None:
        super().__init__()
        self.body = Body(workload, actions, own_normalizer)
        self.heads = OrderedHeads({each.name: _value_head(self.body.size, outputs) for each in workload.reward_signals})

    def values(self, hidden: Tensor) -> Tensor:
        values = []
        for head in self.heads.values():
            values.append(head(hidden))
        return torch.stack(values)

    def evaluate(self, features: Tensor, actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        hidden, memories = self.body(features, actions, memories)
        return self.values(hidden), memories.detach()

    def forward(self, observations: list[Tensor], actions: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        return self.evaluate(self.body.encode(observations), actions, memories)
