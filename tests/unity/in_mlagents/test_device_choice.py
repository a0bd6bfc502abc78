"""The plugin beside a GPU. Without a real one, test_plugin.py runs this file on the pretend one."""

import threading
from unittest import mock

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import torch
from mlagents.torch_utils import set_torch_config
from mlagents.trainers.settings import TorchSettings
from trainers import play, reward_networks, trainer_for
from whole_runs import Run, behavior

import sacnb
from sacnb.lab.training.ball import NAME
from sacnb.lab.trials import mlagents_run
from sacnb.lab.trials.outcome import Note
from sacnb.unity.plugin import modules, start_up
from sacnb.unity.plugin.threaded import UpdateThread

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or tests/support/pretend_gpu.py")
SIGNALS = {"extrinsic": {}, "curiosity": {"strength": 0.01}, "rnd": {"strength": 0.01}}


@pytest.fixture(autouse=True)
def no_device_is_named():
    set_torch_config(TorchSettings(device=None))


@pytest.fixture
def timings(monkeypatch, caplog):
    """Seconds by "cpu", "cuda" or "stock", and by (module, one of those). The real timings are replaced."""
    caplog.set_level("INFO")
    made_up = {}
    real_seconds = start_up.seconds_per_step
    real_module_seconds = start_up.module_seconds

    def seconds(update, *rest):
        assert real_seconds(update, *rest) > 0
        timed = update.func.__self__
        if (found := made_up[timed.plan.device if isinstance(timed, sacnb.Learner) else "stock"]) == "fails":
            raise MemoryError("the GPU is full")
        return found

    def module_seconds(module, workload, plan):
        assert real_module_seconds(module, workload, plan) > 0
        return made_up.get((module.name.lower(), plan.device if plan else "stock"), 0)

    monkeypatch.setattr(start_up, "seconds_per_step", seconds)
    monkeypatch.setattr(start_up, "module_seconds", module_seconds)
    return made_up


def trained_with(folder, *flags, **settings):
    run = Run(folder).learn({"behaviors": {"Ball": behavior(steps=150, **settings)}}, *flags, exports=True)
    return sacnb.inspect_file(run.results)["trained_with"]["behaviors"]["Ball"]


def ball_trainer(folder, name=NAME, **settings):
    spec = sacnb.BallBalance().behavior_specs[NAME]
    return trainer_for(spec, folder / name, name=name, **behavior(steps=10**6, **settings))


def devices_of_modules(trainer):
    return {next(network.parameters()).device.type for network in reward_networks(trainer).values()}


@pytest.mark.parametrize("trainer", ["sacnb", "sacnb_ppo"])
@pytest.mark.parametrize(
    ("cpu", "cuda", "stock", "winner"),
    [(1, 2, 3, "native"), (3, 1, 2, "cuda_graphs"), (2, 3, 1, "stock"), (2, "fails", 3, "native")],
)
def test_the_fastest_candidate_trains(tmp_path, caplog, timings, trainer, cpu, cuda, stock, winner):
    timings |= {"cpu": cpu, "cuda": cuda, "stock": stock}
    record = trained_with(tmp_path, trainer=trainer, memory={"memory_size": 4, "sequence_length": 4})
    assert winner in record["update"].split("+")
    assert not record["fell_back"]
    for text in (caplog.text, record["reason"]):
        assert f"ML-Agents on cuda {stock},000 ms" in text
        assert ("the GPU is full" in text) == (cuda == "fails")


def test_a_named_device_is_taken_without_a_timing(tmp_path, timings):
    assert "cuda_graphs" in trained_with(tmp_path / "a", "--torch-device", "cuda")["update"]
    assert "native" in trained_with(tmp_path / "b", hyperparameters={"optimizations": "fast+device=cpu"})["update"]


def test_the_choice_by_real_timings(tmp_path):
    record = trained_with(tmp_path, reward_signals=SIGNALS)
    assert "Per step" in record["reason"]
    assert "failed" not in record["reason"]


def test_a_device_that_sacnb_lacks_keeps_the_stock_update(monkeypatch):
    monkeypatch.setattr(start_up, "default_device", lambda: torch.device("mps"))
    with pytest.raises(sacnb.RefusedError, match="no update for the device mps"):
        start_up.variants_to_try("fast", run_names_device=True)


