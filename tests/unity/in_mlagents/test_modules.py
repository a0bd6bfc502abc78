"""Reward modules and cloning, against ML-Agents' own on the same weights, batches and random numbers."""

import copy
from unittest import mock

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import numpy as np
import torch
from demos import demo_bytes, raw, step
from mlagents.trainers.torch_entities.components.reward_providers.curiosity_reward_provider import CuriosityNetwork
from mlagents.trainers.torch_entities.components.reward_providers.rnd_reward_provider import RNDNetwork
from mlagents.trainers.torch_entities.distributions import CategoricalDistInstance
from stock import behavior_spec
from trainers import copy_modules, play, reward_networks, stock_state, trainer_for

import sacnb
from sacnb.core.adam import no_fused_adam_on_cpu
from sacnb.core.rows import synthetic_transitions
from sacnb.lab.training.ball import NAME
from sacnb.unity.plugin import modules, ppo
from sacnb.unity.plugin.buffers import ArrayBuffer, to_buffer
from sacnb.unity.plugin.module_graph import GraphedStep
from sacnb.unity.plugin.modules import Curiosity, driver_for

HYBRID = {"observations": [[5], [3]], "continuous": 2, "branches": [3, 2]}
MEMORY = {"memory": {"memory_size": 8, "sequence_length": 4}}
NORMALIZED = {"network_settings": {"normalize": True, "hidden_units": 70, "num_layers": 3}}


def twins(folder, shapes, algorithm="sac", variant="fast", network=(), **behavior):
    """The stock trainer and the plugin's, with the same weights."""
    behavior["network_settings"] = {"hidden_units": 8, **dict(network)}
    kinds = {algorithm: {}, {"sac": "sacnb", "ppo": "sacnb_ppo"}[algorithm]: {"optimizations": variant}}
    theirs, ours = (
        trainer_for(
            behavior_spec(shapes), folder, trainer_type=kind, hyperparameters={"batch_size": 20, **own}, **behavior
        )
        for kind, own in kinds.items()
    )
    ours.learner.load_state_dict(stock_state(theirs))
    copy_modules(theirs, ours)
    return theirs, ours


def demo_in(folder, shapes=HYBRID["observations"], branches=(3, 2)):
    random = np.random.default_rng(0)
    steps = [
        step(
            [raw(random.normal(size=size)) for size in shapes],
            random.uniform(-1, 1, 2),
            [n % choices for choices in branches],
            done=n == 30,
        )
        for n in range(90)
    ]
    (path := folder / "made.demo").write_bytes(demo_bytes(steps, 2, branches))
    return str(path)


def seeded(seed, call, *arguments):
    np.random.seed(seed)
    torch.manual_seed(seed)
    return call(*arguments)


def copied(batch):
    return ArrayBuffer({key: np.array(values) for key, values in batch.items()})


def flattened(tensors):
    return np.concatenate([np.ravel(tensor.detach()) for tensor in tensors])


def assert_moved_alike(before, theirs, ours):
    before, theirs, ours = (flattened(state.values()) for state in (before, theirs, ours))
    assert np.linalg.norm(ours - theirs) < 0.002 * np.linalg.norm(theirs - before)


def assert_like_stock(theirs, ours, name):
    """Four updates, with the rewards before each. Some rows are padding, and some observations are clipped."""
    workload = ours.learner.workload
    module = theirs.optimizer.reward_signals[name]
    (trained, network), *_ = reward_networks(theirs).items()
    before = copy.deepcopy(network.state_dict())
    for seed in range(4):
        judged, batch = (synthetic_transitions(workload, rows, np.random.default_rng(seed)) for rows in (148, 20))
        batch["masks"][3::4] = 0
        batch["obs/0"][0] = 7
        expected = module.strength * seeded(seed, module.evaluate, to_buffer(judged, workload))
        actual = seeded(seed, ours.modules.rewards, judged)[f"rewards/{name}"]
        np.testing.assert_allclose(actual, expected, rtol=2e-4)
        statistics = {key: float(own) for key, own in seeded(seed, module.update, to_buffer(batch, workload)).items()}
        assert seeded(seed, ours.modules.update, batch) == pytest.approx(statistics, rel=2e-4)
    assert len(set(expected)) > 20  # they are neither all zero nor all at their cap
    assert_moved_alike(before, network.state_dict(), reward_networks(ours)[trained].state_dict())


