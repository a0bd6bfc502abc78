"""What the releases wrote, and the hooks that they offered."""

import json
import shutil
from functools import reduce
from operator import getitem

import pytest
import torch
from places import FORMATS

import sacnb
from sacnb.lab.timing import sweeps


def read(name):
    return json.loads((FORMATS / name).read_text(encoding="utf-8"))


def test_a_result_opens_whole():
    saved = read("result-1.json")
    loaded = sacnb.load_result(FORMATS / "result-1.json")
    again = json.loads(loaded.to_json())
    migrated = {
        "workload": saved["workload"] | {"trainer_type": "sac"},
        "description": "3DBall with SAC: observations 8; actions 2 continuous; batch 64; network 2x64",
    }
    for key, value in (saved | migrated).items():
        assert key == "variants" or again[key] == value
    for old, new in zip(saved["variants"], again["variants"], strict=True):
        assert all(new[key] == value or new[key] == pytest.approx(value) for key, value in old.items())
    assert len(sacnb.plot_speedups([loaded, loaded]).axes[0].get_yticklabels()) == 2 * len(loaded.compared)


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_a_sweep_opens_and_resumes(tiny, tmp_path, monkeypatch, in_a_folder):
    saved = read("sweep-1.json")
    loaded = sacnb.load_sweep(FORMATS / "sweep-1.json")
    for point, result in saved["points"]:
        assert loaded.speedup("tensor_replay", point).estimate == pytest.approx(result["variants"][1]["speedup"])
    blank = sweeps.new_result(tiny, sacnb.Method(rounds=3, seconds=0.001))
    blank.machine = loaded.points[0][1].machine
    blank.versions = loaded.points[0][1].versions | {"sacnb": "9.0"}
    monkeypatch.setattr(sweeps, "new_result", lambda workload, method: blank)  # as on the machine that made it
    path = shutil.copy(FORMATS / "sweep-1.json", tmp_path)
    path = tmp_path if in_a_folder else path
    resumed = sacnb.sweep(tiny, ["tensor_replay"], {"batch_size": [8, 16]}, path=path, rounds=3, seconds=0.001)
    assert resumed.points == loaded.points


@pytest.mark.parametrize("variant", ["baseline", "fast"])
@pytest.mark.parametrize(("trainer_type", "name"), [("sac", "checkpoint-1"), ("ppo", "ppo-checkpoint-1")])
def test_a_checkpoint_opens_whole_and_goes_on_as_it_would_have(tiny, variant, trainer_type, name):
    saved = torch.load(FORMATS / f"{name}.pt", weights_only=True)
    learner = sacnb.build(tiny.resized(trainer_type=trainer_type), variant)
    learner.load_state_dict(saved)
    torch.testing.assert_close(learner.state_dict(), saved, rtol=0, atol=0)
    learner.reseed(3)
    assert learner.step(3) == pytest.approx(read(f"{name}-next-step.json"), rel=1e-5)


def test_a_strategy_for_acting_gets_the_learner(tiny, catalogue):
    calls = []

    def counting(learner):
        inner = sacnb.Plan().acting(learner)
        return lambda *arguments: calls.append(learner.workload.name) or inner(*arguments)

    sacnb.optimization("Counts.", name="counting")(lambda plan: plan.replace(acting=counting))
    sacnb.build(tiny, "counting").act([torch.zeros(2, 5).numpy()])
    assert calls == ["tiny"]


def test_a_result_with_a_diagnosis_and_a_projection_opens_whole():
    saved = read("result-1-projected.json")
    loaded = sacnb.load_result(FORMATS / "result-1-projected.json")
    again = json.loads(loaded.to_json())
    for place, figure in again["retired"].items():  # put them back where they were
        *path, name = (int(key) if key.isdigit() else key for key in place.split("/"))
        reduce(getitem, path, again)[name] = figure
    for part in saved["projection"]["parts"]:
        for name in [name for name, figure in part.items() if not figure and name != "before_seconds"]:
            del part[name]
    for part in ("diagnosis", "projection"):
        assert {key: again[part][key] for key in saved[part]} == saved[part]
    assert [each["probes"] for each in again["variants"]] == [each["probes"] for each in saved["variants"]]
    assert str(loaded).startswith("run took 108 seconds.")
    assert "with fast it would take about 15 seconds (7.4x)" in str(loaded)


def test_a_trial_opens_whole():
    loaded = sacnb.load_trial(FORMATS / "trial-1.json")
    assert loaded.best.label == "fast, 1 environment"
    assert json.loads(loaded.to_json())["points"] == read("trial-1.json")["points"]


@pytest.mark.parametrize("trainer_type", ["sac", "ppo"])
def test_a_checkpoint_of_a_later_mlagents_keeps_its_adam_state(tiny, trainer_type):
    """There the actor has two constants fewer, which come first among Adam's parameters."""
    workload = tiny.resized(trainer_type=trainer_type)
    (trained := sacnb.build(workload)).step()
    later = trained.state_dict()
    del later["Policy"]["is_continuous_int_deprecated"], later["Policy"]["act_size_vector_deprecated"]
    adam = later["Optimizer:policy_optimizer" if trainer_type == "sac" else "Optimizer:value_optimizer"]
    adam["state"] = {number - 2: slot for number, slot in adam["state"].items()}
    del adam["param_groups"][0]["params"][-2:]
    (loaded := sacnb.build(workload, seed=1)).load_state_dict(later)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("trainer_type", "name"), [("sac", "training-2e3d580a"), ("ppo", "training-facab0d0")])
def test_notebook_07_finds_the_runs_that_it_saved(trainer_type, name):
    panel = sacnb.TrainingPanel(trainer_type=trainer_type)
    assert panel._name(panel._subject) == name
