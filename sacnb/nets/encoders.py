"""From a list of observations to one row of features: vectors as they are, images and entities through networks."""

import torch
from torch import Tensor, nn

from sacnb.nets.layers import Standardize, Swish, dense
from sacnb.workloads.workload import ATTENTION_WIDTH, Shape, Workload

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
    def __init__(self, shape: Shape, kind: str, outputs: int) -> None:
        super().__init__()
        channels, *sides = shape
        layers: list[nn.Module] = []
        if kind == "resnet":
            for width in RESNET_CHANNELS:
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2)]
                layers += [ResidualBlock(width), ResidualBlock(width)]
                channels, sides = width, [(side - 3) // 2 + 1 for side in sides]
            layers.append(Swish())
        else:
            for width, kernel, stride in CONVOLUTIONS[kind]:
                layers += [nn.Conv2d(channels, width, kernel, stride), nn.LeakyReLU()]
                channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        self.convolutions = nn.Sequential(*layers)
        self.dense = dense(channels * sides[0] * sides[1], outputs, gain=1.41)
        self.activation = nn.ReLU() if kind == "resnet" else nn.LeakyReLU()

    def forward(self, image: Tensor) -> Tensor:
        return self.activation(self.dense(self.convolutions(image).flatten(1)))


def _attention_layer(inputs: int) -> nn.Linear:
    return dense(inputs, ATTENTION_WIDTH, std=(0.125 / ATTENTION_WIDTH) ** 0.5)


class EntityEmbedding(nn.Module):
    def __init__(self, index: int, inputs: int) -> None:
        super().__init__()
        self.index = index
        self.layers = nn.Sequential(_attention_layer(inputs), Swish())

    def forward(self, observations: list[Tensor], agent: Tensor) -> tuple[Tensor, Tensor]:
        """Each entity beside the agent's own features, and which entities are padding."""
        entities = observations[self.index]
        beside = agent.unsqueeze(1).expand(-1, entities.size(1), -1)
        absent = (entities.square().sum(dim=2) < 0.01).to(entities.dtype)
        return self.layers(torch.cat([beside, entities], dim=2)), absent


class Attention(nn.Module):
    """Residual self-attention over all entities, averaged over those present."""

    def __init__(self, workload: Workload, agent_size: int) -> None:
        super().__init__()
        self.heads, self.width = ATTENTION_HEADS, ATTENTION_WIDTH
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
        embedded, missing = [], []
        for embedding in self.embeddings.values():
            entities, absent = embedding(observations, agent)
            embedded.append(entities)
            missing.append(absent)
        entities, absent = self.standardize(torch.cat(embedded, dim=1)), torch.cat(missing, dim=1)
        scores = self._by_head(self.query(entities)) @ self._by_head(self.key(entities)).transpose(2, 3)
        hidden = absent.unsqueeze(1).unsqueeze(1)
        shares = torch.softmax((1 - hidden) * scores / self.width**0.5 - 1e6 * hidden, dim=3)
        attended = (shares @ self._by_head(self.value(entities))).transpose(1, 2).flatten(2)
        mixed = self.standardize(self.output(attended) + entities)
        present = (1 - absent).unsqueeze(2)
        return (mixed * present).sum(dim=1) / (present.sum(dim=1) + 1e-7)


class NoFeatures(nn.Module):
    """Entities have no features of their own: they enter through attention."""

    def forward(self, entities: Tensor) -> Tensor:
        return entities[:, 0, :0]


class Encoder(nn.Module):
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
        own_size = sum(map(workload.encoded_size, range(len(self.sensors))))
        # TorchScript has no optional modules, so here and elsewhere a list of none or one stands in.
        self.attention = nn.ModuleList([Attention(workload, own_size)] if workload.has_entities else [])
        self.size = own_size + ATTENTION_WIDTH * workload.has_entities

    def forward(self, observations: list[Tensor]) -> Tensor:
        parts = []
        for index, sensor in enumerate(self.sensors):
            parts.append(sensor(observations[index]))
        features = torch.cat(parts, dim=1)
        for attention in self.attention:
            features = torch.cat([features, attention(observations, features)], dim=1)
        return features
