"""Calls that stand for the plugin's work beside the update. A worker times them, on each variant's learner."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sacnb.core.guard import Guard
from sacnb.core.recorder import Trajectory
from sacnb.learner import Learner
from sacnb.training.team import stores_log_probs
from sacnb.workloads.columns import observations_in
from sacnb.workloads.transitions import synthetic_rows

Call = Callable[[], object]
SLICES = 1000


def acting(agents: int, learner: Learner) -> Call:
    """With all that ML-Agents asks of a policy."""
    rows, guard = synthetic_rows(learner.workload, agents, np.random.default_rng(0)), Guard(dict)
    obs = observations_in(rows)

    def call() -> object:
        guard.admit("observation", obs)
        action = learner.act(obs, rows["action_masks"], rows.get("memories"))
        return action.entropy, action.log_probs if stores_log_probs(learner) else None

    return call


def recording(steps: int, learner: Learner) -> Call:
    """One trajectory. It changes the learner's buffer and normalizer."""
    rows = synthetic_rows(learner.workload, steps, np.random.default_rng(0))
    decided = ("obs/", "continuous_actions", "discrete_actions", "action_masks", "memories", "log_probs")
    columns = {name: values for name, values in rows.items() if name.startswith(decided)}
    columns["reward"] = columns["group_reward"] = np.zeros(steps, np.float32)
    trajectory = Trajectory(0, columns, [values[0] for values in observations_in(rows)], ended=True, interrupted=False)
    recorder = learner.recorder(Guard(dict))
    recorder.needs_values = True  # for the statistics
    return lambda: recorder.record([trajectory])


class _Field(list):
    """Costs what a field of ML-Agents' buffer does: a list whose slices are made in Python, and have an attribute."""

    def __init__(self, *arguments: Any) -> None:
        self.padding = 0
        super().__init__(*arguments)

    def __getitem__(self, rows: Any) -> Any:
        taken = super().__getitem__(rows)
        return _Field(taken) if isinstance(taken, list) else taken


def slicing(learner: Learner) -> Call:
    """`SLICES` sequences from such a field."""
    length = learner.workload.steps_per_sequence
    field = _Field(np.zeros((SLICES + length, 1)))
    return lambda: [row for start in range(SLICES) for row in field[start : start + length]]
