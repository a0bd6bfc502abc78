"""The sizes and settings of one behaviour's update."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import psutil

from sacnb.errors import InputError
from sacnb.files import MEGABYTE
from sacnb.text import suggestion

Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # of one row of each column
Columns = dict[str, np.ndarray]  # one array per field of a batch, one row per step

SMALLEST_IMAGE_SIDE = {"simple": 20, "nature_cnn": 36, "resnet": 15, "match3": 5, "fully_connected": 1}
LARGEST_IMAGE_SIDE = 4096
ATTENTION_WIDTH = 128
REWARD_SIGNALS = ("extrinsic", "gail", "curiosity", "rnd")
CHOICES = {
    "vis_encode_type": tuple(SMALLEST_IMAGE_SIDE),
    "goal_conditioning_type": ("hyper", "none"),
    **dict.fromkeys(["learning_rate_schedule", "beta_schedule", "epsilon_schedule"], ("constant", "linear")),
    "trainer_type": ("sac", "ppo"),
}
OWN_SETTINGS = {  # those that only one algorithm has
    "sac": {"tau", "init_entcoef", "buffer_init_steps", "steps_per_update"},
    "ppo": {
        "beta",
        "epsilon",
        "lambd",
        "num_epoch",
        "shared_critic",
        "beta_schedule",
        "epsilon_schedule",
        "time_horizon",
        "value_clip",
    },
}
PPO_DEFAULTS: dict[str, Any] = {
    "trainer_type": "ppo",
    "batch_size": 1024,
    "buffer_size": 10_240,
    "learning_rate_schedule": "linear",
}
WHOLE_RANGES = {
    "continuous": (0, 10**5),
    "batch_size": (1, 10**7),
    "hidden_units": (1, 10**5),
    "num_layers": (1, 100),
    "memory_size": (0, 10**5),
    "sequence_length": (1, 10**5),
    "buffer_size": (1, 10**12),
    "buffer_init_steps": (0, 10**15),
    "max_steps": (1, 10**30),
    "replay_size": (0, 10**10),
    "num_epoch": (1, 10**4),
    "time_horizon": (1, 10**15),
}
REAL_RANGES = {
    "learning_rate": (0.0, 10.0),
    "tau": (0.0, 1.0),
    "init_entcoef": (0.0, 1e6),
    "steps_per_update": (1e-6, 1e12),
    "beta": (0.0, 1e6),
    "epsilon": (0.0, 1e6),
    "lambd": (0.0, 1.0),
}
NETWORK_SETTINGS = {
    "hidden_units",
    "num_layers",
    "memory_size",
    "normalize",
    "vis_encode_type",
    "goal_conditioning_type",
    "trainer_type",
    "shared_critic",
}
UNFIT_CHECKPOINT = "The checkpoint is left out, because the network was changed."
DEFAULT_REPLAY_ROWS = 10_000
DEFAULT_REPLAY_BYTES = 128 * MEGABYTE
DEFAULT_ROLLOUT_BYTES = 512 * MEGABYTE


def _check(name: str, value: Any, low: float, high: float, kind: type = Integral) -> Any:
    """The value as a plain int or float, if it lies in the range."""
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        number = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{name} must be {number} from {low:g} to {high:g}, not {value!r}")
    return int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]


def _sizes(name: str, values: Any, low: int) -> Shape:
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return tuple(_check(name, size, low, 10**8) for size in listed)


@dataclass(frozen=True)
class RewardSignal:
    name: str = "extrinsic"
    gamma: float = 0.99
    strength: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in REWARD_SIGNALS:
            raise InputError(f"unknown reward signal {self.name!r}{suggestion(self.name, REWARD_SIGNALS)}")
        _check(f"gamma of {self.name}", self.gamma, 0, 1, Real)
        _check(f"strength of {self.name}", self.strength, -1e9, 1e9, Real)

    @property
    def ends_with_episode(self) -> bool:
        """Curiosity and RND bootstrap across an episode's end."""
        return self.name in ("extrinsic", "gail")


