"""Statistics on made-up clocks, result files, and what is made from them."""

import csv
import io
import itertools
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from made_up import measurement

import sacnb
from sacnb.core.files import check_writable, write_atomically
from sacnb.lab.timing.advice import plugin_lines
from sacnb.lab.timing.bench import Comparison
from sacnb.lab.timing.repeat import repeat_code
from sacnb.lab.timing.result import conclusion, csv_rows, table_rows
from sacnb.lab.timing.statistics import BETWEEN_PROCESSES, overlap, paired_speedup, phase_seconds

HOSTILE = r"=1+1 <script>alert(1)</script> $\frac{$ _'"


@pytest.mark.parametrize("truth", [1.0, 1.3])
def test_the_interval_covers_the_truth_under_drift_and_outliers(truth):
    random = np.random.default_rng(0)
    covered = 0
    for _ in range(400):
        drift = np.exp(random.normal(0, 0.3, 12))
        offset = np.exp(random.normal(0, BETWEEN_PROCESSES))

        def rounds(scale, drift=drift):
            blocks = (
                scale
                * drift[:, None]
                * np.exp(random.normal(0, 0.05, (12, 1)) + random.exponential(0.1, (12, 20)) ** 2)
            )
            return dict(enumerate(blocks))

        speedup = paired_speedup(rounds(truth * offset), rounds(1))
        covered += speedup.low < truth < speedup.high
    assert 0.93 <= covered / 400 <= 0.99


def test_only_shared_rounds_are_compared():
    assert paired_speedup({0: [1], 1: [1], 2: [1]}, {1: [1], 2: [1], 3: [1]}) is None
    assert paired_speedup({0: [99], 1: [2], 2: [2], 3: [2]}, {1: [1], 2: [1], 3: [1]}).estimate == pytest.approx(2)


def test_overlapping_phases_share_their_time():
    assert phase_seconds([("a", "1", 0, 4), ("b", "2", 2, 4), ("a", "1", 5, 6)]) == {"a": 4, "b": 1}


def test_figures_follow_from_the_samples(result):
    rows = {row["name"]: row for row in result.to_dict()["variants"]}
    assert [row["verdict"] for row in rows.values()] == ["baseline", "faster", "slower", "failed"]
    # 3 s over 6.9 ms
    assert rows["fast"]["speedup"] == pytest.approx(4)
    assert rows["fast"]["payback_calls"] == 435
    assert [variant.name for variant, _ in result.ranking()] == ["fast", "fork"]
    assert "fastest verified variant is fast" in str(result)
    assert "optimizations: [fast]" in plugin_lines(result)


@pytest.mark.windows
def test_a_result_comes_back_whole(result, tmp_path):
    assert sacnb.load_result(result.save(tmp_path / "new" / "é.json")).to_json() == result.to_json()


def test_a_newer_format_is_named(result, tmp_path):
    (path := tmp_path / "r.json").write_text(json.dumps(result.to_dict() | {"format_version": 99}), encoding="utf-8")
    with pytest.raises(sacnb.InputError, match="r.json: format_version is 99"):
        sacnb.load_result(path)


def test_a_winner_that_is_no_variant_is_refused(result, tmp_path):
    result.winner = "gone"
    with pytest.raises(
        sacnb.InputError, match="r.json: the result is damaged: its winner 'gone' is not one of its variants"
    ):
        sacnb.load_result(result.save(tmp_path / "r.json"))


def test_a_failed_write_keeps_the_old_file(result, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "r.json").write_text("old", encoding="utf-8")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(sacnb.InputError, match="No space left"):
        result.save(path)
    assert path.read_text(encoding="utf-8") == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("refusals", [2, 99])
def test_a_file_that_another_program_holds_is_waited_for_and_never_costs_the_content(tmp_path, monkeypatch, refusals):
    (path := tmp_path / "r.json").write_text("old", encoding="utf-8")
    replace = Path.replace
    attempts = itertools.count()

    def as_on_windows(source, target):
        if target == path and next(attempts) < refusals:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    with (
        pytest.raises(sacnb.InputError, match="open in another program.*r.new.json") if refusals > 9 else nullcontext()
    ):
        write_atomically(path, "new")
    found = {file.name: file.read_text(encoding="utf-8") for file in tmp_path.iterdir()}
    assert found == ({"r.json": "old", "r.new.json": "new"} if refusals > 9 else {"r.json": "new"})


