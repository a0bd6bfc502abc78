"""The kit's own loop, on the ball task and through the Unity link."""

import itertools
import os
import signal
import socket
import struct
import sys
from contextlib import closing
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from mlagents_envs.base_env import ActionTuple
from probing import all_rows
from spoiled import SpoiledBall
from stand_in import PICTURE, as_build
from tasks import SOLVED_RETURN

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.training import ball
from sacnb.unity.player import Player
from sacnb.unity.sockets import free_port

BALL = ball.ball_workload()
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in poses as a Linux build")


def saved_step(path):
    return int(next(iter(torch.load(path, weights_only=True)["global_step"].values())))


def test_an_idle_platform_loses_its_ball():
    env = sacnb.BallBalance()
    endings = []
    for _ in range(400):
        env.set_actions(ball.NAME, ActionTuple(np.zeros((12, 2))))
        env.step()
        endings += env.get_steps(ball.NAME)[1].interrupted.tolist()
    assert len(endings) > 50
    assert np.mean(endings) < 0.05


@pytest.mark.windows
@pytest.mark.parametrize("discrete", [False, True])
def test_fast_learns_to_balance(discrete):
    training = sacnb.train(sacnb.BallBalance(discrete), BALL)
    assert np.mean([total for *_, total in training.episodes[:24]]) < 3
    assert training.recent_return() >= SOLVED_RETURN


def test_staggered_agents_masks_memories_and_the_update_ratio():
    workload = BALL.resized(
        memory_size=4, sequence_length=8, hidden_units=8, buffer_init_steps=1000, steps_per_update=50
    )
    training = sacnb.train(sacnb.BallBalance(discrete=True, decision_period=3), workload, "tensor_replay", steps=2000)
    rows = all_rows(training.learner.replay)
    real = rows["masks"] == 1
    continuing = (rows["masks"][1:] == 1) & (np.arange(1, len(rows["masks"])) % 8 > 0)
    assert np.array_equal(rows["next_obs/0"][:-1][continuing], rows["obs/0"][1:][continuing])  # one agent per sequence
    assert np.take_along_axis(rows["action_masks"], rows["discrete_actions"] + [0, 3], 1)[real].all()
    assert not rows["action_masks"].all()
    assert rows["memories"].any()
    assert rows["critic_memories"].any()
    assert np.median(rows["rewards/extrinsic"][real]) == pytest.approx(3 * ball.STEP_REWARD)
    assert (rows["rewards/extrinsic"][rows["dones"] == 1] < 0).all()
    assert 18 <= training.updates <= 28


def test_an_interrupted_episode_is_not_done(monkeypatch):
    monkeypatch.setattr(ball, "EPISODE_STEPS", 3)
    rows = all_rows(sacnb.train(sacnb.BallBalance(), BALL, steps=36).learner.replay)
    assert not rows["dones"].any()
    assert np.array_equal(rows["next_obs/0"][2::3], rows["obs/0"][2::3])


@pytest.mark.windows
def test_an_interrupt_saves_and_a_resume_has_no_burst(tmp_path):
    class Interrupting(sacnb.BallBalance):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls == 300:
                signal.raise_signal(signal.SIGINT)
            super().step()

    path = tmp_path / "checkpoint.pt"
    first = sacnb.train(Interrupting(), BALL, checkpoint=path)
    assert first.stopped
    assert saved_step(path) == first.steps > 3000
    with pytest.raises(sacnb.InputError, match="exists already"):
        sacnb.train(sacnb.BallBalance(), BALL, checkpoint=path)
    second = sacnb.train(sacnb.BallBalance(), BALL, "baseline", steps=first.steps + 900, checkpoint=path, resume=True)
    assert 0 < second.updates <= 91
    assert second.learner.groups[0].steps[0] == first.updates + second.updates


@pytest.mark.parametrize(
    ("kind", "value", "changes", "cause"),
    [
        ("reward", 1e30, {}, r"rewards of 1e\+30"),
        ("reward", np.nan, {}, "rewards of nan"),
        ("observation", 1e20, {}, r"observations of 1e\+20"),
        ("observation", 9e17, {"normalize": False}, r"observations of 9e\+17"),  # it gets in, and ruins the state
    ],
)
def test_a_huge_value_stops_the_run_and_leaves_a_good_checkpoint(tmp_path, kind, value, changes, cause):
    path = tmp_path / "checkpoint.pt"
    workload = BALL.resized(**changes)
    first = sacnb.train(sacnb.BallBalance(), workload, steps=600, checkpoint=path)
    with pytest.raises(sacnb.SacnbError, match=f"training stopped at step .*{cause}.*is saved"):
        sacnb.train(SpoiledBall(kind, value), workload, steps=5000, checkpoint=path, resume=True)
    assert saved_step(path) >= first.steps
    assert sacnb.train(sacnb.BallBalance(), workload, steps=2500, checkpoint=path, resume=True).updates


def test_a_save_that_fails_meanwhile_does_not_end_the_run(tmp_path, monkeypatch):
    from sacnb.core import guard
    from sacnb.lab.training import loop

    write = mock.Mock(side_effect=itertools.chain([sacnb.InputError("it is open")], itertools.repeat(None)))
    monkeypatch.setattr(loop, "write_checkpoint", write)
    monkeypatch.setattr(guard, "SNAPSHOT_SECONDS", -1)
    with pytest.warns(sacnb.SacnbWarning, match="not saved: it is open"):
        assert sacnb.train(sacnb.BallBalance(), BALL, steps=100, checkpoint=tmp_path / "a.pt").steps >= 100
    assert write.call_count > 2


