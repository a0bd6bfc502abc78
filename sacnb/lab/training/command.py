"""The `sacnb train` command: merge flags with the config, launch the environments, and train."""

import argparse
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlagents_envs.base_env import BaseEnv, BehaviorSpec
from mlagents_envs.exception import UnityException

from sacnb import __version__
from sacnb.core.errors import InputError, SacnbWarning
from sacnb.core.files import prefix_errors, user_path
from sacnb.core.optimizations.catalogue import run_imports
from sacnb.core.optimizations.variants import check_variant, on_device, variant_name
from sacnb.core.plan import Caution
from sacnb.core.workload import Setting, Workload
from sacnb.train.keys import OWN_LOOPS
from sacnb.train.players import MOST_ENVIRONMENTS, close_all, launch_all
from sacnb.train.record import BehaviorRecord, RunRecord
from sacnb.train.sockets import LOOPBACK, waiting_for_play

from ..jobs import Monitor
from ..readers.config import NO_CONFIG, read_config
from ..readers.load import load_workload
from .ball import BallBalance, ball_workload
from .loop import Training, choose_behavior, train
from .unity import INT32, PLAYER_KEYS, UnityLink, player_settings, read_options, unused_keys

BALL_TASKS = ("ball", "ball-discrete")
UNITY_FLAGS = ("port", "host", "timeout", "time_scale", "image_layout", "no_graphics", "width", "height")
NOT_FOR_THE_EDITOR = ("no_graphics", "env_args", "base_port", "num_envs")
RUN_SETTINGS = {"seed": INT32, "num_envs": Setting(int, 1, MOST_ENVIRONMENTS), "base_port": Setting(int, 1, 2**16 - 1)}


def _warn(text: str) -> None:
    warnings.warn(text, SacnbWarning, stacklevel=2)


