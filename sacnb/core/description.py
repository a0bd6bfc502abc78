"""The description of an algorithm, which needs no torch, and the registry of algorithms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .aliases import Columns, NamedTexts, NamedValues, Names, RandomGenerator, Shapes
from .errors import InputError
from .settings import Setting

if TYPE_CHECKING:
    from .workload import Workload

MAX_ROLLOUT_BYTES = 2**29  # while timing
UNBOUNDED = 10**15  # a rollout overshoots buffer_size by whole trajectories, and storage grows only as it fills
TIME_HORIZON = 64  # ML-Agents' default


class Work(NamedTuple):
    """The structure of an algorithm's update, which determines the optimizations that apply."""

    networks: int  # the number of trained networks with separate bodies
    backward_passes: int = 1
    has_q: bool = False
    has_target: bool = False
    shares_body: bool = False  # between the actor and the critic
    repeats_passes: bool = False
    wastes_gradients: bool = False


class Description(ABC):
    """The base class for an algorithm's settings, columns, phases and statistics. It must not need torch.

    The rest of sacnb queries the description instead of testing for a particular algorithm. A subclass sets `name`, and
    implements `load`, `columns`, `statistics` and `work`. See docs/architecture.md.

    Args:
        None. A subclass is configured through its class attributes.

    Example:
        description = sacnb.load_workload("3DBall").algorithm
        print(description.name, list(description.settings))
    """

    name: str  # its trainer_type
    is_on_policy = True  # learns from each buffer of rollouts for a few epochs, not from a replay buffer

    # Settings
    settings: Mapping[str, Setting] = {}  # its own, which `OwnSettings.bounds` can give
    defaults: NamedValues = {}  # of its own settings, and of common ones where `Workload` has another
    lowest_values: Mapping[str, int] = {}  # ML-Agents treats a lower value in a config as this minimum
    unread_hyperparameters: Names = ()  # valid in a config, but with no bearing on the update

    # The phases of an update, in their order
    forward_phases: Names = ()
    backward_phases: Names = ("backward + step",)
    # The phase that `fork` parallelizes, and a name for its passes
    forked_phase = "forked passes"
    forked_passes = "the passes"

    plugin_trainer: str | None = None  # the trainer_type of sacnb's plugin trainer, if it has one

    @property
    def title(self) -> str:
        return self.name.upper()

    @abstractmethod
    def load(self) -> Any:
        """Return the `Algorithm`. This is the only method that may import torch."""

    @abstractmethod
    def columns(self, workload: "Workload") -> Shapes:
        """Return the row shape of each algorithm-specific column. Observations, actions and masks are implied."""

    @abstractmethod
    def statistics(self, workload: "Workload") -> dict[str, bool]:
        """Map the name of each value that an update returns, in order, to whether it applies to this workload."""

    @abstractmethod
    def work(self, workload: "Workload") -> Work:
        """Return the structure of this workload's update."""

    def completed(self, hyperparameters: NamedValues) -> NamedValues:
        """Return a config's hyperparameters, plus the defaults that depend on other hyperparameters."""
        return hyperparameters

    def made_up_columns(self, workload: "Workload", rows: Columns, random: RandomGenerator) -> Columns:
        """Return the algorithm-specific columns that synthetic or recorded `rows` lack.

        Their values must not change how much work an update does.
        """
        count = len(rows["masks"])
        missing = {name: shape for name, shape in self.columns(workload).items() if name not in rows}
        return {name: random.standard_normal((count, *shape), dtype=np.float32) for name, shape in missing.items()}

    def values_per_row(self, workload: "Workload") -> int:
        """Return the approximate number of values per row in the algorithm-specific columns."""
        return sum(map(math.prod, self.columns(workload).values()))

    def rows_while_timing(self, workload: "Workload") -> int:
        """Return the number of rows to store while timing: `buffer_size`, within a memory limit.

        A shorter recording is repeated.
        """
        return max(workload.rows, min(workload.buffer_size, MAX_ROLLOUT_BYTES // workload.row_bytes))

    def capacity(self, workload: "Workload", steps: int) -> int:
        """Return the buffer capacity, in rows, for a run of `steps` steps."""
        return UNBOUNDED

    def horizon(self, workload: "Workload") -> int:
        """Return the maximum trajectory length in `sacnb train`."""
        return workload.more_settings.get("time_horizon", TIME_HORIZON)

    def steps_per_update(self, settings: NamedValues) -> float:
        """Return the average number of environment steps per update."""
        return settings["batch_size"]


DESCRIPTIONS: dict[str, Description] = {}


def register_algorithm(description: Description) -> None:
    """Register an algorithm, so that its name is a valid `trainer_type`. It replaces any with the same name.

    Args:
        description: An instance of a `Description` subclass. Its module must be importable, since workers load it too.

    Example:
        from sacnb.core.ppo import PpoDescription

        class MyDescription(PpoDescription):
            name = "my_ppo"
            plugin_trainer = None

        sacnb.register_algorithm(MyDescription())
    """
    if not isinstance(description, Description):
        raise InputError(f"register_algorithm takes an instance of a Description, not {description!r}")
    DESCRIPTIONS[description.name] = description


def description_of(trainer_type: object) -> Description:
    """Return the registered description named `trainer_type`; raise InputError if there is none."""
    if not isinstance(trainer_type, str) or trainer_type not in DESCRIPTIONS:
        raise InputError(f"trainer_type must be one of {', '.join(DESCRIPTIONS)}, not {trainer_type!r}")
    return DESCRIPTIONS[trainer_type]


def trained_by(trainer_type: object) -> Description | None:
    """Return the description for a config's trainer_type, which may be a plugin trainer's name, or None."""
    for algorithm in DESCRIPTIONS.values():
        if trainer_type and trainer_type in (algorithm.name, algorithm.plugin_trainer):
            return algorithm
    return None


def plugin_trainers() -> NamedTexts:
    """Return the plugin's trainer_type for each algorithm that has one."""
    return {name: algorithm.plugin_trainer for name, algorithm in DESCRIPTIONS.items() if algorithm.plugin_trainer}
