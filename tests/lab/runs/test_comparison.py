"""Two runs: which was faster, and did they learn the same?"""

import json
import re

import numpy as np
import pytest
from runs import STARTED, make_run, renamed, timers, write_events
from scipy import stats

import sacnb
from sacnb.lab.cli import main

REWARD = "Environment/Cumulative Reward"


def learning(top=10.0, seconds=10, steps=range(1, 21), **others):
    """It rises to `top` in ten summaries."""
    return [(1000 * n, seconds * place, {REWARD: top * min(1, n / 10), **others}) for place, n in enumerate(steps, 1)]


@pytest.fixture
def slow(tmp_path):
    write_events(run := make_run(tmp_path / "slow"), learning())
    return run


def test_speeds_are_per_step_and_leave_out_the_wait_for_play(slow, tmp_path):
    later = make_run(tmp_path / "later", times=timers(steps=(50_000, 2_000_000, 40), acting=100, unity=520, play=9000))
    comparison = sacnb.compare_runs(slow, later)
    assert comparison.steps == (10**6, 2 * 10**6)
    assert comparison.ms_per_step["acting"] == (0.3, 0.05)
    assert "2.00x the speed of slow" in comparison.headline
    assert comparison.outside_seconds == (40, 9010)
    assert comparison.answer[0].startswith("later was faster.")
    assert sacnb.compare_runs(later, slow).answer[0].startswith("later was faster.")
    assert sacnb.compare_runs(slow, slow).answer[0].startswith("Neither was clearly faster.")
    assert comparison.answer[1] == "What else differed: steps (1,000,000 against 2,000,000)."
    assert "is unknown" in comparison.answer[2]
    assert comparison.differences == {"steps": ("1,000,000", "2,000,000")}


@pytest.mark.parametrize(
    ("rows", "verdict", "said"),
    [
        (learning(10.2, seconds=2), "alike", "slow took 100 seconds and other 20 seconds"),
        (
            learning(5),
            "different",
            "slow learned more: up to step 20,000, reward came to 10.0 in slow and 5.00 in other",
        ),
        (learning(steps=range(1, 6)), "alike", "up to step 5,000"),
        (learning(steps=[1, 2]), "too short", "too few"),
    ],
)
def test_rewards_are_compared_where_both_runs_have_them(slow, tmp_path, rows, verdict, said):
    write_events(other := make_run(tmp_path / "other"), rows)
    comparison = sacnb.compare_runs(slow, other)
    assert comparison.learning[0].verdict == verdict
    assert said in comparison.answer[1]
    assert "One run of each proves little" in comparison.answer[-1]


def test_a_resume_goes_on_without_its_pause_and_inference_does_not_count(slow, tmp_path):
    other = make_run(tmp_path / "other")
    write_events(other, learning(steps=range(1, 13)))
    write_events(other, learning(steps=range(11, 21)), began=STARTED + 86_400)
    write_events(other, learning(0, steps=range(21, 25)), began=STARTED + 99_000, has_updated=False)
    whole, resumed = sacnb.compare_runs(slow, other).learning[0].curves
    assert (resumed.steps, resumed.values, resumed.seconds[-1]) == (whole.steps, whole.values, 220)


def test_a_run_that_is_still_going_has_its_rewards_compared(slow, tmp_path):
    file = write_events(other := make_run(tmp_path / "other"), learning())
    file.write_bytes(file.read_bytes()[:-9])
    (other / "run_logs" / "timers.json").unlink()
    comparison = sacnb.compare_runs(slow, other)
    assert not comparison.ms_per_step
    assert "no timers.json" in comparison.notes[0]
    assert "19,000" in str(comparison)
    assert b"a step" not in sacnb.plot_comparison(comparison).encoded("svg")  # it has only the curves


