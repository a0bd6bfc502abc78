"""Real files from public projects, where a `shared` folder beside the checkout has them."""

import json

import numpy as np
import pytest
from places import SHARED

import sacnb

SAMPLES = SHARED / "samples"
PPO_CONFIGS = sorted(SAMPLES.glob("configs/unity_ppo_*.yaml"))
EXPECTED = {
    name: facts for file in SAMPLES.glob("expected*.json") for name, facts in json.loads(file.read_bytes()).items()
}
ODD = SAMPLES.with_name("odd_runs")
RACING = SAMPLES / "runs" / "racing_ppo"


def within(found, expected):
    return {key: within(found[key], own) for key, own in expected.items()} if isinstance(expected, dict) else found


@pytest.mark.filterwarnings("error::sacnb.SacnbWarning")
@pytest.mark.parametrize("name", EXPECTED)
def test_sample(name):
    path = SAMPLES / name
    expected = EXPECTED[name]
    found = sacnb.inspect_file(path)
    assert within(found, expected) == expected
    if name.endswith(".demo"):
        assert np.isfinite(sacnb.build(sacnb.load_workload(demo=path, batch_size=16), "fast").step()["Losses/Q1 Loss"])
    for behavior, settings in expected.get("behaviors", {}).items():
        if settings["trainer_type"] == "sac":
            assert sacnb.load_workload("3DBall", config=path, behavior=behavior).batch_size == settings["batch_size"]


@pytest.mark.parametrize(
    "path", [path for path in PPO_CONFIGS if "Pyramids" not in path.name], ids=lambda path: path.name
)
def test_the_presets_have_unitys_ppo_settings(path):
    name = path.stem.removeprefix("unity_ppo_")
    assert sacnb.load_workload(name, trainer_type="ppo") == sacnb.load_workload(name, config=path)


@pytest.mark.skipif(not RACING.exists(), reason="needs the samples beside the checkout")
def test_fast_acts_as_a_real_runs_model_does():
    import onnxruntime

    learner = sacnb.build(sacnb.load_workload(run=RACING), "fast")
    random = np.random.default_rng(0)
    assert learner.global_step > 10**6
    assert "native" in learner.parts
    sensors = learner.networks.normalizer.sensors
    obs = [np.float32(each.mean.numpy() + 0.2 * random.standard_normal((50, len(each.mean)))) for each in sensors]
    given = {f"obs_{index}": values for index, values in enumerate(obs)} | {"action_masks": np.ones((50, 2), "f")}
    model = onnxruntime.InferenceSession(RACING / "AI Driver.onnx", providers=["CPUExecutionProvider"])
    continuous, discrete = model.run(["deterministic_continuous_actions", "deterministic_discrete_actions"], given)
    action = learner.act(obs, deterministic=True)
    np.testing.assert_allclose(action.continuous, continuous, atol=1e-5)
    assert np.array_equal(action.discrete, discrete)
    assert continuous.std() > 0.01


@pytest.mark.skipif(not ODD.exists(), reason="needs the samples beside the checkout")
def test_runs_that_are_easy_to_misread():
    stock, ours = sacnb.compare_runs(ODD / "late_play_stock", ODD / "late_play_sacnb").ms_per_step["whole run"]
    assert stock / ours == pytest.approx(1.23, abs=0.02)
    restarted = sacnb.read_timers(ODD / "restarted_player")
    assert (restarted.updates, restarted.acting_calls, restarted.players) == (168, 1026, 1)
    threaded, unthreaded = (sacnb.diagnose(ODD / name) for name in ("threaded", "unthreaded"))
    assert threaded.seconds.get("trajectories", 0) <= unthreaded.seconds["trajectories"] < 1
    assert threaded.most_saved_seconds == pytest.approx(unthreaded.most_saved_seconds, abs=1)


@pytest.mark.skipif(not ODD.exists(), reason="needs the samples beside the checkout")
def test_only_the_run_that_lost_a_player_has_that_wait():
    lost = [run.name for run in ODD.iterdir() if "waiting for a lost" in str(sacnb.diagnose(run).seconds)]
    assert lost == ["restarted_player"]


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the samples beside the checkout")
def test_the_samples_are_found():
    """pytest would skip the tests above if their lists were empty."""
    assert EXPECTED
    assert PPO_CONFIGS
