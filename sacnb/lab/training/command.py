"""The `sacnb train` command: merge flags with the config, launch the environments, and train."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlagents_envs.base_env import BaseEnv, BehaviorSpec
from mlagents_envs.exception import UnityException

from sacnb import __version__
from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import prefix_errors, user_path
from sacnb.core.plan import Caution
from sacnb.core.workload import Workload
from sacnb.optimizations.catalogue import run_imports
from sacnb.optimizations.variants import check_variant, on_device, variant_name
from sacnb.unity.keys import OWN_LOOPS
from sacnb.unity.players import MAX_ENVIRONMENTS, close_all, launch_all
from sacnb.unity.record import BehaviorRecord, RunRecord
from sacnb.unity.sockets import LOOPBACK, waiting_for_play

from ..defaults import RESULTS_DIR, RUN_ID
from ..jobs import Monitor, warn
from ..readers.config import NO_CONFIG, read_config
from ..readers.load import load_workload
from ..usage import flag_of
from .ball import BallBalance, ball_workload
from .progress import Training
from .train import choose_behavior, train
from .unity import PLAYER_KEYS, UnityLink, player_settings, read_options, unused_keys

UNITY_FLAGS = ("port", "host", "timeout", "time_scale", "image_layout", "no_graphics", "width", "height")
NOT_FOR_THE_EDITOR = ("no_graphics", "env_args", "base_port", "num_envs")


@dataclass
class TrainCommand:
    """The settings of one `sacnb train` call. Flags override the config, which overrides the defaults."""

    unity_flags: NamedValues
    env: str = "ball"
    config: str = ""
    trainer_type: str | None = None
    behavior: str | None = None
    optimizations: str | None = None
    steps: int | None = None
    seed: Any = None
    num_envs: Any = None
    loop: str | None = None
    run_id: str = RUN_ID
    results_dir: str = RESULTS_DIR
    resume: bool = False

    def __post_init__(self) -> None:
        """Read the config, run its imports and validate the flags, before Unity is launched."""
        self.is_ball = self.env in ("ball", "ball-discrete")
        self.is_editor = self.env == "editor"
        self.parsed = read_config(self.config) if self.config else NO_CONFIG
        with prefix_errors(self.config):
            self.configured = read_options(self.parsed, "env_settings", "seed", "num_envs", "base_port")
            self.link_options = {"host": LOOPBACK} | player_settings(self.parsed)
        for behavior in self.parsed.sections:
            if user_path(self.config).is_file():  # never run imports from a run folder
                run_imports(behavior.imports(self.config))
            check_variant(self.optimizations or behavior.optimizations)
        check_variant(self.optimizations or "fast")
        if self.seed is None:
            self.seed = max(0, self.configured.get("seed", 0))
        if self.num_envs is None:
            self.num_envs = 1 if self.is_editor else self.configured.get("num_envs", 1)
        if not 0 <= self.seed < 2**31 or (self.steps is not None and self.steps < 1):
            raise InputError("--steps must be at least 1, and --seed from 0 to 2,147,483,647")
        if not 1 <= self.num_envs <= MAX_ENVIRONMENTS:
            raise InputError(f"--num-envs must be from 1 to {MAX_ENVIRONMENTS}, not {self.num_envs}")
        if self.is_editor and self.num_envs > 1:
            raise InputError("the Editor is one environment: --num-envs needs a build")

    @contextmanager
    def _environments(self, monitor: Monitor) -> Iterator[Sequence[BaseEnv]]:
        """Yield the ball tasks or the launched Unity players, and close the players afterwards."""
        seeds = range(self.seed, self.seed + self.num_envs)
        ignored = UNITY_FLAGS if self.is_ball else NOT_FOR_THE_EDITOR if self.is_editor else ()
        if unused := [flag_of(name) for name in ignored if name in self.unity_flags]:
            warn(f"sacnb train {self.env} does not use {', '.join(unused)}.")
        if self.is_ball:
            yield [BallBalance(self.env != "ball", seed=seed) for seed in seeds]
            return
        place = {} if self.is_editor else {"build": self.env, "port": self.configured.get("base_port")}
        options: NamedValues = place | self.link_options | self.unity_flags
        if self.is_editor:
            options["on_listening"] = partial(print, waiting_for_play(options["host"], "--host 0.0.0.0"), flush=True)

        def launch(number: int) -> UnityLink:
            return UnityLink(monitor=monitor, seed=seeds[number], worker_id=number, **options)

        players = launch_all(launch, self.num_envs, monitor.stop)
        try:
            yield players
        finally:
            close_all(players)

    def _settings_for(self, name: str, spec: BehaviorSpec) -> tuple[Workload, str, str]:
        """Return the workload, the variant and the loop for the environment's behaviour."""
        chosen = {"trainer_type": self.trainer_type} if self.trainer_type else {}
        if not self.config:
            workload = ball_workload(**chosen) if self.is_ball else load_workload(spec=spec, behavior=name, **chosen)
            return workload, self.optimizations or "fast", self.loop or "fast"
        # A config with a single behaviour may be tried on the ball task, whatever its name.
        wanted = name if not self.is_ball or name in self.parsed.behaviors else None
        with prefix_errors(self.config):
            _, behavior = self.parsed.choose(wanted)
        weights = None if self.resume else behavior.section.get("init_path")
        workload = load_workload(
            config=self.config, spec=spec, behavior=wanted, checkpoint=weights and str(weights), **chosen
        )
        variant = self.optimizations or variant_name(behavior.optimizations)
        used = {"seed", "num_envs", "init_path"}
        if not self.is_ball:
            used |= {*PLAYER_KEYS, "base_port"}
        if self.is_editor:
            used -= set(NOT_FOR_THE_EDITOR)
        if (loop := behavior.hyperparameters.get("loop")) in OWN_LOOPS:
            used.add("loop")
        else:
            loop = "fast"
        if (device := self.parsed.option("torch_settings", "device")) in ("cpu", "cuda"):
            used.add("device")
            variant = on_device(variant, device) if device == "cuda" else variant
        if unused := unused_keys(self.parsed, [behavior], used):
            warn(f"{self.config}: sacnb train does not use {', '.join(unused)}. mlagents-learn does.")
        return workload, variant, self.loop or loop

    def run(self, monitor: Monitor) -> Training:
        """Train, and save the checkpoint and the run record in the results folder."""
        record = RunRecord(__version__, str(int(time.time())), "")
        with self._environments(monitor) as envs:
            try:
                envs[0].reset()
            except UnityException as error:
                raise InputError(f"{self.env}: the environment ended before its first step ({error})") from None
            name, spec = choose_behavior(envs[0], self.behavior)
            workload, variant, record.loop = self._settings_for(name, spec)
            folder = Path(self.results_dir, self.run_id)
            training = train(
                envs,
                workload,
                variant,
                steps=self.steps,
                seed=self.seed,
                behavior=name,
                checkpoint=folder / Path(name).name / "checkpoint.pt",
                resume=self.resume,
                monitor=monitor,
                loop=record.loop,
            )
        if learner := training.learner:
            parts = "+".join(learner.parts) or "baseline"
            cautions = " ".join(note for note in learner.notes if isinstance(note, Caution))
            record.behaviors[name] = BehaviorRecord(training.variant, parts, learner.plan.device, cautions)
            record.save(folder)
        return training
