"""A config that ML-Agents trains, sacnb reads and trains."""

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import attr
import yaml
from hypothesis import HealthCheck, assume, given, settings, strategies as st
from mlagents.trainers.ppo.optimizer_torch import PPOSettings
from mlagents.trainers.sac.optimizer_torch import SACSettings
from mlagents.trainers.settings import NetworkSettings, TrainerSettings
from trainers import behaviors_of, play, trainer_for

import sacnb
from sacnb.core.description import TIME_HORIZON, plugin_trainers
from sacnb.lab.training.ball import NAME

FLOATS = [0, -0.5, 1.5, "3e-4", 2, True]
TRUTHS = [0, 1, "false", None]
SCHEDULES = ["linear", "constant"]
# Values at and past the usual edges. Those that would hang ML-Agents, such as a negative steps_per_update, are absent.
COMMON = {
    "hyperparameters.batch_size": [0, -1, 1, 16.5, "16"],
    "hyperparameters.buffer_size": [0, -1, 8, 10**14],
    "hyperparameters.learning_rate": [0, "3e-4", 0.02],
    "hyperparameters.learning_rate_schedule": SCHEDULES,
    "network_settings.hidden_units": [1, 4.9, "4"],
    "network_settings.num_layers": [0, -2, 1.5, True],
    "network_settings.normalize": TRUTHS,
    "network_settings.deterministic": [0, None],
    "network_settings.vis_encode_type": ["match3"],
    "network_settings.goal_conditioning_type": ["none"],
    "network_settings.memory": [None, {"memory_size": 2, "sequence_length": 1}],
    "reward_signals.extrinsic.gamma": FLOATS,
    "reward_signals.extrinsic.strength": FLOATS,
    "max_steps": [0, -1, 30.5, "1.0e5", 1e100],
    "time_horizon": [0, -1, 3.5, 10**20],
}
OWN = {
    "ppo": {
        **{f"hyperparameters.{name}": FLOATS for name in ("beta", "epsilon", "lambd")},
        **{f"hyperparameters.{name}_schedule": SCHEDULES for name in ("beta", "epsilon")},
        "hyperparameters.num_epoch": [0, -1, 1.5],
        "hyperparameters.shared_critic": TRUTHS,
    },
    "sac": {
        **{f"hyperparameters.{name}": FLOATS for name in ("tau", "init_entcoef")},
        "hyperparameters.buffer_init_steps": [-5, 20.5, 10**20],
        "hyperparameters.steps_per_update": [20.5, 1e15, float("inf")],
        "hyperparameters.reward_signal_steps_per_update": [20.5, float("inf")],
        "hyperparameters.save_replay_buffer": TRUTHS,
    },
}
EDGES = {kind: COMMON | own for kind, own in OWN.items()}


def behavior_with(kind, changes):
    own = {"buffer_size": 32} if kind == "ppo" else {"steps_per_update": 20}
    behavior = {
        "hyperparameters": {"batch_size": 16, **own},
        "network_settings": {"hidden_units": 4},
        "time_horizon": 2,
    }
    for path, value in changes.items():
        *sections, key = path.split(".")
        section = behavior
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return behavior


def trains(folder, trainer_type, behavior):
    env = sacnb.BallBalance()
    trainer = trainer_for(env.behavior_specs[NAME], folder, trainer_type=trainer_type, **behavior)
    play(trainer, env, 5)
    return trainer


def stock_trains(folder, kind, changes):
    try:
        trains(folder, kind, behavior_with(kind, changes))
    except Exception:
        return False
    return True


def assert_sacnb_reads_and_trains(folder, kind, changes):
    config = {"behaviors": {NAME: behavior_with(kind, changes) | {"trainer_type": kind}}}
    (path := folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    assert NAME in sacnb.inspect_file(path)["behaviors"]
    read = sacnb.load_workload(config=path, observations=[8], continuous=2)
    trainer = trains(folder, plugin_trainers()[kind], behavior_with(kind, changes))
    assert not trainer.guard.failure
    if kind == "ppo" and read.epsilon < 0:  # ML-Agents' value clip then acts after all, so the check keeps its update
        assert not trainer.learner
        return
    assert trainer.learner, "it fell back to the stock update"
    assert trainer.learner.workload == read.resized(replay_size=read.rows, **without_horizon(trainer))


def without_horizon(trainer):
    """In the plugin, ML-Agents' own setting cuts the trajectories."""
    return {"time_horizon": TIME_HORIZON} if trainer.learner.workload.algorithm.is_on_policy else {}


@pytest.mark.parametrize(("kind", "own"), [("ppo", PPOSettings), ("sac", SACSettings)])
def test_every_key_of_mlagents_has_edges_here_and_is_known(tmp_path, kind, own):
    keys = {f"hyperparameters.{name}" for name in attr.fields_dict(own)}
    keys |= {f"network_settings.{name}" for name in attr.fields_dict(NetworkSettings)}
    assert keys <= EDGES[kind].keys()
    everything = behaviors_of({"behaviors": {NAME: {"trainer_type": kind}}})[NAME].as_dict()
    assert everything.keys() == attr.fields_dict(TrainerSettings).keys()
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"behaviors": {NAME: everything}}), encoding="utf-8")
    assert "warnings" not in sacnb.inspect_file(path)


@pytest.mark.parametrize(("kind", "path"), [(kind, path) for kind, edges in EDGES.items() for path in edges])
def test_each_edge_alone(tmp_path, kind, path):
    accepted = [value for value in EDGES[kind][path] if stock_trains(tmp_path, kind, {path: value})]
    assert accepted
    for value in accepted:
        assert_sacnb_reads_and_trains(tmp_path, kind, {path: value})


@pytest.mark.parametrize("kind", ["sacnb", "sacnb_ppo"])
def test_a_network_without_hidden_units_keeps_the_stock_update(tmp_path, kind):
    behavior = behavior_with("ppo" if "ppo" in kind else "sac", {"network_settings.hidden_units": 0})
    trainer = trains(tmp_path, kind, behavior)
    assert trainer.get_step > 0
    assert not trainer.learner


@pytest.mark.parametrize("kind", EDGES)
@settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_edges_together(tmp_path, kind, data):
    paths = data.draw(st.lists(st.sampled_from(sorted(EDGES[kind])), min_size=2, max_size=5, unique=True))
    changes = {path: data.draw(st.sampled_from(EDGES[kind][path])) for path in paths}
    assume(stock_trains(tmp_path, kind, changes))
    assert_sacnb_reads_and_trains(tmp_path, kind, changes)
