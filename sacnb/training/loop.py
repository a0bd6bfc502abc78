"""One compact training loop."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mlagents_envs.base_env import BaseEnv
from mlagents_envs.exception import UnityException

from sacnb.core.action import Action
from sacnb.core.algorithm import Checkpoint
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import GLOBAL_STEP, write_checkpoint
from sacnb.core.guard import Guard
from sacnb.core.seeds import stream_seed
from sacnb.errors import InputError, NotFiniteError, RefusedError, SacnbError, SacnbWarning
from sacnb.files import PathLike, blaming, check_writable, user_path
from sacnb.interrupts import interrupts_kept, on_interrupt
from sacnb.learner import Learner
from sacnb.link.player import Player
from sacnb.link.players import Players, by_behavior, by_player
from sacnb.measure.monitor import Monitor, StoppedError
from sacnb.measure.quiet import wait_for_quiet
from sacnb.measure.turns import stoppable, turn
from sacnb.measure.verified import Verifier
from sacnb.optimizations.variants import Variant, build, finish, resolve, variant_name
from sacnb.text import suggestion
from sacnb.training.local import LocalPlayers, messages_of
from sacnb.training.team import Team
from sacnb.workloads.checkpoint_file import read_checkpoint
from sacnb.workloads.config import OWN_LOOPS, behavior_name
from sacnb.workloads.load import shapes_of
from sacnb.workloads.transitions import synthetic_rows
from sacnb.workloads.workload import Workload

REPORT_SECONDS = 0.5
UPDATES_BETWEEN_STOPS = 8
WARM_UP_CALLS = 3  # TorchScript rewrites its graphs over the first few


@dataclass
class Training:
    variant: str
    seed: int
    steps: int = 0  # in all, those before a resume included
    updates: int = 0  # in this call
    episodes: list[tuple[int, float, float]] = field(default_factory=list)  # step, second and return at each end
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(["set-up", "environment", "acting", "storing", "updating"], 0.0)
    )
    stopped: bool = False
    learner: Learner | None = field(default=None, repr=False)
    description: str = ""  # of the workload, with the environment's shapes
    checkpoint: Path | None = None

    @property
    def total_seconds(self) -> float:
        """Without the time spent reporting, drawing and saving."""
        return sum(self.seconds.values())

    @property
    def training_seconds(self) -> float:
        """Without the set-up, which holds all compiling."""
        return self.total_seconds - self.seconds["set-up"]

    def recent_return(self, episodes: int = 24) -> float:
        return float(np.mean([each[2] for each in self.episodes[-episodes:]])) if self.episodes else float("nan")

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - start

    def __str__(self) -> str:
        split = ", ".join(f"{activity} {seconds:.1f} s" for activity, seconds in self.seconds.items())
        recent = f"recent mean return {self.recent_return():.2f}" if self.episodes else "no episode has ended"
        return f"{self.variant}: step {self.steps:,}, {self.updates:,} updates, {recent} ({split})"


class Loop:
    def __init__(self, envs: Sequence[BaseEnv], behavior: str, learner: Learner, training: Training, loop: str) -> None:
        self.behavior, self.learner, self.training, self.answers_first = behavior, learner, training, loop == "fast"
        self.players = Players(envs) if all(isinstance(env, Player) for env in envs) else LocalPlayers(envs)
        self.messages = messages_of(envs)
        self.guard, workload = Guard(learner.state_dict), learner.workload
        self.recorder = learner.recorder(self.guard)
        new_team = partial(Team, workload.algorithm.horizon(workload), workload.memory_size)
        self.teams: dict[str, Team] = defaultdict(new_team)

    def _act(self, obs: list[np.ndarray], allowed: np.ndarray, memories: np.ndarray) -> Action:
        self.guard.admit("observation", obs)
        return self.learner.act(obs, allowed, memories)

    def _answer(self, names: list[str]) -> None:
        with self.training.timing("acting"):
            decided = {name: self.teams[name].decide(self.learner, self._act) for name in names}
        with self.training.timing("environment"):
            self.players.answer(by_player(self.messages, decided))

    def _store(self, name: str) -> None:
        team, training = self.teams[name], self.training
        steps_before = team.collector.steps
        finished = team.finish()
        episodes = [episode for _, episode in finished if episode]
        for step, episode in enumerate(episodes, start=training.steps + 1):
            training.episodes.append((step, training.training_seconds, episode.total_reward))
        training.steps += team.collector.steps - steps_before
        self.learner.global_step = training.steps
        if finished:
            self.recorder.record([each._replace(agent=(name, each.agent)) for each, _ in finished])

    def advance(self, monitor: Monitor) -> None:
        """The behaviour's teams share the policy. Other behaviours stand still."""
        names = []
        for name, steps in by_behavior(self.messages).items():
            if behavior_name(name) == self.behavior:
                self.teams[name].receive(steps)
                names.append(name)
        if self.answers_first:
            self._answer(names)
        with self.training.timing("storing"):
            for name in names:
                self._store(name)
        self.learn(monitor)
        if not self.answers_first:
            self._answer(names)
        with self.training.timing("storing"):
            for name in names:
                self.teams[name].begin()
        with self.training.timing("environment"):
            self.messages = self.players.listen(self.players.wait())

    def learn(self, monitor: Monitor) -> None:
        owed = self.recorder.take_updates()
        while (count := min(owed, UPDATES_BETWEEN_STOPS)) and not monitor.stopped:
            with self.training.timing("updating"):
                self.learner.step(count)
            owed -= count
            self.training.updates += count

    def _save(self, state: Checkpoint) -> None:
        if self.training.checkpoint:
            write_checkpoint(self.training.checkpoint, state)

    def _save_meanwhile(self) -> None:
        state = self.guard.snapshot()
        try:
            self._save(state)
        except InputError as error:  # the next attempt may work, and stopping would lose more
            warnings.warn(f"The checkpoint was not saved: {error}", SacnbWarning, stacklevel=1)

    def _save_last_good(self) -> str:
        """After a failure. It says what was kept."""
        with suppress(NotFiniteError):
            self.guard.snapshot()
        self._save(self.guard.last_good)
        if not self.training.checkpoint:
            return ""
        step = int(self.guard.last_good["global_step"][GLOBAL_STEP])
        return f" The checkpoint {self.training.checkpoint} is saved, at step {step:,}."

    def run(self, goal: int, monitor: Monitor) -> None:
        training, reported = self.training, time.monotonic()
        self.guard.snapshot()
        try:
            with suppress(StoppedError):
                while training.steps < goal and not monitor.stopped:
                    wait_for_quiet()
                    self.advance(monitor)
                    if self.guard.snapshot_is_due:
                        self._save_meanwhile()
                    if time.monotonic() > reported + REPORT_SECONDS:
                        monitor.report(training.steps / goal, str(training), training)
                        reported = time.monotonic()
            self._save(self.guard.snapshot())
        except UnityException as error:
            kept = self._save_last_good()
            raise SacnbError(f"the environment ended at step {training.steps:,} ({error}).{kept}") from None
        except NotFiniteError as error:
            kept = self._save_last_good()
            raise NotFiniteError(f"{self.guard.explained(error, training.steps)}{kept}") from None


