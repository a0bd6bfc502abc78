"""The settings for timing a comparison. This module does not import torch."""

import math
from dataclasses import dataclass

from sacnb.core.errors import InputError


@dataclass(frozen=True)
class Method:
    """The settings for timing a comparison. `bench` and related functions take them as keywords.

    Args:
        mode: "update" to time updates, or "act" to time action selection.
        agents: The batch size in "act" mode.
        updates_per_call: The updates in each timed call. Times are still per update.
        rounds: The number of rounds, at least 3. Each round times every variant once.
        seconds: The time per variant and round.
        seed: The seed for the weights, the data and the order within rounds.
        max_workers: The most worker processes alive at once, including the baseline's.
        timeout: The most seconds for one request to a worker.
        time_failed: Also time variants that fail the check. They are never ranked.

    Example:
        result = sacnb.bench(sacnb.load_workload("3DBall"), mode="act", rounds=6)
        assert result.method == sacnb.Method(mode="act", rounds=6)
    """

    mode: str = "update"
    agents: int = 12
    updates_per_call: int = 1
    rounds: int = 12
    seconds: float = 0.15
    seed: int = 0
    max_workers: int = 4
    timeout: float = 600.0
    time_failed: bool = False

    def __post_init__(self) -> None:
        if self.mode not in ("update", "act"):
            raise InputError(f"mode must be update or act, not {self.mode!r}")
        lowest = {"agents": 1, "updates_per_call": 1, "rounds": 3, "seed": 0, "max_workers": 2}
        for name, low in lowest.items():
            if not isinstance(value := getattr(self, name), int) or value < low:
                raise InputError(f"{name} must be a whole number of at least {low}, not {value!r}")
        if not (0 <= self.seconds < self.timeout < math.inf):
            raise InputError(f"seconds must lie between 0 and the timeout ({self.timeout:g}), not {self.seconds!r}")

    @property
    def unit(self) -> str:
        """The work that one sample times, in words."""
        return "update" if self.mode == "update" else f"call for {self.agents} agents"

    def __str__(self) -> str:
        calls = f", {self.updates_per_call} per call" if self.mode == "update" and self.updates_per_call > 1 else ""
        return f"Mode {self.mode}: time per {self.unit}{calls}"
