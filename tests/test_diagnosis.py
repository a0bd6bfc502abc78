"""Advice and projections follow from a run's own figures."""

import json

import pytest
import torch
from runs import make_run, timers

import sacnb
from sacnb.cli import main
from sacnb.runs.projection import Costs, projection_of, stock_slices
from sacnb.runs.run import read_run

GPU = {"torch_settings": {"device": "cuda"}}
CAMERA = {"observations": [[1, 20, 20]], "continuous": 1}
BASELINE = Costs(update=0.012, acting=0.0012, trajectory_step=0, list_slice=1e-5, setup=0)
FAST = Costs(update=0.002, acting=0.0001, trajectory_step=1e-5, list_slice=1e-5, setup=2)


@pytest.fixture
def advice(tmp_path):
    return lambda **run: {each.topic: each.text for each in sacnb.diagnose(make_run(tmp_path / "run", **run)).advice}


def test_the_parts_add_up_and_the_advice_is_ranked(tmp_path):
    diagnosis = sacnb.diagnose(make_run(tmp_path / "run", **GPU))
    assert list(diagnosis.seconds.values()) == [400, 300, 150, 60, 50, 40] and diagnosis.most_saved_seconds == 560
    ranked = [(each.topic, each.seconds) for each in diagnosis.advice]
    assert ranked == [("trainer", 560), ("Unity", 400), ("device", 300), ("freeze", 200)]
    assert "CUDA_VISIBLE_DEVICES to -1" in diagnosis.advice[2].text and "--torch-device" not in str(diagnosis)
    assert "3.0 ms a call on a GPU" in str(diagnosis) and "2.0 seconds whenever PPO updates" in diagnosis.advice[3].text


@pytest.mark.parametrize(
    ("run", "topic"),
    [
        ({}, "device"),
        (GPU | {"shapes": CAMERA}, "device"),
        (GPU | {"times": timers(acting=60)}, "device"),
        ({"times": timers(unity=100)}, "Unity"),
        ({"times": timers(update=5, around=5)}, "freeze"),
        ({"times": timers(unity=50_000)}, "trainer"),
        ({}, "version"),
    ],
)
def test_advice_needs_its_figures(advice, run, topic):
    assert topic not in advice(**run)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_run_that_waits_for_unity_is_told_only_what_it_has_not_done(advice, is_tuned):
    given = {"env_settings": {"env_path": "a.exe" * is_tuned or None, "num_envs": 2 if is_tuned else "1"}}
    given |= {"engine_settings": {"no_graphics": is_tuned}}
    found = advice(
        times=timers(unity=4400, steps=(10**4, 10**5 * (1 + 9 * is_tuned), 10), mlagents_version="0.28.0"), **given
    )
    assert (
        "mostly waits for Unity" in found["Unity"]
        and "at most 1.13x" in found["Unity"]
        and "0.28.0" in found["version"]
        and "com.unity.ml-agents in Unity to 3.0 or later" in found["version"]
    )
    assert [way in found["Unity"] for way in ("Editor", "--num-envs", "--no-graphics", "more agents")] == [
        not is_tuned
    ] * 4


def test_a_poca_run_is_diagnosed_and_promised_nothing(tmp_path, capsys):
    run = make_run(tmp_path / "run", times=json.loads(json.dumps(timers()).replace("PPO", "POCA")))
    config = run / "configuration.yaml"
    config.write_text(config.read_text(encoding="utf-8").replace("ppo", "poca"), encoding="utf-8")
    assert main(["inspect", str(run)]) == 0
    printed = capsys.readouterr().out
    assert "POCA update" in printed and "no trainer for POCA" in printed and "updates: 0" in printed


def test_two_runs_are_compared_per_step_even_after_a_resume(tmp_path, capsys):
    slow = make_run(tmp_path / "slow")
    resumed = make_run(tmp_path / "resumed", times=timers(steps=(1_050_000, 3_000_000, 40), acting=100, unity=600))
    comparison = sacnb.compare_runs(slow, resumed)
    assert comparison.steps == (10**6, 2 * 10**6) and comparison.ms_per_step["acting"] == (0.3, 0.05)
    assert main(["compare", str(slow), str(resumed)]) == 0 and "2.00x the speed of slow" in capsys.readouterr().out


def projected(run, baseline=BASELINE, variant=FAST):
    return projection_of(
        read_run(run), sacnb.load_workload(run=run, behavior="My Agent"), "fast", "cpu", baseline, variant
    )


def test_each_part_is_its_calls_times_their_cost_here(tmp_path):
    projection = projected(make_run(tmp_path / "run"))
    assert [part.after_seconds for part in projection.parts] == pytest.approx([6, 10, 10, 400, 2.2, 40])
    assert projection.after_seconds == pytest.approx(468.2) and projection.range_seconds is None
    assert "for 10 agents a call, as in the run" in str(projection)


@pytest.mark.parametrize(
    ("names", "is_native", "left"),
    [
        (["curiosity"], True, 0.33),
        (["curiosity"], False, 0.67),
        (["rnd"], True, 0.88),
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
    projection = projected(make_run(tmp_path / "run", {"My Agent": {}, "Other": {}}, times))
    assert [part.after_seconds for part in projection.parts] == pytest.approx([3, 5, 10, 400, 2.2, 40 + 560 / 2])


@pytest.mark.slow
def test_bench_needs_only_the_folder_and_every_output_has_the_projection(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "a&b", **GPU)
    words = "bench --run a&b --rounds 3 --seconds 0.01 --out r.json --report r.html --plot r.svg"
    assert main(words.split()) == 0
    saved, loaded = json.loads((tmp_path / "r.json").read_bytes()), sacnb.load_result("r.json")
    assert 440 < saved["projection"]["after_seconds"] < saved["projection"]["before_seconds"] == 1000
    assert json.loads(loaded.to_json()) == saved
    printed, page = capsys.readouterr().out, (tmp_path / "r.html").read_text(encoding="utf-8")
    for text in (printed, page):
        assert "with fast it would take about" in text and "trainer_type: sacnb_ppo" in text
        assert ("which was not measured here" in " ".join(text.split())) != torch.cuda.is_available()
    assert "a&amp;b took" in page and "s time went" in (tmp_path / "r.svg").read_text(encoding="utf-8")
