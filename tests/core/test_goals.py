"""`distinct_goals`."""

import numpy as np
import pytest
import torch

import sacnb
from sacnb.core.batch import Batch
from sacnb.core.layers import GoalLayer
from sacnb.core.rows import synthetic_rows
from sacnb.optimizations import goals
from sacnb.optimizations.variants import resolve


def workload_of(**changes):
    shapes = {"observations": [[5], [3], [1]], "goals": [1, 2], "continuous": 2, "branches": [3], "normalize": True}
    return sacnb.Workload("goals", **shapes | {"batch_size": 24, "hidden_units": 16, "replay_size": 48} | changes)


@pytest.mark.parametrize(("distinct", "generated"), [(1, 1), (3, 3), (9, 9), (10, 24), (24, 24)])
def test_weights_are_generated_once_for_each_goal_if_that_is_less_work(distinct, generated):
    workload = workload_of(trainer_type="ppo")
    rows = synthetic_rows(workload, 24, np.random.default_rng(0))
    for name in ("obs/1", "obs/2"):
        rows[name] = rows[name][np.arange(24) % distinct]
    learner = sacnb.build(workload, "distinct_goals")
    sizes = []
    for layer in learner.networks.modules():
        if isinstance(layer, GoalLayer):
            layer.generator.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    baseline = sacnb.build(workload)
    for _ in range(2):
        expected = baseline.update(Batch.from_columns(rows))
        assert learner.update(Batch.from_columns(rows)) == pytest.approx(expected, rel=1e-4)
    assert sizes == [generated] * 4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"trainer_type": "ppo", "num_layers": 1, "observations": [[1, 20, 20], [3], [1]]},
        {"trainer_type": "ppo", "shared_critic": True, "memory_size": 4, "sequence_length": 2},
    ],
)
@pytest.mark.parametrize("variant", ["distinct_goals", "fast+distinct_goals+dtype=float64"])
def test_it_is_equivalent(changes, variant):
    assert sacnb.verify(workload_of(**changes), variant)


def test_the_check_has_rows_that_share_their_goals(monkeypatch):
    one_hot = torch.nn.functional.one_hot
    monkeypatch.setattr(goals, "one_hot", lambda *given: one_hot(*given).flip(1))
    assert "extreme state" in sacnb.verify(workload_of(), "distinct_goals").problem


def test_fast_takes_it_where_it_makes_no_graph():
    assert "distinct_goals" in resolve(workload_of(hidden_units=128, batch_size=128), "fast").parts
    assert "distinct_goals" not in resolve(workload_of(), "fast").parts


@pytest.mark.parametrize(
    ("changes", "variant", "reason"),
    [
        ({"goals": []}, "distinct_goals", "no goal signal"),
        ({"observations": [[5], [1, 20, 20], [1]]}, "distinct_goals", "no vector"),
        ({}, "distinct_goals+jit_trace", "fixed shapes"),
        ({}, "distinct_goals+jit_script=update", "fixed shapes"),
    ],
)
def test_it_says_why_it_cannot_run(changes, variant, reason):
    assert reason in sacnb.why_not(workload_of(**changes), variant)
