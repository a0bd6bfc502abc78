"""Protection of a training run against NaN and infinity."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .aliases import NamedValues
from .errors import NotFiniteError

LARGEST = 1e18  # losses and normalizers square a value, and float32 ends at 3e38
SUSPICIOUS = 1e6
SNAPSHOT_SECONDS = 60.0


Checkpoint = NamedValues  # by section


def is_finite(saved: Any) -> bool:
    """Return whether a tensor, or each tensor in nested mappings, has no NaN or infinity."""
    if isinstance(saved, Mapping):
        return all(map(is_finite, saved.values()))
    if not (isinstance(saved, Tensor) and saved.numel()):
        return True
    return all(map(math.isfinite, saved.detach().aminmax()))  # NaN spreads to both; `isfinite` is far slower


def require_finite(state: Checkpoint) -> None:
    """Raise NotFiniteError, naming the section, if any tensor in `state` contains NaN or infinity."""
    for section, saved in state.items():
        if not is_finite(saved):
            raise NotFiniteError(f"{section} holds NaN or infinity")


class Guard:
    """A monitor that keeps a run's last finite state, and names the likely cause when values stop being finite."""

    def __init__(self, read_state: Callable[[], Checkpoint], write_state: Callable[[Checkpoint], None]) -> None:
        """Create a guard with no snapshot yet. `read_state` must return a copy."""
        self._read_state = read_state
        self._write_state = write_state
        self._largest = {"reward": 0.0, "observation": 0.0}
        self.last_good: Checkpoint = {}
        self._kept_at = time.monotonic()

    def admit(self, kind: str, arrays: Iterable[np.ndarray]) -> None:
        """Track the largest value of `kind`, "reward" or "observation"; raise if one is NaN or too large to square.

        Call this before the learner sees the values.
        """
        for values in arrays:
            size = float(np.abs(values).max(initial=0))
            if not size <= self._largest[kind]:
                self._largest[kind] = size
            if not size < LARGEST:
                raise NotFiniteError("a value would turn the networks into NaN")

    @property
    def snapshot_is_due(self) -> bool:
        return time.monotonic() > self._kept_at + SNAPSHOT_SECONDS

    def snapshot(self) -> Checkpoint:
        """Keep the current state as `last_good` and return it; raise NotFiniteError if it is not finite."""
        require_finite(state := self._read_state())
        self.last_good = state
        self._kept_at = time.monotonic()
        return state

    def keep_or_roll_back(self) -> NotFiniteError | None:
        """Keep the current state if it is finite. Otherwise put the last good one back, and return the error."""
        try:
            self.snapshot()
        except NotFiniteError as error:
            self._write_state(self.last_good)
            return error
        return None

    def explained(self, error: NotFiniteError, step: int) -> NotFiniteError:
        """Return a new error that adds the step and the likely cause to the message of `error`."""
        large = [f"{kind}s of {size:.3g}" for kind, size in self._largest.items() if not size < SUSPICIOUS]
        cause = (
            f"The likely cause: the environment sent {' and '.join(large)}. Look for a division by zero in the agent"
            if large
            else "No reward or observation was large, so the likely cause is a learning rate that is too high"
        )
        return NotFiniteError(f"training stopped at step {step:,}, because {error}. {cause}.")
