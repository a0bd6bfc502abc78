"""Detection of optimizations that cannot be combined.

Built-in optimizations declare the strategies that they touch. A user's optimization need not: it is applied to a plan,
and the two plans are compared. If it changes another one's strategy, a short run shows whether it still calls that.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import permutations
from typing import Any, NoReturn

from sacnb.core.learner import Learner
from sacnb.core.plan import DECIDES, Plan, unused_strategies
from sacnb.core.threads import threads_restored
from sacnb.core.workload import Workload

from .catalogue import CATALOGUE, Chosen, Optimization, optimizations_in

PROBE_UPDATES = 3


def _includes(entry: Optimization, other: Optimization) -> bool:
    """Return whether `entry` includes `other`, directly or indirectly."""
    return any(part.name == other.name or _includes(part, other) for part in optimizations_in(entry.includes))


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


class _Called(BaseException):
    """The signal that ends a probe. It is no `Exception`, so that a user's code does not catch it."""


@lru_cache(maxsize=256)
def _calls_earlier(apply: Callable, arguments: tuple, name: str, workload: Workload | None) -> bool:
    """Return whether the strategy that `apply` sets under this name calls the one that it replaces.

    The answer is also true if it cannot be known yet: without a workload, or if the user's code raises.
    """

    def earlier(*given: Any, **keywords: Any) -> NoReturn:
        raise _Called

    probe = weakref.ref(earlier)
    try:
        plan = apply(Plan().replace("", **{name: earlier}), *arguments)
        del earlier
        if probe() is None:  # nothing refers to it, so the user's code need not run
            return False
        if workload is None:
            return True
        with threads_restored():
            learner = Learner(replace(workload, replay_size=workload.rows, episodes=()), plan, 0, workload.rows)
            learner.fill_replay(0)
            learner.step(PROBE_UPDATES)
            learner.act([values.cpu().numpy() for values in learner.sample().obs])
    except (_Called, Exception):  # an error is raised again when the variant is built, where only that variant fails
        return True
    return False


def _builds_on(later: Optimization, chosen: Chosen, name: str, before: Plan, workload: Workload | None) -> bool:
    """Return whether a user's optimization keeps the strategy of this name at work, as a wrapper does."""
    earlier = getattr(before, name)
    if isinstance(earlier, tuple):
        return all(edit in getattr(_applied(later, before, chosen), name) for edit in earlier)
    arguments = (chosen[later.name],) if later.option else ()
    return callable(earlier) and _calls_earlier(later.apply, arguments, name, workload)


def _overwritten(entry: Optimization, later: Optimization, chosen: Chosen, workload: Workload | None) -> list[str]:
    """Return the strategies of `entry` that a user's optimization would throw away."""
    order = list(CATALOGUE)
    if later.is_built_in or order.index(later.name) < order.index(entry.name):
        return []
    before = _applied(entry, Plan(), chosen)
    after = _applied(later, before, chosen)
    at_stake = {*before.changes_from(Plan()), *entry.replaces} - set(later.uses)
    unused = unused_strategies(workload) if workload else ()
    changed = (name for name in after.changes_from(before) if name in at_stake and name not in unused)
    return [name for name in changed if not _builds_on(later, chosen, name, before, workload)]


def _objection(entry: Optimization, other: Optimization, chosen: Chosen, workload: Workload | None) -> str | None:
    """Return why `entry` rules out `other`, or None. The test is not symmetric."""
    if _includes(entry, other):
        return None
    unused = unused_strategies(workload) if workload else ("soft_update",)
    for name in _touched(other, chosen):
        is_harmless = name in unused and not other.is_built_in
        if entry.engine and name in DECIDES and name not in entry.engine.honours and not is_harmless:
            return f"{entry.name} replaces the strategy {name} ({DECIDES[name]}), so changing it has no effect"
        if name in entry.forbids:
            return entry.forbids[name]
    if _includes(other, entry):
        return None
    declared = [name for name in entry.replaces if name in other.replaces]
    if shared := declared or _overwritten(entry, other, chosen, workload):
        return f"both decide {DECIDES.get(shared[0], shared[0])}, and only one of them can"
    return None


def conflict(chosen: Chosen, workload: Workload | None) -> str | None:
    """Return why two of the chosen optimizations exclude each other, or None.

    Without a workload, only a conflict that holds for every workload counts.
    """
    entries = [entry.for_value(chosen[entry.name]) for entry in optimizations_in(reversed(chosen))]
    for entry, other in permutations(entries, 2):
        if why := _objection(entry, other, chosen, workload):
            return f"{entry.name} cannot be combined with {other.name}: {why}"
    return None
