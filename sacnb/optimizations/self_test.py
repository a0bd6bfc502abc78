"""A quick trial of `native` before its first use, since it leans on Numba's and llvmlite's internals."""

from dataclasses import replace
from functools import cache

import numpy as np

from sacnb.core.plan import Plan
from sacnb.engines.native import NativeEngine
from sacnb.errors import RefusedError
from sacnb.learner import Learner
from sacnb.optimizations import lean
from sacnb.workloads.workload import Workload

ROWS, OBSERVED = 8, 4
TOLERANCE = 0.02  # as the check has for gradients


def _miniature(workload: Workload) -> Workload:
    """It needs the same kernels."""
    return Workload(
        "self-test",
        observations=((OBSERVED,),),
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
    learner = Learner(workload, plan, 0, ROWS)
    learner.fill_replay(0)
    action = learner.act([np.linspace(-1, 1, ROWS * OBSERVED).reshape(ROWS, OBSERVED)])
    before = np.concatenate([weight.detach().numpy().ravel() for weight in learner.networks.parameters()])
    losses = np.array(list(learner.step().values()))
    after = np.concatenate([weight.detach().numpy().ravel() for weight in learner.networks.parameters()])
    gradients = np.concatenate([mean.numpy().ravel() for group in learner.groups for mean in group.means])
    actions = np.hstack([action.sampled, action.probabilities])
    return {"actions": actions, "losses": losses, "gradients": gradients, "steps": after - before}


@cache
def _compare_with_torch(miniature: Workload, tiles: bool, threads: int) -> None:
    plain = Plan(threads=threads)
    on_torch = plain if lean.no_fused_adam_on_cpu() else lean.fused_adam(plain)  # torch.optim takes seconds to import
    expected = _outcome(miniature, on_torch)
    actual = _outcome(miniature, replace(plain, engine=NativeEngine(), shared_normalizer=True, tiles=tiles))
    for name, values in expected.items():
        if not np.linalg.norm(actual[name] - values) <= TOLERANCE * np.linalg.norm(values):
            raise RefusedError(f"in its self-test, the {name} differ from torch's")


def run_self_test(workload: Workload, plan: Plan) -> None:
    """It raises if the plan is native's, and that cannot load, compile or compute right here."""
    if isinstance(plan.engine, NativeEngine):
        _compare_with_torch(_miniature(workload), plan.tiles, plan.threads)
