"""The cases of the equivalence check: their states, their rows, and the outcome that a learner gives in each."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .aliases import Array, Columns, NamedFloats
from .batch import Batch
from .checkpoint import live_sections, step_section
from .guard import Checkpoint
from .learner import Learner
from .networks import NamedTensors
from .rows import observations_in, synthetic_rows
from .workload import Workload

ORDINARY = "ordinary state"
ADAM_STEP_COUNTS = {"early": 1, "late": 100_000}  # with a large bias correction, and with none
WEIGHT_ROUNDING = 4 * 2.0**-23  # of a weight's value: float32 rounds it in each of a case's four updates
# A gradient this far below the others of its network may be nothing but rounding, as for the bias of attention's keys.
NEGLIGIBLE = 0.01


class Quantity(NamedTuple):
    """Related arrays that the check compares, such as the changes of one network's weights."""

    kind: str  # a key of the tolerances
    owner: str  # the network, if the arrays are its tensors
    arrays: Mapping[str, Array]
    roundings: Mapping[str, float] = {}  # the norm of the error that storing each array in float32 can cause


Outcome = list[Quantity]


def _perturbed_state(learner: Learner, seed: int) -> Checkpoint:
    """Return the learner's state, perturbed so that no two networks or coefficients are equal and a mix-up shows."""
    random = torch.Generator().manual_seed(seed)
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


def starting_state(baseline: Learner, seed: int) -> Checkpoint:
    """Return the state that every case is derived from. This changes the state of `baseline`.

    One update warms up Adam's second moments, and its first moments are zero. A new Adam steps by the gradient's sign
    alone, which turns a rounding error near zero into a whole step.
    """
    start = _perturbed_state(baseline, seed)
    baseline.load_state_dict(start)
    baseline.reseed(1)
    baseline.step()
    optimizers = {name: saved for name, saved in baseline.state_dict().items() if name.endswith("_optimizer")}
    for saved in optimizers.values():
        slots = saved["state"].values()
        largest = max((slot["exp_avg_sq"].mean() for slot in slots), default=0)
        for slot in slots:
            slot["exp_avg"].zero_()
            slot["exp_avg_sq"] += slot["exp_avg_sq"].mean() + NEGLIGIBLE**2 * largest
    return start | optimizers


def nudged(start: Checkpoint, seed: int, size: float) -> Checkpoint:
    """Return `start` with each weight changed at random, by about `size` times its value."""
    random = torch.Generator().manual_seed(seed)
    changed = {}
    for section, tensors in start.items():
        changed[section] = dict(tensors)
        for name, tensor in tensors.items():
            if "weight" in name or "bias" in name:
                changed[section][name] = tensor * (1 + size * torch.randn(tensor.shape, generator=random, device="cpu"))
    return changed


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


def _extreme_rows(start: Checkpoint, workload: Workload, seed: int, turn: int) -> Columns:
    """Return synthetic rows with masked actions, padding, shared goals, and values beyond the normalizer's clip."""
    columns = synthetic_rows(workload, workload.rows, np.random.default_rng([turn, seed]))
    for name, mean in start["Policy"].items():
        if found := re.search(r"processors\.(\d+)\.normalizer\.running_mean", name):
            deviation = (start["Policy"][name.replace("_mean", "_variance")] / workload.rows).sqrt()
            for values in (columns[column] for column in columns if column.endswith(f"obs/{found[1]}")):
                values[:] = mean.numpy() + 6 * deviation.numpy() * values
    for index in workload.goals:
        goals = columns[f"obs/{index}"]
        goals[:] = goals[np.arange(len(goals)) % 2]
    columns["masks"][2::3] = 0
    return columns


def _array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True).numpy()


def _updated(learner: Learner, before: Checkpoint, statistics: list[NamedFloats], moments: str) -> Outcome:
    """Return the outcome of updates: their statistics, the weight changes since `before`, and Adam's moments.

    `moments` is the kind of the quantities from Adam's moments.
    """
    reported = {name: np.array([update[name] for update in statistics]) for name in statistics[0]}
    outcome = [Quantity("statistics", "", reported)]
    adam = {parameter: slot for group in learner.groups for parameter, slot in group.slots().items()}
    sections = live_sections(learner.state) | learner.networks.own_sections()
    if moments == "gradients":
        for section in learner.state.algorithm.sections_without_gradient(learner.workload):
            del sections[section]
    for section, tensors in sections.items():
        weights = {name: _array(before[section][name]) for name in tensors if "normalizer" not in name}
        changes = {name: _array(tensors[name]) - values for name, values in weights.items()}
        roundings = {name: WEIGHT_ROUNDING * float(np.linalg.norm(values)) for name, values in weights.items()}
        outcome.append(Quantity("weights", section, changes, roundings))
        if slots := {name: adam[tensor] for name, tensor in tensors.items() if tensor in adam}:
            means = {name: _array(slot["exp_avg"]) for name, slot in slots.items()}
            spreads = {name: _array(slot["exp_avg_sq"].sqrt()) for name, slot in slots.items()}
            outcome.append(Quantity(moments, f"Adam's mean for {section}", means))
            outcome.append(Quantity(moments, f"Adam's spread for {section}", spreads))
    return outcome


def _updated_once(learner: Learner, state: Checkpoint, rows: Columns, moments: str = "gradients") -> Outcome:
    """Load `state`, update once on `rows`, and return the outcome."""
    learner.load_state_dict(state)
    return _updated(learner, state, [learner.update(Batch.from_columns(rows))], moments)


def _acted(learner: Learner, columns: Columns) -> Outcome:
    """Act on the observations in `columns`, and return the outcome."""
    action = learner.act(observations_in(columns), columns["action_masks"], columns.get("memories"))
    names = ("sampled", "probabilities", "memories", "entropy")
    return [Quantity("actions", "", {name: getattr(action, name) for name in names})]


def _ordinary(learner: Learner, start: Checkpoint, rows: Columns, seed: int) -> Outcome:
    """Return the outcome of acting twice and of updating four times. The normalizer changes during both.

    Acting comes first, so that it does not inherit the updates' rounding errors.
    """
    shifted = [2 * values + 1 for values in observations_in(rows)]
    learner.load_state_dict(start)
    learner.reseed(seed)
    _acted(learner, rows)  # exposes a variant that caches a stale normalizer
    learner.update_normalizer(shifted)
    actions = _acted(learner, rows)
    learner.load_state_dict(start)
    first = learner.step()
    learner.update_normalizer(shifted)
    return _updated(learner, start, [first, learner.step(), learner.step(2)], "gradients") + actions


def run_cases(learner: Learner, start: Checkpoint, seed: int) -> Iterator[tuple[str, Outcome]]:
    """Yield each case's name and outcome. The cases cover everything that training asks of a learner."""
    workload = learner.workload
    rows = synthetic_rows(workload, workload.rows, np.random.default_rng(seed + 1))
    yield ORDINARY, _ordinary(learner, start, rows, seed)
    extremes = learner.state.algorithm.extreme_states(start, workload, partial(_extreme_rows, start, workload, seed))
    for turn, (state, extreme_rows) in enumerate(extremes, start=1):
        learner.load_state_dict(state)
        actions = _acted(learner, extreme_rows)
        yield f"extreme state {turn}", _updated_once(learner, state, extreme_rows) + actions
    padding = rows | {"masks": np.zeros_like(rows["masks"])}  # no gradients, so this tests only Adam's constants
    for name, steps in ADAM_STEP_COUNTS.items():
        yield f"{name} Adam state", _updated_once(learner, _with_tiny_moments(start, steps), padding, "moments")
