"""What an engine gives a learner: the means to update and to act."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sacnb.core.batch import Batch
from sacnb.core.clock import PhaseClock
from sacnb.core.storage import Replay

Statistics = list[list[float]]  # for each update, the values that `Description.statistics` names


class Learn(Protocol):
    def __call__(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int, /) -> Statistics:
        """One update on each of as many equal parts of the batch."""


class Act(Protocol):
    def __call__(
        self, obs: Sequence[np.ndarray], action_masks: np.ndarray, memories: np.ndarray, noise: np.ndarray, /
    ) -> Sequence[np.ndarray]:
        """The continuous actions, next memories, sigma and choice probabilities."""


def collated(replay: Replay, starts: np.ndarray, noise: np.ndarray, clock: PhaseClock) -> tuple[Batch, Tensor]:
    with clock("sampling"):
        sample = replay.read(starts)
    with clock("conversion"):
        return replay.to_batch(sample), torch.as_tensor(noise, dtype=replay.dtype, device=replay.device)


class Runner(ABC):
    clock: PhaseClock
    wrapped: Mapping[str, object] = {}  # what runs in place of each network, by name

    @abstractmethod
    def learn(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> Statistics: ...

    def learn_from(
        self, replay: Replay, starts: np.ndarray, noise: np.ndarray, learning_rate: float, updates: int
    ) -> Statistics:
        """The same on stored sequences, which an engine may read without making a batch."""
        return self.learn(*collated(replay, starts, noise, self.clock), learning_rate, updates)

    @abstractmethod
    def act(
        self, obs: Sequence[np.ndarray], action_masks: np.ndarray, memories: np.ndarray, noise: np.ndarray
    ) -> Sequence[np.ndarray]: ...