@dataclass(frozen=True)
class Workload:
    """Field names and defaults are ML-Agents' own wherever it has them; where SAC's and PPO's differ, SAC's."""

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
    source: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # load_workload's arguments
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)
    trainer_type: str = "sac"
    beta: float = 5e-3
    epsilon: float = 0.2
    lambd: float = 0.95
    num_epoch: int = 3
    shared_critic: bool = False
    beta_schedule: str = "linear"
    epsilon_schedule: str = "linear"
    time_horizon: int = 64
    value_clip: bool = False  # whether PPO's acts: not in ML-Agents 1.1.0, but on its develop branch

    def __post_init__(self) -> None:
        listed = self.observations if isinstance(self.observations, list | tuple) else [self.observations]
        checked: dict[str, Any] = {
            "observations": tuple(_sizes("an observation's size", shape, 0) for shape in listed),
            "branches": _sizes("a branch's size", self.branches, 1),
            "goals": _sizes("a goal's index", self.goals, 0),
            "reward_signals": tuple(RewardSignal(**s) if isinstance(s, dict) else s for s in self.reward_signals),
            **{name: _check(name, getattr(self, name), *span) for name, span in WHOLE_RANGES.items()},
            **{name: _check(name, getattr(self, name), *span, Real) for name, span in REAL_RANGES.items()},
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        self._check_settings()
        self._check_observations()
        if self.estimated_bytes > (installed := psutil.virtual_memory().total):
            raise InputError(
                f"these sizes need about {self.estimated_bytes / 2**30:,.0f} GB, "
                f"and this machine has {installed / 2**30:,.0f} GB of memory"
            )

    def _check_settings(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name in ("normalize", "shared_critic", "value_clip"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {value!r}")
        if not self.continuous and not self.branches:
            raise InputError("there are no actions: give a continuous size or discrete branches")
        if not self.reward_signals:
            raise InputError("reward_signals is empty: training needs at least one")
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
    def is_on_policy(self) -> bool:
        """It learns from each buffer of rollouts for a few epochs, and not from a replay buffer."""
        return self.trainer_type == "ppo"

    @property
    def steps_per_sequence(self) -> int:
        return self.sequence_length if self.memory_size else 1

    @property
    def rows(self) -> int:
        """Rows in a batch: whole sequences only."""
        return self.batch_size - self.batch_size % self.steps_per_sequence

    @property
    def has_images(self) -> bool:
        return any(len(shape) == 3 for shape in self.observations)

    @property
    def has_entities(self) -> bool:
        return any(len(shape) == 2 for shape in self.observations)

    @property
    def has_hypernetwork(self) -> bool:
        return self.goal_conditioning_type == "hyper" and any(self.encoded_size(index) for index in self.goals)

    def encoded_size(self, index: int) -> int:
        """The width of one observation after its own encoder. Entities go to attention instead."""
        shape = self.observations[index]
        return {1: shape[0], 2: 0, 3: self.hidden_units}[len(shape)]

    @property
    def row_bytes(self) -> int:
        observed = sum(map(math.prod, self.observations))
        sizes = observed + self.continuous + sum(self.branches) + (self.continuous if self.is_on_policy else observed)
        return 4 * (sizes + 2 * self.memory_size + len(self.reward_signals) + 2)

    @property
    def replay_rows(self) -> int:
        """How many rows the replay buffer holds while timing. For an epoch of PPO, a recording is repeated."""
        if self.is_on_policy:
            return self.replay_size or max(self.rows, min(self.buffer_size, DEFAULT_ROLLOUT_BYTES // self.row_bytes))
        recorded = sum(len(episode["dones"]) for episode in self.episodes)
        synthetic = max(self.rows, min(DEFAULT_REPLAY_ROWS, self.buffer_size, DEFAULT_REPLAY_BYTES // self.row_bytes))
        return self.replay_size or recorded or synthetic

    @property
    def replay_capacity(self) -> int:
        """Room for those rows and for the padding after each recorded episode."""
        recorded = sum(len(episode["dones"]) for episode in self.episodes)
        repeats = math.ceil(self.replay_rows / recorded) if recorded else 0
        return self.replay_rows + repeats * len(self.episodes) * (self.steps_per_sequence - 1)

    @property
    def estimated_bytes(self) -> int:
        """A rough figure for one learner with its replay buffer, to refuse sizes that cannot fit."""
        width = self.hidden_units
        inputs = sum(map(self.encoded_size, range(len(self.observations)))) + self.continuous
        outputs = 2 * self.continuous + sum(self.branches)
        weights = width * (inputs + self.num_layers * width + outputs) + 2 * self.memory_size * (
            width + self.memory_size
        )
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
            weights, activations = weights + generated * width, activations + generated
        # A trained network has a gradient and two Adam moments. PPO has two; SAC has four, and a target.
        copies, passes = (8, 2) if self.is_on_policy else (17, 5)
        return 4 * (copies * weights + passes * self.rows * activations) + self.row_bytes * (
            self.replay_rows + self.rows
        )

    def resized(self, **changes: Any) -> "Workload":
        """A copy with other sizes or settings, such as `batch_size=512`."""
        check_names(changes, changes.get("trainer_type", self.trainer_type))
        changed, before = replace(self, **changes), self.settings()
        differing = {name: value for name, value in changed.settings().items() if value != before.get(name)}
        if self.value_clip and changes.get("value_clip") is False:
            differing["value_clip"] = False
        if self.episodes and differing.keys() & {"observations", "continuous", "branches"}:
            raise InputError("the recording fixes the observations and actions: drop the demo to change them")
        source, notes = self.source | differing, self.notes
        if changed.trainer_type != self.trainer_type:  # the files would give the other algorithm other settings
            kept = {name: value for name, value in source.items() if name not in SETTINGS}
            source = kept | changed.settings() | {"trainer_type": changed.trainer_type}
        if differing.keys() & NETWORK_SETTINGS and source.pop("checkpoint", None):
            notes += (UNFIT_CHECKPOINT,)
        return replace(changed, source=source, notes=notes)

    def settings(self) -> dict[str, Any]:
        """Everything but the recorded data and the other algorithm's settings, as plain values."""
        unused = OWN_SETTINGS["sac"] if self.is_on_policy else {"trainer_type", *OWN_SETTINGS["ppo"]}
        plain = {name: getattr(self, name) for name in SETTINGS if name not in unused}
        if not self.value_clip:  # saved sweeps are known by their settings, and the earliest lack this one
            plain.pop("value_clip", None)
        return {**plain, "reward_signals": [asdict(signal) for signal in self.reward_signals]}

    def __str__(self) -> str:
        actions = [f"{self.continuous} continuous"] * bool(self.continuous)
        actions += [f"branches {'+'.join(map(str, self.branches))}"] * bool(self.branches)
        title = f"{self.name} with PPO" if self.is_on_policy else self.name
        memory = f", memory {self.memory_size}" if self.memory_size else ""
        return (
            f"{title}: observations {format_shapes(self.observations)}; actions {' and '.join(actions)}; "
            f"batch {self.batch_size}; network {self.num_layers}x{self.hidden_units}{memory}"
        )


SETTINGS = tuple(entry.name for entry in fields(Workload) if entry.compare)


def check_names(settings: Iterable[str], trainer_type: object) -> None:
    for name in settings:
        if name not in SETTINGS:
            raise InputError(f"a workload has no setting {name!r}{suggestion(name, SETTINGS)}")
        for owner, own in OWN_SETTINGS.items():
            if name in own and owner != trainer_type:
                raise InputError(f"{name} is a setting of {owner.upper()}, and the trainer_type is {trainer_type}")


def format_shapes(shapes: Iterable[Shape]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """'3x64x84, 8' is an image and a vector."""
    try:
        parts = text.lower().replace("+", ",").split(",")
        return tuple(tuple(int(size) for size in part.split("x")) for part in parts if part.strip())
    except ValueError:
        raise InputError(f"{text!r} is not a list of sizes such as '8' or '3x64x84, 8'") from None


def parse_sizes(text: str) -> Shape:
    """'3, 2' is two branches."""
    return tuple(size for shape in parse_shapes(text) for size in shape)
