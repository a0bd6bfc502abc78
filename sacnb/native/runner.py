"""The native `Runner`: it records the tapes for updates and acting, feeds them their inputs, and plays them."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from sacnb.core.algorithm import LearnerState
from sacnb.core.aliases import Arrays, Columns
from sacnb.core.batch import Batch, equal_slices
from sacnb.core.image_replay import CompactReplay
from sacnb.core.networks import Critic
from sacnb.core.plan import Plan, Runner, Statistics
from sacnb.core.storage import Replay, TensorReplay

from .compiler import Array, aligned_zeros
from .flat import flatten
from .forward import Forward, in_whole_tiles, nearly
from .lane import Lane, LossHead
from .network import Network
from .update import Jobs, Update, product_threads


def _record_values(critic: Critic, lane: Lane) -> list[Array]:
    network = Network(lane, critic, "V", "hidden", lane.buffer(0))
    return [network.forward(network.encode())]


class NativeRunner(Runner):
    """A runner that plays tapes, and records new ones for each new batch size or agent count."""

    def __init__(self, state: LearnerState, plan: Plan, make_head: Callable[[LearnerState], LossHead]) -> None:
        self.state = state
        self.plan = plan
        self.clock = state.clock
        self.flat = flatten(state)
        self.head = make_head(state)
        self._updates: dict[int, Update] = {}  # by rows
        self._acting = Forward(self.flat, self.head.decide, nearly, plan.tiles, plan.lanes)
        # Unity works meanwhile, so the values take one thread.
        record_values = partial(_record_values, state.networks.value)
        self._values = Forward(self.flat.without_normalizers(), record_values, in_whole_tiles, plan.tiles, lanes=1)

    def _update_for(self, rows: int) -> Update:
        """Return the update for this batch size, recording it if needed, with the current rates set."""
        if rows not in self._updates:
            # Keep only the update for the workload's batch size, besides the new one.
            self._updates = {size: kept for size, kept in self._updates.items() if size == self.state.workload.rows}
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

    def _learn_from_columns(self, columns: Columns, noise: Array, updates: int) -> Statistics:
        update = self._update_for(len(noise) // updates)
        results = []
        with product_threads(self.plan):
            for rows in equal_slices(len(noise), updates):
                with self.clock("conversion"):
                    passes = update.on_copy_of(columns, rows)
                results.append(self._run_update(update, passes, noise[rows]))
        return results

    def learn(self, batch: Batch, noise: Tensor, updates: int) -> Statistics:
        columns = {name: column.numpy() for name, column in batch.columns().items()}
        return self._learn_from_columns(columns, noise.numpy(), updates)

    def learn_from(self, replay: Replay, starts: Array, noise: Array, updates: int) -> Statistics:
        if type(replay) is not TensorReplay and type(replay) is not CompactReplay:  # it may read its rows differently
            return super().learn_from(replay, starts, noise, updates)
        if replay.framed:  # images stay bytes until a lane gathers them
            with self.clock("sampling"):
                columns = replay.read(starts)
            return self._learn_from_columns(columns, noise, updates)
        size = len(noise) // updates
        update = self._update_for(size)
        passes = update.on_stored(replay.fields)
        rows = replay.rows_of(starts)
        results = []
        with product_threads(self.plan):
            for first in range(0, len(rows), size):
                update.stored_rows[:] = rows[first : first + size]
                results.append(self._run_update(update, passes, noise[first : first + size]))
        return results

    def act(self, obs: Arrays, action_masks: Array, memories: Array, noise: Array) -> Arrays:
        with product_threads(self.plan):
            return self._acting(*obs, action_masks, memories, noise)

    def values(self, normalized: Arrays) -> Array:
        with product_threads(self.plan):
            return self._values(*normalized)[0].T
