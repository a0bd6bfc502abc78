"""One compact training loop."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, BaseEnv, DecisionSteps, TerminalSteps
from mlagents_envs.exception import UnityException

from sacnb.core.algorithm import Checkpoint
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import GLOBAL_STEP, write_checkpoint
from sacnb.core.guard import Guard
from sacnb.core.recorder import Trajectory
from sacnb.core.seeds import stream_seed
from sacnb.errors import InputError, NotFiniteError, SacnbError, SacnbWarning
from sacnb.files import PathLike, blaming, check_writable, user_path
from sacnb.interrupts import interrupts_kept, on_interrupt
from sacnb.learner import Learner
from sacnb.measure.monitor import Monitor, StoppedError
from sacnb.measure.quiet import wait_for_quiet
from sacnb.measure.turns import stoppable, turn
from sacnb.optimizations.variants import Variant, build, variant_name
from sacnb.text import suggestion
from sacnb.training.collector import Collector
from sacnb.training.decisions import allowed_choices, decision_columns
from sacnb.workloads.checkpoint_file import read_checkpoint
from sacnb.workloads.config import behavior_name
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


class _Loop:
    def __init__(self, env: BaseEnv, behavior: str, learner: Learner, training: Training) -> None:
        self.env, self.behavior, self.learner, self.training = env, behavior, learner, training
        self.guard, workload = Guard(learner.state_dict), learner.workload
        self.recorder = learner.recorder(self.guard)
        new_collector = partial(Collector, workload.algorithm.horizon(workload), workload.memory_size)
        self.collectors: dict[str, Collector] = defaultdict(new_collector)  # by team

    def _record(self, team: str, trajectories: list[Trajectory]) -> None:
        if trajectories:
            self.recorder.record([each._replace(agent=(team, each.agent)) for each in trajectories])

    def _collect(self, team: str, decisions: DecisionSteps, terminals: TerminalSteps) -> None:
        collector, learner = self.collectors[team], self.learner
        endings = collector.end(terminals)
        for _, episode in endings:
            learner.global_step += 1
            self.training.episodes.append((learner.global_step, self.training.training_seconds, episode.total_reward))
        self._record(team, [trajectory for trajectory, _ in endings])
        steps_before = collector.steps
        self._record(team, collector.finish(decisions))
        learner.global_step += collector.steps - steps_before

    def _decide(self, team: str, steps: DecisionSteps) -> None:
        collector, learner = self.collectors[team], self.learner
        self.guard.admit("observation", steps.obs)
        seen = steps.obs, allowed_choices(learner.workload, steps), collector.memories(steps.agent_id)
        action = learner.act(*seen)
        collector.begin(steps.agent_id, decision_columns(learner, *seen, action), action.memories)
        self.env.set_actions(team, ActionTuple(action.continuous, action.discrete))

    def advance(self) -> None:
        training = self.training
        for team in self.env.behavior_specs:
            if behavior_name(team) == self.behavior:  # its teams share the policy; other behaviours stand still
                decisions, terminals = self.env.get_steps(team)
                with training.timing("storing"):
                    self._collect(team, decisions, terminals)
                if len(decisions):
                    with training.timing("acting"):
                        self._decide(team, decisions)
        training.steps = self.learner.global_step
        with training.timing("environment"):
            self.env.step()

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
                    self.advance()
                    self.learn(monitor)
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


def _learner(workload: Workload, variant: str, seed: int, goal: int, agents: int, resumed: Path | None) -> Learner:
    learner = build(workload, variant, seed, capacity=workload.algorithm.capacity(workload, goal))
    learner.global_step = 0  # starting weights bring no steps with them
    _warm_up(learner, agents)
    if resumed:
        state = read_checkpoint(resumed)
        with blaming(resumed):
            learner.load_state_dict(state)
    learner.reseed(stream_seed(seed, "training", learner.global_step))  # the environment may have this seed too
    return learner


def train(
    env: BaseEnv,
    workload: Workload,
    optimizations: Variant = ("fast",),
    *,
    steps: int | None = None,
    seed: int = 0,
    behavior: str | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    monitor: Monitor | None = None,
) -> Training:
    """Train until the step count reaches `steps` (by default `max_steps`), with the environment's own shapes.

    `checkpoint` is written every minute and at the end, also after a stop, an interrupt or a lost connection.
    """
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
            env.reset()
            name, spec = choose_behavior(env, behavior)
            workload = workload.resized(**shapes_of(spec))
            teams = [team for team in env.behavior_specs if behavior_name(team) == name]
            agents = max(1, *(len(env.get_steps(team)[0]) for team in teams))
            resumed = training.checkpoint if resume else None
            learner = stoppable(lambda: _learner(workload, training.variant, seed, goal, agents, resumed))
        training.learner, training.steps, training.description = learner, learner.global_step, str(workload)
        with on_interrupt(monitor.stop):  # in the middle of an update it would leave half of that in the checkpoint
            _Loop(env, name, learner, training).run(goal, monitor)
    training.stopped = monitor.stopped
    return training
