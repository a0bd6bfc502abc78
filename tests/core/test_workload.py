"""A workload has its algorithm's settings and defaults, on any machine."""

import dataclasses
import pickle

import psutil
import pytest

import sacnb

SHAPES = {"observations": [8], "continuous": 2}


@pytest.mark.parametrize(("trainer_type", "batch", "schedule"), [("sac", 128, "constant"), ("ppo", 1024, "linear")])
def test_the_constructor_and_the_loader_give_the_algorithms_defaults(trainer_type, batch, schedule):
    made = sacnb.Workload("Custom", trainer_type=trainer_type, **SHAPES)
    assert (made.batch_size, made.learning_rate_schedule) == (batch, schedule)
    assert made == sacnb.load_workload(trainer_type=trainer_type, **SHAPES)


def test_an_algorithms_settings_are_keywords_and_attributes_of_its_workloads():
    sac = sacnb.Workload("Mine", tau=0.1, **SHAPES)
    assert sac.tau == sac.setting("tau") == sac.settings()["tau"] == pickle.loads(pickle.dumps(sac)).tau == 0.1
    assert (dataclasses.replace(sac, batch_size=4).tau, dataclasses.replace(sac, tau=0.2).tau) == (0.1, 0.2)
    assert sac != sac.resized(tau=0.2)
    with pytest.raises(sacnb.InputError, match="beta is a setting of PPO"):
        sacnb.Workload("Mine", beta=0.1, **SHAPES)


def test_sizes_beyond_this_machine_are_refused_when_they_are_built(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    workload = sacnb.load_workload("Crawler")
    for call in (sacnb.build, sacnb.bench):
        with pytest.raises(sacnb.InputError, match="these sizes need about"):
            call(workload)
