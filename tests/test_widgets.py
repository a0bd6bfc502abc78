"""The dashboard's behaviour without a browser. The runner is replaced, so these are quick."""

import threading
from datetime import datetime

import pytest
from demos import demo_bytes, raw, step

import sacnb
from sacnb.optimizations.base import CATALOGUE
from sacnb.view import playground


@pytest.fixture
def board(tmp_path, monkeypatch, result):
    def bench(workload, names, monitor, **options):
        made.calls.append((workload, names))
        made.gate.wait(10)
        monitor.report(0.5, "half", result)
        return result

    monkeypatch.setattr(playground, "bench", bench)
    made = sacnb.Playground(folder=tmp_path)
    made.calls, made.gate = [], threading.Event()
    made.gate.set()
    return made


def tick(board, name, value=True):
    board.optimizations.toggles[name].box.value = value


def test_every_optimization_has_a_control(board):
    assert {*board.optimizations.toggles, *board.optimizations.settings} == set(CATALOGUE)


def test_ticking_and_running_adds_variants_and_they_can_be_removed(board, tmp_path):
    board.workload_controls.sizes["batch_size"].value = 32
    for name in ("fast", "fork"):
        tick(board, name)
        board.run().wait()
        tick(board, name, False)
    assert [names for _, names in board.calls] == [["fast"], ["fast", "fork"]] and board.calls[0][0].batch_size == 32
    picture = board.pictures.children[0].value
    board.variants.children[-1].click()
    assert (
        board.variants.names == ["fast"]
        and "fork" not in board.reading.value
        and board.pictures.children[0].value != picture
    )
    board.export_button.click()
    assert 'download="overview.pdf"' in board.downloads.value and "sacnb.bench(" in board.downloads.value
    assert list(tmp_path.glob("*/results.csv"))


def test_a_refusal_stands_beside_its_checkbox(board):
    tick(board, "jit_trace")
    script = board.optimizations.toggles["jit_script"]
    assert script.box.disabled and "only one of them" in script.note.value
    tick(board, "compact_images")
    board.run()
    assert "no images" in board.error and not board.calls
    board.workload_controls.picker.value = "GridWorld"
    assert "no images" not in board.optimizations.toggles["compact_images"].note.value


def test_one_job_at_a_time_and_stop(board):
    board.gate.clear()
    board.run()
    assert board.running and board.run_button.disabled and not board.stop_button.disabled
    assert "Another experiment" in sacnb.Playground().run().error
    board.stop_button.click()
    board.gate.set()
    board.wait()
    assert "Stopped" in board.status.value and not board.run_button.disabled


def test_errors_appear_in_the_dashboard(board, monkeypatch):
    board.workload_controls.sizes["batch_size"].value = 0
    assert "batch_size must be" in board.run().message.value
    board.workload_controls.sizes["batch_size"].value = 8
    monkeypatch.setattr(playground, "bench", lambda *given, **options: {}["<b>"])
    board.run().wait()
    assert "KeyError" in board.message.value and "<b>" not in board.message.value


def test_typed_shapes_outlast_a_change_of_files():
    controls = sacnb.WorkloadControls(config=sacnb.example_folder() / "sac.yaml")
    controls.sizes["observations"].value, controls.sizes["continuous"].value = "243", 39
    controls.paths["run"].value = str(sacnb.example_folder() / "run" / "run_logs" / "timers.json")
    assert (controls.workload.observations, controls.workload.continuous) == (((243,),), 39)


def test_an_upload_becomes_the_workload():
    controls = sacnb.WorkloadControls(run=sacnb.example_folder() / "run")
    content = demo_bytes([step([raw([n, 1, 2])], discrete=[1]) for n in range(5)], branches=[4])
    upload = {
        "name": "..\\made.demo",
        "type": "",
        "size": len(content),
        "content": memoryview(content),
        "last_modified": datetime.now(),
    }
    controls.upload.value = (upload,)
    assert controls.path("run") is None
    assert (controls.workload.observations, controls.workload.branches, controls.workload.replay_rows) == (
        ((3,),),
        (4,),
        4,
    )