@pytest.mark.parametrize("trainer", ["sacnb", "sacnb_ppo"])
@pytest.mark.parametrize("winner", ["cpu", "cuda"])
def test_each_reward_module_runs_where_it_is_fastest(tmp_path, timings, trainer, winner):
    timings |= {"cpu": 2, "cuda": 2, "stock": 9, winner: 1, ("curiosity", "cuda"): 1, ("rnd", "cpu"): 1}
    chosen = ball_trainer(tmp_path, trainer=trainer, reward_signals=SIGNALS)
    assert chosen.learner.plan.device == winner
    assert isinstance(chosen.modules.intrinsic["curiosity"], modules.Curiosity)
    assert "curiosity is fastest on cpu; rnd is fastest on cuda" in chosen.record.reason
    assert devices_of_modules(chosen) == {"cpu", "cuda"}
    play(chosen, sacnb.BallBalance(), 30)
    assert chosen.optimizer.reward_signals["curiosity"]._has_updated_once
    chosen.save_model()
    assert ball_trainer(tmp_path, trainer=trainer, reward_signals=SIGNALS, load=True).get_step == chosen.get_step


def test_the_modules_count_in_the_choice(tmp_path, timings):
    timings |= {"cpu": 2, "cuda": 3, "stock": 1, ("rnd", "stock"): 5}
    assert ball_trainer(tmp_path, reward_signals=SIGNALS).learner.plan.device == "cpu"


def test_the_modules_follow_a_named_device(tmp_path):
    named = ball_trainer(tmp_path, reward_signals=SIGNALS, hyperparameters={"optimizations": "fast+device=cpu"})
    assert devices_of_modules(named) == {"cpu"}
    assert isinstance(named.modules.intrinsic["curiosity"], modules.Curiosity)
    play(named, sacnb.BallBalance(), 30)
    assert named.optimizer.reward_signals["curiosity"]._has_updated_once


def test_after_a_fallback_the_modules_are_back_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "_Lean", mock.Mock(side_effect=MemoryError))
    stock = ball_trainer(tmp_path, reward_signals=SIGNALS, hyperparameters={"optimizations": "fast+device=cpu"})
    assert stock.learner is None
    assert devices_of_modules(stock) == {"cuda"}
    play(stock, sacnb.BallBalance(), 30)


def test_a_behaviour_that_appears_during_an_update_captures_after_it(tmp_path):
    on_gpu = {"optimizations": "fast+device=cuda"}
    first = ball_trainer(tmp_path, hyperparameters=on_gpu)
    first.thread = UpdateThread(first)
    step = first.learner.step
    release = threading.Event()

    def keep_updating(updates):
        while not release.is_set():
            step(1)
        return step(1)

    first.learner.step = keep_updating
    env = sacnb.BallBalance()
    while not first.thread.running:
        play(first, env, 2)
    threading.Timer(6, release.set).start()
    second = ball_trainer(tmp_path, "Other", hyperparameters=on_gpu)
    assert release.is_set()
    assert first.thread.running.exception() is None
    assert "cuda_graphs" in second.learner.parts


@pytest.mark.parametrize("is_fair", [True, False])
def test_a_trial_takes_ml_agents_winning_as_a_result(tmp_path, timings, monkeypatch, is_fair):
    timings |= {"cpu": 2, "cuda": 3, "stock": 1} if is_fair else {"cpu": "fails", "cuda": "fails"}
    said = []
    monkeypatch.setattr(mlagents_run, "tell", said.append)
    timed = mlagents_run._TimedRun(["fast"], 1, is_editor=False)
    timed.controller = mock.Mock(registered_behavior_ids={NAME}, trainers={NAME: ball_trainer(tmp_path)})
    if is_fair:
        timed._meet_behaviors()
        assert [type(note) for note in said] == [Note]
        assert "kept ML-Agents' update in every row, because it was the fastest" in said[0]
    else:
        with pytest.raises(sacnb.SacnbError, match="fell back .* the GPU is full"):
            timed._meet_behaviors()
