"""sacnb's loops inside `mlagents-learn`, beside ML-Agents' own."""

import socket

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import logging
import os
import signal
import uuid
from functools import partial
from unittest import mock

import numpy as np
import psutil
import stand_in
import torch
from mlagents.trainers import learn, subprocess_env_manager
from mlagents.trainers.stats import StatsReporter
from mlagents_envs import exception as unity
from mlagents_envs.side_channel.default_training_analytics_side_channel import DefaultTrainingAnalyticsSideChannel
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from whole_runs import Run, behavior

import sacnb
from sacnb.core.learner import Learner
from sacnb.lab.runs.timers import LOST
from sacnb.unity import server
from sacnb.unity.players import Players
from sacnb.unity.plugin import manager

ANALYTICS = DefaultTrainingAnalyticsSideChannel.CHANNEL_ID
MEMORY = {"memory_size": 4, "sequence_length": 4}
LEARNT = {"measure": "progress", "behavior": "Agent", "threshold": 0.3, "require_reset": True}
CURRICULUM = {
    "target": {"curriculum": [{"name": "a", "value": 0.5, "completion_criteria": LEARNT}, {"name": "b", "value": -0.5}]}
}
SELF_PLAY = {"save_steps": 100, "team_change": 300, "swap_steps": 50, "window": 2}


WORKERS = "mlagents.trainers.subprocess_env_manager"
OWN_MANAGER = {"mlagents.trainers.learn.SubprocessEnvManager": type("Own", (learn.SubprocessEnvManager,), {})}
CHANGED_UPSTREAM = {"mlagents.trainers.env_manager.EnvManager._step": lambda self, timeout: []}


STOCK_WORKER = subprocess_env_manager.worker


def worker_with_a_channel(parent_conn, step_queue, pickled_env_factory, worker_id, run_options, log_level):
    RawBytesChannel(uuid.uuid4())
    STOCK_WORKER(parent_conn, step_queue, pickled_env_factory, worker_id, run_options, log_level)


def crowd(loop):
    """Staggered groups, masks, entities and memories, a late behaviour, and POCA beside sacnb's trainers."""
    ours = partial(behavior, steps=150, loop=loop)
    behaviors = {"A": ours(memory=MEMORY), "B": behavior("poca", 150, MEMORY), "Late": ours("sacnb")}
    return {"behaviors": behaviors}, ["--task", "Crowd", "--statistics"]


def curriculum(loop):
    return {"behaviors": {"Agent": behavior(loop=loop)}, "environment_parameters": CURRICULUM}, ["--task", "Lessons"]


def self_play(loop):
    return {"behaviors": {"Agent": behavior(loop=loop, steps=900, self_play=SELF_PLAY)}}, ["--task", "Teams"]


def self_play_in_groups(loop):
    own = behavior(loop=loop, steps=250, self_play=SELF_PLAY)
    return {"behaviors": {"A": own}}, ["--task", "Match"]


def camera(loop):
    return ball(loop=loop, steps=150), ["--image", "stacked-grey", "--discrete"]


def ball(**settings):
    return {"behaviors": {"Ball": behavior(**settings)}}


def run_of(scene, loop, folder):
    config, player = scene(loop)
    return Run(folder / loop).learn(config, player=player)


def rows_of(trajectories, *names):
    return [
        [each.ended, each.interrupted, each.final_obs, *(each.columns[name] for name in names or sorted(each.columns))]
        for each in trajectories
    ]


def saved_step(run, name="Ball"):
    return int(*torch.load(run.results / name / "checkpoint.pt", weights_only=True)["global_step"].values())


def listening_on(port):
    return {
        each.laddr.ip
        for each in psutil.Process().net_connections()
        if each.status == "LISTEN" and each.laddr.port == port
    }


@pytest.fixture(autouse=True)
def no_player_is_left(caplog):
    caplog.set_level("INFO")
    yield
    children = psutil.Process().children(recursive=True)
    assert not [child for child in children if child.status() != "zombie" and "stand_in" in " ".join(child.cmdline())]


