"""A run's folder is enough, as people really keep it."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from demos import demo_bytes, raw, step
from places import FORMATS
from runs import make_run, timers, write_events

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.panels import upload as stored
from sacnb.lab.runs.run import read_run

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
    assert shapes(workload) == (((8,),), 2, ())
    assert not workload.notes
    assert list(sacnb.inspect_file(run)["behaviors"]) == ["Ball"]


def test_the_checkpoint_stands_in_for_a_damaged_model(tmp_path):
    run = make_run(tmp_path / "run", {"My Agent": {"init_path": "D:\\gone\\My Agent\\checkpoint.pt"}})
    (run / "My Agent.onnx").write_bytes((EXAMPLE / "Ball.onnx").read_bytes()[:999])
    with pytest.warns(sacnb.SacnbWarning, match="My Agent.onnx: it cannot be read"):
        workload = sacnb.load_workload(run=run)
    assert shapes(workload) == (((5,), (3,)), 2, (3, 2))
    saved = torch.load(run / "My Agent" / "checkpoint.pt", weights_only=True)
    torch.testing.assert_close(sacnb.build(workload).state_dict()["Policy"], saved["Policy"])


def test_a_checkpoint_tells_what_it_can_and_a_guess_is_called_one(tmp_path):
    exact = sacnb.load_workload(
        run=make_run(tmp_path / "a", shapes={"observations": [5, 3], "continuous": 1, "goals": [1]})
    )
    assert (exact.observations, exact.goals, exact.notes) == (((5,), (3,)), (1,), ())
    run = make_run(tmp_path / "b", {"A": {"network_settings": {"normalize": False}}})
    with pytest.warns(sacnb.SacnbWarning, match="observations are a guess"):
        guessed = sacnb.load_workload(run=run)
    assert guessed.observations == ((8,),)
    assert not sacnb.build(guessed).notes
    assert "a guess" in guessed.notes[0]
    assert "a guess" in sacnb.inspect_file(run)["warnings"][0]


def test_a_panels_placeholder_shapes_are_a_guess_until_they_are_typed(tmp_path):
    controls = sacnb.WorkloadControls(run=make_run(tmp_path / "run", {"A": None}))
    assert "a guess" in controls.workload.notes[-1]
    controls.sizes["observations"].value = "12"
    assert not controls.workload.notes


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
    write_events(run, [(0, 0, {"Hyperparameters/text_summary": "\n".join(f"\t{line}" for line in lines)})])
    workload = sacnb.load_workload(run=run)
    assert (workload.batch_size, workload.learning_rate, workload.continuous) == (32, 3e-5, 2)
    assert "no timers.json" in sacnb.inspect_file(run)["warnings"][0]


def test_a_folder_near_the_run_leads_to_it_and_many_runs_are_listed(tmp_path):
    run = make_run(tmp_path / "results" / "first")
    for near in (tmp_path, run.parent, run / "run_logs", run / "My Agent"):
        assert sacnb.load_workload(run=near).name == "My Agent"
    os.utime(make_run(run.with_name("second")), (2e9, 2e9))
    assert sacnb.inspect_file(run.parent) == {"runs": dict.fromkeys(["first", "second"], {"total_seconds": 1000})}
    with pytest.raises(sacnb.InputError, match="2 runs; give one of them. The latest are second, first"):
        sacnb.load_workload(run=run.parent)
    controls = sacnb.WorkloadControls(run=run.parent)
    controls.runs.label = "first"
    assert controls.run_path == controls.workload.source["run"] == str(run)


def test_of_many_runs_only_the_latest_are_listed(tmp_path):
    for number in range(500):
        (run := tmp_path / "results" / f"run {number}").mkdir(parents=True)
        (run / "configuration.yaml").touch()
        os.utime(run, (2e9 + number, 2e9 + number))
    listed = sacnb.inspect_file(tmp_path)
    assert list(listed["runs"]) == [f"run {499 - age}" for age in range(10)]
    assert listed["older_runs"] == 490
    with pytest.raises(sacnb.InputError, match=r"500 runs.*latest are run 499, .{,90}run 490$"):
        sacnb.load_workload(run=tmp_path)


def test_a_model_whose_weights_are_in_a_second_file_tells_its_shapes_without_it(tmp_path):
    run = make_run(tmp_path / "run", {"A": None})
    shutil.copy(FORMATS / "weights-apart.onnx", run / "A.onnx")
    workload = sacnb.load_workload(run=run)
    assert shapes(workload) == (((3, 36, 40), (7,)), 2, (3, 4))
    assert not workload.notes


@pytest.mark.filterwarnings("ignore::sacnb.SacnbWarning")
@pytest.mark.parametrize("name", ["configuration.yaml", "run_logs/timers.json", "Ball.onnx", "Ball/events*"])
def test_a_git_lfs_pointer_is_named(tmp_path, capsys, name):
    run = shutil.copytree(EXAMPLE, tmp_path / "run")
    next(run.glob(name)).write_bytes(b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    main(["compare", str(run), str(run)] if "events" in name else ["inspect", str(run)])
    assert "is only a Git LFS pointer to the file" in " ".join("".join(capsys.readouterr()).split())


def test_a_runs_own_files_win_and_a_contradiction_is_named(tmp_path):
    own = sacnb.load_workload(run=(run := make_run(tmp_path / "run")))
    edited = tmp_path / "edited.yaml"
    edited.write_text((run / "configuration.yaml").read_text("utf-8").replace(": 16", ": 32"), encoding="utf-8")
    others = [
        ({"config": EXAMPLE.parent / "sac.yaml"}, "it is for Ball, and the run has My Agent"),
        ({"config": edited}, "its batch_size is 32 and the run's 16"),
        ({"demo": EXAMPLE.parent / "Ball.demo"}, "its observations are 8 and the run's 5, 3"),
        ({"preset": "Walker"}, "its observations are 243"),
    ]
    for given, named in others:
        with pytest.warns(sacnb.SacnbWarning, match=f"contradicts the run, so it is left out: {named}"):
            workload = sacnb.load_workload(run=run, **given)
        assert workload == own
        assert not workload.episodes
        assert "demo" not in workload.source
    other_timers = tmp_path / "timers.json"
    other_timers.write_text(json.dumps(timers(unity=1)), encoding="utf-8")
    with pytest.warns(sacnb.SacnbWarning, match="timers of its own"):
        assert read_run(run, other_timers).times.total_seconds == 1000


def test_a_recording_stands_in_only_for_its_own_behaviour(tmp_path):
    run = make_run(tmp_path / "run", {"A": None})
    steps = [step([raw([n, 1])], [0.5]) for n in range(30)]
    for name in "AB":
        Path(f"{name}.demo").write_bytes(demo_bytes(steps, 1, name=name))
    assert sacnb.load_workload(run=run, demo="A.demo").observations == ((2,),)
    with pytest.raises(sacnb.InputError, match="it is of B, and the run's behaviour is A"):
        sacnb.load_workload(run=run, demo="B.demo")


def zipped(entries):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return ({"name": "run.ZIP", "content": content.getvalue()},)


@pytest.mark.parametrize("prefix", ["", "my run/", "results\\my run\\", "Game-main/Unity/Game/results/my run/", None])
def test_an_uploaded_run_is_diagnosed_before_anything_is_timed(tmp_path, prefix):
    run = make_run(tmp_path / "my run")
    panel = sacnb.ProjectPanel(run=EXAMPLE)
    files = {file.relative_to(run).as_posix(): file.read_bytes() for file in run.rglob("*.*")}
    if prefix is None:
        panel.workload_controls.folder_upload.value = tuple(
            {"name": f"my run/{n}", "content": c} for n, c in files.items()
        )
    else:
        extras = {"__MACOSX/._My Agent.onnx": b"x", f"{prefix}virus.exe": b"x"}
        panel.workload_controls.upload.value = zipped({prefix + name: data for name, data in files.items()} | extras)
    assert panel.workload_controls.workload.branches == (3, 2)
    assert "took 17 minutes" in panel.answer.value
    assert panel.outcome is None
    assert not list(stored.FOLDER.rglob("*.exe"))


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
    monkeypatch.setattr(stored, "MAX_UNPACKED_MEGABYTES", 1)
    monkeypatch.setattr(stored, "MAX_ENTRIES", 3)
    with pytest.raises(sacnb.InputError, match=reason):
        stored.store(zipped(entries))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["configuration.yaml", "Ball.onnx", "Ball/checkpoint.pt", "Ball/events*"])
def test_a_file_of_a_run_stands_for_its_folder(name):
    file = next(EXAMPLE.glob(name))
    assert sacnb.diagnose(file) == sacnb.diagnose(EXAMPLE)
    assert (
        sacnb.load_workload(run=file) == sacnb.WorkloadControls(run=file).workload == sacnb.load_workload(run=EXAMPLE)
    )
    assert sacnb.compare_runs(file, EXAMPLE).learning[0].verdict == "alike"


FILES = {
    "a recording": EXAMPLE.parent / "Ball.demo",
    "a trainer config": EXAMPLE.parent / "sac.yaml",
    "an exported model": FORMATS / "weights-apart.onnx",
    "a checkpoint": FORMATS / "checkpoint-1.pt",
}
FIELDS = {"demo": "a recording", "config": "a trainer config", "checkpoint": "a checkpoint", "run": "a run's folder"}


@pytest.mark.parametrize(("field", "kind"), [(f, kind) for f in FIELDS for kind in FILES if kind != FIELDS[f]])
def test_a_file_in_the_wrong_field_is_named_for_what_it_is(field, kind):
    with pytest.raises(sacnb.InputError, match=f"this is {kind} .*, not {FIELDS[field]}"):
        sacnb.load_workload("3DBall", **{field: FILES[kind]})


@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_no_timers_is_named_for_what_it_is(kind):
    with pytest.raises(sacnb.InputError, match=f"this is {kind} .*, not a timers.json"):
        sacnb.read_timers(FILES[kind])
