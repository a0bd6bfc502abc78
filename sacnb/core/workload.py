"""The workload: the sizes and settings of one behaviour's update. This module does not import torch."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from .aliases import Array, Columns, NamedValues, Names, Shape
from .description import DESCRIPTIONS, Description, Work, description_of
from .errors import InputError
from .settings import COMMON_SETTINGS, SMALLEST_IMAGE_SIDE, Setting
from .text import format_shapes, suggestion

LARGEST_IMAGE_SIDE = 4096
REWARD_SIGNALS = ("extrinsic", "gail", "curiosity", "rnd")
UNFIT_CHECKPOINT = "The checkpoint is left out, because the network was changed."


def _sizes(name: str, values: Any, low: int) -> Shape:
    """Return one size or several as a tuple of validated integers, each at least `low`."""
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return tuple(Setting(int, low, 10**8).checked(name, size) for size in listed)


@dataclass(frozen=True)
class RewardSignal:
    """One entry of a config's `reward_signals`. Each signal has a value head in every critic.

    Args:
        name: "extrinsic", "gail", "curiosity" or "rnd".
        gamma: The discount factor.
        strength: The factor that scales the signal's rewards.

    Example:
        signals = (sacnb.RewardSignal(), sacnb.RewardSignal("curiosity", strength=0.02))
        workload = sacnb.load_workload("3DBall").resized(reward_signals=signals)
    """

    name: str = "extrinsic"
    gamma: float = 0.99
    strength: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in REWARD_SIGNALS:
            raise InputError(f"unknown reward signal {self.name!r}{suggestion(self.name, REWARD_SIGNALS)}")
        Setting(float).checked(f"gamma of {self.name}", self.gamma)
        Setting(float).checked(f"strength of {self.name}", self.strength)

    @property
    def ends_with_episode(self) -> bool:
        """Whether returns stop at the end of an episode. Curiosity and RND bootstrap across it."""
        return self.name in ("extrinsic", "gail")


@dataclass(frozen=True, init=False)
class Workload:
    """The sizes and settings of one behaviour's update. `load_workload` builds one from a preset or from files.

    The keywords not listed below are ML-Agents' settings, with its names and with the algorithm's defaults. The
    settings of one algorithm, such as SAC's `tau`, are keywords and attributes of only that algorithm's workloads.

    Args:
        name: The behaviour's name.
        observations: One shape per observation: (size,), (entities, size) or (channels, height, width).
        continuous: The number of continuous actions.
        branches: The number of choices in each discrete branch.
        goals: The indices of the observations that are goal signals.
        memory_size: The size of the LSTM's state, or 0 for no LSTM.
        reward_signals: One or more `RewardSignal`s.
        replay_size: The rows in the buffer while timing. 0 picks a size.
        episodes: Recorded episodes that fill the buffer. Without them, the rows are synthetic.
        source: The arguments that `load_workload` was given.
        notes: Messages for the user.
        trainer_type: "sac", "ppo" or the name of another registered algorithm.
        more_settings: The algorithm's own settings, by name.

    Example:
        workload = sacnb.Workload("Mine", observations=((8,),), continuous=2)
        print(workload.resized(batch_size=512))
    """

    name: str
    observations: tuple[Shape, ...]  # (size,), (entities, size) or (channels, height, width)
    continuous: int = 0
    branches: Shape = ()
    goals: Shape = ()  # indices of the observations that are goal signals
    batch_size: int = 128
    hidden_units: int = 128
    num_layers: int = 2
    normalize: bool = False
    vis_encode_type: str = "simple"
    goal_conditioning_type: str = "hyper"
    memory_size: int = 0  # 0: no LSTM
    sequence_length: int = 64
    learning_rate: float = 3e-4
    learning_rate_schedule: str = "constant"
    buffer_size: int = 50_000
    max_steps: int = 500_000
    reward_signals: tuple[RewardSignal, ...] = (RewardSignal(),)
    replay_size: int = 0  # rows in the replay buffer while timing; 0 picks a size
    episodes: tuple[Columns, ...] = field(default=(), repr=False, compare=False)
    source: NamedValues = field(default_factory=dict, repr=False, compare=False)  # load_workload's arguments
    notes: Names = field(default=(), repr=False, compare=False)
    trainer_type: str = "sac"
    more_settings: NamedValues = field(default_factory=dict, hash=False)
    algorithm: Description = field(init=False, repr=False, compare=False)  # it is pickled along for a worker

    def __init__(
        self, name: str, observations: Any, continuous: int = 0, branches: Any = (), goals: Any = (), **settings: Any
    ) -> None:
        algorithm = description_of(settings.get("trainer_type", Workload.trainer_type))
        extras: NamedValues = {"episodes": (), "source": {}, "notes": (), "more_settings": {}}
        extras |= {key: settings.pop(key) for key in extras if key in settings}
        check_setting_names(settings, algorithm)
        values: NamedValues = default_settings(algorithm) | {"replay_size": 0, "continuous": continuous}
        values.update(extras["more_settings"], **settings)
        common = {key: setting.checked(key, values[key]) for key, setting in COMMON_SETTINGS.items()}
        own = {key: setting.checked(key, values.get(key)) for key, setting in algorithm.settings.items()}
        listed = observations if isinstance(observations, list | tuple) else [observations]
        signals = [RewardSignal(**each) if isinstance(each, dict) else each for each in values["reward_signals"]]
        vars(self).update(  # the dataclass is frozen
            extras | common | own,
            name=name,
            observations=tuple(_sizes("an observation's size", shape, 0) for shape in listed),
            branches=_sizes("a branch's size", branches, 1),
            goals=_sizes("a goal's index", goals, 0),
            reward_signals=tuple(signals),
            trainer_type=algorithm.name,
            algorithm=algorithm,
            more_settings=own,
        )
        self._check_settings()
        self._check_observations()

    def setting(self, name: str) -> Any:
        """Return the value of a common setting, or of one of the algorithm's own."""
        return getattr(self, name) if name in SETTINGS else self.more_settings[name]

    def _check_settings(self) -> None:
        if not self.continuous and not self.branches:
            raise InputError("there are no actions: give a continuous size or discrete branches")
        if not self.reward_signals:
            raise InputError("reward_signals is empty: training needs at least one")
        names = {signal.name for signal in self.reward_signals if isinstance(signal, RewardSignal)}
        if len(names) != len(self.reward_signals):
            raise InputError(f"reward_signals must be RewardSignals with different names, not {self.reward_signals}")
        if self.memory_size % 2:
            raise InputError(f"memory_size must be even, not {self.memory_size}")
        if self.steps_per_sequence > self.batch_size:
            raise InputError(f"sequence_length ({self.sequence_length}) exceeds batch_size ({self.batch_size})")

    def _check_observations(self) -> None:
        if not any(math.prod(shape) for shape in self.observations):
            raise InputError("there are no observations")
        smallest = SMALLEST_IMAGE_SIDE[self.vis_encode_type]
        for shape in self.observations:
            if not 1 <= len(shape) <= 3 or (len(shape) > 1 and 0 in shape):
                raise InputError(f"the observation shape {shape} is no vector, list of entities or image")
            if len(shape) == 3 and not (smallest <= min(shape[1:]) and max(shape[1:]) <= LARGEST_IMAGE_SIDE):
                raise InputError(
                    f"the image {shape} (channels, height, width) does not suit vis_encode_type "
                    f"{self.vis_encode_type}: each side must have {smallest} to {LARGEST_IMAGE_SIDE} pixels"
                )
        if any(index >= len(self.observations) or len(self.observations[index]) == 2 for index in self.goals):
            raise InputError(f"goals {self.goals} must be indices of vector or image observations")

    @property
    def work(self) -> Work:
        return self.algorithm.work(self)

    @property
    def steps_per_sequence(self) -> int:
        """The `sequence_length` with an LSTM, else 1."""
        return self.sequence_length if self.memory_size else 1

    @property
    def rows(self) -> int:
        """The number of rows in a batch: `batch_size` rounded down to whole sequences."""
        return self.batch_size - self.batch_size % self.steps_per_sequence

    @property
    def has_images(self) -> bool:
        return any(len(shape) == 3 for shape in self.observations)

    @property
    def has_entities(self) -> bool:
        return any(len(shape) == 2 for shape in self.observations)

    @property
    def has_hypernetwork(self) -> bool:
        return self.goal_conditioning_type == "hyper" and any(self.encoded_sizes[index] for index in self.goals)

    @property
    def encoded_sizes(self) -> list[int]:
        """The width of each observation after its encoder. It is 0 for entities, which go to attention."""
        return [{1: shape[0], 2: 0, 3: self.hidden_units}[len(shape)] for shape in self.observations]

    @property
    def first_choices(self) -> Array:
        """The column of each branch's first choice."""
        return np.cumsum([0, *self.branches])[:-1]

    @property
    def row_bytes(self) -> int:
        """The approximate size of one buffer row, in bytes."""
        observed = sum(map(math.prod, self.observations))
        mask = 1
        common = observed + self.continuous + sum(self.branches) + 2 * self.memory_size + mask
        return 4 * (common + self.algorithm.values_per_row(self))

    @property
    def recorded_rows(self) -> int:
        return sum(len(episode["dones"]) for episode in self.episodes)

    @property
    def replay_rows(self) -> int:
        """The number of rows in the buffer while timing."""
        return self.replay_size or self.algorithm.rows_while_timing(self)

    @property
    def replay_capacity(self) -> int:
        """The buffer capacity for `replay_rows` rows plus the padding after each recorded episode."""
        repeats = math.ceil(self.replay_rows / self.recorded_rows) if self.recorded_rows else 0
        return self.replay_rows + repeats * len(self.episodes) * (self.steps_per_sequence - 1)

    def resized(self, **changes: Any) -> "Workload":
        """Return a copy with other sizes or settings, such as `batch_size=512`."""
        algorithm = description_of(changes.get("trainer_type", self.trainer_type))
        check_setting_names(changes, algorithm)
        # Another algorithm takes over only the settings that it declares in the same way.
        declared = self.algorithm.settings
        kept = {
            name: value for name, value in self.more_settings.items() if algorithm.settings.get(name) == declared[name]
        }
        changed = replace(self, **changes, more_settings=kept)
        before = self.settings()
        differing = {name: value for name, value in changed.settings().items() if value != before.get(name)}
        if self.episodes and differing.keys() & {"observations", "continuous", "branches"}:
            raise InputError("the recording fixes the observations and actions: drop the demo to change them")
        source = self.source | differing
        notes = self.notes
        if changed.trainer_type != self.trainer_type:  # the files would give the other algorithm other settings
            files = {name: value for name, value in source.items() if name not in (*SETTINGS, *declared)}
            source = files | changed.settings()
        if differing.keys() & network_settings(algorithm) and source.pop("checkpoint", None):
            notes += (UNFIT_CHECKPOINT,)
        return replace(changed, source=source, notes=notes)

    def settings(self) -> NamedValues:
        """Return the settings as plain values, without recorded data. One that no config has is given only if set."""
        algorithm = self.algorithm
        plain = {name: getattr(self, name) for name in SETTINGS}
        plain["reward_signals"] = [asdict(signal) for signal in self.reward_signals]
        for name, value in self.more_settings.items():
            if algorithm.settings[name].section or value != algorithm.defaults.get(name):
                plain[name] = value
        return plain

    def __str__(self) -> str:
        actions = []
        if self.continuous:
            actions.append(f"{self.continuous} continuous")
        if self.branches:
            actions.append(f"branches {'+'.join(map(str, self.branches))}")
        title = f"{self.name} with {self.algorithm.title}"
        memory = f", memory {self.memory_size}" if self.memory_size else ""
        return (
            f"{title}: observations {format_shapes(self.observations)}; actions {' and '.join(actions)}; "
            f"batch {self.batch_size}; network {self.num_layers}x{self.hidden_units}{memory}"
        )


