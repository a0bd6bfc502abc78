"""Honour `threaded: true` in sacnb's loops: the update runs on a thread, while acting and collecting go on.

Only the update leaves the main thread. Meanwhile a second learner acts with a copy of the last whole weights, and
finished trajectories wait in their queue. Whatever reads the learner's state waits for the update first.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property

import torch
from mlagents_envs.timers import TimerNode, get_timer_root, hierarchical_timer, reset_timers

from sacnb.core import NotFiniteError, interrupts_deferred
from sacnb.core.learner import Learner

from .policy import preserve_torch_state
from .trainer import LearnerTrainer

QUEUED_TRAJECTORIES = 20  # what ML-Agents lets wait for a threaded trainer


def _acting_tensors(learner: Learner) -> list[torch.Tensor]:
    return [*learner.networks.actor.parameters(), *learner.networks.normalizer.buffers()]


class ThreadedTrainer(LearnerTrainer):
    """A trainer that updates on a thread, if its behaviour asked for that."""

    _running: Future | None = None

    @cached_property
    def _stand_in(self) -> Learner | None:
        return self._learner_for_acting() if self.hyperparameters.updates_on_a_thread else None

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    def _timed_update(self) -> tuple[bool, TimerNode]:
        """Make the due updates on the thread. Return whether the policy has changed, and the thread's timers."""
        reset_timers()
        with preserve_torch_state(), hierarchical_timer("_update_policy"):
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
        return False

    def _finish_update(self) -> None:
        """Wait for the running update, if any, and publish its policy; raise what it raised."""
        if not (running := self._running):
            return
        wait([running])
        self._running = self.policy.stand_in = None
        has_changed, timers = running.result()
        with hierarchical_timer("trainer_threads") as node:  # the names under which ML-Agents keeps a thread's timers
            node.merge(timers, "thread_root", is_parallel=True)
        for queue in self.policy_queues if has_changed else ():
            queue.put(self.get_policy(queue.behavior_id))

    def _refresh_stock(self) -> None:
        self._finish_update()
        super()._refresh_stock()

    def advance(self) -> None:
        if not self._running:
            super().advance()
            return
        waiting = sum(len(trajectory.steps) for queue in self.trajectory_queues for trajectory in queue._queue.queue)
        limit = min(QUEUED_TRAJECTORIES * self.trainer_settings.time_horizon, self.hyperparameters.buffer_size)
        if self._running.done() or waiting >= limit:
            try:
                self._finish_update()  # the next one starts a call later, since self-play now reads the weights
            except NotFiniteError as error:
                self._fail(error)
