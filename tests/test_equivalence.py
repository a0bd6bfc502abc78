"""The check passes what is right, and catches what is wrong."""

import pytest
import torch
from hypothesis import given, settings, strategies as st

import sacnb
from sacnb.measure.equivalence import check, record_reference
from sacnb.nets.layers import RunningStatistics


def problem(workload, variant, mode="update"):
    return check(sacnb.build(workload, variant), record_reference(sacnb.build(workload), mode)).problem


@pytest.mark.parametrize("preset", sacnb.preset_names())
def test_fast_matches_the_baseline_at_full_size(preset):
    workload = sacnb.load_workload(preset, replay_size=256)
    assert problem(workload, "fast") is None
    assert problem(workload, "fast", "act") is None


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    actions=st.tuples(st.integers(0, 5), st.lists(st.integers(2, 5), max_size=3)).filter(any),
    signals=st.permutations(["extrinsic", "curiosity", "gail"]).flatmap(
        lambda names: st.sampled_from([names[:1], names])
    ),
    network=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 40),
            "hidden_units": st.integers(1, 40),
            "num_layers": st.integers(1, 4),
            "normalize": st.booleans(),
        }
    ),
    lanes=st.integers(1, 3),
)
def test_native_matches_the_baseline_on_any_shape(sizes, actions, signals, network, lanes):
    streams = [sacnb.RewardSignal(name, 0.9 - index / 10) for index, name in enumerate(signals)]
    workload = sacnb.Workload("any", sizes, *actions, reward_signals=streams, replay_size=64, **network)
    assert problem(workload, f"lanes={lanes}") is None
    assert problem(workload, "native", "act") is None


def _head(**attributes):
    return {"edits": (lambda networks: vars(networks.actor.continuous[0]).update(attributes),)}


def _unclipped(networks):
    for module in networks.modules():
        if isinstance(module, RunningStatistics):
            module.forward = lambda x, own=module: (x - own.mean) / (own.spread / own.count).sqrt()


def _summed_losses(objectives, clock):
    for objective in objectives:
        objective.clear_gradients()
    sum(objective.loss for objective in objectives).backward()
    for objective in objectives:
        objective.step()


def _doubled_gradients(objectives, clock):
    for objective in objectives:
        objective.clear_gradients()
        (2 * objective.loss).backward()
        objective.step()


def _copy_once():
    seen = []
    return lambda networks: seen or seen.append(sacnb.Plan().sync_normalizers(networks))


@pytest.mark.parametrize(
    ("strategies", "trial"),
    [
        (_head(epsilon=0.0), "extreme"),
        (_head(lowest=-100.0), "extreme"),
        (_head(highest=100.0), "extreme"),
        ({"edits": (lambda networks: setattr(networks.actor.discrete[0], "epsilon", 0.0),)}, "not finite"),
        ({"edits": (lambda networks: setattr(networks.actor.discrete[0], "blocked", 0.0),)}, "state"),
        ({"edits": (_unclipped,)}, "extreme"),
        ({"sync_normalizers": _copy_once()}, "ordinary"),
        ({"soft_update": lambda targets, sources, tau: None}, "ordinary"),
        ({"descend": _summed_losses}, "ordinary"),
        ({"descend": _doubled_gradients}, "ordinary"),
    ],
)
def test_a_wrong_variant_is_caught(tiny, catalogue, strategies, trial):
    sacnb.optimization("Wrong on purpose.", name="wrong")(lambda plan: plan.replace(**strategies))
    sac = sacnb.build(tiny, "wrong")
    assert trial in (check(sac, record_reference(sacnb.build(tiny))).problem or "")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("variant", ["jit_trace", "jit_script", "lean_acting"])
def test_acting_follows_live_weights_and_any_number_of_agents(tiny, variant):
    workload = tiny.resized(observations=[[5], [1, 20, 20], [3, 2]], memory_size=4, sequence_length=4)
    sac = sacnb.build(workload, variant)
    sac.act([torch.zeros(3, *shape).numpy() for shape in workload.observations])
    assert check(sac, record_reference(sacnb.build(workload), "act")).problem is None


def test_checking_leaves_the_learner_as_it_was(tiny):
    sac = sacnb.build(tiny, "fast")
    before = sac.state_dict()
    check(sac, record_reference(sacnb.build(tiny)))
    torch.testing.assert_close(sac.state_dict()["Policy"], before["Policy"], rtol=0, atol=0)
    assert sac.global_step == 0
