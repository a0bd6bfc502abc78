"""Network layers: normalizers, the LSTM, the goal hypernetwork, and the encoders of images and entities.

All of them can be scripted and traced, and they change their tensors only in place.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from .workload import ATTENTION_WIDTH, Shape, Workload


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

    def forward(self, values: Tensor) -> Tensor:
        centred = values - values.mean(dim=-1, keepdim=True)
        return centred / torch.sqrt(centred.square().mean(dim=-1, keepdim=True) + 1e-5)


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

    def normalize_in_turn(self, values: np.ndarray, spans: list[slice], observations: int) -> np.ndarray:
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
        nn.init.uniform_(last.weight, -((width * inputs) ** -0.5), (width * inputs) ** -0.5)
        self.generator = nn.Sequential(*swish_layers(len(goal_columns), width, 2), Standardize(), last)
        self.activation = Swish()

    def forward(self, values: Tensor, features: Tensor) -> Tensor:
        weights = self.generator(features.index_select(1, self.goal_columns)).view(-1, self.inputs, self.width)
        return self.activation(torch.bmm(values.unsqueeze(1), weights).squeeze(1) + self.bias)


# Output channels, kernel size and stride of each convolution.
CONVOLUTIONS: dict[str, list[tuple[int, int, int]]] = {
    "simple": [(16, 8, 4), (32, 4, 2)],
    "nature_cnn": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "match3": [(35, 3, 1), (144, 3, 1)],
    "fully_connected": [],
}
RESNET_CHANNELS = (16, 32, 32)
ATTENTION_HEADS = 4


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(part for _ in range(2) for part in (Swish(), nn.Conv2d(channels, channels, 3, padding=1)))
        )

    def forward(self, image: Tensor) -> Tensor:
        return image + self.layers(image)


class ImageEncoder(nn.Module):
    """The visual encoder for one `vis_encode_type`: its convolutions, then a dense layer."""

    def __init__(self, shape: Shape, kind: str, outputs: int) -> None:
        super().__init__()
        channels, *sides = shape
        layers: list[nn.Module] = []
        if kind == "resnet":
            for width in RESNET_CHANNELS:
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2)]
                layers += [ResidualBlock(width), ResidualBlock(width)]
                channels = width
                sides = [(side - 3) // 2 + 1 for side in sides]
            layers.append(Swish())
        else:
            for width, kernel, stride in CONVOLUTIONS[kind]:
                layers += [nn.Conv2d(channels, width, kernel, stride), nn.LeakyReLU()]
                channels = width
                sides = [(side - kernel) // stride + 1 for side in sides]
        self.convolutions = nn.Sequential(*layers)
        self.dense = dense(channels * sides[0] * sides[1], outputs, gain=1.41)
        self.activation = nn.ReLU() if kind == "resnet" else nn.LeakyReLU()

    def forward(self, image: Tensor) -> Tensor:
        return self.activation(self.dense(self.convolutions(image).flatten(1)))


def _attention_layer(inputs: int) -> nn.Linear:
    return dense(inputs, ATTENTION_WIDTH, std=(0.125 / ATTENTION_WIDTH) ** 0.5)


class EntityEmbedding(nn.Module):
    """The embedding of one observation that is a list of entities."""

    def __init__(self, index: int, inputs: int) -> None:
        super().__init__()
        self.index = index
        self.layers = nn.Sequential(_attention_layer(inputs), Swish())

    def forward(self, observations: list[Tensor], agent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding of each entity joined with the agent's features, and a mask that is 1 for padding."""
        entities = observations[self.index]
        beside = agent.unsqueeze(1).expand(-1, entities.size(1), -1)
        absent = (entities.square().sum(dim=2) < 0.01).to(entities.dtype)
        return self.layers(torch.cat([beside, entities], dim=2)), absent


class Attention(nn.Module):
    """Residual self-attention over all entities, averaged over those present."""

    def __init__(self, workload: Workload, agent_size: int) -> None:
        super().__init__()
        self.heads = ATTENTION_HEADS
        self.width = ATTENTION_WIDTH
        self.embeddings = nn.ModuleDict(
            {
                str(index): EntityEmbedding(index, shape[1] + (ATTENTION_WIDTH if agent_size else 0))
                for index, shape in enumerate(workload.observations)
                if len(shape) == 2
            }
        )
        self.query, self.key, self.value, self.output = (_attention_layer(ATTENTION_WIDTH) for _ in range(4))
        self.agent = nn.Sequential(*([_attention_layer(agent_size), Swish()] if agent_size else []))
        self.standardize = Standardize()

    def _by_head(self, values: Tensor) -> Tensor:
        return values.unflatten(2, [self.heads, -1]).transpose(1, 2)

    def forward(self, observations: list[Tensor], features: Tensor) -> Tensor:
        agent = self.agent(features)
        embedded = []
        missing = []
        for embedding in self.embeddings.values():
            entities, absent = embedding(observations, agent)
            embedded.append(entities)
            missing.append(absent)
        entities = self.standardize(torch.cat(embedded, dim=1))
        absent = torch.cat(missing, dim=1)
        scores = self._by_head(self.query(entities)) @ self._by_head(self.key(entities)).transpose(2, 3)
        masked = absent.unsqueeze(1).unsqueeze(1)
        weights = torch.softmax((1 - masked) * scores / self.width**0.5 - 1e6 * masked, dim=3)
        attended = (weights @ self._by_head(self.value(entities))).transpose(1, 2).flatten(2)
        mixed = self.standardize(self.output(attended) + entities)
        present = (1 - absent).unsqueeze(2)
        return (mixed * present).sum(dim=1) / (present.sum(dim=1) + 1e-7)


class NoFeatures(nn.Module):
    """A zero-width encoder for entity observations, which enter through attention instead."""

    def forward(self, entities: Tensor) -> Tensor:
        return entities[:, 0, :0]


class Encoder(nn.Module):
    """The encoder from a list of observations to one row of features per step.

    Vectors pass through unchanged, images go through an `ImageEncoder`, and entities through `Attention`.
    """

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.sensors = nn.ModuleList(
            ImageEncoder(shape, workload.vis_encode_type, workload.hidden_units)
            if len(shape) == 3
            else NoFeatures()
            if len(shape) == 2
            else nn.Identity()
            for shape in workload.observations
        )
        agent_size = sum(map(workload.encoded_size, range(len(self.sensors))))
        # TorchScript has no optional modules, so here and elsewhere a list of zero or one modules is used.
        self.attention = nn.ModuleList([Attention(workload, agent_size)] if workload.has_entities else [])
        self.size = agent_size + ATTENTION_WIDTH * workload.has_entities

    def forward(self, observations: list[Tensor]) -> Tensor:
        parts = []
        for index, sensor in enumerate(self.sensors):
            parts.append(sensor(observations[index]))
        features = torch.cat(parts, dim=1)
        for attention in self.attention:
            features = torch.cat([features, attention(observations, features)], dim=1)
        return features
