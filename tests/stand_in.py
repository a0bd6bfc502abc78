"""A stand-in for a Unity player: the ball task behind Unity's gRPC protocol, on loopback."""

import argparse
import os
import shlex
import socket
import sys
from functools import partial
from pathlib import Path

import grpc
import numpy as np
from demos import png, raw
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from spoiled import SpoiledBall

from sacnb.training.ball import NAME, BallBalance

PICTURE = np.arange(3 * 20 * 24, dtype=np.uint8).reshape(3, 20, 24)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_build(folder, *flags):
    """A file that mlagents-envs takes for a Linux build."""
    path = Path(folder, "player.x86_64")
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, __file__, *flags])} "$@"\n', encoding="utf-8")
    path.chmod(0o755)
    return path


def _add_agents(infos, env, image):
    for steps, done in zip(env.get_steps(NAME)[::-1], (True, False), strict=True):
        for row, number in enumerate(steps.agent_id):
            pictures = [png(PICTURE, PICTURE.shape if image == "chw" else (20, 24, 3))] if image else []
            info = infos.add(
                id=number, reward=steps.reward[row], done=done, observations=[raw(steps.obs[0][row]), *pictures]
            )
            if done:
                info.max_step_reached = bool(steps.interrupted[row])
            elif steps.action_mask:
                info.action_mask.extend(bool(blocked) for branch in steps.action_mask for blocked in branch[row])


def play(options):
    make = partial(SpoiledBall, options.spoil[0], float(options.spoil[1])) if options.spoil else BallBalance
    envs = {f"{NAME}?team={team}": make(discrete=options.discrete, seed=team) for team in range(options.teams)}
    channel = grpc.insecure_channel(f"127.0.0.1:{options.mlagents_port}", options=[("grpc.enable_http_proxy", 0)])
    grpc.channel_ready_future(channel).result(timeout=60)
    stub = UnityToExternalProtoStub(channel)
    hello = {
        "name": "stand-in",
        "communication_version": "1.5.0",
        "package_version": "3.0.0",
        "capabilities": {"baseRLCapabilities": True},
    }
    stub.Exchange(UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": hello}))
    reply = stub.Exchange(UnityMessageProto(header={"status": 200}))
    for count in range(options.die_after):
        if reply.header.status != 200:
            return
        command, message = reply.unity_input.rl_input, UnityMessageProto(header={"status": 200})
        for name, env in envs.items():
            if command.command == RESET:
                env.reset()
            else:
                actions = command.agent_actions[name].value
                both = [
                    np.array([list(getattr(each, kind)) for each in actions])
                    for kind in ("continuous_actions", "discrete_actions")
                ]
                env.set_actions(NAME, ActionTuple(*both))
                env.step()
            _add_agents(message.unity_output.rl_output.agentInfos[name].value, env, options.image)
            if not count:
                sizes = (
                    {"num_discrete_actions": 2, "discrete_branch_sizes": [3, 3]}
                    if options.discrete
                    else {"num_continuous_actions": 2}
                )
                message.unity_output.rl_initialization_output.brain_parameters.add(
                    brain_name=name, is_training=True, action_spec=sizes
                )
        reply = stub.Exchange(message)
    os._exit(3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("--discrete", action="store_true")
    parser.add_argument("--image", choices=["chw", "hwc"])
    parser.add_argument("--teams", type=int, default=1)
    parser.add_argument("--spoil", nargs=2)
    parser.add_argument("--die-after", type=int, default=100_000)
    play(parser.parse_known_args()[0])
