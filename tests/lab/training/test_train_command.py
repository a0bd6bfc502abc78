"""`sacnb train`: each key of a config and each flag acts, or a warning says that it does not."""

import json
import socket
import struct
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
import yaml
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from stand_in import as_build

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.training.ball import ball_workload
from sacnb.lab.training.unity import parameters_channel
from sacnb.unity.sockets import free_port, listening_addresses

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in poses as a Linux build")
SMALL = {"trainer_type": "sac", "network_settings": {"hidden_units": 8}}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(env, behavior, *flags, **sections):
    Path("c.yaml").write_text(yaml.safe_dump({"behaviors": {"Ball": SMALL | behavior}, **sections}), encoding="utf-8")
    return main(["train", str(env), "--config", "c.yaml", "--steps", "60", *flags])


@pytest.mark.parametrize(("flags", "update"), [([], "tensor_replay"), (["--with", "lean_acting"], "lean_acting")])
def test_the_configs_optimizations_and_loop_train_unless_a_flag_wins(flags, update):
    own = {"optimizations": ["tensor_replay"], "loop": "in_order"}
    assert train("ball", {"trainer_type": "sacnb", "hyperparameters": own}, *flags) == 0
    trained_with = sacnb.inspect_file("results/sacnb")["trained_with"]
    assert trained_with["loop"] == "in_order"
    assert trained_with["behaviors"]["Ball"]["update"] == update


def test_init_path_gives_the_starting_weights():
    workload = sacnb.load_workload(observations=[8], continuous=2, hidden_units=8)
    start = sacnb.build(workload, seed=9).state_dict()
    torch.save(start, "start.pt")
    assert train("ball", {"init_path": "start.pt"}) == 0  # too few steps for an update
    saved = torch.load("results/sacnb/Ball/checkpoint.pt", weights_only=True)
    torch.testing.assert_close(saved["Policy"], start["Policy"], rtol=0, atol=0)


@needs_linux
def test_the_player_gets_the_configs_settings(tmp_path, capsys):
    port = free_port()
    sections = {
        "environment_parameters": {"gravity": 4.5},
        "env_settings": {"env_args": ["--level", 2], "num_areas": 3, "base_port": port, "seed": 7},
        "engine_settings": {"width": 320, "height": 200},
    }
    assert train(as_build(tmp_path, "--transcripts", "."), {}, "--height", "100", **sections) == 0
    heard = json.loads(Path(f"{port}.json").read_bytes())
    greeting, reset = (UnityMessageProto.FromString(bytes.fromhex(reply)).unity_input for reply in heard["replies"][:2])
    assert heard["arguments"] == ["--level", "2"]
    assert (greeting.rl_initialization_input.num_areas, greeting.rl_initialization_input.seed) == (3, 7)
    assert b"gravity" + struct.pack("<if", 0, 4.5) in reset.rl_input.side_channel
    assert struct.pack("<ii", 320, 100) in reset.rl_input.side_channel
    assert "sacnb: warning" not in capsys.readouterr().err


def test_what_is_not_used_is_named(capsys):
    behavior = {"self_play": {}, "time_horizon": 9, "threaded": False, "hyperparameters": {"save_replay_buffer": True}}
    sections = {"environment_parameters": {"gravity": 1}, "checkpoint_settings": {"run_id": "mine"}}
    assert train("ball", behavior, "--time-scale", "3", **sections) == 0
    warnings = capsys.readouterr().err
    assert "sacnb train ball does not use --time-scale" in warnings
    assert "does not use self_play, time_horizon, save_replay_buffer, run_id, environment_parameters." in warnings


@pytest.mark.parametrize("parameters", [{"a": "heavy"}, {"a": {"sampler_type": "normal"}}, {"a": {"curriculum": []}}])
def test_a_malformed_environment_parameter_is_named(parameters):
    with pytest.raises(sacnb.InputError, match="environment_parameters: a is not a number"):
        parameters_channel(parameters, 0)


def test_a_variant_that_fails_the_check_does_not_train(catalogue, capsys):
    sacnb.optimization("Wrong.", name="buggy")(lambda plan: plan.replace(soft_update=lambda *_: None))
    assert main(["train", "--with", "fast+buggy"]) == 2
    assert "fast+buggy failed the check, so it does not train: it differs" in capsys.readouterr().err
    assert not list(Path().rglob("checkpoint.pt"))


@needs_linux
def test_side_channels_cause_no_flood_of_warnings(tmp_path, caplog):
    with closing(sacnb.UnityLink(as_build(tmp_path, "--statistics", "--own-channel"), port=free_port())) as env:
        for _ in range(20):
            env.step()
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "03020100-" in warning  # the unknown channel, and not the one for statistics


@needs_linux
def test_a_script_may_start_the_player_in_the_background(tmp_path):
    build = as_build(tmp_path, "--pause-after", "5", "--pause-seconds", "1.5", "--die-after", "40", in_background=True)
    env = sacnb.UnityLink(build, port=free_port(), timeout=600)
    with closing(env), pytest.raises(sacnb.SacnbError, match=r"the environment ended at step 4\d\d"):
        sacnb.train(env, ball_workload(), "baseline")


def test_loopback_means_both_families():
    port = free_port()
    try:
        other_program = socket.create_server(("::1", port), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this machine has no IPv6")
    with other_program, pytest.raises(OSError):
        listening_addresses("localhost", port)
    assert listening_addresses("localhost", port) == [f"127.0.0.1:{port}", f"[::1]:{port}"]
