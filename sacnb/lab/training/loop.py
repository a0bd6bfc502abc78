"""A compact training loop for one behaviour, without ML-Agents' trainers."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from mlagents_envs.base_env import BaseEnv
from mlagents_envs.exception import UnityException

from sacnb.core import (
    Array,
    Callback,
    InputError,
    NamedFloats,
    NotFiniteError,
    PathLike,
    RefusedError,
    SacnbError,
    Workload,
    as_workload,
    check_writable,
    interrupts_kept,
    on_interrupt,
    prefix_errors,
    read_checkpoint,
    suggestion,
    synthetic_rows,
    user_path,
)
from sacnb.core.batch import Batch
from sacnb.core.check import Verifier
from sacnb.core.checkpoint import GLOBAL_STEP, write_checkpoint
from sacnb.core.guard import Checkpoint, Guard
from sacnb.core.learner import Action, Learner
from sacnb.core.optimizations import Variant, build, finish_building, resolve, variant_name
from sacnb.core.recorder import Trajectory
from sacnb.train.collector import Team
from sacnb.train.keys import OWN_LOOPS, behavior_name
from sacnb.train.observations import shapes_of
from sacnb.train.player import Player
from sacnb.train.players import Answers, Messages, Players, by_behavior, by_player
from sacnb.train.seeds import stream_seed

from ..jobs import Monitor, StoppedError, stoppable, turn, wait_for_quiet, warn
from ..timing.timings import CHANGES_MATHS

REPORT_SECONDS = 0.5
UPDATES_BETWEEN_STOPS = 8
WARM_UP_CALLS = 3  # TorchScript rewrites its graphs over the first few


def messages_of(envs: Sequence[BaseEnv]) -> Messages:
    """Return the current steps of every behaviour, by environment number."""
    return {number: {name: env.get_steps(name) for name in env.behavior_specs} for number, env in enumerate(envs)}


class LocalPlayers:
    """In-process environments with the interface of `Players`. They step inside `wait`, so nothing overlaps."""

    def __init__(self, envs: Sequence[BaseEnv]) -> None:
        self.envs = envs

    def answer(self, answers: Answers) -> None:
        for number, actions in answers.items():
            for name, action in actions.items():
                self.envs[number].set_actions(name, action)

    def wait(self) -> list[int]:
        for env in self.envs:
            env.step()
        return list(range(len(self.envs)))

    def listen(self, numbers: Sequence[int]) -> Messages:
        return messages_of(self.envs)


@dataclass
class Training:
    """The progress and outcome of one training run."""

    variant: str
    seed: int
    steps: int = 0  # including those before a resume
    updates: int = 0  # in this call
    episodes: list[tuple[int, float, float]] = field(default_factory=list)  # (step, second, return) per episode
    seconds: NamedFloats = field(
        default_factory=lambda: dict.fromkeys(["set-up", "environment", "acting", "storing", "updating"], 0.0)
    )
    stopped: bool = False
    learner: Learner | None = field(default=None, repr=False)
    description: str = ""  # of the workload, with the environment's shapes
    checkpoint: Path | None = None
    exact: bool = True  # False if the variant changes the maths on purpose

    @property
    def label(self) -> str:
        return self.variant if self.exact else f"{self.variant} ({CHANGES_MATHS})"

    @property
    def total_seconds(self) -> float:
        """The run's time, excluding reporting, drawing and saving."""
        return sum(self.seconds.values())

    @property
    def training_seconds(self) -> float:
        """The run's time excluding set-up, which includes all compilation."""
        return self.total_seconds - self.seconds["set-up"]

    def recent_return(self, episodes: int = 24) -> float:
        """Return the mean return of the last episodes, or NaN if none has ended."""
        return fmean(total for *_, total in self.episodes[-episodes:]) if self.episodes else math.nan

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Add the block's duration to `seconds[activity]`."""
        start = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - start

    @property
    def status(self) -> str:
        """One line with the steps, the recent return and the time by activity."""
        split = ", ".join(f"{activity} {seconds:.1f} s" for activity, seconds in self.seconds.items())
        recent = f"recent mean return {self.recent_return():.2f}" if self.episodes else "no episode has ended"
        return f"{self.label}: step {self.steps:,}, {self.updates:,} updates, {recent} ({split})"

    def __str__(self) -> str:
        saved = f"\n{'Stopped; saved' if self.stopped else 'Saved'} {self.checkpoint}" if self.checkpoint else ""
        return self.status + saved


class Observer:
    """Hooks around a loop's recording and updating. This class only runs the work; a trial's `Ledger` times it."""

    def record(self, work: Callback, trajectories: Iterable[Any], steps: int) -> Any:
        """Run `work`, which records these trajectories of `steps` steps in total."""
        return work()

    def update(self, work: Callable[[], bool]) -> bool:
        """Run `work`, which returns whether it made any update."""
        return work()


