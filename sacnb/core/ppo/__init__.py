"""The description of ML-Agents 1.1.0's PPO: its settings, columns, phases and statistics.

Importing this package loads no torch.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..aliases import Columns, NamedValues, RandomGenerator, Shapes
from ..description import TIME_HORIZON, Description, Work
from ..rows import by_signal, masks_by_branch, normal
from ..settings import SCHEDULES, OwnSettings, declared
from ..workload import Workload


@dataclass
class PpoSettings(OwnSettings):
    beta: float = declared(5e-3)
    epsilon: float = declared(0.2)
    lambd: float = declared(0.95)
    num_epoch: int = declared(3, low=0)
    shared_critic: bool = declared(False, changes_network=True)
    beta_schedule: str = declared("linear", choices=SCHEDULES)
    epsilon_schedule: str = declared("linear", choices=SCHEDULES)
    time_horizon: int = declared(TIME_HORIZON, low=1, section="behavior")
    value_clip: bool = declared(False, section=None)  # for an ML-Agents that keeps the old values, which 1.1.0 does not


class PpoDescription(Description):
    """The facts about PPO that need no torch."""

    name = "ppo"

    settings = PpoSettings.bounds()
    defaults = asdict(PpoSettings()) | {"batch_size": 1024, "buffer_size": 10_240, "learning_rate_schedule": "linear"}
    lowest_values = {"batch_size": 1, "num_epoch": 0, "time_horizon": 1}

    forward_phases = ("policy forward", "policy and V forward", "V forward")
    forked_phase = "policy and V forward"
    forked_passes = "the actor and the critic"

    plugin_trainer = "sacnb_ppo"

    def load(self) -> Any:
        from .algorithm import Ppo

        return Ppo()

    def columns(self, workload: Workload) -> Shapes:
        shapes = by_signal(workload, "returns")
        shapes |= {"log_probs": (workload.continuous + len(workload.branches),), "advantages": ()}
        if PpoSettings.of(workload).value_clip:
            shapes |= by_signal(workload, "old_values")
        return shapes

    def statistics(self, workload: Workload) -> dict[str, bool]:
        return {"Losses/Policy Loss": True, "Losses/Value Loss": True}

    def work(self, workload: Workload) -> Work:
        return Work(1, shares_body=True, repeats_passes=True) if PpoSettings.of(workload).shared_critic else Work(2)

    def completed(self, hyperparameters: NamedValues) -> NamedValues:
        """Return the hyperparameters, with beta's and epsilon's schedules defaulting to the learning rate's."""
        schedule = hyperparameters.get("learning_rate_schedule", self.defaults["learning_rate_schedule"])
        return {"beta_schedule": schedule, "epsilon_schedule": schedule} | hyperparameters

    def made_up_columns(self, workload: Workload, rows: Columns, random: RandomGenerator) -> Columns:
        """Return synthetic PPO columns for `rows`, with the log-probabilities of an untrained policy."""
        count = len(rows["masks"])
        gaussian = -0.5 * (rows["continuous_actions"] ** 2 + math.log(2 * math.pi))
        uniform = [-np.log(allowed.sum(axis=1).clip(min=1)) for allowed in masks_by_branch(workload, rows)]
        columns = {"log_probs": np.column_stack([gaussian, *uniform])}
        for name in ("advantages", *by_signal(workload, "returns")):
            columns[name] = normal(random, count)
        if PpoSettings.of(workload).value_clip:
            for name in by_signal(workload, "old_values"):
                columns[name] = 0.5 * normal(random, count)  # on both sides of the clip
        return columns

    def values_per_row(self, workload: Workload) -> int:
        """Return the approximate number of PPO-specific values in a row, ignoring the smallest columns.

        Synthetic rows are drawn in chunks sized by this number, so changing it changes the rows of a seed.
        """
        return workload.continuous + len(workload.reward_signals) + 1

    def steps_per_update(self, settings: NamedValues) -> float:
        return settings["batch_size"] / max(settings["num_epoch"], 1)
