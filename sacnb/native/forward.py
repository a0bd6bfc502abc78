"""Forward passes on any number of rows, for acting and for value estimates."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise

import numpy as np

from sacnb.core.aliases import Arrays
from sacnb.core.batch import equal_slices
from sacnb.core.footprint import values_in_a_row
from sacnb.core.threads import run_on_threads

from .compiler import Array
from .flat import Flat
from .lane import Lane
from .tile_code import TILE_ROWS

VALUES_PER_BLOCK = 1_300_000  # of observations and activations
MOST_TILES_PER_BLOCK = 64
VALUES_PER_LANE = 150_000  # with fewer, waking a thread takes longer than it saves

Record = Callable[[Lane], Sequence[Array]]  # it records a pass, and returns the output buffers


def nearly(rows: int) -> int:
    """Round up to three significant binary digits, so that a changing number of agents needs few tapes."""
    step = 1 << max(0, rows.bit_length() - 3)
    return max(1, rows + -rows % step)


def in_whole_tiles(rows: int) -> int:
    """Round up to a power of two of whole tiles, so that any number of rows needs few tapes and no further code."""
    return TILE_ROWS << ((rows - 1) // TILE_ROWS).bit_length()


class _Block:
    """The tape of a pass on up to `rows` rows."""

    def __init__(self, flat: Flat, record: Record, tiled: bool, rows: int) -> None:
        lane = Lane(flat, tiled, rows)
        self.outputs = record(lane)
        staged = lane.staging()
        self.tape = lane.reading(staged)
        names = [*(f"obs/{index}" for index in range(len(lane.workload.observations))), "action_masks", "memories"]
        self.inputs = [*map(staged.get, names), lane.noise]

    def __call__(self, given: Arrays) -> list[Array]:
        rows = len(given[0])
        for staged, values in zip(self.inputs, given, strict=False):
            if staged is not None:
                staged[:rows] = values
        self.tape.play()
        return [buffer[:rows].copy() for buffer in self.outputs]


def _play_blocks(blocks: Sequence[tuple[_Block, slice]], given: Arrays) -> list[list[Array]]:
    return [block([values[rows] for values in given]) for block, rows in blocks]


class Forward:
    """A pass that takes the observations and, if it reads them, the action masks, the memories and the noise.

    Rows that do not fit the cache play in blocks, on up to `lanes` threads. `rounded` gives the size of a block's tape.
    """

    def __init__(self, flat: Flat, record: Record, rounded: Callable[[int], int], tiled: bool, lanes: int) -> None:
        workload = flat.workload
        values = values_in_a_row(workload)
        self.rounded = rounded
        self.lanes = lanes if workload.has_images or workload.has_entities else 1  # else the weights take the time
        self.rows_per_lane = math.ceil(VALUES_PER_LANE / values)
        self.rows_per_block = in_whole_tiles(min(1 + VALUES_PER_BLOCK // values // 2, MOST_TILES_PER_BLOCK * TILE_ROWS))
        self.blocks: dict[tuple[int, int], _Block] = {}  # by lane and rows
        self._new_block = partial(_Block, flat, record, tiled)

    def _block(self, lane: int, rows: int) -> _Block:
        if (key := (lane, self.rounded(rows))) not in self.blocks:
            self.blocks[key] = self._new_block(key[1])
        return self.blocks[key]

    def _blocks_of(self, lane: int, share: slice) -> list[tuple[_Block, slice]]:
        edges = [*range(share.start, share.stop, self.rows_per_block), share.stop]
        return [(self._block(lane, stop - start), slice(start, stop)) for start, stop in pairwise(edges)]

    def __call__(self, *given: Array) -> list[Array]:
        rows = len(given[0])
        lanes = max(1, min(self.lanes, rows // self.rows_per_lane))
        if lanes == 1 and rows <= self.rows_per_block:
            return self._block(0, rows)(given)
        shares = [self._blocks_of(lane, share) for lane, share in enumerate(equal_slices(rows, lanes))]
        played = run_on_threads([partial(_play_blocks, blocks, given) for blocks in shares])
        return [np.concatenate(parts) for parts in zip(*chain(*played), strict=True)]
