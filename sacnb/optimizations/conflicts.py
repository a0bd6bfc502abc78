"""Why optimizations cannot be combined. It all follows from what each of them declares."""

from collections.abc import Iterable
from itertools import permutations

from sacnb.core.plan import DECIDES, Plan
from sacnb.optimizations.base import CATALOGUE, Optimization


def _includes(entry: Optimization, other: Optimization) -> bool:
    included = (CATALOGUE[token.partition("=")[0]] for token in entry.includes)
    return any(each is other or (isinstance(each, Optimization) and _includes(each, other)) for each in included)


def _strategies_changed(entry: Optimization) -> list[str]:
    """A user's optimization need not declare them: it is tried on the baseline."""
    if entry.is_built_in:
        return [name for name in entry.replaces + entry.uses if name in DECIDES]
    try:
        changed = entry.applied(Plan(), entry.option and entry.option.parse(entry.option.choices[0]))
    except Exception:
        return []  # it raises again where the variant is built, and there the error is that variant's alone
    return [name for name, *_ in changed.differences()]


def _objection(entry: Optimization, other: Optimization) -> str | None:
    if other.name in entry.conflicts:
        return entry.conflicts[other.name]
    if _includes(entry, other):
        return None
    if entry.engine and (ignored := [name for name in _strategies_changed(other) if name not in entry.engine.honours]):
        return f"{entry.name} would not run its choice of {DECIDES[ignored[0]]}"
    for used in other.replaces + other.uses:
        if used in entry.forbids:
            return entry.forbids[used]
    shared = [name for name in entry.replaces if name in other.replaces]
    if shared and not _includes(other, entry):
        return f"both decide {DECIDES.get(shared[0], shared[0])}, and only one of them can"
    return None


def conflict(entries: Iterable[Optimization]) -> str | None:
    for entry, other in permutations(entries, 2):
        if why := _objection(entry, other):
            return f"{entry.name} cannot be combined with {other.name}: {why}"
    return None
