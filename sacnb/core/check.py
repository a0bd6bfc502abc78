"""The equivalence check: run a variant and the baseline through the same cases, and compare the outcomes.

`Verifier` builds learners for training, and returns only those that pass.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from .batch import Batch
from .checkpoint import live_sections, step_section
from .errors import RefusedError, describe
from .guard import Checkpoint
from .learner import Learner
from .networks import NamedTensors
from .optimizations.variants import Failures, Variant, build, start_with_fallback
from .plan import Engine, Plan
from .rows import observations_in, synthetic_rows
from .torch_engine import full_float32
from .workload import Array, Columns, NamedFloats, Workload

TOLERANCES = {
    "statistics": 2e-4,  # relative, with a floor of 0.1 on the scale
    "weights": 0.02,  # as a share of how far a network moved
    "gradients": 0.02,  # read from Adam's moments, because Adam hides a gradient's scale from the weights
    "moments": 1e-5,  # Adam's moments in cases with zero gradients
    "actions": 2e-3,  # relative, with a floor of 0.1 on the scale
}
ADAM_STEP_COUNTS = {"early": 1, "late": 100_000}  # with a large bias correction, and with none
BATCHES_IN_THE_CHECK = 8  # copies of a batch's rows that the check keeps in memory at once
SHARE_OF_FREE_MEMORY = 0.5

Outcome = dict[tuple[str, str], Array]  # by kind and name


# The cases: their states, their rows and the outcomes recorded for each


def _perturbed_state(learner: Learner) -> Checkpoint:
    """Return the learner's state, perturbed so that no two networks or coefficients are equal and a mix-up shows."""
    random = torch.Generator().manual_seed(0)
    workload = learner.workload
    state = learner.state_dict()
    targets = {target for target, _ in learner.networks.followers()}
    start = {}
    for section, members in learner.networks.sections().items():
        is_target = not targets.isdisjoint(members.values())
        start[section] = tensors = {
            key: value.clone() for key, value in state[section].items() if "body.processors" not in key
        }
        for name, tensor in tensors.items():
            if "bias" in name or ("weight" in name and is_target):
                scale = 0.05 if "bias" in name else 0.2 * float(tensor.square().mean().sqrt())
                tensor += scale * torch.randn(tensor.shape, generator=random, device="cpu")
            if name.endswith("normalization_steps"):  # reset to one batch, so that the next batch has an effect
                tensors[name.replace("normalization_steps", "running_variance")] *= workload.rows / int(tensor)
                tensor.fill_(workload.rows)
    start["global_step"] = step_section(min(workload.max_steps // 2, 2**62))
    return learner.state.algorithm.ordinary_state(start, workload)


def _starting_state(baseline: Learner) -> Checkpoint:
    """Return the state that every case is derived from. This changes the state of `baseline`.

    One update warms up Adam's second moments, and its first moments are zero. A new Adam steps by the gradient's sign
    alone, which turns a rounding error near zero into a whole step.
    """
    start = _perturbed_state(baseline)
    baseline.load_state_dict(start)
    baseline.reseed(1)
    baseline.step()
    optimizers = {name: saved for name, saved in baseline.state_dict().items() if name.endswith("_optimizer")}
    for saved in optimizers.values():
        for slot in saved["state"].values():
            slot["exp_avg"].zero_()
            slot["exp_avg_sq"] += slot["exp_avg_sq"].mean()
    return start | optimizers


def _with_tiny_moments(start: Checkpoint, steps: int) -> Checkpoint:
    """Return `start` with Adam's moments as if the gradients had been about the size of Adam's epsilon."""
    random = torch.Generator().manual_seed(steps)

    def tiny(like: Tensor) -> NamedTensors:
        sizes = 10 ** (-10 + 4 * torch.rand(like.shape, generator=random, device="cpu"))
        return {"step": torch.tensor(float(steps), device="cpu"), "exp_avg": sizes, "exp_avg_sq": sizes**2}

    return start | {
        name: {"state": {index: tiny(slot["exp_avg"]) for index, slot in saved["state"].items()}}
        for name, saved in start.items()
        if name.endswith("_optimizer")
    }


def _extreme_rows(start: Checkpoint, workload: Workload, seed: int) -> Columns:
    """Return synthetic rows with masked actions, padding, and observations beyond the normalizer's clip."""
    columns = synthetic_rows(workload, workload.rows, np.random.default_rng(seed))
    for name, mean in start["Policy"].items():
        if found := re.search(r"processors\.(\d+)\.normalizer\.running_mean", name):
            deviation = (start["Policy"][name.replace("_mean", "_variance")] / workload.rows).sqrt()
            for values in (columns[column] for column in columns if column.endswith(f"obs/{found[1]}")):
                values[:] = mean.numpy() + 6 * deviation.numpy() * values
    columns["masks"][2::3] = 0
    return columns


def _flat(tensors: Iterable[Tensor]) -> Array:
    return torch.cat([tensor.flatten().cpu() for tensor in tensors]).numpy()


def _updated(learner: Learner, before: Checkpoint, statistics: list[NamedFloats], moments: str) -> Outcome:
    """Return the outcome of updates: their statistics, the weight changes since `before`, and Adam's moments.

    `moments` is the key in `TOLERANCES` that applies to Adam's moments.
    """
    after = learner.state_dict()
    outcome = {("statistics", name): np.array([float(update[name]) for update in statistics]) for name in statistics[0]}
    sections = live_sections(learner.state) | learner.networks.own_sections()
    for section in sections:
        names = [name for name in before[section] if "normalizer" not in name]
        outcome["weights", section] = _flat(after[section][name] - before[section][name].cpu() for name in names)
    # The moments are compared by section: one Adam may train several networks, and a large gradient in one network
    # would hide an error in another.
    adam = {parameter: slot for group in learner.groups for parameter, slot in group.slots().items()}
    for section, tensors in sections.items():
        if slots := [adam[tensor] for tensor in tensors.values() if tensor in adam]:
            outcome[moments, f"Adam's mean for {section}"] = _flat(slot["exp_avg"] for slot in slots)
            outcome[moments, f"Adam's spread for {section}"] = np.sqrt(_flat(slot["exp_avg_sq"] for slot in slots))
    return outcome


def _updated_once(learner: Learner, state: Checkpoint, rows: Columns, moments: str = "gradients") -> Outcome:
    """Load `state`, update once on `rows`, and return the outcome."""
    learner.load_state_dict(state)
    return _updated(learner, state, [learner.update(Batch.from_columns(rows))], moments)


def _acted(learner: Learner, columns: Columns) -> Outcome:
    """Act on the observations in `columns`, and return the outcome."""
    action = learner.act(observations_in(columns), columns["action_masks"], columns.get("memories"))
    return {("actions", name): getattr(action, name) for name in ("sampled", "probabilities", "memories", "entropy")}


def _ordinary(learner: Learner, start: Checkpoint, rows: Columns) -> Outcome:
    """Return the outcome of acting twice and of updating four times. The normalizer changes during both.

    Acting comes first, so that it does not inherit the updates' rounding errors.
    """
    shifted = [2 * values + 1 for values in observations_in(rows)]
    learner.load_state_dict(start)
    learner.reseed(0)
    _acted(learner, rows)  # exposes a variant that caches a stale normalizer
    learner.update_normalizer(shifted)
    actions = _acted(learner, rows)
    learner.load_state_dict(start)
    first = learner.step()
    learner.update_normalizer(shifted)
    return _updated(learner, start, [first, learner.step(), learner.step(2)], "gradients") | actions


def _run_cases(learner: Learner, start: Checkpoint) -> Iterator[tuple[str, Outcome]]:
    """Yield each case's name and outcome. The cases cover everything that training asks of a learner."""
    workload = learner.workload
    rows = synthetic_rows(workload, workload.rows, np.random.default_rng(1))
    yield "ordinary state", _ordinary(learner, start, rows)
    extremes = learner.state.algorithm.extreme_states(start, workload, partial(_extreme_rows, start, workload))
    for turn, (state, extreme_rows) in enumerate(extremes, start=1):
        learner.load_state_dict(state)
        actions = _acted(learner, extreme_rows)
        yield f"extreme state {turn}", _updated_once(learner, state, extreme_rows) | actions
    padding = rows | {"masks": np.zeros_like(rows["masks"])}  # no gradients, so this tests only Adam's constants
    for name, steps in ADAM_STEP_COUNTS.items():
        yield f"{name} Adam state", _updated_once(learner, _with_tiny_moments(start, steps), padding, "moments")


# The comparison


class Reference(NamedTuple):
    """The starting state and the expected outcomes that variants are compared with."""

    start: Checkpoint
    outcomes: dict[str, Outcome]  # by case


class Check(NamedTuple):
    """The result of an equivalence check. It is truthy if the variant is equivalent."""

    problem: str | None  # None: equivalent
    errors: NamedFloats  # the largest error of each kind in TOLERANCES

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        worst = ", ".join(f"{kind} {error:.1g} (limit {TOLERANCES[kind]:g})" for kind, error in self.errors.items())
        return f"It differs: {self.problem}." if self.problem else f"It is equivalent. The largest errors: {worst}."


def _error(kind: str, actual: Array, expected: Array) -> float:
    """Return the relative error that `TOLERANCES[kind]` limits, or infinity if the shapes differ."""
    if actual.shape != expected.shape:
        return math.inf
    if kind in ("statistics", "actions"):
        return float((np.abs(actual - expected) / np.maximum(np.abs(expected), 0.1)).max(initial=0))
    # The floor is a few float32 roundings of a weight, for a network that hardly moves.
    floor = {"weights": 1e-6 * math.sqrt(expected.size), "gradients": 1e-9, "moments": 1e-20}[kind]
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), floor))


