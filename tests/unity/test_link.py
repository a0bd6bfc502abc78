"""The link's reading and writing, held to protobuf and mlagents-envs."""

import socket
import subprocess
import sys
import threading
from contextlib import closing, nullcontext, suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from demos import png, step
from google.protobuf.internal.decoder import _DecodeVarint32
from hypothesis import given, settings, strategies as st
from made_up import until
from mlagents_envs.base_env import ActionSpec, ActionTuple
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityObservationException, UnityTimeOutException
from mlagents_envs.rpc_utils import behavior_spec_from_proto, steps_from_proto
from places import SHARED
from schedules import SPEC, steps_of
from stand_in import HELLO, add_agents, as_build

import sacnb
from sacnb.lab.cli import main
from sacnb.lab.training.ball import ball_workload
from sacnb.unity import decoder, wire
from sacnb.unity.decoder import RecordPattern, StepReader, difference
from sacnb.unity.player import wrapped
from sacnb.unity.server import METHOD, Server
from sacnb.unity.sockets import free_port, listening_addresses
from sacnb.unity.wire import ActionWriter, step_reply

DEMOS = sorted((SHARED / "samples").rglob("*.demo"))
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in poses as a Linux build")


def message_of(deciding, ending, seed=0):
    random = np.random.default_rng(seed)
    message = UnityMessageProto(header={"status": 200})
    output = message.unity_output.rl_output
    output.agentInfos["Idle"].SetInParent()
    output.side_channel = b"side"
    for steps in (steps_of(ending, random, ended=True), steps_of(deciding, random)):
        add_agents(output.agentInfos["Bäll"].value, SPEC, steps)
    return message


def agents_in(message, name="Bäll"):
    return message.unity_output.rl_output.agentInfos[name].value


USUAL = message_of([0, -5, 300], [7])
PATTERN = RecordPattern(SPEC, agents_in(USUAL)[0], steps_from_proto([], SPEC))
IDS = st.lists(st.integers(-(2**31), 2**31 - 1), max_size=5)


def assert_read_as_protobuf_does(data):
    """Or it raises `UnusualError`."""
    spans, side_channel = wire.outline(data)
    ours = {name: PATTERN.read(data, *span) for name, span in spans.items() if span[0] < span[1]}
    parsed = UnityMessageProto.FromString(data)
    output = parsed.unity_output.rl_output
    assert parsed.header.status == 200
    assert output.side_channel == side_channel
    assert ours.keys() == {name for name, agents in output.agentInfos.items() if agents.value}
    for name, steps in ours.items():
        assert difference(steps, steps_from_proto(agents_in(parsed, name), SPEC)) is None


@pytest.mark.windows
@given(deciding=IDS, ending=IDS, seed=st.integers(0, 99))
def test_usual_messages_are_read_without_protobuf(deciding, ending, seed):
    assert_read_as_protobuf_does(message_of(deciding, ending, seed).SerializeToString())


def test_a_damaged_message_is_read_as_protobuf_reads_it_or_left_to_it():
    whole = USUAL.SerializeToString(deterministic=True)
    random = np.random.default_rng(0)
    read = 0
    mutants = [whole[:end] for end in range(len(whole))]
    for place in range(len(whole)):
        for byte in (0, 1, 0x80, 0xFF, whole[place] ^ 8, whole[place] + 1 & 0xFF):
            mutants.append(whole[:place] + bytes([byte]) + whole[place + 1 :])
    for start, end, source in np.sort(random.integers(len(whole), size=(1000, 3))):
        mutants += [whole[:start] + whole[source : source + end - start] + whole[end:], whole[:end] + whole[start:]]
    for data in mutants:
        with suppress(wire.UnusualError):
            assert_read_as_protobuf_does(data)
            read += 1
    assert 100 < read < len(mutants) / 2


@settings(max_examples=300)
@given(st.binary(max_size=60))
def test_any_bytes_in_a_list_of_agents_raise_nothing_else(content):
    entry = wire.field(2, wire.field(1, b"A") + wire.field(2, content))
    for output in (content, entry):
        with suppress(wire.UnusualError):
            assert_read_as_protobuf_does(wire.OK_HEADER + wire.field(2, wire.field(1, output)))


def test_an_unusual_record_goes_through_protobuf():
    message = message_of([4, 1], [])
    agents_in(message)[0].observations[0].name = "renamed"
    data = message.SerializeToString()
    reader = StepReader("Bäll", SPEC, agents_in(USUAL)[0], None)
    assert (
        difference(reader.read(data, *wire.outline(data)[0]["Bäll"]), steps_from_proto(agents_in(message), SPEC))
        is None
    )


