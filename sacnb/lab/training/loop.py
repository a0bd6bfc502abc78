"""A compact training loop for one behaviour, without ML-Agents' trainers."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mlagents_envs.base_env import BaseEnv
from mlagents_envs.exception import UnityException

from sacnb.core.aliases import Array
from sacnb.core.checkpoint import GLOBAL_STEP, write_checkpoint
from sacnb.core.errors import InputError, NotFiniteError, SacnbError
from sacnb.core.guard import Checkpoint, Guard
from sacnb.core.interrupts import Callback
from sacnb.core.learner import Action, Learner
from sacnb.core.recorder import Trajectory
from sacnb.unity.collector import Actions, Team
from sacnb.unity.decoder import Steps
from sacnb.unity.keys import behavior_name
from sacnb.unity.player import Player
from sacnb.unity.players import Answers, Messages, Players
from sacnb.unity.steps import Route, StepLoop

from ..jobs import Monitor, StoppedError, wait_for_quiet, warn
from .progress import Training

REPORT_SECONDS = 0.5
UPDATES_BETWEEN_STOPS = 8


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


class Observer:
    """Hooks around a loop's recording and updating. This class only runs the work; a trial's `Ledger` times it."""

    def record(self, work: Callback, trajectories: Iterable[Any], steps: int) -> Any:
        """Run `work`, which records these trajectories of `steps` steps in total."""
        return work()

    def update(self, work: Callable[[], bool]) -> bool:
        """Run `work`, which returns whether it made any update."""
        return work()


class TeamRoute:
    """The route from one team's steps to the loop's learner."""

    def __init__(self, name: str, loop: "TrainingLoop") -> None:
        workload = loop.learner.workload
        self.name = name
        self.loop = loop
        self.training = loop.training
        self.team = Team(workload.algorithm.horizon(workload), workload.memory_size)
        self.collector = self.team.collector

    def receive(self, by_player: Mapping[int, Steps]) -> None:
        self.team.receive(by_player)

    def _act(self, obs: list[Array], allowed: Array, memories: Array) -> Action:
        self.loop.guard.admit("observation", obs)
        return self.loop.learner.act(obs, allowed, memories)

    def decide(self) -> Actions:
        with self.training.timing("acting"):
            return self.team.decide(self.loop.learner, self._act)

    def finish(self) -> None:
        """Count the new steps and ended episodes, and record the finished trajectories."""
        training = self.training
        with training.timing("storing"):
            steps_before = self.collector.steps
            finished = self.team.finish()
            episodes = [episode for _, episode in finished if episode]
            for step, episode in enumerate(episodes, start=training.steps + 1):
                training.episodes.append((step, training.training_seconds, episode.total_reward))
            training.steps += self.collector.steps - steps_before
            self.loop.learner.global_step = training.steps
            if finished:
                self.loop.record([each._replace(agent=(self.name, each.agent)) for each, _ in finished])

    def begin(self) -> None:
        with self.training.timing("storing"):
            self.team.begin()


class TrainingLoop:
    """The loop that acts, stores trajectories and updates for one behaviour. Its teams share the policy."""

    observer = Observer()

    def __init__(self, envs: Sequence[BaseEnv], behavior: str, learner: Learner, training: Training, loop: str) -> None:
        self.behavior = behavior
        self.learner = learner
        self.training = training
        players = Players(envs) if all(isinstance(env, Player) for env in envs) else LocalPlayers(envs)
        self.steps = StepLoop(players, self._route_for, answers_first=loop == "fast")
        self.guard = Guard(learner.state_dict, learner.load_state_dict)
        self.recorder = learner.recorder(self.guard)
        self._first_messages = messages_of(envs)

    def _route_for(self, name: str) -> Route | None:
        if behavior_name(name) != self.behavior:
            return None
        return self.steps.routes.get(name) or TeamRoute(name, self)

    def record(self, trajectories: list[Trajectory]) -> None:
        steps = sum(trajectory.length for trajectory in trajectories)
        self.observer.record(partial(self.recorder.record, trajectories), trajectories, steps)

    def advance(self, monitor: Monitor) -> Messages:
        """Make one turn: wait for the next steps, act and learn. Return those steps."""
        with self.training.timing("environment"):
            messages = self._first_messages or self.steps.next_messages()
            self._first_messages = {}
            self.steps.take(messages)
        self.learn(monitor)
        return messages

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
        self.guard.keep_or_roll_back()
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