SETTINGS = tuple(entry.name for entry in fields(Workload) if entry.compare and entry.name != "more_settings")
WITHOUT_DEFAULTS = ("name", "observations", "continuous", "branches", "goals", "replay_size")  # no config has them


def default_settings(algorithm: Description) -> NamedValues:
    """Return the default of every setting that a config of this algorithm can have."""
    common = {name: getattr(Workload, name) for name in SETTINGS if name not in WITHOUT_DEFAULTS}
    return common | {"trainer_type": algorithm.name} | algorithm.defaults


def network_settings(algorithm: Description) -> set[str]:
    """Return the names of the settings that must match for a checkpoint to fit a workload."""
    settings = {**COMMON_SETTINGS, **algorithm.settings}
    return {"trainer_type", *(name for name, setting in settings.items() if setting.changes_network)}


def check_setting_names(names: Iterable[str], algorithm: Description) -> None:
    """Raise InputError for a name that is unknown, or that belongs only to another algorithm."""
    known = [*SETTINGS, *algorithm.settings]
    for name in names:
        if name in known:
            continue
        for owner in DESCRIPTIONS.values():
            if name in owner.settings:
                raise InputError(f"{name} is a setting of {owner.title}, and the trainer_type is {algorithm.name}")
        raise InputError(f"a workload has no setting {name!r}{suggestion(name, known)}")
