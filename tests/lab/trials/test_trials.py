"""Trials: what is concluded from made-up points, and real ones on the ball task and on the stand-in as a build."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import mlagents_learn
import numpy as np
import psutil
import pytest
import yaml
from google.protobuf.internal import api_implementation
from made_up import until
from matplotlib.text import Text
from mlagents_envs.base_env import ActionTuple
from stand_in import as_build

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.trials import drivers, runner
from sacnb.lab.trials.games import BuildGame, quoted
from sacnb.lab.trials.outcome import Point
from sacnb.unity.sockets import free_port

PPO = {"trainer_type": "ppo", "hyperparameters": {"batch_size": 64, "buffer_size": 512}, "time_horizon": 1000}
MARK = "PYTEST_CURRENT_TEST"
needs_a_shell = pytest.mark.skipif(os.name == "nt", reason="the stand-in build is a shell script")


def point(loop, envs, speed, stall=0.0):
    figures = speed, (0.95 * speed, 1.05 * speed), [speed] * 8, stall, stall, 2.0, 0.5, 0.25
    return Point(*figures, loop=loop, num_envs=envs)


def made_up(*points):
    return sacnb.Trial("Made up $x$ <b>.", {"build": "ball"}, {}, {}, "today", list(points))


def players_alive():
    """This test's, even if they have lost their parent."""
    everyone = psutil.process_iter(["cmdline", "environ"], ad_value={})
    players = (each for each in everyone if "--mlagents-port" in (each.info["cmdline"] or ()))
    return [each for each in players if each.info["environ"].get(MARK) == os.environ[MARK]]


def write_config(folder, behavior=PPO, **more):
    path = Path(folder, "my config.yaml")
    path.write_text(yaml.safe_dump({"behaviors": {"Ball": behavior}, **more}), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("speed", "stall", "limit"), [(900, 1e-5, "Unity"), (300, 1e-4, "the loop"), (300, 2e-3, "the update")]
)
def test_the_limit_follows_from_the_numbers(speed, stall, limit):
    outcome = made_up(point("floor", 1, 1000), point("fast", 1, speed, stall))
    assert f"held back by {limit}. Its time goes to Unity {speed / 1000:.0%}" in outcome.answer[1]
    assert sum(outcome.shares(outcome.best).values()) == pytest.approx(1)


def test_more_environments_are_advised_only_if_they_are_clearly_faster():
    points = [point("floor", 4, 9000), point("stock", 1, 400), point("stock", 4, 500), point("in_order", 2, 1020)]
    outcome = made_up(*points, point("fast", 1, 600), point("fast", 2, 1000), point("fast", 4, 1050))
    assert outcome.best.label == "fast, 2 environments"
    assert "2.0 times as fast as ML-Agents at its best (stock, 4 environments)" in outcome.answer[0]
    outcome.disturbed = True
    assert outcome.best is None
    assert outcome.answer[0].startswith("No verdict")


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_disturbed_point_shows_no_figure(is_marked):
    outcome = made_up(point("floor", 1, 1000), point("fast", 1, 777))
    outcome.disturbed = True
    outcome.points[1].disturbed = is_marked
    labels = " ".join(text.get_text() for text in sacnb.plot_trial(outcome).findobj(Text))
    for shown in (str(outcome), outcome.files()["trial.csv"], labels):
        assert "777" not in shown
    assert ("1,000" in str(outcome)) == is_marked


def test_a_trial_opens_again_and_its_text_stays_text(tmp_path):
    outcome = made_up(point("floor", 1, 1000), point("fast", 1, 500))
    outcome.points[1].timeline = [("Unity", 0, 0.0, 0.002), ("updating", -1, 0.001, 0.003)]
    assert sacnb.load_trial(outcome.save(tmp_path / "t.json")) == outcome
    assert "Made up $x$ &lt;b&gt;" in sacnb.report(outcome, tmp_path / "t.html").read_text(encoding="utf-8")
    (tmp_path / "t.json").write_text(outcome.to_json().replace('"fast"', '"quick"'), encoding="utf-8")
    with pytest.raises(sacnb.InputError, match="unknown loop"):
        sacnb.load_trial(tmp_path / "t.json")


