"""The floor: bare gRPC servers that answer at once with a constant action. `floor.py BUILD PORT PLAYERS AGENTS`."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from sacnb.lab.training.ball_player import BEHAVIOR
from sacnb.unity.server import METHOD

SECONDS_TO_START = 4
SECONDS = 5


def reply(status: int = 200, **rl_input: Any) -> bytes:
    return UnityMessageProto(header={"status": status}, unity_input={"rl_input": rl_input}).SerializeToString()


def serve(port: int, agents: int, start: float) -> Any:
    actions = [{"continuous_actions": [0, 0], "discrete_actions": [0]}] * agents
    step = reply(agent_actions={BEHAVIOR: UnityRLInputProto.ListAgentActionProto(value=actions)})
    opening = [reply(command=RESET), reply()]

    def exchange(request: bytes, context: Any) -> bytes:
        if opening:
            time.sleep(max(0, start - time.time()))  # all players start together
            return opening.pop()
        return step if time.time() < start + SECONDS else reply(400)

    _, service, method = METHOD.split("/")
    handler = grpc.method_handlers_generic_handler(service, {method: grpc.unary_unary_rpc_method_handler(exchange)})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    server.add_insecure_port(f"localhost:{port}")
    server.start()
    return server


if __name__ == "__main__":
    build = sys.argv[1]
    (first_port, players, agents) = map(int, sys.argv[2:])
    ports = range(first_port, first_port + players)
    start = time.time() + SECONDS_TO_START
    servers = [serve(port, agents, start) for port in ports]
    for process in [subprocess.Popen([build, "--mlagents-port", str(port)]) for port in ports]:
        process.wait()
