"""The plugin beside other trainers, devices and versions. It runs where ML-Agents is installed."""

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import numpy as np
import torch
from mlagents.trainers.buffer import BufferKey
from probing import all_rows
from trainers import behaviors_of, play, trainer_for

import sacnb
from sacnb.lab.training.ball import NAME
from sacnb.unity import plugin

SMALL = {"trainer_type": "sacnb", "time_horizon": 8, "network_settings": {"hidden_units": 8}}


@pytest.fixture
def env():
    return sacnb.BallBalance()


def test_the_thread_count_is_as_before_after_every_call(env, tmp_path):
    torch.set_num_threads(2)
    hyperparameters = {"batch_size": 16, "steps_per_update": 50, "optimizations": "threads=1"}
    trainer = trainer_for(env.behavior_specs[NAME], tmp_path, hyperparameters=hyperparameters, **SMALL)
    assert trainer.learner.plan.threads == 1
    assert torch.get_num_threads() == 2
    play(trainer, env, 20)
    assert trainer.recording.recorder.schedule.done > 1
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("defaults", [{}, {"hyperparameters": {"optimizations": ["native"], "tau": 0.1}}])
def test_a_stock_behaviour_can_inherit_from_default_settings(defaults):
    config = {"default_settings": {"trainer_type": "sacnb", **defaults}}
    behaviors = behaviors_of(config | {"behaviors": {"A": {"trainer_type": "sac"}, "B": {}}})
    assert [type(behaviors[name].hyperparameters).__name__ for name in "AB"] == ["SACSettings", "SacnbSettings"]
    assert behaviors["A"].hyperparameters.tau == behaviors["B"].hyperparameters.tau


@pytest.mark.parametrize(
    "config",
    [
        {"behaviors": {"A": {"trainer_type": "sacnb", "hyperparameters": {"beta": 0.01}}}},
        {"default_settings": {"trainer_type": "ppo"}, "behaviors": {"A": {"trainer_type": "sacnb"}}},
    ],
)
def test_a_ppo_config_is_told_what_to_change(config):
    with pytest.raises(SystemExit, match="replaces sac.*beta.*Change trainer_type to sacnb_ppo"):
        behaviors_of(config)


@pytest.mark.parametrize(
    ("hyperparameters", "cause"),
    [
        (
            {"optimizations": ["fast", "jit_scrpt"]},
            "no optimization 'jit_scrpt' .did you mean 'jit_script' or 'jit_trace'",
        ),
        ({"optimizations": "threads=many"}, "write threads=1..256"),
        ({"optimizations": "jit_script+jit_trace"}, "cannot be combined"),
        ({"optimizations": [{"threads": 2}]}, "a name or a list of names"),
        ({"host": "203.0.113.9"}, "host must be localhost, 0.0.0.0 or an address of this computer"),
        ({"imports": "absent.py"}, "absent.py: .*a relative path starts from"),
    ],
)
def test_a_mistake_in_the_config_ends_the_run_as_it_is_read(hyperparameters, cause):
    with pytest.raises(SystemExit, match=cause):
        behaviors_of({"behaviors": {"A": {"trainer_type": "sacnb_ppo", "hyperparameters": hyperparameters}}})


def test_an_imported_optimization_trains(env, tmp_path):
    source = "import sacnb\n@sacnb.optimization('Mine.')\ndef at_home(plan):\n    return plan.replace(lean_acting=True)"
    (tmp_path / "mine.py").write_text(source, encoding="utf-8")
    hyperparameters = {"optimizations": ["at_home"], "imports": [str(tmp_path / "mine.py")]}
    trainer = trainer_for(env.behavior_specs[NAME], tmp_path, hyperparameters=hyperparameters, **SMALL)
    assert trainer.learner.parts == ("at_home",)
    assert trainer.learner.plan.lean_acting


