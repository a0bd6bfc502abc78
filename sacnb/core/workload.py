"""Workloads: the sizes and settings of one behaviour's update, with their validation and presets.

Each algorithm registers a `Description` here. This module does not import torch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .errors import InputError
from .files import shipped
from .text import suggestion

Array = np.ndarray
RandomGenerator = np.random.Generator
Names = tuple[str, ...]
NamedValues = dict[str, Any]  # plain values by name: settings, keyword arguments, or a part of a JSON or YAML file
NamedTexts = dict[str, str]
NamedFloats = dict[str, float]
Arrays = Sequence[Array]
Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # of one row of each column
Columns = dict[str, Array]  # one array per field of a batch, one row per step

LARGEST = 1e30  # fits in float32
MAX_ROLLOUT_BYTES = 2**29  # while timing
UNBOUNDED = 10**15  # a rollout overshoots buffer_size by whole trajectories, and storage grows only as it fills
SMALLEST_IMAGE_SIDE = {"simple": 20, "nature_cnn": 36, "resnet": 15, "match3": 5, "fully_connected": 1}
LARGEST_IMAGE_SIDE = 4096
ATTENTION_WIDTH = 128
REWARD_SIGNALS = ("extrinsic", "gail", "curiosity", "rnd")
UNFIT_CHECKPOINT = "The checkpoint is left out, because the network was changed."
PRESETS = shipped("data") / "presets"


@dataclass(frozen=True)
class Setting:
    """The type and allowed values of one setting, and its section in a config."""

    kind: type  # int, float, bool or str
    low: float = -LARGEST
    high: float = LARGEST
    choices: Names = ()  # the allowed values of a str
    section: str | None = "hyperparameters"  # or "behavior"; None if no config has it
    changes_network: bool = False  # if so, a checkpoint with another value does not fit

    def checked(self, name: str, value: Any) -> Any:
        """Return `value` as a plain value of this setting's type; raise InputError saying what is allowed."""
        if self.kind is bool:
            is_allowed = isinstance(value, bool)
            allowed = "true or false"
        elif self.kind is str:
            is_allowed = value in self.choices
            allowed = f"one of {', '.join(self.choices)}"
        else:
            number, noun = (Integral, "a whole number") if self.kind is int else (Real, "a number")
            is_number = isinstance(value, number) and not isinstance(value, bool)
            is_allowed = is_number and self.low <= value <= self.high
            allowed = f"{noun} from {self.low:g} to {self.high:g}"
        if not is_allowed:
            raise InputError(f"{name} must be {allowed}, not {value!r}")
        return self.kind(value)


SCHEDULE = Setting(str, choices=("constant", "linear"))
COMMON_SETTINGS = {
    "continuous": Setting(int, 0, 100_000),
    "batch_size": Setting(int, 1, 10_000_000),
    "hidden_units": Setting(int, 1, 100_000, changes_network=True),
    "num_layers": Setting(int, 1, 10_000, changes_network=True),
    "normalize": Setting(bool, changes_network=True),
    "vis_encode_type": Setting(str, choices=tuple(SMALLEST_IMAGE_SIDE), changes_network=True),
    "goal_conditioning_type": Setting(str, choices=("hyper", "none"), changes_network=True),
    "memory_size": Setting(int, 0, 100_000, changes_network=True),
    "sequence_length": Setting(int, 1, 100_000),
    "learning_rate": Setting(float, 0),
    "learning_rate_schedule": SCHEDULE,
    "buffer_size": Setting(int, 0),
    "max_steps": Setting(int, 0),
    "replay_size": Setting(int, 0, 10**10),
}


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
    settings: Mapping[str, Setting] = {}  # the algorithm-specific settings
    defaults: NamedValues = {}  # where `Workload` has another default, or no such field
    lowest_values: Mapping[str, int] = {}  # ML-Agents treats a lower value in a config as this minimum
    unread_hyperparameters: Names = ()  # valid in a config, but with no bearing on the update
    ball_settings: NamedValues = {}  # settings that learn the ball task in a short run

    # The phases of an update, in their order
    forward_phases: Names = ()
    backward_phases: Names = ("backward + step",)
    # The phase that `fork` parallelizes, and a name for its passes
    forked_phase = "forked passes"
    forked_passes = "the passes"

    # Names used in ML-Agents, if it has this algorithm
    plugin_trainer: str | None = None  # the trainer_type of sacnb's plugin trainer
    update_timers: Names = ()  # suffixes of the stock optimizer's timer names
    plugin_timer = ""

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
        return workload.time_horizon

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


def known_settings() -> dict[str, Setting]:
    """Return the common settings and those of every registered algorithm."""
    return COMMON_SETTINGS | {
        name: setting for algorithm in DESCRIPTIONS.values() for name, setting in algorithm.settings.items()
    }