@pytest.mark.parametrize("scene", [crowd, curriculum, self_play, self_play_in_groups, camera])
def test_in_order_is_mlagents_loop_row_for_row(tmp_path, caplog, scene):
    theirs, ours = (run_of(scene, loop, tmp_path) for loop in ("stock", "in_order"))
    assert caplog.text.count("sacnb runs the loop in_order") == 1
    assert "ML-Agents' own functions" not in caplog.text
    assert ours.trajectories
    assert ours.trajectories.keys() == theirs.trajectories.keys()
    for name, trajectories in theirs.trajectories.items():
        np.testing.assert_equal(rows_of(ours.trajectories[name]), rows_of(trajectories))
    assert ours.summaries
    assert ours.summaries == theirs.summaries
    # ML-Agents stops its server at once, so its goodbye does not always arrive.
    commands = ([reply for reply in run.heard_by()[1] if reply.header.status == 200] for run in (ours, theirs))
    for our_reply, their_reply in zip(*commands, strict=True):
        for command in (our_reply.unity_input.rl_input, their_reply.unity_input.rl_input):
            if ANALYTICS.bytes_le in command.side_channel:  # it gets the config, which names the loop
                command.side_channel = command.side_channel.partition(ANALYTICS.bytes_le)[0] + b"analytics"
        assert our_reply == their_reply


@pytest.mark.parametrize(
    ("scene", "statistic"),
    [(crowd, "Scene/Sum"), (curriculum, "Environment/Lesson Number/target"), (self_play, "Self-play/ELO")],
)
def test_fast_serves_them_too(tmp_path, scene, statistic):
    run = run_of(scene, "fast", tmp_path)
    assert len(set(run.values(statistic))) > 1
    assert run.values("Losses/Policy Loss")
    if scene is crowd:
        assert {name for name, *_ in run.summaries} == {"A", "B", "Late"}
        assert run.values("Losses/Baseline Loss")
    else:
        assert sum(reply.unity_input.rl_input.command for reply in run.heard_by()[1]) > 1  # resets


@pytest.mark.parametrize("trainer", ["sacnb_ppo", "sacnb"])
def test_fast_is_one_step_behind_and_loses_nothing(tmp_path, monkeypatch, trainer):
    act = Learner.act
    step = Learner.step
    answer = Players.answer
    seen = {}

    def acting(learner, *arguments, **options):
        action = act(learner, *arguments, **options)
        seen["log_probs"].update(map(bytes, np.float32(action.log_probs)))
        return action

    def answering(players, answers):
        seen["player"] = players.all[0]
        seen["updates_at_answer"].append(len(seen["unity_works"]))
        answer(players, answers)

    def updating(learner, updates=1):
        if "player" in seen:
            seen["unity_works"] += [seen["player"].is_working] * updates
        return step(learner, updates)

    for owner, name, spy in ((Learner, "act", acting), (Learner, "step", updating), (Players, "answer", answering)):
        monkeypatch.setattr(owner, name, spy)
    runs = []
    for loop in ("in_order", "fast"):
        seen = {"log_probs": set(), "updates_at_answer": [], "unity_works": []}
        config = {"behaviors": {"A": behavior(trainer, 300, loop=loop)}}
        runs.append((Run(tmp_path / loop).learn(config, player=["--task", "Solo"]).trajectories["A"], seen))
    (in_order_rows, in_order), (fast_rows, fast) = runs
    np.testing.assert_equal(
        *(rows_of(rows, "obs/0", "obs/1", "reward", "action_masks") for rows in (fast_rows, in_order_rows))
    )
    assert fast["updates_at_answer"] == [0, *in_order["updates_at_answer"]]
    assert fast["unity_works"] == [True] * len(in_order["unity_works"])
    assert in_order["unity_works"][:3] == [False] * 3
    if trainer == "sacnb_ppo":
        assert {bytes(row) for each in fast_rows for row in each.columns["log_probs"]} <= fast["log_probs"]


def test_several_builds_get_what_mlagents_would_give_them(tmp_path, monkeypatch):
    flags = ["--num-envs", 3, "--num-areas", 4, "--width", 99, "--time-scale", 7, "--no-graphics", "--env-args", "-x"]
    theirs = Run(tmp_path / "stock").learn(ball(loop="stock"), *flags)
    ours = Run(tmp_path / "fast")
    hosts = set()
    close = manager.close_all
    monkeypatch.setattr(
        manager, "close_all", lambda players: (hosts.update(listening_on(ours.port + 2)), close(players))
    )
    ours.learn(ball(steps=3000), *flags)
    for player in range(3):
        (our_words, our_replies) = ours.heard_by(player)
        (their_words, their_replies) = theirs.heard_by(player)
        assert [word.replace(str(ours.folder), str(theirs.folder)) for word in our_words] == their_words
        assert our_replies[0] == their_replies[0]
        assert our_replies[0].unity_input.rl_initialization_input.num_areas == 4
        assert player == 0 or our_replies[1] == their_replies[1]  # the engine's settings
        assert len(our_replies) > 10
        assert our_replies[-1].header.status == 400
    assert hosts
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    for trajectory in ours.trajectories["Ball"]:  # each is one ball's way, though the players use the same ids
        positions = trajectory.columns["obs/0"][:, 2:4]
        velocities = trajectory.columns["obs/0"][1:, 5:7]
        np.testing.assert_allclose(np.diff(positions, axis=0), 0.1 * velocities, atol=1e-5)


