"""Resolution of a variant, such as "jit_script+fork", into a plan and a learner, or into the reason for a refusal."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sacnb.core.aliases import NamedTexts, Names
from sacnb.core.errors import InputError, RefusedError, SacnbWarning, describe
from sacnb.core.files import prefix_errors, read_checkpoint, user_path
from sacnb.core.learner import Learner
from sacnb.core.plan import Caution, Fallback, Plan, UpdateCaution
from sacnb.core.presets import as_workload
from sacnb.core.text import suggestion
from sacnb.core.workload import Workload

from .catalogue import CATALOGUE, Chosen, Optimization, Recipe, optimizations_in
from .conflicts import conflict
from .lean import no_target
from .threads import fitted_to_networks, too_many_threads

Variant = str | Iterable[str]  # "jit_script+fork" or ["jit_script", "fork"]
Failures = Mapping[str, str]  # the error of each optimization that was tried and failed on this machine


def parse(variant: Variant) -> Chosen:
    """Return a variant's optimizations with their option values; raise `RefusedError` for a bad name or value."""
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


def _tokens(chosen: Chosen) -> list[str]:
    """Return each choice as "name=value", or as "name" if it has no option or the default word.

    A count is always written, because its default may depend on the machine.
    """
    tokens = []
    for name, value in chosen.items():
        option = CATALOGUE[name].option
        is_implied = not option or (isinstance(value, str) and value == option.default)
        tokens.append(name if is_implied else f"{name}={value}")
    return tokens


def variant_name(variant: Variant) -> str:
    """Return the variant as one string, without repeats or default words. The empty variant is "baseline"."""
    return "+".join(_tokens(parse(variant))) or "baseline"


def _with_included(chosen: Chosen, workload: Workload | None = None) -> Chosen:
    """Return `chosen` plus all that it includes, recursively. Given a workload, skip included parts that are idle."""
    included = parse([other for name in chosen for other in CATALOGUE[name].includes])
    needed = {name: value for name, value in included.items() if not (workload and CATALOGUE[name].idle(workload))}
    if not needed:
        return chosen
    return _with_included(needed, workload) | chosen


def _refusal(workload: Workload, chosen: Chosen, failures: Failures) -> str | None:
    """Return why the chosen optimizations cannot run together on this workload, or None."""
    complete = _with_included(chosen, workload)
    for entry in optimizations_in(reversed(complete)):  # so that a refusal names the latest choice
        try:
            reason = failures.get(entry.name) or entry.unavailable()
            reason = reason or entry.idle(workload) or entry.unsuited(workload, complete)
        except Exception as error:  # these may be the user's functions
            reason = describe(error)
        if reason:
            return f"{entry.name} cannot run: {reason}"
    return conflict(complete, workload)


def _recipes_in(chosen: Chosen) -> list[Recipe]:
    entries = [CATALOGUE[name] for name in _with_included(chosen)]
    return [entry for entry in entries if isinstance(entry, Recipe)]


def _expand_recipes(workload: Workload, variant: Variant, failures: Failures) -> tuple[Chosen, NamedTexts]:
    """Return the variant's parts in the catalogue's order, and why a recipe left out each of its other candidates."""
    chosen = parse(variant)
    if reason := _refusal(workload, chosen, failures):
        raise RefusedError(reason)
    left_out = {}
    for recipe in _recipes_in(chosen):
        taken = dict(chosen)
        for name, value in recipe.candidates(workload, taken):
            if reason := _refusal(workload, {name: value} | chosen, failures):
                left_out[name] = reason
            else:
                chosen = {name: value} | chosen
                taken.setdefault(name, value)
    chosen = _with_included(chosen, workload)
    parts = {entry.name: chosen[entry.name] for entry in optimizations_in(CATALOGUE) if entry.name in chosen}
    return parts, {name: reason for name, reason in left_out.items() if name not in parts}


def _notes_on_dropped_parts(
    workload: Workload, variant: Variant, left_out: NamedTexts, failures: Failures
) -> list[str]:
    """Return notes on the parts that a recipe normally takes, but left out because of the variant's other choices."""
    recipes = [recipe.name for recipe in _recipes_in(parse(variant))]
    usual, _ = _expand_recipes(workload, recipes, failures)
    lost = defaultdict(list)  # by reason
    for name, reason in left_out.items():
        if name in usual:
            lost[reason].append(name)
    kind = Caution if own_optimizations(variant) else str
    return [
        kind(f"{'+'.join(recipes)} leaves out {' and '.join(names)}, because {reason}.")
        for reason, names in lost.items()
    ]


def parts_of(workload: Workload, variant: Variant) -> Names:
    """Return the parts of the variant's plan; raise `RefusedError` if the variant is refused.

    An error in a user's availability check becomes a refusal too.
    """
    parts, _ = _expand_recipes(workload, variant, {})
    return tuple(_tokens(parts))


def own_optimizations(variant: Variant) -> list[Optimization]:
    """Return the user-defined optimizations of a variant, in the order in which they are applied."""
    chosen = _with_included(parse(variant))
    return [entry for entry in optimizations_in(CATALOGUE) if entry.name in chosen and not entry.is_built_in]


def inexact_parts(variant: Variant) -> list[str]:
    """Return the names of the variant's optimizations that change the numbers on purpose."""
    return [entry.name for entry in optimizations_in(_with_included(parse(variant))) if not entry.exact]


def on_device(variant: Variant, device: str) -> str:
    """Return the variant's name with `device` added, unless the variant already names a device."""
    return variant_name(variant if "device" in parse(variant) else [variant_name(variant), f"device={device}"])