@pytest.mark.parametrize(
    ("shapes", "settings", "own"),
    [
        (HYBRID, {}, {}),
        ({"observations": [[4]], "continuous": 1}, {"variant": "lanes=3"}, NORMALIZED),
        ({"observations": [[4]], "branches": [4]}, {"algorithm": "ppo", "network": MEMORY}, {}),
    ],
)
def test_native_curiosity(tmp_path, shapes, settings, own):
    own = {"strength": 0.02, "learning_rate": 0.001, **own}
    theirs, ours = twins(tmp_path, shapes, reward_signals={"curiosity": own}, **settings)
    assert isinstance(driver := ours.modules.intrinsic["curiosity"], Curiosity)
    assert_like_stock(theirs, ours, "curiosity")
    # Adam hides a gradient's scale from the weights, but its means show it.
    flat = driver.native.flat
    moments = theirs.optimizer.reward_signals["curiosity"].optimizer.state
    pairs = zip(*(reward_networks(each)["Module:Curiosity"].parameters() for each in (theirs, ours)), strict=True)
    for weight, own_weight in pairs:
        expected = flattened([moments[weight]["exp_avg"]])
        assert np.linalg.norm(flat.rows[1, flat.place([own_weight])] - expected) < 0.001 * np.linalg.norm(expected)