def test_a_folder_that_refuses_files_is_tried_once(tmp_path, monkeypatch):
    refuse = mock.Mock(side_effect=PermissionError(13, "Access is denied"))
    monkeypatch.setattr("os.open", refuse)
    with pytest.raises(sacnb.InputError, match="r.json: Access is denied"):
        check_writable(tmp_path / "r.json")
    assert refuse.call_count == 1


@pytest.mark.windows
@pytest.mark.skipif(sys.platform != "win32", reason="only Windows keeps an open file from being replaced")
def test_a_file_that_is_really_open_on_windows(tmp_path):
    path = write_atomically(tmp_path / "r.json", "old")
    with path.open("rb"), pytest.raises(sacnb.InputError, match="open in another program"):
        write_atomically(path, "new")
    assert (tmp_path / "r.new.json").read_text(encoding="utf-8") == "new"


@pytest.mark.windows
def test_exports_hold_users_text_as_text(result, tmp_path):
    result.workload["name"] = result.description = result.variants[2].label = result.variants[3].problem = HOSTILE
    folder = sacnb.export(result, tmp_path)
    assert folder.parent == tmp_path
    assert sacnb.export(result, tmp_path) != folder
    assert {file.suffix for file in folder.iterdir()} == {
        ".png",
        ".svg",
        ".pdf",
        ".csv",
        ".json",
        ".html",
        ".py",
        ".txt",
    }
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert 'src="http' not in page
    assert (
        next(csv.DictReader(io.StringIO((folder / "results.csv").read_text(encoding="utf-8-sig"))))["workload"]
        == f"'{HOSTILE}"
    )


def test_the_shown_python_repeats_the_run(result, tmp_path, monkeypatch):
    workload = sacnb.load_workload("Hallway").resized(batch_size=128, branches=[2, 2], name=HOSTILE)
    calls = []
    result.source = json.loads(json.dumps(workload.source))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sacnb, "bench", lambda *given, **options: calls.append((given, options)) or result, raising=False
    )
    monkeypatch.setattr(sacnb, "export", lambda *arguments: None)
    exec(repeat_code(result))
    assert calls == [((workload, ["fast", "fork", "wrong"]), {"rounds": 4, "skip_refused": True})]


def test_any_verified_variant_can_be_the_reference(result, tmp_path):
    against = result.against("fork")
    assert against.speedup("fast").estimate == pytest.approx(8)
    assert against.speedup("fast").low > 7
    assert [against.verdict(each) for each in against.variants] == ["faster", "faster", "reference", "failed"]
    assert "the speed of fork" in str(against)
    assert result.reference == "baseline"
    assert sacnb.load_result(against.save(tmp_path / "r.json")).reference == "fork"
    assert plugin_lines(against) == plugin_lines(result)
    assert against.without(["fork"]).reference == "baseline"
    with pytest.raises(sacnb.InputError, match="wrong failed"):
        result.against("wrong")


def test_variants_of_different_heats_are_compared_through_the_baseline(result):
    same_heat = result.against("fork").speedup("fast")
    result["baseline"].rounds |= {number: [0.016] for number in range(4, 8)}  # the machine has slowed down
    result["fork"].rounds = {number: [0.032] for number in range(4, 8)}
    chained = result.against("fork").speedup("fast")
    assert chained.estimate == pytest.approx(8)
    assert chained.low < same_heat.low


def test_a_stopped_run_says_how_far_it_came_and_shows_its_figure(result):
    result.stopped = True
    for variant in result.variants:
        variant.rounds = {number: variant.rounds[number] for number in range(2)}
    text = str(result)
    assert "stopped after 2 of 4 rounds" in text
    assert "4.00x" in text
    assert "no interval after 2 rounds" in text
    assert "unclear" not in text


