"""A run's folder is enough, as people really keep it."""

import io
import shutil
import zipfile

import pytest
import torch
from runs import make_run

import sacnb
from sacnb.view.panels import stored

EXAMPLE = sacnb.example_folder() / "run"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shapes(workload):
    return workload.observations, workload.continuous, workload.branches


@pytest.mark.parametrize("model", ["Ball.onnx", "Ball/Ball-48000.onnx"])
def test_the_model_alone_tells_the_shapes(tmp_path, model):
    run = shutil.copytree(EXAMPLE, tmp_path / "my [run] é")
    (run / "Ball" / "checkpoint.pt").unlink()
    (run / "Ball.onnx").rename(run / model)
    (run / "Ball" / "Ball-9.onnx").write_bytes(b"older")
    (run / "Another.onnx").write_bytes(b"left over")
    workload = sacnb.load_workload(run=run)
    assert shapes(workload) == (((8,),), 2, ()) and not workload.notes
    assert list(sacnb.inspect_file(run)["behaviors"]) == ["Ball"]


def test_the_checkpoint_stands_in_for_a_damaged_model(tmp_path):
    run = make_run(tmp_path / "run", {"My Agent": {"init_path": "D:\\gone\\My Agent\\checkpoint.pt"}})
    (run / "My Agent.onnx").write_bytes((EXAMPLE / "Ball.onnx").read_bytes()[:999])
    with pytest.warns(sacnb.SacnbWarning, match="My Agent.onnx: it cannot be read"):
        workload = sacnb.load_workload(run=run)
    assert shapes(workload) == (((5,), (3,)), 2, (3, 2))
    saved = torch.load(run / "My Agent" / "checkpoint.pt", weights_only=True)
    torch.testing.assert_close(sacnb.build(workload).state_dict()["Policy"], saved["Policy"])


@pytest.mark.parametrize(
    ("network", "given", "found"),
    [({"normalize": False}, {}, (((8,),), ())), ({"normalize": True}, {"goals": [1]}, (((5,), (3,)), (1,)))],
)
def test_a_checkpoint_tells_what_it_can(tmp_path, network, given, found):
    sizes = {"observations": [5, 3], "continuous": 1, **given}
    workload = sacnb.load_workload(run=make_run(tmp_path / "run", {"A": {"network_settings": network}}, shapes=sizes))
    assert (workload.observations, workload.goals) == found and not sacnb.build(workload).notes


def test_what_no_file_tells_is_asked_for_by_name(tmp_path):
    run = make_run(tmp_path / "run", shapes={"observations": [[1, 20, 20]], "branches": [4]})
    with pytest.raises(sacnb.InputError, match=r"tells the observations \(such as --observations [^)]*\)\. Give"):
        sacnb.load_workload(run=run)
    assert sacnb.load_workload(run=run, observations=[[1, 20, 20]]).branches == (4,)
    shutil.rmtree(run / "My Agent")
    with pytest.raises(sacnb.InputError, match="the observations .* or the actions"):
        sacnb.load_workload(run=run)


@pytest.mark.parametrize("content", [None, b"cut short"])
def test_a_checkpoint_that_does_not_fit_costs_a_note(tmp_path, content):
    run = shutil.copytree(EXAMPLE, tmp_path / "run")
    other = make_run(tmp_path / "other") / "My Agent" / "checkpoint.pt"
    (run / "Ball" / "checkpoint.pt").write_bytes(content or other.read_bytes())
    assert "starts from new weights" in sacnb.build(sacnb.load_workload(run=run)).notes[0]
    with pytest.raises(sacnb.InputError, match="checkpoint.pt"):
        sacnb.build(sacnb.load_workload(run=run, checkpoint=other))


def test_of_several_behaviours_the_first_trained_one_is_taken(tmp_path):
    run = make_run(tmp_path / "run", {"Of another scene": None, "Striker": {}, "Goalie": {}})
    with pytest.warns(sacnb.SacnbWarning, match="This is Striker. The run also has Goalie: choose"):
        assert sacnb.load_workload(run=run).name == "Striker"
    assert sacnb.load_workload(run=run, behavior="Goalie").name == "Goalie"
    assert list(sacnb.inspect_file(run)["behaviors"]) == ["Striker", "Goalie"]


