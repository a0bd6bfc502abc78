"""From the names of a variant to its plan and its learner, or to the reason why it cannot run."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ..errors import InputError, RefusedError, SacnbWarning, describe
from ..files import prefix_errors, read_checkpoint, user_path
from ..learner import Learner
from ..plan import Caution, Plan, unused_strategies
from ..text import suggestion
from ..workload import Workload
from .catalogue import CATALOGUE, Chosen, Optimization, Recipe
from .conflicts import conflict
from .lean import no_target
from .threads import too_many_threads

Variant = str | Iterable[str]  # "jit_script+fork" or ["jit_script", "fork"]
Failures = Mapping[str, str]  # optimizations that were tried and do not work here, and why
Started = TypeVar("Started")


def parse(variant: Variant) -> Chosen:
    chosen: Chosen = {}
    for token in (variant if isinstance(variant, str) else "+".join(variant)).split("+"):
        name, _, text = (part.strip() for part in token.partition("="))
        if name in ("", "baseline") and not text:
            continue
        if name not in CATALOGUE:
            nearest = suggestion(name, CATALOGUE, most=3)
            raise RefusedError(f"there is no optimization {name!r}{nearest}; see `sacnb list`")
        option = CATALOGUE[name].option
        value = None
        if option:
            try:
                value = option.parse(text or option.default or "")
            except ValueError:
                raise RefusedError(f"write {name}={option.hint}, not {token.strip()!r}") from None
        elif text:
            raise RefusedError(f"{name} takes no value")
        if chosen.setdefault(name, value) != value:
            raise RefusedError(f"{name} is given twice with different values")
    return chosen


def _spelled(chosen: Chosen) -> list[str]:
    def spell(name: str) -> str:
        option = CATALOGUE[name].option
        return name if not option or str(chosen[name]) == option.default else f"{name}={chosen[name]}"

    return [spell(name) for name in chosen]


def variant_name(variant: Variant) -> str:
    return "+".join(_spelled(parse(variant))) or "baseline"


def _with_included(chosen: Chosen, workload: Workload | None = None) -> Chosen:
    included = parse([other for name in chosen for other in CATALOGUE[name].includes])
    needed = {name: value for name, value in included.items() if not (workload and CATALOGUE[name].idle(workload))}
    return _with_included(needed, workload) | chosen if needed else chosen


def _optimizations(chosen: Chosen) -> list[Optimization]:
    return [entry for name in chosen if isinstance(entry := CATALOGUE[name], Optimization)]


def _refusal(workload: Workload, chosen: Chosen, failures: Failures) -> str | None:
    complete = _with_included(chosen, workload)
    entries = _optimizations(complete)[::-1]  # the latest choice gets the blame
    for entry in entries:
        try:
            reason = failures.get(entry.name) or entry.unavailable()
            reason = reason or entry.idle(workload) or entry.unsuited(workload, complete)
        except Exception as error:  # these may be the user's functions
            reason = describe(error)
        if reason:
            return f"{entry.name} cannot run: {reason}"
    return conflict(complete, unused_strategies(workload))


def _written_out(workload: Workload, variant: Variant, failures: Failures) -> tuple[Chosen, dict[str, str]]:
    """Return the variant's parts in the catalogue's order, and why a recipe left out each of its other candidates."""
    chosen = parse(variant)
    if reason := _refusal(workload, chosen, failures):
        raise RefusedError(reason)
    left_out = {}
    for recipe in (entry for name in _with_included(chosen) if isinstance(entry := CATALOGUE[name], Recipe)):
        for name, value in recipe.candidates(workload, chosen).items():
            if reason := _refusal(workload, {name: value} | chosen, failures):
                left_out[name] = reason
            else:
                chosen = {name: value} | chosen
    chosen = _with_included(chosen, workload)
    parts = {
        name: chosen[name] for name, entry in CATALOGUE.items() if name in chosen and not isinstance(entry, Recipe)
    }
    return parts, {name: reason for name, reason in left_out.items() if name not in parts}


def _notes_on_losses(workload: Workload, variant: Variant, left_out: dict[str, str], failures: Failures) -> list[str]:
    """Say which parts a recipe would have taken on its own, and has left out for the sake of the other choices."""
    recipes = [name for name in _with_included(parse(variant)) if isinstance(CATALOGUE[name], Recipe)]
    usual, _ = _written_out(workload, recipes, failures)
    lost = {name: reason for name, reason in left_out.items() if name in usual}
    kind = Caution if own_optimizations(variant) else str
    notes = []
    for reason in dict.fromkeys(lost.values()):
        names = [name for name in lost if lost[name] == reason]
        notes.append(kind(f"{'+'.join(recipes)} leaves out {' and '.join(names)}, because {reason}."))
    return notes


def parts_of(workload: Workload, variant: Variant) -> tuple[str, ...]:
    """The parts that the variant's plan would have. No error in a user's optimization comes out of here."""
    parts, _ = _written_out(workload, variant, {})
    return tuple(_spelled(parts))


def own_optimizations(variant: Variant) -> list[Optimization]:
    """The user's optimizations in a variant, in the order in which they apply."""
    chosen = _with_included(parse(variant))
    return [entry for entry in _optimizations(CATALOGUE) if entry.name in chosen and not entry.is_built_in]


