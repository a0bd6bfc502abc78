"""The check sees each single tensor, and tells rounding from error."""

import itertools

import check_errors
import pytest
import torch

import sacnb
from sacnb.core.cases import run_cases
from sacnb.core.check import Reference, check, record_reference
from sacnb.core.strategies import blend_one_by_one

pytestmark = pytest.mark.filterwarnings("ignore::sacnb.SacnbWarning")
KINDS = {
    "vectors": {},
    "lstm": {"memory_size": 4, "sequence_length": 4},
    "goal": {"observations": [[5], [2]], "goals": [1]},
    "entities": {"observations": [[5], [3, 2]]},
    "simple": {"observations": [[1, 20, 20]]},
    "nature_cnn": {"observations": [[1, 36, 36]], "vis_encode_type": "nature_cnn"},
    "match3": {"observations": [[1, 5, 5]], "vis_encode_type": "match3"},
    "resnet": {"observations": [[1, 15, 15]], "vis_encode_type": "resnet"},
}


def every_network():
    for kind, algorithm in itertools.product(KINDS, ["sac", "ppo"]):
        marks = [] if kind == "vectors" else [pytest.mark.slow]
        if (kind, algorithm) == ("resnet", "sac"):  # four copies of the encoder that PPO's case has too
            marks.append(pytest.mark.exhaustive)
        yield pytest.param(kind, algorithm, marks=marks)


@pytest.mark.parametrize(("kind", "algorithm"), list(every_network()))
def test_every_frozen_tensor_is_caught_and_named(tiny, algorithm, kind):
    assert list(check_errors.missed_freezes(tiny.resized(trainer_type=algorithm, **KINDS[kind]))) == []


@pytest.mark.parametrize("preset", ["3DBall", pytest.param("Crawler", marks=pytest.mark.slow)])
def test_a_soft_update_that_forgets_the_last_tensor_is_caught(preset):
    plan = sacnb.Plan(soft_update=lambda targets, sources, tau: torch._foreach_lerp_(targets[:-1], sources[:-1], tau))
    assert "value_heads.extrinsic.bias" in sacnb.verify(sacnb.load_workload(preset, replay_size=256), plan).problem


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1) + [pytest.mark.exhaustive] * (seed > 4))
        for seed in range(12)
    ],
)
def test_no_false_alarm_on_a_random_shape(seed):
    assert list(check_errors.alarms(seed)) == []


@pytest.mark.parametrize("variant", ["native", "dtype=float64"])
def test_the_baselines_own_rounding_does_not_decide(variant):
    shapes = {"observations": [[12, 67, 73], [10, 44, 99], [1]], "continuous": 1, "branches": [3]}
    sizes = {"batch_size": 21, "hidden_units": 7, "replay_size": 48, "vis_encode_type": "nature_cnn"}
    assert sacnb.verify(sacnb.Workload("any", **shapes, **sizes), variant).problem is None


def test_an_agent_without_a_choice_passes_in_float64_and_its_coefficient_is_still_watched(tiny):
    """Its entropy is log(1 + 1e-7), which float32 rounds by a fifth."""
    workload = tiny.resized(continuous=0, branches=[1])
    assert sacnb.verify(workload, "dtype=float64").problem is None
    assert not any("it passed" in line for line in check_errors.missed_freezes(workload))


def test_a_case_at_a_kink_is_drawn_again(tiny):
    """One unit's input is made exactly zero, where a leaky ReLU's slope jumps. The variant rounds it upwards."""
    workload = tiny.resized(observations=[[1, 2, 2]], vis_encode_type="fully_connected", batch_size=1, replay_size=1)
    baseline = sacnb.build(workload)
    start = record_reference(baseline).start
    layer = "network_body.observation_encoder.processors.0.dense.0"
    start["Policy"][f"{layer}.bias"][0] = -start["Policy"][f"{layer}.weight"][0] @ baseline.sample().obs[0].flatten()
    start["Policy"][f"{layer}.bias"][0] -= 2e-7
    reference = Reference(lambda: baseline, start, dict(run_cases(baseline, start, 0)))

    def round_upwards(networks):
        networks.actor.body.encoder.sensors[0].dense.register_forward_hook(lambda layer, given, result: result + 4e-7)

    assert check(sacnb.build(workload, sacnb.Plan(edits=(round_upwards,))), reference).problem is None
    assert "next_draw" in vars(reference)


def test_a_fault_that_shows_once_is_not_taken_for_rounding(tiny):
    calls = itertools.count()
    plan = sacnb.Plan(soft_update=lambda *arguments: next(calls) and blend_one_by_one(*arguments))
    assert "weights differ" in sacnb.verify(tiny, plan).problem
