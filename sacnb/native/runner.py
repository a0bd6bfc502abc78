"""The native `Runner`: it records the tapes for updates and acting, feeds them their inputs, and plays them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from torch import Tensor

from sacnb.core.algorithm import LearnerState
from sacnb.core.batch import Batch, equal_slices
from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan, Runner, Statistics
from sacnb.core.storage import Replay, TensorReplay
from sacnb.core.threads import run_on_threads

from .flat import Flat, FlatState
from .lane import Array, Lane, LossHead, Source, staging
from .products import blas_threads
from .tape import Tape, aligned_zeros

_AS_THEY_ARE = nullcontext()


def product_threads(plan: Plan) -> AbstractContextManager[None]:
    """Return the context in which to play tapes. It sets the BLAS thread count, unless the plan uses tiles."""
    return _AS_THEY_ARE if plan.tiles else blas_threads(plan.threads)


class Update:
    """The tapes of one update, split into lanes, for a batch with as many rows as `noise`.

    `noise` and `rates` are read each time the tapes play, so callers change them in place.
    """

    def __init__(
        self,
        flat: Flat,
        differentiate: Callable[[Lane], Array],
        noise: Array,
        rates: Array,
        plan: Plan,
        clock: PhaseClock,
    ) -> None:
        self.flat = flat
        self.noise = noise
        self.rates = rates
        self.clock = clock
        rows = len(noise)
        length = flat.workload.steps_per_sequence
        shares = [
            slice(length * sequences.start, length * sequences.stop)
            for sequences in equal_slices(rows // length, plan.lanes)
        ]
        self.gradients = aligned_zeros(len(shares), len(flat.weights))
        self.lanes = [
            Lane(flat, share, noise, rates, gradients, plan.tiles, length)
            for share, gradients in zip(shares, self.gradients, strict=True)
        ]
        self.losses = [differentiate(lane) for lane in self.lanes]
        self.steps = [flat.steps_of(lane, self.gradients, rates) for lane in range(len(shares))]
        self.staged = staging(self.lanes, rows)
        self.on_staged = self.reading(self.staged)

    def reading(self, sources: Mapping[str, Source]) -> list[Tape]:
        """Return one tape per lane that gathers the lane's rows from `sources` and runs its passes."""
        return [lane.reading(sources) for lane in self.lanes]

    def _play(self, phase: str, tape: Tape) -> None:
        with self.clock(phase):
            tape.play()

    def _play_all(self, phase: str, tapes: Sequence[Tape]) -> None:
        if len(tapes) == 1:
            self._play(phase, tapes[0])
        else:
            run_on_threads([partial(self._play, phase, tape) for tape in tapes])

    def __call__(self, passes: Sequence[Tape]) -> list[float]:
        """Play the lanes' passes and then the optimizer steps; return the losses of the whole batch."""
        self._play_all("fused passes", passes)
        self.flat.steps += 1
        self._play_all("fused steps", self.steps)
        return sum(self.losses[1:], self.losses[0]).tolist()


class _Acting:
    """The tape that computes actions for up to `agents` agents."""

    def __init__(self, flat: FlatState, head: LossHead, agents: int, plan: Plan) -> None:
        noise = np.zeros((agents, flat.workload.continuous), np.float32)
        lane = Lane(
            flat, slice(0, agents), noise, rates=np.zeros(0), gradients=np.zeros(0, np.float32), tiled=plan.tiles
        )
        self.decision = head.decide(lane)
        staged = staging([lane], agents)
        self.tape = lane.reading(staged)
        names = [*(f"obs/{index}" for index in range(len(lane.workload.observations))), "action_masks", "memories"]
        self.inputs = [(index, staged[name].values) for index, name in enumerate(names) if name in staged]
        self.inputs.append((len(names), noise))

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
        self.flat = FlatState(state)
        self.head = make_head(state)
        self._updates: dict[int, Update] = {}  # by rows
        self._actings: dict[int, _Acting] = {}  # by agents
        self._stored_rows = np.zeros(state.workload.rows, np.int64)
        self._stored: object = None  # the arrays that the next tapes read
        self._on_stored: list[Tape] = []

    def _update_for(self, rows: int, learning_rate: float) -> Update:
        """Return the update for this batch size, recording it if needed, with the current rates set."""
        if rows not in self._updates:
            # Keep only the update for the workload's batch size, besides the new one.
            self._updates = {size: kept for size, kept in self._updates.items() if size == len(self._stored_rows)}
            noise = np.zeros((rows, self.state.noise_size), np.float32)
            rates = np.zeros(len(self.state.rates))
            self._updates[rows] = Update(self.flat, self.head.differentiate, noise, rates, self.plan, self.clock)
        update = self._updates[rows]
        if len(update.rates) > 1:
            update.rates[:] = list(self.state.rates.values())
        update.rates[0] = learning_rate
        return update

    def _one(self, update: Update, passes: Sequence[Tape], noise: Array) -> list[float]:
        """Run one update, and return its statistics."""
        update.noise[:] = noise
        losses = update(passes)
        with self.clock("statistics"):
            return self.head.statistics(losses)

    def learn(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> Statistics:
        update = self._update_for(len(noise) // updates, learning_rate)
        columns = batch.columns()
        results = []
        with product_threads(self.plan):
            for rows in equal_slices(len(noise), updates):
                with self.clock("conversion"):
                    for name, staged in update.staged.items():
                        staged.values[:] = columns[name].numpy()[rows]
                results.append(self._one(update, update.on_staged, noise.numpy()[rows]))
        return results

    def learn_from(self, replay: Replay, starts: Array, noise: Array, learning_rate: float, updates: int) -> Statistics:
        if type(replay) is not TensorReplay or replay.framed:  # a subclass may read its rows differently
            return super().learn_from(replay, starts, noise, learning_rate, updates)
        size = len(self._stored_rows)
        rows = replay.rows_of(starts)
        results = []
        update = self._update_for(size, learning_rate)
        if self._stored is not replay.fields:
            self._stored = replay.fields
            sources = {name: Source(values, self._stored_rows) for name, values in replay.fields.items()}
            self._on_stored = update.reading(sources)
        with product_threads(self.plan):
            for first in range(0, len(rows), size):
                self._stored_rows[:] = rows[first : first + size]
                results.append(self._one(update, self._on_stored, noise[first : first + size]))
        return results

    def act(self, obs: Sequence[Array], action_masks: Array, memories: Array, noise: Array) -> Sequence[Array]:
        if (agents := _rounded_up(len(noise))) not in self._actings:
            self._actings[agents] = _Acting(self.flat, self.head, agents, self.plan)
        with product_threads(self.plan):
            return self._actings[agents](*obs, action_masks, memories, noise)