def choose_behavior(env: BaseEnv, wanted: str | None = None) -> tuple[str, Any]:
    """The behaviour's name without its team, and its spec. The environment must have been reset."""
    specs = {behavior_name(name): spec for name, spec in env.behavior_specs.items()}
    name = behavior_name(wanted or "")
    if not wanted and len(specs) == 1:
        (name,) = specs
    if name not in specs:
        problem = f"has no behaviour {name!r}{suggestion(name, specs)}" if wanted else "needs a choice of behaviour"
        raise InputError(f"the environment {problem}; it has {', '.join(specs) or 'none with an active agent'}")
    return name, specs[name]


def _warm_up(learner: Learner, agents: int) -> None:
    """Get all compiling done before the clock of the training starts. It leaves no mark on the learner."""
    workload, state = learner.workload, learner.state_dict()
    rows = synthetic_rows(workload, max(workload.rows, agents), np.random.default_rng(0))
    batch = Batch.from_columns(rows)
    for _ in range(WARM_UP_CALLS):
        learner.update(batch.part(slice(workload.rows)))
        learner.act([values[:agents].numpy() for values in batch.obs])
    learner.load_state_dict(state)


def ready_learner(
    workload: Workload, variant: str, seed: int, goal: int, agents: int, resumed: Path | None, check: bool
) -> Learner:
    capacity = workload.algorithm.capacity(workload, goal)
    if check and variant != "baseline":
        resolve(workload, variant)  # a refusal need not wait for the reference
        try:
            learner = Verifier(workload, seed).learner(variant, capacity)
        except RefusedError as error:
            raise RefusedError(f"{variant} failed the check, so it does not train: {error}") from None
        finish(learner)
    else:
        learner = build(workload, variant, seed, capacity=capacity)
    learner.global_step = 0  # starting weights bring no steps with them
    _warm_up(learner, agents)
    if resumed:
        state = read_checkpoint(resumed)
        with blaming(resumed):
            learner.load_state_dict(state)
    learner.reseed(stream_seed(seed, "training", learner.global_step))  # the environment may have this seed too
    return learner


