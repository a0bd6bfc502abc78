"""Honour `threaded: true` in sacnb's loops: the update runs on a thread, while acting and collecting go on.

Only the update leaves the main thread. Meanwhile a second learner acts with a copy of the last whole weights, and
finished trajectories wait. They are then recorded in the groups in which they came, each followed by its updates. So
updates, summaries and checkpoints come in the same order as without the thread.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from mlagents.trainers.agent_processor import AgentManagerQueue
from mlagents_envs.timers import TimerNode, get_timer_root, hierarchical_timer, reset_timers

from sacnb.core.errors import NotFiniteError
from sacnb.core.interrupts import interrupts_deferred
from sacnb.core.learner import Learner

from .policy import preserve_torch_state
from .run import ActiveRun

QUEUED_TRAJECTORIES = 20  # what ML-Agents lets wait for a threaded trainer
QUEUED_SHARE_OF_BUFFER = 0.25  # the more of its buffer older weights have filled, the worse PPO learns
UPDATES_BETWEEN_STOPS = 4
WAKE_SECONDS = 0.25  # on Windows, Ctrl-C does not end a wait

Arrival = list[tuple[AgentManagerQueue, Any]]  # the trajectories that one step of Unity finished, with their queues

_all_updates: WeakSet[Future] = WeakSet()  # of every behaviour


class _InterruptedError(Exception):
    """The signal that ends a round of updates on the thread, between two updates."""


def raise_if_interrupted() -> None:
    if ActiveRun.current and ActiveRun.current.shield.was_interrupted:
        raise _InterruptedError


def in_stoppable_groups(updates: int) -> Iterator[int]:
    """Yield the sizes of small groups of updates, and raise before the next one after Ctrl-C."""
    for made in range(0, updates, UPDATES_BETWEEN_STOPS):
        raise_if_interrupted()
        yield min(UPDATES_BETWEEN_STOPS, updates - made)


def _wait_for(updates: list[Future]) -> None:
    while wait(updates, WAKE_SECONDS).not_done:
        pass


def wait_for_all_updates() -> None:
    _wait_for(list(_all_updates))


def _acting_tensors(learner: Learner) -> list[torch.Tensor]:
    return [*learner.networks.actor.parameters(), *learner.networks.normalizer.buffers()]


def _timed(update: Callable[[], bool]) -> tuple[bool, TimerNode]:
    """Make the due updates on the thread. Return whether the policy has changed, and the thread's timers."""
    reset_timers()
    has_changed = False
    with preserve_torch_state(), hierarchical_timer("_update_policy"), suppress(_InterruptedError):
        has_changed = update()
    return has_changed, get_timer_root()


class UpdateThread:
    """The thread for one trainer's updates, and the trajectories that wait for it."""

    running: Future | None = None

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._executor = ThreadPoolExecutor(1)
        self._backlog: deque[Arrival] = deque()

    @cached_property
    def _stand_in(self) -> Any:
        return self.trainer.learner_for_acting()

    @property
    def is_usable(self) -> bool:
        """Whether the trainer has a learner, and a second one to act with."""
        return bool(self.trainer.learner and self._stand_in)

    def start(self, update: Callable[[], bool]) -> None:
        """Start `update`, which returns whether the policy has changed. The stand-in acts until it is finished."""
        trainer = self.trainer
        with torch.no_grad():
            for copy, tensor in zip(_acting_tensors(self._stand_in), _acting_tensors(trainer.learner), strict=True):
                copy.copy_(tensor)
        with interrupts_deferred():  # or the final save might not know of the update
            trainer.policy.stand_in = self._stand_in
            self.running = self._executor.submit(_timed, update)
            _all_updates.add(self.running)

    def finish(self) -> None:
        """Wait for the running update, if any, and publish its policy; raise what it raised."""
        if not (running := self.running):
            return
        trainer = self.trainer
        _wait_for([running])
        self.running = trainer.policy.stand_in = None
        has_changed, timers = running.result()
        with hierarchical_timer("trainer_threads") as node:  # the names under which ML-Agents keeps a thread's timers
            node.merge(timers, "thread_root", is_parallel=True)
        for queue in trainer.policy_queues if has_changed else ():
            queue.put(trainer.get_policy(queue.behavior_id))

    def _has_room(self) -> bool:
        """Return whether Unity may go on: fewer trajectories wait than ML-Agents allows, and only part of a buffer."""
        lengths = [len(trajectory.steps) for arrival in self._backlog for _, trajectory in arrival]
        most_steps = QUEUED_SHARE_OF_BUFFER * self.trainer.hyperparameters.buffer_size
        return len(lengths) < QUEUED_TRAJECTORIES and sum(lengths) < most_steps

    def advance(self) -> None:
        """Take the new trajectories, and give the trainer those that wait, unless an update is running."""
        trainer = self.trainer
        arrival = [(queue, queue.get_nowait()) for queue in trainer.trajectory_queues for _ in range(queue.qsize())]
        if arrival:
            self._backlog.append(arrival)
        while not self.running or self.running.done() or not self._has_room():
            try:
                self.finish()
            except NotFiniteError as error:
                trainer.guard.fail(error)
            if not self._backlog:
                return
            for queue, trajectory in self._backlog.popleft():
                queue.put(trajectory)
            trainer.learn_from_queues()
            if not trainer.should_still_train:  # the rest would only add summaries and checkpoints past max_steps
                self._backlog.clear()
