"""A stand-in for a Unity player: a small task behind Unity's gRPC protocol, on loopback.

It behaves as Unity's `RpcCommunicator` does. It calls only when an agent has something to say, and lists every
behaviour in each message. It describes a behaviour once, with its first agents. Each episode has a new id.
It dials only once, quits on any status but 200 and on a failed call, and says goodbye when it is stopped.
"""

import argparse
import atexit
import itertools
import json
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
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
from mlagents_envs.side_channel import OutgoingMessage, SideChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from spoiled import SpoiledBall

from sacnb.lab.training.ball import NAME, BallBalance

PICTURE = np.arange(3 * 20 * 24, dtype=np.uint8).reshape(3, 20, 24)
CAMERAS = {
    "chw": lambda: png(PICTURE, PICTURE.shape),
    "hwc": lambda: png(PICTURE, (20, 24, 3)),
    "stacked-grey": lambda: png(
        np.vstack([PICTURE, PICTURE[:, ::-1]]), (2, 20, 24), compressed_channel_mapping=[0, 0, 0, 1, 1, 1]
    ),
}
HELLO = {
    "name": "stand-in",
    "communication_version": "1.5.0",
    "package_version": "3.0.0",
    "capabilities": {"baseRLCapabilities": True, "trainingAnalytics": True},
}


def as_build(folder, *flags, in_background=False):
    """A file that mlagents-envs takes for a Linux build."""
    path = Path(folder, "player.x86_64")
    player = f'{shlex.join([sys.executable, __file__, *flags])} "$@"'
    path.write_text(f"#!/bin/sh\n{player} &\n" if in_background else f"#!/bin/sh\nexec {player}\n", encoding="utf-8")
    path.chmod(0o755)
    return path


@contextmanager
def editor(*flags, port=5004):
    """Yields a function that presses Play, once. A player that nobody launched then dials the Editor's port."""
    playing = []

    def press_play():
        if not playing:
            socket.create_connection(("127.0.0.1", port)).close()  # Python takes longer to start than a user to click
            playing.append(subprocess.Popen([sys.executable, __file__, *map(str, ["--mlagents-port", port, *flags])]))

    press_play.players = playing
    try:
        yield press_play
        playing[0].wait(20)
    finally:
        for player in playing:
            player.kill()
            player.wait()


def add_agents(infos, spec, steps, id_of=int):
    """Decisions or endings, as Unity's records."""
    done = hasattr(steps, "interrupted")
    for row, number in enumerate(steps.agent_id):
        info = infos.add(id=id_of(number), reward=steps.reward[row], done=done)
        info.group_id = steps.group_id[row]
        info.group_reward = steps.group_reward[row]
        for sensor, values in zip(spec.observation_specs, steps.obs, strict=True):
            info.observations.append(raw(values[row], name=sensor.name, dimension_properties=sensor.dimension_property))
        if done:
            info.max_step_reached = bool(steps.interrupted[row])
        elif steps.action_mask and any(branch[row].any() for branch in steps.action_mask):
            info.action_mask.extend(bool(blocked) for branch in steps.action_mask for blocked in branch[row])


class _Parameters(SideChannel):
    """Unity's end of the channel for environment parameters. It knows only constants."""

    def __init__(self, values):
        super().__init__(EnvironmentParametersChannel().channel_id)
        self.values = values

    def on_message_received(self, message):
        name = message.read_string()
        is_sampled = message.read_int32()
        if is_sampled:
            message.read_int32(), message.read_int32()  # the seed and the kind
        self.values[name] = message.read_float32()


def _behaviors(options, seed):
    """By the name that Python sees: an environment, and the behaviour's name in there."""
    if options.task:
        task = getattr(tasks, options.task)(seed)
        if options.scores:
            atexit.register(lambda: np.save(options.scores, task.scores))
        return {name: (task, name) for name in task.names}
    make = partial(SpoiledBall, options.spoil[0], float(options.spoil[1])) if options.spoil else BallBalance
    teams = range(options.teams)
    return {f"{NAME}?team={team}": (make(discrete=options.discrete, seed=seed + team), NAME) for team in teams}


