"""What one setting may be, and where a config has it."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from sacnb.errors import InputError

LARGEST = 1e30  # float32 holds it


@dataclass(frozen=True)
class Setting:
    kind: type  # int, float, bool or str
    low: float = -LARGEST
    high: float = LARGEST
    choices: tuple[str, ...] = ()  # of a str
    section: str | None = "hyperparameters"  # or "behavior"; None if no config has it
    changes_network: bool = False  # then a checkpoint with another value does not fit

    def checked(self, name: str, value: Any) -> Any:
        """The value as a plain one of its kind, or an error that says what it may be."""
        if self.kind is bool:
            is_allowed, allowed = isinstance(value, bool), "true or false"
        elif self.kind is str:
            is_allowed, allowed = value in self.choices, f"one of {', '.join(self.choices)}"
        else:
            number, noun = (Integral, "a whole number") if self.kind is int else (Real, "a number")
            is_number = isinstance(value, number) and not isinstance(value, bool)
            is_allowed, allowed = (
                is_number and self.low <= value <= self.high,
                f"{noun} from {self.low:g} to {self.high:g}",
            )
        if not is_allowed:
            raise InputError(f"{name} must be {allowed}, not {value!r}")
        return self.kind(value)


SCHEDULE = Setting(str, choices=("constant", "linear"))
