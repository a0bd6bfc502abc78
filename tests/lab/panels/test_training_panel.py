"""The training panel, on the real loop."""

import shutil

import pytest
from made_up import until
from places import FORMATS

import sacnb
from sacnb.lab.report import as_text
from sacnb.lab.training.ball import ball_workload
from sacnb.unity.sockets import free_port


@pytest.fixture
def panel(tmp_path):
    made = sacnb.TrainingPanel("baseline", 60, 1, ball_workload().resized(hidden_units=8), results=tmp_path)
    yield made
    made.stop()
    made.wait()


@pytest.mark.parametrize(("variant", "reason"), [("compact_images", "no images"), ("slack", "failed the check")])
def test_a_bad_variant_is_refused_before_the_baseline_trains(panel, tmp_path, catalogue, variant, reason):
    @sacnb.optimization("Skip the soft update.")
    def slack(plan):
        return plan.replace(soft_update=lambda targets, sources, tau: None)

    panel.variant.value = variant
    assert panel.run().wait() is None
    assert reason in panel.error
    assert not list(tmp_path.rglob("checkpoint.pt"))


def test_resume_goes_on_from_a_stop(panel):
    panel.steps.value = 12
    (run,) = panel.run().wait()
    assert not run.episodes
    assert "no episode yet" in panel.reading.value
    assert "nan" not in panel.reading.value
    assert panel.resume_button.disabled

    panel.steps.value = 10**6
    assert "Out of date" in panel.message.value
    assert not panel.resume_button.disabled
    panel.resume_button.click()
    until(lambda: panel.outcome[0].steps > run.steps)
    panel.stop()
    (stopped,) = panel.wait()
    panel.steps.value = stopped.steps + 500
    (resumed,) = panel.resume().wait()
    assert resumed.steps >= panel.steps.value
    assert resumed.checkpoint == run.checkpoint
    assert resumed.episodes[: len(stopped.episodes)] == stopped.episodes
    assert not panel.state.mark


def test_a_failure_keeps_the_curves_so_far_and_run_asks_before_it_drops_them(panel):
    panel.seeds.value = 2
    panel.steps.value = 400
    panel.environments[panel.task.value] = lambda seed: 1 / 0 if seed else sacnb.BallBalance()
    (first,) = panel.run().wait()
    assert "ZeroDivisionError" in panel.message.value
    assert "Incomplete" in panel.message.value
    assert first.steps >= 400
    assert panel.pictures.children
    assert not panel.resume_button.disabled

    folder = panel.saved
    panel.run_button.click()
    assert not panel.running
    assert panel.question.layout.display is None
    assert panel.saved == folder
    panel.start_over_button.click()
    panel.wait()
    assert panel.saved != folder
    assert panel.question.layout.display == "none"


def test_ppo_has_a_control_and_its_lines_and_only_saved_checkpoints_are_named(tmp_path):
    panel = sacnb.TrainingPanel("baseline", 15, 1, results=tmp_path)
    panel.algorithm.value = "ppo"
    (run,) = panel.run().wait()
    assert run.steps >= panel.steps.value == 60
    assert "PPO" in run.description
    assert "trainer_type: sacnb_ppo" in panel.footnotes.value
    assert f"Checkpoint: {run.checkpoint}" in panel.footnotes.value
    run.checkpoint.unlink()
    assert "Checkpoint" not in as_text(panel.outcome.report().details)


def test_it_says_to_press_play_and_can_be_stopped_there(tmp_path):
    editor = {"editor": lambda seed: sacnb.UnityLink(port=free_port())}
    panel = sacnb.TrainingPanel(environments=editor, results=tmp_path).run()
    until(lambda: "Each run needs its own press" in panel.message.value)
    assert 'class="prompt">Press Play in the Unity Editor<' in panel.message.value
    panel.stop()
    assert panel.wait() is None
    assert "Stopped" in panel.status.value
    assert "Play" not in panel.message.value
    assert panel.error is None


def test_a_new_panel_offers_to_resume_what_is_on_disk(panel, tmp_path):
    panel.steps.value = 600
    (first,) = panel.run().wait()
    workload = ball_workload().resized(hidden_units=8)
    again = sacnb.TrainingPanel("baseline", 900, 1, workload, results=tmp_path)
    again.press_run()
    assert not again.running
    assert again.question.layout.display is None
    assert again.outcome == [first]
    (resumed,) = again.resume().wait()
    assert resumed.episodes[: len(first.episodes)] == first.episodes
    assert resumed.checkpoint == first.checkpoint
    assert sacnb.TrainingPanel("baseline", 900, 1, workload.resized(hidden_units=9), results=tmp_path).saved is None

    (again.saved / "curves.json").write_text("[{", encoding="utf-8")
    again.steps.value = resumed.steps + 24
    assert again.resume().wait()[0].updates < resumed.updates - first.updates
    continued = sacnb.train(
        sacnb.BallBalance(), workload, "baseline", steps=1, checkpoint=first.checkpoint, resume=True
    )
    assert continued.steps > resumed.steps


def test_a_finished_run_is_shown_and_not_trained_again_and_any_saved_run_can_be_picked(tmp_path):
    panel = sacnb.TrainingPanel("baseline", 24, 1, results=tmp_path)
    folders, curves = [], []
    for task, algorithm in [("ball, discrete", "ppo"), ("ball, continuous", "sac"), ("ball, continuous", "sac")]:
        panel.task.value, panel.algorithm.value = task, algorithm
        curves.append(panel.run().wait())
        folders.append(panel.saved)

    again = sacnb.TrainingPanel("baseline", 24, 1, results=tmp_path)
    again.press_run()
    assert not again.running
    assert again.outcome == curves[2]
    assert "has reached these steps" in again.question_text.value
    assert {folder for _, folder in again.saved_runs.options} == set(folders) == set(tmp_path.iterdir())
    for index, algorithm in [(1, "sac"), (0, "ppo")]:
        again.saved_runs.value = folders[index]
        assert (again.outcome, again.algorithm.value, again.state.mark) == (curves[index], algorithm, "")
        again.steps.value += 60
        (resumed,) = again.resume().wait()
        assert resumed.checkpoint == curves[index][0].checkpoint
        assert resumed.steps > curves[index][0].steps


def test_a_run_that_release_4_saved_is_found_and_shown(tmp_path):
    folder = tmp_path / "training-f1d6bbff-20260101-120000"
    (folder / "baseline-0" / "Ball").mkdir(parents=True)
    shutil.copy(FORMATS / "ppo-checkpoint-1.pt", folder / "baseline-0" / "Ball" / "checkpoint.pt")
    shutil.copy(FORMATS / "curves-1.json", folder / "curves.json")
    panel = sacnb.TrainingPanel("fast", 60, 1, results=tmp_path)
    assert panel.saved_runs.options == (("ball, continuous; PPO; baseline; started 2026-01-01 12:00:00", folder),)
    panel.saved_runs.value = folder
    (run,) = panel.outcome
    assert (run.variant, run.steps >= 240, "PPO" in run.description) == ("baseline", True, True)
