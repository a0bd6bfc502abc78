"""A stand-in for a Unity player: the ball task behind Unity's gRPC protocol, on loopback."""

import argparse
import atexit
import logging
import os
import shlex
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import tasks
from demos import png, raw
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from mlagents_envs.side_channel import SideChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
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


def _add_agents(infos, both_steps, image):
    for steps, done in zip(both_steps[::-1], (True, False), strict=True):
        for row, number in enumerate(steps.agent_id):
            pictures = [png(PICTURE, PICTURE.shape if image == "chw" else (20, 24, 3))] if image else []
            info = infos.add(
                id=number, reward=steps.reward[row], done=done, observations=[raw(steps.obs[0][row]), *pictures]
            )
            if done:
                info.max_step_reached = bool(steps.interrupted[row])
            elif steps.action_mask:
                info.action_mask.extend(bool(blocked) for branch in steps.action_mask for blocked in branch[row])


class _Parameters(SideChannel):
    """Unity's end of the channel for environment parameters. It knows only constants."""

    def __init__(self, values):
        super().__init__(EnvironmentParametersChannel().channel_id)
        self.values = values

    def on_message_received(self, message):
        name, is_sampled = message.read_string(), message.read_int32()
        if is_sampled:
            message.read_int32(), message.read_int32()  # the seed and the kind
        self.values[name] = message.read_float32()


def _behaviors(options):
    """By the name that Python sees: an environment, and the behaviour's name in there."""
    if options.task:
        task = getattr(tasks, options.task)()
        atexit.register(lambda: np.save(options.scores, task.scores))
        return {name: (task, name) for name in task.names}
    make = partial(SpoiledBall, options.spoil[0], float(options.spoil[1])) if options.spoil else BallBalance
    return {f"{NAME}?team={team}": (make(discrete=options.discrete, seed=team), NAME) for team in range(options.teams)}


def play(options):
    behaviors = _behaviors(options)
    envs = list(dict.fromkeys(env for env, _ in behaviors.values()))
    side_channels = SideChannelManager([_Parameters(getattr(envs[0], "parameters", {}))])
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
        side_channels.process_side_channel_message(command.side_channel)
        for name, (env, own_name) in behaviors.items():
            actions = command.agent_actions[name].value
            kinds = ("continuous_actions", "discrete_actions")
            if actions:
                both = [np.array([list(getattr(each, kind)) for each in actions]) for kind in kinds]
                env.set_actions(own_name, ActionTuple(*both))
        for env in envs:
            env.reset() if command.command == RESET else env.step()
        for name, (env, own_name) in behaviors.items():
            _add_agents(message.unity_output.rl_output.agentInfos[name].value, env.get_steps(own_name), options.image)
            if not count:
                size, branches = env.behavior_specs[own_name].action_spec
                sizes = {"num_discrete_actions": len(branches), "discrete_branch_sizes": branches}
                message.unity_output.rl_initialization_output.brain_parameters.add(
                    brain_name=name, is_training=True, action_spec=sizes | {"num_continuous_actions": size}
                )
        reply = stub.Exchange(message)
    os._exit(3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("--discrete", action="store_true")
    parser.add_argument("--image", choices=["chw", "hwc"])
    parser.add_argument("--teams", type=int, default=1)
    parser.add_argument("--task")
    parser.add_argument("--scores")
    parser.add_argument("--spoil", nargs=2)
    parser.add_argument("--die-after", type=int, default=100_000)
    logging.disable(logging.WARNING)  # about the side channels that it does not know
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Unity prints no traceback
    play(parser.parse_known_args()[0])
