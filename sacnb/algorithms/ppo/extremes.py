"""For the check: a policy that hardly depends on its input, so that each ratio can be placed beside the clip."""

from itertools import pairwise

import numpy as np
import torch

from sacnb.core.algorithm import Checkpoint
from sacnb.core.networks import POLICY
from sacnb.nets.heads import EPSILON, gaussian_log_density
from sacnb.nets.names import CATEGORICAL, GAUSSIAN
from sacnb.workloads.workload import Columns, Workload

LOG_SIGMAS = (-8.0, 3.0, -16.0, 0.0)  # near each epsilon, and where SAC would clamp
LOGITS = (0.0, -2.0, -17.0)  # the last gives a probability below the epsilon
LOG_RATIOS = (-0.7, 0.0, 0.7)  # below the clip, within it and above it
DAMPING = 0.01


def _gaussian(policy: dict[str, torch.Tensor], rows: Columns, turn: int) -> np.ndarray:
    size = rows["continuous_actions"].shape[1]
    log_sigma = torch.tensor([LOG_SIGMAS[(turn * size + axis) % len(LOG_SIGMAS)] for axis in range(size)], device="cpu")
    sigma = log_sigma.exp()
    policy[f"{GAUSSIAN}.log_sigma"] = log_sigma[None]
    policy[f"{GAUSSIAN}.mu.bias"] = torch.zeros_like(sigma)
    policy[f"{GAUSSIAN}.mu.weight"] = DAMPING * sigma[:, None] * policy[f"{GAUSSIAN}.mu.weight"]
    rows["continuous_actions"] *= sigma.numpy()
    return gaussian_log_density(torch.from_numpy(rows["continuous_actions"]), sigma, EPSILON).numpy()


def _branch(policy: dict[str, torch.Tensor], branch: int, allowed: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    logits, name = np.resize(np.array(LOGITS, np.float32), allowed.shape[1]), f"{CATEGORICAL}.branches.{branch}"
    policy[f"{name}.bias"], policy[f"{name}.weight"] = torch.from_numpy(logits), DAMPING * policy[f"{name}.weight"]
    return np.log(np.exp(logits[chosen]) / (allowed @ np.exp(logits)) + EPSILON)


def extreme_state(start: Checkpoint, workload: Workload, rows: Columns, turn: int) -> tuple[Checkpoint, Columns]:
    policy = dict(start[POLICY])
    columns = [_gaussian(policy, rows, turn)] if workload.continuous else []
    for branch, (first, last) in enumerate(pairwise(np.cumsum([0, *workload.branches]))):
        columns.append(
            _branch(policy, branch, rows["action_masks"][:, first:last], rows["discrete_actions"][:, branch])
        )
    log_ratios = np.random.default_rng(turn).choice(LOG_RATIOS, rows["log_probs"].shape)
    return start | {POLICY: policy}, rows | {"log_probs": (np.column_stack(columns) - log_ratios).astype(np.float32)}
