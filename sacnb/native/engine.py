"""The `native` engine and its self-test.

Importing this module does not load Numba. Numba loads when the engine starts.
"""

import pkgutil
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from sacnb.core.adam import no_fused_adam_on_cpu, one_kernel_adam
from sacnb.core.algorithm import LearnerState
from sacnb.core.errors import RefusedError
from sacnb.core.layers import Tensors
from sacnb.core.learner import Learner
from sacnb.core.plan import Engine, Plan, Runner
from sacnb.core.workload import Workload

# Each algorithm's `LossHead`. Given by name, because importing one loads Numba.
HEADS = {"sac": "sacnb.native.sac:SacHead", "ppo": "sacnb.native.ppo:PpoHead"}

# The self-test's sizes and tolerance.
ROWS = 8
OBSERVED = 4
IMAGE = (1, 20, 24)
ENTITIES = (3, 2)
SELF_TEST_TOLERANCE = 0.02  # the equivalence check's tolerance for gradients


def obstacle(workload: Workload, is_float32: bool, is_on_cpu: bool) -> str | None:
    """Return why the native engine cannot run this workload, precision or device, or None if it can."""
    if workload.trainer_type not in HEADS:
        return f"it has no kernels for {workload.algorithm.title}"
    if workload.has_hypernetwork:
        lacking = "a hypernetwork"
    elif workload.memory_size and workload.work.shares_body:
        lacking = "a shared critic with memory"
    elif not is_float32:
        lacking = "float64"
    elif not is_on_cpu:
        lacking = "a GPU"
    else:
        return None
    return f"it covers vectors, entities and images in float32 on the CPU, not {lacking}"


class NativeEngine(Engine):
    """The engine that computes updates and actions with Numba kernels."""

    name = "native"
    honours = (
        "threads", "interop_threads", "lanes", "tiles", "dtype", "device", "replay", "shared_normalizer", "engine",
        "acting",
    )  # fmt: skip

    def self_test(self, workload: Workload, plan: Plan) -> None:
        """Compare one small update with torch's; raise `RefusedError` if they differ.

        The engine relies on internals of Numba and llvmlite, which can change between versions.
        """
        _compare_with_torch(_miniature(workload), plan.tiles, plan.threads)

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        from .runner import NativeRunner

        if reason := obstacle(state.workload, plan.dtype == torch.float32, plan.device == "cpu"):
            raise RefusedError(f"native cannot run: {reason}")
        return NativeRunner(state, plan, pkgutil.resolve_name(HEADS[state.workload.trainer_type]))


def _miniature(workload: Workload) -> Workload:
    """Return a tiny workload that uses the same kernels as `workload`."""
    return Workload(
        "self-test",
        observations=((OBSERVED,), *[IMAGE] * workload.has_images, *[ENTITIES] * workload.has_entities),
        continuous=2 if workload.continuous else 0,
        branches=(3,) if workload.branches else (),
        batch_size=ROWS,
        hidden_units=8,
        vis_encode_type="resnet" if workload.vis_encode_type == "resnet" else "simple",
        normalize=workload.normalize,
        memory_size=4 if workload.memory_size else 0,
        sequence_length=2,
        replay_size=ROWS,
        trainer_type=workload.trainer_type,
    )


def _values(learner: Learner, obs: Tensors) -> np.ndarray:
    """Return the value estimates that a recorder would get. With an LSTM, those never come from this engine."""
    if learner.workload.memory_size:
        return np.zeros(0)
    if learner.plan.engine:
        return np.asarray(learner.runner.values([values.numpy() for values in obs]))
    return learner.networks.value.estimates(obs).numpy()


def _outcome(workload: Workload, plan: Plan) -> dict[str, np.ndarray]:
    """Act and update once under `plan`; return the actions, values, losses, gradients and weight changes."""
    learner = Learner(workload, plan, 0, ROWS)
    learner.fill_replay(0)
    obs = learner.sample().obs
    action = learner.act([values.numpy() for values in obs])
    values = _values(learner, obs)
    before = parameters_to_vector(learner.networks.parameters())
    losses = np.array(list(learner.step().values()))
    steps = parameters_to_vector(learner.networks.parameters()) - before
    gradients = parameters_to_vector(mean for group in learner.groups for mean in group.means)
    actions = np.hstack([action.sampled, action.probabilities])
    changes = {"gradients": gradients.numpy(), "steps": steps.detach().numpy()}
    return {"actions": actions, "values": values, "losses": losses} | changes


@cache
def _compare_with_torch(miniature: Workload, tiles: bool, threads: int) -> None:
    plain = Plan(threads=threads)
    on_torch = plain if no_fused_adam_on_cpu() else plain.replace(adam=one_kernel_adam)  # torch.optim is slow to import
    expected = _outcome(miniature, on_torch)
    actual = _outcome(miniature, replace(plain, engine=NativeEngine(), shared_normalizer=True, tiles=tiles))
    for name, values in expected.items():
        if not np.linalg.norm(actual[name] - values) <= SELF_TEST_TOLERANCE * np.linalg.norm(values):
            raise RefusedError(f"in its self-test, the {name} differ from torch's")
