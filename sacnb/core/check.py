"""The equivalence check: run a variant and the baseline through the same cases, and compare the outcomes."""

import math
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np

from .aliases import NamedFloats
from .cases import NEGLIGIBLE, ORDINARY, Outcome, Quantity, nudged, run_cases, starting_state
from .errors import describe
from .files import MEGABYTE
from .guard import Checkpoint
from .learner import Learner
from .text import significant
from .torch_engine import full_float32

TOLERANCES = {
    "statistics": 2e-4,  # relative, with a floor of 0.1 on the scale
    "weights": 0.02,  # as a share of how far a tensor moved
    "gradients": 0.02,  # read from Adam's moments, because Adam hides a gradient's scale from the weights
    "moments": 1e-5,  # Adam's moments in cases with zero gradients
    "actions": 2e-3,  # relative, with a floor of 0.1 on the scale
}
NUDGES = [(seed, size) for seed in (0, 1) for size in (1e-5, -1e-5)]  # some dozens of roundings, in both directions
DRAWS = 5  # the most sets of cases that one check tries
MOST_BYTES_IN_MEMORY = 4 * MEGABYTE  # of one outcome

Errors = dict[tuple[str, str], float]  # by kind and place


def _relative_errors(actual: Quantity, expected: Quantity) -> NamedFloats:
    """Return each array's largest relative error."""
    return {
        name: float((np.abs(actual.arrays[name] - values) / np.maximum(np.abs(values), 0.1)).max(initial=0))
        for name, values in expected.arrays.items()
    }


def _tensor_errors(actual: Quantity, expected: Quantity) -> NamedFloats:
    """Return the error of each tensor and of the whole network, as a share of the expected norm."""
    gaps = {name: float(np.linalg.norm(actual.arrays[name] - values)) for name, values in expected.arrays.items()}
    norms = {name: float(np.linalg.norm(values)) for name, values in expected.arrays.items()}
    size = max(1, sum(values.size for values in expected.arrays.values()))
    # The floor is for a network that hardly moves.
    floor = {"weights": 1e-6 * math.sqrt(size), "gradients": 1e-9, "moments": 1e-20}[expected.kind]
    whole_norm = max(math.hypot(*norms.values()), floor)
    errors = {}
    for name, values in expected.arrays.items():
        if values.size:
            scale = max(norms[name], NEGLIGIBLE * whole_norm * math.sqrt(values.size / size))
            errors[f"{expected.owner}, {name}"] = max(gaps[name] - expected.roundings.get(name, 0), 0) / scale
    if max(errors.values(), default=0) > TOLERANCES[expected.kind]:  # a tensor's name tells more than the network's
        return errors
    return errors | {expected.owner: math.hypot(*gaps.values()) / whole_norm}


def _errors(actual: Outcome, expected: Outcome) -> Errors:
    """Return the errors that `TOLERANCES` limits. The error of a missing or misshapen array is infinite."""
    given = {(quantity.kind, quantity.owner): quantity for quantity in actual}
    errors: Errors = {}
    for quantity in expected:
        counterpart = given.get((quantity.kind, quantity.owner), quantity._replace(arrays={}))
        shapes = {name: values.shape for name, values in counterpart.arrays.items()}
        if unfit := [name for name, values in quantity.arrays.items() if shapes.get(name) != values.shape]:
            found = dict.fromkeys(unfit, math.inf)
        else:
            found = (_tensor_errors if quantity.owner else _relative_errors)(counterpart, quantity)
        errors |= {(quantity.kind, place): error for place, error in found.items()}
    return errors


def _worst_over_limit(errors: Errors) -> Errors:
    """Return the largest error of each kind that exceeds its tolerance."""
    ranked = sorted(errors, key=errors.__getitem__)
    worst = {kind: (kind, place) for kind, place in ranked if errors[kind, place] > TOLERANCES[kind]}
    return {worst[kind]: errors[worst[kind]] for kind in TOLERANCES if kind in worst}


@contextmanager
def _on_trial(learner: Learner) -> Iterator[Learner]:
    """Disable TF32 inside the block, so that a GPU matches the CPU, and restore the learner's state afterwards."""
    saved = learner.state_dict()
    try:
        with full_float32():
            yield learner
    finally:
        learner.load_state_dict(saved)


class _Outcomes(Mapping[str, Outcome]):
    """The outcomes of the cases. Each has three copies of the weights, so a large one waits in a temporary file."""

    def __init__(self, cases: Iterable[tuple[str, Outcome]]) -> None:
        self._files = {}
        with ExitStack() as stack:
            for case, outcome in cases:
                self._files[case] = stack.enter_context(SpooledTemporaryFile(MOST_BYTES_IN_MEMORY))
                pickle.dump(outcome, self._files[case], pickle.HIGHEST_PROTOCOL)
            weakref.finalize(self, stack.pop_all().close)

    def __getitem__(self, case: str) -> Outcome:
        self._files[case].seek(0)
        return pickle.load(self._files[case])

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


