"""The catalogue of optimizations: its entry types, the `optimization` decorator, and the import of users' files."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle

from sacnb.core.aliases import NamedValues, Names
from sacnb.core.description import Work
from sacnb.core.errors import InputError, RefusedError, describe
from sacnb.core.files import PathLike, prefix_errors, read_limited, user_path
from sacnb.core.plan import DECIDES, Engine, Plan
from sacnb.core.text import suggestion
from sacnb.core.threads import available_cores
from sacnb.core.workload import Workload

Transform = Callable[..., Plan]  # takes the plan, and the option's value if there is one
Chosen = NamedValues  # each optimization's name, and its option's value or None
THREADS = "Python threads"
FORKS = "TorchScript forks"
# Optimizations are applied and listed by family in this order, and within a family as they were defined.
FAMILIES = ("Settings", "Less work", "Images", "Graphs", "Threads", "Changes the maths", "Fused", "Recipe")
MAX_MEGABYTES = 10
_PREFIX = "sacnb_import_"


@dataclass(frozen=True)
class Option:
    """The value after `=`, as in `threads=2`. An optimization whose option has no default is a setting."""

    hint: str
    parse: Callable[[str], Any]  # raises ValueError
    choices: Names  # what a menu offers
    default: str | None = None
    labels: Names = ()  # a menu's words for the choices; such a menu starts at its first choice

    @classmethod
    def one_of(cls, *choices: str, default: str | None = None, labels: Names = ()) -> "Option":
        """Return an option for one of these words. `index` raises the ValueError for any other."""
        return cls("|".join(choices), lambda text: choices[choices.index(text)], choices, default, labels)

    @classmethod
    def count(cls, default: str | None = None) -> "Option":
        """Return an option for a whole number from 1 to 256."""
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
    exact: bool = True  # False if it changes the numbers on purpose
    typical_setup_seconds: float = 0  # lets a search that is short of time skip a slow setup
    includes: Names = ()  # entries enabled with this one, unless they are idle
    idle: Callable[[Workload], str | None] = lambda workload: None  # why it would change nothing in this update
    unavailable: Callable[[], str | None] = lambda: None  # why it cannot run on this machine
    unsuited: Callable[[Workload, Chosen], str | None] = lambda workload, chosen: None  # why not in this variant
    limitation: Callable[[], str | None] = lambda: None  # why some of its uses cannot run on this machine

    @property
    def is_setting(self) -> bool:
        return self.option is not None and self.option.default is None

    @property
    def is_built_in(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Optimization(Entry):
    """An entry that maps one plan to another. Its declared fields determine what it can be combined with."""

    apply: Transform
    replaces: Names = ()  # strategies that no other entry may replace, unless one includes the other
    uses: Names = ()  # strategies that it builds on, and THREADS or FORKS
    forbids: Mapping[str, str] = field(default_factory=dict)  # what no other entry may replace or use, and why
    engine: Engine | None = None  # if set, other entries may touch only `engine.honours`
    by_value: Mapping[str, NamedValues] = field(default_factory=dict)  # the fields that differ for an option's value

    @property
    def is_built_in(self) -> bool:
        return (getattr(self.apply, "__module__", None) or "").startswith("sacnb.")

    def for_value(self, value: Any) -> "Optimization":
        """Return this entry with the declarations that hold for a value of its option."""
        return replace(self, **self.by_value[value]) if self.by_value and value in self.by_value else self

    def applied(self, plan: Plan, value: Any) -> Plan:
        """Return the plan with this optimization and its engine applied; raise if `apply` returns no plan."""
        changed = self.apply(plan, value) if self.option else self.apply(plan)
        if not isinstance(changed, Plan):
            raise RefusedError(f"{self.name} must return a plan, as `plan.replace(...)` does")
        return changed.replace(engine=self.engine or changed.engine, exact=self.exact and changed.exact)


@dataclass(frozen=True, kw_only=True)
class Recipe(Entry):
    """An entry that expands to other optimizations.

    Each candidate is taken unless it cannot run, or conflicts with an earlier choice. `candidates` yields names and
    values in order of preference. The choices that it is given grow with each candidate that is taken.
    """

    candidates: Callable[[Workload, Chosen], Iterable[tuple[str, Any]]]


CATALOGUE: dict[str, Entry] = {}  # optimizations apply in this order


def _place(entry: Entry) -> int:
    return FAMILIES.index(entry.family) if entry.is_built_in and entry.family in FAMILIES else len(FAMILIES)


def add_entry(entry: Entry) -> None:
    """Put an entry in the catalogue, at its family's place. One that is defined again keeps its place."""
    CATALOGUE[entry.name] = entry
    if entry.is_built_in:  # a user's comes last as it is
        for name in sorted(CATALOGUE, key=lambda name: _place(CATALOGUE[name])):
            CATALOGUE[name] = CATALOGUE.pop(name)


def name_of(optimization: Transform | str) -> str:
    """Return the catalogue name of a decorated function. A string is returned unchanged."""
    if isinstance(optimization, str):
        return optimization
    for name, entry in CATALOGUE.items():
        if getattr(entry, "apply", None) is optimization:
            return name
    raise RefusedError(f"{optimization!r} is not an optimization: decorate it with @sacnb.optimization")


