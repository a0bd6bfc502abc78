"""The description of ML-Agents 1.1.0's PPO: its settings, columns, phases and statistics.

Importing this package loads no torch.
"""

import math
from typing import Any

import numpy as np

from ..rows import by_signal, masks_by_branch, normal
from ..workload import SCHEDULE, Columns, Description, NamedValues, RandomGenerator, Setting, Shapes, Work, Workload


class PpoDescription(Description):
    """The facts about PPO that need no torch."""

    name = "ppo"

    settings = {
        "beta": Setting(float),
        "epsilon": Setting(float),
        "lambd": Setting(float),
        "num_epoch": Setting(int, 0),
        "shared_critic": Setting(bool, changes_network=True),
        "beta_schedule": SCHEDULE,
        "epsilon_schedule": SCHEDULE,
        "time_horizon": Setting(int, 1, section="behavior"),
        "value_clip": Setting(bool, section=None),  # for an ML-Agents that keeps the old values, which 1.1.0 does not
    }
    defaults = {"batch_size": 1024, "buffer_size": 10_240, "learning_rate_schedule": "linear", "value_clip": False}
    lowest_values = {"batch_size": 1, "num_epoch": 0, "time_horizon": 1}
    ball_settings = {"learning_rate": 1e-3, "buffer_size": 2048, "max_steps": 80_000}

    forward_phases = ("policy forward", "policy and V forward", "V forward")
    forked_phase = "policy and V forward"
    forked_passes = "the actor and the critic"

    plugin_trainer = "sacnb_ppo"
    update_timers = ("PPOOptimizer.update", "PPOPolicy.update")
    plugin_timer = "SacnbPpoOptimizer.update"

    def load(self) -> Any:
        from .algorithm import Ppo

        return Ppo()

    def columns(self, workload: Workload) -> Shapes:
        shapes = by_signal(workload, "returns")
        shapes |= {"log_probs": (workload.continuous + len(workload.branches),), "advantages": ()}
        if workload.setting("value_clip"):
            shapes |= by_signal(workload, "old_values")
        return shapes

    def statistics(self, workload: Workload) -> dict[str, bool]:
        return {"Losses/Policy Loss": True, "Losses/Value Loss": True}

    def work(self, workload: Workload) -> Work:
        return Work(1, shares_body=True, repeats_passes=True) if workload.shared_critic else Work(2)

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
        if workload.setting("value_clip"):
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
