"""Honour `threaded: true` in sacnb's loops: the update runs on a thread, while acting and collecting go on.

Only the update leaves the main thread. Meanwhile a second learner acts with a copy of the last whole weights, and
finished trajectories wait. They are then recorded in the groups in which they came, each followed by its updates. So
updates, summaries and checkpoints come in the same order as without the thread.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from mlagents.trainers.agent_processor import AgentManagerQueue
from mlagents_envs.timers import TimerNode, get_timer_root, hierarchical_timer, reset_timers

from sacnb.core import Columns, NamedFloats, NotFiniteError, interrupts_deferred
from sacnb.core.batch import Batch
from sacnb.core.learner import Learner

from .policy import SacnbPolicy, preserve_torch_state
from .run import ActiveRun
from .trainer import LearnerTrainer

QUEUED_TRAJECTORIES = 20  # what ML-Agents lets wait for a threaded trainer
QUEUED_SHARE_OF_BUFFER = 0.25  # the more of its buffer older weights have filled, the worse PPO learns
UPDATES_BETWEEN_STOPS = 4
WAKE_SECONDS = 0.25  # on Windows, Ctrl-C does not end a wait

Arrival = list[tuple[AgentManagerQueue, Any]]  # the trajectories that one step of Unity finished, with their queues

_all_updates: WeakSet[Future] = WeakSet()  # of every behaviour


class _InterruptedError(Exception):
    """The signal that ends a round of updates on the thread, between two updates."""


def _raise_if_interrupted() -> None:
    if ActiveRun.current and ActiveRun.current.shield.was_interrupted:
        raise _InterruptedError


def _wait_for(updates: list[Future]) -> None:
    while wait(updates, WAKE_SECONDS).not_done:
        pass


def _acting_tensors(learner: Learner) -> list[torch.Tensor]:
    return [*learner.networks.actor.parameters(), *learner.networks.normalizer.buffers()]


class ThreadedTrainer(LearnerTrainer):
    """A trainer that updates on a thread, if its behaviour asked for that."""

    updates_on_a_thread = False
    _running: Future | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._backlog: deque[Arrival] = deque()

    def add_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        # The start-up times its candidates and may capture a CUDA graph, so no other behaviour may be updating.
        _wait_for(list(_all_updates))
        super().add_policy(parsed_behavior_id, policy)

    @cached_property
    def _stand_in(self) -> Learner | None:
        return self._learner_for_acting() if self.updates_on_a_thread else None

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    def _update(self, learner: Learner, updates: int, batch: Batch | None = None) -> None:
        if not self.policy.stand_in:
            super()._update(learner, updates, batch)
            return
        for made in range(0, updates, UPDATES_BETWEEN_STOPS):
            _raise_if_interrupted()
            super()._update(learner, min(UPDATES_BETWEEN_STOPS, updates - made), batch)

    def _update_modules(self, columns: Columns) -> NamedFloats:
        if self.policy.stand_in:
            _raise_if_interrupted()
        return super()._update_modules(columns)

    def _timed_update(self) -> tuple[bool, TimerNode]:
        """Make the due updates on the thread. Return whether the policy has changed, and the thread's timers."""
        reset_timers()
        has_changed = False
        with preserve_torch_state(), hierarchical_timer("_update_policy"), suppress(_InterruptedError):
            has_changed = super()._update_policy()
        return has_changed, get_timer_root()

    def _update_policy(self) -> bool:
        if not (self.learner and self._stand_in):
            return super()._update_policy()
        with torch.no_grad():
            for copy, tensor in zip(_acting_tensors(self._stand_in), _acting_tensors(self.learner), strict=True):
                copy.copy_(tensor)
        with interrupts_deferred():  # or the final save might not know of the update
            self.policy.stand_in = self._stand_in
            self._running = self._thread.submit(self._timed_update)
            _all_updates.add(self._running)
        return False

    def _finish_update(self) -> None:
        """Wait for the running update, if any, and publish its policy; raise what it raised."""
        if not (running := self._running):
            return
        _wait_for([running])
        self._running = self.policy.stand_in = None
        has_changed, timers = running.result()
        with hierarchical_timer("trainer_threads") as node:  # the names under which ML-Agents keeps a thread's timers
            node.merge(timers, "thread_root", is_parallel=True)
        for queue in self.policy_queues if has_changed else ():
            queue.put(self.get_policy(queue.behavior_id))

    def _refresh_stock(self) -> None:
        self._finish_update()
        super()._refresh_stock()

    def _has_room(self) -> bool:
        """Return whether Unity may go on: fewer trajectories wait than ML-Agents allows, and only part of a buffer."""
        lengths = [len(trajectory.steps) for arrival in self._backlog for _, trajectory in arrival]
        most_steps = QUEUED_SHARE_OF_BUFFER * self.hyperparameters.buffer_size
        return len(lengths) < QUEUED_TRAJECTORIES and sum(lengths) < most_steps

    def advance(self) -> None:
        if not (self.learner and self._stand_in):
            super().advance()
            return
        if arrival := [(queue, queue.get_nowait()) for queue in self.trajectory_queues for _ in range(queue.qsize())]:
            self._backlog.append(arrival)
        while not self._running or self._running.done() or not self._has_room():
            try:
                self._finish_update()
            except NotFiniteError as error:
                self._fail(error)
            if not self._backlog:
                return
            for queue, trajectory in self._backlog.popleft():
                queue.put(trajectory)
            super().advance()
            if not self.should_still_train:  # the rest would only add steps, summaries and checkpoints past max_steps
                self._backlog.clear()