def network_settings() -> set[str]:
    """Return the names of the settings that must match for a checkpoint to fit a workload."""
    return {"trainer_type", *(name for name, setting in known_settings().items() if setting.changes_network)}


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


@dataclass(frozen=True)
class Workload:
    """The sizes and settings of one behaviour's update. `load_workload` builds one from a preset or from files.

    Field names and defaults follow ML-Agents where it has them, and SAC where SAC and PPO differ. The fields not listed
    below are ML-Agents' settings. Each algorithm's `Description` lists the settings specific to it.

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
        more_settings: The algorithm's settings that have no field.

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
    tau: float = 0.005
    init_entcoef: float = 1.0
    buffer_size: int = 50_000
    buffer_init_steps: int = 0
    steps_per_update: float = 1.0
    max_steps: int = 500_000
    reward_signals: tuple[RewardSignal, ...] = (RewardSignal(),)
    replay_size: int = 0  # rows in the replay buffer while timing; 0 picks a size
    episodes: tuple[Columns, ...] = field(default=(), repr=False, compare=False)
    source: NamedValues = field(default_factory=dict, repr=False, compare=False)  # load_workload's arguments
    notes: Names = field(default=(), repr=False, compare=False)
    trainer_type: str = "sac"
    beta: float = 5e-3
    epsilon: float = 0.2
    lambd: float = 0.95
    num_epoch: int = 3
    shared_critic: bool = False
    beta_schedule: str = "linear"
    epsilon_schedule: str = "linear"
    time_horizon: int = 64
    more_settings: NamedValues = field(default_factory=dict, hash=False)  # algorithm settings without a field

    @classmethod
    def of(cls, **values: Any) -> "Workload":
        """Create a workload from fields and from algorithm settings that have no field."""
        more = {name: values.pop(name) for name in known_settings() if name in values and name not in SETTINGS}
        return cls(**values, more_settings=more)

    def setting(self, name: str) -> Any:
        """Return a field's value, or the value of an algorithm setting that has no field."""
        if name in SETTINGS:
            return getattr(self, name)
        return self.more_settings[name] if name in self.more_settings else self.algorithm.defaults[name]

    @cached_property
    def algorithm(self) -> Description:
        """The algorithm's description. It is cached, so it is pickled with the workload for a worker."""
        return description_of(self.trainer_type)

    def __post_init__(self) -> None:
        listed = self.observations if isinstance(self.observations, list | tuple) else [self.observations]
        checked = {
            "observations": tuple(_sizes("an observation's size", shape, 0) for shape in listed),
            "branches": _sizes("a branch's size", self.branches, 1),
            "goals": _sizes("a goal's index", self.goals, 0),
            "reward_signals": tuple(
                RewardSignal(**signal) if isinstance(signal, dict) else signal for signal in self.reward_signals
            ),
            "more_settings": {
                name: self.algorithm.settings[name].checked(name, value)
                for name, value in self.more_settings.items()
                if name in self.algorithm.settings
            },
        }
        for name, setting in known_settings().items():
            if name in SETTINGS:
                checked[name] = setting.checked(name, getattr(self, name))
        vars(self).update(checked)  # the dataclass is frozen
        self._check_settings()
        self._check_observations()
        import psutil  # not at the top, so that `import sacnb` stays quick

        if self.estimated_bytes > (installed := psutil.virtual_memory().total):
            raise InputError(
                f"these sizes need about {self.estimated_bytes / 2**30:,.0f} GB, "
                f"and this machine has {installed / 2**30:,.0f} GB of memory"
            )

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

    @property
    def estimated_bytes(self) -> int:
        """A rough memory estimate for one learner with its buffer, used to refuse sizes that cannot fit."""
        width = self.hidden_units
        inputs = sum(self.encoded_sizes) + self.continuous
        outputs = 2 * self.continuous + sum(self.branches)
        weights = width * (inputs + self.num_layers * width + outputs)
        weights += 2 * self.memory_size * (width + self.memory_size)
        activations = inputs + outputs + 3 * self.num_layers * width + 4 * self.memory_size
        for shape in self.observations:
            if len(shape) == 3:
                per_pixel = {"match3": 144, "fully_connected": shape[0]}.get(self.vis_encode_type, 1)
                weights += shape[1] * shape[2] * per_pixel * width
                activations += shape[1] * shape[2] * {"match3": 360, "resnet": 100}.get(self.vis_encode_type, 5)
            elif len(shape) == 2:
                activations += shape[0] * (12 * ATTENTION_WIDTH + 8 * shape[0])
        if self.has_hypernetwork:
            generated = width * (width if self.num_layers > 1 else inputs)
            weights += generated * width
            activations += generated
        work = self.algorithm.work(self)
        copies = 4 * work.networks + work.has_target  # a trained network has a gradient and two Adam moments
        passes = work.networks + work.has_target + work.shares_body
        learner_values = copies * weights + passes * self.rows * activations
        return 4 * learner_values + self.row_bytes * (self.replay_rows + self.rows)

    def resized(self, **changes: Any) -> "Workload":
        """Return a copy with other sizes or settings, such as `batch_size=512`."""
        check_setting_names(changes, changes.get("trainer_type", self.trainer_type))
        more = {name: changes.pop(name) for name in list(changes) if name not in SETTINGS}
        changed = replace(self, **changes, more_settings=self.more_settings | more)
        before = self.settings()
        differing = {name: value for name, value in changed.settings().items() if value != before.get(name)}
        if self.episodes and differing.keys() & {"observations", "continuous", "branches"}:
            raise InputError("the recording fixes the observations and actions: drop the demo to change them")
        source = self.source | differing
        notes = self.notes
        if changed.trainer_type != self.trainer_type:  # the files would give the other algorithm other settings
            kept = {name: value for name, value in source.items() if name not in (*SETTINGS, *known_settings())}
            source = kept | changed.settings()
        if differing.keys() & network_settings() and source.pop("checkpoint", None):
            notes += (UNFIT_CHECKPOINT,)
        return replace(changed, source=source, notes=notes)

    def settings(self) -> NamedValues:
        """Return the settings as plain values, without recorded data or other algorithms' settings."""
        unused = known_settings().keys() - COMMON_SETTINGS.keys() - self.algorithm.settings.keys()
        plain = {name: getattr(self, name) for name in SETTINGS if name not in unused}
        return {**plain, **self.more_settings, "reward_signals": [asdict(signal) for signal in self.reward_signals]}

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
DEFAULTS = {name: getattr(Workload, name) for name in SETTINGS if hasattr(Workload, name)}