@contextmanager
def _on_trial(learner: Learner) -> Iterator[None]:
    """Disable TF32 inside the block, so that a GPU matches the CPU, and restore the learner's state afterwards."""
    saved = learner.state_dict()
    try:
        with full_float32():
            yield
    finally:
        learner.load_state_dict(saved)


def record_reference(baseline: Learner) -> Reference:
    """Run `baseline` through the cases and return its outcomes."""
    with _on_trial(baseline):
        start = _starting_state(baseline)
        return Reference(start, dict(_run_cases(baseline, start)))


def check(learner: Learner, reference: Reference) -> Check:
    """Run `learner` through the cases, and stop at the first outcome that differs from the reference.

    The learner's state is restored afterwards, so the same learner can then be timed.
    """
    worst = NamedFloats()
    outcomes = _run_cases(learner, reference.start)
    with _on_trial(learner):
        for case, expected in reference.outcomes.items():
            try:
                outcome = next(outcomes)[1]
            except ValueError as error:  # SacnbErrors, such as losses that are not finite
                return Check(f"in the {case}, {describe(error)}", worst)
            for (kind, name), values in expected.items():
                error_size = _error(kind, outcome.get((kind, name), np.empty(0)), values)
                if not math.isfinite(error_size):
                    return Check(f"in the {case}, the {kind} ({name}) are missing or not finite", worst)
                worst[kind] = max(worst.get(kind, 0.0), error_size)
                if error_size > TOLERANCES[kind]:
                    limit = f"the limit is {TOLERANCES[kind]:g}"
                    return Check(f"in the {case}, the {kind} differ by {error_size:.2g} ({name}); {limit}", worst)
    return Check(None, worst)


