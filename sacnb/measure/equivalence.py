"""Does a variant compute what the baseline computes? Both go through the same trials, and the outcomes are compared."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sacnb.core.algorithm import Checkpoint
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import adam_slots, live_sections, step_section
from sacnb.core.plan import Plan
from sacnb.learner import Learner
from sacnb.measure.timings import Method
from sacnb.optimizations.variants import Variant, build
from sacnb.workloads.transitions import synthetic_rows
from sacnb.workloads.workload import Columns, Workload

TOLERANCES = {
    "statistics": 2e-4,  # relative, with a floor of 0.1 on the scale
    "weights": 0.02,  # as a share of how far a network moved
    "gradients": 0.02,  # Adam's running mean: Adam hides a gradient's scale from the weights
    "actions": 2e-3,  # relative, with a floor of 0.1 on the scale
}

Outcome = dict[tuple[str, str], np.ndarray]  # by kind (a key of TOLERANCES) and name


class Reference(NamedTuple):
    start: Checkpoint
    mode: str
    outcomes: dict[str, Outcome]  # by trial


class Check(NamedTuple):
    problem: str | None  # None: equivalent
    errors: dict[str, float]  # the worst of each kind

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        worst = ", ".join(f"{kind} {error:.1g} (limit {TOLERANCES[kind]:g})" for kind, error in self.errors.items())
        return f"It differs: {self.problem}." if self.problem else f"It is equivalent. The largest errors: {worst}."


def starting_state(learner: Learner) -> Checkpoint:
    """The learner's state, changed so that a mix-up shows: no two networks or coefficients are equal."""
    random = torch.Generator().manual_seed(0)
    workload, state = learner.workload, learner.state_dict()
    targets = {id(target) for target, _ in learner.networks.followers()}
    start: Checkpoint = {}
    for section, members in learner.networks.sections().items():
        is_target = any(id(network) in targets for network in members.values())
        start[section] = tensors = {k: v.clone() for k, v in state[section].items() if "body.processors" not in k}
        for name, tensor in tensors.items():
            if "bias" in name or ("weight" in name and is_target):
                scale = 0.05 if "bias" in name else 0.2 * float(tensor.square().mean().sqrt())
                tensor += scale * torch.randn(tensor.shape, generator=random, device="cpu")
            if name.endswith("normalization_steps"):  # as if it had seen one batch, so that another one moves it
                tensors[name.replace("normalization_steps", "running_variance")] *= workload.rows / int(tensor)
                tensor.fill_(workload.rows)
    start["global_step"] = step_section(min(workload.max_steps // 2, 2**62))
    return learner.state.algorithm.ordinary_state(start, workload)


def _with_warm_adam(baseline: Learner, start: Checkpoint) -> Checkpoint:
    """A new Adam steps by the gradient's sign alone, which turns rounding near zero into a whole step."""
    baseline.load_state_dict(start)
    baseline.reseed(1)
    baseline.step()
    optimizers = {name: saved for name, saved in baseline.state_dict().items() if name.endswith("_optimizer")}
    for saved in optimizers.values():
        for slot in saved["state"].values():
            slot["exp_avg"].zero_()
            slot["exp_avg_sq"] += slot["exp_avg_sq"].mean()
    return start | optimizers


def _extreme_rows(start: Checkpoint, workload: Workload, seed: int) -> Columns:
    """Synthetic rows, which have masked actions already, with padding and observations past the normalizer's clip."""
    columns = synthetic_rows(workload, workload.rows, np.random.default_rng(seed))
    for name, mean in start["Policy"].items():
        if found := re.search(r"processors\.(\d+)\.normalizer\.running_mean", name):
            deviation = (start["Policy"][name.replace("_mean", "_variance")] / workload.rows).sqrt()
            for moment in ("obs", "next_obs"):
                values = columns[f"{moment}/{found[1]}"]
                values[:] = mean.numpy() + 6 * deviation.numpy() * values
    columns["masks"][2::3] = 0
    return columns


def observations_in(columns: Columns) -> list[np.ndarray]:
    return [values for name, values in columns.items() if name.startswith("obs/")]


def _flat(tensors: list[torch.Tensor]) -> np.ndarray:
    return torch.cat([tensor.flatten().cpu() for tensor in tensors]).numpy()


def _outcome(learner: Learner, before: Checkpoint, statistics: list[dict[str, float]]) -> Outcome:
    after = learner.state_dict()
    outcome = {("statistics", name): np.array([float(each[name]) for each in statistics]) for name in statistics[0]}
    for section in (*learner.networks.sections(), *learner.networks.own_sections()):
        names = [name for name in before[section] if "normalizer" not in name]
        outcome["weights", section] = _flat([after[section][name] - before[section][name].cpu() for name in names])
    for group in learner.groups:
        slots = adam_slots(learner.state, group, live_sections(learner.state)).values()
        outcome["gradients", group.name] = _flat([slot["exp_avg"] for slot in slots])
    return outcome


def _acted(learner: Learner, columns: Columns) -> Outcome:
    action = learner.act(observations_in(columns), columns["action_masks"], columns.get("memories"))
    return {("actions", name): getattr(action, name) for name in ("continuous", "probabilities", "memories", "entropy")}


def _trials(learner: Learner, start: Checkpoint, mode: str) -> Iterator[tuple[str, Outcome]]:
    workload = learner.workload
    rows = synthetic_rows(workload, workload.rows, np.random.default_rng(1))
    learner.load_state_dict(start)
    learner.reseed(0)
    first = learner.step() if mode == "update" else _acted(learner, rows)
    learner.update_normalizer([2 * values + 1 for values in observations_in(rows)])
    if mode == "update":
        yield "ordinary state", _outcome(learner, start, [first, learner.step(), learner.step(2)])  # type: ignore[list-item]
    else:
        yield "ordinary state", _acted(learner, rows)
    extremes = learner.state.algorithm.extreme_states(start, workload, partial(_extreme_rows, start, workload))
    for turn, (state, rows) in enumerate(extremes):
        learner.load_state_dict(state)
        outcome = (
            _outcome(learner, state, [learner.update(Batch.from_columns(rows))])
            if mode == "update"
            else _acted(learner, rows)
        )
        yield f"extreme state {turn + 1}", outcome


def _error(kind: str, actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if kind in ("statistics", "actions"):
        return float((np.abs(actual - expected) / np.maximum(np.abs(expected), 0.1)).max(initial=0))
    # The floor is a few float32 roundings of a weight, for a network that hardly moves.
    floor = 1e-6 * math.sqrt(expected.size) if kind == "weights" else 1e-9
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), floor))