def unless(needed: Callable[[Work], bool], lack: str) -> Callable[[Workload], str | None]:
    """Return an `idle` function that gives the reason "<algorithm> <lack>" unless `needed(work)` is true."""

    def reason(workload: Workload) -> str | None:
        return None if needed(workload.work) else f"{workload.algorithm.title} {lack}"

    return reason


def optimizations_in(parts: Iterable[str]) -> list[Optimization]:
    """Return the optimizations that the parts name. Recipes, and parts that are not in the catalogue, are skipped."""
    entries = ((CATALOGUE.get(name), value) for name, _, value in (part.partition("=") for part in parts))
    return [entry.for_value(value) for entry, value in entries if isinstance(entry, Optimization)]


def strategies_touched(parts: Iterable[str]) -> set[str]:
    """Return everything that a variant's parts replace or use. Parts that are not in the catalogue are ignored."""
    return {used for entry in optimizations_in(parts) for used in entry.replaces + entry.uses}


def _require_known(names: Iterable[str], known: Iterable[str], keyword: str) -> None:
    for name in names:
        if name not in known:
            raise RefusedError(f"{name!r} is not valid in {keyword}{suggestion(name, known)}; use {', '.join(known)}")


def _as_tuple(names: Any) -> tuple:
    return (names,) if isinstance(names, str) or callable(names) else tuple(names)


def optimization(summary: Any = "", *, name: str | None = None, **details: Any) -> Any:
    """Register a function from `Plan` to `Plan` as an optimization that variants can name.

    Use it as a decorator, with or without arguments.

    Args:
        summary: What the optimization does. The default is the first line of the function's docstring.
        name: The name to use in variants. The default is the function's name.
        details: Other fields of `Optimization`, such as `replaces`, `uses` and `includes`. With `exact=False`, the
            optimization changes the numbers on purpose: it is timed and can train, but is never called verified.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Example:
        @sacnb.optimization("Blend each target tensor with one lerp.")
        def my_soft_update(plan):
            def blend(targets, sources, tau):
                for target, source in zip(targets, sources):
                    target.lerp_(source, tau)

            return plan.replace(soft_update=blend)
    """
    if callable(summary):  # the decorator was used without brackets
        return optimization(name=name, **details)(summary)
    _require_known(details, Optimization.__dataclass_fields__, "sacnb.optimization(...)")
    if not isinstance(details.get("exact", True), bool):
        raise RefusedError(f"exact must be True or False, not {details['exact']!r}")
    details["includes"] = tuple(map(name_of, _as_tuple(details.get("includes", ()))))
    _require_known([token.partition("=")[0] for token in details["includes"]], CATALOGUE, "includes=")
    for keyword in ("replaces", "uses"):
        details[keyword] = _as_tuple(details.get(keyword, ()))
    for keyword in ("replaces", "uses", "forbids"):
        _require_known(details.get(keyword, ()), [*DECIDES, THREADS, FORKS], f"{keyword}=")

    def register(apply: Transform) -> Transform:
        text = summary or (inspect.getdoc(apply) or "Your own optimization.").splitlines()[0]
        entry = Optimization(name=name or apply.__name__, summary=text, apply=apply, **details)
        if not entry.name.isidentifier() or entry.name == "baseline":
            raise RefusedError(f"{entry.name!r} cannot name an optimization: use letters, digits and underscores")
        if entry.name in CATALOGUE and CATALOGUE[entry.name].is_built_in and not entry.is_built_in:
            raise RefusedError(f"{entry.name!r} is a built-in optimization: choose another name")
        add_entry(entry)
        return apply

    return register


def register_entries(entries: Iterable[Optimization]) -> None:
    """Add another process's optimizations to this catalogue, in their order."""
    for entry in entries:
        CATALOGUE.pop(entry.name, None)
        CATALOGUE[entry.name] = entry


def _run_as_module(file: Path, name: str) -> None:
    """Run a user's file as the module `name`; raise `InputError`, with the line number, if it fails."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # so that it can import the files beside it, in workers too
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"it failed: {describe(error)}") from None
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by this name


def run_imports(paths: Iterable[PathLike]) -> None:
    """Run each Python file once per process, so that its optimizations join the catalogue."""
    for path in paths:
        with prefix_errors(path):
            file = user_path(path).resolve()
            if file.suffix.lower() != ".py":
                raise InputError("only a .py file can be imported: copy the code of your optimization into one")
            read_limited(path, MAX_MEGABYTES)  # only for its checks of the file
            name = _PREFIX + hashlib.sha256(bytes(file)).hexdigest()[:12]
            if name not in sys.modules:
                _run_as_module(file, name)


def imported_file(function: object) -> str | None:
    """Return the file from which `run_imports` loaded this function, or None."""
    name = getattr(function, "__module__", None) or ""
    return getattr(sys.modules.get(name), "__file__", None) if name.startswith(_PREFIX) else None