class TrainingLoop:
    """The loop that acts, stores trajectories and updates for one behaviour."""

    observer = Observer()

    def __init__(self, envs: Sequence[BaseEnv], behavior: str, learner: Learner, training: Training, loop: str) -> None:
        self.behavior = behavior
        self.learner = learner
        self.training = training
        self.answers_first = loop == "fast"
        self.players = Players(envs) if all(isinstance(env, Player) for env in envs) else LocalPlayers(envs)
        self.messages = messages_of(envs)
        self.guard = Guard(learner.state_dict)
        workload = learner.workload
        self.recorder = learner.recorder(self.guard)
        new_team = partial(Team, workload.algorithm.horizon(workload), workload.memory_size)
        self.teams: dict[str, Team] = defaultdict(new_team)

    def _act(self, obs: list[Array], allowed: Array, memories: Array) -> Action:
        self.guard.admit("observation", obs)
        return self.learner.act(obs, allowed, memories)

    def _answer(self, names: list[str]) -> None:
        """Choose actions for these teams, and send them to the players."""
        with self.training.timing("acting"):
            decided = {name: self.teams[name].decide(self.learner, self._act) for name in names}
        with self.training.timing("environment"):
            self.players.answer(by_player(self.messages, decided))

    def _store(self, name: str) -> None:
        """Count a team's new steps and ended episodes, and record its finished trajectories."""
        team = self.teams[name]
        training = self.training
        steps_before = team.collector.steps
        finished = team.finish()
        episodes = [episode for _, episode in finished if episode]
        for step, episode in enumerate(episodes, start=training.steps + 1):
            training.episodes.append((step, training.training_seconds, episode.total_reward))
        training.steps += team.collector.steps - steps_before
        self.learner.global_step = training.steps
        if finished:
            self.record([trajectory._replace(agent=(name, trajectory.agent)) for trajectory, _ in finished])

    def record(self, trajectories: list[Trajectory]) -> None:
        steps = sum(trajectory.length for trajectory in trajectories)
        self.observer.record(partial(self.recorder.record, trajectories), trajectories, steps)

    def advance(self, monitor: Monitor) -> None:
        """Act, learn and wait for the next steps.

        The behaviour's teams share the policy. Other behaviours get no actions.
        """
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
        self.observer.update(partial(self._make_due_updates, monitor))

    def _make_due_updates(self, monitor: Monitor) -> bool:
        """Make the due updates in small groups, so that a stop is quick. Return whether any were due."""
        due = owed = self.recorder.take_updates()
        while (count := min(owed, UPDATES_BETWEEN_STOPS)) and not monitor.stopped:
            with self.training.timing("updating"):
                self.learner.step(count)
            owed -= count
            self.training.updates += count
        return due > 0

    def _save(self, state: Checkpoint) -> None:
        if self.training.checkpoint:
            write_checkpoint(self.training.checkpoint, state)

    def _save_meanwhile(self) -> None:
        """Save a periodic checkpoint, and only warn if it cannot be written."""
        state = self.guard.snapshot()
        try:
            self._save(state)
        except InputError as error:  # the next attempt may work, and stopping would lose more
            warn(f"The checkpoint was not saved: {error}")

    def _save_last_good(self) -> str:
        """Save the last finite state after a failure. Return a sentence about the checkpoint, if any."""
        with suppress(NotFiniteError):
            self.guard.snapshot()
        self._save(self.guard.last_good)
        if not self.training.checkpoint:
            return ""
        step = int(self.guard.last_good["global_step"][GLOBAL_STEP])
        return f" The checkpoint {self.training.checkpoint} is saved, at step {step:,}."

    def run(self, goal: int, monitor: Monitor) -> None:
        """Train until step `goal` or a stop, saving checkpoints periodically and at the end."""
        training = self.training
        reported = time.monotonic()
        self.guard.snapshot()
        try:
            with suppress(StoppedError):
                while training.steps < goal and not monitor.stopped:
                    wait_for_quiet()
                    self.advance(monitor)
                    if self.guard.snapshot_is_due:
                        self._save_meanwhile()
                    if time.monotonic() > reported + REPORT_SECONDS:
                        monitor.report(training.steps / goal, training.status, training)
                        reported = time.monotonic()
            self._save(self.guard.snapshot())
        except UnityException as error:
            kept = self._save_last_good()
            raise SacnbError(f"the environment ended at step {training.steps:,} ({error}).{kept}") from None
        except NotFiniteError as error:
            kept = self._save_last_good()
            raise NotFiniteError(f"{self.guard.explained(error, training.steps)}{kept}") from None


def choose_behavior(env: BaseEnv, wanted: str | None = None) -> tuple[str, Any]:
    """Return the behaviour's name without its team, and its spec. The environment must have been reset."""
    specs = {behavior_name(name): spec for name, spec in env.behavior_specs.items()}
    name = behavior_name(wanted or "")
    if not wanted and len(specs) == 1:
        (name,) = specs
    if name not in specs:
        problem = (
            f"has no behaviour {name!r}{suggestion(name, specs)}"
            if wanted
            else "needs a choice of behaviour (--behavior)"
        )
        raise InputError(f"the environment {problem}; it has {', '.join(specs) or 'none with an active agent'}")
    return name, specs[name]