def _with_idle_strategy_noted(plan: Plan, workload: Workload) -> Plan:
    """Add a caution if the plan replaces a strategy that this workload never calls, since any such plan passes."""
    if (lack := no_target(workload)) and plan.soft_update is not Plan.soft_update:
        caution = UpdateCaution(f"{lack}, so its soft_update is never called.")
        return plan if caution in plan.notes else plan.replace(caution)
    return plan


def resolve(workload: Workload, variant: Variant, failures: Failures | None = None) -> Plan:
    """Return the variant's plan; raise `RefusedError` if the variant is refused.

    A recipe skips the optimizations in `failures`. A variant that names one of them is refused.
    """
    failures = failures or {}
    chosen, left_out = _expand_recipes(workload, variant, failures)
    plan = Plan(
        parts=tuple(_tokens(chosen)), notes=tuple(_notes_on_dropped_parts(workload, variant, left_out, failures))
    )
    for name, reason in failures.items():
        plan = plan.replace(Fallback(f"{name} cannot run here: {reason}. Falling back to PyTorch."))
    for entry in optimizations_in(chosen):
        plan = entry.applied(plan, chosen[entry.name])
    if "branch_threads" in chosen:
        plan = fitted_to_networks(plan, workload)
    return _with_idle_strategy_noted(plan, workload).replace(note=too_many_threads(plan))


def fallible_part(plan: Plan) -> str | None:
    """Return the optimization to blame if the plan fails: its engine, or else what captures its update."""
    if plan.engine:
        return plan.engine.name if plan.engine.name in CATALOGUE else None
    return next((entry.name for entry in optimizations_in(plan.parts) if "capture" in entry.replaces), None)


def start_with_fallback(
    workload: Workload, variant: Variant, start: Callable[[Plan], Learner], failures: Failures | None = None
) -> Learner:
    """Return `start(plan)` for the variant's plan, after the engine's self-test.

    If an engine or a graph fails, resolve the variant again without that part. A recipe then takes its next choice,
    and a variant that names the part is refused.
    """
    plan = resolve(workload, variant, failures)
    try:
        if plan.engine:
            plan.engine.self_test(workload, plan)
        return start(plan)
    except Exception as error:
        part = fallible_part(plan)
        if not part or part in (failures or {}) or isinstance(error, InputError):
            raise
        failures = {**(failures or {}), part: describe(error)}
    return start_with_fallback(workload, variant, start, failures)


def check_variant(variant: Variant) -> None:
    """Raise `RefusedError` if the variant is invalid regardless of workload and machine."""
    if reason := conflict(parse(variant), None):
        raise RefusedError(reason)


def why_not(workload: Workload | str, variant: Variant) -> str | None:
    """Return the reason why a variant cannot run on a workload, without building a learner.

    Args:
        workload: The workload to run, or a preset's name.
        variant: Names of optimizations, as a list or joined by `+`.

    Returns:
        The reason, or None if the variant is accepted.

    Example:
        print(sacnb.why_not(sacnb.load_workload("3DBall"), "jit_script+jit_trace"))
    """
    workload = as_workload(workload)
    try:
        return _refusal(workload, parse(variant), {})
    except RefusedError as error:
        return str(error)


def _load_starting_weights(learner: Learner, path: str) -> None:
    """Load a checkpoint into the learner; raise `InputError` if it cannot be loaded.

    If that checkpoint is inside the run's folder, keep the new weights and add a note instead, so that the run can
    still be analysed.
    """
    try:
        state = read_checkpoint(path)
        with prefix_errors(path):
            learner.load_state_dict(state)
    except InputError as error:
        if not (run := learner.workload.source.get("run")) or not user_path(path).is_relative_to(user_path(run)):
            raise
        learner.plan = learner.plan.replace(
            f"The learner starts from new weights, because the run's checkpoint does not fit: {error}."
        )


def finish_building(learner: Learner) -> None:
    """Emit a new learner's cautions as warnings, and load the workload's checkpoint if it has one."""
    for note in learner.notes:
        if isinstance(note, Caution):
            warnings.warn(note, SacnbWarning, stacklevel=3)
    if path := learner.workload.source.get("checkpoint"):
        _load_starting_weights(learner, path)


def build(
    workload: Workload | str,
    optimizations: Variant | Plan = (),
    seed: int = 0,
    *,
    capacity: int | None = None,
    **settings: Any,
) -> Learner:
    """Build a learner for a workload, with the given optimizations.

    Args:
        workload: The networks, hyperparameters and data, as from `load_workload`, or a preset's name.
        optimizations: Names, as a list or joined by `+`, or a `Plan` to use unchanged. The default is the baseline.
        seed: The seed for the initial weights, the synthetic rows and the sampling.
        capacity: If given, the buffer starts empty with room for this many rows.
            By default, it is filled with the workload's recorded or synthetic rows.
        settings: Values such as `threads=2` or `device="cuda"`, which may also be named in `optimizations`.
            They cannot be combined with a `Plan`.

    Returns:
        A `Learner`.

    Raises:
        RefusedError: If the optimizations cannot run together, on this workload or on this machine.

    Example:
        learner = sacnb.build(sacnb.load_workload("3DBall"), "fast")
        print(learner.step())
    """
    workload = as_workload(workload)
    keywords = [f"{name}={value}" for name, value in settings.items()]

    def start(plan: Plan) -> Learner:
        return Learner(workload, plan, seed, workload.replay_capacity if capacity is None else capacity)

    if not isinstance(optimizations, Plan):
        learner = start_with_fallback(workload, [variant_name(optimizations), *keywords], start)
    elif settings:
        raise RefusedError(f"a plan holds its own settings: use plan.replace({', '.join(keywords)})")
    else:
        learner = start(_with_idle_strategy_noted(optimizations, workload))
    finish_building(learner)
    if capacity is None:
        learner.fill_replay(seed)
    return learner