def train(
    env: BaseEnv | Sequence[BaseEnv],
    workload: Workload,
    optimizations: Variant = ("fast",),
    *,
    steps: int | None = None,
    seed: int = 0,
    behavior: str | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    monitor: Monitor | None = None,
    loop: str = "fast",
    check: bool = True,
) -> Training:
    """Train until the step count reaches `steps` (by default `max_steps`), with the environment's own shapes.

    `checkpoint` is written every minute and at the end, also after a stop, an interrupt or a lost connection.
    `env` may be a list of copies. With `loop="in_order"`, they wait for their actions until the learning is done.
    The variant must first pass the check against the baseline, unless `check` is false.
    """
    envs: list[BaseEnv] = list(env) if isinstance(env, list | tuple) else [env]
    if not envs:
        raise InputError("there is no environment to train in")
    if loop not in OWN_LOOPS:
        raise InputError(f"loop must be {' or '.join(OWN_LOOPS)}, not {loop!r}")
    monitor, goal = monitor or Monitor(), workload.max_steps if steps is None else steps
    if others := [signal.name for signal in workload.reward_signals if signal.name != "extrinsic"]:
        raise InputError(f"the kit trains on extrinsic rewards only; for {others[0]}, use the ML-Agents plugin")
    if checkpoint and not resume and user_path(checkpoint).exists():
        raise InputError(f"{checkpoint}: it exists already; resume from it (--resume) or choose another run id")
    if resume and not checkpoint:
        raise InputError("resume needs a checkpoint")
    if checkpoint:
        check_writable(checkpoint)
    training = Training(variant_name(optimizations), seed, checkpoint=user_path(checkpoint) if checkpoint else None)
    with suppress(StoppedError), turn("a training run", monitor):
        with training.timing("set-up"), interrupts_kept():
            for each in envs:
                each.reset()
            name, spec = choose_behavior(envs[0], behavior)
            workload = workload.resized(**shapes_of(spec))
            teams = [steps for team, steps in messages_of(envs)[0].items() if behavior_name(team) == name]
            agents = max(1, *(len(decisions) for decisions, _ in teams))
            resumed = training.checkpoint if resume else None
            learner = stoppable(lambda: ready_learner(workload, training.variant, seed, goal, agents, resumed, check))
        training.learner, training.steps, training.description = learner, learner.global_step, str(workload)
        with on_interrupt(monitor.stop):  # in the middle of an update it would leave half of that in the checkpoint
            Loop(envs, name, learner, training, loop).run(goal, monitor)
    training.stopped = monitor.stopped
    return training
