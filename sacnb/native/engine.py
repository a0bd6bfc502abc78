"""The `native` engine, its self-test, and the optimizations `native`, `lanes` and `products`.

Importing this module does not load Numba. Numba loads when the engine starts.
"""

import importlib.util
import pkgutil
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from sacnb.core import RefusedError, Workload
from sacnb.core.algorithm import LearnerState
from sacnb.core.learner import Learner
from sacnb.core.optimizations import lean
from sacnb.core.optimizations.catalogue import Chosen, Option, optimization
from sacnb.core.optimizations.settings import on_gpu, unless_threads_are_chosen
from sacnb.core.plan import Engine, Plan, Runner
from sacnb.core.threads import available_cores

# Each algorithm's `LossHead`. Given by name, because importing one loads Numba.
HEADS = {"sac": "sacnb.native.sac:SacHead", "ppo": "sacnb.native.ppo:PpoHead"}
FUSED_FAMILY = "Fused"

# The self-test's sizes and tolerance.
ROWS = 8
OBSERVED = 4
IMAGE = (1, 20, 24)
SELF_TEST_TOLERANCE = 0.02  # the equivalence check's tolerance for gradients


def obstacle(workload: Workload, is_float32: bool, is_on_cpu: bool) -> str | None:
    """Return why the native engine cannot run this workload, precision or device, or None if it can."""
    if workload.trainer_type not in HEADS:
        return f"it has no kernels for {workload.algorithm.title}"
    obstacles = {
        "resnet": workload.has_images and workload.vis_encode_type == "resnet",
        "variable-length observations": workload.has_entities,
        "a hypernetwork": workload.has_hypernetwork,
        "a shared critic with memory": workload.memory_size and workload.algorithm.work(workload).shares_body,
        "float64": not is_float32,
        "a GPU": not is_on_cpu,
    }
    found = [name for name, present in obstacles.items() if present]
    return f"it covers vectors and plain convolutions in float32 on the CPU, not {found[0]}" if found else None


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
        observations=((OBSERVED,), *[IMAGE] * workload.has_images),
        continuous=2 if workload.continuous else 0,
        branches=(3,) if workload.branches else (),
        batch_size=ROWS,
        hidden_units=8,
        normalize=workload.normalize,
        memory_size=4 if workload.memory_size else 0,
        sequence_length=2,
        replay_size=ROWS,
        trainer_type=workload.trainer_type,
    )


def _outcome(workload: Workload, plan: Plan) -> dict[str, np.ndarray]:
    """Act and update once under `plan`; return the actions, losses, gradients and weight changes."""
    learner = Learner(workload, plan, 0, ROWS)
    learner.fill_replay(0)
    action = learner.act([values.numpy() for values in learner.sample().obs])
    before = parameters_to_vector(learner.networks.parameters())
    losses = np.array(list(learner.step().values()))
    steps = parameters_to_vector(learner.networks.parameters()) - before
    gradients = parameters_to_vector(mean for group in learner.groups for mean in group.means)
    actions = np.hstack([action.sampled, action.probabilities])
    return {"actions": actions, "losses": losses, "gradients": gradients.numpy(), "steps": steps.detach().numpy()}


@cache
def _compare_with_torch(miniature: Workload, tiles: bool, threads: int) -> None:
    plain = Plan(threads=threads)
    on_torch = plain if lean.no_fused_adam_on_cpu() else lean.fused_adam(plain)  # torch.optim takes seconds to import
    expected = _outcome(miniature, on_torch)
    actual = _outcome(miniature, replace(plain, engine=NativeEngine(), shared_normalizer=True, tiles=tiles))
    for name, values in expected.items():
        if not np.linalg.norm(actual[name] - values) <= SELF_TEST_TOLERANCE * np.linalg.norm(values):
            raise RefusedError(f"in its self-test, the {name} differ from torch's")


def _unsuited(workload: Workload, chosen: Chosen) -> str | None:
    return obstacle(workload, is_float32=chosen.get("dtype") != "float64", is_on_cpu=not on_gpu(chosen))


@optimization(
    "The whole update as Numba kernels.",
    family=FUSED_FAMILY,
    includes=(lean.shared_normalizer, lean.no_wasted_passes, lean.no_wasted_gradients),
    replaces=("engine",),
    engine=NativeEngine(),
    unavailable=lambda: None if importlib.util.find_spec("numba") else "Numba is not installed",
    unsuited=_unsuited,
)
def native(plan: Plan) -> Plan:
    """Reset the torch strategies that the included optimizations set, since the kernels already skip that work."""
    unused = {name: getattr(Plan, name) for name in ("sync_normalizers", "q_passes", "descend")}
    note = "native fuses the forward passes, losses and backward passes into one phase, and all steps into another."
    return plan.replace(note, **unused)


@optimization(
    "Split native's batch over several cores.",
    family=FUSED_FAMILY,
    option=Option.count(default=str(max(2, min(available_cores(), 4)))),
    includes=(native,),
    replaces=("lanes",),
)
def lanes(plan: Plan, count: int) -> Plan:
    return unless_threads_are_chosen(plan.replace(lanes=count), 1)


def _needs_blas(workload: Workload, chosen: Chosen) -> str | None:
    """Return a refusal if tiles are combined with more than one intra-op thread, else None."""
    is_threaded = chosen.get("products") == "tiles" and chosen.get("threads", 1) > 1
    return "a tile runs on one thread, so use lanes, or products=blas" if is_threaded else None


@optimization(
    "native's matrix products, in tiles compiled for this processor or with SciPy's BLAS.",
    family=FUSED_FAMILY,
    option=Option.one_of("tiles", "blas", default="tiles"),
    includes=(native,),
    replaces=("tiles",),
    unsuited=_needs_blas,
)
def products(plan: Plan, source: str) -> Plan:
    return plan.replace(tiles=True, threads=1) if source == "tiles" else plan
