"""Network layers: normalizers, the LSTM, the goal hypernetwork, and the encoders of images and entities.

All of them can be scripted and traced, and they change their tensors only in place.
"""

import math
from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn

from .aliases import Array, Shape
from .settings import ATTENTION_WIDTH
from .workload import Workload

# Output channels, kernel size and stride of each convolution.
CONVOLUTIONS = {
    "simple": [(16, 8, 4), (32, 4, 2)],
    "nature_cnn": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "match3": [(35, 3, 1), (144, 3, 1)],
    "fully_connected": [],
}
RESNET_CHANNELS = (16, 32, 32)
ATTENTION_HEADS = 4
LEAST_SQUARED_ENTITY = 0.01  # an entity with a smaller squared length is padding
COUNT_EPSILON = 1e-7  # in the mean over the entities
STANDARDIZE_EPSILON = 1e-5

Tensors = list[Tensor]


def dense(inputs: int, outputs: int, gain: float = 1.0, *, std: float | None = None) -> nn.Linear:
    """Return a linear layer with zero bias and normal weights, scaled by the fan-in unless `std` is given."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std or gain / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer


class Swish(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values * torch.sigmoid(values)


class Standardize(nn.Module):
    """Layer normalization without learned parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.epsilon = STANDARDIZE_EPSILON

    def forward(self, values: Tensor) -> Tensor:
        centred = values - values.mean(dim=-1, keepdim=True)
        return centred / torch.sqrt(centred.square().mean(dim=-1, keepdim=True) + self.epsilon)


def swish_layers(inputs: int, width: int, depth: int) -> list[nn.Module]:
    """Return `depth` dense layers, each followed by a Swish."""
    return [part for index in range(depth) for part in (dense(width if index else inputs, width), Swish())]


class RunningStatistics(nn.Module):
    """The running normalizer of one vector observation. `spread` is the sum of squared deviations."""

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
        """Add the rows of `values` to the running mean and spread."""
        self.count.add_(len(values))
        before = values - self.mean
        self.mean.add_((before / self.count).sum(0))
        self.spread.add_((before * (values - self.mean)).sum(0))

    def normalize_in_turn(self, values: Array, spans: list[slice], observations: int) -> Array:
        """Return `values` normalized span by span, updating the statistics before each span.

        All but the span's last row are observed, `observations` times. Training does this for every trajectory,
        so the code uses numpy, whose small operations are much faster than torch's.
        """
        count = int(self.count)
        mean = self.mean.cpu().numpy()
        spread = self.spread.cpu().numpy()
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
        if not self.mean.is_cpu:  # off the CPU, the arrays are copies
            self.mean.copy_(torch.from_numpy(mean))
            self.spread.copy_(torch.from_numpy(spread))
        return np.minimum(np.maximum(normalized, -5), 5)


class Normalizer(nn.Module):
    """A module that normalizes the vector observations in a list and passes the others through."""

    def __init__(self, workload: Workload, enabled: bool) -> None:
        super().__init__()
        self.sensors = nn.ModuleList(
            RunningStatistics(shape[0]) if enabled and workload.normalize and len(shape) == 1 else nn.Identity()
            for shape in workload.observations
        )

    def forward(self, observations: Tensors) -> Tensors:
        return [sensor(observations[index]) for index, sensor in enumerate(self.sensors)]


class Memory(nn.Module):
    """An LSTM over whole sequences. A memory is its hidden state followed by its cell state."""

    def __init__(self, inputs: int, memory_size: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.width = memory_size // 2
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
        self.inputs = inputs
        self.width = width
        self.register_buffer("goal_columns", torch.tensor(goal_columns), persistent=False)
        self.bias = nn.Parameter(torch.zeros(width))
        last = dense(width, inputs * width)
        limit = (width * inputs) ** -0.5
        nn.init.uniform_(last.weight, -limit, limit)
        self.generator = nn.Sequential(*swish_layers(len(goal_columns), width, 2), Standardize(), last)
        self.activation = Swish()

    def forward(self, values: Tensor, features: Tensor) -> Tensor:
        weights = self.generator(features.index_select(1, self.goal_columns)).view(-1, self.inputs, self.width)
        return self.activation(torch.bmm(values.unsqueeze(1), weights).squeeze(1) + self.bias)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(part for _ in range(2) for part in (Swish(), nn.Conv2d(channels, channels, 3, padding=1)))
        )

    def forward(self, image: Tensor) -> Tensor:
        return image + self.layers(image)