@dataclass
class Reference:
    """One draw of the cases, with the outcomes that variants are compared with."""

    baseline: Callable[[], Learner]  # it is called again only after a variant has differed
    start: Checkpoint
    outcomes: Mapping[str, Outcome]  # by case
    seed: int = 0
    _noise: dict[str, Errors] = field(default_factory=dict)

    @classmethod
    def recorded(cls, baseline: Callable[[], Learner], seed: int = 0) -> "Reference":
        with _on_trial(baseline()) as learner:
            start = starting_state(learner, seed)
            return cls(baseline, start, _Outcomes(run_cases(learner, start, seed)), seed)

    @cached_property
    def next_draw(self) -> "Reference":
        return self.recorded(self.baseline, self.seed + 1)

    def noise(self, case: str) -> Errors:
        """Return how far the baseline differs from itself in a case, if its weights change by about their rounding.

        That is far if a value lies at a kink, such as a leaky ReLU's zero or PPO's clip, where a gradient jumps.
        """
        if case not in self._noise:
            with _on_trial(self.baseline()) as learner:
                errors_from = partial(self._errors_from, learner, case)
                # A variant that patches the whole process changes the baseline too, which then excuses nothing.
                is_intact = not _worst_over_limit(errors_from(self.start))
                found = [errors_from(nudged(self.start, *nudge)) for nudge in NUDGES] if is_intact else []
            places = {place for errors in found for place in errors}
            self._noise[case] = {place: max(errors.get(place, 0) for errors in found) for place in places}
        return self._noise[case]

    def _errors_from(self, learner: Learner, case: str, start: Checkpoint) -> Errors:
        outcome = next(outcome for name, outcome in run_cases(learner, start, self.seed) if name == case)
        return _errors(outcome, self.outcomes[case])


def record_reference(baseline: Learner) -> Reference:
    """Run `baseline` through the cases and return its outcomes."""
    return Reference.recorded(lambda: baseline)


class Check(NamedTuple):
    """The result of an equivalence check. It is truthy if the variant is equivalent."""

    problem: str | None  # None: equivalent, or finite if it is not exact
    errors: NamedFloats  # the largest error of each kind in TOLERANCES
    exact: bool = True  # False if the variant changes the numbers on purpose

    def __bool__(self) -> bool:
        return self.problem is None and self.exact

    def __str__(self) -> str:
        if self.problem:
            return f"It differs: {self.problem}."
        if not self.exact:
            return f"It changes the maths on purpose: {deviation(self.errors)}."
        worst = ", ".join(f"{kind} {error:.1g} (limit {TOLERANCES[kind]:g})" for kind, error in self.errors.items())
        return f"It is equivalent. The largest errors: {worst}."


def deviation(errors: NamedFloats) -> str:
    """Say how far a variant that is not exact differs."""
    shares = ", ".join(f"{kind} {significant(100 * error, 2)}%" for kind, error in errors.items())
    return f"in four ordinary updates, the largest differences are {shares}"


def _adam_hint(learner: Learner) -> str:
    """Name the usual cause if the updates have left Adam's means at zero."""
    if any(mean.any() for group in learner.groups for mean in group.means):
        return ""
    return (
        ". Adam's state did not change, and it must live in the group: "
        "give your optimizer that state, with `optimizer.state.update(group.slots())`"
    )


def _compared(learner: Learner, reference: Reference) -> tuple[Check, bool]:
    """Run the cases up to the first that differs. Return the result, and whether rounding explains the difference."""
    largest: NamedFloats = {}
    is_exact = learner.plan.exact
    outcomes = run_cases(learner, reference.start, reference.seed)
    for case in reference.outcomes:
        try:
            errors = _errors(next(outcomes)[1], reference.outcomes[case])
        except ValueError as error:  # SacnbErrors, such as losses that are not finite
            return Check(f"in the {case}, {describe(error)}", largest), False
        for (kind, place), size in errors.items():
            if not math.isfinite(size):
                return Check(f"in the {case}, the {kind} ({place}) are missing or not finite", largest), False
            if is_exact or case == ORDINARY:  # an extreme state would exaggerate a change that is meant
                largest[kind] = max(largest.get(kind, 0.0), size)
        if is_exact and (excess := _worst_over_limit(errors)):
            differences = [
                f"the {kind} differ by {size:.2g} ({place}; the limit is {TOLERANCES[kind]:g})"
                for (kind, place), size in excess.items()
            ]
            hint = _adam_hint(learner)
            noise = reference.noise(case)
            is_rounding = all(noise.get(place, 0) > size / 4 for place, size in excess.items())
            return Check(f"in the {case}, {', and '.join(differences)}{hint}", largest), is_rounding
    return Check(None, largest), False


def check(learner: Learner, reference: Reference) -> Check:
    """Run `learner` through the cases, and stop at the first outcome that differs from the reference.

    If the baseline differs from itself there too, the case shows nothing, and all cases are drawn anew. To pass, a
    learner must match in every case of one draw. Its state is restored afterwards, so it can then be timed.
    A learner whose plan is not exact only has to stay finite.
    """
    with _on_trial(learner):
        result, is_rounding = _compared(learner, reference)
        while is_rounding and reference.seed + 1 < DRAWS:
            reference = reference.next_draw
            result, is_rounding = _compared(learner, reference)
    return result._replace(exact=learner.plan.exact)
