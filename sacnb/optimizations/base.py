"""What an optimization is, and the catalogue that holds them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sacnb.core.plan import Plan, available_cores
from sacnb.errors import RefusedError
from sacnb.workloads.workload import Workload

Transform = TypeVar("Transform", bound=Callable[..., Plan])


@dataclass(frozen=True)
class Option:
    """The value after `=`, as in `threads=2`. Without a default, the optimization is a setting and needs one."""

    hint: str
    parse: Callable[[str], Any]  # raises ValueError
    choices: tuple[str, ...]  # what a menu offers
    default: str | None = None

    @classmethod
    def one_of(cls, *choices: str, default: str | None = None) -> "Option":
        return cls("|".join(choices), lambda text: choices[choices.index(text)], choices, default)

    @classmethod
    def count(cls, default: str | None = None) -> "Option":
        allowed = range(1, 257)
        choices = tuple(map(str, allowed[: max(4, available_cores())]))
        return cls("1..256", lambda text: allowed[allowed.index(int(text))], choices, default)


@dataclass(frozen=True)
class Optimization:
    name: str
    summary: str
    apply: Callable[..., Plan]  # takes the plan, and the option's value if there is one
    family: str = "Your own"
    option: Option | None = None
    typical_setup_seconds: float = 0  # if it is long, a search with little time skips it unseen
    includes: tuple[str, ...] = ()  # switched on with it
    conflicts: Mapping[str, str] = field(default_factory=dict)  # the other's name, and why
    unavailable: Callable[[], str | None] = lambda: None  # why it cannot run on this machine
    limitation: Callable[[], str | None] = lambda: None  # why only some of its uses can
    unsuited: Callable[[Workload, Mapping[str, Any]], str | None] = lambda workload, chosen: None  # or in this variant

    @property
    def is_setting(self) -> bool:
        return self.option is not None and self.option.default is None

    @property
    def is_built_in(self) -> bool:
        return (getattr(self.apply, "__module__", None) or "").startswith("sacnb.")


CATALOGUE: dict[str, Optimization] = {}  # optimizations apply in this order


def optimization(summary: str, *, name: str | None = None, **details: Any) -> Callable[[Transform], Transform]:
    """Add a function from plan to plan to the catalogue. `details` are the other fields of `Optimization`."""

    def register(apply: Transform) -> Transform:
        entry = Optimization(name or apply.__name__, summary, apply, **details)
        if not entry.name.isidentifier() or entry.name == "baseline":
            raise RefusedError(f"{entry.name!r} cannot name an optimization: use letters, digits and underscores")
        if entry.name in CATALOGUE and CATALOGUE[entry.name].is_built_in and not entry.is_built_in:
            raise RefusedError(f"{entry.name!r} is a built-in optimization: choose another name")
        CATALOGUE[entry.name] = entry
        return apply

    return register
