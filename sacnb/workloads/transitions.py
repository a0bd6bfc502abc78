"""The rows that fill a replay buffer: recorded episodes, or seeded synthetic ones."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from sacnb.workloads.workload import Columns, Shape, Workload

CHUNK_BYTES = 2**22


def _synthetic_observations(shape: Shape, rows: int, random: np.random.Generator) -> np.ndarray:
    if len(shape) == 3:  # cameras deliver 8-bit pixels
        return random.integers(0, 256, (rows, *shape), dtype=np.uint8) / np.float32(255)
    values = random.standard_normal((rows, *shape), dtype=np.float32)
    if len(shape) == 2:  # absent entities are rows of zeros
        values *= random.random((rows, shape[0], 1)) < 0.7
    return values


def _rollout_columns(workload: Workload, columns: Columns, random: np.random.Generator) -> Columns:
    """What PPO reads beside the actions. Their log-probabilities are those of a policy that has learnt nothing."""
    rows, edges = len(columns["masks"]), np.cumsum([0, *workload.branches])
    gaussian = -0.5 * (columns["continuous_actions"] ** 2 + math.log(2 * math.pi))
    choices = [columns["action_masks"][:, first:last].sum(axis=1).clip(min=1) for first, last in pairwise(edges)]
    names = ["advantages", *(f"returns/{signal.name}" for signal in workload.reward_signals)]
    drawn = {name: random.standard_normal(rows, dtype=np.float32) for name in names}
    if workload.value_clip:  # on both sides of the clip
        for signal in workload.reward_signals:
            drawn[f"old_values/{signal.name}"] = 0.5 * random.standard_normal(rows, dtype=np.float32)
    return drawn | {"log_probs": np.column_stack([gaussian, *(-np.log(count) for count in choices)])}


def synthetic_rows(workload: Workload, rows: int, random: np.random.Generator) -> Columns:
    return _synthetic(workload, rows, random, workload.is_on_policy)


def synthetic_transitions(workload: Workload, rows: int, random: np.random.Generator) -> Columns:
    """What the reward modules learn from, under any algorithm."""
    return _synthetic(workload, rows, random, is_rollout=False)


def _synthetic(workload: Workload, rows: int, random: np.random.Generator, is_rollout: bool) -> Columns:
    columns = {
        f"{moment}/{index}": _synthetic_observations(shape, rows, random)
        for moment in (["obs"] if is_rollout else ["obs", "next_obs"])
        for index, shape in enumerate(workload.observations)
    }
    branches = np.array(workload.branches, dtype=np.int64)
    chosen = (random.random((rows, len(branches))) * branches).astype(np.int64)
    allowed = (random.random((rows, branches.sum())) < 0.8).astype(np.float32)
    np.put_along_axis(allowed, chosen + branches.cumsum() - branches, 1, axis=1)
    drawn = random.standard_normal((rows, workload.continuous), dtype=np.float32)
    columns |= {
        "continuous_actions": drawn if is_rollout else np.tanh(drawn),
        "discrete_actions": chosen,
        "action_masks": allowed,
        "masks": np.ones(rows, np.float32),
    }
    if is_rollout:
        columns |= _rollout_columns(workload, columns, random)
    else:
        columns["dones"] = (random.random(rows) < 0.05).astype(np.float32)
        for signal in workload.reward_signals:
            columns[f"rewards/{signal.name}"] = signal.strength * random.standard_normal(rows, dtype=np.float32)
    if workload.memory_size:
        for name in ("memories", "critic_memories"):
            columns[name] = 0.1 * random.standard_normal((rows, workload.memory_size), dtype=np.float32)
    return columns


def padded(columns: Columns, sequence_length: int) -> Columns:
    """Fill the last sequence as ML-Agents does: zeros, and action masks as in the last step."""
    missing = -len(columns["masks"]) % sequence_length
    if not missing:
        return columns
    return {
        name: np.concatenate([column, np.repeat(column[-1:] * (name == "action_masks"), missing, axis=0)])
        for name, column in columns.items()
    }


def _recorded_rows(workload: Workload, episode: Columns, random: np.random.Generator) -> Columns:
    """A recording has no memories, intrinsic rewards or advantages. Their values do not change the work."""
    rows = len(episode["dones"])
    columns = {name: column for name, column in episode.items() if name != "reward"}
    columns["masks"] = np.ones(rows, np.float32)
    for signal in workload.reward_signals:
        reward = episode["reward"] if signal.name == "extrinsic" else random.random(rows, dtype=np.float32)
        columns[f"rewards/{signal.name}"] = signal.strength * reward
    if workload.is_on_policy:
        columns |= _rollout_columns(workload, columns, random)
    if workload.memory_size:
        columns["memories"] = columns["critic_memories"] = np.zeros((rows, workload.memory_size), np.float32)
    return padded(columns, workload.steps_per_sequence)


def replay_chunks(workload: Workload, seed: int) -> Iterator[Columns]:
    """The workload's replay rows in whole sequences, a little at a time so that no second copy is needed."""
    random = np.random.default_rng(seed)
    length = workload.steps_per_sequence
    remaining = workload.replay_rows
    while remaining > 0:
        for episode in workload.episodes:
            rows = min(remaining, len(episode["dones"]))
            if rows:
                yield _recorded_rows(workload, {name: column[:rows] for name, column in episode.items()}, random)
            remaining -= rows
        if not workload.episodes:
            rows = min(remaining, max(1, CHUNK_BYTES // workload.row_bytes))
            rows += -rows % length
            yield synthetic_rows(workload, rows, random)
            remaining -= rows
