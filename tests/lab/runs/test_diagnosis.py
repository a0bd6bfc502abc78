"""The answer and the advice follow from a run's own figures."""

import json
import os
import time

import pytest
from runs import STARTED, make_run, renamed, timer, timers, write_events

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.runs.run import read_run

GPU = {"torch_settings": {"device": "cuda"}}
CAMERA = {"observations": [[1, 20, 20]], "continuous": 1}


@pytest.fixture
def advice(tmp_path):
    return lambda **run: {each.topic: each.text for each in sacnb.diagnose(make_run(tmp_path / "run", **run)).advice}


def test_the_parts_add_up_and_the_advice_is_ranked(tmp_path):
    diagnosis = sacnb.diagnose(make_run(tmp_path / "run", **GPU))
    assert list(diagnosis.seconds.values()) == [320, 300, 150, 80, 60, 50, 30, 10]
    assert diagnosis.most_saved_seconds == 640 + 30  # with the pipe in the timer for Unity
    ranked = [(each.topic, each.seconds) for each in diagnosis.advice]
    assert ranked == [("trainer", 640), ("Unity", 320), ("device", 300), ("freeze", 200)]
    assert "CUDA_VISIBLE_DEVICES to -1" in diagnosis.advice[2].text
    assert "--torch-device" not in str(diagnosis)
    assert "3.0 ms a call on a GPU" in str(diagnosis)
    assert "2.0 seconds whenever PPO updates" in diagnosis.advice[3].text


def test_inspect_begins_with_the_answer(tmp_path, capsys):
    assert main(["inspect", str(make_run(tmp_path / "run"))]) == 0
    took, would_take, next_step, blank, *details = capsys.readouterr().out.splitlines()
    assert took == (
        "run took 17 minutes: 32% Unity's own work; 64% Python while Unity waited; "
        "4% start-up, waiting for Play and export."
    )
    assert would_take.startswith("With sacnb it would take roughly")
    assert not blank
    assert "behaviors:" in details
    assert next_step.startswith("Next: install sacnb")
    assert next_step.endswith("from ppo to sacnb_ppo.")


@pytest.mark.parametrize(
    ("run", "topic"),
    [
        ({}, "device"),
        (GPU | {"shapes": CAMERA}, "device"),
        (GPU | {"times": timers(acting=60)}, "device"),
        ({"times": timers(update=5, around=5)}, "freeze"),
        ({"times": timers(unity=50_000)}, "trainer"),
        ({}, "version"),
    ],
)
def test_advice_needs_its_figures(advice, run, topic):
    assert topic not in advice(**run)


@pytest.mark.parametrize("unity", [100, 320])
def test_only_a_long_wait_for_unity_gets_ways_to_shorten_it(advice, unity):
    assert ("To wait less" in advice(times=timers(unity=unity))["Unity"]) == (unity == 320)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_run_that_waits_for_unity_is_told_only_what_it_has_not_done(tmp_path, is_tuned):
    given = {"env_settings": {"env_path": "a.exe" * is_tuned or None}, "engine_settings": {"no_graphics": is_tuned}}
    times = timers(unity=44_000, steps=(10**4, 10**5 * (1 + 9 * is_tuned), 10))
    diagnosis = sacnb.diagnose(make_run(tmp_path / "run", times=times, **given))
    (unity,) = (each.text for each in diagnosis.advice if each.topic == "Unity")
    assert [way in unity for way in ("Editor", "--no-graphics", "more agents")] == [not is_tuned] * 3
    assert diagnosis.answer[2].startswith("Next: run several builds" if is_tuned else "Next: train on a build")


def test_an_old_mlagents_is_upgraded_first(tmp_path):
    diagnosis = sacnb.diagnose(make_run(tmp_path / "run", times=timers(mlagents_version="0.28.0")))
    assert diagnosis.answer[2].startswith("Next: upgrade ML-Agents from 0.28.0")
    assert "com.unity.ml-agents in Unity to 3.0 or later" in " ".join(each.text for each in diagnosis.advice)


