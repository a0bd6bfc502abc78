"""The learner's own interface: state, batches, replay and acting."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from made_up import needs_fused_adam
from probing import all_rows

import sacnb
from sacnb.core.plan import DECIDES
from sacnb.core.rows import synthetic_rows

BIAS = "network_body._body_endoder.seq_layers.0.bias"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("saver", "loader"),
    [("baseline", "fast"), ("fast", "jit_script"), pytest.param("jit_trace", "fused_adam", marks=needs_fused_adam)],
)
def test_a_saved_state_goes_on_in_another_variant(tiny, tmp_path, saver, loader):
    first = sacnb.build(tiny, saver)
    first.step(5)
    first.global_step = 77
    torch.save(first.state_dict(), tmp_path / "checkpoint.pt")
    second = sacnb.build(sacnb.load_workload(**tiny.settings(), checkpoint=tmp_path / "checkpoint.pt"), loader)
    for sac in (first, second):
        sac.reseed(3)
    assert second.step(3) == pytest.approx(first.step(3), rel=1e-5)
    torch.testing.assert_close(second.state_dict()["Policy"], first.state_dict()["Policy"])
    assert second.global_step == 77


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_units": 9}, "this workload needs"),
        ({"num_layers": 3}, "which this workload lacks"),
        ({"num_layers": 1}, "lacks"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(tiny, changes, cause):
    sac = sacnb.build(tiny)
    before = sac.state_dict()
    other = sacnb.build(tiny, seed=1).state_dict()
    other["Optimizer:target_network"] = sacnb.build(tiny.resized(**changes)).state_dict()["Optimizer:target_network"]
    with pytest.raises(sacnb.InputError, match=cause):
        sac.load_state_dict(other)
    torch.testing.assert_close(sac.state_dict()["Policy"], before["Policy"], rtol=0, atol=0)


def test_a_checkpoint_is_never_unpickled_freely(tiny, tmp_path):
    torch.save({"Policy": tmp_path}, tmp_path / "objects.pt")
    with pytest.raises(sacnb.InputError, match="objects.pt: not a PyTorch checkpoint of plain tensors"):
        sacnb.build(sacnb.load_workload(**tiny.settings(), checkpoint=tmp_path / "objects.pt"))


@pytest.mark.parametrize("variant", ["baseline", "fast"])
def test_several_updates_per_call_equal_single_ones(tiny, variant):
    together = sacnb.build(tiny, variant)
    apart = sacnb.build(tiny, variant)
    mean = together.step(4)["Losses/Q1 Loss"]
    assert mean == pytest.approx(np.mean([apart.step()["Losses/Q1 Loss"] for _ in range(4)]))
    assert torch.equal(together.state_dict()["Policy"][BIAS], apart.state_dict()["Policy"][BIAS])


def test_the_schedule_follows_environment_steps_only(tiny):
    sac = sacnb.build(tiny.resized(learning_rate_schedule="linear", max_steps=100))
    assert sac.step(3)["Policy/Learning Rate"] == pytest.approx(3e-4)
    sac.global_step = 75
    assert sac.step()["Policy/Learning Rate"] == pytest.approx(7.5e-5, rel=1e-4)


@pytest.mark.parametrize("variant", ["baseline", "native"])
def test_bad_batches_are_named(tiny, variant):
    sac = sacnb.build(tiny, variant)
    rows = synthetic_rows(tiny, 7, np.random.default_rng(0))
    assert np.isfinite(sac.update(sacnb.Batch.from_columns(rows))["Losses/Policy Loss"])
    for change, cause in [
        ({"obs/0": rows["obs/0"][:, :4]}, "obs/0 has the shape"),
        ({"discrete_actions": rows["discrete_actions"] + 3}, "outside the branches"),
        ({"obs/0": rows["obs/0"] * np.nan}, "not finite"),
    ]:
        with pytest.raises(sacnb.SacnbError, match=cause):
            sac.update(sacnb.Batch.from_columns(rows | change))


@pytest.mark.parametrize("variant", ["baseline", "tensor_replay"])
def test_a_full_replay_buffer_drops_the_oldest_sequences(tiny, variant):
    workload = tiny.resized(memory_size=2, sequence_length=4)
    replay = sacnb.build(workload, variant, capacity=12).replay
    rows = synthetic_rows(workload, 20, np.random.default_rng(0)) | {"dones": np.arange(20, dtype=np.float32)}
    replay.add(rows)
    assert all_rows(replay)["dones"].tolist() == list(range(8, 20))
    sequences = replay.to_batch(replay.read(replay.draw(np.random.default_rng(0)))).dones.reshape(-1, 4)
    assert (sequences % 4 == torch.arange(4)).all()


@pytest.mark.parametrize("variant", ["baseline", "fast"])
def test_choices_follow_their_probabilities_and_the_mask(tiny, variant):
    sac = sacnb.build(tiny, variant)
    state = sac.state_dict()
    state["Policy"]["action_model._discrete_distribution.branches.0.bias"] += torch.tensor([1.0, 5.0, 0.0])
    sac.load_state_dict(state)
    obs = [np.zeros((4000, 5), np.float32)]
    masks = np.tile([1.0, 0.0, 1.0], (4000, 1))
    action = sac.act(obs, masks)
    shares = np.bincount(action.discrete[:, 0], minlength=3) / 4000
    assert shares[1] == 0
    assert shares == pytest.approx(action.probabilities[0], abs=0.03)
    assert not sac.act(obs, masks, deterministic=True).discrete.any()


def test_a_plan_shows_what_differs_from_the_baseline(tiny):
    plan = sacnb.build(tiny, "jit_script=q+fork+foreach_adam").plan
    shown = {name: this for name, _, _, this in plan.differences()}
    assert shown == {
        "q_passes": "forked(stock_passes)",
        "wrap": "script(q)",
        "adam": "torch_foreach_adam",
    }
    assert "leave_unwrapped" in plan._repr_html_()
    assert "no strategy differs" in str(sacnb.Plan())
    assert "&lt;lambda&gt;" in plan.replace(schedule=lambda tasks: [])._repr_html_()
    assert {*DECIDES, "parts", "notes", "exact", "threads_are_chosen"} == set(vars(plan))


def test_a_plan_changed_by_hand_is_built_and_checked(tiny):
    frozen_target = sacnb.Plan().replace(soft_update=lambda targets, sources, tau: None)
    assert sacnb.build(tiny, frozen_target).plan is frozen_target
    assert "It differs: in the ordinary state" in str(sacnb.verify(tiny, frozen_target))
    assert sacnb.verify(tiny, "batched_soft_update").problem is None
    with pytest.raises(sacnb.RefusedError, match="plan.replace"):
        sacnb.build(tiny, frozen_target, threads=2)


def test_a_step_is_an_update_on_a_sample(tiny):
    stepping = sacnb.build(tiny)
    sampling = sacnb.build(tiny)
    assert sampling.update(sampling.sample()) == stepping.step()


def test_a_torch_that_cannot_use_this_numpy_is_named(tiny, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "numpy", mock.Mock(side_effect=RuntimeError("Numpy is not available")))
    with pytest.raises(sacnb.RefusedError, match="cannot work with numpy .*install torch 2.4.1"):
        sacnb.build(tiny)


@pytest.mark.parametrize("variant", ["baseline", "fast"])
def test_acting_takes_plain_lists_and_names_what_does_not_fit(tiny, variant):
    learner = sacnb.build(tiny, variant)
    obs = [[0.5, 1, 2, 3, 4]]
    masks = [[0, 1, 0]]
    expected = learner.act([np.array(obs)], np.array(masks), deterministic=True)
    np.testing.assert_equal(tuple(learner.act([obs], masks, [[]], deterministic=True)), tuple(expected))
    for wrong, cause in [
        (obs[0], "one row per agent, not 0.5"),
        ([[[1, 2], [3]]], "one row per agent"),
        (obs, "this workload needs"),
        ([], "this workload needs"),
    ]:
        with pytest.raises(sacnb.SacnbError, match=cause):
            learner.act(wrong)


@pytest.mark.parametrize("variant", ["baseline", "fast"])
def test_an_entropy_coefficient_of_zero_stays_zero_and_can_be_saved(tiny, variant):
    learner = sacnb.build(tiny.resized(init_entcoef=0), variant)
    learner.step(3)
    learner.load_state_dict(learner.state_dict())
    statistics = learner.step()
    assert statistics["Policy/Continuous Entropy Coeff"] == statistics["Policy/Discrete Entropy Coeff"] == 0


def test_observation_columns_are_placed_by_their_index(tiny):
    learner = sacnb.build(tiny.resized(observations=[3] * 11))
    columns = learner.sample().columns()
    for names in (sorted(columns), reversed(columns)):  # obs/10 sorts before obs/2
        batch = sacnb.Batch.from_columns({name: columns[name] for name in names})
        torch.testing.assert_close(batch.columns(), columns, rtol=0, atol=0)
    with pytest.raises(sacnb.InputError, match="a column obs/2, but no obs/1"):
        sacnb.Batch.from_columns({name: column for name, column in columns.items() if name != "obs/1"})
    with pytest.raises(sacnb.InputError, match="has 12 observations, and the workload 11"):
        learner.update(sacnb.Batch.from_columns(columns | {"obs/11": columns["obs/0"]}))


@pytest.mark.parametrize("capacity", [0, -1])
def test_a_buffer_without_room_is_refused(tiny, capacity):
    with pytest.raises(sacnb.InputError, match="capacity must be at least 1"):
        sacnb.build(tiny, capacity=capacity)


@pytest.mark.parametrize("signals", [["curiosity"], [sacnb.RewardSignal(), sacnb.RewardSignal(gamma=0.5)]])
def test_reward_signals_need_their_type_and_different_names(tiny, signals):
    with pytest.raises(sacnb.InputError, match="RewardSignals with different names"):
        tiny.resized(reward_signals=signals)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("variant", ["baseline", "fast", "jit_trace"])
@pytest.mark.parametrize("changes", [{}, {"trainer_type": "ppo", "observations": [[5], [1, 20, 20]]}])
def test_a_deep_copy_is_independent_and_continues_alike(tiny, variant, changes):
    original = sacnb.build(tiny.resized(**changes), variant)
    original.step(3)
    twin = copy.deepcopy(original)
    before = original.state_dict()["Policy"]
    statistics = twin.step(3)
    twin.replay.clear()
    torch.testing.assert_close(original.state_dict()["Policy"], before, rtol=0, atol=0)
    assert original.step(3) == pytest.approx(statistics, rel=1e-5)
    torch.testing.assert_close(original.state_dict()["Policy"], twin.state_dict()["Policy"])


@pytest.mark.parametrize("share", [copy.copy, pickle.dumps])
def test_a_learner_that_would_share_its_tensors_is_refused(tiny, share):
    with pytest.raises(sacnb.RefusedError, match="state_dict"):
        share(sacnb.build(tiny))
