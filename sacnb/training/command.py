"""`sacnb train`."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlagents_envs.base_env import BaseEnv
from mlagents_envs.exception import UnityException

from sacnb.errors import InputError
from sacnb.files import user_path
from sacnb.link.players import MOST_ENVIRONMENTS, close_all, launch_all
from sacnb.measure.monitor import Monitor
from sacnb.optimizations.imports import run_imports
from sacnb.optimizations.variants import check_names
from sacnb.training.ball import BallBalance, ball_workload
from sacnb.training.loop import Training, choose_behavior, train
from sacnb.training.unity import UnityLink
from sacnb.workloads.config import read_config
from sacnb.workloads.load import load_workload
from sacnb.workloads.workload import Workload

BALL_TASKS = ("ball", "ball-discrete")


@contextmanager
def _environments(arguments: argparse.Namespace, monitor: Monitor) -> Iterator[Sequence[BaseEnv]]:
    seeds = range(arguments.seed, arguments.seed + arguments.num_envs)
    if arguments.env in BALL_TASKS:
        yield [BallBalance(discrete=arguments.env != "ball", seed=seed) for seed in seeds]
        return
    build = None if arguments.env == "editor" else arguments.env
    if build is None:
        if arguments.num_envs > 1:
            raise InputError("the Editor is one environment: --num-envs needs a build")
        print("Waiting for Play in the Unity Editor", flush=True)
    names = ("port", "host", "timeout", "no_graphics", "time_scale", "image_layout", "width", "height")
    options = {name: getattr(arguments, name) for name in names}

    def launch(number: int) -> UnityLink:
        return UnityLink(build, monitor=monitor, seed=seeds[number], worker_id=number, **options)

    players = launch_all(launch, arguments.num_envs, monitor.stop)
    try:
        yield players
    finally:
        close_all(players)


def run_training(arguments: argparse.Namespace, monitor: Monitor) -> Training:
    config = read_config(arguments.config) if arguments.config else None
    configured = config.behaviors if config else {}
    if config and user_path(arguments.config).is_file():  # a run's folder is only read
        for behavior in config.sections:
            run_imports(behavior.imports(arguments.config))
    check_names(arguments.variant)  # a typing error should not cost a launch of Unity
    if not 0 <= arguments.seed < 2**31 or (arguments.steps is not None and arguments.steps < 1):
        raise InputError("--steps must be at least 1, and --seed from 0 to 2,147,483,647")
    if not 1 <= arguments.num_envs <= MOST_ENVIRONMENTS:
        raise InputError(f"--num-envs must be from 1 to {MOST_ENVIRONMENTS}, not {arguments.num_envs}")
    with _environments(arguments, monitor) as envs:
        try:
            envs[0].reset()
        except UnityException as error:
            raise InputError(f"{arguments.env}: the environment ended before its first step ({error})") from None
        name, spec = choose_behavior(envs[0], arguments.behavior)
        given = {"config": arguments.config, "spec": spec}
        if arguments.trainer_type:
            given["trainer_type"] = arguments.trainer_type
        if arguments.env not in BALL_TASKS or name in configured:
            workload = load_workload(**given, behavior=name)
        elif arguments.config:  # one with a single behaviour may be tried on the ball task, whatever its name
            workload = load_workload(**given)
        else:
            workload = ball_workload(arguments.trainer_type or Workload.trainer_type)
        checkpoint = Path(arguments.results_dir, arguments.run_id, Path(name).name, "checkpoint.pt")
        options = {"steps": arguments.steps, "seed": arguments.seed, "behavior": name, "resume": arguments.resume}
        return train(
            envs, workload, arguments.variant, loop=arguments.loop, checkpoint=checkpoint, monitor=monitor, **options
        )
