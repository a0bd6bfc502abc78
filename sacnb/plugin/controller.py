"""Changes to ML-Agents' controller, for a run that has one of sacnb's trainers."""

from functools import cache
from typing import Any

from mlagents.trainers.trainer_controller import TrainerController


@cache
def start_behaviors_in_order() -> None:
    """ML-Agents takes them from a set, so one seed would give other weights, and another first team, in each run."""
    start = TrainerController._create_trainers_and_managers

    def start_sorted(controller: Any, env_manager: Any, behavior_ids: set[str]) -> None:
        start(controller, env_manager, sorted(behavior_ids))

    TrainerController._create_trainers_and_managers = start_sorted