def with_editor(run, config, *flags, player=(), **options):
    """Play is pressed as soon as the log asks for it."""
    with stand_in.editor(*player, port=run.port) as press_play:
        listener = logging.Handler()
        listener.emit = lambda record: " Play " in record.getMessage() and press_play()
        logging.root.addHandler(listener)
        try:
            return run.learn(config, *flags, player=None, **options)
        finally:
            logging.root.removeHandler(listener)


@pytest.mark.parametrize("loop", ["fast", "stock"])
def test_the_log_asks_for_play_once_the_port_listens(tmp_path, caplog, loop):
    assert with_editor(Run(tmp_path), {"behaviors": {"Ball": behavior(loop=loop)}}).summaries
    assert caplog.text.count("Press Play in the Unity Editor") == 1


@pytest.mark.windows
def test_the_editor_trains_resumes_and_infers(tmp_path, caplog):
    first = with_editor(Run(tmp_path), ball(threaded=True), exports=True)
    assert (first.results / "Ball.onnx").exists()
    times = sacnb.read_timers(first.results)
    steps = saved_step(first)
    assert (times.loop, times.threaded, times.used_plugin) == ("fast", True, True)
    assert times.updates > 20
    assert times.stepping_seconds > 0
    assert sacnb.diagnose(first.results)
    assert sacnb.compare_runs(first.results, first.results).steps[0] == pytest.approx(steps, abs=100)

    resumed = with_editor(Run(tmp_path), ball(steps=900), "--resume")
    unthreaded = sacnb.read_timers(resumed.results)
    assert sum(unthreaded.breakdown().values()) == pytest.approx(unthreaded.total_seconds)
    assert min(step for _, step, _ in resumed.summaries) > steps
    assert saved_step(resumed) > 900
    steps = saved_step(resumed)
    watched = with_editor(
        Run(tmp_path), ball(), "--resume", "--inference", "--max-lifetime-restarts", 0, player=["--stop-after", 40]
    )
    assert saved_step(watched) == steps
    assert watched.values("Policy/Entropy")
    assert not watched.values("Losses/Policy Loss")


@pytest.mark.windows
def test_stop_in_the_editor_saves_the_model(tmp_path):
    run = with_editor(
        Run(tmp_path), ball(steps=10**5), "--max-lifetime-restarts", 0, player=["--stop-after", 30], exports=True
    )
    assert saved_step(run) > 200
    assert (run.results / "Ball.onnx").exists()


@pytest.mark.parametrize(
    ("fault", "loop"), [("--die-after", "fast"), ("--hang-after", "in_order"), ("--stop-after", "fast")]
)
def test_a_lost_player_is_restarted(tmp_path, caplog, fault, loop):
    flags = ["--num-envs", 2] if fault == "--stop-after" else ["--timeout-wait", 4]
    run = Run(tmp_path).learn(ball(steps=1000, loop=loop), *flags, player=[fault, 10, "--once", tmp_path / "once"])
    assert caplog.text.count("Restarting worker") == 1
    assert saved_step(run) > 1000
    times = sacnb.read_timers(run.results)
    assert times.outside[LOST] > (4 if fault == "--hang-after" else 0.1)
    assert times.others["environment"] < times.outside[LOST] or fault != "--hang-after"
    assert sum(times.breakdown().values()) == pytest.approx(times.total_seconds)


@pytest.mark.parametrize(
    ("flags", "restarts"), [([], 1), (["--restarts-rate-limit-n", -1, "--max-lifetime-restarts", 2], 2)]
)
def test_too_many_restarts_end_the_run_with_its_model(tmp_path, caplog, flags, restarts):
    with pytest.raises(unity.UnityEnvironmentException, match="return code 3"):
        (run := Run(tmp_path)).learn(ball(steps=10**5), *flags, player=["--die-after", 20])
    assert caplog.text.count("Restarting worker") == restarts
    assert saved_step(run) > 150 * (restarts + 1)


