"""The optimizations that use the native engine: `native`, `lanes` and `products`."""

import importlib.util

from sacnb.core.plan import Plan, UpdateNote
from sacnb.core.threads import available_cores
from sacnb.core.workload import Workload
from sacnb.native.engine import NativeEngine, obstacle

from . import lean
from .catalogue import Chosen, Option, optimization
from .settings import on_gpu, unless_threads_are_chosen

FAMILY = "Fused"


def _unsuited(workload: Workload, chosen: Chosen) -> str | None:
    return obstacle(workload, is_float32=chosen.get("dtype") != "float64", is_on_cpu=not on_gpu(chosen))


@optimization(
    "The whole update as Numba kernels.",
    family=FAMILY,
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
    return plan.replace(UpdateNote(note), **unused)


@optimization(
    "Split native's batch over several cores.",
    family=FAMILY,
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
    family=FAMILY,
    option=Option.one_of("tiles", "blas", default="tiles"),
    includes=(native,),
    replaces=("tiles",),
    unsuited=_needs_blas,
)
def products(plan: Plan, source: str) -> Plan:
    return plan.replace(tiles=True, threads=1) if source == "tiles" else plan
