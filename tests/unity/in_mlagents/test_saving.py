"""A kill, a full disk or an interrupt costs nothing that was saved before."""

import os
import signal
import sys
from contextlib import contextmanager, suppress

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

from trainers import play, trainer_for

import sacnb
from sacnb.lab.training.ball import NAME

BEHAVIOR = {"trainer_type": "sacnb", "time_horizon": 8, "network_settings": {"hidden_units": 8}}
SAVING = {"batch_size": 16, "steps_per_update": 1000, "save_replay_buffer": True}
needs_file_limits = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot limit a file's size")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_once(folder, hyperparameters=SAVING, **behavior):
    """A trainer that has gone on since it saved, and what it saved."""
    env = sacnb.BallBalance()
    trainer = trainer_for(
        env.behavior_specs[NAME], folder / NAME, hyperparameters=hyperparameters, **BEHAVIOR, **behavior
    )
    play(trainer, env, 20)
    trainer.save_model()
    before = files_in(folder)
    play(trainer, env, 20)
    return trainer, env, before


@contextmanager
def disk_full_at(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.windows
def test_no_file_is_under_its_name_before_it_is_whole(tmp_path, monkeypatch):
    trainer, env, before = saved_once(tmp_path)
    moments = []  # the folder as a kill would leave it, just before each file is complete
    monkeypatch.setattr(os, "fsync", lambda descriptor: moments.append(files_in(tmp_path)))
    trainer.save_model()
    after = files_in(tmp_path)
    renewed = {name for name, content in after.items() if before.get(name) != content}
    assert {"checkpoint.pt", f"{NAME}-{trainer.get_step}.pt", f"{NAME}-{trainer.get_step}.onnx"} < renewed
    for name in after:
        assert moments[0].get(name) == before.get(name)
        assert {moment.get(name) for moment in moments} <= {before.get(name), after[name]}
    assert len(moments) >= len(after) - 2  # all but the earlier numbered pair
    for name, content in moments[0].items():
        (tmp_path / NAME / name).write_bytes(content)
    trainer_for(env.behavior_specs[NAME], tmp_path / NAME, load=True, **BEHAVIOR)
    assert [name for name in moments[0] if ".partial" in name]
    assert not [*tmp_path.rglob("*.partial")]


@needs_file_limits
@pytest.mark.parametrize("variant", ["fast", "compact_images"])  # the second falls back to the stock buffer
def test_a_disk_too_full_for_the_replay_buffer_costs_a_warning(tmp_path, caplog, variant):
    trainer, env, before = saved_once(tmp_path, SAVING | {"optimizations": variant})
    play(trainer, env, 200)
    for size in (0, 3000, 50_000):
        caplog.clear()
        with disk_full_at(size):
            trainer.save_replay_buffer()
        assert "The replay buffer was not saved" in caplog.text
        assert files_in(tmp_path) == before


@needs_file_limits
def test_a_checkpoint_that_fails_along_the_way_costs_no_earlier_one(tmp_path, caplog):
    trainer, env, _ = saved_once(tmp_path, checkpoint_interval=100, keep_checkpoints=1)
    before = files_in(tmp_path)
    step = trainer.get_step
    with disk_full_at(1000):
        play(trainer, env, 20)
    assert "training goes on" in caplog.text
    assert trainer.get_step > step + 100
    assert files_in(tmp_path) == before


def test_an_interrupt_that_a_library_swallows_still_ends_the_start_up(tmp_path, monkeypatch):
    def swallowing(*arguments):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("sacnb.native.engine.NativeEngine.self_test", swallowing)
    with pytest.raises(KeyboardInterrupt):
        trainer_for(sacnb.BallBalance().behavior_specs[NAME], tmp_path, **BEHAVIOR)


def test_an_interrupt_leaves_each_saved_reward_beside_its_step(tmp_path, monkeypatch):
    trainer, env, _ = saved_once(tmp_path, SAVING)
    report = trainer.recording.report
    monkeypatch.setattr(trainer.recording, "report", lambda row: signal.raise_signal(signal.SIGINT) or report(row))
    with pytest.raises(KeyboardInterrupt):
        play(trainer, env, 200)
    assert len(trainer.recording.rewards) == len(trainer.learner.replay)


def test_the_end_of_a_run_writes_the_replay_buffer_once(tmp_path, caplog):
    caplog.set_level("INFO", "sacnb.unity.plugin")
    trainer, _, _ = saved_once(tmp_path)
    trainer.save_model()
    assert caplog.text.count("Saving the replay buffer") == 2  # for the two calls of `save_model`