def test_all_five_trainers_share_a_config_and_ppos_schedules_agree():
    kinds = ["ppo", "sac", "poca", "sacnb", "sacnb_ppo"]
    own = {kind: {"trainer_type": kind, "hyperparameters": {"learning_rate_schedule": "constant"}} for kind in kinds}
    behaviors = behaviors_of({"behaviors": own})
    assert behaviors["sacnb_ppo"].hyperparameters.beta_schedule == behaviors["ppo"].hyperparameters.beta_schedule


@pytest.mark.parametrize("place", ["behaviors", "default_settings"])
def test_sacnbs_keys_under_a_stock_trainer_get_a_warning(caplog, place):
    section = {"trainer_type": "ppo", "hyperparameters": {"optimizations": "fast"}}
    behaviors_of({place: {"A": section} if place == "behaviors" else section})
    assert "mlagents-learn ignores optimizations in" in caplog.text


def test_sacnbs_keys_in_stock_default_settings_reach_its_trainers(caplog):
    defaults = {"trainer_type": "ppo", "hyperparameters": {"optimizations": "jit_trace", "loop": "stock"}}
    own = {"A": {}, "B": {"trainer_type": "sacnb_ppo", "hyperparameters": {"loop": "in_order"}}}
    hyperparameters = behaviors_of({"default_settings": defaults, "behaviors": own})["B"].hyperparameters
    assert (hyperparameters.optimizations, hyperparameters.loop) == ("jit_trace", "in_order")
    assert "ignores" not in caplog.text


@pytest.mark.parametrize(("version", "works"), [("0.30.0", False), ("1.0.0", False), ("1.2.0.dev0", True)])
def test_an_older_mlagents_is_left_alone(monkeypatch, caplog, version, works):
    monkeypatch.setattr("mlagents.trainers.__version__", version)
    assert bool(plugin.trainer_types()[0]) == works == ("switched off" not in caplog.text)
    assert works or "com.unity.ml-agents in Unity to 3.0" in caplog.text


@pytest.mark.windows
def test_a_saved_replay_buffer_comes_back_whole_and_a_model_is_exported(env, tmp_path, monkeypatch):
    monkeypatch.setattr("sacnb.core.storage.CHUNK_BYTES", 2000)
    behavior = SMALL | {"hyperparameters": {"batch_size": 16, "buffer_size": 150, "save_replay_buffer": True}}
    first = trainer_for(env.behavior_specs[NAME], tmp_path / NAME, **behavior)
    play(first, env, 20)
    first.save_model()
    second = trainer_for(env.behavior_specs[NAME], tmp_path / NAME, load=True, **behavior)
    np.testing.assert_equal(all_rows(second.learner.replay), all_rows(first.learner.replay))
    assert len(second.learner.replay) == 150
    assert (tmp_path / f"{NAME}.onnx").stat().st_size > 1000


@pytest.mark.parametrize("signals", [{"rnd": {}}, {"extrinsic": {"strength": 0}}], ids=["absent", "strength 0"])
@pytest.mark.parametrize("memory", [None, {"memory_size": 4, "sequence_length": 3}], ids=["plain", "memory"])
def test_a_saved_replay_buffer_has_the_rewards_that_no_signal_uses(tmp_path, signals, memory):
    """A resume may add the extrinsic signal."""
    behavior = SMALL | {
        "hyperparameters": {"batch_size": 18, "steps_per_update": 1000, "save_replay_buffer": True},
        "network_settings": {"hidden_units": 8, "memory": memory},
    }
    env = sacnb.BallBalance()
    spec = env.behavior_specs[NAME]
    ours = trainer_for(spec, tmp_path / NAME, reward_signals=signals, **behavior)
    theirs = trainer_for(spec, tmp_path / "stock", reward_signals=signals, **behavior | {"trainer_type": "sac"})
    play(ours, env, 40, listener=theirs)
    ours.save_model()
    expected = np.float32(theirs.update_buffer[BufferKey.ENVIRONMENT_REWARDS])
    assert expected.any()
    behavior["reward_signals"] = signals | {"extrinsic": {"strength": 2}}
    resumed = trainer_for(spec, tmp_path / NAME, load=True, **behavior)
    np.testing.assert_array_equal(all_rows(resumed.learner.replay)["rewards/extrinsic"], 2 * expected)
    resumed.save_replay_buffer()
    stock = trainer_for(spec, tmp_path / NAME, load=True, **behavior | {"trainer_type": "sac"})
    np.testing.assert_array_equal(stock.update_buffer[BufferKey.ENVIRONMENT_REWARDS], expected)


