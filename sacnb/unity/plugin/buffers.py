"""Convert between sacnb's columns and ML-Agents' `AgentBuffer`, used by reward signals and saved replay buffers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents.trainers.buffer import AgentBuffer, AgentBufferField, BufferKey, RewardSignalUtil
from mlagents.trainers.trajectory import ObsUtil

from sacnb.core.workload import Workload

Fields = dict[Any, np.ndarray]  # by `AgentBuffer` key
_KEYS = {
    "continuous_actions": BufferKey.CONTINUOUS_ACTION,
    "discrete_actions": BufferKey.DISCRETE_ACTION,
    "action_masks": BufferKey.ACTION_MASK,
    "advantages": BufferKey.ADVANTAGES,
    "reward": BufferKey.ENVIRONMENT_REWARDS,
    "group_reward": BufferKey.GROUP_REWARD,
    "dones": BufferKey.DONE,
    "masks": BufferKey.MASKS,
    "memories": BufferKey.MEMORY,
    "critic_memories": BufferKey.CRITIC_MEMORY,
}
_SIGNAL_KEYS = {"rewards": "rewards_key", "returns": "returns_key", "old_values": "value_estimates_key"}


def buffer_key(name: str) -> Any:
    """Return the `AgentBuffer` key for a column name."""
    group, _, member = name.partition("/")
    if group in _SIGNAL_KEYS:
        return getattr(RewardSignalUtil, _SIGNAL_KEYS[group])(member)
    return (ObsUtil.get_name_at if group == "obs" else ObsUtil.get_name_at_next)(int(member)) if member else _KEYS[name]


def stock_fields(columns: Mapping[str, Any]) -> Fields:
    """Return the columns under their `AgentBuffer` keys, except for `log_probs`, which has two keys."""
    return {buffer_key(name): np.asarray(values) for name, values in columns.items() if name != "log_probs"}


def to_buffer(columns: Mapping[str, Any], workload: Workload) -> AgentBuffer:
    fields = stock_fields(columns)
    if "log_probs" in columns:
        continuous, discrete = np.hsplit(np.asarray(columns["log_probs"]), [workload.continuous])
        fields |= {BufferKey.CONTINUOUS_LOG_PROBS: continuous, BufferKey.DISCRETE_LOG_PROBS: discrete}
    buffer = AgentBuffer()
    for key, values in fields.items():
        buffer[key] = AgentBufferField(values)
    return buffer


class _Field(np.ndarray):
    """An array with the `to_ndarray` method of an `AgentBufferField`."""

    def to_ndarray(self) -> np.ndarray:
        return np.asarray(self)


class ArrayBuffer(Fields):
    """An array-backed batch with the part of `AgentBuffer`'s interface that reward modules and cloning use."""

    def __init__(self, fields: Fields) -> None:
        super().__init__({key: values.view(_Field) for key, values in fields.items()})
        self.num_experiences = len(next(iter(self.values())))


class Demonstrations:
    """An array-backed replacement for a demonstration `AgentBuffer`. The same random state draws the same rows."""

    random: Any = np.random

    def __init__(self, buffer: AgentBuffer) -> None:
        self._order = np.arange(buffer.num_experiences)
        self._fields = {key: np.asarray(rows) for key, rows in buffer.items() if key != BufferKey.PREV_ACTION}

    @property
    def num_experiences(self) -> int:
        return len(self._order)

    def _rows_of(self, sequences: np.ndarray, length: int) -> np.ndarray:
        return self._order[(length * sequences[:, None] + np.arange(length)).ravel()]

    def _batch(self, rows: np.ndarray) -> ArrayBuffer:
        return ArrayBuffer({key: values[rows] for key, values in self._fields.items()})

    def shuffle(self, sequence_length: int) -> None:
        sequences = self.random.permutation(self.num_experiences // sequence_length)
        self._order = self._rows_of(sequences, sequence_length)

    def make_mini_batch(self, start: int, end: int) -> ArrayBuffer:
        return self._batch(self._order[start:end])

    def sample_mini_batch(self, batch_size: int, sequence_length: int) -> ArrayBuffer:
        drawn = self.random.randint(self.num_experiences // sequence_length, size=batch_size // sequence_length)
        return self._batch(self._rows_of(drawn, sequence_length))
