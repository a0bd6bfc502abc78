"""Check a learner at its full batch size against a reference that has only seen a small batch.

Every loss is a mean over rows. A batch that has each row several times therefore gives the same update.
"""

import math
from dataclasses import replace
from operator import itemgetter

import numpy as np
from torch import Tensor

from .aliases import Array, Arrays
from .batch import Batch
from .files import MEGABYTE
from .footprint import activation_bytes
from .learner import Learner
from .plan import Runner, Statistics
from .storage import Replay
from .workload import Workload

BATCHES_IN_THE_CHECK = 8  # copies of a batch's rows that the check keeps in memory at once
MOST_BYTES = 16 * MEGABYTE  # for those copies and the reference's activations
FEWEST_ROWS = 8


def small_batch(workload: Workload) -> Workload:
    """Return the workload with a batch for the check's reference: if possible, a divisor of the whole batch."""
    length = workload.steps_per_sequence
    sequences = workload.rows // length
    needed = activation_bytes(workload) + BATCHES_IN_THE_CHECK * workload.rows * workload.row_bytes
    fewest = math.ceil(FEWEST_ROWS / length)
    most = max(fewest, sequences * MOST_BYTES // needed)
    if most >= sequences:
        return workload
    rows = length * next((count for count in range(most, fewest - 1, -1) if sequences % count == 0), most)
    return replace(workload, batch_size=rows, replay_size=rows)


def copies_to_fill(whole: Workload, small: Workload) -> int:
    """Return how many copies of the small batch make the whole one, or 0 if no number does."""
    return 0 if whole.rows % small.rows else whole.rows // small.rows


class _Repeating(Runner):
    """A runner that hands each sequence of a batch to another runner several times."""

    def __init__(self, runner: Runner, copies: int, length: int) -> None:
        self.runner = runner
        self.copies = copies
        self.length = length

    def _repeated(self, rows: int) -> Array:
        return np.arange(rows).reshape(-1, self.length).repeat(self.copies, axis=0).ravel()

    def learn(self, batch: Batch, noise: Tensor, updates: int) -> Statistics:
        repeat = itemgetter(self._repeated(len(noise)))
        return self.runner.learn(batch.map(repeat), repeat(noise), updates)

    def learn_from(self, replay: Replay, starts: Array, noise: Array, updates: int) -> Statistics:
        return self.runner.learn_from(replay, starts.repeat(self.copies), noise[self._repeated(len(noise))], updates)

    def act(self, obs: Arrays, action_masks: Array, memories: Array, noise: Array) -> Arrays:
        return self.runner.act(obs, action_masks, memories, noise)


class SmallView(Learner):
    """A learner that shares another's state and engine, but has its own buffer and the batches of `small`.

    If those divide the other's batch size, their rows are repeated to fill it.
    """

    def __init__(self, learner: Learner, small: Workload) -> None:
        vars(self).update(vars(learner))
        self.workload = small
        self._rows = small.rows
        self.replay = self.plan.replay(small, small.replay_capacity, self.plan)
        if (copies := copies_to_fill(learner.workload, small)) > 1:
            self.runner = _Repeating(learner.runner, copies, small.steps_per_sequence)
