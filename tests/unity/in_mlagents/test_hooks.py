"""What sacnb's patches and its loop expect of ML-Agents."""

import inspect

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

from mlagents.trainers import learn, settings
from mlagents.trainers.env_manager import EnvManager
from mlagents.trainers.trainer_controller import TrainerController

from sacnb.unity.plugin import customized, hooks, signatures


def test_the_functions_that_sacnb_relies_on_have_their_known_signatures():
    assert not signatures.changed_functions()
    pinned = {name for functions in signatures.SIGNATURES.values() for name in functions}
    assert {f"{owner.__name__}.{name}" for owner, name, _ in hooks.RUN_PATCHES} <= pinned
    assert len(inspect.signature(settings.strict_to_cls).parameters) == 2


def test_a_changed_or_missing_function_is_named(monkeypatch):
    monkeypatch.setattr(EnvManager, "_step", lambda self, timeout: [])
    monkeypatch.delattr(EnvManager, "on_training_started")
    expected = "this ML-Agents has changed EnvManager._step, EnvManager.on_training_started"
    assert customized.why_no_own_loop(None) == expected


def test_a_function_that_has_changed_is_not_patched(monkeypatch, caplog):
    for owner, name, _ in hooks.RUN_PATCHES:
        monkeypatch.setattr(owner, name, inspect.getattr_static(owner, name))  # so that it is put back
    changed = lambda self, quietly: None  # noqa: E731
    monkeypatch.setattr(TrainerController, "_save_models", changed)
    hooks._patch_run.__wrapped__()
    assert TrainerController._save_models is changed
    assert "has changed TrainerController._save_models, so this patch is left out" in caplog.text


def test_the_stock_factory_and_worker_are_recognized():
    factory = learn.create_environment_factory("game", False, False, 7, 1, 60, 5005, None, "logs")
    assert customized.why_no_own_loop(factory) is None
    assert customized.arguments_for(factory)(2, [])["seed"] == 9
