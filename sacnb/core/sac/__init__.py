"""The description of ML-Agents 1.1.0's SAC: its settings, columns, phases and statistics.

Importing this package loads no torch. The update, in `algorithm.py`, is the same code under any choice of strategies.
"""

from dataclasses import asdict, dataclass
from typing import Any

from ..aliases import Columns, NamedValues, RandomGenerator, Shapes
from ..description import TIME_HORIZON, Description, Work
from ..rows import made_up_outcomes, outcome_shapes
from ..settings import OwnSettings, declared
from ..workload import Workload

MAX_SYNTHETIC_ROWS = 10_000
MAX_SYNTHETIC_BYTES = 2**27


@dataclass
class SacSettings(OwnSettings):
    tau: float = declared(0.005)
    init_entcoef: float = declared(1.0, low=0)
    buffer_init_steps: int = declared(0)
    steps_per_update: float = declared(1.0, low=1e-6)


class SacDescription(Description):
    """The facts about SAC that need no torch."""

    name = "sac"
    is_on_policy = False

    settings = SacSettings.bounds()
    defaults = asdict(SacSettings())
    unread_hyperparameters = ("save_replay_buffer", "reward_signal_steps_per_update")

    forward_phases = ("policy forward", "Q forward", "V forward", "target")
    backward_phases = ("policy backward + step", "value backward + step", "entropy backward + step", "soft update")
    forked_phase = "Q forward"
    forked_passes = "the Q passes"

    plugin_trainer = "sacnb"

    def load(self) -> Any:
        from .algorithm import Sac

        return Sac()

    def columns(self, workload: Workload) -> Shapes:
        return outcome_shapes(workload)

    def statistics(self, workload: Workload) -> dict[str, bool]:
        return {
            "Losses/Policy Loss": True,
            "Losses/Value Loss": True,
            "Losses/Q1 Loss": True,
            "Losses/Q2 Loss": True,
            "Policy/Discrete Entropy Coeff": bool(workload.branches),
            "Policy/Continuous Entropy Coeff": bool(workload.continuous),
        }

    def work(self, workload: Workload) -> Work:
        return Work(4, backward_passes=3, has_q=True, has_target=True, repeats_passes=True, wastes_gradients=True)

    def made_up_columns(self, workload: Workload, rows: Columns, random: RandomGenerator) -> Columns:
        return made_up_outcomes(workload, rows, random)

    def rows_while_timing(self, workload: Workload) -> int:
        most = min(MAX_SYNTHETIC_ROWS, workload.buffer_size, MAX_SYNTHETIC_BYTES // workload.row_bytes)
        return workload.recorded_rows or max(workload.rows, most)

    def capacity(self, workload: Workload, steps: int) -> int:
        return max(workload.rows, min(workload.buffer_size, steps * workload.steps_per_sequence))

    def horizon(self, workload: Workload) -> int:
        """Return the longest trajectory in `sacnb train`, rounded up to whole sequences."""
        return TIME_HORIZON + -TIME_HORIZON % workload.steps_per_sequence

    def steps_per_update(self, settings: NamedValues) -> float:
        return settings["steps_per_update"]