def default_settings(algorithm: Description) -> NamedValues:
    """Return the fields whose defaults for `algorithm` differ from `Workload`'s defaults."""
    defaults = {"trainer_type": algorithm.name, **algorithm.defaults}
    return {name: value for name, value in defaults.items() if name in DEFAULTS and value != DEFAULTS[name]}


def check_setting_names(settings: Iterable[str], trainer_type: object) -> None:
    """Raise InputError for a name that is unknown, or that belongs only to another algorithm."""
    allowed = description_of(trainer_type).settings
    known = [*SETTINGS, *known_settings()]
    for name in settings:
        if name not in known:
            raise InputError(f"a workload has no setting {name!r}{suggestion(name, known)}")
        for owner in DESCRIPTIONS.values():
            if name in owner.settings and name not in allowed:
                raise InputError(f"{name} is a setting of {owner.title}, and the trainer_type is {trainer_type}")


def format_shapes(shapes: Iterable[Shape]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """Parse observation shapes: '3x64x84, 8' is an image and a vector."""
    try:
        parts = text.lower().replace("+", ",").split(",")
        return tuple(tuple(int(size) for size in part.split("x")) for part in parts if part.strip())
    except ValueError:
        raise InputError(f"{text!r} is not a list of sizes such as '8' or '3x64x84, 8'") from None


def parse_sizes(text: str) -> Shape:
    """Parse a flat list of sizes: '3, 2' is two branches."""
    return tuple(size for shape in parse_shapes(text) for size in shape)


def preset_names() -> list[str]:
    """Return the names of the presets that `load_workload` accepts.

    Returns:
        The names, sorted.

    Example:
        workloads = [sacnb.load_workload(name) for name in sacnb.preset_names()]
    """
    return sorted(file.stem for file in PRESETS.glob("*.yaml"))


def read_preset(name: str, trainer_type: str) -> NamedValues:
    """Return a preset's name, shapes and settings for `trainer_type`. The name is case-insensitive."""
    import yaml  # not at the top, so that `import sacnb` stays quick

    names = preset_names()
    for known in names:
        if known.lower() == str(name).lower():
            preset = yaml.safe_load((PRESETS / f"{known}.yaml").read_bytes())
            return {"name": known, **preset["shapes"], **preset.get(trainer_type, {})}
    hint = " (give a file as config or demo)" if Path(name).suffix else suggestion(name, names)
    raise InputError(f"there is no preset {str(name)!r}{hint}; the presets are {', '.join(names)}")


def as_workload(given: Workload | str) -> Workload:
    """Return a workload unchanged, or the SAC workload of the preset with this name."""
    if isinstance(given, Workload):
        return given
    return Workload.of(**read_preset(given, Workload.trainer_type), source={"preset": given})