@pytest.mark.parametrize(
    ("word", "on_windows"),
    [
        (r"builds\Game.exe", r"builds\Game.exe"),
        (r"My Game\a&b.exe", r'"My Game\a&b.exe"'),
        ("it's $(x)", "'it''s $(x)'"),
    ],
)
def test_a_path_stays_one_word_in_the_command(word, on_windows):
    assert quoted(word, is_windows=True) == on_windows
    assert shlex.split(quoted(word, is_windows=False)) == [word]


@needs_a_shell
def test_the_config_of_a_trial_keeps_the_work_and_touches_no_run(tmp_path):
    sac = {"trainer_type": "sacnb", "hyperparameters": {"buffer_init_steps": 10**6, "loop": "stock"}, "init_path": "x"}
    big = {"hyperparameters": {"batch_size": 64, "buffer_size": 409_600}}
    document = {
        "behaviors": {"A": sac, "B": big | {"trainer_type": "ppo"}, "C": big | {"trainer_type": "poca"}},
        "checkpoint_settings": {"resume": True, "results_dir": "mine"},
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(document), encoding="utf-8")
    game = BuildGame(str(as_build(tmp_path)), str(tmp_path / "c.yaml"), None, {}, [])
    stock, fast = (drivers.trial_config(game, loop) for loop in ("stock", "fast"))
    assert [each["trainer_type"] for each in stock["behaviors"].values()] == ["sac", "ppo", "poca"]
    assert [each["trainer_type"] for each in fast["behaviors"].values()] == ["sacnb", "sacnb_ppo", "poca"]
    assert stock["behaviors"]["A"]["hyperparameters"] == {"buffer_init_steps": 0}
    assert fast["behaviors"]["A"]["hyperparameters"]["loop"] == "fast"
    assert not fast["behaviors"]["A"]["init_path"]
    assert fast["behaviors"]["C"]["hyperparameters"] == {"batch_size": 64, "buffer_size": 16_384}
    assert "checkpoint_settings" not in fast


@needs_a_shell
def test_the_players_settings_are_read_as_the_trainers_are(tmp_path):
    config = write_config(tmp_path, engine_settings={"time_scale": "1e2", "width": "640"})
    assert BuildGame(str(as_build(tmp_path)), str(config), None, {}, []).settings == {"time_scale": 100, "width": 640}


