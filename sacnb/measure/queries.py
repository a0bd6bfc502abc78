"""Questions about one variant that need a learner but no timing. A worker answers, so a stop ends them at once."""

from sacnb.errors import RefusedError
from sacnb.measure.monitor import Monitor
from sacnb.measure.processes import Worker, WorkerError, Workers
from sacnb.measure.timings import Method
from sacnb.optimizations.variants import own_optimizations, why_not
from sacnb.workloads.workload import Workload


def _refuse_early(workload: Workload, variant: str) -> None:
    if reason := why_not(workload, variant):
        raise RefusedError(reason)


def _prepare(worker: Worker, workload: Workload, variant: str) -> None:
    worker.monitor.report(0, f"Setting up {variant}")
    worker.ask("prepare", workload, variant, Method(), own_optimizations(variant), timeout=Method.timeout)


def graphs_of(workload: Workload, variant: str, monitor: Monitor) -> dict[str, str]:
    """The TorchScript of each pass that has any."""
    _refuse_early(workload, variant)
    with Workers(monitor) as workers:
        (worker,) = workers.take(1)
        _prepare(worker, workload, variant)
        return worker.ask("graphs", variant, timeout=Method.timeout)


def require_equivalence(workload: Workload, variant: str, monitor: Monitor) -> None:
    _refuse_early(workload, variant)
    with Workers(monitor) as workers:
        (worker,) = workers.take(1)
        _prepare(worker, workload, "baseline")
        reference = worker.ask("reference", "baseline", timeout=Method.timeout)
        try:
            _prepare(worker, workload, variant)
            problem, _ = worker.ask("check", variant, reference, timeout=Method.timeout)
        except WorkerError as error:
            problem = str(error)
    if problem:
        raise RefusedError(f"{variant} failed the check against the baseline: {problem}")