def test_a_build_that_never_calls_and_a_busy_port(tmp_path):
    with pytest.raises(unity.UnityEnvironmentException, match="return code 2"):
        Run(tmp_path / "a").learn(ball(), "--num-envs", 2, player=["--teams", "many"])
    run = Run(tmp_path / "b")
    with socket.create_server(("127.0.0.1", run.port + 1)), pytest.raises(unity.UnityWorkerInUseException):
        run.learn(ball(), "--num-envs", 2)
    assert not listening_on(run.port)


@pytest.mark.parametrize(
    ("player", "problem"),
    [
        (["--wrong-shape-at", 50], r"in the sensor ball, an observation changes its shape from \(8,\) to \(3,\)"),
        (["--spoil", "observation", "nan"], "in the sensor ball, an observation holds NaN"),
        (["--spoil", "reward", "inf"], "its reward is NaN or infinite"),
    ],
)
def test_a_bad_message_is_named_and_the_model_is_saved(tmp_path, player, problem):
    with pytest.raises(unity.UnityObservationException, match=rf"behaviour Ball\?team=0, agent \d+: {problem}"):
        (run := Run(tmp_path)).learn(ball(steps=10**5), player=player)
    assert saved_step(run) > 400


@pytest.mark.parametrize(
    ("config", "replaced", "said"),
    [
        (ball(trainer="ppo", steps=50), {}, None),
        (ball(steps=50), CHANGED_UPSTREAM, "this ML-Agents has changed EnvManager._step"),
        (
            ball(steps=50),
            {"mlagents.trainers.learn.UnityEnvironment": type("Own", (learn.UnityEnvironment,), {})},
            "factory was replaced",
        ),
        (
            {"behaviors": {"Ball": behavior(steps=50), "Other": behavior(loop="stock")}},
            {},
            "fast and stock. A run has one, so it gets stock",
        ),
        (ball(steps=50), {(server, "cygrpc"): None}, "its link to Unity does not work here"),
        (ball(steps=50), {f"{WORKERS}.worker": worker_with_a_channel}, "worker() was changed"),
        (
            ball(steps=50),
            {f"{WORKERS}.StatsSideChannel": type("Own", (StatsSideChannel,), {})},
            "uses StatsSideChannel",
        ),
        (ball(steps=50), OWN_MANAGER, "manager was replaced"),
    ],
    ids=[
        "no sacnb trainer",
        "unknown version",
        "own factory",
        "disagreement",
        "other grpcio",
        "own worker",
        "own channel",
        "own manager",
    ],
)
def test_where_mlagents_own_loop_runs(tmp_path, monkeypatch, caplog, config, replaced, said):
    monkeypatch.setattr(manager, "Fleet", mock.Mock(side_effect=AssertionError))
    for name, value in replaced.items():
        monkeypatch.setattr(*name if isinstance(name, tuple) else [name], value)
    assert saved_step(run := Run(tmp_path).learn(config)) > 50
    trained_with = sacnb.inspect_file(run.results).get("trained_with")
    assert trained_with["loop"] == "stock" if said else trained_with is None
    assert said in caplog.text if said else "sacnb" not in "".join(caplog.messages).replace(str(tmp_path), "")


def test_a_wrong_loop_ends_the_run_before_unity_starts(tmp_path):
    with pytest.raises(SystemExit, match="loop must be one of fast, in_order, stock, not 'quick'"):
        Run(tmp_path).learn(ball(loop="quick"))


@pytest.mark.parametrize(
    ("config", "replaced", "is_open"),
    [
        (ball(steps=150), {}, False),
        (ball(steps=150, loop="stock"), {}, False),
        (ball(steps=150), CHANGED_UPSTREAM, False),
        (ball(steps=150), OWN_MANAGER, False),
        (ball(steps=150, hyperparameters={"host": "0.0.0.0"}), {}, True),
        (ball(steps=150, hyperparameters={"host": "0.0.0.0"}, loop="stock"), {}, True),
        (ball(steps=150, trainer="ppo"), {}, True),
    ],
    ids=["fast", "stock loop", "fallback", "own manager", "opened", "opened stock loop", "no sacnb trainer"],
)
def test_the_editor_is_served_on_loopback_unless_a_host_is_named(
    tmp_path, monkeypatch, caplog, config, replaced, is_open
):
    run = Run(tmp_path)
    hosts = set()
    monkeypatch.setattr(StatsReporter, "write_stats", lambda *_: hosts.update(listening_on(run.port)))
    for name, value in replaced.items():
        monkeypatch.setattr(name, value)
    with_editor(run, config)
    assert hosts
    assert hosts <= ({"::", "0.0.0.0"} if is_open else {"127.0.0.1", "::1", "::ffff:127.0.0.1"})
    assert ('from a container, add "host: 0.0.0.0"' in caplog.text) != is_open