def test_curiosity_that_differs_from_stock_stays_on_torch(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(CuriosityNetwork, "EPSILON", 0.1)
    theirs, ours = twins(tmp_path, HYBRID, reward_signals={"curiosity": {"strength": 0.02}})
    assert "curiosity to torch: its losses or rewards differ" in caplog.text
    assert_like_stock(theirs, ours, "curiosity")


@pytest.mark.parametrize(
    ("name", "shapes", "own"),
    [
        ("curiosity", HYBRID | {"observations": [[5], [1, 20, 20]]}, {"strength": 0.001}),
        ("curiosity", HYBRID | {"goals": [1]}, {"strength": 0.02}),  # only the module has a hypernetwork
        ("gail", HYBRID, {}),
        ("gail", HYBRID | {"observations": [[5], [1, 20, 20]]}, {}),  # its gradient penalty crosses in-place ReLUs
        ("gail", HYBRID, {"use_actions": True, "use_vail": True, **NORMALIZED}),
        ("rnd", HYBRID, NORMALIZED),
        ("rnd", HYBRID | {"goals": [1]}, {}),
        ("curiosity", HYBRID | {"observations": [[5], [3, 2]]}, {"strength": 0.001}),
    ],
)
def test_modules_on_torch(tmp_path, name, shapes, own):
    own = own | ({"demo_path": demo_in(tmp_path, shapes["observations"])} if name == "gail" else {})
    theirs, ours = twins(tmp_path, shapes, network={"goal_conditioning_type": "none"}, reward_signals={name: own})
    assert_like_stock(theirs, ours, name)
    kinds = {type(each).__name__ for network in reward_networks(ours).values() for each in network.modules()}
    assert "SiLU" in kinds
    assert "Swish" not in kinds
    if name != "curiosity" and not ours.learner.workload.has_images:
        assert isinstance(ours.modules.intrinsic[name].step, GraphedStep)
    else:
        assert ours.optimizer.reward_signals[name].optimizer.defaults["fused"] or no_fused_adam_on_cpu()


def test_a_graph_that_differs_from_the_stock_module_is_not_used(tmp_path, monkeypatch, caplog):
    """This forward pass copies its batch outside torch, so a graph would keep the first batch for ever."""
    forward = RNDNetwork.forward
    monkeypatch.setattr(RNDNetwork, "forward", lambda network, batch: forward(network, copied(batch)))
    theirs, ours = twins(tmp_path, HYBRID, reward_signals={"rnd": NORMALIZED})
    assert "RND without a graph: its graph differs" in caplog.text
    assert_like_stock(theirs, ours, "rnd")


@pytest.mark.parametrize("name", ["gail", "rnd"])
def test_the_trial_of_a_graph_leaves_the_module_as_it_was(tmp_path, name):
    own = NORMALIZED | ({"demo_path": demo_in(tmp_path), "use_vail": True} if name == "gail" else {})
    theirs, ours = twins(tmp_path, HYBRID, reward_signals={name: own})
    before = [flattened(network.state_dict().values()) for network in reward_networks(theirs).values()]
    driver = driver_for(theirs.optimizer.reward_signals[name], ours.learner.workload, ours.learner.plan)
    assert isinstance(driver.step, GraphedStep)
    for network, expected in zip(reward_networks(theirs).values(), before, strict=True):
        np.testing.assert_array_equal(flattened(network.state_dict().values()), expected)


@pytest.mark.parametrize(("algorithm", "network"), [("sac", {}), ("ppo", MEMORY)])
def test_cloning(tmp_path, monkeypatch, algorithm, network):
    """The learning rate halves after the first update."""
    cloning = {"demo_path": demo_in(tmp_path), "num_epoch": 2, "steps": 100}
    theirs, ours = twins(tmp_path, HYBRID, algorithm, network=network, behavioral_cloning=cloning)
    monkeypatch.setattr(ours.policy.actor, "get_action_and_stats", None)  # only the graph runs
    # The loss does not use the discrete sample, so the graph does not draw its random numbers.
    monkeypatch.setattr(CategoricalDistInstance, "sample", CategoricalDistInstance.deterministic_sample)
    ours.modules.cloning_step.generator = None
    ours.optimizer.bc_module.demonstration_buffer.random = np.random
    for trainer in (theirs, ours):
        trainer.policy.increment_step(50)
    before = copy.deepcopy(theirs.policy.get_weights())
    for seed in range(2):
        assert seeded(seed, ours.modules.clone) == pytest.approx(seeded(seed, theirs.optimizer.bc_module.update), 2e-4)
    learned = ours.learner.state_dict()["Policy"]
    assert_moved_alike(before, theirs.policy.get_weights(), {name: learned[name] for name in before})


@pytest.mark.windows
def test_cloning_beside_gail_trains_as_it_does_in_turn(tmp_path, monkeypatch):
    """Both draw random numbers, so shared streams would make the result depend on the threads."""
    demo = demo_in(tmp_path, [[8]], branches=[])
    settings = {
        "trainer_type": "sacnb_ppo",
        "hyperparameters": {"batch_size": 20, "buffer_size": 60},
        "network_settings": {"hidden_units": 8},
        "reward_signals": {"extrinsic": {}, "gail": {"demo_path": demo, "use_vail": True}},
        "behavioral_cloning": {"demo_path": demo},
        "time_horizon": 5,
    }

    def trained(cores):
        monkeypatch.setattr(modules, "physical_cores", lambda: cores)
        env = sacnb.BallBalance()
        env.reset()
        trainer = seeded(0, lambda: trainer_for(env.behavior_specs[NAME], tmp_path, **settings))
        with mock.patch.object(ppo, "run_on_threads", wraps=ppo.run_on_threads) as in_parallel:
            play(trainer, env, 25)
        assert in_parallel.called == (cores > 1)
        assert isinstance(trainer.modules.intrinsic["gail"].step, GraphedStep)
        networks = trainer.learner.networks, *reward_networks(trainer).values()
        return flattened(weight for network in networks for weight in network.parameters())

    np.testing.assert_array_equal(trained(cores=64), trained(cores=1))
