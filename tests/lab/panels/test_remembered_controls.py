"""A cell's controls come back as the user left them."""

import shutil
from itertools import count
from pathlib import Path

import pytest

import sacnb
from sacnb.lab.panels import kernel, kernel as memory

PANELS = {
    "playground": (sacnb.Playground, {"Workload": "Walker", "batch": 64, "fork": True, "rounds": 5}),
    "sweep": (
        lambda: sacnb.SweepPanel("3DBall", ["fast"], {"batch_size": [8]}),
        {"batch_size": "8, 99", "variants": "fork"},
    ),
    "training": (sacnb.TrainingPanel, {"algorithm": "ppo", "steps": 16_000, "seeds": 1}),
    "loop": (sacnb.LoopPanel, {"algorithm": "sac", "players": "2, 3", "fast": False, "in_order loop": False}),
    "comparison": (sacnb.ComparePanel, {"first run": "a", "second run": "b"}),
}


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JPY_SESSION_NAME", "notebooks/mine.ipynb")
    runs = count()

    def run(make, cell="cell-1"):
        running = cell, f"{tmp_path} {next(runs)}"
        monkeypatch.setattr(kernel, "running_cell", lambda: running)
        memory.remember((panel := make()).remembered)
        return panel

    return run


def control(widget, label):
    if getattr(widget, "description", None) == label:
        return widget
    return next(filter(None, (control(child, label) for child in getattr(widget, "children", ()))), None)


@pytest.mark.parametrize("name", PANELS)
def test_every_kind_of_panel_remembers(run_cell, name):
    make, edits = PANELS[name]
    first = run_cell(make)
    untouched = first.state.settings
    for label, value in edits.items():
        control(first, label).value = value
    for _ in range(2):
        again = run_cell(make)
        assert {label: control(again, label).value for label in edits} == edits
        assert again.state.settings == first.state.settings != untouched
    assert run_cell(make, "another cell").state.settings == untouched


def test_the_comparison_and_its_reference_are_remembered(run_cell, runner):
    board = run_cell(sacnb.Playground)
    board.first_button.click()
    board.wait()
    board.reference.value = "fast"
    again = run_cell(sacnb.Playground)
    assert again.variants.names == board.variants.names
    assert again.run().wait().reference == "fast"


def test_a_cell_that_gives_another_value_wins(run_cell):
    control(run_cell(lambda: sacnb.Playground(rounds=6)), "rounds").value = 5
    assert control(run_cell(lambda: sacnb.Playground(rounds=7)), "rounds").value == 7
    assert control(run_cell(lambda: sacnb.Playground(rounds=6)), "rounds").value == 6


def test_editing_one_value_in_the_cell_keeps_the_other_choices(run_cell):
    first = run_cell(lambda: sacnb.TrainingPanel("fast", 16_000, 3))
    first.algorithm.value, first.seeds.value = "ppo", 1
    again = run_cell(lambda: sacnb.TrainingPanel("fast", 90_000, 3))
    assert (again.algorithm.value, again.steps.value, again.seeds.value) == ("ppo", 90_000, 1)

    control(run_cell(lambda: sacnb.LoopPanel(seconds=3), "loop"), "players").value = "2, 3"
    again = run_cell(lambda: sacnb.LoopPanel(seconds=5), "loop")
    assert (again.players.value, again.seconds.value) == ("2, 3", 5)


def test_another_workload_in_the_cell_keeps_the_algorithm_and_drops_the_typed_sizes(run_cell):
    first = run_cell(lambda: sacnb.Playground("3DBall"))
    control(first, "algorithm").value, control(first, "batch").value = "ppo", 48
    again = run_cell(lambda: sacnb.Playground("PushBlock"))
    assert again.workload_controls.workload == sacnb.load_workload("PushBlock", trainer_type="ppo")


def test_sizes_that_were_not_typed_follow_their_file(run_cell):
    config = Path(shutil.copy(sacnb.example_folder() / "sac.yaml", "mine.yaml"))
    board = run_cell(sacnb.Playground)
    control(board, "Workload").value = "your own files"
    control(board, "config").value = "mine.yaml"
    control(board, "width").value = 24
    config.write_text("behaviors:\n  A:\n    trainer_type: sac\n    hyperparameters: {batch_size: 7}", encoding="utf-8")
    workload = run_cell(sacnb.Playground).workload_controls.workload
    assert (workload.batch_size, workload.hidden_units) == (7, 24)


@pytest.mark.parametrize("content", ["", "[1]", '{"cell-1 1": {"given": {}, "chosen": {"workload": 3, "typed": 4}}}'])
def test_a_damaged_file_costs_only_the_choices(run_cell, content):
    memory.FOLDER.mkdir()
    (memory.FOLDER / "mine-controls.json").write_text(content, encoding="utf-8")
    assert run_cell(sacnb.Playground).workload_controls.workload.name == "3DBall"
