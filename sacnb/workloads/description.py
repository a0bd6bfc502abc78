"""How an algorithm describes itself, without torch. The rest of sacnb asks this, and never which one it has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sacnb.errors import InputError
from sacnb.workloads.setting import Setting

if TYPE_CHECKING:
    from sacnb.workloads.workload import Columns, Shapes, Workload

MOST_ROLLOUT_BYTES = 2**29  # while timing
UNBOUNDED = 10**15  # a rollout overshoots buffer_size by whole trajectories, and storage grows only as it fills


class Work(NamedTuple):
    """What an update consists of. It tells which optimizations have something to do."""

    networks: int  # that are trained, each with a body of its own
    backward_passes: int = 1
    has_q: bool = False
    has_target: bool = False
    shares_body: bool = False  # between the actor and the critic
    repeats_passes: bool = False
    wastes_gradients: bool = False


class Description(ABC):
    name: str  # its trainer_type
    is_on_policy = True  # it learns from each buffer of rollouts for a while, and not from a replay buffer

    # Settings
    settings: Mapping[str, Setting] = {}  # those that not every algorithm has
    defaults: Mapping[str, Any] = {}  # where `Workload` has another default, or no such field
    lowest_values: Mapping[str, int] = {}  # ML-Agents takes any lower value in a config as this one
    unread_hyperparameters: tuple[str, ...] = ()  # valid in a config, but with no bearing on the update
    ball_settings: Mapping[str, Any] = {}  # they learn the ball task in a short run

    # The phases of an update, in their order
    forward_phases: tuple[str, ...] = ()
    backward_phases: tuple[str, ...] = ("backward + step",)
    forked_phase, forked_passes = "forked passes", "the passes"  # under `fork`: its phase, and what runs there

    # In ML-Agents, if that has the algorithm
    plugin_trainer: str | None = None  # the trainer_type of sacnb's stand-in
    update_timers: tuple[str, ...] = ()  # how the names of the stock optimizer's timers end
    plugin_timer = ""

    @property
    def title(self) -> str:
        return self.name.upper()

    @abstractmethod
    def load(self) -> Any:
        """Its `Algorithm`. Only this may import torch."""

    @abstractmethod
    def columns(self, workload: "Workload") -> "Shapes":
        """The shape of a row of each column of its own. Every batch also has observations, actions and masks."""

    @abstractmethod
    def statistics(self, workload: "Workload") -> dict[str, bool]:
        """The name of each value that an update returns, and whether it means anything for this workload."""

    @abstractmethod
    def work(self, workload: "Workload") -> Work: ...

    def completed(self, hyperparameters: dict[str, Any]) -> dict[str, Any]:
        """A config's, with those whose defaults follow from others."""
        return hyperparameters

    def made_up_columns(self, workload: "Workload", rows: "Columns", random: np.random.Generator) -> "Columns":
        """Its own columns for synthetic or recorded rows. Their values must not change the work of an update."""
        count = len(rows["masks"])
        missing = {name: shape for name, shape in self.columns(workload).items() if name not in rows}
        return {name: random.standard_normal((count, *shape), dtype=np.float32) for name, shape in missing.items()}

    def values_per_row(self, workload: "Workload") -> int:
        """About how many numbers its own columns have."""
        return sum(map(math.prod, self.columns(workload).values()))

    def rows_while_timing(self, workload: "Workload") -> int:
        """A whole buffer. A shorter recording is repeated."""
        return max(workload.rows, min(workload.buffer_size, MOST_ROLLOUT_BYTES // workload.row_bytes))

    def capacity(self, workload: "Workload", steps: int) -> int:
        """The rows that its buffer must be able to hold in a run of this length."""
        return UNBOUNDED

    def horizon(self, workload: "Workload") -> int:
        """The most steps of a trajectory in `sacnb train`."""
        return workload.time_horizon

    def steps_per_update(self, settings: Mapping[str, Any]) -> float:
        return settings["batch_size"]

    def stock_fields_per_update(self, workload: "Workload", fields: int) -> int:
        """How many fields of lists ML-Agents slices for an update, given how many each trajectory has."""
        return fields


DESCRIPTIONS: dict[str, Description] = {}


def register_algorithm(description: Description) -> None:
    if not isinstance(description, Description):
        raise InputError(f"register_algorithm takes an instance of a Description, not {description!r}")
    DESCRIPTIONS[description.name] = description


def description_of(trainer_type: object) -> Description:
    if not isinstance(trainer_type, str) or trainer_type not in DESCRIPTIONS:
        raise InputError(f"trainer_type must be one of {', '.join(DESCRIPTIONS)}, not {trainer_type!r}")
    return DESCRIPTIONS[trainer_type]


def trained_by(trainer_type: object) -> Description | None:
    """The algorithm behind a config's trainer_type, which may also be the plugin's name for it."""
    matches = (
        each for each in DESCRIPTIONS.values() if trainer_type and trainer_type in (each.name, each.plugin_trainer)
    )
    return next(matches, None)


def plugin_trainers() -> dict[str, str]:
    """The plugin's trainer_type for each algorithm that has one."""
    return {name: each.plugin_trainer for name, each in DESCRIPTIONS.items() if each.plugin_trainer}


def all_titles() -> str:
    """'SAC or PPO'."""
    return " or ".join(each.title for each in DESCRIPTIONS.values())