def record_reference(baseline: Learner, mode: str = "update") -> Reference:
    """The baseline's outcomes. Its state is as before afterwards."""
    own = baseline.state_dict()
    start = starting_state(baseline)
    start = _with_warm_adam(baseline, start) if mode == "update" else start
    reference = Reference(start, mode, dict(_trials(baseline, start, mode)))
    baseline.load_state_dict(own)
    return reference


def check(learner: Learner, reference: Reference) -> Check:
    """Take the very learner that will be timed through the trials. Its state is as before afterwards."""
    own, worst = learner.state_dict(), dict[str, float]()
    trials = _trials(learner, reference.start, reference.mode)
    try:
        for trial, expected in reference.outcomes.items():
            try:
                outcome = next(trials)[1]
            except ValueError as error:  # sacnb's own errors, such as losses that are not finite
                return Check(f"in the {trial}, {error}", worst)
            for (kind, name), values in expected.items():
                error_size = _error(kind, outcome.get((kind, name), np.empty(0)), values)
                if not math.isfinite(error_size):
                    return Check(f"in the {trial}, the {kind} ({name}) are missing or not finite", worst)
                worst[kind] = max(worst.get(kind, 0.0), error_size)
                if error_size > TOLERANCES[kind]:
                    limit = f"the limit is {TOLERANCES[kind]:g}"
                    return Check(f"in the {trial}, the {kind} differ by {error_size:.2g} ({name}); {limit}", worst)
        return Check(None, worst)
    finally:
        learner.load_state_dict(own)


def verify(workload: Workload, variant: Variant | Plan, mode: str = "update") -> Check:
    """Check a variant or a plan against the baseline in this process, as `bench` does in its workers."""
    reference = record_reference(build(workload), Method(mode=mode).mode)
    return check(build(workload, variant), reference)