@needs_a_shell
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nowhere --config CONFIG", "nowhere: there is no Unity build"),
        ("BUILD", "together with its trainer config"),
        ("BUILD --config CONFIG --num-envs 1,999", "from 1 to 256"),
        ("BUILD --config CONFIG --num-envs two", "from 1 to 256"),
        ("BUILD --config CONFIG --seconds 0", "seconds must be from"),
        ("BUILD --config CONFIG --time-scale nan", "time_scale must be a number"),
        ("BUILD --config CONFIG --behavior Bal", "did you mean 'Ball'"),
        ("BUILD --config CONFIG --agents 3", "--agents is for the ball task"),
        ("BUILD --config CONFIG --with fsat", "did you mean 'fast'"),
        ("editor", "together with its trainer config"),
        ("editor --config CONFIG --num-envs 2", "for the Editor, leave out --num-envs"),
        ("BUILD --config CONFIG --base-port 70000", "base_port must be a whole number from 1 to 65535"),
        ("ball --loops stock", "stock ML-Agents needs a build"),
        ("ball --loops quick", "a loop is one of"),
        ("ball --unity-ms -1", "from 0 to 1,000 ms"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, capsys, monkeypatch, words, cause):
    monkeypatch.setattr(runner, "Workers", None)
    names = {"BUILD": str(as_build(tmp_path)), "CONFIG": str(write_config(tmp_path))}
    assert main(["trial", *(names.get(word, word) for word in words.split())]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.windows
def test_the_ball_player_plays_the_ball_task_without_protobuf(monkeypatch):
    player = sacnb.BallPlayer(unity_ms=0, agents=3, seed=5)
    ball = sacnb.BallBalance(agents=3, seed=5)
    try:
        player.reset()
        ball.reset()
        parsed = []
        read = player._read_with_protobuf
        monkeypatch.setattr(player, "_read_with_protobuf", lambda data: parsed.append(data) or read(data))
        for tilts in np.random.default_rng(0).uniform(-1, 1, (120, 3, 2)):
            for env, name in ((player, "Ball?team=0"), (ball, "Ball")):
                env.set_actions(name, ActionTuple(tilts))
                env.step()
            for sent, own in zip(player.get_steps("Ball?team=0"), ball.get_steps("Ball"), strict=True):
                assert np.array_equal(sent.obs[0], own.obs[0])
                assert np.array_equal(sent.reward, own.reward)
        # the link's own checks
        assert player.is_trusted
        assert len(parsed) <= 6
    finally:
        player.close()
    assert not players_alive()


@pytest.mark.windows
def test_a_stop_keeps_what_was_timed_and_leaves_no_player(workers_alive):
    def stop_in_the_second_point(progress):
        if progress.message == "2 environments: floor, block 2 of 8":
            assert len(players_alive()) >= 2
            monitor.stop()

    monitor = sacnb.Monitor(stop_in_the_second_point)
    outcome = sacnb.trial(num_envs=[2, 1], loops=[], seconds=0.2, unity_ms=1, monitor=monitor)
    assert outcome.stopped
    assert [len(each.blocks) for each in outcome.points] == [8, 2]
    until(lambda: not players_alive() and not workers_alive())


@pytest.mark.slow
@pytest.mark.alone
@needs_a_shell
def test_a_build_is_tried_with_each_loop_and_number(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "heard").mkdir()
    build = as_build(tmp_path, "--transcripts", "heard")
    config = write_config(tmp_path)
    words = [
        "--num-envs",
        "1,2",
        "--seconds",
        "0.3",
        "--out",
        "t.json",
        "--no-graphics",
        "--base-port",
        str(port := free_port(2)),
        "--env-args",
        "--level",
        "a b",
    ]
    assert main(["trial", str(build), "--config", config.name, *words]) == 0
    saved = json.loads(Path("t.json").read_bytes())
    printed = capsys.readouterr()
    assert saved["format_version"] == 1
    assert not saved["failures"]
    assert "2 environments: warming up" in printed.err
    rows = [(each["loop"], each["num_envs"]) for each in saved["points"]]
    assert rows == [(loop, count) for count in (1, 2) for loop in ("floor", "in_order", "fast")]
    for each in saved["points"]:
        assert each["agents"] == 12  # of the stand-in
        assert each["player_cores"] > 0
        assert (each["update_seconds"] > 0) == (each["loop"] != "floor")
        assert {span[1] for span in each["timeline"]} == {-1, *range(each["num_envs"])}
    command = shlex.split(printed.out.splitlines()[-1])
    assert command[:2] == ["mlagents-learn", config.name]
    assert command[-3:] == ["--env-args", "--level", "a b"]
    assert "trainer_type: sacnb_ppo" in printed.out
    assert "ML-Agents is not installed" in printed.out
    assert ("pure Python" in printed.out) == (api_implementation.Type() == "python")
    assert {path.stem for path in Path("heard").iterdir()} == {str(port), str(port + 1)}
    heard = [json.loads(path.read_bytes())["arguments"] for path in Path("heard").iterdir()]
    assert all({"-nographics", "a b"} <= set(own) for own in heard)
    assert not Path("results").exists()
    assert not players_alive()


@pytest.mark.slow
@needs_a_shell
def test_an_interrupt_ends_the_players_and_keeps_the_points(tmp_path):
    words = ["trial", as_build(tmp_path), "--config", write_config(tmp_path), "--seconds", "0.3", "--out", "t.json"]
    words += ["--num-envs", "1,2"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "encoding": "utf-8", "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", "sacnb", *words], **options) as process:
        next(line for line in process.stderr if "2 environments: starting" in line)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
    assert sacnb.load_trial(tmp_path / "t.json").stopped
    until(lambda: not players_alive())


