"""Acting and value estimates, in blocks and on lanes."""

from unittest import mock

import numpy as np
import pytest
import torch

import sacnb
from sacnb.core.guard import Guard
from sacnb.core.recorder import Trajectory
from sacnb.core.rows import observations_in, synthetic_rows
from sacnb.native import engine, forward, runner

SIGNALS = [{"name": "extrinsic"}, {"name": "curiosity"}]
SHAPES = {
    "sac": {"observations": [[5], [3, 2]], "normalize": True},
    "ppo": {"observations": [[3], [1, 20, 20]], "trainer_type": "ppo", "normalize": True},
    "shared": {"observations": [[5]], "trainer_type": "ppo", "shared_critic": True, "normalize": True},
}


def workload_of(name, **changes):
    sizes = {"continuous": 2, "branches": [3], "batch_size": 8, "hidden_units": 8, "replay_size": 16}
    return sacnb.Workload(name, **sizes, **SHAPES[name], reward_signals=SIGNALS, **changes)


def rows_of(workload, count):
    return synthetic_rows(workload, count, np.random.default_rng(count))


def test_a_changing_number_of_agents_needs_few_tapes(tiny):
    baseline = sacnb.build(tiny)
    native = sacnb.build(tiny, "native")
    for agents in (23, 21, 1, 24):
        obs = observations_in(rows_of(tiny, agents))
        for expected, actual in zip(baseline.act(obs), native.act(obs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert len(native.runner._acting.blocks) == 2


@pytest.mark.parametrize(("name", "lanes"), [("sac", {0, 1}), ("ppo", {0, 1}), ("shared", {0})])
def test_many_agents_act_in_blocks_and_only_images_and_entities_on_lanes(monkeypatch, name, lanes):
    monkeypatch.setattr(forward, "VALUES_PER_BLOCK", 1)
    monkeypatch.setattr(forward, "VALUES_PER_LANE", 1)
    workload = workload_of(name, **({} if name == "shared" else {"memory_size": 4, "sequence_length": 2}))
    native = sacnb.build(workload, "lanes=2")
    rows = rows_of(workload, 29)
    given = observations_in(rows), rows["action_masks"], rows.get("memories")
    for expected, actual in zip(sacnb.build(workload).act(*given), native.act(*given), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert {lane for lane, _ in native.runner._acting.blocks} == lanes
    assert max(size for _, size in native.runner._acting.blocks) == 6


def trajectory(workload, length):
    rows = rows_of(workload, length + 1)
    obs = [3 + length * values if values.ndim == 2 else values for values in observations_in(rows)]
    columns = {f"obs/{index}": values[:-1] for index, values in enumerate(obs)}
    columns |= dict.fromkeys(("reward", "group_reward"), np.ones(length, np.float32))
    return Trajectory(length, columns, [values[-1] for values in obs], ended=False, interrupted=False)


@pytest.mark.parametrize("name", SHAPES)
def test_the_recorder_gets_the_baselines_values_from_the_kernels(name):
    workload = workload_of(name)
    trajectories = [trajectory(workload, length) for length in (1, 7, 400)]  # each moves the normalizer
    values = []
    for variant in ("baseline", "fast"):
        learner = sacnb.build(workload, variant)
        recorder = learner.recorder(mock.Mock(Guard))
        recorder.needs_values = True
        with mock.patch.object(torch.nn.functional, "linear", wraps=torch.nn.functional.linear) as linear:
            values.append(np.hstack([recorded.values for recorded in recorder.record(trajectories, store=False)]))
        assert linear.called == (variant == "baseline")
    assert values[0].shape == (2, 411)
    np.testing.assert_allclose(values[1], values[0], atol=1e-5)


def test_wrong_values_fail_the_self_test(tiny, monkeypatch):
    right = runner.NativeRunner.values
    monkeypatch.setattr(runner.NativeRunner, "values", lambda *given: 1.1 * right(*given))
    engine._compare_with_torch.cache_clear()
    with pytest.raises(sacnb.SacnbError, match="the values differ from torch's"):
        sacnb.build(tiny, "native")
