"""An actor or a critic as native layers."""

from typing import Any

from torch import nn

from .attention import Attention
from .compiler import Array
from .flat import heads_of
from .images import image_encoder
from .lane import Lane
from .layers import Chain, Linear, Lstm, swish_layers
from .products import copy


class Network(Chain):
    """One pass through an actor or a critic. The output is all its heads, side by side.

    Passes with the same `scratch` name share their hidden buffers, which keeps those in the cache. Only the latest such
    pass can be backpropagated.
    """

    def __init__(self, lane: Lane, module: Any, name: str, scratch: str, memories: Array) -> None:
        hidden = [layer for layer in module.body.layers if isinstance(layer, nn.Linear)]
        layers = swish_layers(lane, scratch, hidden)
        self.next_memories = memories
        for memory in module.body.memory:
            layers.append(lstm := Lstm(lane, f"{scratch} LSTM", memory.lstm, memories))
            self.next_memories = lstm.next_memories
        super().__init__([*layers, Linear(lane, name, heads_of(module))])
        self.lane = lane
        self.name = name
        self._encoder = module.body.encoder
        self._scratch = scratch
        self._attention: Attention | None = None
        self._image_encoders: list[tuple[Chain, Array, slice]] = []  # each with its outputs and feature columns

    def encode(self, moment: str = "obs") -> Array:
        """Record the features of the observations, which `forward` takes. `moment` is "obs" or "next_obs"."""
        lane = self.lane
        features = lane.features(moment)
        if lane.workload.has_images:
            features = lane.joined(f"{self.name} features", [features])
        for index, columns in enumerate(lane.feature_columns):
            if len(lane.workload.observations[index]) == 3:
                encoder = image_encoder(lane, f"{self._scratch} sensor {index}", self._encoder.sensors[index])
                outputs = encoder.forward(lane.shared_column(f"{moment}/{index}"))[:, :, 0, 0]
                copy(lane.tape, outputs, features[:, columns])
                self._image_encoders.append((encoder, outputs, columns))
        for module in self._encoder.attention:
            self._attention = Attention(lane, self._scratch, module, moment)
            features = lane.joined(f"{self.name} features and entities", [features, self._attention.forward(features)])
        return features

    def forward(self, inputs: Array) -> Array:
        self._inputs = inputs
        return super().forward(inputs)

    def backward(self, errors: Array, learns: bool = True, grad_inputs: Array | None = None) -> None:
        """Record the backward passes, and those of any images and entities that `encode` has encoded."""
        super().backward(errors, learns, self._inputs if self._image_encoders or self._attention else grad_inputs)
        if self._attention:
            own = sum(self.lane.workload.encoded_sizes)
            grad_own = self._inputs[:, :own] if self._image_encoders else None
            self._attention.backward(self._inputs[:, own : self._encoder.size], grad_own)
        for encoder, outputs, columns in self._image_encoders:
            copy(self.lane.tape, self._inputs[:, columns], outputs)
            encoder.backward(outputs)
