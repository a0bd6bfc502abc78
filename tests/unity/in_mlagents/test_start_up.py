"""Ordinary settings get the fast path, and nothing that the plugin does at start-up ends a run."""

import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import numpy as np
import psutil
import torch
from mlagents_envs.base_env import ActionSpec
from stock import behavior_spec
from trainers import play, stock_state, trainer_for
from whole_runs import Run, behavior

import sacnb
from sacnb.lab.training.ball import NAME
from sacnb.unity.plugin import start_up, stock as stock_module, trainer as trainer_module

SIGNALS = {"extrinsic": {}, "curiosity": {"strength": 0.01}, "rnd": {"strength": 0.01}}
OWN = {"sac": {"steps_per_update": 30}, "ppo": {"buffer_size": 64}}
ALGORITHMS = {"sacnb": "sac", "sacnb_ppo": "ppo"}
both_trainers = pytest.mark.parametrize("kind", ALGORITHMS)


def small(env, folder, kind, hyperparameters=(), network=(), **behavior):
    hyperparameters = {"batch_size": 16, **OWN[ALGORITHMS.get(kind, kind)], **dict(hyperparameters)}
    behavior |= {"hyperparameters": hyperparameters, "network_settings": {"hidden_units": 8, **dict(network)}}
    return trainer_for(env.behavior_specs[NAME], folder / NAME, trainer_type=kind, time_horizon=8, **behavior)


def trains_and_saves(trainer, env):
    before = trainer.policy.get_weights()["action_model._continuous_distribution.mu.weight"]
    play(trainer, env, 20)
    trainer.save_model()
    saved = torch.load(Path(trainer.artifact_path, "checkpoint.pt"), weights_only=True)
    after = saved["Policy"]["action_model._continuous_distribution.mu.weight"]
    return (
        not trainer.guard.failure and not torch.equal(before, after) and Path(f"{trainer.artifact_path}.onnx").exists()
    )


def test_init_entcoef_zero_trains_and_resumes(tmp_path):
    env = sacnb.BallBalance()
    for load in (False, True):
        trainer = small(env, tmp_path, "sacnb", {"init_entcoef": 0}, load=load)
        assert "native" in trainer.learner.parts
        assert trains_and_saves(trainer, env)
        assert trainer.learner.step()["Policy/Continuous Entropy Coeff"] == 0


@pytest.mark.parametrize(("branches", "reference"), [((1, 1), "the stock update"), ((1,), "sacnb's baseline")])
def test_sac_with_branches_of_one_choice(tmp_path, caplog, branches, reference):
    caplog.set_level("INFO", "sacnb.unity.plugin")
    env = sacnb.BallBalance()
    env._spec = env._spec._replace(action_spec=ActionSpec(2, branches))
    trainer = small(env, tmp_path, "sacnb")
    assert "native" in trainer.learner.parts
    assert f"which matches {reference}" in caplog.text
    assert trains_and_saves(trainer, env)


@both_trainers
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("scale", [10, 1000])  # to means beyond 1, and to those at which a tanh is 1
def test_deterministic_acts_as_the_stock_policy_does(tmp_path, kind, discrete, scale):
    env = sacnb.BallBalance(discrete)
    ours, theirs = (small(env, tmp_path, each, network={"deterministic": True}) for each in (kind, ALGORITHMS[kind]))
    for weight in theirs.policy.actor.action_model.parameters():
        weight.detach().mul_(scale)
    ours.learner.load_state_dict(stock_state(theirs))
    actual, expected = (each.policy.evaluate(env.get_steps(NAME)[0], []) for each in (ours, theirs))
    for name in ("action", "env_action"):
        np.testing.assert_allclose(actual[name].continuous, expected[name].continuous, atol=1e-4, rtol=1e-6)
        np.testing.assert_equal(actual[name].discrete, expected[name].discrete)
    play(ours, env, 20)
    assert "native" in ours.learner.parts
    assert ours.learner.groups[0].steps[0] > 0
    assert not ours.guard.failure


@both_trainers
@pytest.mark.parametrize("broken", ["Modules", "Learner.recorder"])
def test_a_failure_after_the_check_leaves_the_stock_trainer(tmp_path, monkeypatch, caplog, kind, broken):
    owner, _, name = broken.rpartition(".")
    monkeypatch.setattr(
        getattr(trainer_module, owner, trainer_module), name, mock.Mock(side_effect=MemoryError("none left"))
    )
    trainer = small(env := sacnb.BallBalance(), tmp_path, kind, reward_signals=SIGNALS)
    assert trainer.learner is None
    assert "with the stock update, not fast: MemoryError" in caplog.text
    assert trains_and_saves(trainer, env)


