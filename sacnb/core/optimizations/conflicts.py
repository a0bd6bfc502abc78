"""Detection of optimizations that cannot be combined.

Built-in optimizations declare the strategies that they touch. A user's optimization need not: it is applied to a plan,
and the two plans are compared.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import permutations
from types import CodeType, FunctionType
from typing import Any

from ..plan import DECIDES, Plan
from .catalogue import CATALOGUE, Chosen, Optimization, optimizations_in

SEARCH_DEPTH = 4  # through closures, partials and attributes


def _includes(entry: Optimization, other: Optimization) -> bool:
    """Return whether `entry` includes `other`, directly or indirectly."""
    return any(part is other or _includes(part, other) for part in optimizations_in(entry.includes))


def _applied(entry: Optimization, plan: Plan, chosen: Chosen) -> Plan:
    """Return the plan with `entry` applied, or the unchanged plan if that raises."""
    try:
        return entry.applied(plan, chosen[entry.name])
    except Exception:  # raised again when the variant is built, where only that variant fails
        return plan


def _touched(entry: Optimization, chosen: Chosen) -> list[str]:
    """Return the strategies that `entry` declares and, for a user's optimization, those that it changes."""
    found = [] if entry.is_built_in else _applied(entry, Plan(), chosen).changes_from(Plan())
    return [*entry.replaces, *entry.uses, *found]


def _builds_on(strategy: Any, plan: Plan, name: str, depth: int = SEARCH_DEPTH) -> bool:
    """Return whether a new strategy refers to the one that `plan` has under this name, as a wrapper does."""
    earlier = getattr(plan, name)
    if isinstance(earlier, tuple):
        return all(edit in strategy for edit in earlier)
    if strategy is earlier or not depth:
        return strategy is earlier
    referents = list(getattr(strategy, "__dict__", {}).values())
    if isinstance(strategy, partial):
        referents += [strategy.func, *strategy.args, *strategy.keywords.values()]
    elif isinstance(strategy, FunctionType):
        referents += [*(strategy.__defaults__ or ()), *(strategy.__kwdefaults__ or {}).values()]
        with suppress(ValueError):  # an empty cell
            referents += [cell.cell_contents for cell in strategy.__closure__ or ()]
        if any(value is plan for value in referents) and name in names_in(strategy.__code__):
            return True
    return any(_builds_on(value, plan, name, depth - 1) for value in referents if callable(value))


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that a function and its inner functions use."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for function in inner for name in names_in(function))]


def _overwritten(entry: Optimization, later: Optimization, chosen: Chosen) -> list[str]:
    """Return the strategies of `entry` that a user's optimization would throw away."""
    order = list(CATALOGUE)
    if later.is_built_in or order.index(later.name) < order.index(entry.name):
        return []
    before = _applied(entry, Plan(), chosen)
    after = _applied(later, before, chosen)
    at_stake = {*before.changes_from(Plan()), *entry.replaces} - set(later.uses)
    changed = (name for name in after.changes_from(before) if name in at_stake)
    return [name for name in changed if not _builds_on(getattr(after, name), before, name)]


def _objection(entry: Optimization, other: Optimization, chosen: Chosen, unused: Collection[str]) -> str | None:
    """Return why `entry` rules out `other`, or None. The test is not symmetric."""
    if _includes(entry, other):
        return None
    for name in _touched(other, chosen):
        is_harmless = name in unused and not other.is_built_in
        if entry.engine and name in DECIDES and name not in entry.engine.honours and not is_harmless:
            return f"{entry.name} replaces the strategy {name} ({DECIDES[name]}), so changing it has no effect"
        if name in entry.forbids:
            return entry.forbids[name]
    if _includes(other, entry):
        return None
    if shared := [name for name in entry.replaces if name in other.replaces] or _overwritten(entry, other, chosen):
        return f"both decide {DECIDES.get(shared[0], shared[0])}, and only one of them can"
    return None


def conflict(chosen: Chosen, unused: Collection[str]) -> str | None:
    """Return why two of the chosen optimizations exclude each other, or None.

    `unused` names the strategies that the update never calls.
    """
    for entry, other in permutations(optimizations_in(reversed(chosen)), 2):
        if why := _objection(entry, other, chosen, unused):
            return f"{entry.name} cannot be combined with {other.name}: {why}"
    return None
