"""The columns of a batch, and the recorded or seeded synthetic rows that fill a buffer."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .aliases import Array, Arrays, Columns, RandomGenerator, Shape, Shapes
from .workload import Workload

MEMORIES = ("memories", "critic_memories")
FILL_CHUNK_BYTES = 2**22

Complete = Callable[[Workload, Columns, RandomGenerator], Columns]  # makes the columns that rows still lack


def _with_common(workload: Workload, specific: Shapes) -> Shapes:
    """Return the given row shapes together with those of the columns that every algorithm has."""
    return {
        **{f"obs/{index}": shape for index, shape in enumerate(workload.observations)},
        "continuous_actions": (workload.continuous,),
        "discrete_actions": (len(workload.branches),),
        "action_masks": (sum(workload.branches),),
        **specific,
        "masks": (),
        **{name: (workload.memory_size,) for name in MEMORIES if workload.memory_size},
    }


def by_signal(workload: Workload, group: str) -> Shapes:
    """Return the shapes of the scalar columns `<group>/<signal>`, one per reward signal."""
    return {f"{group}/{signal.name}": () for signal in workload.reward_signals}


def outcome_shapes(workload: Workload) -> Shapes:
    """Return the row shapes of a step's outcome: `next_obs`, `rewards` and `dones`."""
    next_obs = {f"next_obs/{index}": shape for index, shape in enumerate(workload.observations)}
    return next_obs | by_signal(workload, "rewards") | {"dones": ()}


def transition_shapes(workload: Workload) -> Shapes:
    """Return the row shapes of the transitions that the reward modules learn from, under any algorithm."""
    return _with_common(workload, outcome_shapes(workload))


def column_shapes(workload: Workload) -> Shapes:
    """Return the row shape of each column in a batch of the workload's algorithm."""
    return _with_common(workload, workload.algorithm.columns(workload))


def masks_by_branch(workload: Workload, rows: Columns) -> list[Array]:
    """Return the action masks of each discrete branch."""
    return np.hsplit(rows["action_masks"], workload.first_choices)[1:]


def named_observations(obs: Arrays) -> Columns:
    return {f"obs/{index}": values for index, values in enumerate(obs)}


def observations_in(columns: Mapping[str, Any], group: str = "obs") -> list[Any]:
    """Return the columns `obs/0`, `obs/1` and so on, in the order of their indices."""
    found: list[Any] = []
    while (name := f"{group}/{len(found)}") in columns:
        found.append(columns[name])
    return found


def normal(random: RandomGenerator, *shape: int) -> Array:
    """Return standard normal values as float32."""
    return random.standard_normal(shape, dtype=np.float32)


def _synthetic_observations(shape: Shape, rows: int, random: RandomGenerator) -> Array:
    if len(shape) == 3:  # cameras deliver 8-bit pixels
        return random.integers(0, 256, (rows, *shape), dtype=np.uint8) / np.float32(255)
    values = normal(random, rows, *shape)
    if len(shape) == 2:  # absent entities are rows of zeros
        values *= random.random((rows, shape[0], 1)) < 0.7
    return values


def _synthetic(workload: Workload, shapes: Shapes, rows: int, random: RandomGenerator, complete: Complete) -> Columns:
    """Return random values for the common columns, and the columns that `complete` adds."""
    columns = {
        name: _synthetic_observations(shape, rows, random)
        for name, shape in shapes.items()
        if name.startswith(("obs/", "next_obs/"))
    }
    branches = np.array(workload.branches, dtype=np.int64)
    chosen = (random.random((rows, len(branches))) * branches).astype(np.int64)
    allowed = (random.random((rows, branches.sum())) < 0.8).astype(np.float32)
    np.put_along_axis(allowed, chosen + workload.first_choices, 1, axis=1)
    columns |= {
        "continuous_actions": normal(random, rows, workload.continuous),
        "discrete_actions": chosen,
        "action_masks": allowed,
        "masks": np.ones(rows, np.float32),
    }
    columns |= complete(workload, columns, random)
    if workload.memory_size:
        for name in MEMORIES:
            columns[name] = 0.1 * normal(random, rows, workload.memory_size)
    return columns


def made_up_outcomes(workload: Workload, rows: Columns, random: RandomGenerator) -> Columns:
    """Return random dones and rewards, and the actions squashed to ±1. Recorded rows have these, so they get none."""
    if "dones" in rows:
        return {}
    count = len(rows["masks"])
    columns = {"continuous_actions": np.tanh(rows["continuous_actions"])}
    columns["dones"] = (random.random(count) < 0.05).astype(np.float32)
    for signal in workload.reward_signals:
        columns[f"rewards/{signal.name}"] = signal.strength * normal(random, count)
    return columns


def synthetic_rows(workload: Workload, rows: int, random: RandomGenerator) -> Columns:
    """Return random rows with the columns of the workload's algorithm."""
    return _synthetic(workload, column_shapes(workload), rows, random, workload.algorithm.made_up_columns)


def synthetic_transitions(workload: Workload, rows: int, random: RandomGenerator) -> Columns:
    """Return random transitions for the reward modules, under any algorithm."""
    return _synthetic(workload, transition_shapes(workload), rows, random, made_up_outcomes)


def padded(columns: Columns, sequence_length: int) -> Columns:
    """Pad the last sequence as ML-Agents does: with zeros, except that the last action masks are repeated."""
    missing = -len(columns["masks"]) % sequence_length
    if not missing:
        return columns
    filled = {}
    for name, column in columns.items():
        last = column[-1:] if name == "action_masks" else np.zeros_like(column[-1:])
        filled[name] = np.concatenate([column, np.repeat(last, missing, axis=0)])
    return filled


def _recorded_rows(workload: Workload, episode: Columns, random: RandomGenerator) -> Columns:
    """Return a recorded episode as padded buffer rows.

    A recording has no memories, intrinsic rewards or advantages. They are made up, which does not affect timing.
    """
    rows = len(episode["dones"])
    columns = {name: column for name, column in episode.items() if name != "reward"}
    columns["masks"] = np.ones(rows, np.float32)
    for signal in workload.reward_signals:
        reward = episode["reward"] if signal.name == "extrinsic" else random.random(rows, dtype=np.float32)
        columns[f"rewards/{signal.name}"] = signal.strength * reward
    columns |= workload.algorithm.made_up_columns(workload, columns, random)
    if workload.memory_size:
        columns["memories"] = columns["critic_memories"] = np.zeros((rows, workload.memory_size), np.float32)
    return padded(columns, workload.steps_per_sequence)


def replay_chunks(workload: Workload, seed: int) -> Iterator[Columns]:
    """Yield the workload's replay rows as whole sequences, in small chunks so that no second full copy is needed."""
    random = np.random.default_rng(seed)
    remaining = workload.replay_rows
    while remaining > 0:
        for episode in workload.episodes:
            if rows := min(remaining, len(episode["dones"])):
                yield _recorded_rows(workload, {name: column[:rows] for name, column in episode.items()}, random)
            remaining -= rows
        if not workload.episodes:
            rows = min(remaining, max(1, FILL_CHUNK_BYTES // workload.row_bytes))
            rows += -rows % workload.steps_per_sequence
            yield synthetic_rows(workload, rows, random)
            remaining -= rows