@pytest.mark.parametrize(
    ("players", "unity", "bottleneck", "outlook"),
    [(1, 2000, "Unity", "would help"), (4, 320, "the main Python", "hardly help"), (4, 20_000, "Unity", "would help")],
)
def test_it_says_who_was_the_bottleneck_and_whether_more_environments_help(
    tmp_path, players, unity, bottleneck, outlook
):
    run = make_run(tmp_path / "run", times=timers(players=players, unity=unity), env_settings={"num_envs": players})
    diagnosis = sacnb.diagnose(run)
    (text,) = (each.text for each in diagnosis.advice if each.topic == "Unity")
    assert f"bottleneck was {bottleneck}" in text
    assert outlook in text
    pipe = 30 if players == 1 else 0
    assert diagnosis.total_seconds - diagnosis.most_saved_seconds == pytest.approx(unity + 40 - pipe)


@pytest.mark.parametrize(("trainer", "optimizer"), [("poca", "TorchPOCA"), ("dqn", "DQN")])
def test_another_trainer_is_diagnosed_and_promised_nothing(tmp_path, capsys, trainer, optimizer):
    times = renamed(timers(unity=5000), "TorchPPO", optimizer)
    assert main(["inspect", str(make_run(tmp_path / "run", {"My Agent": {"trainer_type": trainer}}, times))]) == 0
    printed = capsys.readouterr().out
    assert f"{trainer.upper()} update" in printed
    assert "updates: 3000" in printed
    (line,) = (line for line in printed.splitlines() if "sacnb" in line and str(tmp_path) not in line)
    assert f"no trainer for {trainer.upper()}" in line


@pytest.mark.parametrize(("loop", "promise"), [("fast", None), ("stock", "With sacnb's fast loop too")])
def test_a_run_with_sacnb_is_not_promised_the_same_gain_again(tmp_path, loop, promise):
    times = renamed(timers(**{"sacnb_loop": loop} if loop == "fast" else {}), "TorchPPO", "SacnbPpo")
    answer = sacnb.diagnose(make_run(tmp_path / "run", {"My Agent": {"trainer_type": "sacnb_ppo"}}, times)).answer
    assert "already" in answer[1]
    assert "trainer_type" not in answer[2]
    assert promise in answer[1] if promise else "would take" not in answer[1]


def test_a_guessed_device_is_called_a_guess(tmp_path):
    guessed, stated = (
        read_run(make_run(tmp_path / name, times=timers(pytorch_version="2.2.2+cu121"), **own))
        for name, own in (("a", {}), ("b", GPU))
    )
    assert "a guess" in guessed.device_sentence
    assert stated.device_sentence == "The run trained on cuda"


def test_one_update_is_once(tmp_path):
    times = renamed(timers(), '"count": 100,', '"count": 1,')
    assert "updates, once in this run" in " ".join(str(sacnb.diagnose(make_run(tmp_path / "run", times=times))).split())


def test_steps_that_no_checkpoint_confirms_are_withheld(tmp_path):
    run = make_run(
        tmp_path / "run", times=timers(steps=(1_050_000, 1_150_000, 3)), behaviors={"My Agent": {"max_steps": 10**7}}
    )
    found = sacnb.inspect_file(run)
    assert (found["steps"], found["timed_steps"], found["resumed"]) == (1_150_000, None, True)
    assert "cover only the steps since the resume" in found["diagnosis"]["answer"][0]


def test_steps_count_from_the_resume(tmp_path):
    saved = [(-9, 1_040_000), (9, 1_163_000)]
    steps = 123_000
    run = make_run(tmp_path / "run", times=timers(steps=(1_050_000, 1_150_000, 3)))
    checkpoints = [{"creation_time": STARTED + second, "steps": step} for second, step in saved]
    status = json.dumps({"My Agent": {"checkpoints": checkpoints}})
    (run / "run_logs" / "training_status.json").write_text(status, encoding="utf-8")
    found = sacnb.inspect_file(run)
    total = max([1_150_000, *(step for _, step in saved)])
    assert (found["steps"], found["timed_steps"], found["resumed"]) == (total, steps, True)
    part = f"the last {steps:,} of its {total:,} steps"
    assert f"was resumed, and its timers cover only {part}" in found["diagnosis"]["answer"][0]
    assert (
        f"({steps:,} of its {total:,} steps, as it was resumed)"
        in sacnb.compare_runs(run, make_run(tmp_path / "whole")).headline
    )


