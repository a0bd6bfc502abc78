"""Self-attention over entities, on a tape. `Attention` in sacnb/core/layers.py is the reference.

The entities that are present are packed into consecutive rows, so padding takes almost no work. A tape has fixed
sizes, so the layers on those rows are recorded for several row counts, and the smallest that suffices plays.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sacnb.core.layers import ATTENTION_HEADS
from sacnb.core.settings import ATTENTION_WIDTH

from . import attention_kernels as attention, kernels
from .compiler import Array, aligned_zeros
from .flat import side_by_side
from .lane import Lane
from .layers import Linear, SwishLayer
from .products import copy
from .tile_code import TILE_ROWS

ROW_COUNTS = 8


class _Embedding(Linear):
    """The linear layer of one sensor. Its inputs are the agent's features beside an entity's.

    The agent's term is the same for all its entities, so it is computed once.
    """

    def __init__(self, lane: Lane, name: str, layer: Any, entities: Array, places: Array, first: int) -> None:
        """`first` is the sensor's first column in `places`."""
        super().__init__(lane, name, side_by_side([layer]))
        self.entities = entities.reshape(-1, entities.shape[2])
        self.agent_size = layer.in_features - entities.shape[2]
        self.first = first
        self.places = places
        self.own_terms = lane.scratch("entity terms", len(self.entities), ATTENTION_WIDTH)
        self.agent_terms = lane.scratch("agent terms", lane.size, ATTENTION_WIDTH)
        lane.record(attention.mark_present, self.entities, self.first, self.places)

    def embed(self, agent: Array, packed: Array) -> None:
        lane = self.lane
        lane.multiply(self.entities, self.weight[:, self.agent_size :].T, self.own_terms)
        if self.agent_size:
            lane.multiply(agent, self.weight[:, : self.agent_size].T, self.agent_terms, self.bias)
        else:
            copy(lane.tape, np.broadcast_to(self.bias, self.agent_terms.shape), self.agent_terms)
        lane.record(attention.pack, self.own_terms, self.agent_terms, self.first, self.places, packed)

    def differentiate(self, grad_packed: Array, agent: Array, grad_agent: Array) -> None:
        """Record the weights' gradients, and add to `grad_agent`, unless this is the first sensor."""
        lane = self.lane
        lane.record(attention.unpack, grad_packed, self.first, self.places, self.own_terms, self.agent_terms)
        lane.multiply(self.own_terms.T, self.entities, self.grad_weight[:, self.agent_size :])
        lane.sum_rows(self.agent_terms, self.grad_bias)
        if self.agent_size:
            lane.multiply(self.agent_terms.T, agent, self.grad_weight[:, : self.agent_size])
            earlier = grad_agent if self.first else None
            lane.multiply(self.agent_terms, self.weight[:, : self.agent_size], grad_agent, earlier)


