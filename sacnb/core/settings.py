"""The types and bounds of settings: those that all algorithms have, and the means to declare an algorithm's own."""

from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypeVar

from .aliases import Names
from .errors import InputError

LARGEST = 1e30  # fits in float32
SMALLEST_IMAGE_SIDE = {"simple": 20, "nature_cnn": 36, "resnet": 15, "match3": 5, "fully_connected": 1}
SCHEDULES = ("constant", "linear")
ATTENTION_WIDTH = 128

Own = TypeVar("Own", bound="OwnSettings")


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
    "learning_rate_schedule": Setting(str, choices=SCHEDULES),
    "buffer_size": Setting(int, 0),
    "max_steps": Setting(int, 0),
    "replay_size": Setting(int, 0, 10**10),
}


def declared(default: Any, **bounds: Any) -> Any:
    """Return a field of `OwnSettings`. Its type is the default's, and `bounds` are the other fields of `Setting`."""
    return field(default=default, metadata={"setting": Setting(type(default), **bounds)})


@dataclass
class OwnSettings:
    """The base class for the settings that only one algorithm has, with their types, defaults and bounds."""

    @classmethod
    def of(cls: type[Own], workload: Any) -> Own:
        values = workload.more_settings
        return cls(*[values[name] for name in cls.__dataclass_fields__])

    @classmethod
    def bounds(cls) -> dict[str, Setting]:
        return {entry.name: entry.metadata["setting"] for entry in fields(cls)}
