import json

import pytest

import sacnb


def timer(total, count=1, **children):
    return {
        "total": total,
        "count": count,
        "children": {name.replace("__", "."): node for name, node in children.items()},
    }


SAC = timer(80, OffPolicyTrainer___update_policy=timer(80, TorchSACOptimizer__update=timer(60, 2000)))
STEPPING = timer(15, TorchPolicy__evaluate=timer(5), worker_root=timer(99, UnityEnvironment__step=timer(9)))
PLAIN = timer(100, env_step=STEPPING, trainer_advance=timer(84, _update_policy=SAC))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "run_logs").mkdir(exist_ok=True)
        (tmp_path / "run_logs" / "timers.json").write_text(json.dumps(content), encoding="utf-8-sig")
        return sacnb.read_timers(tmp_path)

    return read


def test_a_plain_run_is_counted_once_and_projected(read):
    run = read(PLAIN)
    assert (run.summary()["updates"], run.summary()["update_ms"], run.summary()["update_share"]) == (2000, 30, 0.6)
    assert run.breakdown() == {
        "SAC update": 60,
        "sampling around it": 20,
        "acting": 5,
        "environment": 10,
        "everything else": 5,
    }
    assert run.project(4).after == 40


def test_a_threaded_run_goes_no_lower_than_its_stepping(read):
    run = read(
        timer(
            85, env_step=STEPPING | {"total": 84}, trainer_threads=timer(0, thread_root=timer(0, 0, _update_policy=SAC))
        )
    )
    assert run.threaded and run.project(2).after == 45 and run.project(100).after == 14


def test_a_ppo_behaviour_beside_sac_is_not_sped_up(read):
    both = timer(95, TorchPPOOptimizer__update=timer(14)) | {}
    both["children"] |= SAC["children"]
    run = read(timer(100, _update_policy=both))
    assert run.project(4).after == 40 and run.breakdown()["other trainers' updates"] == 15


def test_ppos_updates_count_where_there_are_no_others(read):
    run = read(timer(10, _update_policy=timer(5, TorchPPOOptimizer__update=timer(4, 8))))
    assert (run.summary()["updates"], run.summary()["update_ms"]) == (8, 500)
    with pytest.raises(sacnb.InputError, match="no SAC or PPO updates"):
        read(timer(10, _update_policy=timer(5, TorchPOCAOptimizer__update=timer(4)))).project(2)


def test_other_json_is_named(read):
    with pytest.raises(sacnb.InputError, match="timers.json: not ML-Agents' timers.json"):
        read({"variants": []})
