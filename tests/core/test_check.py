"""The check passes what is right, and catches what is wrong."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings, strategies as st

import sacnb
from sacnb.core.check import check, record_reference
from sacnb.core.layers import RunningStatistics
from sacnb.core.strategies import torch_adam


def problem(workload, variant):
    return sacnb.verify(workload, variant).problem


@pytest.mark.parametrize("preset", sacnb.preset_names())
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.slow
def test_fast_matches_the_baseline_at_full_size(preset, algorithm):
    workload = sacnb.load_workload(preset, trainer_type=algorithm, replay_size=256)
    assert problem(workload, "fast") is None


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    actions=st.tuples(st.integers(0, 5), st.lists(st.integers(1, 5), max_size=3)).filter(any),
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
    products=st.sampled_from(["tiles", "blas"]),
    algorithm=st.just({})
    | st.fixed_dictionaries(
        {"trainer_type": st.just("ppo"), "shared_critic": st.booleans(), "value_clip": st.booleans()}
    ),
)
def test_native_matches_the_baseline_on_any_shape(sizes, actions, signals, network, lanes, products, algorithm):
    streams = [sacnb.RewardSignal(name, 0.9 - index / 10) for index, name in enumerate(signals)]
    workload = sacnb.Workload("any", sizes, *actions, reward_signals=streams, replay_size=64, **network)
    workload = workload.resized(**algorithm)
    assert problem(workload, f"lanes={lanes}+products={products}") is None


@pytest.mark.parametrize("actions", [{"branches": [1]}, {"branches": [1, 1]}, {"branches": [1], "continuous": 0}])
def test_native_matches_the_baseline_on_branches_with_one_choice(tiny, actions):
    assert problem(tiny.resized(**actions), "native") is None


@settings(max_examples=25)
@given(
    actions=st.sampled_from([(2, []), (0, [3]), (1, [2, 2])]),
    width=st.integers(1, 19),
    length=st.integers(1, 7),
    sequences=st.integers(1, 5),
    lanes=st.integers(1, 3),
    products=st.sampled_from(["tiles", "blas"]),
    algorithm=st.sampled_from(["sac", "ppo"]),
)
def test_the_native_lstm_matches_the_baseline_on_any_shape(
    actions, width, length, sequences, lanes, products, algorithm
):
    sizes = {"memory_size": 2 * width, "sequence_length": length, "batch_size": length * sequences, "hidden_units": 9}
    workload = sacnb.Workload("any", [4], *actions, normalize=True, replay_size=64, trainer_type=algorithm, **sizes)
    assert problem(workload, f"tensor_replay+lanes={lanes}+products={products}") is None


SMALLEST_SIDES = {"simple": 20, "nature_cnn": 36, "match3": 5, "fully_connected": 1, "resnet": 15}


@settings(max_examples=16)
@given(
    encoder=st.sampled_from(list(SMALLEST_SIDES)),
    images=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=2),
    vector_at=st.sampled_from([None, 0, 1]),
    actions=st.sampled_from([(2, []), (0, [3]), (1, [2, 2])]),
    network=st.sampled_from([{}, {"memory_size": 4, "sequence_length": 2}]),
    algorithm=st.sampled_from(["sac", "ppo"]),
    variant=st.sampled_from(["lanes=3", "products+compact_images", "lanes=2+products+compact_images"]),
)
def test_native_convolutions_match_the_baseline_on_any_shape(
    encoder, images, vector_at, actions, network, algorithm, variant
):
    side = SMALLEST_SIDES[encoder]
    shapes = [[channels, side + taller, side + wider] for channels, taller, wider in images]
    if vector_at is not None:
        shapes.insert(vector_at, [3])
    sizes = {"batch_size": 10, "hidden_units": 9, "replay_size": 32, "vis_encode_type": encoder, **network}
    workload = sacnb.Workload("any", shapes, *actions, normalize=True, trainer_type=algorithm, **sizes)
    assert problem(workload, variant) is None


@settings(max_examples=12)
@given(
    entities=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 5)), min_size=1, max_size=2),
    others=st.sampled_from([[], [[3]], [[1, 20, 20], [2]]]),
    actions=st.sampled_from([(2, []), (0, [3]), (1, [2, 2])]),
    network=st.sampled_from([{}, {"memory_size": 4, "sequence_length": 2}]),
    algorithm=st.sampled_from(["sac", "ppo"]),
    variant=st.sampled_from(["native", "lanes=2+products"]),
)
def test_native_attention_matches_the_baseline_on_any_shape(entities, others, actions, network, algorithm, variant):
    sizes = {"batch_size": 10, "hidden_units": 9, "replay_size": 32, **network}
    shapes = [entities[0], *others, *entities[1:]]
    assert problem(sacnb.Workload("any", shapes, *actions, trainer_type=algorithm, **sizes), variant) is None


def test_native_attention_follows_the_number_of_entities():
    """From batch to batch, each size of the packed layers plays, and an emptier batch follows a fuller one."""
    workload = sacnb.Workload("any", [[3], [8, 2]], 2, batch_size=6, hidden_units=9, trainer_type="ppo", replay_size=6)
    baseline = sacnb.build(workload)
    native = sacnb.build(workload, "products")
    for present in (8, 0, 1, 7, 2, 6, 3, 5, 4):
        batch = baseline.sample()
        batch.obs[1] = (batch.obs[1].abs() + 1) * (torch.arange(8) < present)[:, None]
        assert native.update(batch) == pytest.approx(baseline.update(batch), rel=2e-4)


@pytest.mark.parametrize(
    ("encoder", "settings"),
    [
        ("simple", {"trainer_type": "sac"}),
        pytest.param("resnet", {"trainer_type": "ppo"}, marks=pytest.mark.windows),
        ("simple", {"trainer_type": "sac", "memory_size": 4, "sequence_length": 3}),
    ],
)
def test_blocks_of_rows_add_up_to_the_whole_batch(monkeypatch, encoder, settings):
    monkeypatch.setattr("sacnb.native.update.VALUES_PER_BLOCK", 1)
    sizes = {"batch_size": 39, "hidden_units": 9, "replay_size": 48, "vis_encode_type": encoder, **settings}
    workload = sacnb.Workload("any", [[1, 20, 20], [3, 2], [2]], 1, [2], normalize=True, **sizes)
    learner = sacnb.build(workload, "lanes=2+products+compact_images")
    assert check(learner, record_reference(sacnb.build(workload)))
    assert [len(share.blocks) for share in learner.runner._updates[39]._shares] == [3, 3]


def test_native_reads_each_new_batch_of_stored_images_with_a_shared_critic():
    sizes = {"batch_size": 24, "hidden_units": 9, "replay_size": 96, "trainer_type": "ppo", "shared_critic": True}
    workload = sacnb.Workload("camera", [[3, 40, 44]], 0, [3], **sizes)
    baseline = sacnb.build(workload)
    native = sacnb.build(workload, "lanes=2+compact_images")
    for _ in range(3):
        assert native.step(2) == pytest.approx(baseline.step(2), rel=1e-4)
        assert torch.equal(native.sample().obs[0], baseline.sample().obs[0])


def _head(**attributes):
    return {"edits": (lambda networks: vars(networks.actor.continuous[0]).update(attributes),)}


def _unclipped(networks):
    for module in networks.modules():
        if isinstance(module, RunningStatistics):
            module.forward = lambda x, sensor=module: (x - sensor.mean) / (sensor.spread / sensor.count).sqrt()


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


def _scaled_noise(factor):
    def acting(learner):
        return lambda obs, masks, memories, noise: learner.runner.act(obs, masks, memories, factor * noise)

    return {"acting": acting}


def _adam_that_stops_counting(group):
    step = torch_adam(group)
    return lambda rate: ([count.clamp_(max=50) for count in group.steps], step(rate))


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
        ({"adam": partial(torch_adam, eps=1e-5)}, "weights differ"),
        ({"adam": partial(torch_adam, eps=1e-7)}, "Adam state"),
        ({"adam": partial(torch_adam, eps=1e-12)}, "Adam state"),
        ({"adam": partial(torch_adam, betas=(0.9, 0.99896))}, "Adam's spread"),
        ({"adam": partial(torch_adam, betas=(0.9001, 0.999))}, "moments differ"),
        ({"adam": partial(torch_adam, weight_decay=1e-6)}, "Adam state"),
        ({"adam": _adam_that_stops_counting}, "late Adam state"),
        (_scaled_noise(0), "actions differ"),
        (_scaled_noise(0.95), "actions differ"),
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
    assert check(sac, record_reference(sacnb.build(workload))).problem is None


def test_checking_leaves_the_learner_as_it_was(tiny):
    sac = sacnb.build(tiny, "fast")
    before = sac.state_dict()
    check(sac, record_reference(sacnb.build(tiny)))
    torch.testing.assert_close(sac.state_dict()["Policy"], before["Policy"], rtol=0, atol=0)
    assert sac.global_step == 0
