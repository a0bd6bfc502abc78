"""What timers.json says, also where it is easy to misread."""

import copy
import json

import pytest
from runs import PLAIN, SAC, STEPPING, make_run, node, renamed, timer, timers

import sacnb


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "run_logs").mkdir(exist_ok=True)
        (tmp_path / "run_logs" / "timers.json").write_text(json.dumps(content), encoding="utf-8-sig")
        return sacnb.read_timers(tmp_path)

    return read


def test_a_plain_run_is_counted_once(read):
    run = read(PLAIN)
    assert (run.summary()["updates"], run.summary()["update_ms"], run.summary()["update_share"]) == (2000, 30, 0.6)
    assert run.breakdown() == {
        "SAC update": 60,
        "sampling around it": 20,
        "acting": 5,
        "environment": 9,
        "messages and collecting": 1,
        "everything else": 5,
    }


def test_a_threaded_run_is_recognized(read):
    run = read(
        timer(
            85, env_step=STEPPING | {"total": 84}, trainer_threads=timer(0, thread_root=timer(0, 0, _update_policy=SAC))
        )
    )
    assert run.threaded


def test_a_ppo_behaviour_beside_sac_is_counted_apart(read):
    both = timer(95, TorchPPOOptimizer__update=timer(14)) | {}
    both["children"] |= SAC["children"]
    run = read(timer(100, _update_policy=both))
    assert run.breakdown()["other trainers' updates"] == 15


def test_ppos_updates_count_where_there_are_no_others(read):
    run = read(timer(10, _update_policy=timer(5, TorchPPOOptimizer__update=timer(4, 8))))
    assert (run.summary()["updates"], run.summary()["update_ms"]) == (8, 500)


def test_other_json_is_named(read):
    with pytest.raises(sacnb.InputError, match="timers.json: not ML-Agents' timers.json"):
        read({"variants": []})


def test_start_up_and_export_are_no_part_of_the_loop(read):
    run = read(timers(play=600))
    assert (run.total_seconds, run.loop_seconds) == (1570, 960)
    assert "everything else" not in run.breakdown()
    assert (run.breakdown()["start-up and waiting for Play"], run.breakdown()["export"]) == (600, 10)


def test_a_restarted_workers_copy_of_the_timers_is_not_counted(read):
    tree = timers()
    plain = read(timers())
    worker = node(tree, "worker_root")
    worker["children"] |= copy.deepcopy(tree["children"]) | {"run_training.setup": timer(0)}
    worker["total"] += tree["total"]
    assert (read(tree).others, read(tree).by_algorithm) == (plain.others, plain.by_algorithm)
    assert plain.updates == 3000


def test_checkpoints_are_no_trajectories(read):
    tree = timers()
    node(tree, "process_trajectory")["children"]["RLTrainer._checkpoint"] = timer(45, 2)
    assert (read(tree).others["trajectories"], read(tree).others["checkpoints"]) == (15, 45)


@pytest.mark.parametrize(("polls", "seconds"), [(87_000, 0), (100, 498)])
def test_an_idle_trainer_thread_is_not_at_work(read, polls, seconds):
    thread = timer(0, thread_root=timer(0, 0, process_trajectory=timer(500, polls)))
    assert read(timer(510, env_step=STEPPING, trainer_threads=thread)).others["trajectories"] == seconds


def test_the_players_are_counted_and_each_works_its_share(read):
    run = read(timers(players=4))
    assert (run.players, run.unity_seconds) == (4, 320)
    assert 0 < run.others["environment"] < 40


def test_another_plugins_updates_count_under_its_own_name(read):
    run = read(renamed(PLAIN, "TorchSAC", "DQN"))
    assert (run.updates, run.breakdown()["DQN update"]) == (2000, 60)
    assert "note" not in run.summary()
    assert list(run.by_algorithm) == ["dqn"]
    assert run.by_algorithm["dqn"].loop_seconds == 80


def with_a_wait(tree, seconds):
    """The same run, with one step that took this much longer."""
    for name in ("env_step", "TrainerController.advance", "TrainerController.start_learning"):
        node(tree, name)["total"] += seconds
    return tree | {"total": tree["total"] + seconds}


def test_the_wait_after_stop_in_the_editor_is_not_unitys_work(read):
    """ML-Agents waits for Play again, inside a last step, while no worker reports."""
    tree = with_a_wait(timers(play=0), 60)
    node(tree, "env_step")["count"] += 1
    run = read(tree)
    assert run.loop_seconds == 960
    assert run.loop_parts == read(timers()).loop_parts


def test_a_wait_for_a_threaded_trainer_is_no_lost_player(read):
    assert read(with_a_wait(timers(play=0), 60)).loop_seconds == 1020


def with_a_spawned_restart(tree, players):
    worker = node(tree, "worker_root")
    worker["children"]["steps_from_proto"] = timer(0, 2 * players)  # for two resets
    node(worker, "UnityEnvironment.step")["children"]["steps_from_proto"] = timer(1, 100_000)
    return tree


def test_stop_and_play_again_on_windows_is_the_time_that_no_worker_reported(read):
    run = read(with_a_spawned_restart(with_a_wait(timers(play=0), 60), 1))
    assert run.breakdown()["waiting for a lost or paused player"] == 60
    assert run.loop_parts == read(timers()).loop_parts


@pytest.mark.parametrize(("restart", "players"), [("forked", 1), ("forked", 4), ("spawned", 4)])
@pytest.mark.parametrize(("timeout", "is_estimated"), [(60, False), (10, True)])
def test_a_restart_under_stock_withholds_the_estimate_if_its_wait_could_matter(
    tmp_path, players, restart, timeout, is_estimated
):
    tree = with_a_wait(timers(players=players), timeout)
    worker = node(tree, "worker_root")
    worker["total"] += timeout * players
    if restart == "forked":
        worker["children"] |= timers(players=players)["children"]
    else:
        with_a_spawned_restart(tree, players)
    run = make_run(tmp_path / "run", times=tree, env_settings={"num_envs": players, "timeout_wait": timeout})
    diagnosis = sacnb.diagnose(run)
    assert "messages, collecting and waiting for a lost player" in diagnosis.seconds
    assert diagnosis.seconds["start-up and waiting for Play"] == 30
    assert ("would take" in diagnosis.answer[1]) == bool(diagnosis.advice) == is_estimated
