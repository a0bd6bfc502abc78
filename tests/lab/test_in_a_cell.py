"""What a user types in a cell: any result, a preset's name, and an optimization that raises."""

import pytest
from IPython.core.formatters import DisplayFormatter
from places import FORMATS

import sacnb
from sacnb.core.presets import as_workload
from sacnb.lab.timing.profiling import Profile, ProfileRow

ROWS = [ProfileRow("aten::mm", 3, 0.002, 0.003)]
EXAMPLE = sacnb.example_folder()
RESULTS = {
    "sweep": (lambda result: sacnb.load_sweep(FORMATS / "sweep-1.json"), "point"),
    "trial": (lambda result: sacnb.load_trial(FORMATS / "trial-1.json"), "environments"),
    "profile": (lambda result: Profile("fast", result, ROWS, ROWS, b"p", b"t"), "name"),
    "comparison": (lambda result: sacnb.compare_runs(EXAMPLE / "run", EXAMPLE / "later"), "ms per step"),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_prints_a_table_displays_and_exports(kind, result, tmp_path):
    make, heading = RESULTS[kind]
    made = make(result)
    assert f"\n{heading}  " in str(made)
    shown, _ = DisplayFormatter().format(made)
    assert shown["text/plain"] == str(made)
    assert "<table" in shown["text/html"]
    folder = sacnb.export(made, tmp_path)
    assert "<table" in (folder / "report.html").read_text(encoding="utf-8")
    assert list(folder.glob("*-column.pdf"))


@pytest.mark.parametrize("write", [sacnb.export, sacnb.report])
def test_what_is_no_result_is_refused(write, tmp_path):
    with pytest.raises(sacnb.InputError, match="give a result, .* not str"):
        write("results.json", tmp_path / "out")


@pytest.mark.parametrize("name", sacnb.preset_names())
def test_a_presets_name_is_its_workload(name):
    assert as_workload(name) == sacnb.load_workload(name)
    assert as_workload(name).source == sacnb.load_workload(name).source


def test_a_presets_name_is_taken_wherever_a_workload_is():
    assert sacnb.verify("3DBall", "tensor_replay")
    assert sacnb.why_not("3DBall", "jit_trace") is None
    assert sacnb.train(sacnb.BallBalance(), "3DBall", "baseline", steps=12).steps >= 12
    calls = [(sacnb.bench,), (sacnb.tune,), (sacnb.profile, "fast"), (sacnb.ablate, "fast"), (sacnb.sweep, "fast", {})]
    for function, *arguments in calls:
        with pytest.raises(sacnb.InputError, match="did you mean '3DBall'"):
            function("3DBal", *arguments)


def test_an_error_in_a_users_optimization_has_its_file_and_line(tiny, catalogue):
    def blend(targets, sources, tau):
        return int("tau")

    sacnb.optimization("Raises.", name="raising")(lambda plan: plan.replace(soft_update=blend))
    place = f"(in blend, line {blend.__code__.co_firstlineno + 1} of {__file__})"
    assert place in sacnb.verify(tiny, "raising").problem
    assert place in sacnb.bench(tiny, "raising", rounds=3, seconds=0)["raising"].problem
