"""Moves a learner's weights and Adam state into flat buffers. Its torch tensors become views of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sacnb.learner import SAC
from sacnb.nets.layers import RunningStatistics

NETWORKS = ("actor", "q1", "q2", "value", "target")


class FlatState:
    """`state` has three rows: weights, Adam's means and Adam's squares. The entropy coefficients come last."""

    def __init__(self, sac: SAC) -> None:
        tables = []
        self.ranges: dict[str, range] = {}
        self._order: list[Tensor] = []
        self._size = 0
        for name in NETWORKS:
            start = self._size
            tables.append(self._place_network(getattr(sac.networks, name)))
            self.ranges[name] = range(start, self._size)
        self.tables, self.features = np.array(tables, np.int64), tables[0][0][1]
        self.ranges["entropy"] = self._place(sac.groups[-1].parameters)
        self.state = np.zeros((3, self._size), np.float32)
        self.weights = self.state[0]
        self.steps = np.zeros(len(sac.groups), np.float32)
        self._adopt(sac)
        self.log_coefs = self.weights[self.ranges["entropy"].start :]
        self.bounds = np.cumsum([0, *sac.workload.branches], dtype=np.int64)
        unnormalized = np.empty(0, np.float32), np.empty(0, np.float32), np.zeros((), np.int64)
        self.normalizers = [
            (sensor.mean.numpy(), sensor.spread.numpy(), sensor.count.numpy())
            if isinstance(sensor, RunningStatistics)
            else unnormalized
            for sensor in sac.networks.normalizer.sensors
        ]

    def share(self, lane: int, lanes: int) -> np.ndarray:
        """One lane's part of every network, as `dense.step` takes it."""
        optimizers = {"entropy": 2, "actor": 0, "q1": 1, "q2": 1, "value": 1, "target": -1}
        parts = []
        for name, optimizer in optimizers.items():
            start, size = self.ranges[name].start, len(self.ranges[name])
            parts.append((start + size * lane // lanes, start + size * (lane + 1) // lanes, optimizer))
        return np.array(parts, np.int64)

    def _place(self, tensors: list[Tensor]) -> range:
        start = self._size
        self._order += tensors
        self._size += sum(tensor.numel() for tensor in tensors)
        return range(start, self._size)

    def _place_network(self, network: Any) -> list[tuple[int, int, int]]:
        linear = [module for module in network.modules() if isinstance(module, nn.Linear)]
        depth = len(network.body.layers) // 2
        table = []
        for layers in [*([layer] for layer in linear[:depth]), linear[depth:]]:  # all heads form one last layer
            start = self._place([layer.weight for layer in layers] + [layer.bias for layer in layers]).start
            table.append((start, layers[0].in_features, sum(layer.out_features for layer in layers)))
        return table

    def _adopt(self, sac: SAC) -> None:
        parts = torch.from_numpy(self.state).split([tensor.numel() for tensor in self._order], dim=1)
        views = {}
        for tensor, part in zip(self._order, parts, strict=True):
            weight, *views[id(tensor)] = (row.view(tensor.shape) for row in part)
            tensor.data = weight.copy_(tensor.detach())
        for group, step in zip(sac.groups, torch.from_numpy(self.steps), strict=True):
            group.steps[:] = [step] * len(group.parameters)
            group.means[:], group.squares[:] = zip(*(views[id(weight)] for weight in group.parameters), strict=True)
