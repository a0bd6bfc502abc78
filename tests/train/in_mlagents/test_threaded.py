"""`threaded: true` in sacnb's loops. The tests hold an update back on its thread, so none depends on speed."""

import threading

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import numpy as np
import torch
from mlagents.trainers.agent_processor import AgentManagerQueue
from trainers import play, trainer_for
from whole_runs import Run, behavior

import sacnb
from sacnb.core.errors import NotFiniteError
from sacnb.lab.training.ball import NAME

OBSERVED = [np.linspace(-1, 1, 8, dtype=np.float32)[None]]


@pytest.fixture(params=["sacnb_ppo", "sacnb"])
def held(request, tmp_path):
    """A trainer whose update has changed the weights, and waits for `release` to return."""
    env = sacnb.BallBalance()
    settings = behavior(request.param, steps=10**6, hyperparameters={"learning_rate": 0.1}, time_horizon=2)
    trainer = trainer_for(env.behavior_specs[NAME], tmp_path / NAME, **settings)
    trainer.hyperparameters.updates_on_a_thread = True
    trainer.hyperparameters.buffer_size = 10**6  # so that the horizon sets the limit of the lag
    trainer.publish_policy_queue(AgentManagerQueue(NAME))
    trainer.release = threading.Event()
    step = trainer.learner.step
    has_stepped = threading.Event()

    def held_step(updates):
        trainer.before = mean_action(trainer.learner)
        statistics = step(updates)
        has_stepped.set()
        assert trainer.release.wait(60)
        return statistics

    trainer.learner.step = held_step
    while not trainer._running:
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
    assert not held._running.done()
    assert np.array_equal(acted(held), held.before)
    assert held.policy_queues[0].empty()
    held.release.set()
    held._running.result()
    held.advance()
    assert not np.allclose(acted(held), held.before)
    assert np.array_equal(acted(held), mean_action(held.learner))
    assert held.policy_queues[0].get_nowait() is held.policy


def test_the_loop_waits_once_twenty_horizons_of_steps_are_queued(held):
    play(held, held.env, 2)  # 24 steps, of the 40 that may wait
    running = held._running
    threading.Timer(0.5, held.release.set).start()
    play(held, held.env, 2)
    assert running.done()


def test_a_save_waits_for_the_whole_update(held, tmp_path):
    threading.Timer(0.5, held.release.set).start()
    held.save_model()
    assert held.release.is_set()
    saved = torch.load(tmp_path / NAME / "checkpoint.pt", weights_only=True)["Policy"]
    trained = held.learner.state_dict()["Policy"]
    assert all(torch.equal(tensor, trained[name]) for name, tensor in saved.items())


def test_a_loss_that_is_not_finite_on_the_thread_ends_the_run(held):
    held.release.set()
    held._running.result()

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