@pytest.mark.slow
@needs_a_shell
def test_a_player_that_dies_is_named(tmp_path):
    with pytest.raises(sacnb.SacnbError, match="the players did not run: .*return code 3"):
        sacnb.trial(as_build(tmp_path, "--die-after", "5"), write_config(tmp_path), seconds=1)


SAC = {"trainer_type": "sac", "hyperparameters": {"buffer_init_steps": 10**6, "steps_per_update": 100}}
ALWAYS_DISTURBED = """
import sys
import sacnb
from sacnb.lab.cli import main

sacnb.Trial.beats_floor = lambda *_: True
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("behavior", "player", "is_disturbed"),
    [
        pytest.param(PPO | {"self_play": {}}, ["--teams", "2"], False, marks=mlagents_learn.MARKS, id="self-play"),
        pytest.param(SAC, [], True, marks=mlagents_learn.MARKS, id="sac-timed-again"),
    ],
)
def test_beside_ml_agents_stock_is_a_row(tmp_path, behavior, player, is_disturbed):
    config = write_config(tmp_path, behavior, checkpoint_settings={"results_dir": "mine", "resume": True})
    words = [as_build(tmp_path, *player), "--config", config, "--loops", "stock,fast", "--seconds", 0.3]
    program = ["-c", ALWAYS_DISTURBED] if is_disturbed else ["-m", "sacnb"]
    mlagents_learn.run(mlagents_learn.mlagents_python(), *program, "trial", *words, "--out", "t.json", cwd=tmp_path)
    outcome = sacnb.load_trial(tmp_path / "t.json")
    if is_disturbed:
        assert "The rows with 1 environment were disturbed, and timed again." in outcome.notes
    assert not outcome.failures
    assert [each.loop for each in outcome.points] == ["floor", "stock", "fast"]
    assert all(each.update_seconds > 0 and each.is_whole for each in outcome.points[1:])
    assert {path.name for path in tmp_path.iterdir()} == {"player.x86_64", config.name, "t.json"}
    assert not players_alive()


@needs_a_shell
def test_each_behaviour_keeps_its_own_optimizations(tmp_path, monkeypatch):
    sac = {"trainer_type": "sacnb", "hyperparameters": {"optimizations": ["backward_threads"]}, "init_path": "a.pt"}
    (config := tmp_path / "c.yaml").write_text(yaml.safe_dump({"behaviors": {"A": sac, "B": PPO}}), encoding="utf-8")
    trained = {}

    def run(trial_runner, rows, counts):
        trained.update(drivers.trial_config(trial_runner.game, "fast")["behaviors"])
        trial_runner._keep(point("fast", 1, 500), 0)

    monkeypatch.setattr(runner._Runner, "run", run)
    outcome = sacnb.trial(as_build(tmp_path), config)
    assert [each["hyperparameters"]["optimizations"] for each in trained.values()] == ["backward_threads", "fast"]
    assert "backward_threads for A, fast for B" in outcome.description
    for_a, for_b = (yaml.safe_load(lines)["hyperparameters"] for lines in outcome.config_lines.split("\n\n"))
    assert (for_a["optimizations"], for_b["optimizations"]) == (["backward_threads"], ["fast"])
    assert "does not use the config's init_path" in " ".join(outcome.notes)


def test_the_advice_for_unity_has_the_trials_own_figures():
    outcome = made_up(point("floor", 1, 1000), point("fast", 1, 800))
    outcome.points[0].agents = 2
    advice = outcome.answer[2]
    assert advice.startswith("A step of 2 agents takes Unity 2.0 ms. A trainer that cost nothing would gain 25%.")
    assert "Halving Unity's step would give about 1.7x the steps." in advice
    assert "used 0.50 cores, so one core could serve up to 2.0x the steps" in advice
    assert advice.endswith("or try more environments.")
    outcome.arguments["build"] = "editor"
    assert outcome.answer[2].endswith("or try a build with --num-envs.")


@pytest.mark.slow
def test_the_floor_is_timed_though_the_variant_fails_its_check(catalogue):
    sacnb.optimization("Never moves the target.", name="frozen")(lambda plan: plan.replace(soft_update=lambda *_: None))
    outcome = sacnb.trial(optimizations="frozen", trainer_type="sac", loops="fast", seconds=0.2, unity_ms=1)
    assert [point.loop for point in outcome.points] == ["floor"]
    assert "frozen failed the check" in outcome.failures["fast, 1 environment"]


def test_pythons_share_of_the_floor_is_not_unitys():
    outcome = made_up(point("floor", 2, 10_000), point("fast", 2, 5600))
    vars(outcome.points[0]).update(unity_ms=1.2, agents=12)  # half of the floor's 2.4 ms
    assert "held back by the loop. Its time goes to Unity 28%" in outcome.answer[1]


@pytest.mark.parametrize(
    ("speed", "state", "reason"),
    [(1520, {}, "beat the floor"), (900, {"stopped": True}, "did not finish"), (900, {"is_running": True}, "still")],
)
def test_no_answer_is_built_on_an_unfinished_trial_or_a_row_above_the_floor(speed, state, reason):
    outcome = made_up(point("floor", 1, 1000), point("stock", 1, 300), point("fast", 1, speed))
    vars(outcome).update(state, config_lines="trainer_type: sacnb_ppo")
    (answer,) = outcome.answer
    assert answer.startswith("No verdict")
    assert reason in answer
    assert "trainer_type" not in str(outcome)


def test_a_choice_beside_a_faster_row_is_explained():
    answer = made_up(point("fast", 1, 4000), point("fast", 2, 4304)).answer[0]
    assert "fast, 2 environments, made 4,304" in answer
    assert "cannot be told apart, and the choice needs fewer environments" in answer


@pytest.mark.parametrize(
    ("attempts", "has_verdict"),
    [([(900, 1.7), (900, 0)], True), ([(1520, 0), (900, 0)], True), ([(900, 1.7)] * 2, False)],
)
def test_disturbed_rows_are_timed_once_more(monkeypatch, attempts, has_verdict):
    attempts = list(attempts)

    def time_rows(trial_runner, rows, count, stage):
        speed, others = attempts.pop(0)
        for starved in (point("floor", 1, 1000), point("fast", 1, speed)):
            starved.trainer_cores = starved.player_cores = 0.1
            trial_runner._keep(starved, others)

    monkeypatch.setattr("sacnb.lab.timing.machine.available_cores", lambda: 2)
    monkeypatch.setattr(runner._Runner, "_time", time_rows)
    outcome = sacnb.trial(loops="fast")
    assert not attempts
    assert bool(outcome.best) == bool(outcome.config_lines) == has_verdict
    assert "timed again" in outcome.notes[-1]


@pytest.mark.parametrize(
    ("speed", "floor_high", "beats"), [(1080, 1050, False), (1150, 1050, True), (1520, 2000, True)]
)
def test_a_row_beats_the_floor_only_beyond_the_noise(speed, floor_high, beats):
    outcome = made_up(point("floor", 1, 1000), point("fast", 1, speed))
    outcome.points[0].interval = 950, floor_high
    assert (outcome.best is None) == beats


def test_more_environments_are_not_advised_against_the_rows_or_without_free_cores():
    outcome = made_up(point("floor", 1, 1000), point("fast", 1, 800), point("fast", 4, 810))
    assert outcome.answer[2].endswith("4 environments were not clearly faster, so do not add any.")
    outcome = made_up(point("floor", 1, 1000), point("fast", 1, 800))
    outcome.machine["cores"] = 2
    outcome.points[1].player_cores = 1.0
    assert "held back by Unity" in outcome.answer[1]
    assert "environments" not in outcome.answer[2]


def test_a_full_machine_has_too_few_cores_and_no_figure_for_unity():
    outcome = made_up(point("floor", 4, 1000), point("fast", 4, 800))
    outcome.machine["cores"] = 2
    vars(outcome.points[1]).update(trainer_cores=0.9, player_cores=1.0, agents=12, waiting=0.6)
    assert "held back by too few cores. Of 2, the players used 1.0" in outcome.answer[1]
    assert "takes Unity" not in str(outcome)


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(("unity_ms", "num_envs"), [(0, [1, 4]), (20, [1])])
def test_the_bottleneck_of_real_players(unity_ms, num_envs):
    outcome = sacnb.trial(unity_ms=unity_ms, num_envs=num_envs, loops="fast", seconds=2)
    text = " ".join(str(outcome).split())
    assert outcome.best, text
    assert ("held back by Unity" in text) == ("try more environments" in text) == bool(unity_ms), text
    steps = re.findall(r"takes Unity ([\d.]+) ms", text)
    assert len(steps) <= 1
    if unity_ms:
        assert float(steps[0]) == pytest.approx(20, rel=0.1)


@pytest.mark.slow
@pytest.mark.alone
@needs_a_shell
def test_a_game_that_is_slow_with_zero_actions_gets_its_answer(tmp_path):
    build = as_build(tmp_path, "--step-ms", "8", "--idle-ms", "24")
    outcome = sacnb.trial(build, write_config(tmp_path), loops="fast", seconds=2)
    assert outcome.share_of_floor(outcome.best) > 1.5
    assert "held back by Unity" in outcome.answer[1]
    assert "the floor is no limit" in " ".join(outcome.remarks)


@pytest.mark.parametrize("first_attempt", [(900, 1.7), (1520, 0)])
def test_rows_stay_disturbed_if_timing_them_again_fails(monkeypatch, first_attempt):
    def time_rows(trial_runner, rows, count, stage):
        if trial_runner.trial.points:
            trial_runner._keep(point("floor", 1, 5), 0)
            raise runner.WorkerError("the player died")
        speed, others = first_attempt
        trial_runner._keep(point("floor", 1, 1000), others)
        trial_runner._keep(point("fast", 1, speed), others)

    monkeypatch.setattr("sacnb.lab.timing.machine.available_cores", lambda: 2)
    monkeypatch.setattr(runner._Runner, "_time", time_rows)
    outcome = sacnb.trial(loops="fast")
    assert [(each.steps_per_second, each.disturbed) for each in outcome.points] == [
        (1000, True),
        (first_attempt[0], True),
    ]
    assert not outcome.quotable
    assert not outcome.best


def test_a_failed_trial_is_not_called_running(monkeypatch, tmp_path):
    def time_rows(trial_runner, rows, count, stage):
        trial_runner._keep(point("floor", 1, 1000), 0)
        stage.report(0.5, "floor", trial_runner.trial)
        raise OSError("the disk is full")

    monkeypatch.setattr(runner._Runner, "_time", time_rows)
    panel = sacnb.LoopPanel(folder=tmp_path)
    panel.run().wait()
    panel.export()
    (page,) = (file.read_text(encoding="utf-8") for file in tmp_path.glob("*/report.html"))
    assert "did not finish" in page
    assert "still running" not in page