def verify(workload: Workload | str, variant: Variant | Plan) -> Check:
    """Check that a variant updates and acts as the baseline does. `bench` makes the same check in its workers.

    Args:
        workload: The sizes and settings, from `load_workload`, or a preset's name.
        variant: Names such as "jit_script+fork", a list of names, or a `Plan`.

    Returns:
        A `Check`, which is true if the variant is equivalent. Printing it shows the largest errors, or the difference.

    Example:
        print(sacnb.verify(sacnb.load_workload("3DBall"), "jit_trace"))
    """
    return check(build(workload, variant), record_reference(build(workload)))


def _affordable(workload: Workload) -> Workload:
    """Return the workload to check, with its batch halved until the check fits in free memory."""
    budget = SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    while workload.estimated_bytes + BATCHES_IN_THE_CHECK * workload.rows * workload.row_bytes > budget:
        length = workload.steps_per_sequence
        rows = workload.rows // length // 2 * length
        if rows < 2:
            raise RefusedError("there is too little free memory for the check")
        workload = replace(workload, batch_size=rows, replay_size=rows)
    return workload


def baseline_reference(workload: Workload, seed: int, engine: Engine | None = None) -> Reference:
    """Build the baseline learner, on torch or on another engine, and record its reference."""
    learner = Learner(workload, Plan(engine=engine), seed, workload.replay_capacity)
    learner.fill_replay(seed)
    return record_reference(learner)


class Verifier:
    """A factory of learners that checks each one against a reference recorded once."""

    def __init__(
        self,
        workload: Workload,
        seed: int,
        record: Callable[[Workload, int], Reference] = baseline_reference,
        reference_name: str = "the baseline",
    ) -> None:
        self.workload = replace(workload, replay_size=workload.rows, episodes=())
        self.checked = _affordable(self.workload)
        self.seed = seed
        self.reference_name = reference_name
        self.reference = record(self.checked, seed)

    def learner(self, variant: Variant, capacity: int, failures: Failures | None = None) -> Learner:
        """Return a new learner with an empty buffer; raise if the variant cannot run or fails the check."""

        def start(plan: Plan) -> Learner:
            learner = Learner(self.checked, plan, self.seed, capacity)
            untouched = learner.state_dict()
            learner.fill_replay(self.seed)
            if problem := check(learner, self.reference).problem:
                raise RefusedError(f"it differs from {self.reference_name}: {problem}")
            if self.checked is not self.workload:
                note = f"Memory is short, so the check had a batch of {self.checked.rows}."
                return Learner(self.workload, plan.replace(note), self.seed, capacity)
            learner.load_state_dict(untouched)
            learner.replay = plan.replay(self.workload, capacity, plan)  # a cleared buffer would keep its memory
            return learner

        return start_with_fallback(self.workload, variant, start, failures)
