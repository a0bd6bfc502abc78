"""Folders that the real `mlagents-learn` wrote, for each history and ending. The stand-in player knows the truth."""

import itertools
import json
import shutil
import time

import mlagents_learn
import pytest
from launches import ENDLESS, SUMMARY_FREQ, config, launch
from runs import timers, write_events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.readers.events import ENTROPY, read_log
from sacnb.lab.readers.history import Activity, read_history
from sacnb.lab.readers.timers import read_timer_file
from sacnb.lab.runs.timers import LOST

pytestmark = mlagents_learn.MARKS
STEPS = 3600  # of each launch
FLAGS = {
    "fresh": [],
    "resumed": ["--resume"],
    "forced": ["--force"],
    "init_path": [],
    "watched": ["--resume", "--inference"],
}


def near(truth):
    return pytest.approx(truth, rel=0.1)


def train(folder, *flags, steps=STEPS, player=(), **settings):
    with launch(folder, config(max_steps=steps, **settings), *flags, player=player) as launched:
        return launched.finish()


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A finished stock run. Its files keep the times in them when they are copied."""
    return train(tmp_path_factory.mktemp("earlier"))


@pytest.fixture
def resumable(earlier, tmp_path):
    shutil.copytree(earlier.run, tmp_path / "results" / "run")
    return tmp_path


def words(text):
    return " ".join(str(text).split())


def assert_progress(run, launched, history, first_step, is_going):
    found = sacnb.inspect_file(run)
    progress = found["progress"]["Ball"]
    assert progress["is_going"] is is_going
    assert ("still going" if is_going else "was killed") in progress["sentence"]
    assert progress["step"] == near(first_step + launched.steps_when_frozen)
    if history == "watched":
        assert "--inference" in progress["sentence"]
        assert progress["seconds_left"] is None
        assert found["steps"] == near(first_step)
        return
    made = progress["step"] - first_step
    pace = launched.pace(made - 9 * SUMMARY_FREQ, made)
    assert progress["steps_per_second"] == near(pace)
    assert progress["seconds_left"] == near((ENDLESS - progress["step"]) / pace)
    assert found["behaviors"]["Ball"]["batch_size"] == sacnb.load_workload("3DBall", run=run).batch_size == 32
    assert not found.keys() & {"total_seconds", "diagnosis", "steps"}  # any timers are of batch 64
    assert found["checkpoints"] == ["Ball"] * (history == "resumed")


def assert_ended(launched, history, first_step, trainer):
    found = sacnb.inspect_file(launched.run)
    answer = found["diagnosis"]["answer"]
    assert "progress" not in found
    assert LOST not in found["seconds"]
    if history == "watched":
        assert "--inference" in answer[0]
        assert f"trained Ball to step {found['steps']:,}" in answer[1]
        assert found["steps"] == near(first_step)
        assert not found["diagnosis"]["advice"]
        return
    journal = launched.journal
    assert found["steps"] == near(first_step + launched.steps)
    assert found.get("timed_steps", found["steps"]) == near(launched.steps)
    assert found.get("resumed", False) == (history == "resumed")
    assert found["behaviors"]["Ball"]["batch_size"] == 32
    assert found["updates"] == pytest.approx(launched.steps / 32, rel=0.2)  # a buffer's remainder is dropped
    times = sacnb.read_timers(launched.run)
    assert times.loop_seconds == pytest.approx(journal[-1, 1] - journal[1, 0], rel=0.1, abs=0.3)
    assert ("It used sacnb already" if trainer == "sacnb_ppo" else "With sacnb it would take") in answer[1]


def assert_compared(run, earlier, history, last_step, trainer, threaded):
    comparison = sacnb.compare_runs(earlier.run, run)
    assert comparison.learning[0].curves[1].steps[-1] == near(last_step)
    if history == "watched":
        assert comparison.learning[0].verdict == "alike"
        assert not comparison.differences
        return
    assert comparison.differences["hyperparameters.batch_size"] == ("64", "32")
    assert ("loop (stock against fast)" in comparison.answer[1]) == (trainer == "sacnb_ppo")
    assert ("threaded" in comparison.differences) == threaded


def matrix():
    """Half of the cells are exhaustive. The others still have every pair of history, trainer and threading."""
    for (row, history), (column, trainer) in itertools.product(enumerate(FLAGS), enumerate(["ppo", "sacnb_ppo"])):
        threaded = (row + column) % 2 == 1
        yield pytest.param(history, trainer, threaded)
        yield pytest.param(history, trainer, not threaded, marks=pytest.mark.exhaustive)


@pytest.mark.filterwarnings("ignore::sacnb.SacnbWarning")
@pytest.mark.parametrize(("history", "trainer", "threaded"), list(matrix()))
def test_every_ending_of_every_history(tmp_path, earlier, history, trainer, threaded):
    settings = {"trainer": trainer, "threaded": threaded, "batch_size": 32}
    if history == "init_path":
        settings["init_path"] = str(earlier.run / "Ball" / "checkpoint.pt")
    first_step = earlier.steps if "--resume" in FLAGS[history] else 0
    for ending in ("interrupted", "finished"):
        if FLAGS[history]:
            shutil.copytree(earlier.run, tmp_path / ending / "results" / "run")

    killed = tmp_path / "killed"
    with launch(tmp_path / "interrupted", config(**settings), *FLAGS[history]) as launched:
        launched.wait_until(lambda: launched.steps >= STEPS + 2 * SUMMARY_FREQ)
        with launched.frozen():
            launched.steps_when_frozen = launched.steps
            shutil.copytree(launched.run, killed)
        assert_progress(killed, launched, history, first_step, is_going=True)
        launched.interrupt()
    assert_progress(killed, launched, history, first_step, is_going=False)
    assert_ended(launched, history, first_step, trainer)
    for run, steps in ((killed, launched.steps_when_frozen), (launched.run, launched.steps)):
        assert_compared(run, earlier, history, first_step + steps * (history != "watched"), trainer, threaded)

    if history != "watched":  # which never ends by itself
        finished = train(tmp_path / "finished", *FLAGS[history], steps=int(first_step) + STEPS, **settings)
        assert_ended(finished, history, first_step, trainer)


@pytest.mark.alone
@pytest.mark.parametrize("trainer", ["ppo", "sacnb_ppo"])
def test_unitys_own_work_is_what_the_player_measured(tmp_path, trainer):
    """The figure includes the round trip, which takes up to 10 ms with a pure-Python protobuf on both sides."""
    launched = train(tmp_path, steps=300, trainer=trainer, player=["--step-ms", 150])
    journal = launched.journal
    assert sacnb.read_timers(launched.run).unity_seconds == near((journal[:, 1] - journal[:, 0]).sum())


@pytest.mark.parametrize("trainer", ["ppo", "sacnb_ppo"])
def test_a_resume_at_max_steps_is_named(resumable, earlier, trainer):
    launched = train(resumable, "--resume", trainer=trainer)
    found = sacnb.inspect_file(launched.run)
    took, _, next_step = found["diagnosis"]["answer"]
    assert "at max_steps already" in took
    assert "raise max_steps" in next_step
    assert found["steps"] == near(earlier.steps)
    assert sacnb.compare_runs(earlier.run, launched.run).learning[0].verdict == "alike"


@pytest.mark.parametrize("trainer", ["ppo", "sacnb_ppo"])
def test_a_unity_that_never_steps_trained_nothing(tmp_path, trainer):
    with launch(tmp_path, config(trainer), player=["--hang-after", 1]) as launched:
        launched.wait_until(
            lambda: list(launched.run.glob("Ball/events*")) and (trainer == "ppo" or "sacnb trains" in launched.log)
        )
        time.sleep(2)
        assert "has written no summary" in sacnb.inspect_file(launched.run)["progress"]["Ball"]["sentence"]
        launched.interrupt()
    diagnosis = sacnb.diagnose(launched.run)
    assert "nothing was trained" in diagnosis.answer[0]
    assert not diagnosis.advice
    assert "would take" not in str(diagnosis)


def test_ctrl_c_during_a_threaded_update_is_the_updates_time(tmp_path):
    with launch(tmp_path, config(threaded=True, num_epoch=10**5)) as launched:
        launched.wait_until(lambda: launched.steps > 256)
        time.sleep(5)
        stalled = time.time() - launched.journal[-1, 1]
        launched.interrupt()
    diagnosis = sacnb.diagnose(launched.run)
    assert "lost" not in str(diagnosis)
    assert diagnosis.seconds["PPO update"] + diagnosis.seconds.get("sampling around it", 0) > stalled / 2
    assert "Python while Unity waited" in diagnosis.answer[0]


@pytest.mark.alone
def test_a_resume_without_a_config_that_never_gets_play_shows_the_earlier_training(resumable, earlier, capsys):
    with launch(resumable, None, "--resume", in_editor=True) as launched:
        launched.wait_until(lambda: "Play" in launched.log)
        launched.interrupt()
    assert main(["inspect", str(launched.run)]) == 0
    printed = words(capsys.readouterr().out)
    assert "Unity never connected" in printed
    assert f"trained Ball to step {sacnb.inspect_file(earlier.run)['steps']:,}" in printed
    assert sacnb.load_workload(run=launched.run).batch_size == 64


@pytest.mark.alone
def test_a_first_launch_without_a_config_that_never_gets_play_says_so(tmp_path):
    with launch(tmp_path, None, in_editor=True) as launched:
        launched.wait_until(lambda: "Play" in launched.log)
        assert "Unity has not connected" in sacnb.inspect_file(launched.run)["warnings"][-1]
        launched.interrupt()
    assert "Unity never connected" in sacnb.diagnose(launched.run).answer[0]
    with pytest.raises(sacnb.InputError, match="never connected.*name no behaviour"):
        sacnb.load_workload(run=launched.run)


def test_a_config_that_names_no_behaviour_gets_them_from_unity(tmp_path):
    defaults = config(max_steps=1200)["behaviors"]["Ball"]
    with launch(tmp_path, {"default_settings": defaults}) as launched:
        launched.finish()
    found = sacnb.inspect_file(launched.run)
    assert (list(found["behaviors"]), found["steps"]) == (["Ball"], near(launched.steps))


def test_a_resume_from_another_step_than_the_last_checkpoint(resumable, tmp_path):
    short = train(tmp_path / "short", steps=900)
    launched = train(resumable, "--resume", init_path=str(short.run / "Ball" / "checkpoint.pt"))
    assert launched.steps == near(STEPS - 900)
    assert sacnb.inspect_file(launched.run)["timed_steps"] == near(launched.steps)


def test_a_short_resume_after_a_kill_has_no_speed(resumable, earlier):
    with launch(resumable, config(checkpoint_interval=1000), "--resume") as launched:
        launched.wait_until(lambda: launched.steps > 1700)  # between two checkpoints
    saved = max(int(file.stem[5:]) for file in launched.run.glob("Ball/Ball-*.pt"))
    resumed = train(resumable, "--resume", steps=saved + 2 * SUMMARY_FREQ)
    assert sacnb.inspect_file(resumed.run)["timed_steps"] is None
    assert "how many steps" in sacnb.compare_runs(earlier.run, resumed.run).notes[0]


def test_a_resume_after_watching_counts_from_the_last_checkpoint(resumable):
    with launch(resumable, config(), "--resume", "--inference") as launched:
        launched.wait_until(lambda: launched.steps > 1500)
        launched.interrupt()
    resumed = train(resumable, "--resume", steps=STEPS + 900)
    activities = [each.activity for each in read_history(resumed.run).launches]
    assert activities == [Activity.TRAINED, Activity.MADE_NO_UPDATE, Activity.TRAINED]
    assert sacnb.inspect_file(resumed.run)["timed_steps"] == near(resumed.steps)


def test_an_unfinished_seed_is_left_out(tmp_path, earlier):
    with launch(tmp_path, config()) as launched:
        launched.wait_until(lambda: launched.steps > 5 * SUMMARY_FREQ)
    comparison = sacnb.compare_runs([earlier.run, launched.run], earlier.run)
    assert comparison.seeds == (1, 1)
    assert comparison.notes == ["run is left out, because it has not ended."]
    assert comparison.learning[0].curves[0].steps[-1] == STEPS


def test_a_restarted_player_under_stock_gets_no_estimate(tmp_path):
    player = ["--die-after", 100, "--once", tmp_path / "once"]
    diagnosis = sacnb.diagnose(train(tmp_path, "--timeout-wait", 30, player=player).run)
    assert "waiting for a lost player" in diagnosis.answer[0]
    assert "is unknown" in diagnosis.answer[1]
    assert not diagnosis.advice


def test_the_wait_for_a_last_step_under_stock_is_measured(tmp_path):
    with launch(tmp_path, config(), player=["--hang-after", 100]) as launched:
        launched.wait_until(lambda: len(launched.journal) == 100)
        time.sleep(6)
        silence = time.time() - launched.journal[-1, 1]
        launched.interrupt()
    assert sacnb.diagnose(launched.run).seconds[LOST] == near(silence)


def test_the_made_up_files_have_nothing_that_real_ones_lack(earlier, tmp_path):
    (tmp_path / "timers.json").write_text(json.dumps(timers()), encoding="utf-8")
    made_up, real = map(read_timer_file, (tmp_path, earlier.run))

    def paths(file):
        return {(*(above.name for above in timer.ancestors), timer.name) for timer in file.timers}

    assert paths(made_up) <= paths(real)
    assert made_up.metadata.keys() <= real.metadata.keys()
    (file,) = earlier.run.glob("Ball/events*")
    log = read_log(file)
    assert read_log(write_events(tmp_path, [(1, 1, {})])).statistics.keys() <= log.statistics.keys()
    logged = EventAccumulator(str(file)).Reload().Scalars(ENTROPY)
    assert [(each.step, each.value) for each in logged] == [(each.step, each.value) for each in log.statistics[ENTROPY]]