def on_device(variant: Variant, device: str) -> str:
    """Return the variant with this device, unless it names one itself."""
    return variant_name(variant if "device" in parse(variant) else [variant_name(variant), f"device={device}"])


def resolve(workload: Workload, variant: Variant, failures: Failures | None = None) -> Plan:
    """A recipe goes on without an optimization that has failed. A variant that names one is refused."""
    failures = failures or {}
    chosen, left_out = _written_out(workload, variant, failures)
    plan = Plan(parts=tuple(_spelled(chosen)), notes=tuple(_notes_on_losses(workload, variant, left_out, failures)))
    for name, reason in failures.items():
        plan = plan.replace(Caution(f"{name} cannot run here, so the best other parts stand in: {reason}."))
    for entry in _optimizations(chosen):
        plan = entry.applied(plan, chosen[entry.name])
    if (lack := no_target(workload)) and plan.soft_update is not Plan.soft_update:
        plan = plan.replace(Caution(f"{lack}, so its soft_update is never called."))
    return plan.replace(too_many_threads(plan))


def started(
    workload: Workload, variant: Variant, start: Callable[[Plan], Started], failures: Failures | None = None
) -> Started:
    """`start` with the variant's plan. If that fails under an engine, it is tried again on torch's operators."""
    plan = resolve(workload, variant, failures)
    try:
        if plan.engine:
            plan.engine.self_test(workload, plan)
        return start(plan)
    except Exception as error:
        if plan.engine is None or plan.engine.name not in CATALOGUE or isinstance(error, InputError):
            raise
        failures = {**(failures or {}), plan.engine.name: describe(error)}
    return start(resolve(workload, variant, failures))


def check_variant(variant: Variant) -> None:
    """Raise what is wrong with a variant on any workload and any machine."""
    if reason := conflict(parse(variant), unused=["soft_update"]):
        raise RefusedError(reason)


def why_not(workload: Workload, variant: Variant) -> str | None:
    """The reason why a variant is refused, if it is."""
    try:
        return _refusal(workload, parse(variant), {})
    except RefusedError as error:
        return str(error)


def _load_starting_weights(learner: Learner, path: str) -> None:
    """A checkpoint that merely lay in the run's folder is not worth the analysis."""
    try:
        state = read_checkpoint(path)
        with prefix_errors(path):
            learner.load_state_dict(state)
    except InputError as error:
        if not (run := learner.workload.source.get("run")) or not user_path(path).is_relative_to(user_path(run)):
            raise
        learner.plan = learner.plan.replace(f"It starts from new weights, since the run's do not fit: {error}.")


def finish(learner: Learner) -> None:
    """Give a new learner's warnings, and load its workload's starting weights."""
    for note in learner.notes:
        if isinstance(note, Caution):
            warnings.warn(note, SacnbWarning, stacklevel=3)
    if path := learner.workload.source.get("checkpoint"):
        _load_starting_weights(learner, path)


def build(
    workload: Workload,
    optimizations: Variant | Plan = (),
    seed: int = 0,
    *,
    capacity: int | None = None,
    **settings: Any,
) -> Learner:
    """A learner whose replay buffer holds the workload's rows; given a `capacity`, one with an empty buffer.

    Settings such as `threads=2` or `device="cuda"` may be keywords or part of the variant. A plan is used as it is.
    """
    keywords = [f"{name}={value}" for name, value in settings.items()]

    def start(plan: Plan) -> Learner:
        return Learner(workload, plan, seed, capacity or workload.replay_capacity)

    if not isinstance(optimizations, Plan):
        learner = started(workload, [variant_name(optimizations), *keywords], start)
    elif settings:
        raise RefusedError(f"a plan holds its own settings: use plan.replace({', '.join(keywords)})")
    else:
        learner = start(optimizations)
    finish(learner)
    if capacity is None:
        learner.fill_replay(seed)
    return learner