@pytest.mark.parametrize(("variant", "outcome"), [("fast", "Falling back to PyTorch"), ("native", "the stock update")])
def test_native_that_fails_the_check_gives_way_unless_it_was_named(tmp_path, monkeypatch, caplog, variant, outcome):
    monkeypatch.setattr("sacnb.native.engine.NativeEngine.self_test", lambda engine, workload, plan: None)
    monkeypatch.setattr("sacnb.native.ppo.PpoHead.statistics", lambda head, losses: [7.0, 7.0])
    trainer = small(env := sacnb.BallBalance(), tmp_path, "sacnb_ppo", {"optimizations": variant})
    assert outcome in caplog.text
    assert "native cannot run" in caplog.text
    assert "statistics differ" in caplog.text
    assert bool(trainer.learner) == (variant == "fast")
    assert trains_and_saves(trainer, env)


@both_trainers
def test_the_whole_graph_trains_saves_and_resumes(tmp_path, kind):
    for load in (False, True):
        trainer = small(
            env := sacnb.BallBalance(), tmp_path, kind, {"optimizations": "jit_script=update+fork"}, load=load
        )
        assert list(trainer.learner.graphs()) == ["update"]
        assert trains_and_saves(trainer, env)


def test_a_variant_that_changes_the_maths_trains_and_says_so(tmp_path, caplog):
    caplog.set_level("INFO")
    ppo = behavior(hyperparameters={"optimizations": "fast+bfloat16"})
    run = Run(tmp_path).learn({"behaviors": {"Ball": ppo}})
    assert run.values("Losses/Policy Loss")
    assert "which differs on purpose from the stock update" in caplog.text
    assert "which matches" not in caplog.text
    record = sacnb.inspect_file(run.results)["trained_with"]["behaviors"]["Ball"]
    assert (record["exact"], record["fell_back"]) == (False, False)
    assert "bfloat16 changes the maths" in record["reason"]
    assert "which changes the maths" in " ".join(str(sacnb.compare_runs(run.results, run.results)).split())


def test_the_stock_update_checks_a_large_batch_on_few_rows(tmp_path):
    spec = behavior_spec({"observations": [[3, 84, 84]], "continuous": 1})
    behavior = {"hyperparameters": {"batch_size": 512}, "network_settings": {"hidden_units": 8}}
    with mock.patch.object(stock_module, "to_buffer", wraps=stock_module.to_buffer) as to_buffer:
        trainer = trainer_for(spec, tmp_path, trainer_type="sacnb_ppo", reward_signals=SIGNALS, **behavior)
    assert {len(call.args[0]["masks"]) for call in to_buffer.call_args_list} == {16}
    assert list(trainer.learner.runner._updates) == [512]


@pytest.mark.skipif(sys.platform != "linux", reason="the other systems' allocators were not measured")
def test_the_memory_of_the_check_is_given_back(tmp_path):
    spec = behavior_spec({"observations": [[3, 84, 84]], "continuous": 1})
    process = psutil.Process()

    def memory_after(batch_size):
        # Not `native`, which keeps an update's activations allocated. Torch frees them, so only the check's would show.
        hyperparameters = {"batch_size": batch_size, "optimizations": "tensor_replay+compact_images"}
        trainer = trainer_for(spec, tmp_path, trainer_type="sacnb_ppo", hyperparameters=hyperparameters)
        return process.memory_info().rss / 2**20, trainer.learner.workload

    (before, _) = memory_after(2)
    (after, workload) = memory_after(256)
    assert after - before < 2 * workload.rows * workload.row_bytes / 2**20


@both_trainers
@pytest.mark.parametrize("variant", ["fast", "compact_images"])  # the second falls back to the stock update
def test_it_works_whatever_torchs_default_device_is(tmp_path, kind, variant):
    """`--torch-device cpu` leaves a GPU as the default. A tensor on `meta` fails wherever one on a GPU would."""
    with torch.device("meta"):
        trainer = small(env := sacnb.BallBalance(), tmp_path, kind, {"optimizations": variant}, reward_signals=SIGNALS)
        assert bool(trainer.learner) == (variant == "fast")
        assert trains_and_saves(trainer, env)
        assert torch.empty(0).is_meta


def test_no_graph_is_captured_beside_another_trainers_thread():
    def trainer_update_func():
        ended.wait()

    ended = threading.Event()
    assert start_up._why_no_graph(checks_whole_batch=True) is None
    threading.Thread(target=trainer_update_func).start()
    try:
        assert "another trainer's thread" in start_up._why_no_graph(checks_whole_batch=True)
    finally:
        ended.set()