@pytest.mark.parametrize(
    "forks, said",
    [
        ([("fork 1", 0, 2), ("fork 2", 1, 4)], "overlapped for 25%"),
        ([("fork 1", 0, 2), ("fork 2", 2, 4)], "overlapped for 0%"),
        ([("fork 1", 0, 2), ("fork 1", 2, 4)], "did not overlap"),
        ([], "all ran on the calling thread"),
    ],
)
def test_the_overlap_of_forks_is_read_from_their_timeline(result, forks, said):
    result["fork"].parts = ["jit_script", "fork"]
    result["fork"].timeline += [("Q forward", *span) for span in forks]
    assert said in str(result)


def test_nested_spans_of_one_thread_do_not_overlap():
    assert overlap([("a", "1", 0, 4), ("b", "1", 1, 2)]) == 0


@pytest.mark.parametrize("ratio, said", [(1, "includes 1x"), (4, "distrust differences")])
def test_the_control_is_read_from_its_own_rounds(result, ratio, said):
    control = result["fast"]
    control.name = "baseline"
    control.label = "baseline (control)"
    control.rounds = {number: [block[0] / ratio] for number, block in result["baseline"].rounds.items()}
    del result.variants[2:]
    assert said in conclusion(result)
    assert not plugin_lines(result)


def test_the_lines_to_paste_are_valid_yaml_in_a_config(result):
    config = f"behaviors:\n  Ball:\n{plugin_lines(result)}\n      batch_size: 64\n    max_steps: 9"
    hyperparameters = {"optimizations": ["fast"], "batch_size": 64}
    expected = {"trainer_type": "sacnb", "hyperparameters": hyperparameters, "max_steps": 9}
    assert yaml.safe_load(config)["behaviors"]["Ball"] == expected


def test_medians_of_different_heats_agree_with_the_speedups(result):
    baseline, fast, fork = result.variants[:3]
    fast.rounds = dict.fromkeys(range(4), [0.004])
    fork.rounds = dict.fromkeys(range(4, 8), [0.006])  # in a heat where the machine is three times as slow
    baseline.rounds = {number: [0.008 if number < 4 else 0.024] for number in range(8)}
    assert [row[2:5:2] for row in table_rows(result)[1:4]] == [
        ["16.0", ""],
        ["8.00", "2.00x"],
        ["4.00", "4.00x"],
    ]
    assert csv_rows(result)[2]["median_seconds"] == pytest.approx(0.004)
    assert "several heats" in str(result)


def test_the_payback_plot_says_when(result):
    texts = [text.get_text() for text in sacnb.plot_warmup(result).axes[1].texts]
    assert texts == ["the reference", f"pays back after {result.payback(result['fast'])} calls", "never pays back"]


CELLS = [
    "import sacnb\nimport torch as t\nFACTOR = 2\nplan = 1 / 0 if False else print('a cell of no use')",
    "def broken(",
    "FACTOR = 1.0\n\ndef blend(targets, sources, tau):\n    t._foreach_lerp_(targets, sources, FACTOR * tau)",
    "@sacnb.optimization('Mine.')\ndef mine(plan):\n    return plan.replace(soft_update=blend)",
]


def test_the_repeating_code_defines_an_optimization_from_a_cell(tiny, catalogue, monkeypatch, tmp_path, capsys):
    cells = {"__name__": "__main__", "_ih": CELLS}
    for source in CELLS[:1] + CELLS[2:]:
        exec(source, cells)
    result = Comparison(tiny, ["mine"], sacnb.Method(), None).result
    result.variants = [measurement("baseline", 2), measurement("mine", 1)]
    code = repeat_code(sacnb.load_result(result.save(tmp_path / "r.json")))
    del catalogue["mine"]
    checks = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sacnb, "bench", lambda workload, names, **_: checks.append(sacnb.verify(workload, names)) or result
    )
    monkeypatch.setattr(sacnb, "export", lambda *arguments: None)
    exec(code, {"__name__": "__main__"})
    assert checks[0]
    assert "of no use" not in code


@pytest.mark.parametrize("link", [Path.hardlink_to, Path.symlink_to])
def test_a_save_goes_through_a_link(result, tmp_path, link):
    (tmp_path / "Assets").mkdir()
    in_game = tmp_path / "Assets" / "r.json"
    in_game.write_bytes(b"old")
    link(tmp_path / "r.json", in_game)
    result.save(tmp_path / "r.json")
    assert in_game.read_text(encoding="utf-8") == result.to_json()
    assert (tmp_path / "r.json").samefile(in_game)
