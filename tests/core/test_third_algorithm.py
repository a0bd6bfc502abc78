"""An algorithm from outside the package gets all that SAC and PPO get, but for native and the plugin."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reinforce
from reinforce import ReinforceDescription
from tasks import BEST_RETURN

import sacnb
from sacnb.core.description import DESCRIPTIONS
from sacnb.core.settings import Setting


@pytest.fixture
def workload():
    sacnb.register_algorithm(ReinforceDescription())
    quick = {"learning_rate": 3e-3, "batch_size": 512, "buffer_size": 1024, "hidden_units": 32}
    yield sacnb.load_workload("3DBall", trainer_type="reinforce", **quick)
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
    assert sacnb.Workload(**changed.settings()) == changed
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
    speedups = sacnb.plot_overview(result).charts[0].axes
    assert [label.get_text() for label in speedups.get_yticklabels()] == ["jit_script"]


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


def test_an_algorithm_may_use_another_ones_names_with_its_own_bounds(workload):
    class Rival(ReinforceDescription):
        name = "rival"
        settings = {"beta": Setting(float, 0.5, 1), "tau": Setting(int, 2)}
        defaults = {"beta": 0.9, "tau": 3}

    sacnb.register_algorithm(Rival())
    try:
        assert sacnb.load_workload("3DBall").tau == 0.005
        assert sacnb.load_workload("3DBall", trainer_type="ppo").beta == 0.001
        assert sacnb.load_workload("3DBall").resized(trainer_type="rival").more_settings == Rival.defaults
    finally:
        del DESCRIPTIONS["rival"]


@pytest.mark.slow
def test_the_command_line_takes_an_imported_algorithm(tmp_path):
    source = Path(reinforce.__file__).read_text(encoding="utf-8")
    (tmp_path / "a.py").write_text(f"{source}\nsacnb.register_algorithm(ReinforceDescription())", encoding="utf-8")
    words = "bench --import a.py --trainer-type reinforce --with tensor_replay --rounds 3 --seconds 0.01"
    printed = subprocess.check_output([sys.executable, "-m", "sacnb", *words.split()], cwd=tmp_path, encoding="utf-8")
    assert "3DBall with REINFORCE" in printed
    assert "failed" not in printed
