"""The order in which an algorithm takes batches from its storage."""

from typing import Protocol

import numpy as np

from sacnb.core.storage import Replay
from sacnb.errors import InputError


class Sampler(Protocol):
    def draw(self, replay: Replay, batches: int) -> np.ndarray:
        """The first row of each sequence in that many batches."""


class WithReplacement:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random

    def draw(self, replay: Replay, batches: int) -> np.ndarray:
        return replay.draw(self.random, batches)


class InEpochs:
    """Each epoch shuffles the sequences, and cuts them into batches. Those that fill no batch sit that epoch out."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self._upcoming, self._stored = np.empty(0, np.int64), 0

    def _epoch(self, replay: Replay) -> np.ndarray:
        starts, size = self.random.permutation(len(replay) // replay.length) * replay.length, replay.sequences_per_batch
        return np.resize(starts, max(size, len(starts) // size * size))  # too few for one batch are repeated

    def draw(self, replay: Replay, batches: int) -> np.ndarray:
        if not len(replay):
            raise InputError("the buffer is empty")
        if self._stored != len(replay):
            self._upcoming, self._stored = self._upcoming[:0], len(replay)
        count = batches * replay.sequences_per_batch
        while len(self._upcoming) < count:
            self._upcoming = np.concatenate([self._upcoming, self._epoch(replay)])
        drawn, self._upcoming = self._upcoming[:count], self._upcoming[count:]
        return drawn