class _Command:
    """The settings of one `sacnb train` call. Flags override the config, which overrides the defaults."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.is_ball = arguments.env in BALL_TASKS
        self.is_editor = arguments.env == "editor"
        self.config = read_config(arguments.config) if arguments.config else NO_CONFIG
        self.used_keys = {"seed", "num_envs", "init_path"}
        if not self.is_ball:
            self.used_keys |= {*PLAYER_KEYS, "base_port", "host"}
        if self.is_editor:
            self.used_keys -= set(NOT_FOR_THE_EDITOR)
        with prefix_errors(arguments.config):
            self.configured = read_options(self.config, "env_settings", RUN_SETTINGS)
            self.link_options = player_settings(self.config)
        self.seed = max(0, self.configured.get("seed", 0)) if arguments.seed is None else arguments.seed
        self.num_envs = arguments.num_envs
        if self.num_envs is None:
            self.num_envs = 1 if self.is_editor else self.configured.get("num_envs", 1)

    def check(self) -> None:
        """Run the config's imports and validate the arguments, before Unity is launched."""
        arguments = self.arguments
        for behavior in self.config.sections:
            if user_path(arguments.config).is_file():  # never run imports from a run folder
                run_imports(behavior.imports(arguments.config))
            check_variant(arguments.variant or behavior.optimizations)
        check_variant(arguments.variant or "fast")
        if not 0 <= self.seed < 2**31 or (arguments.steps is not None and arguments.steps < 1):
            raise InputError("--steps must be at least 1, and --seed from 0 to 2,147,483,647")
        if not 1 <= self.num_envs <= MOST_ENVIRONMENTS:
            raise InputError(f"--num-envs must be from 1 to {MOST_ENVIRONMENTS}, not {self.num_envs}")
        if self.is_editor and self.num_envs > 1:
            raise InputError("the Editor is one environment: --num-envs needs a build")

    def _link_options(self) -> dict[str, Any]:
        """Return the keywords for `UnityLink`, and warn about flags that this environment ignores."""
        options = {"host": LOOPBACK} | self.link_options
        for behavior in self.config.sections:
            if behavior.hyperparameters.get("host", LOOPBACK) != LOOPBACK:
                options["host"] = behavior.hyperparameters["host"]
        if not self.is_editor:
            options["port"] = self.configured.get("base_port")
        flags = {name: value for name in UNITY_FLAGS if (value := getattr(self.arguments, name)) is not None}
        if ignored := [name for name in flags if self.is_ball or (self.is_editor and name in NOT_FOR_THE_EDITOR)]:
            listed = ", ".join("--" + name.replace("_", "-") for name in ignored)
            _warn(f"sacnb train {self.arguments.env} does not use {listed}.")
        return options | flags

    @contextmanager
    def environments(self, monitor: Monitor) -> Iterator[Sequence[BaseEnv]]:
        """Yield the ball tasks or the launched Unity players, and close the players afterwards."""
        seeds = range(self.seed, self.seed + self.num_envs)
        options = self._link_options()
        if self.is_ball:
            yield [BallBalance(discrete=self.arguments.env != "ball", seed=seed) for seed in seeds]
            return
        if self.is_editor:
            print(waiting_for_play(options["host"], "--host 0.0.0.0"), flush=True)
        build = None if self.is_editor else self.arguments.env

        def launch(number: int) -> UnityLink:
            return UnityLink(build, monitor=monitor, seed=seeds[number], worker_id=number, **options)

        players = launch_all(launch, self.num_envs, monitor.stop)
        try:
            yield players
        finally:
            close_all(players)

    def settings_for(self, name: str, spec: BehaviorSpec) -> tuple[Workload, str, str]:
        """Return the workload, the variant and the loop for the environment's behaviour."""
        arguments = self.arguments
        given = {"config": arguments.config, "spec": spec}
        if arguments.trainer_type:
            given["trainer_type"] = arguments.trainer_type
        if not arguments.config:
            trainer_type = arguments.trainer_type or Workload.trainer_type
            workload = ball_workload(trainer_type) if self.is_ball else load_workload(**given, behavior=name)
            return workload, arguments.variant or "fast", arguments.loop or "fast"
        # A config with a single behaviour may be tried on the ball task, whatever its name.
        wanted = name if not self.is_ball or name in self.config.behaviors else None
        with prefix_errors(arguments.config):
            _, behavior = self.config.choose(wanted)
        weights = None if arguments.resume else behavior.section.get("init_path")
        workload = load_workload(**given, behavior=wanted, checkpoint=weights and str(weights))
        variant = arguments.variant or variant_name(behavior.optimizations)
        loop = behavior.hyperparameters.get("loop", "fast")
        device = self.config.option("torch_settings", "device")
        if loop in OWN_LOOPS:
            self.used_keys.add("loop")
        if device in ("cpu", "cuda"):
            self.used_keys.add("device")
            variant = on_device(variant, device) if device == "cuda" else variant
        if unused := unused_keys(self.config, [behavior], self.used_keys):
            _warn(f"{arguments.config}: sacnb train does not use {', '.join(unused)}. mlagents-learn does.")
        return workload, variant, arguments.loop or (loop if loop in OWN_LOOPS else "fast")


def run_training(arguments: argparse.Namespace, monitor: Monitor) -> Training:
    """Run `sacnb train`, and save its checkpoint and run record in the results folder."""
    command = _Command(arguments)
    command.check()
    record = RunRecord(__version__, str(int(time.time())), "")
    with command.environments(monitor) as envs:
        try:
            envs[0].reset()
        except UnityException as error:
            raise InputError(f"{arguments.env}: the environment ended before its first step ({error})") from None
        name, spec = choose_behavior(envs[0], arguments.behavior)
        workload, variant, record.loop = command.settings_for(name, spec)
        folder = Path(arguments.results_dir, arguments.run_id)
        checkpoint = folder / Path(name).name / "checkpoint.pt"
        options = {"steps": arguments.steps, "seed": command.seed, "behavior": name, "resume": arguments.resume}
        training = train(envs, workload, variant, loop=record.loop, checkpoint=checkpoint, monitor=monitor, **options)
    if learner := training.learner:
        parts = "+".join(learner.parts) or "baseline"
        cautions = " ".join(note for note in learner.notes if isinstance(note, Caution))
        record.behaviors[name] = BehaviorRecord(training.variant, parts, learner.plan.device, cautions)
        record.save(folder)
    return training
