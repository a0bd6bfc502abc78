"""A projection is of the run itself, with sacnb's loop. benchmarks/projections.py holds it to real runs."""

import json

import pytest
import torch
from made_up import measurement
from runs import make_run, renamed, timers

import sacnb
from sacnb.cli import main
from sacnb.measure.runner import new_result
from sacnb.runs.estimate import rough_range
from sacnb.runs.forecast import Forecast
from sacnb.runs.overlap import Burst, Cost, Loop
from sacnb.runs.projection import Costs, projection_of, stock_slices
from sacnb.runs.run import read_run
from sacnb.view.pages import report_page

GPU = {"torch_settings": {"device": "cuda"}}
SERVING = {"answering": Cost(2e-4, 5e-4), "collecting": Cost(1e-4, 2e-4), "list_slice": 1e-5}
BASELINE = Costs(update=0.012, acting=0.0012, trajectory_step=0, setup=0, **SERVING)
FAST = Costs(update=0.002, acting=0.0001, trajectory_step=1e-5, setup=2, **SERVING)
FREE = Cost(0, 0)


@pytest.mark.parametrize(
    ("players", "answering", "collecting", "bursts", "seconds"),
    [
        (1, Cost(0.001, 0.001), Cost(0.004, 0.004), [Burst(1000, 3)], 110),  # all but the answer is hidden
        (1, FREE, Cost(0.02, 0.02), [], 200),  # Unity is hidden
        (1, FREE, FREE, [Burst(10, 30)], 129.9),  # a long update hides one step
        (4, FREE, FREE, [], 25),
        (4, Cost(0.01, 0.04), FREE, [], 100),  # the trainer is the bottleneck
    ],
)
def test_the_loop_overlaps_what_follows_the_answer(players, answering, collecting, bursts, seconds):
    assert Loop(10_000, players, 0.01, answering, collecting, bursts).played().loop == pytest.approx(seconds, rel=0.02)


def projected(run, baseline=BASELINE, variant=FAST):
    workload = sacnb.load_workload(run=run, behavior="My Agent")
    return projection_of(read_run(run), workload, "fast", "cpu", baseline, variant)


def parts_of(projection):
    return {part.name.partition(",")[0]: part for part in projection.parts}


def test_the_trainers_work_is_its_calls_times_their_cost_and_hides_behind_unity(tmp_path):
    projection = projected(make_run(tmp_path / "run"))
    parts = parts_of(projection)
    assert (parts["update"].after_seconds, parts["start-up"].after_seconds) == pytest.approx((6, 44.2))
    assert sum(part.before_seconds for part in projection.parts) == projection.before_seconds == 1000
    assert parts["waiting for Unity"].after_seconds < 300 and 320 + 42 < projection.after_seconds < 420
    assert projection.range_seconds is None and "for 10 agents a call, as in the run" in str(projection)


@pytest.mark.parametrize("players", [1, 4])
def test_inspects_range_holds_the_projection(tmp_path, players):
    run = read_run(make_run(tmp_path / "run", times=timers(players=players)))
    best, worst = rough_range(run, run.times)
    shortest = 1000 - sacnb.diagnose(run.folder).most_saved_seconds
    assert 290 + 40 <= shortest < best < projected(run.folder).after_seconds < worst < 1000


def test_an_mlagents_that_keeps_its_loop_gains_no_overlap(tmp_path):
    projection = projected(make_run(tmp_path / "run", times=timers(mlagents_version="1.2.0.dev0")))
    assert parts_of(projection)["waiting for Unity"].after_seconds == pytest.approx(320)
    assert "keeps ML-Agents' own loop" in str(projection)


@pytest.mark.parametrize(
    ("names", "is_native", "left"),
    [
        (["curiosity"], True, 0.32),
        (["curiosity"], False, 0.68),
        (["rnd"], True, 0.85),
        (["curiosity", "gail"], True, 0.54),
    ],
)
def test_reward_modules_keep_their_usual_share(tmp_path, names, is_native, left):
    run = make_run(tmp_path / "run", {"My Agent": {"reward_signals": {name: {} for name in ["extrinsic", *names]}}})
    projection = projected(run, variant=FAST._replace(is_native=is_native))
    modules = {part.name: part for part in projection.parts}[" and ".join(names)]
    before = 150 - 3000 * stock_slices(sacnb.load_workload(run=run)) * 1e-5
    assert (modules.before_seconds, modules.after_seconds) == pytest.approx((before, left * before))
    assert f"assumed to need {left:.0%} of that" in " ".join(projection.assumptions)


