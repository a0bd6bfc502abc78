"""Notebook 02's panel shows, exports and saves one run at a time."""

import random
import shutil
from pathlib import Path

import pytest
from runs import make_run, timers

import sacnb

EXAMPLE = sacnb.example_folder() / "run"


@pytest.fixture
def timed(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = sacnb.ProjectPanel(run=EXAMPLE, rounds=4)
    assert panel.run().wait().projection
    return panel


def screen(panel):
    return "".join(
        part.value for part in (panel.answer, panel.reading, panel.footnotes, panel.workload_controls.summary)
    )


def saved(panel):
    return panel._snapshot._bundle(panel.state)["text/html"]


@pytest.mark.parametrize("name", ["run_logs/training_status.json", "../Ball.demo"])
def test_a_wrong_file_gets_the_answer_of_a_fresh_panel(timed, name):
    timed.workload_controls.paths["run"].value = str(EXAMPLE / name)
    assert screen(timed) == screen(sacnb.ProjectPanel(run=EXAMPLE / name))
    assert name.removeprefix("../") in timed.workload_controls.summary.value
    assert timed.export_button.disabled


@pytest.mark.parametrize("kind", ["folder", "timers", "zip"])
def test_another_run_replaces_the_timing_on_screen_in_the_export_and_in_the_saved_copy(timed, tmp_path, kind):
    before = screen(timed)
    run = make_run(tmp_path / "mine")
    paths = {"folder": run, "timers": run / "run_logs/timers.json", "zip": shutil.make_archive(run, "zip", run)}
    timed.workload_controls.paths["run"].value = str(paths[kind])
    timed.export()
    page = (timed.state.shown.export_folder / "report.html").read_text(encoding="utf-8")
    for text in (screen(timed), saved(timed), page):
        assert "took 17 minutes" in text
        assert "waiting for Unity" in text
        assert "This run took" not in text
    assert not timed.pictures.children
    timed.workload_controls.paths["run"].value = str(EXAMPLE)
    assert screen(timed) == before


def test_a_timing_is_saved_with_its_breakdown_and_its_figures_leave_with_its_variant(timed):
    assert "waiting for Unity" in saved(timed)
    assert "The bottleneck was" in saved(timed)
    assert "tells how far" not in screen(timed)
    assert "within a range of" in timed.answer.value
    timed.variants.remove("fast")
    assert "within a range of" not in screen(timed)


def test_choosing_another_run_stops_the_timing_of_the_first(timed, runner, tmp_path):
    runner.hold_in = "rounds"
    timed.run()
    runner.holding.wait(20)
    assert "waiting for Unity" in timed.footnotes.value
    timed.workload_controls.paths["run"].value = str(make_run(tmp_path / "mine"))
    assert timed.wait() is None
    assert "mine took" in timed.answer.value


def test_a_zip_is_compared_in_a_panel_and_named_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive = shutil.make_archive("mine", "zip", make_run(tmp_path / "run"))
    assert sacnb.ComparePanel(EXAMPLE, archive).run().wait().names == ("run", "mine")
    with pytest.raises(sacnb.InputError, match="unpack it"):
        sacnb.diagnose(archive)


def test_a_zip_that_changed_on_disk_is_read_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = sacnb.ProjectPanel(run=shutil.make_archive("mine", "zip", make_run(tmp_path / "old")))
    shutil.make_archive("mine", "zip", make_run(tmp_path / "new", {"Other": {}}, timers(acting=900)))
    panel.refresh()
    assert panel.workload_controls.workload.name == "Other"
    assert "mine took 27 minutes" in panel.answer.value


@pytest.mark.parametrize("seed", range(3))
def test_under_any_events_the_screen_and_the_export_are_of_the_chosen_run(runner, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sacnb.ProjectPanel, "figures", lambda self, outcome: {})
    monkeypatch.setattr("sacnb.lab.panels.panel.figures_of", lambda outcome: {})
    monkeypatch.setattr("sacnb.lab.panels.panel.exported_files", lambda outcome, *_: {"text": str(outcome).encode()})
    for name in ("results/first", "results/other", "alone"):
        make_run(tmp_path / name)
    shutil.make_archive("packed", "zip", "alone")
    Path("cut.zip").write_bytes(Path("packed.zip").read_bytes()[:200])
    panel = sacnb.ProjectPanel(run="results", rounds=4)
    controls = panel.workload_controls
    draw = random.Random(seed)
    for _ in range(25):
        event = draw.choice(["type", "type", "pick", "run", "stop"])
        if event == "type":
            controls.paths["run"].value = draw.choice(["results", "alone", "packed.zip", "cut.zip", "no.zip", "no", ""])
        elif event == "pick" and controls.runs.options:
            controls.runs.label = draw.choice(["first", "other"])
        elif event in ("run", "stop"):
            runner.hold_in = "set-up" if event == "stop" else None
            if panel.run().running and event == "stop":
                panel.stop()
            panel.wait()
        chosen = {"results": controls.runs.label, "alone": "alone", "packed.zip": "packed"}.get(controls.path("run"))
        panel.export()
        folder = panel.state.shown.export_folder
        for text in (screen(panel), saved(panel), (folder / "text").read_text("utf-8") if folder else ""):
            assert [name for name in ("first", "other", "alone", "packed") if f"{name} took" in text] == [
                chosen
            ] * bool(chosen)