def image_encoder(shape: Shape, kind: str, outputs: int) -> nn.Module:
    """Return the visual encoder for one `vis_encode_type`: its convolutions, then a dense layer."""
    channels, *sides = shape
    layers = []
    if kind == "resnet":
        for width in RESNET_CHANNELS:
            layers += [
                nn.Conv2d(channels, width, 3, padding=1),
                nn.MaxPool2d(3, 2),
                ResidualBlock(width),
                ResidualBlock(width),
            ]
            channels = width
            sides = [(side - 3) // 2 + 1 for side in sides]
        layers.append(Swish())
    else:
        for width, kernel, stride in CONVOLUTIONS[kind]:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.LeakyReLU()]
            channels = width
            sides = [(side - kernel) // stride + 1 for side in sides]
    return nn.Sequential(
        OrderedDict(
            convolutions=nn.Sequential(*layers),
            flatten=nn.Flatten(),
            dense=dense(channels * math.prod(sides), outputs, gain=1.41),
            activation=nn.ReLU() if kind == "resnet" else nn.LeakyReLU(),
        )
    )


def _attention_layer(inputs: int) -> nn.Linear:
    return dense(inputs, ATTENTION_WIDTH, std=(0.125 / ATTENTION_WIDTH) ** 0.5)


def _embedding(inputs: int) -> nn.Module:
    return nn.Sequential(_attention_layer(inputs), Swish())


class Attention(nn.Module):
    """Residual self-attention over all entities, averaged over those present."""

    def __init__(self, workload: Workload, agent_size: int) -> None:
        super().__init__()
        self.heads = ATTENTION_HEADS
        self.width = ATTENTION_WIDTH
        self.least_squared = LEAST_SQUARED_ENTITY
        self.epsilon = COUNT_EPSILON
        self.embeddings = nn.ModuleDict(
            {
                str(index): _embedding(shape[1] + (ATTENTION_WIDTH if agent_size else 0))
                for index, shape in enumerate(workload.observations)
                if len(shape) == 2
            }
        )
        self.query, self.key, self.value, self.output = (_attention_layer(ATTENTION_WIDTH) for _ in range(4))
        self.agent = _embedding(agent_size) if agent_size else nn.Identity()
        self.standardize = Standardize()

    def _by_head(self, values: Tensor) -> Tensor:
        return values.unflatten(2, [self.heads, -1]).transpose(1, 2)

    def forward(self, observations: Tensors, features: Tensor) -> Tensor:
        agent = self.agent(features)
        embedded = []
        missing = []
        for index, embedding in self.embeddings.items():
            entities = observations[int(index)]
            beside = agent.unsqueeze(1).expand(-1, entities.size(1), -1)  # each entity gets the agent's features
            embedded.append(embedding(torch.cat([beside, entities], dim=2)))
            missing.append(entities.square().sum(dim=2) < self.least_squared)
        entities = self.standardize(torch.cat(embedded, dim=1))
        absent = torch.cat(missing, dim=1).to(entities.dtype)  # 1 for padding
        scores = self._by_head(self.query(entities)) @ self._by_head(self.key(entities)).transpose(2, 3)
        masked = absent[:, None, None]
        weights = torch.softmax((1 - masked) * scores / self.width**0.5 - 1e6 * masked, dim=3)
        attended = (weights @ self._by_head(self.value(entities))).transpose(1, 2).flatten(2)
        mixed = self.standardize(self.output(attended) + entities)
        present = (1 - absent).unsqueeze(2)
        return (mixed * present).sum(dim=1) / (present.sum(dim=1) + self.epsilon)


class NoFeatures(nn.Module):
    """A zero-width encoder for entity observations, which enter through attention instead."""

    def forward(self, entities: Tensor) -> Tensor:
        return entities[:, 0, :0]


class Encoder(nn.Module):
    """The encoder from a list of observations to one row of features per step.

    Vectors pass through unchanged, images go through an `image_encoder`, and entities through `Attention`.
    """

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.sensors = nn.ModuleList()
        for shape in workload.observations:
            if len(shape) == 3:
                self.sensors.append(image_encoder(shape, workload.vis_encode_type, workload.hidden_units))
            else:
                self.sensors.append(NoFeatures() if len(shape) == 2 else nn.Identity())
        agent_size = sum(workload.encoded_sizes)
        # TorchScript has no optional modules, so here and elsewhere a list of zero or one modules is used.
        self.attention = nn.ModuleList([Attention(workload, agent_size)] if workload.has_entities else [])
        self.size = agent_size + ATTENTION_WIDTH * workload.has_entities

    def forward(self, observations: Tensors) -> Tensor:
        features = torch.cat([sensor(observations[index]) for index, sensor in enumerate(self.sensors)], dim=1)
        for attention in self.attention:
            features = torch.cat([features, attention(observations, features)], dim=1)
        return features
