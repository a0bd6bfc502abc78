"""One update as tapes: its batch is split into lanes, and a lane's rows into blocks."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

import numpy as np

from sacnb.core.aliases import Columns
from sacnb.core.batch import equal_slices
from sacnb.core.clock import PhaseClock
from sacnb.core.footprint import values_in_a_row
from sacnb.core.plan import Plan
from sacnb.core.threads import run_on_threads
from sacnb.core.workload import Workload

from . import kernels
from .compiler import Array, Tape, aligned_zeros
from .flat import Flat
from .lane import ALL_ROWS, Lane
from .products import blas_threads, copy

# Smaller blocks fit the cache better, but each block packs all weights again.
VALUES_PER_BLOCK = 1_850_000  # of observations and activations
FEWEST_ROWS_PER_BLOCK = 8

Jobs = list[Callable[[], None]]  # one for each lane
Differentiate = Callable[[Lane], Array]
_NO_CHANGE = nullcontext()


def product_threads(plan: Plan) -> AbstractContextManager[None]:
    """Return the context in which to play tapes. It sets the BLAS thread count, unless the plan uses tiles."""
    return _NO_CHANGE if plan.tiles else blas_threads(plan.threads)


def _play(clock: PhaseClock, phase: str, tape: Tape) -> None:
    with clock(phase):
        tape.play()


def _split(rows: slice, parts: int, length: int) -> list[slice]:
    """Split rows into at most `parts` nearly equal slices of whole sequences."""
    shares = equal_slices((rows.stop - rows.start) // length, parts)
    return [slice(rows.start + length * share.start, rows.start + length * share.stop) for share in shares]


def _block_count(workload: Workload, rows: int) -> int:
    """Return how many blocks a lane's rows make. Vectors have small activations, and need no blocks."""
    if not (workload.has_images or workload.has_entities):
        return 1
    return math.ceil(rows / max(FEWEST_ROWS_PER_BLOCK, VALUES_PER_BLOCK // values_in_a_row(workload)))


class _Share:
    """One thread's rows. Their blocks play one after another in the same buffers, which thus do not grow with a batch.

    `gradients` and `losses` get the sums over the blocks.
    """

    def __init__(
        self, flat: Flat, differentiate: Differentiate, tiled: bool, noise: Array, rows: slice, gradients: Array
    ) -> None:
        workload = flat.workload
        self.noise = noise
        self.gradients = gradients
        self.blocks = _split(rows, _block_count(workload, rows.stop - rows.start), workload.steps_per_sequence)
        self.block_gradients = aligned_zeros(len(gradients)) if self.blocks[1:] else gradients

        @cache
        def recorded(size: int) -> tuple[Lane, Array]:
            lane = Lane(flat, tiled, size, len(noise), self.block_gradients)
            return lane, differentiate(lane)

        self.recordings = [recorded(block.stop - block.start) for block in self.blocks]
        self.lane, losses = self.recordings[0]
        self.losses = np.zeros_like(losses) if self.blocks[1:] else losses

    def reading(self, columns: Columns, order: Array | None) -> Tape:
        """Return the tape of all blocks. The arguments are those of `Lane.reading`."""
        tapes = []
        for earlier, (block, (lane, losses)) in enumerate(zip(self.blocks, self.recordings, strict=True)):
            tape = Tape()
            if self.noise.size:
                copy(tape, self.noise[block], lane.noise)
            tape = Tape(tape, lane.reading(columns, order, block))
            if self.blocks[1:]:
                tape.add(kernels.add_block, self.block_gradients, losses, self.gradients, self.losses, earlier)
            tapes.append(tape)
        return Tape(*tapes)


class Update:
    """The tapes of one update, for a batch with as many rows as `noise`.

    `noise` and `stored_rows` are read each time the tapes play, so callers change them in place.
    """

    def __init__(self, flat: Flat, differentiate: Differentiate, noise: Array, plan: Plan, clock: PhaseClock) -> None:
        self.flat = flat
        self.noise = noise
        self.stored_rows = np.zeros(len(noise), np.int64)
        self.clock = clock
        shares = _split(slice(0, len(noise)), plan.lanes, flat.workload.steps_per_sequence)
        gradients = aligned_zeros(len(shares), len(flat.weights))
        self._shares = [
            _Share(flat, differentiate, plan.tiles, noise, rows, gradients[number])
            for number, rows in enumerate(shares)
        ]
        self._optimizer_jobs: Jobs = [
            partial(_play, clock, "fused steps", flat.steps_of(number, gradients)) for number in range(len(shares))
        ]
        self._staged_as_bytes: list[str] | None = None
        self._stored_fields: Columns | None = None

    def _pass_jobs(self, columns: Columns, order: Array | None = None) -> Jobs:
        return [partial(_play, self.clock, "fused passes", share.reading(columns, order)) for share in self._shares]

    def on_copy_of(self, columns: Columns, rows: slice = ALL_ROWS) -> Jobs:
        """Copy a batch into fixed arrays, and return the jobs that run the passes on those."""
        as_bytes = [name for name, column in columns.items() if column.dtype == np.uint8]
        if as_bytes != self._staged_as_bytes:
            self._staged = self._shares[0].lane.staging(as_bytes)
            self._staged_jobs = self._pass_jobs(self._staged)
            self._staged_as_bytes = as_bytes
        for name, staged in self._staged.items():
            staged[:] = columns[name][rows]
        return self._staged_jobs

    def on_stored(self, fields: Columns) -> Jobs:
        """Return the jobs that run the passes on the `stored_rows` of a buffer's arrays."""
        if fields is not self._stored_fields:  # a growing buffer replaces them
            self._stored_jobs = self._pass_jobs(fields, self.stored_rows)
            self._stored_fields = fields
        return self._stored_jobs

    def __call__(self, passes: Jobs) -> list[float]:
        """Play the lanes' passes and then the optimizer steps; return the losses of the whole batch."""
        run_on_threads(passes)
        self.flat.steps += 1
        run_on_threads(self._optimizer_jobs)
        return sum((share.losses for share in self._shares[1:]), self._shares[0].losses).tolist()
