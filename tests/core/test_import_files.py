"""An optimization of the user's own, taken from a file."""

import re
import sys

import pytest

import sacnb
from sacnb.lab.cli import main

MINE = """
from pathlib import Path
import sacnb
from my_helper import blend

Path(__file__).with_name("ran").touch()

@sacnb.optimization("Blend with one lerp (größer).")
def my_blend(plan):
    def soft_update(targets, sources, tau):
        blend(targets, sources, tau)
    return plan.replace(soft_update=soft_update)
"""
HELPER = "def blend(targets, sources, tau):\n    for a, b in zip(targets, sources):\n        a.lerp_(b, tau)\n"
CONFIG = "behaviors:\n  Ball:\n    trainer_type: sacnb\n    hyperparameters:\n      imports: [mine.py]\n"


@pytest.fixture
def folder(tmp_path, catalogue, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(MINE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "my_helper.py").write_text(HELPER, encoding="utf-8")
    (tmp_path / "sac.yaml").write_text(CONFIG, encoding="utf-8")
    return tmp_path


def test_it_is_listed(folder, capsys):
    assert main(["list", "--import", str(folder / "mine.py")]) == 0
    assert "(größer)" in capsys.readouterr().out


@pytest.mark.slow
def test_it_is_timed_in_a_worker(folder):
    words = ["--with", "fast+my_blend", "--rounds", "3", "--seconds", "0.05", "--import", str(folder / "mine.py")]
    assert main(["bench", *words, "--out", str(folder / "r.json")]) == 0
    result = sacnb.load_result(folder / "r.json")
    assert result.variants[1].equivalent
    assert "my_blend" in result.variants[1].parts


def test_the_lines_to_paste_say_where_it_comes_from(folder, result):
    from sacnb.lab.timing.advice import plugin_lines

    result.variants[1].name = "fast+my_blend"
    assert "imports: [my_optimizations.py]  # save the code of my_blend there" in plugin_lines(result)
    main(["list", "--import", str(folder / "mine.py")])
    assert plugin_lines(result).endswith('mine.py"]')


def test_only_training_runs_a_configs_imports(folder):
    config = str(folder / "sac.yaml")
    assert main(["inspect", config]) == 0
    assert not sacnb.load_workload("3DBall", config=config).notes
    assert not (folder / "ran").exists()
    assert main(["train", "--config", config, "--with", "my_blend", "--steps", "30", "--results-dir", str(folder)]) == 0
    assert (folder / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.py", None, "absent.py: "),
        ("cell.ipynb", "{}", "only a .py file"),
        ("broken.py", "x = (", "SyntaxError.*line 1"),
        ("raising.py", "\nsacnb.optimization", "it failed: NameError.*line 2 of .*raising.py"),
    ],
)
def test_a_file_that_cannot_be_imported_is_named(folder, capsys, name, content, cause):
    if content:
        (folder / name).write_text(content, encoding="utf-8")
    assert main(["list", "--import", str(folder / name)]) == 2
    assert re.search(cause, capsys.readouterr().err)