def test_the_end_of_a_run_makes_no_claim_about_the_stock_trainer(env, tmp_path, caplog):
    caplog.set_level("INFO", "sacnb.unity.plugin")
    trainer = trainer_for(env.behavior_specs[NAME], tmp_path / NAME, hyperparameters={"batch_size": 16}, **SMALL)
    play(trainer, env, 20)
    assert "matches the stock update" in caplog.text
    caplog.clear()
    trainer.save_model()
    assert "stock" not in caplog.text


def test_a_killed_runs_folder_tells_its_settings_and_shapes(env, tmp_path):
    from mlagents.trainers.stats import StatsPropertyType, TensorboardWriter
    from stock import behavior_spec

    shapes = {"observations": ((3, 20, 24), (4, 2), (5,), (2,)), "continuous": 1, "branches": (2, 3), "goals": (3,)}
    network = {"hidden_units": 4, "memory": {"memory_size": 4, "sequence_length": 4}}
    behavior = {"trainer_type": "sacnb_ppo", "hyperparameters": {"batch_size": 8}, "network_settings": network}
    trainer = trainer_for(behavior_spec(shapes), tmp_path / NAME, **behavior)
    TensorboardWriter(str(tmp_path)).add_property(NAME, StatsPropertyType.HYPERPARAMETERS, trainer.parameters.as_dict())
    trainer._checkpoint()
    workload = sacnb.load_workload(run=tmp_path)
    assert workload.resized(replay_size=8) == trainer.learner.workload
    assert not sacnb.build(workload, capacity=8).notes


def test_an_opponent_acts_on_the_tuned_path_with_its_own_snapshot(env, tmp_path):
    spec = env.behavior_specs[NAME]
    (decisions, _) = env.get_steps(NAME)
    trainer = trainer_for(spec, tmp_path, **SMALL)
    opponent = trainer.create_policy(None, spec)
    snapshot = trainer.policy.get_weights()
    for mean in (5, -5):  # before its first action, and after it
        snapshot["action_model._continuous_distribution.mu.bias"].fill_(mean)
        opponent.load_weights(snapshot)
        assert np.median(opponent.evaluate(decisions, [])["action"].continuous) == pytest.approx(
            np.sign(mean), abs=0.01
        )
    assert "native" in opponent.learner.parts
    assert opponent.learner is not trainer.learner
    assert not trainer.policy.get_weights()["action_model._continuous_distribution.mu.bias"].any()


def test_every_random_stream_is_its_own_and_the_same_for_the_same_seed(env, tmp_path):
    spec = env.behavior_specs[NAME]

    def streams(**given):
        trainer = trainer_for(spec, tmp_path / NAME, **SMALL, **given)
        learners = [trainer.learner, *(trainer.learner_for_acting() for _ in range(2))]
        return trainer, [each.random.random() for each in learners] + [trainer.learner._sampler.random.random()]

    first, drawn = streams()
    assert streams()[1] == drawn
    play(first, env, 8)
    first.save_model()
    for given in ({"name": "Other"}, {"seed": 1}, {"seed": first.get_step}, {"load": True}):
        np.random.seed(0), torch.manual_seed(0)
        drawn += streams(**given)[1]
    assert len(set(drawn)) == len(drawn)
    assert np.random.random() != np.random.RandomState(0).random()