def test_another_machine_gets_a_range(tmp_path):
    projection = projected(make_run(tmp_path / "run", **GPU), BASELINE._replace(acting=0.0001))
    assert projection.range_seconds[0] == projection.after_seconds < projection.range_seconds[1] - 100
    assert "took 30 times as long" in str(projection) and "The run trained on cuda" in str(projection)


def test_other_behaviours_stay_as_they_were(tmp_path):
    times = timers()
    times["gauges"]["Other.Step.mean"] = times["gauges"]["MyAgent.Step.mean"]
    parts = parts_of(projected(make_run(tmp_path / "run", {"My Agent": {}, "Other": {}}, times)))
    assert (parts["update"].after_seconds, parts["other behaviours' trainers"].after_seconds) == pytest.approx((3, 130))
    assert parts["acting"].after_seconds > 150


def forecast(run, workload=None, disturbed=False):
    """With made-up timings."""
    workload = workload or sacnb.load_workload(run=run)

    def compare(monitor, probes):
        result = new_result(workload, sacnb.Method(rounds=4))
        result.variants = [measurement("baseline", 0.012), measurement("fast", 0.002)]
        for variant, cost in zip(result.variants, (0.0012, 0.0001), strict=True):
            variant.probes, variant.disturbed = dict.fromkeys(probes, cost), disturbed
        return result

    return Forecast(read_run(run), workload).measure(compare)


def test_every_output_begins_with_the_measured_answer(tmp_path):
    result = forecast(make_run(tmp_path / "a&b"))
    took, would_take, next_step = result.diagnosis.answer
    assert str(result).splitlines()[:3] == result.diagnosis.answer and "would take about" in would_take
    assert "sacnb bench" in str(sacnb.diagnose(tmp_path / "a&b")) and "sacnb bench" not in str(result)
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
    assert result.projection is None and result.speedup("fast") and named in str(result).splitlines()[3]
    assert "would take roughly" in result.diagnosis.answer[1] and "what-if" in report_page(result)


def test_timers_alone_are_not_projected_from_another_behaviour(tmp_path):
    file = make_run(tmp_path / "run") / "run_logs" / "timers.json"
    assert forecast(file, sacnb.load_workload("3DBall", trainer_type="ppo")).projection is None
    typed = forecast(file, sacnb.load_workload(trainer_type="ppo", observations=[7], continuous=1))
    assert "a guess of the observations (7)" in typed.diagnosis.answer[1]


def test_a_busy_machine_gets_a_rough_range(tmp_path):
    run = make_run(tmp_path / "run")
    busy, quiet = forecast(run, disturbed=True), forecast(run).projection
    low, high = busy.projection.range_seconds
    assert low < quiet.after_seconds < high and "only a rough range" in busy.diagnosis.answer[1]
    assert sacnb.load_result(busy.save(tmp_path / "r.json")).projection.is_rough and not quiet.is_rough


def test_a_run_with_sacnb_is_not_projected_again(tmp_path):
    result = forecast(make_run(tmp_path / "run", times=renamed(timers(sacnb_loop="fast"), "TorchPPO", "SacnbPpo")))
    assert result.projection is None and "would take" not in str(result)


def test_cut_timers_cost_only_the_projection(tmp_path):
    run = make_run(tmp_path / "run")
    (run / "run_logs" / "timers.json").write_text('{"total": 1', encoding="utf-8")
    result = forecast(run)
    assert result.speedup("fast") and "timers.json: not JSON, or cut short" in str(result)


@pytest.mark.slow
@pytest.mark.alone
def test_bench_needs_only_the_folder_and_every_output_has_the_projection(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "a&b", times=timers(players=2), **GPU)
    words = "bench a&b --rounds 3 --seconds 0.01 --out r.json --report r.html --plot r.svg"
    assert main(words.split()) == 0
    saved, loaded = json.loads((tmp_path / "r.json").read_bytes()), sacnb.load_result("r.json")
    assert 320 < saved["projection"]["after_seconds"] < saved["projection"]["before_seconds"] == 1000
    assert json.loads(loaded.to_json()) == saved
    printed, page = capsys.readouterr().out, (tmp_path / "r.html").read_text(encoding="utf-8")
    for text in (printed, page):
        assert "with fast it would take about" in text and "trainer_type: sacnb_ppo" in text
        assert ("That device was not measured here" in " ".join(text.split())) != torch.cuda.is_available()
    assert "a&amp;b took" in page and "s time went" in (tmp_path / "r.svg").read_text(encoding="utf-8")
