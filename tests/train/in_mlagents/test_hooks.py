"""What sacnb's patches and its loop expect of ML-Agents."""

import inspect

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

from mlagents.trainers import learn, settings
from mlagents.trainers.subprocess_env_manager import SubprocessEnvManager

from sacnb.train.plugin import hooks, run as loops

SIGNATURES = {
    "create_worker": "worker_id step_queue env_factory run_options",
    "create_server": "self",
    "poll_for_timeout": "self poll_callback",
    "start_learning": "self env_manager",
    "_create_trainers_and_managers": "self env_manager behavior_ids",
    "advance": "self env_manager",
    "_save_models": "self",
    "save_state": "path",
}


def parameters(function):
    """Of ML-Agents' own function, under any patch and under its `timed` decorator."""
    function = inspect.unwrap(function)
    function = inspect.getclosurevars(function).nonlocals.get("func", function)
    return " ".join(inspect.signature(function).parameters)


def test_the_patched_functions_have_their_known_signatures():
    assert {name: parameters(getattr(owner, name)) for owner, name, _ in hooks.RUN_PATCHES} == SIGNATURES
    assert parameters(SubprocessEnvManager.__init__) == "self env_factory run_options n_env"
    assert len(parameters(settings.strict_to_cls).split()) == 2


def test_the_stock_factory_and_worker_are_recognized():
    factory = learn.create_environment_factory("game", False, False, 7, 1, 60, 5005, None, "logs")
    assert loops.why_stock_loop(factory) is None
    assert hooks._arguments_for(factory)(2, [])["seed"] == 9
