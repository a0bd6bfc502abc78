"""Choosing a workload in a panel: typed sizes, paths and uploads."""

import shutil
from pathlib import Path

import pytest
from demos import demo_bytes, raw, step
from runs import make_run

import sacnb
from sacnb.lab.panels import upload as stored

EXAMPLE = sacnb.example_folder()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recording(name, steps=5):
    content = demo_bytes([step([raw([n, 1, 2])], discrete=[1]) for n in range(steps)], branches=[4])
    return {"name": name, "content": content}


def test_typed_sizes_outlast_another_run_file_and_end_with_their_source():
    controls = sacnb.WorkloadControls(config=EXAMPLE / "sac.yaml")
    controls.sizes["observations"].value = "243"
    controls.sizes["batch_size"].value = 48
    controls.paths["run"].value = str(EXAMPLE / "run" / "run_logs" / "timers.json")
    assert (controls.workload.observations, controls.workload.batch_size) == (((243,),), 48)
    controls.paths["demo"].value = str(EXAMPLE / "Ball.demo")
    assert (controls.workload.observations, controls.workload.batch_size) == (((8,),), 48)
    controls.picker.value = "PushBlock"
    assert controls.workload == sacnb.load_workload("PushBlock")


def test_a_config_that_is_saved_again_is_read_again():
    config = Path(shutil.copy(EXAMPLE / "sac.yaml", "mine.yaml"))
    controls = sacnb.WorkloadControls(config='"mine.yaml"')
    before = controls.identity
    config.write_text("behaviors:\n  A:\n    trainer_type: sac\n    hyperparameters: {batch_size: 7}", encoding="utf-8")
    assert controls.identity != before
    assert controls.workload.batch_size == 7
    assert f"A relative path starts from {Path.cwd()}" in controls.upload_note.value


def test_uploaded_recordings_are_joined_and_replace_the_example():
    controls = sacnb.WorkloadControls(run=EXAMPLE / "run")
    controls.upload.value = (recording("..\\..\\first.demo"), recording("second.DEMO", 8))
    workload = controls.workload
    assert (workload.observations, workload.branches, workload.replay_rows) == (((3,),), (4,), 4 + 7)
    assert controls.path("run") is None
    assert Path(controls.path("demo")).parent == stored.FOLDER


def test_the_same_upload_gets_the_same_path():
    paths = [stored.store([recording("a.demo", steps)]) for steps in (5, 6, 5)]
    assert paths[0] == paths[2] != paths[1]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ([{"name": "a.demo", "size": 2**31}], "past the limit of 1,024 MB: type the path"),
        ([{"name": "a.yaml", "size": 1}, {"name": "b.yml", "size": 1}], "would each be the config"),
        ([{"name": "a.exe", "size": 1}], "upload a .yaml"),
    ],
)
def test_an_upload_is_refused_with_its_reason_before_any_of_it_is_sent(files, reason, monkeypatch):
    controls = sacnb.WorkloadControls(config=EXAMPLE / "sac.yaml")
    replies = []
    monkeypatch.setattr(controls.upload, "send", replies.append)
    controls.upload._handle_custom_msg({"step": "begin", "files": files}, [])
    assert replies == [{"accepted": False}]
    assert reason in controls.upload_note.value


def test_the_algorithm_is_picked_for_a_preset_and_follows_a_config():
    controls = sacnb.WorkloadControls("3DBall")
    controls.algorithm.value = "ppo"
    assert controls.workload == sacnb.load_workload("3DBall", trainer_type="ppo")
    controls.picker.value = "Hallway"
    assert (controls.workload.trainer_type, controls.sizes["batch_size"].value) == ("ppo", 128)
    controls.paths["config"].value = str(sacnb.example_folder() / "sac.yaml")
    controls.picker.value = "your own files"
    assert controls.algorithm.disabled
    assert controls.algorithm.value == controls.workload.trainer_type == "sac"


def test_a_zipped_run_keeps_its_name_and_replaces_the_other_files(tmp_path):
    run = make_run(tmp_path / "somewhere")
    archive = Path(shutil.make_archive(str(tmp_path / "packed"), "zip", run))
    panel = sacnb.ProjectPanel(
        config=shutil.copy(EXAMPLE / "sac.yaml", "."), demo=shutil.copy(EXAMPLE / "Ball.demo", ".")
    )
    controls = panel.workload_controls
    controls.upload.value = ({"name": "Tuesday run.zip", "content": archive.read_bytes()},)
    assert not controls.path("config")
    assert not controls.path("demo")
    assert controls.workload.name == "My Agent"
    assert "the place of the earlier config and demo" in controls.upload_note.value
    assert "Tuesday run took 17 minutes" in panel.answer.value


def test_an_unknown_keyword_is_refused():
    with pytest.raises(sacnb.InputError, match="no option 'batch_size'"):
        sacnb.WorkloadControls("3DBall", batch_size=64)
    with pytest.raises(sacnb.InputError, match="did you mean 'rounds'"):
        sacnb.Playground(round=5)


def test_an_upload_that_cannot_be_stored_is_refused_with_its_reason(monkeypatch):
    controls = sacnb.WorkloadControls(config=EXAMPLE / "sac.yaml")
    monkeypatch.setattr(controls.upload, "send", lambda reply: None)
    for _ in range(2):
        controls.upload._handle_custom_msg({"step": "begin", "files": [{"name": "a.zip", "size": 3}]}, [])
        controls.upload._handle_custom_msg({"step": "piece", "index": 0}, [b"bad"])
        controls.upload._handle_custom_msg({"step": "end"}, [])
        assert "Not uploaded: a.zip: File is not a zip file" in controls.upload_note.value
    assert controls.path("run") is None


def test_a_size_typed_for_one_run_does_not_carry_over_to_the_next(tmp_path):
    controls = sacnb.WorkloadControls(run=make_run(tmp_path / "a"))
    controls.sizes["batch_size"].value = 48
    controls.paths["run"].value = str(make_run(tmp_path / "b"))
    assert controls.workload.batch_size == 16


def test_a_typed_size_outlasts_a_change_of_algorithm():
    controls = sacnb.WorkloadControls("Walker")
    controls.sizes["batch_size"].value = 48
    controls.algorithm.value = "ppo"
    assert controls.workload == sacnb.load_workload("Walker", trainer_type="ppo", batch_size=48)
