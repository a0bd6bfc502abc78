"""A projection is of the run itself, with sacnb's loop. benchmarks/projections.py holds it to real runs."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from made_up import measurement
from runs import make_run, renamed, timers

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.export import report_page
from sacnb.lab.readers.shapes import ModelShapes
from sacnb.lab.runs.estimate import Burst, fast_loop_seconds, rough_range
from sacnb.lab.runs.project import with_projection
from sacnb.lab.runs.run import read_run
from sacnb.lab.timing.bench import new_result

GPU = {"torch_settings": {"device": "cuda"}}


@pytest.mark.parametrize(
    ("players", "answering", "collecting", "bursts", "seconds"),
    [
        (1, 10, 40, [Burst(1000, 3)], 110),  # all but the answer is hidden
        (1, 0, 200, [], 200),  # Unity is hidden
        (1, 0, 0, [Burst(10, 30)], 129.9),  # a long update hides one step
        (4, 0, 0, [], 25),
        (4, 100, 0, [], 100),  # the trainer is the bottleneck
    ],
)
def test_the_loop_overlaps_what_follows_the_answer(players, answering, collecting, bursts, seconds):
    times = SimpleNamespace(messages=10_000, players=players)
    assert fast_loop_seconds(0.01, answering, collecting, bursts, times) == pytest.approx(seconds, rel=0.02)


def forecast(run, workload=None, disturbed=False, fast=0.002):
    """Project the run from made-up timings."""
    workload = workload or sacnb.load_workload(run=run)
    result = new_result(workload, sacnb.Method(rounds=4))
    result.variants = [measurement("baseline", 0.012), measurement("fast", fast)]
    for variant in result.variants:
        variant.disturbed = disturbed
    return with_projection(result, read_run(run), workload)


def projected(run, **timings):
    return forecast(run, sacnb.load_workload(run=run, behavior="My Agent"), **timings).projection


def parts_of(projection):
    return {part.name.partition(",")[0]: part for part in projection.parts}


def test_the_update_shrinks_by_its_measured_gain_and_the_parts_add_up(tmp_path):
    run = make_run(tmp_path / "run")
    projection = projected(run)
    parts = parts_of(projection)
    assert parts["update"].after_seconds == pytest.approx((200 / 6 + 200 / 12) / 2, rel=0.01)
    assert parts_of(projected(run, fast=0.004))["update"].after_seconds == pytest.approx(50, rel=0.01)
    assert sum(part.before_seconds for part in projection.parts) == projection.before_seconds == 1000
    assert sum(part.after_seconds for part in projection.parts) == pytest.approx(projection.after_seconds)
    assert parts["waiting for Unity"].after_seconds < 320
    slower = projected(run, fast=0.008)
    assert all(np.less(projection.range_seconds, slower.range_seconds))


@pytest.mark.parametrize("players", [1, 4])
def test_inspects_range_holds_the_projection(tmp_path, players):
    run = read_run(make_run(tmp_path / "run", times=timers(players=players)))
    best, worst = rough_range(run)
    shortest = 1000 - sacnb.diagnose(run.path).most_saved_seconds
    assert 290 + 40 <= shortest < best < projected(run.path).after_seconds < worst < 1000


def test_a_later_mlagents_gains_as_much(tmp_path):
    later = projected(make_run(tmp_path / "later", times=timers(mlagents_version="1.2.0.dev0")))
    assert later.after_seconds == projected(make_run(tmp_path / "run")).after_seconds


def test_reward_modules_shrink_by_their_usual_share_and_not_by_the_updates_gain(tmp_path):
    run = make_run(tmp_path / "run", {"My Agent": {"reward_signals": {"extrinsic": {}, "curiosity": {}}}})
    with_a_free_update = parts_of(projected(run, fast=1e-6))["update"].after_seconds
    with_no_gain = parts_of(projected(run, fast=0.012))["update"].after_seconds
    assert 15 < with_a_free_update < 150  # the modules took 150 s, and the optimizer 50 s
    assert 25 <= with_no_gain - with_a_free_update <= 50


def test_another_device_is_named(tmp_path):
    assert "The run trained on cuda" in str(projected(make_run(tmp_path / "run", **GPU)))


def test_other_trainers_stay_as_they_were(tmp_path):
    times = timers()
    times["gauges"]["Other.Step.mean"] = times["gauges"]["MyAgent.Step.mean"]
    run = make_run(tmp_path / "run", {"My Agent": {}, "Other": {"trainer_type": "poca"}}, times)
    assert parts_of(projected(run))["acting"].after_seconds > 150


def test_every_output_begins_with_the_measured_answer(tmp_path):
    result = forecast(make_run(tmp_path / "a&b"))
    took, would_take, next_step = result.diagnosis.answer
    assert str(result).splitlines()[:3] == result.diagnosis.answer
    assert "would take about" in would_take
    assert "sacnb bench" in str(sacnb.diagnose(tmp_path / "a&b"))
    assert "sacnb bench" not in str(result)
    page = report_page(result)
    assert (
        page.index("a&amp;b took")
        < page.index(next_step)
        < page.index("trainer_type: sacnb_ppo")
        < page.index("<table")
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 32}, "its batch_size is 32 and the run's 16"),
        ({"trainer_type": "sac"}, "its trainer_type is sac and the run's ppo"),
        ({"observations": ((9,),)}, "its observations are 9 and the run's 5, 3"),
        ({"name": "Walker"}, "it is Walker, and the run trained My Agent"),
    ],
)
def test_a_what_if_is_timed_but_not_projected(tmp_path, change, named):
    run = make_run(tmp_path / "run")
    result = forecast(run, sacnb.load_workload(run=run).resized(**change))
    assert result.projection is None
    assert result.speedup("fast")
    assert named in str(result).splitlines()[3]
    assert "would take roughly" in result.diagnosis.answer[1]
    assert "what-if" in report_page(result)


def test_a_given_image_layout_is_no_what_if(tmp_path, monkeypatch):
    def shapes(folder, history, behavior, notes, image_layout=None):
        return ModelShapes([(20, 24, 28) if image_layout == "hwc" else (24, 28, 20)], continuous=2)

    for module in ("readers.load", "runs.run"):
        monkeypatch.setattr(f"sacnb.lab.{module}.shapes_in_run", shapes)
    run = make_run(tmp_path / "run")
    assert forecast(run, sacnb.load_workload(run=run, image_layout="hwc")).projection


def test_timers_alone_are_not_projected_from_another_behaviour(tmp_path):
    file = make_run(tmp_path / "run") / "run_logs" / "timers.json"
    assert forecast(file, sacnb.load_workload("3DBall", trainer_type="ppo")).projection is None
    typed = forecast(file, sacnb.load_workload(trainer_type="ppo", observations=[7], continuous=1))
    assert "a guess of the observations (7)" in typed.diagnosis.answer[1]


def test_a_busy_machine_gets_a_rough_range(tmp_path):
    run = make_run(tmp_path / "run")
    busy = forecast(run, disturbed=True)
    quiet = forecast(run).projection
    low, high = busy.projection.range_seconds
    assert low < quiet.after_seconds < high
    assert "only a rough range" in busy.diagnosis.answer[1]
    assert sacnb.load_result(busy.save(tmp_path / "r.json")).projection.is_rough
    assert not quiet.is_rough
    assert "was measured at" in str(quiet)
    assert "was measured at" not in str(busy)
    assert [low, high] == pytest.approx(rough_range(read_run(run)))


def test_a_run_with_sacnb_is_not_projected_again(tmp_path):
    result = forecast(make_run(tmp_path / "run", times=renamed(timers(sacnb_loop="fast"), "TorchPPO", "SacnbPpo")))
    assert result.projection is None
    assert "would take" not in str(result)


def test_cut_timers_cost_only_the_projection(tmp_path):
    run = make_run(tmp_path / "run")
    (run / "run_logs" / "timers.json").write_text('{"total": 1', encoding="utf-8")
    result = forecast(run)
    assert result.speedup("fast")
    assert "timers.json: not JSON, or cut short" in " ".join(str(result).split())


@pytest.mark.slow
@pytest.mark.alone
def test_bench_needs_only_the_folder_and_every_output_has_the_projection(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "a&b", times=timers(players=2), **GPU)
    words = "bench a&b --rounds 3 --seconds 0.01 --out r.json --report r.html --plot r.svg"
    assert main(words.split()) == 0
    saved = json.loads((tmp_path / "r.json").read_bytes())
    loaded = sacnb.load_result("r.json")
    assert 320 < saved["projection"]["after_seconds"] < saved["projection"]["before_seconds"] == 1000
    assert json.loads(loaded.to_json()) == saved
    printed = capsys.readouterr().out
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    for text in (printed, page):
        assert "with fast it would take about" in text
        assert "trainer_type: sacnb_ppo" in text
        assert ("That device was not measured here" in " ".join(text.split())) != torch.cuda.is_available()
    assert "a&amp;b took" in page
    assert "s time went" in (tmp_path / "r.svg").read_text(encoding="utf-8")
