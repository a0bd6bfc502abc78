"""The training panel, on the real loop."""

import pytest
from made_up import until

import sacnb
from sacnb.link.port import free_port
from sacnb.training.ball import ball_workload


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
    assert panel.run().wait() is None and reason in panel.error
    assert not list(tmp_path.rglob("checkpoint.pt"))


def test_resume_goes_on_from_a_stop_and_a_failure_clears_the_table(panel):
    panel.steps.value = 12
    (run,) = panel.run().wait()
    assert not run.episodes and "no episode yet" in panel.reading.value and "nan" not in panel.reading.value
    assert panel.resume_button.disabled

    panel.steps.value = 10**6
    assert "Out of date" in panel.message.value and not panel.resume_button.disabled
    panel.resume_button.click()
    until(lambda: panel.outcome[0].steps > run.steps)
    panel.stop()
    (stopped,) = panel.wait()
    panel.steps.value = stopped.steps + 500
    (resumed,) = panel.resume().wait()
    assert resumed.steps >= panel.steps.value and resumed.checkpoint == run.checkpoint
    assert resumed.episodes[: len(stopped.episodes)] == stopped.episodes and not panel.state.mark

    panel.environments[panel.task.value] = lambda seed: 1 / 0
    panel.run().wait()
    assert "ZeroDivisionError" in panel.message.value and not panel.reading.value and not panel.pictures.children


def test_it_says_to_press_play_and_can_be_stopped_there(tmp_path):
    editor = {"editor": lambda seed: sacnb.UnityLink(port=free_port())}
    panel = sacnb.TrainingPanel(environments=editor, results=tmp_path).run()
    until(lambda: "press Play" in panel.status.value)
    panel.stop()
    assert panel.wait() is None and "Stopped" in panel.status.value and panel.error is None
