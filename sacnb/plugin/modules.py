"""Curiosity, GAIL, RND and behavioural cloning: ML-Agents' own modules, beside a learner."""

from typing import Any

import numpy as np

from sacnb.core.storage import Replay
from sacnb.plugin.buffers import to_buffer
from sacnb.workloads.workload import Columns, Workload


def columns_at(replay: Replay, starts: np.ndarray) -> Columns:
    return {name: tensor.cpu().numpy() for name, tensor in replay.to_batch(replay.read(starts)).columns().items()}


class Modules:
    def __init__(self, optimizer: Any, workload: Workload) -> None:
        self.optimizer, self.workload = optimizer, workload
        self.intrinsic = {name: each for name, each in optimizer.reward_signals.items() if name != "extrinsic"}

    def rewards(self, columns: Columns) -> Columns:
        """Each intrinsic reward as its module judges it now."""
        buffer = to_buffer(columns, self.workload)
        return {f"rewards/{name}": each.evaluate(buffer) * each.strength for name, each in self.intrinsic.items()}

    def update(self, columns: Columns) -> dict[str, float]:
        return self.optimizer.update_reward_signals(to_buffer(columns, self.workload))

    def clone(self) -> dict[str, float]:
        self.optimizer.policy.refresh_actor()
        statistics = self.optimizer.bc_module.update()
        self.optimizer.policy.adopt_actor()
        return statistics
