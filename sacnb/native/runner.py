"""The native `Runner`: it records the tapes for updates and acting, feeds them their inputs, and plays them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from torch import Tensor

from sacnb.core.algorithm import LearnerState
from sacnb.core.aliases import Arrays, Columns
from sacnb.core.batch import Batch, equal_slices
from sacnb.core.clock import PhaseClock
from sacnb.core.image_replay import CompactReplay
from sacnb.core.plan import Plan, Runner, Statistics
from sacnb.core.storage import Replay, TensorReplay
from sacnb.core.threads import run_on_threads

from .compiler import Array, Tape, aligned_zeros
from .flat import Flat, flatten
from .lane import Lane, LossHead
from .products import blas_threads

Jobs = list[Callable[[], None]]  # one for each lane
_NO_CHANGE = nullcontext()


def product_threads(plan: Plan) -> AbstractContextManager[None]:
    """Return the context in which to play tapes. It sets the BLAS thread count, unless the plan uses tiles."""
    return _NO_CHANGE if plan.tiles else blas_threads(plan.threads)


def _play(clock: PhaseClock, phase: str, tape: Tape) -> None:
    with clock(phase):
        tape.play()


class Update:
    """The tapes of one update, split into lanes, for a batch with as many rows as `noise`.

    `noise` is read each time the tapes play, so callers change it in place.
    """

    def __init__(
        self, flat: Flat, differentiate: Callable[[Lane], Array], noise: Array, plan: Plan, clock: PhaseClock
    ) -> None:
        self.flat = flat
        self.noise = noise
        self.clock = clock
        length = flat.workload.steps_per_sequence
        shares = equal_slices(len(noise) // length, plan.lanes)
        gradients = aligned_zeros(len(shares), len(flat.weights))
        self.images: Columns = {}
        self.lanes = []
        self.optimizer_jobs: Jobs = []
        for number, sequences in enumerate(shares):
            rows = slice(length * sequences.start, length * sequences.stop)
            self.lanes.append(Lane(flat, plan.tiles, noise, rows, gradients[number], length, self.images))
            self.optimizer_jobs.append(partial(_play, clock, "fused steps", flat.steps_of(number, gradients)))
        self.losses = [differentiate(lane) for lane in self.lanes]
        self.staged = self.lanes[0].staging()
        self.staged_jobs = self.pass_jobs(self.staged)

    def pass_jobs(self, columns: Columns, order: Array | None = None) -> Jobs:
        """Return the jobs that gather each lane's rows, as `Lane.reading` does, and run the lane's passes."""
        return [partial(_play, self.clock, "fused passes", lane.reading(columns, order)) for lane in self.lanes]

    def __call__(self, passes: Jobs) -> list[float]:
        """Play the lanes' passes and then the optimizer steps; return the losses of the whole batch."""
        run_on_threads(passes)
        self.flat.steps += 1
        run_on_threads(self.optimizer_jobs)
        return sum(self.losses[1:], self.losses[0]).tolist()


class _Acting:
    """The tape that computes actions for up to `agents` agents."""

    def __init__(self, flat: Flat, head: LossHead, agents: int, plan: Plan) -> None:
        lane = Lane(flat, plan.tiles, aligned_zeros(agents, flat.workload.continuous))
        self.decision = head.decide(lane)
        staged = lane.staging()
        self.tape = lane.reading(staged)
        names = [*(f"obs/{index}" for index in range(len(lane.workload.observations))), "action_masks", "memories"]
        self.inputs = [(index, staged[name]) for index, name in enumerate(names) if name in staged]
        self.inputs.append((len(names), lane.noise))

    def __call__(self, *given: Array) -> list[Array]:
        agents = len(given[0])
        for index, staged in self.inputs:
            staged[:agents] = given[index]
        self.tape.play()
        return [buffer[:agents].copy() for buffer in self.decision]


def _rounded_up(agents: int) -> int:
    """Round up to three significant binary digits, so that a changing number of agents needs few tapes."""
    step = 1 << max(0, agents.bit_length() - 3)
    return max(1, agents + -agents % step)


class NativeRunner(Runner):
    """A runner that plays tapes, and records new ones for each new batch size or agent count."""

    def __init__(self, state: LearnerState, plan: Plan, make_head: Callable[[LearnerState], LossHead]) -> None:
        self.state = state
        self.plan = plan
        self.clock = state.clock
        self.flat = flatten(state)
        self.head = make_head(state)
        self._updates: dict[int, Update] = {}  # by rows
        self._actings: dict[int, _Acting] = {}  # by agents
        self._stored_rows = np.zeros(state.workload.rows, np.int64)
        self._replay_fields: object = None  # the arrays that `_replay_jobs` read; a growing buffer replaces them
        self._replay_jobs: Jobs = []

    def _update_for(self, rows: int) -> Update:
        """Return the update for this batch size, recording it if needed, with the current rates set."""
        if rows not in self._updates:
            # Keep only the update for the workload's batch size, besides the new one.
            self._updates = {size: kept for size, kept in self._updates.items() if size == len(self._stored_rows)}
            noise = aligned_zeros(rows, self.state.noise_size)
            self._updates[rows] = Update(self.flat, self.head.differentiate, noise, self.plan, self.clock)
        self.flat.rates[:] = list(self.state.rates.values())
        return self._updates[rows]

    def _run_update(self, update: Update, passes: Jobs, noise: Array) -> list[float]:
        """Run one update, and return its statistics."""
        update.noise[:] = noise
        losses = update(passes)
        with self.clock("statistics"):
            return self.head.statistics(losses)

    def learn(self, batch: Batch, noise: Tensor, updates: int) -> Statistics:
        update = self._update_for(len(noise) // updates)
        columns = batch.columns()
        results = []
        with product_threads(self.plan):
            for rows in equal_slices(len(noise), updates):
                with self.clock("conversion"):
                    for name, staged in update.staged.items():
                        staged[:] = columns[name].numpy()[rows]
                results.append(self._run_update(update, update.staged_jobs, noise.numpy()[rows]))
        return results

    def learn_from(self, replay: Replay, starts: Array, noise: Array, updates: int) -> Statistics:
        size = len(self._stored_rows)
        update = self._update_for(size)
        if isinstance(replay, CompactReplay):  # it expands its images where the lanes read them, which saves a copy
            replay.floats.update(update.images)
        if type(replay) is not TensorReplay or replay.framed:  # a subclass may read its rows differently
            return super().learn_from(replay, starts, noise, updates)
        rows = replay.rows_of(starts)
        results = []
        if self._replay_fields is not replay.fields:
            self._replay_fields = replay.fields
            self._replay_jobs = update.pass_jobs(replay.fields, self._stored_rows)
        with product_threads(self.plan):
            for first in range(0, len(rows), size):
                self._stored_rows[:] = rows[first : first + size]
                results.append(self._run_update(update, self._replay_jobs, noise[first : first + size]))
        return results

    def act(self, obs: Arrays, action_masks: Array, memories: Array, noise: Array) -> Arrays:
        if (agents := _rounded_up(len(noise))) not in self._actings:
            self._actings[agents] = _Acting(self.flat, self.head, agents, self.plan)
        with product_threads(self.plan):
            return self._actings[agents](*obs, action_masks, memories, noise)
