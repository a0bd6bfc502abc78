"""The cases of the equivalence check: their states, their rows and the outcomes recorded for each."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from .batch import Batch
from .checkpoint import live_sections, step_section
from .guard import Checkpoint
from .learner import Learner
from .rows import observations_in, synthetic_rows
from .workload import Columns, Workload

Outcome = dict[tuple[str, str], np.ndarray]  # by kind and name
ADAM_STEP_COUNTS = {"early": 1, "late": 100_000}  # with a large bias correction, and with none


def _perturbed_state(learner: Learner) -> Checkpoint:
    """Return the learner's state, perturbed so that no two networks or coefficients are equal and a mix-up shows."""
    random = torch.Generator().manual_seed(0)
    workload = learner.workload
    state = learner.state_dict()
    targets = {id(target) for target, _ in learner.networks.followers()}
    start: Checkpoint = {}
    for section, members in learner.networks.sections().items():
        is_target = any(id(network) in targets for network in members.values())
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


def _with_warm_adam(baseline: Learner, start: Checkpoint) -> Checkpoint:
    """Return `start` with Adam's second moments warmed up by one update, and its first moments at zero.

    A new Adam steps by the gradient's sign alone, which turns a rounding error near zero into a whole step.
    """
    baseline.load_state_dict(start)
    baseline.reseed(1)
    baseline.step()
    optimizers = {name: saved for name, saved in baseline.state_dict().items() if name.endswith("_optimizer")}
    for saved in optimizers.values():
        for slot in saved["state"].values():
            slot["exp_avg"].zero_()
            slot["exp_avg_sq"] += slot["exp_avg_sq"].mean()
    return start | optimizers


def starting_state(baseline: Learner) -> Checkpoint:
    """Return the state that every case is derived from. This changes the state of `baseline`."""
    return _with_warm_adam(baseline, _perturbed_state(baseline))


def _with_tiny_moments(start: Checkpoint, steps: int) -> Checkpoint:
    """Return `start` with Adam's moments as if the gradients had been about the size of Adam's epsilon."""
    random = torch.Generator().manual_seed(steps)

    def tiny(like: torch.Tensor) -> dict[str, torch.Tensor]:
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


def _flat(tensors: list[torch.Tensor]) -> np.ndarray:
    return torch.cat([tensor.flatten().cpu() for tensor in tensors]).numpy()


def _moments_by_section(learner: Learner) -> dict[str, tuple[list[torch.Tensor], list[torch.Tensor]]]:
    """Return Adam's first and second moments, grouped by checkpoint section.

    One Adam may train several networks, and a large gradient in one would hide an error in another.
    """
    moments = {
        id(parameter): (mean, square)
        for group in learner.groups
        for parameter, mean, square in zip(group.parameters, group.means, group.squares, strict=True)
    }
    found = {
        section: [moments[id(tensor)] for tensor in tensors.values() if id(tensor) in moments]
        for section, tensors in (live_sections(learner.state) | learner.networks.own_sections()).items()
    }
    return {
        section: ([mean for mean, _ in pairs], [square for _, square in pairs])
        for section, pairs in found.items()
        if pairs
    }


def _updated(learner: Learner, before: Checkpoint, statistics: list[dict[str, float]], moments: str) -> Outcome:
    """Return the outcome of updates: their statistics, the weight changes since `before`, and Adam's moments.

    `moments` is the key in `TOLERANCES` that applies to Adam's moments.
    """
    after = learner.state_dict()
    outcome = {("statistics", name): np.array([float(update[name]) for update in statistics]) for name in statistics[0]}
    for section in (*learner.networks.sections(), *learner.networks.own_sections()):
        names = [name for name in before[section] if "normalizer" not in name]
        outcome["weights", section] = _flat([after[section][name] - before[section][name].cpu() for name in names])
    for section, (means, squares) in _moments_by_section(learner).items():
        outcome[moments, f"Adam's mean for {section}"] = _flat(means)
        outcome[moments, f"Adam's spread for {section}"] = np.sqrt(_flat(squares))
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


def run_cases(learner: Learner, start: Checkpoint) -> Iterator[tuple[str, Outcome]]:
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
