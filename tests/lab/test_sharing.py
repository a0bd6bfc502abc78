"""A result goes to a colleague, who repeats it and sends a file back."""

import json
import runpy
import shutil
from dataclasses import replace

import pytest
from made_up import measurement
from places import FORMATS
from scipy import stats

import sacnb
from sacnb.lab import export
from sacnb.lab.cli import main
from sacnb.lab.timing.result import remarks
from sacnb.lab.timing.sweeps import Sweep
from sacnb.lab.training.progress import Curves, Training

EXAMPLE = sacnb.example_folder()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(export, "figures_of", lambda *arguments: {})


def printed(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


def repeat(folder, monkeypatch):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.chdir(folder)
    runpy.run_path("repeat.py")
    assert {file: file.read_bytes() for file in before} == before
    (repeated,) = folder.glob("repeated/*")
    return repeated


@pytest.mark.slow
def test_a_colleague_without_the_files_repeats_a_projection_with_its_labels(tmp_path, monkeypatch, capsys):
    run = shutil.copytree(EXAMPLE / "run", tmp_path / "monday")
    mine = sacnb.project(run, {"arrays": "tensor_replay"}, rounds=3, seconds=0.01).against("arrays")
    folder = sacnb.export(mine)
    assert folder.name.startswith("monday-")
    shutil.rmtree(run)
    file = repeat(folder.absolute(), monkeypatch) / "results.json"
    assert "made-up data" in capsys.readouterr().out
    theirs = sacnb.load_result(file)
    assert (theirs.workload, theirs.method, theirs.reference) == (
        json.loads(mine.to_json())["workload"],
        mine.method,
        "arrays",
    )
    assert "different workloads" not in printed(capsys, "compare", "results.json", file)


@pytest.mark.slow
def test_a_resumed_sweep_is_in_order_and_can_be_repeated(tiny, no_plots, monkeypatch, capsys):
    for sizes in ([16], [8, 16]):
        swept = sacnb.sweep(
            tiny, {"arrays": "tensor_replay"}, {"batch_size": sizes}, path="s.json", rounds=3, seconds=0
        )
    assert [point for point, _ in swept.points] == swept.grid()
    file = repeat(sacnb.export(swept).absolute(), monkeypatch) / "sweep.json"
    theirs = sacnb.load_sweep(file)
    assert [each.workload for _, each in theirs.points] == [
        json.loads(each.to_json())["workload"] for _, each in swept.points
    ]
    assert "arrays, at batch size 8" in printed(capsys, "compare", "sweep.json", file)


def test_a_stored_sweep_opens_in_the_order_of_its_grid(result):
    swept = Sweep({"workload": {}, "versions": {}, "source": {}}, {"batch_size": [8, 16]}, ["fast"])
    swept.points = [({"batch_size": size}, result) for size in (16, 8)]
    assert [point for point, _ in sacnb.load_sweep(swept.save("s.json")).points] == swept.grid()


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("result-1", sacnb.load_result),
        ("result-1-projected", sacnb.load_result),
        ("sweep-1", sacnb.load_sweep),
        ("trial-1", sacnb.load_trial),
        ("curves-1", sacnb.load_training),
    ],
)
def test_inspect_prints_a_file_of_ours(name, load, capsys):
    file = FORMATS / f"{name}.json"
    assert printed(capsys, "inspect", file) == f"{load(file)}\n"
    assert json.loads(printed(capsys, "inspect", file, "--json"))["format_version"] == 1


def test_inspect_prints_a_comparison_and_a_runs_record(capsys):
    compared = printed(capsys, "compare", EXAMPLE / "run", EXAMPLE / "later", "--out", "both.json")
    assert printed(capsys, "inspect", "both.json") == compared
    assert "loop: " in printed(capsys, "inspect", shutil.copy(FORMATS / "run-record-1.json", "sacnb.json"))