def _warm_up(learner: Learner, agents: int) -> None:
    """Trigger all compilation before training is timed, then restore the learner's state."""
    workload = learner.workload
    state = learner.state_dict()
    rows = synthetic_rows(workload, max(workload.rows, agents), np.random.default_rng(0))
    batch = Batch.from_columns(rows)
    for _ in range(WARM_UP_CALLS):
        learner.update(batch.part(slice(workload.rows)))
        learner.act([values[:agents].numpy() for values in batch.obs])
    learner.load_state_dict(state)


def ready_learner(
    workload: Workload,
    variant: str,
    seed: int,
    goal: int,
    agents: int = 1,
    resumed: Path | None = None,
    check: bool = True,
) -> Learner:
    """Return a warmed-up learner, checked against the baseline if `check`, and loaded from `resumed` if given."""
    capacity = workload.algorithm.capacity(workload, goal)
    if check and variant != "baseline":
        resolve(workload, variant)  # a refusal need not wait for the reference
        try:
            learner = Verifier(workload, seed).learner(variant, capacity)
        except RefusedError as error:
            raise RefusedError(f"{variant} failed the check, so it does not train: {error}") from None
        finish_building(learner)
    else:
        learner = build(workload, variant, seed, capacity=capacity)
    learner.global_step = 0  # initial weights do not carry over their step count
    _warm_up(learner, agents)
    if resumed:
        state = read_checkpoint(resumed)
        with prefix_errors(resumed):
            learner.load_state_dict(state)
    learner.reseed(stream_seed(seed, "training", learner.global_step))  # the environment may have this seed too
    return learner


def train(
    env: BaseEnv | Sequence[BaseEnv],
    workload: Workload | str,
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
    """Train one behaviour on extrinsic rewards, in any `mlagents_envs` environment.

    Args:
        env: An environment, or a list of copies of it. The caller closes them.
        workload: The algorithm and its settings, or a preset's name. The shapes come from the environment.
        optimizations: The variant to train with.
        steps: The step count to reach, including steps before a resume. The default is the workload's `max_steps`.
            The schedules end at `max_steps` or at this count, whichever is later.
        seed: The learner's seed.
        behavior: The behaviour to train, if the environment has several.
        checkpoint: A file that is written every minute and at the end, also after a stop, an interrupt or a lost
            connection. It must not exist yet, unless `resume` is set.
        resume: Continue from `checkpoint`.
        monitor: Receives progress, and can stop the run.
        loop: "fast" sends the actions before learning. With "in_order", the environments wait until learning is done.
        check: Require the variant to pass the check against the baseline first. An optimization with
            `exact=False` only has to stay finite.

    Returns:
        A `Training` with the episode returns, the time per activity and the `learner`.

    Example:
        training = sacnb.train(sacnb.BallBalance(), sacnb.load_workload("3DBall"), steps=5000)
        print(training.recent_return())
    """
    workload = as_workload(workload)
    envs: list[BaseEnv] = list(env) if isinstance(env, list | tuple) else [env]
    if not envs:
        raise InputError("there is no environment to train in")
    if loop not in OWN_LOOPS:
        raise InputError(f"loop must be {' or '.join(OWN_LOOPS)}, not {loop!r}")
    monitor = monitor or Monitor()
    goal = workload.max_steps if steps is None else steps
    workload = workload.resized(max_steps=max(goal, workload.max_steps))  # a linear schedule ends at max_steps
    if others := [signal.name for signal in workload.reward_signals if signal.name != "extrinsic"]:
        raise InputError(f"the kit trains on extrinsic rewards only; for {others[0]}, use the ML-Agents plugin")
    path = user_path(checkpoint) if checkpoint else None
    if path and not resume and path.exists():
        raise InputError(f"{checkpoint}: it exists already; resume from it (--resume) or choose another run id")
    if resume and not checkpoint:
        raise InputError("resume needs a checkpoint")
    if checkpoint:
        check_writable(checkpoint)
    training = Training(variant_name(optimizations), seed, checkpoint=path)
    with suppress(StoppedError), turn("a training run", monitor):
        with training.timing("set-up"), interrupts_kept():
            for environment in envs:
                environment.reset()
            name, spec = choose_behavior(envs[0], behavior)
            workload = workload.resized(**shapes_of(spec))
            teams = [steps for team, steps in messages_of(envs)[0].items() if behavior_name(team) == name]
            agents = max(1, *(len(decisions) for decisions, _ in teams))
            resumed = path if resume else None
            learner = stoppable(partial(ready_learner, workload, training.variant, seed, goal, agents, resumed, check))
        training.learner = learner
        training.exact = learner.plan.exact
        training.steps = learner.global_step
        training.description = str(workload)
        with on_interrupt(monitor.stop):  # an interrupt during an update would checkpoint half an update
            TrainingLoop(envs, name, learner, training, loop).run(goal, monitor)
    training.stopped = monitor.stopped
    return training