@needs_linux
@pytest.mark.parametrize("layout", ["chw", "hwc"])
def test_the_link_takes_either_image_layout_on_loopback(tmp_path, layout):
    port = free_port()
    with closing(
        sacnb.UnityLink(as_build(tmp_path, "--image", layout, "--discrete", "--teams", "2"), port=port)
    ) as env:
        listening = {
            each.laddr.ip
            for each in psutil.Process().net_connections()
            if each.status == "LISTEN" and each.laddr.port == port
        }
        training = sacnb.train(env, BALL.resized(hidden_units=8), steps=600)
    assert listening
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert training.updates
    assert np.array_equal(all_rows(training.learner.replay)["obs/1"][0], PICTURE / np.float32(255))


@needs_linux
def test_a_player_that_dies_leaves_a_checkpoint(tmp_path, capsys):
    build = as_build(tmp_path, "--die-after", "40")
    assert main(["train", str(build), "--port", str(free_port()), "--results-dir", str(tmp_path)]) == 2
    assert "return code 3" in capsys.readouterr().err
    assert saved_step(tmp_path / "sacnb" / "Ball" / "checkpoint.pt") > 400


def test_a_missing_build_a_busy_port_and_a_silent_editor():
    with pytest.raises(sacnb.InputError, match="no Unity build here"):
        sacnb.UnityLink(os.devnull + "-missing")
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(sacnb.InputError, match="is busy"):
        sacnb.UnityLink(port=other.getsockname()[1])
    with pytest.raises(sacnb.InputError, match="press Play in the Editor"):
        sacnb.UnityLink(port=free_port(), timeout=0.3)


def test_the_link_asks_for_the_small_window_of_mlagents(monkeypatch):
    started = mock.Mock(return_value=None)
    monkeypatch.setattr(Player, "__init__", started)
    sacnb.UnityLink()
    engine, _ = started.call_args.kwargs["side_channels"]
    assert struct.pack("<iii", engine.ConfigurationType.SCREEN_RESOLUTION, 84, 84) in engine.message_queue


def test_compiling_is_set_up_and_leaves_no_mark(catalogue, monkeypatch):
    """The first update and the first action each take an hour on this clock."""

    now = [0.0]
    waited = set()

    def slow_at_first(name, function):
        def call(*arguments):
            now[0] += 3600 * (name not in waited)
            waited.add(name)
            return function(*arguments)

        return call

    @sacnb.optimization("Compiles lazily.")
    def lazy(plan):
        return plan.replace(
            soft_update=slow_at_first("update", plan.soft_update),
            acting=lambda sac: slow_at_first("act", plan.acting(sac)),
        )

    monkeypatch.setattr("sacnb.lab.training.progress.time", mock.Mock(perf_counter=lambda: now[0]))
    warmed = sacnb.train(sacnb.BallBalance(), BALL, "lazy", steps=600)
    assert warmed.updates
    assert (warmed.seconds["set-up"], warmed.training_seconds) == (7200, 0)
    monkeypatch.setattr("sacnb.lab.training.train.WARM_UP_CALLS", 0)
    cold = sacnb.train(sacnb.BallBalance(), BALL, "baseline", steps=600)
    assert warmed.episodes == cold.episodes
    torch.testing.assert_close(*(run.learner.state_dict()["Policy"] for run in (warmed, cold)), rtol=0, atol=0)


def test_the_learners_noise_is_not_the_environments(tiny):
    learner = sacnb.train(sacnb.BallBalance(seed=5), tiny, steps=0, seed=5).learner
    assert learner.random.random() != np.random.default_rng(5).random()


def test_a_variant_that_differs_trains_only_without_the_check(catalogue):
    sacnb.optimization("Never moves the target.", name="frozen")(lambda plan: plan.replace(soft_update=lambda *_: None))
    arguments = sacnb.BallBalance(), sacnb.load_workload("3DBall", hidden_units=8), "frozen"
    with pytest.raises(sacnb.RefusedError, match="frozen failed the check"):
        sacnb.train(*arguments, steps=100)
    assert sacnb.train(*arguments, steps=100, check=False).steps >= 100


def test_a_fraction_of_a_pixel_is_refused():
    with pytest.raises(sacnb.InputError, match="width must be a whole number"):
        sacnb.UnityLink(width=84.7)


def test_a_linear_schedule_follows_the_steps_past_max_steps(tmp_path):
    workload = ball.ball_workload(trainer_type="ppo").resized(max_steps=300, buffer_size=256, hidden_units=8)
    options = {"checkpoint": tmp_path / "checkpoint.pt"}
    before = sacnb.train(sacnb.BallBalance(), workload, **options).learner.state_dict()["Policy"]
    after = sacnb.train(sacnb.BallBalance(), workload, steps=3000, resume=True, **options).learner.state_dict()[
        "Policy"
    ]
    name = "action_model._continuous_distribution.mu.weight"
    assert (after[name] - before[name]).abs().max() > 5 * workload.learning_rate