def test_a_run_that_is_still_going_has_its_settings_in_tensorboards_file(tmp_path):
    run = make_run(tmp_path / "run")
    (run / "configuration.yaml").unlink()
    (run / "run_logs" / "timers.json").unlink()
    with pytest.raises(sacnb.InputError, match="no configuration.yaml yet.*--config"):
        sacnb.load_workload(run=run)
    lines = ["trainer_type:\tppo", "hyperparameters:\t", "  batch_size:\t32", "  learning_rate:\t3e-05"]
    lines += ["network_settings:\t", "  hidden_units:\t8", "  memory:\tNone", "init_path:\tC:\\my runs\\a.pt"]
    text = "\n".join(f"\t{line}" for line in lines).encode()
    record = b"\x00junk\x42" + bytes([len(text) & 127 | 128, len(text) >> 7]) + text + b"J\x08more"
    (run / "My Agent" / "events.out.tfevents.1.pc").write_bytes(record)
    workload = sacnb.load_workload(run=run)
    assert (workload.batch_size, workload.learning_rate, workload.continuous) == (32, 3e-5, 2)
    assert "no timers.json" in sacnb.inspect_file(run)["warnings"][0]


def test_a_folder_near_the_run_leads_to_it_and_many_runs_are_listed(tmp_path):
    run = make_run(tmp_path / "results" / "first")
    for near in (tmp_path, run.parent, run / "run_logs", run / "My Agent"):
        assert sacnb.load_workload(run=near).name == "My Agent"
    make_run(run.with_name("second"))
    assert sacnb.inspect_file(run.parent) == {"runs": dict.fromkeys(["first", "second"], {"total_seconds": 1000})}
    with pytest.raises(sacnb.InputError, match="2 runs; give one of them: first, second"):
        sacnb.load_workload(run=run.parent)
    controls = sacnb.WorkloadControls(run=run.parent)
    controls.runs.label = "first"
    assert controls.run_path == controls.workload.source["run"] == str(run)


def zipped(entries):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return ({"name": "run.ZIP", "content": content.getvalue()},)


@pytest.mark.parametrize("prefix", ["", "my run/", "results\\my run\\", None])
def test_an_uploaded_run_is_diagnosed_before_anything_is_timed(tmp_path, prefix):
    run, panel = make_run(tmp_path / "my run"), sacnb.ProjectPanel(run=EXAMPLE)
    files = {file.relative_to(run).as_posix(): file.read_bytes() for file in run.rglob("*.*")}
    if prefix is None:
        panel.workload_controls.folder_upload.value = tuple(
            {"name": f"my run/{n}", "content": c} for n, c in files.items()
        )
    else:
        extras = {"__MACOSX/._My Agent.onnx": b"x", f"{prefix}virus.exe": b"x"}
        panel.workload_controls.upload.value = zipped({prefix + name: data for name, data in files.items()} | extras)
    assert panel.workload_controls.workload.branches == (3, 2) and "took 17 minutes" in panel.diagnosis.value
    assert panel.outcome is None and not list(stored.FOLDER.rglob("*.exe"))


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        *(({f"{way}timers.json": b"1"}, "outside its own folder") for way in ("../", "/", "C:", "a\\..\\..\\", ".. /")),
        ({"a/checkpoint.pt": bytes(2**21)}, "unpacks to more than 1 MB"),
        (dict.fromkeys("abcd", b""), "more than 3 entries"),
        ({"notes.txt": b"1"}, "no file of a run"),
    ],
)
def test_a_zip_stays_in_its_folder_and_within_limits(tmp_path, monkeypatch, entries, reason):
    monkeypatch.setattr(stored, "MOST_UNPACKED_MEGABYTES", 1)
    monkeypatch.setattr(stored, "MOST_ENTRIES", 3)
    with pytest.raises(sacnb.InputError, match=reason):
        stored.store(zipped(entries))
    assert not list(tmp_path.iterdir())