def delimited_messages(data, start):
    while True:
        size, start = _DecodeVarint32(data, start)
        yield data[start : start + size]
        start += size


@pytest.mark.skipif(not DEMOS, reason="needs the shared sample files")
@pytest.mark.parametrize("path", DEMOS, ids=lambda path: path.name)
def test_records_that_unity_wrote(path):
    """The agents' own bytes, as they stand in the file."""
    messages = delimited_messages(path.read_bytes(), 33)
    brain = BrainParametersProto.FromString(next(messages))
    pairs = [next(messages) for _ in range(5)]
    agents = [AgentInfoActionPairProto.FromString(pair).agent_info for pair in pairs]
    data = b"".join(pair[: wire.fields(pair, 0, len(pair))[0][2]] for pair in pairs)  # field 1 in both messages
    spec = behavior_spec_from_proto(brain, agents[0])
    reader = StepReader("Demo", spec, agents[0], None)
    if any(len(sensor.shape) == 3 for sensor in spec.observation_specs):
        first = sacnb.load_workload(demo=path).episodes[0]["obs/0"][0]
        np.testing.assert_array_equal(reader.read(data, 0, len(data))[0].obs[0][0], first)
    else:
        assert difference(reader._pattern.read(data, 0, len(data)), steps_from_proto(agents, spec)) is None


@pytest.mark.windows
@given(
    size=st.sampled_from([0, 1, 40]),
    branches=st.lists(st.integers(1, 128), max_size=3),
    agents=st.integers(1, 9),
    side=st.binary(max_size=4),
)
def test_a_reply_is_that_of_mlagents(size, branches, agents, side):
    spec = ActionSpec(size, tuple(branches))
    actions = ActionTuple(
        np.float32(np.arange(agents * size).reshape(agents, size) / 3), np.tile(np.int32(branches) - 1, (agents, 1))
    )
    env = SimpleNamespace(
        _env_state={"Bäll": [range(agents)]},
        _side_channel_manager=SimpleNamespace(generate_side_channel_messages=lambda: side),
        _wrap_unity_input=UnityEnvironment._wrap_unity_input,
    )
    theirs = wrapped(UnityEnvironment._generate_step_input(env, {"Bäll": actions}))
    assert step_reply([ActionWriter("Bäll", spec).write(actions)], side) == theirs


def test_a_branch_with_more_choices_than_a_byte_holds_is_left_to_mlagents():
    assert not ActionWriter("A", ActionSpec(0, (3, 129))).is_able


@needs_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (None, None),
        (
            (decoder, "_number", lambda digits: 0),
            "disagrees with ML-Agents on Ball?team=0's agent_id",
        ),
        ((wire, "OK_HEADER", b""), "disagrees with ML-Agents on a reply"),
    ],
)
def test_after_a_difference_mlagents_functions_take_over(tmp_path, monkeypatch, caplog, broken, said):
    if broken:
        monkeypatch.setattr(*broken)
    with closing(sacnb.UnityLink(as_build(tmp_path), port=free_port())) as env:
        for _ in range(8):
            env.step()
        assert env.get_steps("Ball?team=0")[0].agent_id.all()
        assert env.is_trusted == (not broken)
    assert [said in message for message in caplog.messages if "sacnb" in message] == [True] * bool(broken)


@needs_linux
@pytest.mark.slow
@pytest.mark.parametrize("loop", ["fast", "in_order"])
def test_the_kit_trains_on_several_builds(tmp_path, loop):
    port = free_port(2)
    build = as_build(tmp_path, "--transcripts", str(tmp_path))
    words = [
        "train",
        build,
        "--port",
        port,
        "--results-dir",
        tmp_path,
        "--num-envs",
        2,
        "--loop",
        loop,
        "--steps",
        2000,
    ]
    assert main(list(map(str, words))) == 0
    assert all((tmp_path / f"{port + player}.json").stat().st_size > 5000 for player in range(2))


def test_the_kits_loops_differ_in_who_waits(monkeypatch):
    order = []
    step = sacnb.Learner.step

    class Watched(sacnb.BallBalance):
        def set_actions(self, *arguments):
            order.append("a")
            super().set_actions(*arguments)

        def step(self):
            order.append("|")
            super().step()

    monkeypatch.setattr(sacnb.Learner, "step", lambda *arguments: order.append("u") or step(*arguments))
    for loop, seen, never in (("fast", "au", "ua"), ("in_order", "ua", "au")):
        order.clear()
        sacnb.train(Watched(), ball_workload(), steps=400, loop=loop)
        after_set_up = "".join(order).partition("|")[2]
        assert seen in after_set_up
        assert never not in after_set_up
    with pytest.raises(sacnb.InputError, match="loop must be fast or in_order"):
        sacnb.train(Watched(), ball_workload(), loop="stock")


