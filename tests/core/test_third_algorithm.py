"""An algorithm from outside the package gets all that SAC and PPO get, but for native and the plugin."""

import numpy as np
import pytest
from reinforce import ReinforceDescription
from tasks import BEST_RETURN

import sacnb
from sacnb.core.workload import DESCRIPTIONS
from sacnb.lab.training.ball import ball_workload


@pytest.fixture
def workload():
    sacnb.register_algorithm(ReinforceDescription())
    yield ball_workload("reinforce")
    del DESCRIPTIONS["reinforce"]


def test_it_is_built_and_checked(workload, catalogue):
    learner = sacnb.build(workload, "jit_script")
    assert "Losses/Policy Loss" in learner.step()
    assert "policy" in learner.graphs()
    assert sacnb.verify(workload, "fast")
    assert "no kernels for REINFORCE" in sacnb.why_not(workload, "native")
    sacnb.optimization("Wrong.", name="idle")(lambda plan: plan.replace(descend=lambda *arguments: None))
    assert not sacnb.verify(workload, "idle")


def test_its_setting_has_a_default_is_checked_and_belongs_to_it_alone(workload, tiny):
    assert workload.setting("discount") == 0.95
    changed = workload.resized(discount=0)
    assert changed.setting("discount") == changed.resized(batch_size=8).settings()["discount"] == 0
    assert sacnb.Workload.of(**changed.settings()) == changed
    assert workload.setting("batch_size") == workload.batch_size
    with pytest.raises(sacnb.InputError, match="discount must be a number from 0 to 1"):
        workload.resized(discount=2)
    with pytest.raises(sacnb.InputError, match="discount is a setting of REINFORCE"):
        tiny.resized(discount=0.9)
    with pytest.raises(KeyError):
        changed.resized(trainer_type="ppo").setting("discount")


@pytest.mark.slow
def test_it_is_timed_and_its_result_is_read_again(workload, tmp_path):
    result = sacnb.bench(workload.resized(discount=0.9), ["jit_script"], rounds=3)
    assert [(variant.name, variant.failed) for variant in result.variants] == [
        ("baseline", False),
        ("jit_script", False),
    ]
    result.save(tmp_path / "result.json")
    assert str(sacnb.load_result(tmp_path / "result.json")) == str(result)
    assert "REINFORCE" in str(result)
    assert sacnb.plot_overview(result)


def test_it_learns_the_ball_task(workload):
    training = sacnb.train(sacnb.BallBalance(), workload, steps=80_000)
    at_first = np.mean([total for *_, total in training.episodes[:24]])
    assert at_first < 3
    assert training.recent_return() > BEST_RETURN / 2


def test_a_newcomers_mistakes_are_named(workload, monkeypatch):
    with pytest.raises(sacnb.InputError, match="takes an instance"):
        sacnb.register_algorithm(ReinforceDescription)
    monkeypatch.setattr("reinforce.OnlyAnActor.sections", lambda networks: {})
    with pytest.raises(sacnb.InputError, match="actor is in none of the sections"):
        sacnb.build(workload)