class Scene:
    def __init__(self, options, seed):
        self.options = options
        self.behaviors = _behaviors(options, seed)
        self.envs = list(dict.fromkeys(env for env, _ in self.behaviors.values()))
        self.statistics = StatsSideChannel()
        self.channels = SideChannelManager([_Parameters(getattr(self.envs[0], "parameters", {})), self.statistics])
        self.episode_ids = defaultdict(itertools.count(1).__next__)
        self.described = set()

    def obey(self, command):
        self.channels.process_side_channel_message(command.side_channel)
        for name, (env, own_name) in self.behaviors.items():
            if actions := command.agent_actions[name].value:
                assert len(actions) == len(env.get_steps(own_name)[0])
                kinds = ("continuous_actions", "discrete_actions")
                both = [np.array([list(getattr(each, kind)) for each in actions]) for kind in kinds]
                env.set_actions(own_name, ActionTuple(*both))
        for env in self.envs:
            env.reset() if command.command == RESET else env.step()
        while not any(len(steps) for env, name in self.behaviors.values() for steps in env.get_steps(name)):
            for env in self.envs:
                env.step()

    def _record_statistics(self, step):
        for kind, name in enumerate(["Scene/Mean", "Scene/Latest", "Scene/Sum", "Scene/Spread"]):
            message = OutgoingMessage()
            message.write_string(name), message.write_float32(step), message.write_int32(kind)
            self.statistics.queue_message_to_send(message)

    def _describe(self, output, name, spec):
        size, branches = spec.action_spec
        sizes = {
            "num_continuous_actions": size,
            "num_discrete_actions": len(branches),
            "discrete_branch_sizes": branches,
        }
        output.rl_initialization_output.brain_parameters.add(brain_name=name, is_training=True, action_spec=sizes)
        self.described.add(name)

    def message(self, step):
        message = UnityMessageProto(header={"status": 200})
        output = message.unity_output
        for name, (env, own_name) in self.behaviors.items():
            infos = output.rl_output.agentInfos[name].value
            spec = env.behavior_specs[own_name]
            decisions, endings = env.get_steps(own_name)
            add_agents(infos, spec, endings, lambda number, name=name: self.episode_ids[name, number])
            for number in endings.agent_id:
                self.episode_ids.pop((name, number), None)
            add_agents(infos, spec, decisions, lambda number, name=name: self.episode_ids[name, number])
            if self.options.image:
                for info in infos:
                    info.observations.append(CAMERAS[self.options.image]())
            if step == self.options.wrong_shape_at:
                infos[-1].observations[0].CopyFrom(raw([1, 2, 3]))
            if infos and name not in self.described:
                self._describe(output, name, spec)
        if self.options.statistics and step % 3 == 0:
            self._record_statistics(step)
        output.rl_output.side_channel = bytes(self.channels.generate_side_channel_messages())
        if self.options.own_channel:  # an empty message on a channel that no trainer knows
            output.rl_output.side_channel += bytes(range(16)) + bytes(4)
        return message


def _misbehave(options, step, exchange):
    if step == options.pause_after:
        time.sleep(options.pause_seconds)
    if step not in (options.die_after, options.hang_after, options.stop_after):
        return
    if options.once:
        try:
            Path(options.once).touch(exist_ok=False)
        except FileExistsError:
            return
    if step == options.stop_after:
        exchange(UnityMessageProto(header={"status": 400}))
        sys.exit()
    if step == options.hang_after:
        time.sleep(600)
    os._exit(3)


def _is_idle(reply):
    actions = reply.unity_input.rl_input.agent_actions.values()
    return not any(any(action.continuous_actions) for behavior in actions for action in behavior.value)


def play(options, transcript):
    """The transcript gets every reply."""
    channel = grpc.insecure_channel(f"127.0.0.1:{options.mlagents_port}", options=[("grpc.enable_http_proxy", 0)])
    exchange = UnityToExternalProtoStub(channel).Exchange
    greeting = exchange(UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": HELLO}))
    transcript.append(greeting)
    scene = Scene(options, greeting.unity_input.rl_initialization_input.seed)
    reply = exchange(UnityMessageProto(header={"status": 200}))
    cued_steps = itertools.count()
    for step in range(10**5):
        transcript.append(UnityMessageProto.FromString(reply.SerializeToString()))
        if reply.header.status != 200:
            return
        if not options.cue or Path(options.cue).exists():
            _misbehave(options, next(cued_steps), exchange)
        began = time.time()
        scene.obey(reply.unity_input.rl_input)
        message = scene.message(step)
        step_ms = options.idle_ms if options.idle_ms and _is_idle(reply) else options.step_ms
        time.sleep(max(0, began + step_ms / 1e3 - time.time()))
        if options.journal:
            decisions = sum(len(env.get_steps(name)[0]) for env, name in scene.behaviors.values())
            with Path(options.journal).open("a", encoding="utf-8") as journal:
                print(began, time.time(), decisions, file=journal)
        reply = exchange(message)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    for flag in ("--discrete", "--statistics", "--own-channel"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--image", choices=CAMERAS)
    parser.add_argument("--teams", type=int, default=1)
    for flag in ("--task", "--scores", "--transcripts"):
        parser.add_argument(flag)
    parser.add_argument("--spoil", nargs=2)
    for flag in ("--die-after", "--hang-after", "--stop-after", "--pause-after", "--wrong-shape-at"):
        parser.add_argument(flag, type=int, default=-1)
    parser.add_argument("--pause-seconds", type=float, default=5)
    parser.add_argument("--step-ms", type=float, default=0)
    parser.add_argument("--idle-ms", type=float, default=0, help="for a step whose actions are all zero")
    parser.add_argument("--journal", help="a file that gets each step's start, end and number of decisions")
    parser.add_argument("--cue", help="a file from whose appearance the steps of a misbehaviour count")
    parser.add_argument("--once", help="a file that marks that one player has died, hung or stopped")
    logging.disable(logging.WARNING)  # about the side channels that it does not know
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Unity prints no traceback
    (options, others) = parser.parse_known_args()
    transcript = []
    with suppress(grpc.RpcError):
        play(options, transcript)
    if options.transcripts:
        heard = {
            "arguments": others,
            "replies": [each.SerializeToString(deterministic=True).hex() for each in transcript],
        }
        Path(options.transcripts, f"{options.mlagents_port}.json").write_text(json.dumps(heard), encoding="utf-8")


if __name__ == "__main__":
    main()
