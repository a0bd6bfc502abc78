"""The columns of a batch, with the shape of one row of each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sacnb.workloads.workload import Columns, Shapes, Workload

MEMORIES = ("memories", "critic_memories")


def _with_common(workload: Workload, own: Shapes) -> Shapes:
    return {
        **{f"obs/{index}": shape for index, shape in enumerate(workload.observations)},
        "continuous_actions": (workload.continuous,),
        "discrete_actions": (len(workload.branches),),
        "action_masks": (sum(workload.branches),),
        **own,
        "masks": (),
        **{name: (workload.memory_size,) for name in MEMORIES if workload.memory_size},
    }


def by_signal(workload: Workload, group: str) -> Shapes:
    return {f"{group}/{signal.name}": () for signal in workload.reward_signals}


def outcome_shapes(workload: Workload) -> Shapes:
    """What followed each step."""
    next_obs = {f"next_obs/{index}": shape for index, shape in enumerate(workload.observations)}
    return next_obs | by_signal(workload, "rewards") | {"dones": ()}


def transition_shapes(workload: Workload) -> Shapes:
    """What the reward modules learn from, under any algorithm."""
    return _with_common(workload, outcome_shapes(workload))


def column_shapes(workload: Workload) -> Shapes:
    return _with_common(workload, workload.algorithm.columns(workload))


def named_observations(obs: Sequence[np.ndarray]) -> Columns:
    return {f"obs/{index}": values for index, values in enumerate(obs)}


def observations_in(columns: Mapping[str, Any], group: str = "obs") -> list[Any]:
    """Return the columns `obs/0`, `obs/1` and so on, in the order of their indices."""
    found: list[Any] = []
    while (name := f"{group}/{len(found)}") in columns:
        found.append(columns[name])
    return found
