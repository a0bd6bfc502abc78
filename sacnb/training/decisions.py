"""A learner's decision for the agents that ask for one, as a collector takes it."""

import numpy as np
from mlagents_envs.base_env import DecisionSteps

from sacnb.core.action import Action
from sacnb.learner import Learner
from sacnb.workloads.columns import named_observations
from sacnb.workloads.workload import Columns, Workload


def allowed_choices(workload: Workload, steps: DecisionSteps) -> np.ndarray:
    """Unity marks the choices that are blocked. A batch has a 1 for those that are allowed."""
    if workload.branches and steps.action_mask is not None:
        return 1 - np.concatenate(steps.action_mask, axis=1, dtype=np.float32)
    return np.ones((len(steps), sum(workload.branches)), np.float32)


def stores_log_probs(learner: Learner) -> bool:
    return "log_probs" in learner.replay.shapes


def decision_columns(
    learner: Learner, obs: list[np.ndarray], allowed: np.ndarray, memories: np.ndarray, action: Action
) -> Columns:
    columns = named_observations(obs) | {"action_masks": allowed, "memories": memories}
    columns["continuous_actions"], columns["discrete_actions"] = action.sampled, action.discrete
    if stores_log_probs(learner):
        columns["log_probs"] = action.log_probs
    return {
        name: values if name == "discrete_actions" else np.asarray(values, np.float32)
        for name, values in columns.items()
    }
