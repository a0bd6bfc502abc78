"""The description of ML-Agents 1.1.0's SAC: its settings, columns, phases and statistics.

Importing this package loads no torch. The update, in `algorithm.py`, is the same code under any choice of strategies.
"""

from typing import Any

from ..rows import made_up_outcomes, outcome_shapes
from ..workload import Columns, Description, NamedValues, RandomGenerator, Setting, Shapes, Work, Workload

MAX_SYNTHETIC_ROWS = 10_000
MAX_SYNTHETIC_BYTES = 2**27
HORIZON = 64


class SacDescription(Description):
    """The facts about SAC that need no torch."""

    name = "sac"
    is_on_policy = False

    settings = {
        "tau": Setting(float),
        "init_entcoef": Setting(float, 0),
        "buffer_init_steps": Setting(int),
        "steps_per_update": Setting(float, 1e-6),
    }
    unread_hyperparameters = ("save_replay_buffer", "reward_signal_steps_per_update")
    ball_settings = {"learning_rate": 2e-3, "init_entcoef": 0.1, "tau": 0.02, "max_steps": 20_000}

    forward_phases = ("policy forward", "Q forward", "V forward", "target")
    backward_phases = ("policy backward + step", "value backward + step", "entropy backward + step", "soft update")
    forked_phase = "Q forward"
    forked_passes = "the Q passes"

    plugin_trainer = "sacnb"
    update_timers = ("SACOptimizer.update", "SACPolicy.update")
    plugin_timer = "SacnbOptimizer.update"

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
        return HORIZON + -HORIZON % workload.steps_per_sequence

    def steps_per_update(self, settings: NamedValues) -> float:
        return settings["steps_per_update"]
