"""A busy machine is noticed, and costs the verdict."""

import copy
import json
import math
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from matplotlib.text import Text

import sacnb
from sacnb.core.threads import available_cores
from sacnb.lab.export import figures_of, report_page
from sacnb.lab.timing import machine
from sacnb.lab.timing.advice import plugin_lines
from sacnb.lab.timing.host import Subject
from sacnb.lab.timing.result import conclusion, csv_rows, table_rows
from sacnb.lab.timing.sweeps import Sweep


@pytest.mark.slow
@pytest.mark.alone
def test_other_programs_are_measured_and_the_verdict_is_withheld(tiny):
    def crowd_the_rounds(progress):
        if progress.message.endswith("is verified"):
            for _ in range(2 * available_cores()):
                burner = others.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                others.callback(burner.kill)
        if progress.message == "Round 4 of 4":
            others.close()

    with ExitStack() as others:
        result = sacnb.bench(tiny, ["tensor_replay"], monitor=sacnb.Monitor(crowd_the_rounds), rounds=4, seconds=0.2)
    saved = json.loads(result.to_json())["variants"][1]
    assert saved["disturbed"]
    assert saved["competing_cores"] > available_cores() / 2
    assert saved["verdict"] == "withheld"


@pytest.mark.parametrize(("own_after", "competing"), [({1: 7.0}, 0.5), ({1: 6.0, 2: 2.0}, 0.0), ({}, None)])
def test_the_workers_own_time_is_no_competition(monkeypatch, own_after, competing):
    own = iter([{1: 5.0}, own_after])
    busy = iter([100.0, 103.0])
    clock = iter([0.0, 2.0])
    monkeypatch.setattr(machine, "seconds_by_process", lambda roots: next(own))
    monkeypatch.setattr(machine, "_busy_seconds", lambda: next(busy))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock, 2.0))
    with (meter := machine.LoadMeter()).watching([1]):
        pass
    assert meter.competing_cores == competing


@pytest.mark.parametrize(
    ("cores", "competing", "needed", "crowded"),
    [
        (2, 0.2, 2, False),
        (2, 1.0, 1, False),
        (2, 1.0, 2, True),
        (2, 1.5, 1, True),
        (16, 3, 8, False),
        (2, None, 2, False),
    ],
)
def test_a_machine_is_crowded_when_too_few_cores_are_left(monkeypatch, cores, competing, needed, crowded):
    monkeypatch.setattr(machine, "available_cores", lambda: cores)
    assert machine.is_crowded(competing, needed) == crowded


def test_a_disturbed_result_recommends_nothing(result, tmp_path):
    result.machine["cores"] = 2
    result["fast"].competing_cores = 0.9
    assert "kept 0.9 of 2 cores busy during the rounds." in str(result)
    result["fast"].disturbed = True
    loaded = sacnb.load_result(result.save(tmp_path / "r.json"))
    assert conclusion(loaded).startswith("No winner, because the timings of fast are withheld. Other programs kept 0.9")
    assert [row[6] for row in table_rows(loaded)[1:]] == [
        "baseline",
        "verified; verdict withheld",
        "slower",
        "failed",
    ]
    assert loaded.against("fast").verdict("fork") == "withheld"
    assert not plugin_lines(loaded)
    assert csv_rows(loaded)[1]["verdict"] == loaded.to_dict()["variants"][1]["verdict"] == "withheld"
    assert "busy machine" in sacnb.plot_speedups(loaded).axes[0].figure.get_suptitle()


def test_a_sweep_draws_a_disturbed_point_apart(result):
    busy = copy.deepcopy(result)
    busy["fast"].disturbed = True
    points = [({"batch_size": size, "hidden_units": 8}, own) for size, own in ((8, result), (16, busy))]
    sweep = Sweep({}, {"batch_size": [8, 16], "hidden_units": [8]}, ["fast"], points)
    line, cross, _ = sacnb.plot_sweep(sweep).axes[0].lines
    assert list(line.get_ydata()) == pytest.approx([4, math.nan], nan_ok=True)
    assert cross.get_marker() == "x"
    assert cross.get_ydata() != pytest.approx([4])
    assert str(sweep).count("4.00x (") == 2  # the quiet point, in the summary and in the table
    assert [text.get_text() for text in sacnb.plot_heatmap(sweep).axes[0].texts] == ["4.00x", "busy"]


@pytest.mark.parametrize("spoiled", [["fast"], ["fast", "fork", "wrong"]])
def test_a_spoiled_figure_is_neither_shown_nor_exported(result, spoiled):
    def figures_shown():
        saved = result.to_dict()["variants"][1]
        plots = figures_of(result).values()
        labels = [text.get_text() for plot in plots for text in plot.findobj(Text)]
        return [
            "4.00x" in str(result),
            "4.00x" in report_page(result),
            any("4.00x" in label for label in labels),
            "4.0" in repr(result.speedup("fast")),
            any(table_rows(result)[2][2:6]),
            any(saved[name] for name in ("speedup", "interval", "median_seconds", "p95_seconds")),
            any(value for name, value in csv_rows(result)[1].items() if "speedup" in name or name.endswith(" seconds")),
            *(
                "fast" in [text.get_text().strip() for text in plot(result).findobj(Text)]
                for plot in (sacnb.plot_samples, sacnb.plot_phases, sacnb.plot_warmup)
            ),
        ]

    assert figures_shown() == [True] * 10
    for name in spoiled:
        result[name].disturbed = True
    assert not any(figures_shown())
    is_all_spoiled = "fork" in spoiled
    assert conclusion(result).startswith("No verdict") == is_all_spoiled
    assert bool(result.seconds(result["baseline"])) != is_all_spoiled


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("variant", ["jit_script+fork", "forward_threads", "backward_threads", "undeclared"])
def test_a_variant_with_threads_of_its_own_needs_their_cores(tiny, catalogue, variant):
    sacnb.optimization("Mine.", name="undeclared")(lambda plan: plan.replace(schedule=sacnb.run_on_threads))
    subject = Subject(tiny, f"{variant}+threads=1", sacnb.Method())
    assert (subject.set_up() | subject.preview(0))["threads"] >= 4