@pytest.mark.parametrize("loop", [pytest.param("fast", marks=pytest.mark.windows), "stock"])
def test_a_pause_of_the_editor_outlasts_the_timeout(tmp_path, caplog, loop):
    run = Run(tmp_path)
    with_editor(run, ball(loop=loop), "--timeout-wait", 10, player=["--pause-after", 20, "--pause-seconds", 12])
    assert "has been paused or busy for 10 s" in caplog.text
    assert "Restarting" not in caplog.text
    assert saved_step(run) > 600
    times = sacnb.read_timers(run.results)
    assert times.outside[LOST] > 11
    assert times.unity_seconds < 11


def test_a_run_folder_tells_of_a_fallback(tmp_path):
    sacnb.optimization("Wrong.", name="buggy")(lambda plan: plan.replace(soft_update=lambda *_: None))
    config = ball(trainer="sacnb", hyperparameters={"optimizations": ["fast", "buggy"]})
    fell_back = Run(tmp_path / "a").learn(config)
    sound = Run(tmp_path / "b").learn(ball(trainer="sacnb"))
    found = sacnb.inspect_file(fell_back.results)
    record = found["trained_with"]["behaviors"]["Ball"]
    assert (record["asked"], record["update"], record["device"]) == ("fast+buggy", "stock", "cpu")
    assert "ML-Agents' own update, not fast+buggy: it differs" in found["diagnosis"]["answer"][1]
    comparison = sacnb.compare_runs(fell_back.results, sound.results)
    assert comparison.differences["update"][0] == "stock"
    assert "native" in comparison.differences["update"][1]
    assert "hyperparameters.optimizations" not in comparison.differences
    resumed = Run(tmp_path / "a").learn(ball(trainer="sac", steps=900), "--resume")
    assert "trained_with" not in sacnb.inspect_file(resumed.results)


def test_a_tilde_in_results_dir_gives_one_folder_that_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for steps, flags in ((300, []), (600, ["--resume"])):
        config = ball(trainer="sacnb", steps=steps, hyperparameters={"save_replay_buffer": True})
        Run(tmp_path).learn(config, "--results-dir", "~/results", *flags, exports=True)
    found = {path.name for path in (tmp_path / "~" / "results" / "ppo").rglob("*")}
    assert {"checkpoint.pt", "Ball.onnx", "last_replay_buffer.hdf5", "timers.json", "sacnb.json"} <= found
    assert not (tmp_path / "home" / "results").exists()


def test_a_frozen_behaviour_acts_beside_one_that_trains(tmp_path, caplog):
    behaviors = {"A": behavior(steps=0), "B": behavior(steps=300, network_settings={"num_layers": 0})}
    run = Run(tmp_path).learn({"behaviors": behaviors}, player=["--task", "Rivals"])
    assert caplog.text.count("which matches the stock update") == 2
    assert {name for name, _, values in run.summaries if "Losses/Policy Loss" in values} == {"B"}


@pytest.mark.parametrize("loop", ["fast", "stock"])
def test_no_further_interrupt_cuts_the_final_save_short(tmp_path, monkeypatch, caplog, loop):
    def interrupt_first(function):
        def interrupted(*arguments):
            signal.raise_signal(signal.SIGINT)
            return function(*arguments)

        return interrupted

    monkeypatch.setattr(StatsReporter, "write_stats", interrupt_first(StatsReporter.write_stats))
    monkeypatch.setattr(
        os, "fsync", lambda file: "was interrupted" in caplog.text and signal.raise_signal(signal.SIGINT)
    )
    monkeypatch.setattr(learn, "write_timing_tree", interrupt_first(learn.write_timing_tree))
    config = ball(trainer="sacnb", steps=10**5, loop=loop, hyperparameters={"save_replay_buffer": True})
    try:
        run = Run(tmp_path).learn(config, exports=True)
    except KeyboardInterrupt:
        pytest.fail("an interrupt got through")
    found = {path.name for path in run.results.rglob("*")}
    assert {"checkpoint.pt", "Ball.onnx", "last_replay_buffer.hdf5", "training_status.json"} <= found
    assert "sacnb is saving the run" in caplog.text
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_later_version_number_keeps_the_fast_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("mlagents.trainers.__version__", "1.7.0")
    assert sacnb.read_timers(Run(tmp_path).learn(ball(steps=50)).results).loop == "fast"