class Attention:
    """One pass through a network's attention. Passes with the same `name` share their buffers."""

    def __init__(self, lane: Lane, name: str, module: Any, moment: str) -> None:
        self.lane = lane
        self.name = name
        sensors = [lane.shared_column(f"{moment}/{index}") for index in module.embeddings]
        self.slots = sum(entities.shape[1] for entities in sensors)
        places = np.zeros((lane.size, self.slots), np.int64)
        self.embeddings = []
        first = 0
        for entities, (layer, _) in zip(sensors, module.embeddings.values(), strict=True):
            self.embeddings.append(_Embedding(lane, name, layer, entities, places, first))
            first += entities.shape[1]
        step = TILE_ROWS * math.ceil(places.size / ROW_COUNTS / TILE_ROWS)
        self.sizes = np.arange(step, places.size + step, step, dtype=np.int64)
        self.starts = np.zeros(lane.size + 1, np.int64)
        self.choice = np.zeros(1, np.int64)
        lane.record(attention.number_present, places, self.starts, self.sizes, self.choice)
        own_layers = list(module.agent.children())[:1]  # none, if the agent has no features of its own
        self.agent_layers = [SwishLayer(lane, f"{name} agent", side_by_side([layer])) for layer in own_layers]
        layers = module.query, module.key, module.value, module.output
        *self.projections, self.output = (Linear(lane, name, side_by_side([layer])) for layer in layers)
        self.weights = lane.scratch(f"{name} attention weights", lane.size, ATTENTION_HEADS * self.slots**2)
        self.scales = lane.scratch(f"{name} scales", 2, self.sizes[-1])
        self.means = lane.scratch("entity means", lane.size, ATTENTION_WIDTH)

    def _packed(self, size: int, *labels: str) -> list[Array]:
        """Return the first `size` rows of a buffer for each label."""
        return [self.lane.scratch(f"{self.name} {label}", self.sizes[-1], ATTENTION_WIDTH)[:size] for label in labels]

    def _for_each_size(self, record: Callable[[int], None]) -> None:
        self.lane.tape.add_choice(self.choice, [partial(record, size) for size in self.sizes.tolist()])

    def _mix(self, size: int) -> None:
        lane = self.lane
        entities, slopes, attended, mixed = self._packed(size, "entities", "slopes", "attended", "mixed")
        projected = self._packed(size, "queries", "keys", "values")
        lane.record(attention.clear_rest, self.starts, entities)
        lane.record(kernels.swish, entities.ravel(), slopes.ravel())
        lane.record(attention.standardize, entities, entities[:0], self.scales[0])
        for layer, outputs in zip(self.projections, projected, strict=True):
            lane.multiply(entities, layer.weight.T, outputs, layer.bias)
        lane.record(attention.attend, *projected, self.starts, self.weights, attended)
        lane.multiply(attended, self.output.weight.T, mixed, self.output.bias)
        lane.record(attention.standardize, mixed, entities, self.scales[1])
        lane.record(attention.pool, mixed, self.starts, self.means)

    def forward(self, features: Array) -> Array:
        """Record the pass, and return the mean of the mixed entities. `features` are the agent's own."""
        self.agent = features
        for layer in self.agent_layers:
            self.agent = layer.forward(features)
        (packed,) = self._packed(self.sizes[-1], "entities")
        for embedding in self.embeddings:
            embedding.embed(self.agent, packed)
        self._for_each_size(self._mix)
        return self.means

    def _unmix(self, size: int) -> None:
        """Record the backward pass of `_mix`. The rows that no entity uses have zero gradients throughout."""
        lane = self.lane
        entities, slopes, attended, mixed = self._packed(size, "entities", "slopes", "attended", "mixed")
        projected = self._packed(size, "queries", "keys", "values")
        errors, *grad_projected = self._packed(size, "errors", "grad queries", "grad keys", "grad values")
        lane.record(attention.pool_gradients, self.means, self.starts, errors)
        lane.record(attention.standardize_gradients, errors, mixed, self.scales[1])
        self.output.inputs = attended
        self.output.backward(errors, True, attended)
        scratch = aligned_zeros(self.slots)
        lane.record(
            attention.attend_gradients, attended, *projected, self.starts, self.weights, scratch, *grad_projected
        )
        for layer, gradient in zip(self.projections, grad_projected, strict=True):
            layer.inputs = entities
            layer.backward(gradient, True, None)
            lane.multiply(gradient, layer.weight, errors, errors)
        lane.record(attention.standardize_gradients, errors, entities, self.scales[0])
        lane.record(kernels.scale, errors.ravel(), slopes.ravel())

    def backward(self, errors: Array, grad_features: Array | None) -> None:
        """Record the weights' gradients, and add that of the agent's features to `grad_features`, if given."""
        lane = self.lane
        copy(lane.tape, errors, self.means)
        self._for_each_size(self._unmix)
        grad_agent = self.means
        (grad_packed,) = self._packed(self.sizes[-1], "errors")
        for embedding in self.embeddings:
            embedding.differentiate(grad_packed, self.agent, grad_agent)
        for layer in self.agent_layers:
            layer.backward(grad_agent, True, None)
            if grad_features is not None:
                lane.multiply(grad_agent, layer.weight, grad_features, grad_features)
