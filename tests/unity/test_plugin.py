"""The real `mlagents-learn`, in an environment of its own, against the stand-in player."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from demos import demo_bytes, raw, step
from made_up import until
from mlagents_learn import MARKS, ROOT, command, mlagents_python, run
from places import PRETEND_GPU

import sacnb
from sacnb.core.guard import require_finite
from sacnb.lab.training.ball import ball_workload
from sacnb.unity.sockets import free_port

pytestmark = MARKS
INSPECT = """
import glob, json, sys, numpy, onnxruntime
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1] + "/Ball").Reload()
found = {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
for model in glob.glob(sys.argv[1] + "/Ball.onnx"):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    given = {"obs_0": json.loads(sys.argv[2]), "action_masks": [[1] * 6], "recurrent_in": [[[0] * 8]]}
    inputs = {each.name: numpy.float32(given[each.name]) for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs() if each.name.startswith("deterministic")]
    found["onnx"] = session.run(names, inputs)[0].tolist()
print(json.dumps(found))
"""
OBS = np.random.default_rng(0).normal(size=(1, 8)).astype(np.float32)


@pytest.fixture
def python():
    return mlagents_python()


@pytest.fixture
def learn(python, tmp_path):
    def learn(trainer, steps, *flags, run_id="run", player=(), network=(), hyperparameters=(), ends=0, **sections):
        own = {"buffer_size": 512} if "ppo" in trainer else {"steps_per_update": 10, "init_entcoef": 0.5}
        behavior = {
            "trainer_type": trainer,
            "max_steps": steps,
            "summary_freq": max(500, steps // 10),
            "hyperparameters": {"batch_size": 64, **own, **dict(hyperparameters)},
            "network_settings": {"hidden_units": 64, "normalize": True, **dict(network)},
        }
        words = command(
            tmp_path, {"behaviors": {"Ball": behavior | sections}}, "--run-id", run_id, *flags, player=player
        )
        finished = run(*words, cwd=tmp_path, status=ends)
        log = finished.stdout + finished.stderr
        assert "Failed to load" not in log
        assert "Did not" not in log
        assert ("Traceback" in log) == bool(ends)
        folder = tmp_path / "results" / run_id
        found = json.loads(run(python, "-c", INSPECT, folder, OBS.tolist()).stdout)
        return log, found, torch.load(folder / "Ball" / "checkpoint.pt", weights_only=True)

    return learn


def adam_steps(state):
    return int(next(iter(state["Optimizer:value_optimizer"]["state"].values()))["step"])


def test_importing_the_plugin_loads_no_compiler(python):
    script = "import sys; from sacnb.unity import plugin; plugin.trainer_types(); print('numba' in sys.modules)"
    assert run(python, "-c", script).stdout.strip() == "False"


def test_these_tests_train_without_the_notebook_libraries(python):
    script = "import importlib.util, sys; print([name for name in sys.argv[1:] if importlib.util.find_spec(name)])"
    libraries = ["jupyterlab", "matplotlib", "ipywidgets", "anywidget", "IPython"]
    assert run(python, "-c", script, *libraries).stdout.strip() == "[]"


def test_it_learns_exports_and_resumes_in_both_directions(learn, tmp_path):
    saving = {"save_replay_buffer": True, "learning_rate": 2e-3, "init_entcoef": 0.1, "tau": 0.02}
    log, found, state = learn("sacnb", 20_000, hyperparameters=saving)
    assert (
        log.index("sacnb runs the loop fast")
        < log.index("sacnb checks fast")
        < log.index("+native")
        < log.index("which matches the stock update")
    )
    assert found["Environment/Cumulative Reward"][0] < 5
    assert found["Environment/Cumulative Reward"][-1] > 17
    assert {
        "Losses/Q1 Loss",
        "Policy/Entropy",
        "Policy/Extrinsic Value",
        "Policy/Continuous Entropy Coeff",
    } <= found.keys()
    learner = sacnb.build(sacnb.load_workload(run=tmp_path / "results" / "run", observations=[8], continuous=2))
    # Unity's deterministic output is the mean before tanh.
    np.testing.assert_allclose(np.tanh(found["onnx"]), learner.act([OBS], deterministic=True).continuous, atol=1e-5)
    assert sacnb.read_timers(tmp_path / "results" / "run").updates == adam_steps(state) > 1900
    for trainer, steps in (("sacnb", 22_000), ("sac", 24_000), ("sacnb", 26_000)):
        before = adam_steps(state)
        coefficient = state.get("sacnb:entropy_coefficients")
        log, _, state = learn(trainer, steps, "--resume", hyperparameters=saving)
        assert 0 < adam_steps(state) - before < 280
        assert "unable to load" not in log
        assert "starts empty" not in log
        assert "with the stock update" not in log
        if steps == 22_000:
            assert (
                abs(state["sacnb:entropy_coefficients"]["log_continuous"] - coefficient["log_continuous"]) < 0.5
            )  # what about 200 Adam steps can move it
    assert (tmp_path / "results" / "run" / "Ball" / "last_replay_buffer.hdf5").stat().st_size > 1e6


@pytest.mark.parametrize("trainer", ["sac", "sacnb"])
def test_a_kit_checkpoint_initializes_a_run(learn, tmp_path, trainer):
    path = tmp_path / "results" / "kit" / "Ball" / "checkpoint.pt"
    kit = sacnb.train(sacnb.BallBalance(), ball_workload(), checkpoint=path)
    _, found, state = learn(trainer, 1000, "--initialize-from", "kit")
    assert found["Policy/Continuous Entropy Coeff"][0] > 0.45  # init_entcoef, not the checkpoint's
    assert adam_steps(state) > kit.updates
    assert found["Policy/Extrinsic Value"][0] > 2


def test_memory_masks_threads_and_a_wrapped_float64_variant(learn, tmp_path):
    log, found, _ = learn(
        "sacnb",
        1500,
        player=["--discrete"],
        network={"memory": {"memory_size": 8, "sequence_length": 8}},
        hyperparameters={
            "optimizations": ["jit_script", "fork", "dtype=float64"],
            "steps_per_update": 40,
            "save_replay_buffer": True,
            "loop": "stock",
        },
        threaded=True,
    )
    assert "dtype=float64+jit_script+fork, which matches" in log
    assert "Policy/Discrete Entropy Coeff" in found
    learner = sacnb.build(sacnb.load_workload(run=tmp_path / "results" / "run", observations=[8], branches=[3, 3]))
    assert found["onnx"] == learner.act([OBS], deterministic=True).discrete.tolist()


@pytest.mark.parametrize(
    ("trainer", "hyperparameters", "cloning"),
    [("sacnb", {"steps_per_update": 30}, {"num_epoch": 1}), ("sacnb_ppo", {}, {"num_epoch": 30, "strength": 10})],
)  # PPO clones only three times here, so each time has to outweigh the noise of its actions
def test_self_play_curiosity_gail_and_cloning(learn, tmp_path, trainer, hyperparameters, cloning):
    (tmp_path / "a.demo").write_bytes(demo_bytes([step([raw(OBS[0] * n)], [0.5, -0.5]) for n in range(70)], 2))
    log, found, state = learn(
        trainer,
        2000,
        player=["--teams", "2"],
        hyperparameters=hyperparameters,
        reward_signals={
            "extrinsic": {},
            "curiosity": {"strength": 0.02},
            "gail": {"strength": 0.01, "demo_path": "a.demo"},
        },
        behavioral_cloning={"demo_path": "a.demo", **cloning},
        self_play={"save_steps": 300, "team_change": 600, "swap_steps": 200},
    )
    assert "+native" in log
    assert "which matches" in log
    assert "curiosity to torch" not in log
    assert "Module:Curiosity" in state
    assert "onnx" in found
    assert {"Self-play/ELO", "Losses/Curiosity Forward Loss", "Losses/GAIL Loss", "Policy/Gail Reward"} <= found.keys()
    assert found["Losses/Pretraining Loss"][-1] < found["Losses/Pretraining Loss"][0]


def test_ppo_with_memory_and_threads_resumes_in_both_directions(learn, tmp_path):
    settings = {"player": ["--discrete"], "network": {"memory": {"memory_size": 8, "sequence_length": 8}}}
    log, found, state = learn("sacnb_ppo", 1500, threaded=True, **settings)
    assert log.count("which matches the stock update") == log.count(f"This run uses sacnb {sacnb.__version__}.") == 1
    assert {"Losses/Value Loss", "Policy/Beta", "Policy/Entropy", "Policy/Extrinsic Value Estimate"} <= found.keys()
    learner = sacnb.build(sacnb.load_workload(run=tmp_path / "results" / "run", observations=[8], branches=[3, 3]))
    assert found["onnx"] == learner.act([OBS], deterministic=True).discrete.tolist()
    for trainer, steps in (("ppo", 3000), ("sacnb_ppo", 4500)):
        before = adam_steps(state)
        _, _, state = learn(trainer, steps, "--resume", **settings)
        assert 24 <= adam_steps(state) - before < 120
    _, _, state = learn("sacnb_ppo", 100, "--initialize-from", "run", run_id="next", **settings)
    assert adam_steps(state) > before
    assert int(*state["global_step"].values()) < 500


def test_an_unsupported_variant_trains_with_the_stock_update(learn):
    log, found, state = learn("sacnb", 600, hyperparameters={"optimizations": "compact_images"})
    assert "with the stock update" in log
    assert "no images" in log
    assert adam_steps(state) > 20
    assert "onnx" in found


def test_a_variant_that_differs_is_refused_and_the_stock_state_is_kept(python):
    script = """
import sys, torch, sacnb
sys.path.insert(0, "benchmarks")
import stock as real
from sacnb.unity.plugin import sac, start_up
sacnb.optimization("Wrong.", name="wrong")(lambda plan: plan.replace(soft_update=lambda *arguments: None))
shapes = {"observations": [[4], [1, 20, 20], [3, 2]], "continuous": 1, "branches": [2], "goals": [0]}
optimizer = real.optimizer_for(shapes, {"hyperparameters": {"batch_size": 8}, "network_settings": {"hidden_units": 8}})
stock = sac.StockSac(optimizer, sac.SacnbTrainer.algorithm)
before = stock.read_state()
assert start_up.verified_learner(stock, "Agent", "fast", 0)[0]
try:
    start_up.verified_learner(stock, "Agent", "wrong", 0)
except sacnb.RefusedError as error:
    print(error)
torch.testing.assert_close(stock.read_state()["Policy"], before["Policy"], rtol=0, atol=0)
assert not optimizer.value_optimizer.state
"""
    assert "differs from the stock update" in run(python, "-c", script, cwd=ROOT).stdout


@pytest.mark.parametrize(
    ("trainer", "spoil", "settings", "cause"),
    [
        ("sacnb_ppo", ["reward", "1e30"], {"threaded": True, "hyperparameters": {"loop": "stock"}}, "rewards of 1e+30"),
        ("sacnb", ["observation", "9e17"], {"network": {"normalize": False}}, "observations of 9e+17"),
    ],
)
def test_a_huge_value_ends_the_run_with_a_good_checkpoint_and_model(learn, trainer, spoil, settings, cause):
    log, found, state = learn(trainer, 9000, player=["--spoil", *spoil], checkpoint_interval=600, ends=1, **settings)
    assert cause in log
    assert np.isfinite(found["onnx"]).all()
    require_finite(state)
    assert 0 < int(*state["global_step"].values()) < 3000


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parent.glob("in_mlagents/test_*.py")), ids=lambda file: file.stem
)
def test_inside_mlagents(python, file):
    folders = shlex.join([str(ROOT / "tests" / "support"), str(ROOT / "benchmarks")])
    unconfigured = ["--noconftest", "-c", os.devnull, "--rootdir", ROOT]
    launcher = PRETEND_GPU if file.stem == "test_device_choice" else "-m"
    run(python, launcher, "pytest", "-q", *unconfigured, "-o", f"pythonpath={folders}", file)


@pytest.mark.parametrize("threaded", [False, True])
def test_an_interrupt_during_the_first_compile_ends_the_run_cleanly(tmp_path, monkeypatch, threaded):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := tmp_path / "cache"))
    behavior = {
        "trainer_type": "sacnb",
        "threaded": threaded,
        "hyperparameters": {"loop": "stock" if threaded else "fast"},
    }
    words = command(tmp_path, {"behaviors": {"Ball": behavior}})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "start_new_session": True}
    with subprocess.Popen(words, cwd=tmp_path, **options) as process:
        try:
            until(lambda: any(cache.rglob("*.nbi")), 120)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            log = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "Learning was interrupted" in log
    assert "which matches" not in log
    assert "Traceback" not in log


def test_an_interrupt_saves_the_model_and_leaves_no_player(tmp_path, python):
    behavior = {"trainer_type": "sacnb_ppo", "checkpoint_interval": 2000}
    _, *words = command(tmp_path, {"behaviors": {"Ball": behavior}}, "--num-envs", 2)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "start_new_session": True}
    with subprocess.Popen([python, "-m", "mlagents.trainers.learn", *words], cwd=tmp_path, **options) as process:
        try:
            until(lambda: any(tmp_path.rglob("checkpoint.pt")), 120)
            players = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)
            log = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "sacnb runs the loop fast" in log
    assert "Traceback" not in log
    assert len(players) == 2
    assert not any(player.is_running() for player in players)
    assert (tmp_path / "results" / "ppo" / "Ball.onnx").exists()


def test_a_spawned_worker_awaits_the_editor_on_loopback_alone(tmp_path, python):
    """As on Windows, where ML-Agents' worker inherits none of the trainer's patches."""
    port = free_port()
    script = f"""
import multiprocessing
from mlagents.trainers import learn
learn.UnityEnvironment.DEFAULT_EDITOR_PORT = {port}
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    learn.main()
"""
    (tmp_path / "spawning.py").write_text(script, encoding="utf-8")
    command(tmp_path, {"behaviors": {"Ball": {"trainer_type": "sacnb_ppo", "hyperparameters": {"loop": "stock"}}}})

    def listening():
        return {
            each.laddr.ip for each in psutil.net_connections() if each.laddr.port == port and each.status == "LISTEN"
        }

    with subprocess.Popen([python, "spawning.py", "config.yaml"], cwd=tmp_path, start_new_session=True) as process:
        try:
            until(listening, 120)
            assert listening() <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        finally:
            os.killpg(process.pid, signal.SIGKILL)