def test_two_machines_stand_side_by_side_variant_by_variant(result, tmp_path, capsys):
    result.save("laptop.json")
    variants = [measurement("baseline", 0.004), measurement("fork", 0.002), measurement("fast", 0.0005)]
    replace(result, variants=variants, machine=result.machine | {"processor": "Big"}).save("server.json")
    text = printed(capsys, "compare", "laptop.json", "server.json", "--plot", "both.png", "--report", "both.html")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in text.splitlines() if line}
    assert rows["fast"] == "2.30 4.00x (3.88 to 4.12), faster 0.575 8.00x (7.77 to 8.24), faster"
    assert rows["wrong"] == "1.15 failed not measured"
    assert "server: Big," in text
    assert "different workloads" not in text
    assert (tmp_path / "both.png").stat().st_size
    (plot,) = export.figures_of(sacnb.compare_results("laptop.json", "server.json")).values()
    labels = [label.get_text() for label in plot.axes[0].get_yticklabels()]
    assert labels == ["laptop: fast", "server: fast", "laptop: fork", "server: fork", "laptop: wrong"]
    assert "different workloads" in str(sacnb.compare_results(result, replace(result, method=sacnb.Method("act"))))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (FORMATS / "trial-1.json", "two results of bench or tune, or two sweeps"),
        (EXAMPLE / "run", "give two of one kind"),
        (EXAMPLE / "run" / "run_logs" / "timers.json", "timers.json: not a sacnb result"),
        ("missing.json", "missing.json: No such file"),
    ],
)
def test_a_result_is_compared_only_with_its_own_kind(other, cause, capsys):
    assert main(["compare", str(FORMATS / "result-1.json"), str(other)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("kept", "status"), [("wrong", 1), ("fast", 0)])
def test_bench_exits_with_1_if_every_variant_failed(result, monkeypatch, kept, status):
    measured = result.without({"fast", "fork"} - {kept})
    monkeypatch.setattr(sacnb, "bench", lambda *arguments, **options: measured)
    assert main(["bench", "--out", "r.json"]) == status
    assert main(["inspect", "r.json"]) == 0


def test_a_training_has_figures_over_its_finished_seeds_and_saves_and_exports():
    def run(variant, seed, total, seconds, steps=1000):
        return Training(variant, seed, steps, episodes=[(steps, seconds, total)], seconds={"updating": seconds})

    returns = {"baseline": [18, 19, 20], "fast": [17, 19, 21.5]}
    curves = Curves(
        run(name, seed, returns[name][seed], 8 if name == "baseline" else 2) for name in returns for seed in range(3)
    )
    curves += [run("baseline", 3, 19, 8), run("fast", 3, 1, 9, steps=400)]
    low, high = stats.ttest_ind(returns["fast"], returns["baseline"], equal_var=False).confidence_interval()
    assert str(curves).startswith("Over 3 seeds, fast trained at 4.00x (3.88 to 4.12) the baseline's speed.")
    assert (
        f"19.2, against the baseline's 19.0. The 95% interval of that difference is {low:+.1f} to {high:+.1f}"
        in str(curves)
    )
    assert "need 3 seeds" in str(Curves(curves[::3]))
    assert sacnb.load_training(sacnb.export(curves) / "training.json") == curves


def test_one_training_prints_saves_and_is_plotted(capsys, tmp_path):
    text = printed(capsys, "train", "--steps", 300, "--with", "baseline", "--out", "t.json", "--report", "t.html")
    (run,) = sacnb.load_training("t.json")
    assert run.steps >= 300
    assert text == f"{run}\n"
    assert "<img" in (tmp_path / "t.html").read_text("utf-8")


def test_a_shared_page_has_the_runs_name_and_its_advice_before_its_figures():
    diagnosis = sacnb.diagnose(shutil.copytree(EXAMPLE / "run", "monday"))
    folder = sacnb.export(diagnosis)
    page = (folder / "report.html").read_text("utf-8")
    assert folder.name.startswith("monday-")
    assert (
        page.index("<h1")
        < page.index("monday</h1>")
        < page.index("Next: ")
        < page.index("shortens")
        < page.index("<img")
    )
    assert (folder / "run-column.txt").read_text("utf-8") == f"{diagnosis.caption}\n"


@pytest.mark.slow
def test_a_timing_of_acting_has_no_remarks_on_the_update(tiny):
    variants = ["fork", "jit_script+fork", "jit_script=update+fork", "fast"]
    result = sacnb.bench(tiny, variants, mode="act", rounds=3, seconds=0, reuse_workers=True)
    assert not result.failures
    assert not [word for word in (" passes", "phase", "overlap") if word in " ".join(remarks(result))]


def test_a_plan_that_changes_what_ppo_never_calls_says_so(tiny):
    with pytest.warns(sacnb.SacnbWarning, match="soft_update is never called"):
        sacnb.build(tiny.resized(trainer_type="ppo"), sacnb.Plan(soft_update=print))
