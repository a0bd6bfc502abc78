"""The optimization `distinct_goals`: the hypernetwork runs once for each distinct goal, not once for each row."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sacnb.core.layers import GoalLayer
from sacnb.core.networks import Networks
from sacnb.core.plan import Plan
from sacnb.core.workload import Workload

from .catalogue import Chosen, optimization
from .lean import FAMILY
from .settings import on_gpu

CHANGING_SHAPES = "the number of distinct goals changes from batch to batch, and a graph has fixed shapes"


def _among_distinct_goals(layer: GoalLayer, values: Tensor, features: Tensor) -> Tensor:
    """Compute what the layer does. Rows with the same goal share their generated weights, if that is less work."""
    goals = features.detach().index_select(1, layer.goal_columns)
    as_bytes = goals.numpy().view(f"V{goals.element_size() * goals.size(1)}").ravel()  # torch.unique is far slower
    _, firsts, goal_of_row = np.unique(as_bytes, return_index=True, return_inverse=True)
    count = len(firsts)
    if count * (len(goals) + layer.width) >= len(goals) * layer.width:
        return GoalLayer.forward(layer, values, features)
    weights = layer.generator(goals[firsts]).view(-1, layer.width)
    has_goal = one_hot(torch.from_numpy(goal_of_row), count)
    by_goal = (has_goal.unsqueeze(2) * values.unsqueeze(1)).flatten(1)
    return layer.activation(torch.addmm(layer.bias, by_goal, weights))


def _share_generated_weights(networks: Networks) -> None:
    for module in networks.modules():
        if isinstance(module, GoalLayer):
            module.forward = partial(_among_distinct_goals, module)  # type: ignore[method-assign]


def _unsuited(workload: Workload, chosen: Chosen) -> str | None:
    if not workload.has_hypernetwork:
        return "this workload has no goal signal with a hypernetwork"
    if any(len(workload.observations[index]) > 1 for index in workload.goals):
        return "each row of a goal that is no vector needs its own gradient"
    return "finding the distinct goals would wait for the GPU" if on_gpu(chosen) else None


@optimization(
    "Generate a goal's weights once for all its rows.",
    family=FAMILY,
    uses="edits",
    forbids={"wrap": CHANGING_SHAPES, "capture": CHANGING_SHAPES},
    unsuited=_unsuited,
)
def distinct_goals(plan: Plan) -> Plan:
    note = "distinct_goals gains where rows share their goals, as with one-hot goals. Synthetic rows share none."
    return plan.replace(note, edits=(*plan.edits, _share_generated_weights))
