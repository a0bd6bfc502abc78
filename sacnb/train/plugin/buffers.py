"""Convert between sacnb's columns and ML-Agents' `AgentBuffer`, used by reward signals and saved replay buffers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents.trainers.buffer import AgentBuffer, AgentBufferField, BufferKey, RewardSignalUtil
from mlagents.trainers.trajectory import ObsUtil

from sacnb.core.rows import column_shapes
from sacnb.core.workload import Columns, Workload

_KEYS = {
    "continuous_actions": BufferKey.CONTINUOUS_ACTION,
    "discrete_actions": BufferKey.DISCRETE_ACTION,
    "action_masks": BufferKey.ACTION_MASK,
    "advantages": BufferKey.ADVANTAGES,
    "dones": BufferKey.DONE,
    "masks": BufferKey.MASKS,
    "memories": BufferKey.MEMORY,
    "critic_memories": BufferKey.CRITIC_MEMORY,
}
_SIGNAL_KEYS = {"rewards": "rewards_key", "returns": "returns_key", "old_values": "value_estimates_key"}


def value_clip_acts() -> bool:
    """Return whether PPO's value clipping uses the old values in the installed ML-Agents.

    Version 1.1.0 stores the old values under the key of the returns, which then overwrite them.
    """
    return RewardSignalUtil.value_estimates_key("extrinsic") != RewardSignalUtil.returns_key("extrinsic")


def _key(name: str) -> Any:
    """Return the `AgentBuffer` key for a column name."""
    group, _, member = name.partition("/")
    if group in _SIGNAL_KEYS:
        return getattr(RewardSignalUtil, _SIGNAL_KEYS[group])(member)
    return (ObsUtil.get_name_at if group == "obs" else ObsUtil.get_name_at_next)(int(member)) if member else _KEYS[name]


def _extrinsic_strength(workload: Workload) -> float:
    return sum(signal.strength for signal in workload.reward_signals if signal.name == "extrinsic")


def stock_fields(columns: Mapping[str, Any], workload: Workload, scaled_rewards: bool = False) -> dict[Any, np.ndarray]:
    """Return the columns under their `AgentBuffer` keys.

    ML-Agents stores only the environment's rewards. `scaled_rewards` adds each signal's, which its update reads.
    """
    kept = [name for name in columns if name != "log_probs" and (scaled_rewards or not name.startswith("rewards/"))]
    fields = {_key(name): np.asarray(columns[name]) for name in kept}
    if "log_probs" in columns:
        continuous, discrete = np.hsplit(np.asarray(columns["log_probs"]), [workload.continuous])
        fields |= {BufferKey.CONTINUOUS_LOG_PROBS: continuous, BufferKey.DISCRETE_LOG_PROBS: discrete}
    if "dones" in columns:
        strength = _extrinsic_strength(workload)
        zeros = np.zeros(len(columns["masks"]), np.float32)
        rewards = np.asarray(columns["rewards/extrinsic"]) / strength if strength else zeros
        fields |= {BufferKey.ENVIRONMENT_REWARDS: rewards, BufferKey.GROUP_REWARD: zeros}
    return fields


def to_buffer(columns: Mapping[str, Any], workload: Workload, scaled_rewards: bool = False) -> AgentBuffer:
    buffer = AgentBuffer()
    for key, values in stock_fields(columns, workload, scaled_rewards).items():
        buffer[key] = AgentBufferField(values)
    return buffer


class _Field(np.ndarray):
    """An array with the `to_ndarray` method of an `AgentBufferField`."""

    def to_ndarray(self) -> np.ndarray:
        return np.asarray(self)


class ArrayBuffer(dict[Any, np.ndarray]):
    """An array-backed batch with the part of `AgentBuffer`'s interface that reward modules and cloning use."""

    def __init__(self, fields: Mapping[Any, np.ndarray]) -> None:
        super().__init__({key: values.view(_Field) for key, values in fields.items()})
        self.num_experiences = len(next(iter(self.values())))


class Demonstrations:
    """An array-backed replacement for a demonstration `AgentBuffer`. The same random state draws the same rows."""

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
        self._order = self._rows_of(np.random.permutation(self.num_experiences // sequence_length), sequence_length)

    def make_mini_batch(self, start: int, end: int) -> ArrayBuffer:
        return self._batch(self._order[start:end])

    def sample_mini_batch(self, batch_size: int, sequence_length: int) -> ArrayBuffer:
        drawn = np.random.randint(self.num_experiences // sequence_length, size=batch_size // sequence_length)
        return self._batch(self._rows_of(drawn, sequence_length))


def to_columns(buffer: Mapping[Any, Any], workload: Workload, start: int, stop: int) -> Columns:
    """Convert rows `start:stop` of a saved buffer to columns. Intrinsic rewards are not saved, and come back as 0."""

    def read(key: Any) -> np.ndarray:
        return np.array(buffer[key][start:stop], np.float32)

    columns = {}
    for name, shape in column_shapes(workload).items():
        if name == "rewards/extrinsic":
            columns[name] = _extrinsic_strength(workload) * (
                read(BufferKey.ENVIRONMENT_REWARDS) + read(BufferKey.GROUP_REWARD)
            )
        elif name.startswith("rewards/") or 0 in shape:
            columns[name] = np.zeros((stop - start, *shape), np.float32)
        else:
            columns[name] = read(_key(name))
    return columns | {"discrete_actions": columns["discrete_actions"].astype(np.int64)}