@pytest.mark.parametrize(
    ("method", "size"),
    [pytest.param("/other/Method", 1, marks=pytest.mark.windows), (METHOD, 5 * 2**20)],  # Wine stalls on 5 MB
)
def test_the_server_outlives_a_call_that_is_not_unitys(method, size):
    server = Server(["localhost:0"], lambda message: server.reply(message))
    with closing(server), grpc.insecure_channel(f"localhost:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        with pytest.raises(grpc.RpcError, match="CANCELLED|RESOURCE_EXHAUSTED"):
            channel.unary_unary(method)(bytes(size), timeout=10)
        assert channel.unary_unary(METHOD)(large := bytes(2**20), timeout=10) == large
    until(lambda: "sacnb-link" not in [thread.name for thread in threading.enumerate()])


def test_a_failing_callback_is_logged_and_the_other_servers_go_on(caplog):
    failing = Server(["127.0.0.1:0"], lambda message: 1 / 0)
    sound = Server(["127.0.0.1:0"], lambda message: sound.reply(message))

    def call(server, timeout):
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
            return channel.unary_unary(METHOD)(b"step", timeout=timeout)

    with closing(failing), closing(sound):
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            call(failing, 2)
        assert call(sound, 10) == b"step"
    assert "failed to handle a call" in caplog.text
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_only_localhost_takes_a_step_above_4_mb_and_another_host_says_so(host):
    port = free_port()
    large = UnityMessageProto(header={"status": 200, "message": "x" * 5 * 2**20})

    def editor(channel):
        """It stays connected after a refusal, as a paused Editor does."""
        hello = UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": HELLO})
        with suppress(grpc.RpcError):
            for data in (hello.SerializeToString(), wire.OK_HEADER, large.SerializeToString()):
                channel.unary_unary(METHOD)(data, timeout=20, wait_for_ready=True)

    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        thread = threading.Thread(target=editor, args=[channel])
        thread.start()
        refusal = pytest.raises(UnityTimeOutException, match="any host but localhost, a step may have at most 4 MB")
        env = sacnb.UnityLink(port=port, host=host, timeout=3)
        with closing(env), nullcontext() if host == "localhost" else refusal:
            env.reset()
        thread.join()


def test_free_ports_lie_below_those_that_the_system_gives_to_outgoing_connections():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        assert client.getsockname()[1] >= 32_768
    assert max(free_port(3) + 2 for _ in range(50)) < 32_768


@needs_linux
def test_a_copy_of_the_probing_socket_does_not_take_the_port(monkeypatch):
    """A player that another thread starts holds a copy of every open socket for a moment."""
    port, copies = free_port(), []
    bind = socket.socket.bind

    def bind_and_copy(self, address):
        bind(self, address)
        copies.append(self.dup())

    monkeypatch.setattr(socket.socket, "bind", bind_and_copy)
    listening_addresses("localhost", port)
    monkeypatch.undo()
    with socket.create_server(("127.0.0.1", port)), pytest.raises(OSError, match="in use"):
        listening_addresses("localhost", port)
    for copy in copies:
        copy.close()


@pytest.mark.parametrize(("side", "on_threads"), [(20, False), (64, True)])
def test_large_pictures_are_decoded_on_threads_in_the_order_of_their_agents(side, on_threads, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(7, 3, side, side), dtype=np.uint8)
    agents = [step([png(image, image.shape)], id=number).agent_info for number, image in enumerate(pixels)]
    spec = behavior_spec_from_proto(BrainParametersProto(action_spec={"num_continuous_actions": 1}), agents[0])
    reader = StepReader("Camera", spec, agents[0], "chw")
    threads = set()
    read = reader._read_sensors
    monkeypatch.setattr(reader, "_read_sensors", lambda agent: threads.add(threading.current_thread()) or read(agent))
    decisions, terminals = reader.read_parsed(agents)
    assert (threading.current_thread() not in threads) == on_threads
    assert decisions.obs[0].dtype == np.float32
    np.testing.assert_array_equal(decisions.obs[0], pixels / np.float32(255))
    assert terminals.obs[0].shape == (0, 3, side, side)
    agents[5].observations[0].compressed_data = agents[5].observations[0].compressed_data[:200]
    with pytest.raises(UnityObservationException, match="agent 5: .* PNG is damaged"):
        reader.read_parsed(agents)


def test_a_player_starts_without_torch():
    code = "import sys, sacnb.lab.training.ball_player; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
