"""Building blocks. All of them can be scripted and traced, and change their tensors only in place."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from sacnb.workloads.workload import Workload


def dense(inputs: int, outputs: int, gain: float = 1.0, *, std: float | None = None) -> nn.Linear:
    """Normal weights, scaled by the fan-in unless `std` is given, and no bias to start with."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std or gain / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer


class Swish(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values * torch.sigmoid(values)


class Standardize(nn.Module):
    """Layer normalization with nothing to learn."""

    def forward(self, values: Tensor) -> Tensor:
        centred = values - values.mean(dim=-1, keepdim=True)
        return centred / torch.sqrt(centred.square().mean(dim=-1, keepdim=True) + 1e-5)


def swish_layers(inputs: int, width: int, depth: int) -> list[nn.Module]:
    return [part for index in range(depth) for part in (dense(width if index else inputs, width), Swish())]


class RunningStatistics(nn.Module):
    """Normalizes one vector observation. `spread` is the sum of squared deviations."""

    count: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(1))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def forward(self, values: Tensor) -> Tensor:
        return torch.clamp((values - self.mean) / torch.sqrt(self.spread / self.count), -5.0, 5.0)

    def observe(self, values: Tensor) -> None:
        self.count.add_(len(values))
        before = values - self.mean
        self.mean.add_((before / self.count).sum(0))
        self.spread.add_((before * (values - self.mean)).sum(0))

    def normalize_in_turn(self, values: np.ndarray, spans: list[slice], observations: int) -> np.ndarray:
        """Span by span: `observe` all but its last row that many times, and then `forward` it.

        Training does this for every trajectory, and numpy's small operations cost a fraction of torch's.
        """
        count, mean, spread = int(self.count), self.mean.cpu().numpy(), self.spread.cpu().numpy()
        normalized = np.empty(values.shape, mean.dtype)
        for span in spans:
            steps = values[span][:-1]
            for _ in range(observations):
                count += len(steps)
                before = steps - mean
                mean += (before / count).sum(0)
                spread += (before * (steps - mean)).sum(0)
            normalized[span] = (values[span] - mean) / np.sqrt(spread / count)
        self.count.fill_(count)
        if not self.mean.is_cpu:  # there the arrays are copies
            self.mean.copy_(torch.from_numpy(mean))
            self.spread.copy_(torch.from_numpy(spread))
        return np.minimum(np.maximum(normalized, -5), 5)


class Normalizer(nn.Module):
    """Normalizes the vector observations in a list and passes the others through."""

    def __init__(self, workload: Workload, enabled: bool) -> None:
        super().__init__()
        self.sensors = nn.ModuleList(
            RunningStatistics(shape[0]) if enabled and workload.normalize and len(shape) == 1 else nn.Identity()
            for shape in workload.observations
        )

    def forward(self, observations: list[Tensor]) -> list[Tensor]:
        normalized = []
        for index, sensor in enumerate(self.sensors):
            normalized.append(sensor(observations[index]))
        return normalized

    def observe(self, observations: list[Tensor]) -> None:
        for sensor, values in zip(self.sensors, observations, strict=True):
            if isinstance(sensor, RunningStatistics):
                sensor.observe(values)


class Memory(nn.Module):
    """An LSTM over whole sequences. A memory is its hidden state followed by its cell state."""

    def __init__(self, inputs: int, memory_size: int) -> None:
        super().__init__()
        self.inputs, self.width = inputs, memory_size // 2
        self.lstm = nn.LSTM(inputs, self.width, batch_first=True)
        for name, parameter in self.lstm.named_parameters():
            for gate, block in enumerate(parameter.detach().chunk(4)):
                if "weight" in name:
                    nn.init.xavier_uniform_(block)
                else:
                    block.fill_(gate == 1)  # the forget gate starts open

    def forward(self, values: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = memories.unsqueeze(0).chunk(2, dim=2)
        sequences = values.reshape(memories.size(0), -1, self.inputs)
        outputs, (hidden, cell) = self.lstm(sequences, (hidden.contiguous(), cell.contiguous()))
        return outputs.reshape(-1, self.width), torch.cat([hidden[0], cell[0]], dim=1)


class GoalLayer(nn.Module):
    """A dense layer whose weights a hypernetwork generates, row by row, from the goal signals."""

    goal_columns: Tensor

    def __init__(self, inputs: int, width: int, goal_columns: list[int]) -> None:
        super().__init__()
        self.inputs, self.width = inputs, width
        self.register_buffer("goal_columns", torch.tensor(goal_columns), persistent=False)
        self.bias = nn.Parameter(torch.zeros(width))
        last = dense(width, inputs * width)
        nn.init.uniform_(last.weight, -((width * inputs) ** -0.5), (width * inputs) ** -0.5)
        self.generator = nn.Sequential(*swish_layers(len(goal_columns), width, 2), Standardize(), last)
        self.activation = Swish()

    def forward(self, values: Tensor, features: Tensor) -> Tensor:
        weights = self.generator(features.index_select(1, self.goal_columns)).view(-1, self.inputs, self.width)
        return self.activation(torch.bmm(values.unsqueeze(1), weights).squeeze(1) + self.bias)
