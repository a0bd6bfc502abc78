"""Whole runs on small tasks: the plugin learns what the stock trainer learns."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tasks
from mlagents_learn import MARKS, command, mlagents_python, run

from sacnb.core.description import plugin_trainers

pytestmark = MARKS
HYPERPARAMETERS = {
    "ppo": {"batch_size": 64, "buffer_size": 256, "learning_rate": 0.003, "learning_rate_schedule": "constant"},
    "sac": {"batch_size": 64, "steps_per_update": 16, "learning_rate": 0.005, "init_entcoef": 0.05, "tau": 0.05},
}


@pytest.fixture(autouse=True)
def repeatable_stock_runs(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # ML-Agents starts behaviours in the order of a set


def scores_of(folder, task, trainer, steps, config=(), network=(), **sections):
    algorithm = "ppo" if "ppo" in trainer else "sac"
    behavior = {"trainer_type": trainer, "max_steps": steps, "hyperparameters": HYPERPARAMETERS[algorithm]}
    behavior |= {"reward_signals": {"extrinsic": {"gamma": 0.8}}, **sections}
    behavior["network_settings"] = {"hidden_units": 16, "num_layers": 1, **dict(network)}
    behaviors = {name.partition("?")[0]: behavior for name in getattr(tasks, task).names}
    player = ["--task", task, "--scores", str(folder / "scores.npy")]
    log = run(*command(folder, {"behaviors": behaviors, **dict(config)}, player=player), cwd=folder).stdout
    assert log.count("which matches the stock update") == (len(behaviors) if trainer != algorithm else 0)
    return np.load(folder / "scores.npy")


def stock_and_ours(folder, task, algorithm, steps, **settings):
    mlagents_python()  # installed before two threads ask for it
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(scores_of, folder / trainer, task, trainer, steps, **settings)
            for trainer in (algorithm, plugin_trainers()[algorithm])
        ]
    return [each.result() for each in runs]


def final(scores):
    return scores[-len(scores) // 10 :].mean(axis=0)


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("sac", marks=pytest.mark.exhaustive)])
def test_two_behaviours_explore_on_their_own(tmp_path, algorithm):
    theirs, ours = stock_and_ours(tmp_path, "Rivals", algorithm, 2500)
    assert abs(ours[:40, 2].mean()) < 0.15  # the correlation of their actions
    assert min(final(theirs)[:2]) > 0.6
    assert final(ours)[:2] == pytest.approx(final(theirs)[:2], abs=0.15)


def test_one_seed_gives_one_run_whatever_order_python_hashes_names_in(tmp_path, monkeypatch):
    runs = []
    for hash_seed in "14":  # the two orders of a set of these names
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        runs.append(scores_of(tmp_path / hash_seed, "Rivals", "sacnb_ppo", 800))
    np.testing.assert_equal(*runs)


def test_self_play(tmp_path):
    self_play = {"save_steps": 500, "team_change": 1000, "swap_steps": 250, "window": 2}
    theirs, ours = stock_and_ours(tmp_path, "Teams", "ppo", 3000, self_play=self_play)
    assert abs(ours[:40, 2].mean()) < 0.15
    assert min(*final(theirs)[:2], *final(ours)[:2]) > 0.6  # one team has a snapshot of a random age
    assert max(final(ours)[:2]) == pytest.approx(max(final(theirs)[:2]), abs=0.15)


def test_a_curriculum(tmp_path):
    learnt = {"measure": "reward", "behavior": "Agent", "threshold": -0.9, "min_lesson_length": 100}
    lessons = [{"name": "right", "value": 0.5, "completion_criteria": learnt}, {"name": "left", "value": -0.5}]
    config = {"environment_parameters": {"target": {"curriculum": lessons}}}
    both = stock_and_ours(tmp_path, "Lessons", "ppo", 6000, config=config)
    changes = [np.argmax(scores[:, 1] < 0) for scores in both]
    assert min(changes) > 16
    assert changes[1] == pytest.approx(changes[0], rel=0.5)
    for scores, change in zip(both, changes, strict=True):
        assert scores[change - 1, 0] > 0.25
        assert final(scores)[0] == pytest.approx(-0.5, abs=0.15)


def test_an_lstm_that_must_remember(tmp_path):
    memory = {"memory": {"memory_size": 16, "sequence_length": 4}}
    for scores in stock_and_ours(tmp_path, "Recall", "ppo", 4000, network=memory):
        assert scores[:5].mean() < 0.7
        assert final(scores)[0] > 0.9


def test_masks(tmp_path):
    theirs, ours = stock_and_ours(tmp_path, "Masks", "ppo", 3000)
    assert not ours[:, 1].any()  # no blocked choice is ever taken
    assert final(theirs)[0] > 0.8
    assert final(ours)[0] == pytest.approx(final(theirs)[0], abs=0.1)
