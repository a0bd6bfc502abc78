"""Graph optimizations: TorchScript (trace, script, fork), torch.compile and CUDA graphs.

No `torch.jit` name is touched at import, so this module also loads on a torch without TorchScript.
"""

import atexit
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from sacnb.core.errors import describe
from sacnb.core.graph.convert import ToCompiled, ToTorchScript
from sacnb.core.graph.runner import CudaGraphRunner
from sacnb.core.layers import Tensors
from sacnb.core.networks import Networks, Pass, Passes
from sacnb.core.plan import Plan, UpdateCaution, UpdateNote
from sacnb.core.threads import let_forks_settle
from sacnb.core.torch_engine import TorchEngine, full_float32
from sacnb.core.workload import Workload

from .catalogue import FORKS, THREADS, Chosen, Option, optimization
from .lean import fused_adam
from .settings import no_gpu, on_gpu

FAMILY = "Graphs"
WHOLE = "update"
SCOPE = Option.one_of(
    WHOLE, "all", "policy", "q", default="all", labels=("whole update", "each network", "policy only", "Q only")
)
WHOLE_FORBIDS = {
    "wrap": "the graph of the whole update already covers every network",
    THREADS: "the whole update is recorded on one thread; under TorchScript, fork runs its parts side by side",
}
WHOLE_DECLARES = {"replaces": ("capture",), "forbids": WHOLE_FORBIDS}
COMPILE_FORBIDS = {
    THREADS: "torch.compile is not safe to trigger from several threads",
    FORKS: "torch.compile does not run forks in parallel",
}
ONE_PHASE = UpdateNote("One graph fuses every phase after sampling.")
SERIAL_FORK = UpdateCaution(
    "fork runs serially here: it is parallel only where jit_script or jit_trace covers the forked passes."
)


def _negated(values: Tensor) -> Tensor:
    return -values


@cache
def _failure_of(script: Any, trace: Any, fork: Any, wait: Any) -> str | None:
    """Try TorchScript on a tiny function; return the first line of any error, or None.

    The entry points are arguments so that replacing one bypasses the cached result.
    """
    example = torch.ones(1, device="cpu")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            script(_negated)(trace(_negated, example)(wait(fork(_negated, example))))
    except Exception as error:
        return describe(error).partition("\n")[0]
    return None


def no_torchscript() -> str | None:
    """Return why TorchScript is unavailable, or None."""
    entry_points = [getattr(getattr(torch, "jit", None), name, None) for name in ("script", "trace", "fork", "wait")]
    if None in entry_points:
        return f"torch {torch.__version__} has no TorchScript"
    failure = _failure_of(*entry_points)
    return failure and f"TorchScript does not work in this torch {torch.__version__} ({failure})"


def _empty_scope(name: str, workload: Workload, chosen: Chosen) -> str | None:
    """Return why the scope chosen for optimization `name` does not suit the algorithm, or None."""
    algorithm = workload.algorithm
    if algorithm.work(workload).has_q or chosen[name] in ("all", WHOLE):
        return None
    if chosen[name] == "q":
        return f"{algorithm.title} has no Q networks"
    if "fork" in chosen:
        return f"{algorithm.title}'s forks hold {algorithm.forked_passes}, so it has to cover all networks"
    return None


def one_pass_only(workload: Workload, chosen: Chosen) -> str | None:
    """Return a refusal if the update has only one forward pass, and so nothing to run in parallel; else None."""
    work = workload.work
    if work.networks == 1 and (not work.repeats_passes or "no_wasted_passes" in chosen):
        return f"with one network and no repeats, {workload.algorithm.title} has only one pass"
    return None


@dataclass(frozen=True)
class Wrapping:
    """A `wrap` strategy that converts the networks whose role is in `scope`."""

    convert: Callable[[nn.Module, tuple], Any]  # takes a module and example inputs
    scope: str

    @property
    def name(self) -> str:
        return f"{self.convert.__name__}({self.scope})"

    def __call__(self, module: nn.Module, role: str, example: tuple) -> nn.Module:
        if self.scope not in ("all", role):
            return module
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(deprecated|torch.jit)")  # the docs mention the deprecation
            return self.convert(module, example)


def _script(module: nn.Module, example: tuple) -> Any:
    return torch.jit.script(module)


def _trace(module: nn.Module, example: tuple) -> Any:
    with warnings.catch_warnings(), full_float32():  # a trace fixes the precision of a GPU's convolutions
        # nn.LSTM compares sizes in Python to validate its input; nothing that is computed depends on that.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="torch.nn.modules.rnn")
        return torch.jit.trace(module, example, strict=False, check_trace=False)