def test_it_has_elo_and_what_else_differed_in_every_output(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = make_run(tmp_path / "a&b", env_settings={"num_envs": 1, "base_port": 1})
    changed = {"My Agent": {"trainer_type": "sacnb_ppo", "hyperparameters": {"batch_size": 32, "buffer_size": 64}}}
    second = make_run(tmp_path / "$b$", changed, env_settings={"num_envs": 4, "base_port": 2})
    for run, host in ((first, "desk"), (second, "lab.example.org")):
        write_events(run, learning(**{"Self-play/ELO": 1200.0}), host=host)
    assert main(["compare", str(first), str(second), "--json", "--plot", "c.svg", "--report", "c.html"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [each["measure"] for each in printed["learning"]] == ["reward", "ELO"]
    assert printed["differences"] == {
        "trainer_type": ["ppo", "sacnb_ppo"],
        "hyperparameters.batch_size": ["16", "32"],
        "machine": ["desk", "lab.example.org"],
        "environments": ["1", "4"],
    }
    page, plot = ((tmp_path / name).read_text(encoding="utf-8") for name in ("c.html", "c.svg"))
    assert "a&amp;b" in page
    assert "a&b" not in page
    assert "ELO came to 1,200" in page
    assert "ELO" in plot


def test_the_panel_compares_marks_and_exports(slow, tmp_path):
    panel = sacnb.ComparePanel(slow, folder=tmp_path / "exports")
    assert panel.run().wait() is None
    assert "two runs" in panel.error
    panel.paths[1].value = f'"{slow}"'
    assert panel.run().wait().names == ("Run 1 (slow)", "Run 2 (slow)")
    assert "learned alike" in panel.reading.value
    panel.export()
    assert {"report.html", "comparison.json", "comparison.png"} <= {file.name for file in tmp_path.glob("exports/*/*")}
    panel.paths[0].value = "elsewhere"
    assert "the first run" in panel.state.mark


@pytest.mark.parametrize(
    ("other", "evidence"),
    [
        ({"behaviors": {"Walker": {}}}, "One trained My Agent, and the other Walker"),
        ({"behaviors": {"My Agent": {}, "Walker": {}}}, "and the other My Agent and Walker"),
        (
            {"shapes": {"observations": [9], "continuous": 2, "branches": [3, 2]}},
            "values of My Agent are 8 in one, and 9",
        ),
        ({"shapes": {"observations": [8], "continuous": 2}}, "action branches"),
    ],
)
def test_runs_of_different_tasks_get_no_verdict_on_speed(tmp_path, other, evidence):
    first = make_run(tmp_path / "first")
    faster = renamed(timers(acting=30, unity=32), "MyAgent", "Walker" if "behaviors" in other else "MyAgent")
    second = make_run(tmp_path / "second", times=faster, **other)
    comparison = sacnb.compare_runs(first, second)
    assert comparison.headline.startswith("No verdict on speed")
    assert evidence in comparison.headline
    assert not re.search(r"\dx|faster", str(comparison))


def test_the_panel_asks_for_a_second_run_in_place_of_the_example(slow):
    example = sacnb.example_folder()
    given = sacnb.ComparePanel(slow, example / "later" / "with_sacnb")
    typed = sacnb.ComparePanel(example / "run", example / "later" / "with_sacnb")
    assert not typed.request.value
    typed.paths[0].value = str(slow)
    for panel in (given, typed):
        panel.press_run()
        assert panel.wait() is None
        assert "Give two runs" in panel.request.value
        assert panel.error is None


def test_the_panel_takes_several_seeds_a_side(tmp_path):
    a, b, c, d = (make_run(tmp_path / name, times=timers(unity=300 + 9 * index)) for index, name in enumerate("abcd"))
    panel = sacnb.ComparePanel([a, b])
    panel.paths[1].value = f'"{c}"; {d};'
    assert panel.run().wait() == sacnb.compare_runs([a, b], [c, d])
    assert panel.outcome.seeds == (2, 2)


def test_the_plugins_defaults_are_not_listed_as_differences():
    example = sacnb.example_folder()
    differences = sacnb.compare_runs(example / "run", example / "later" / "with_sacnb").differences
    assert differences.keys() == {"trainer_type", "loop", "hyperparameters.optimizations"}


def seeds(folder, name, tops, acting=300):
    runs = []
    for seed, top in enumerate(tops):
        run = make_run(folder / f"{name}{seed}", times=timers(acting=acting + 10 * seed), env_settings={"seed": seed})
        write_events(run, learning(top))
        runs.append(run)
    return runs


@pytest.mark.parametrize(
    ("tops", "verdict", "said"),
    [
        ([10.1, 10.0, 10.2], "alike", "They learned alike"),
        ([5.0, 5.2, 5.4], "different", "a0 and 2 other seeds learned more"),
        ([6.0, 10.0, 14.0], "unclear", "More seeds must tell"),
    ],
)
def test_several_seeds_give_intervals_and_show_the_threshold(tmp_path, capsys, tops, verdict, said):
    first = seeds(tmp_path, "a", [9.9, 10.0, 10.1])
    second = seeds(tmp_path, "b", tops, acting=0)
    assert main(["compare", *map(str, first), "--against", *map(str, second), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    (learned,) = printed["learning"]
    expected = stats.ttest_ind(np.float32(tops), np.float32([9.9, 10.0, 10.1]), equal_var=False).confidence_interval()
    assert learned["interval"] == pytest.approx(expected, abs=1e-4)
    assert learned["verdict"] == verdict
    assert said in printed["answer"][1]
    assert f"up to ±{learned['threshold']:.2f}"[:10] in printed["answer"][1]
    low, high = printed["speed_interval"]
    assert 1.4 < low < 970 / 670 < high < 1.5
    assert f"(95% interval: {low:.2f} to {high:.2f})" in printed["answer"][0]
    assert "proves little" not in str(printed["answer"])
    assert not printed["notes"]


def test_a_seed_with_other_settings_is_named_and_a_repeated_one_is_refused(tmp_path, capsys):
    first = seeds(tmp_path, "a", [10, 10])
    odd = make_run(tmp_path / "odd", {"My Agent": {"hyperparameters": {"batch_size": 8}}})
    comparison = sacnb.compare_runs([*first, odd], first[0])
    assert "odd differs from a0 in more than its seed" in comparison.notes[0]
    assert "proves little" in comparison.answer[-1]
    assert b"a0 and 2 other seeds" in sacnb.plot_comparison(comparison).encoded("svg")
    with pytest.raises(sacnb.InputError, match="given twice"):
        sacnb.compare_runs([first[0], first[0]], first[1])
    assert main(["compare", *map(str, [*first, odd])]) == 2
    assert "--against" in capsys.readouterr().err
