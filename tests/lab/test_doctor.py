"""`sacnb doctor`: made-up installations here, and real runs of it in ML-Agents' environment."""

import socket

import mlagents_learn
import pytest
import yaml

from sacnb.lab import doctor
from sacnb.lab.cli import main
from sacnb.unity.sockets import free_port

SOUND = {"mlagents": "1.1.0", "protobuf": "3.20.3"}


@pytest.mark.parametrize(
    ("versions", "failure", "cause", "mend"),
    [
        ({}, None, "ML-Agents is not installed", "pip install mlagents==1.1.0"),
        (SOUND | {"mlagents": "0.30.0"}, None, "This is ML-Agents 0.30.0", "pip install mlagents==1.1.0"),
        (SOUND | {"protobuf": "5.29.1"}, None, "protobuf 5.29.1", "pip install protobuf==3.20.3"),
        (SOUND, "No module named 'pkg_resources'", "pkg_resources", 'pip install "setuptools<80"'),
    ],
)
def test_each_problem_comes_with_its_command(monkeypatch, capsys, versions, failure, cause, mend):
    def fail(name):
        raise ModuleNotFoundError(failure)

    monkeypatch.setattr(doctor, "installed_versions", lambda *packages: versions)
    monkeypatch.setattr(doctor, "import_module", fail)
    assert main(["doctor"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "would not train" in printed
    assert cause in printed
    assert mend in printed


def test_a_plugin_without_its_entry_points_is_named(monkeypatch):
    monkeypatch.setattr(doctor, "installed_versions", lambda *packages: SOUND)
    monkeypatch.setattr(doctor.metadata, "entry_points", lambda **selection: [])
    assert "not registered" in doctor.doctor().problems[0]


def test_a_missing_config_is_bad_input(capsys):
    assert main(["doctor", "gone.yaml"]) == 2
    assert "gone.yaml" in capsys.readouterr().err


def check(folder, behaviors, status, port=None):
    players = {"env_path": "game", "base_port": port or free_port()}
    (folder / "c.yaml").write_text(yaml.safe_dump({"behaviors": behaviors, "env_settings": players}), encoding="utf-8")
    words = mlagents_learn.mlagents_python(), "-m", "sacnb", "doctor", "c.yaml"
    return " ".join(mlagents_learn.run(*words, cwd=folder, status=status).stdout.split())


@pytest.mark.slow
@mlagents_learn.MARKS[1]
def test_it_says_what_each_behaviour_would_get(tmp_path):
    scripted = {"trainer_type": "sacnb", "hyperparameters": {"optimizations": "jit_script", "loop": "in_order"}}
    printed = check(tmp_path, {"A": {"trainer_type": "sacnb_ppo"}, "B": scripted, "C": {"trainer_type": "poca"}}, 0)
    assert "can train here" in printed
    assert "B in_order cpu jit_script C in_order cpu stock" in printed
    assert "native" in printed
    assert "protobuf 3.20.3" in printed


@pytest.mark.slow
@mlagents_learn.MARKS[1]
def test_it_finds_what_would_spoil_a_run(tmp_path):
    unfit = {"trainer_type": "sacnb_ppo", "hyperparameters": {"optimizations": "batched_soft_update"}}
    with socket.create_server(("127.0.0.1", port := free_port())):
        printed = check(tmp_path, {"A": unfit}, 1, port)
    assert f"Port {port} is taken" in printed
    assert "A would get the stock update: batched_soft_update cannot run" in printed
    assert "No behaviour uses the plugin" in check(tmp_path, {"A": {"trainer_type": "ppo"}}, 1)
    misspelt = {"trainer_type": "sacnb", "hyperparameters": {"optimizations": "fsat"}}
    assert "did you mean 'fast'" in check(tmp_path, {"A": misspelt}, 1)


@pytest.mark.slow
@mlagents_learn.MARKS[1]
@pytest.mark.parametrize(("exact", "status", "said"), [(True, 1, "weights differ"), (False, 0, "(changes the maths)")])
def test_it_runs_the_check(tmp_path, exact, status, said):
    idea = f"sacnb.optimization(name='idea', exact={exact})(lambda plan: plan.replace(soft_update=lambda *_: None))"
    (tmp_path / "idea.py").write_text(f"import sacnb\n{idea}\n", encoding="utf-8")
    hyperparameters = {"optimizations": "idea", "imports": ["idea.py"]}
    assert said in check(tmp_path, {"A": {"trainer_type": "sacnb", "hyperparameters": hyperparameters}}, status)