@pytest.mark.parametrize(
    "told",
    [
        {"checkpoint_settings": {"resume": True, "inference": True}},
        {"times": timers(command_line_arguments="mlagents-learn --resume --inference")},
    ],
)
def test_inference_is_not_diagnosed_as_training(tmp_path, told):
    diagnosis = sacnb.diagnose(make_run(tmp_path / "run", **told))
    assert "--inference" in diagnosis.answer[0]
    assert not diagnosis.advice
    assert not diagnosis.most_saved_seconds


def test_a_run_that_never_connected_says_so(tmp_path, capsys):
    waited = timer(61, TrainerController__start_learning=timer(60, TrainerController___reset_env=timer(60)))
    run = make_run(tmp_path / "run", {"My Agent": None}, waited)
    answer = sacnb.diagnose(run).answer
    assert "Unity never connected" in answer[0]
    assert "press Play" in answer[2]
    assert main(["bench", str(run)]) == main(["compare", str(run), str(run)]) == 2
    assert all("Unity never connected" in line for line in capsys.readouterr().err.splitlines())


@pytest.mark.parametrize(("play", "is_explained"), [(30, False), (1, True)])
def test_a_best_case_below_the_wait_for_unity_is_explained(tmp_path, play, is_explained):
    text = str(sacnb.diagnose(make_run(tmp_path / "run", times=timers(play=play))))
    assert ("holds a pipe" in text) == is_explained
    assert "--num-envs" in text


def summaries(count):
    """A thousand steps every ten seconds."""
    return [(1000 * number, 10 * number, {}) for number in range(1, count + 1)]


@pytest.mark.parametrize(
    ("host", "silence", "said"),
    [
        ("here", 0, "It is still going. It has about 80 minutes left"),
        ("elsewhere", 20, "do not tell whether it is still going. If so, it has about 80 minutes left"),
        ("elsewhere", 3600, "overdue, so it is paused or was killed"),
    ],
)
def test_a_run_without_timers_gives_its_pace_and_the_time_left(tmp_path, capsys, monkeypatch, host, silence, said):
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    monkeypatch.setattr("psutil.Process.create_time", lambda process: 0)
    run = make_run(tmp_path / "run")
    (run / "run_logs" / "timers.json").unlink()
    write_events(run, summaries(20), began=int(time.time()) - 200 - silence, host=host, process=os.getpid())
    progress = sacnb.inspect_file(run)["progress"]["My Agent"]
    assert (progress["step"], progress["steps_per_second"], progress["seconds_left"]) == (20_000, 100, 4800)
    assert progress["is_going"] is (True if host == "here" else None)
    assert said in sacnb.ProjectPanel(run=run).answer.value
    assert main(["inspect", str(run)]) == 0
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "step 20,000 of 500,000, lately at 100 steps per second" in first_line
    assert said in first_line


def test_only_training_since_the_timers_counts_as_progress(tmp_path):
    run = make_run(tmp_path / "run", times=timers(end_time_seconds=str(STARTED + 1000)))
    write_events(run, summaries(20))
    assert "progress" not in sacnb.inspect_file(run)
    write_events(run, summaries(1), began=STARTED + 5000)
    assert "needs a second summary" in sacnb.inspect_file(run)["progress"]["My Agent"]["sentence"]


@pytest.mark.parametrize("unity", [20, 140, 180, 400])
@pytest.mark.parametrize("trainer", ["ppo", "poca"])
def test_the_next_step_never_contradicts_the_advice(tmp_path, unity, trainer):
    times = renamed(timers(unity=unity), "PPO", trainer.upper())
    text = str(sacnb.diagnose(make_run(tmp_path / "run", {"My Agent": {"trainer_type": trainer}}, times)))
    text = " ".join(text.split())
    assert not ("nothing is left" in text and "More environments would help" in text)
    assert not ("--num-envs" in text and "would hardly help" in text)
