"""`threaded: true` in sacnb's loops. The tests hold an update back on its thread, so none depends on speed."""

import signal
import threading
import time

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import numpy as np
import torch
from made_up import until
from mlagents.trainers.agent_processor import AgentManagerQueue
from trainers import play, trainer_for
from whole_runs import Run, behavior

import sacnb
from sacnb.core.errors import NotFiniteError
from sacnb.lab.training.ball import NAME
from sacnb.unity.plugin.run import ActiveRun
from sacnb.unity.plugin.threaded import UpdateThread

OBSERVED = [np.linspace(-1, 1, 8, dtype=np.float32)[None]]


@pytest.fixture(params=["sacnb_ppo", "sacnb"])
def held(request, tmp_path):
    """A trainer whose update has changed the weights, and waits for `release` to return."""
    env = sacnb.BallBalance()
    settings = behavior(request.param, steps=10**6, hyperparameters={"learning_rate": 0.1}, time_horizon=2)
    trainer = trainer_for(env.behavior_specs[NAME], tmp_path / NAME, **settings)
    trainer.thread = UpdateThread(trainer)
    trainer.hyperparameters.buffer_size = 10**6  # so that the number of trajectories limits the lag
    trainer.publish_policy_queue(AgentManagerQueue(NAME))
    trainer.release = threading.Event()
    step = trainer.learner.step
    has_stepped = threading.Event()

    def held_step(updates):
        if not has_stepped.is_set():
            trainer.before = mean_action(trainer.learner)
        statistics = step(updates)
        has_stepped.set()
        assert trainer.release.wait(60)
        return statistics

    trainer.learner.step = held_step
    while not trainer.thread.running:
        play(trainer, env, 2)
    assert has_stepped.wait(60)
    trainer.env = env
    yield trainer
    trainer.release.set()


def mean_action(learner):
    return learner.act(OBSERVED, deterministic=True).sampled


def acted(trainer):
    trainer.policy.network_settings.deterministic = True
    return trainer.policy.decide(OBSERVED, np.ones((1, 0)), np.zeros((1, 0))).sampled


def test_acting_goes_on_with_the_last_whole_weights(held):
    play(held, held.env, 2)
    assert not held.thread.running.done()
    assert np.array_equal(acted(held), held.before)
    assert held.policy_queues[0].empty()
    held.release.set()
    while held.thread.running:
        held.thread.running.result()
        held.advance()
    assert not np.allclose(acted(held), held.before)
    assert np.array_equal(acted(held), mean_action(held.learner))
    assert held.policy_queues[0].get_nowait() is held.policy


def test_the_loop_waits_once_twenty_trajectories_are_queued_however_short(held):
    held.trainer_settings.time_horizon = 1000
    play(held, held.env, 2, horizon=2)  # twelve trajectories
    running = held.thread.running
    assert not running.done()
    threading.Timer(0.5, held.release.set).start()
    play(held, held.env, 2, horizon=2)
    assert running.done()


def test_self_play_reads_whole_weights_during_an_update(held):
    name = "action_model._continuous_distribution.mu.weight"
    weights = held.policy.get_weights()
    assert weights.keys() == held.policy.actor.state_dict().keys()
    assert torch.equal(weights[name], held.policy.stand_in.state_dict()["Policy"][name])
    assert not torch.equal(weights[name], held.learner.state_dict()["Policy"][name])


@pytest.fixture
def slow_updates(monkeypatch):
    """Each update takes longer than several steps of the player. The list gets the step at which each was made."""
    made = []
    step = sacnb.Learner.step

    def slow_step(learner, updates=1):
        if learner.replay.capacity > learner.workload.rows and len(learner.replay) > learner.workload.rows:
            made.extend([learner.global_step] * updates)
            time.sleep(0.004 * updates)
        return step(learner, updates)

    monkeypatch.setattr(sacnb.Learner, "step", slow_step)
    return made


def test_slow_updates_lose_none_and_keep_summaries_and_checkpoints_in_step(tmp_path, slow_updates):
    settings = {"time_horizon": 1000, "summary_freq": 500, "checkpoint_interval": 500, "keep_checkpoints": 99}
    sac = behavior("sacnb", 2000, hyperparameters={"steps_per_update": 4}, threaded=True, **settings)
    run = Run(tmp_path).learn({"behaviors": {"Ball": sac}})
    steps = sorted(int(file.stem.partition("-")[2]) for file in run.results.glob("Ball/Ball-*.pt"))
    longest_arrival = max(np.diff(sorted(set(slow_updates))))
    assert 2000 < steps[-1] <= 2000 + 2 * longest_arrival
    assert len(slow_updates) >= (2000 - 2 * longest_arrival) / 4
    assert ["Losses/Policy Loss" in values for *_, values in run.summaries] == [True] * 4
    for step in steps:
        saved = torch.load(run.results / f"Ball/Ball-{step}.pt", weights_only=True)
        updates = max(int(slot["step"]) for slot in saved["Optimizer:policy_optimizer"]["state"].values())
        assert step / 4 - updates <= longest_arrival / 2


def test_ctrl_c_ends_a_long_round_between_two_updates(tmp_path, monkeypatch):
    made = []
    step = sacnb.Learner.step

    def interrupting_step(learner, updates=1):
        if threading.current_thread() is not threading.main_thread():
            if not made:
                signal.raise_signal(signal.SIGINT)
                until(lambda: ActiveRun.current.shield.was_interrupted)
            made.append(updates)
        return step(learner, updates)

    monkeypatch.setattr(sacnb.Learner, "step", interrupting_step)
    ppo = behavior(steps=10**6, hyperparameters={"num_epoch": 1000}, threaded=True)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run = Run(tmp_path).learn({"behaviors": {"Ball": ppo}})
    finally:
        signal.signal(signal.SIGINT, before)
    saved = torch.load(run.results / "Ball/checkpoint.pt", weights_only=True)["Optimizer:value_optimizer"]
    assert {int(slot["step"]) for slot in saved["state"].values()} == {sum(made)} == {4}


def test_a_save_waits_for_the_whole_update(held, tmp_path):
    threading.Timer(0.5, held.release.set).start()
    held.save_model()
    assert held.release.is_set()
    saved = torch.load(tmp_path / NAME / "checkpoint.pt", weights_only=True)["Policy"]
    trained = held.learner.state_dict()["Policy"]
    assert all(torch.equal(tensor, trained[name]) for name, tensor in saved.items())


def test_a_loss_that_is_not_finite_on_the_thread_ends_the_run(held):
    held.release.set()
    held.thread.running.result()

    def diverge(updates):
        raise NotFiniteError("the losses are not finite")

    held.learner.step = diverge
    with pytest.raises(NotFiniteError, match="Its last good state is saved"):
        for _ in range(100):
            play(held, held.env, 2)


@pytest.mark.parametrize(("sections", "player"), [({}, []), ({"self_play": {"save_steps": 200}}, ["--teams", 2])])
def test_a_whole_run_updates_on_a_thread_and_keeps_its_config(tmp_path, monkeypatch, sections, player):
    threads = set()
    step = sacnb.Learner.step
    monkeypatch.setattr(sacnb.Learner, "step", lambda *given: threads.add(threading.current_thread()) or step(*given))
    run = Run(tmp_path).learn({"behaviors": {"Ball": behavior(steps=1500, threaded=True, **sections)}}, player=player)
    assert threads - {threading.main_thread()}
    assert len(run.values("Losses/Policy Loss")) > 3
    assert "threaded: true" in (run.results / "configuration.yaml").read_text(encoding="utf-8")
    assert sacnb.read_timers(run.results).threaded