@optimization(
    "Record the operators of one call.",
    family=FAMILY,
    option=SCOPE,
    replaces="wrap",
    unavailable=no_torchscript,
    unsuited=partial(_empty_scope, "jit_trace"),
    by_value={WHOLE: WHOLE_DECLARES},
)
def jit_trace(plan: Plan, scope: str) -> Plan:
    if scope == WHOLE:
        return plan.replace(ONE_PHASE, capture=ToTorchScript(traces=True))
    return plan.replace(wrap=Wrapping(_trace, scope))


@optimization(
    "Compile the source to TorchScript.",
    family=FAMILY,
    option=SCOPE,
    replaces="wrap",
    unavailable=no_torchscript,
    unsuited=partial(_empty_scope, "jit_script"),
    by_value={WHOLE: WHOLE_DECLARES},
)
def jit_script(plan: Plan, scope: str) -> Plan:
    if scope == WHOLE:
        return plan.replace(ONE_PHASE, capture=ToTorchScript(traces=False))
    return plan.replace(wrap=Wrapping(_script, scope))


class ForkedPasses(Pass):
    """One pass that runs several passes as TorchScript futures, and joins their output lists."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        super().__init__()
        self.passes = nn.ModuleList(passes)

    def forward(self, inputs: Tensors, first: Tensor, second: Tensor, third: Tensor) -> Tensors:
        futures: list[torch.jit.Future[Tensors]] = []
        for one_pass in self.passes:
            if one_pass.needs_grad:
                futures.append(torch.jit.fork(one_pass, inputs, first, second, third))
            else:
                with torch.no_grad():
                    futures.append(torch.jit.fork(one_pass, inputs, first, second, third))
        values: Tensors = []
        for future in futures:
            values += torch.jit.wait(future)
        return values


@cache
def _settle_at_exit() -> None:
    atexit.register(let_forks_settle)


def _forked(q_passes: Callable[[Networks], Passes], networks: Networks) -> Passes:
    passes, encoders = q_passes(networks)
    return Passes([ForkedPasses(passes)], encoders)


@optimization(
    "Run a graph's independent parts as TorchScript futures.",
    family=FAMILY,
    uses=("q_passes", FORKS),
    unsuited=one_pass_only,
    unavailable=no_torchscript,
)
def fork(plan: Plan) -> Plan:
    _settle_at_exit()
    if isinstance(plan.capture, ToTorchScript):
        return plan.replace(capture=replace(plan.capture, forks=True))
    wrap = plan.wrap
    in_torchscript = isinstance(wrap, Wrapping) and wrap.convert in (_script, _trace) and wrap.scope != "policy"
    note = "" if in_torchscript else SERIAL_FORK  # only there do forks run in parallel
    return plan.replace(q_passes=partial(_forked, plan.q_passes), note=note)


def _no_compiler() -> str | None:
    """Return why torch.compile is unavailable, or None."""
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(compiler):
        return f"torch.compile needs a C++ compiler, and {compiler} is not on the PATH"
    if sys.version_info >= (3, 12) and torch.__version__ < "2.4":
        return f"torch {torch.__version__} cannot compile on this Python"
    return None


def _compile(module: nn.Module, example: tuple) -> Any:
    # Past its limit of graphs per function, Dynamo would silently run eagerly.
    config: Any = __import__("torch._dynamo")._dynamo.config
    config.cache_size_limit = max(config.cache_size_limit, 256)
    return torch.compile(module, dynamic=False)


@optimization(
    "torch.compile, TorchScript's successor.",
    name="compile",
    family=FAMILY,
    option=SCOPE,
    replaces="wrap",
    forbids=COMPILE_FORBIDS,
    by_value={WHOLE: WHOLE_DECLARES | {"forbids": WHOLE_FORBIDS | COMPILE_FORBIDS}},
    typical_setup_seconds=30,
    unavailable=_no_compiler,
    unsuited=partial(_empty_scope, "compile"),
)
def compile_networks(plan: Plan, scope: str) -> Plan:
    if scope == WHOLE:
        return plan.replace(ONE_PHASE, capture=ToCompiled())
    return plan.replace(wrap=Wrapping(_compile, scope), note="torch.compile leaves any LSTM to run eagerly.")


@optimization(
    "Capture the update on a GPU, and replay it.",
    family="Fused",
    includes=fused_adam,
    replaces="engine",
    engine=TorchEngine("cuda_graphs", CudaGraphRunner),
    forbids={
        THREADS: "a capture follows one thread's stream",
        FORKS: "a capture follows one thread's stream",
        "wrap": "its graphs may be rebuilt during a capture",
    },
    unavailable=no_gpu,
    unsuited=lambda workload, chosen: None if on_gpu(chosen) else "it needs device=cuda",
)
def cuda_graphs(plan: Plan) -> Plan:
    return plan.replace(note=UpdateNote("One CUDA graph fuses every phase after conversion."))
