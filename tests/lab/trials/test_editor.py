"""Trials of the Editor, with a stand-in that connects as the Editor does. They all need port 5004."""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing

import mlagents_learn
import psutil
import pytest
import stand_in
import yaml
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from stand_in import editor

import sacnb
from sacnb.unity.sockets import listening_addresses

pytestmark = [pytest.mark.slow, pytest.mark.alone]
PPO = {"trainer_type": "ppo", "hyperparameters": {"batch_size": 64, "buffer_size": 512}}


@pytest.fixture
def config(tmp_path):
    document = {"behaviors": {"Ball": PPO}, "environment_parameters": {"wind": 3}}
    (path := tmp_path / "ppo.yaml").write_text(yaml.safe_dump(document), encoding="utf-8")
    return path


def cueing(cue, said, press_play):
    """A monitor that keeps the messages, presses Play when asked, and makes the file once each row has two blocks."""

    def listen(progress):
        said.append(progress.message.partition(": ")[2])
        if "Press Play" in said[-1]:
            press_play()
        if said[-1] == "fast, block 2 of 8":
            cue.touch()

    return sacnb.Monitor(listen)


def side_channels_heard(folder):
    replies = json.loads((folder / "5004.json").read_bytes())["replies"]
    return b"".join(
        UnityMessageProto.FromString(bytes.fromhex(reply)).unity_input.rl_input.side_channel for reply in replies
    )


def test_one_play_times_every_row_in_turn_and_a_pause_is_left_out(config, tmp_path):
    said = []
    flags = "--transcripts", tmp_path, "--cue", tmp_path / "cue", "--pause-after", 5, "--pause-seconds", 3
    with editor(*flags) as press_play:
        outcome = sacnb.trial("editor", config, seconds=2, monitor=cueing(tmp_path / "cue", said, press_play))
    assert sum("Press Play" in message for message in said) == 1
    blocks = [message.partition(",")[0] for message in said if ", block" in message]
    assert blocks == ["floor", "in_order", "fast"] * 8
    assert "the Editor was paused, so that block is timed again" in said
    assert all(min(point.blocks) > max(point.blocks) / 10 for point in outcome.points)
    assert not outcome.stopped
    assert "trainer_type: sacnb_ppo" in outcome.config_lines
    assert "--env" not in outcome.command
    assert b"wind" in side_channels_heard(tmp_path)


def test_stop_in_the_editor_keeps_what_was_measured(config, tmp_path):
    with editor("--cue", tmp_path / "cue", "--stop-after", 5) as press_play:
        outcome = sacnb.trial("editor", config, seconds=1, monitor=cueing(tmp_path / "cue", [], press_play))
    assert outcome.stopped
    assert [len(point.blocks) for point in outcome.points] == [2, 2, 2]
    assert not outcome.failures


def test_the_wait_for_play_can_be_stopped(config):
    monitor = sacnb.Monitor(lambda progress: "Press Play" in progress.message and monitor.stop())
    outcome = sacnb.trial("editor", config, monitor=monitor)
    assert outcome.stopped
    assert not outcome.points
    assert listening_addresses("localhost", 5004)


@mlagents_learn.MARKS[1]
def test_beside_ml_agents_stock_takes_a_second_play_on_loopback(config, tmp_path):
    words = [mlagents_learn.mlagents_python(), "-m", "sacnb", "trial", "editor", "--config", config, "--seconds", "0.5"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*words, "--out", "t.json"], **options) as trial:
        with editor("--transcripts", tmp_path) as press_play:
            next(line for line in trial.stderr if "Press Play in" in line)
            press_play()
            next(line for line in trial.stderr if "Press Play again" in line)
        assert b"wind" in side_channels_heard(tmp_path)
        with editor() as press_play:
            press_play()
            next(line for line in trial.stderr if "warming up" in line)
            hosts = {link.laddr.ip for link in psutil.net_connections() if link.laddr.port == 5004}
            trial.communicate(timeout=120)
    assert trial.returncode == 0
    assert hosts
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    outcome = sacnb.load_trial(tmp_path / "t.json")
    assert [(point.loop, point.is_whole) for point in outcome.points] == [
        (loop, True) for loop in ("floor", "stock", "in_order", "fast")
    ]


def test_the_kit_asks_for_play_once_it_listens(tiny):
    with editor() as press_play:
        monitor = sacnb.Monitor(lambda progress: "Press Play" in progress.message and press_play())
        with closing(sacnb.UnityLink(monitor=monitor)) as link:
            assert sacnb.train(link, tiny, steps=50).steps >= 50


def test_the_train_command_asks_for_play_once_it_listens(tmp_path):
    words = [sys.executable, "-m", "sacnb", "train", "editor", "--steps", "50"]
    with editor() as press_play, subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as command:
        assert "Press Play" in command.stdout.readline()
        press_play()
        assert "Saved" in command.communicate(timeout=120)[0]


def test_a_busy_machine_is_noticed(config):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(psutil.cpu_count() + 1)]
    try:
        with editor("--step-ms", 5) as press_play:
            monitor = sacnb.Monitor(lambda progress: "Press Play" in progress.message and press_play())
            outcome = sacnb.trial("editor", config, seconds=1, loops="fast", monitor=monitor)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    assert "too busy" in outcome.answer[0]


@pytest.mark.parametrize("plays_again", [False, True])
def test_an_editor_that_dies_fails_the_trial_and_no_other_play_continues_it(config, plays_again):
    """The timeout is ten minutes, so only the closed connection or the new greeting can end this test."""
    with editor("--step-ms", 10) as press_play:
        second = threading.Thread(
            target=subprocess.run, args=[[sys.executable, stand_in.__file__, "--mlagents-port", "5004"]]
        )

        def listen(progress):
            if "Press Play" in progress.message:
                press_play()
            if progress.message.endswith("fast, block 4 of 8"):
                press_play.players[0].kill()
                if plays_again:  # the trial waits for this callback, so the greeting is the next message
                    second.start()
                    time.sleep(3)

        outcome = sacnb.trial("editor", config, seconds=1, loops="fast", monitor=sacnb.Monitor(listen))
    assert ("another Play" if plays_again else "quit or crashed") in outcome.failures["fast, 1 environment"]
    assert outcome.answer == ["No verdict: every loop failed before its timing was complete."]
    assert outcome.exit_code == 2


@mlagents_learn.MARKS[1]
def test_a_second_play_of_another_game_is_no_stock_row(config, tmp_path):
    words = [mlagents_learn.mlagents_python(), "-m", "sacnb", "trial", "editor", "--config", config, "--seconds", "0.5"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*words, "--loops", "stock,fast", "--out", "t.json"], **options) as trial:
        with editor("--step-ms", 10) as press_play:
            next(line for line in trial.stderr if "Press Play in" in line)
            press_play()
            next(line for line in trial.stderr if "Press Play again" in line)
        with editor("--step-ms", 40) as press_play:
            press_play()
            trial.communicate(timeout=120)
    outcome = sacnb.load_trial(tmp_path / "t.json")
    assert "another game" in outcome.failures["stock, 1 environment"]
    assert "times as fast" not in outcome.answer[0]
