"""What an optimization is, and the catalogue that holds them all.

Users' own optimizations, from a Python file.
"""

import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ..errors import InputError, RefusedError, describe
from ..files import PathLike, prefix_errors, read_limited, user_path
from ..plan import DECIDES, Engine, Plan
from ..text import suggestion
from ..threads import available_cores
from ..workload import Work, Workload

Transform = Callable[[Plan], Plan] | Callable[[Plan, Any], Plan]
Function = TypeVar("Function", bound=Transform)
Chosen = dict[str, Any]  # each optimization's name, and its option's value or None
THREADS = "Python threads"
FORKS = "TorchScript forks"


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


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Anything that can be named in a variant."""

    name: str
    summary: str
    family: str = "Your own"
    option: Option | None = None
    typical_setup_seconds: float = 0  # if it is long, a search with little time skips it unseen
    includes: tuple[str, ...] = ()  # switched on with it, unless they are idle
    idle: Callable[[Workload], str | None] = lambda workload: None  # why it would change nothing in this update
    unavailable: Callable[[], str | None] = lambda: None  # why it cannot run on this machine
    unsuited: Callable[[Workload, Chosen], str | None] = lambda workload, chosen: None  # why not in this variant
    limitation: Callable[[], str | None] = lambda: None  # why only some of its uses can

    @property
    def is_setting(self) -> bool:
        return self.option is not None and self.option.default is None

    @property
    def is_built_in(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Optimization(Entry):
    """A function from plan to plan. What it may be combined with follows from what it declares."""

    apply: Transform  # takes the plan, and the option's value if there is one
    replaces: tuple[str, ...] = ()  # strategies that it takes over: no other may, unless one includes the other
    uses: tuple[str, ...] = ()  # strategies that it builds on, and THREADS or FORKS
    forbids: Mapping[str, str] = field(default_factory=dict)  # what no other may replace or use, and why
    engine: Engine | None = None  # then every other may touch only what this honours

    @property
    def is_built_in(self) -> bool:
        return (getattr(self.apply, "__module__", None) or "").startswith("sacnb.")

    def applied(self, plan: Plan, value: Any) -> Plan:
        apply: Any = self.apply
        changed = apply(plan, value) if self.option else apply(plan)
        if not isinstance(changed, Plan):
            raise RefusedError(f"{self.name} must return a plan, as `plan.replace(...)` does")
        return changed.replace(engine=self.engine) if self.engine else changed


@dataclass(frozen=True, kw_only=True)
class Recipe(Entry):
    """Stands for other optimizations. Each candidate is taken unless it is refused beside those before it."""

    candidates: Callable[[Workload, Chosen], Chosen]  # in order of preference


CATALOGUE: dict[str, Entry] = {}  # optimizations apply in this order


def name_of(optimization: Transform | str) -> str:
    if isinstance(optimization, str):
        return optimization
    return next(name for name, entry in CATALOGUE.items() if getattr(entry, "apply", None) is optimization)


def unless(needed: Callable[[Work], bool], lack: str) -> Callable[[Workload], str | None]:
    """For `idle`. `lack` is what to say of an algorithm whose update has nothing of what is needed."""

    def reason(workload: Workload) -> str | None:
        return None if needed(workload.algorithm.work(workload)) else f"{workload.algorithm.title} {lack}"

    return reason


def mechanisms(parts: Iterable[str]) -> set[str]:
    """All that the parts of a variant replace or use. A part that is not in the catalogue adds nothing."""
    entries = (CATALOGUE.get(part.partition("=")[0]) for part in parts)
    return {used for entry in entries if isinstance(entry, Optimization) for used in entry.replaces + entry.uses}


def _require_known(names: Iterable[str], known: Iterable[str], keyword: str) -> None:
    for name in names:
        if name not in known:
            raise RefusedError(f"{name!r} is not valid in {keyword}{suggestion(name, known)}; use {', '.join(known)}")


def _as_tuple(names: Any) -> tuple:
    return (names,) if isinstance(names, str) or callable(names) else tuple(names)


def optimization(summary: Any = "", *, name: str | None = None, **details: Any) -> Any:
    """Decorate a function from plan to plan, to add it to the catalogue.

    `summary` says what the optimization does; the default is the function's docstring.
    `details` are the other fields of `Optimization`, such as `replaces`, `uses` and `includes`.
    """
    if callable(summary):  # the decorator was used without brackets
        return optimization(name=name, **details)(summary)
    _require_known(details, Optimization.__dataclass_fields__, "sacnb.optimization(...)")
    details["includes"] = tuple(map(name_of, _as_tuple(details.get("includes", ()))))
    _require_known([token.partition("=")[0] for token in details["includes"]], CATALOGUE, "includes=")
    for keyword in ("replaces", "uses"):
        details[keyword] = _as_tuple(details.get(keyword, ()))
    for keyword in ("replaces", "uses", "forbids"):
        _require_known(details.get(keyword, ()), [*DECIDES, THREADS, FORKS], f"{keyword}=")

    def register(apply: Function) -> Function:
        text = summary or (inspect.getdoc(apply) or "Your own optimization.").splitlines()[0]
        entry = Optimization(name=name or apply.__name__, summary=text, apply=apply, **details)
        if not entry.name.isidentifier() or entry.name == "baseline":
            raise RefusedError(f"{entry.name!r} cannot name an optimization: use letters, digits and underscores")
        if entry.name in CATALOGUE and CATALOGUE[entry.name].is_built_in and not entry.is_built_in:
            raise RefusedError(f"{entry.name!r} is a built-in optimization: choose another name")
        CATALOGUE[entry.name] = entry
        return apply

    return register


def adopt(entries: Iterable[Optimization]) -> None:
    """Add another process's optimizations to this catalogue, in their order."""
    for entry in entries:
        CATALOGUE.pop(entry.name, None)
        CATALOGUE[entry.name] = entry


MAX_MEGABYTES = 10
_PREFIX = "sacnb_import_"


def _run_as_module(file: Path, name: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # so that it can import the files beside it, in workers too
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f" in line {lines[-1]}" if lines else ""
        raise InputError(f"it failed{place}: {describe(error)}") from None
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by this name


def run_imports(paths: Iterable[PathLike]) -> None:
    """Each file runs once in a process, and adds what it defines to the catalogue."""
    for path in paths:
        with prefix_errors(path):
            file = user_path(path).resolve()
            if file.suffix.lower() != ".py":
                raise InputError("only a .py file can be imported: copy the code of your optimization into one")
            read_limited(path, MAX_MEGABYTES)
            name = _PREFIX + hashlib.sha256(bytes(file)).hexdigest()[:12]
            if name not in sys.modules:
                _run_as_module(file, name)


def imported_file(function: object) -> str | None:
    """The file that `run_imports` got this function from."""
    name = getattr(function, "__module__", None) or ""
    return getattr(sys.modules.get(name), "__file__", None) if name.startswith(_PREFIX) else None
