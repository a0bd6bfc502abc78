"""From a run's folder to a result with its diagnosis and its projection."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.measure import summary
from sacnb.measure.monitor import Monitor
from sacnb.measure.results import Result
from sacnb.measure.run_figures import Advice, RunProjection
from sacnb.measure.runner import Variants, bench
from sacnb.measure.timings import Measurement
from sacnb.optimizations.settings import no_gpu
from sacnb.runs import probes
from sacnb.runs.diagnosis import diagnosis_of
from sacnb.runs.projection import Costs, agents_to_time, projection_of, updates_to_project
from sacnb.runs.run import Run, read_run
from sacnb.workloads.load import load_workload
from sacnb.workloads.workload import Workload

MOST_STEPS = 256  # in the trajectory that is timed


def default_variants() -> list[str]:
    """With a GPU they answer "CPU or GPU?", for ML-Agents and for sacnb."""
    return ["fast"] if no_gpu() else ["fast", "device=cuda", "fast+device=cuda"]


def _device(variant: Measurement) -> str:
    return "cuda" if "device=cuda" in variant.parts else "cpu"


class Forecast:
    def __init__(self, run: Run, workload: Workload) -> None:
        self.run, self.workload = run, workload
        self.steps = min(run.steps_per_trajectory(workload.name), MOST_STEPS)
        self.diagnosis = diagnosis_of(run) if run.times else None

    def _costs(self, variant: Measurement) -> Costs:
        acting, recording, slicing = (variant.probes[name] for name in ("acting", "recording", "slicing"))
        calls = variant.median or 0, acting, recording / self.steps, slicing / probes.SLICES
        return Costs(*calls, variant.setup_seconds or 0, is_native="native" in variant.parts)

    def _projection(self, result: Result) -> RunProjection:
        """For the variant that would end the run soonest."""
        updates_to_project(self.run, self.workload)
        if result.method.mode != "update":
            raise InputError("it needs timings of the update")
        if result.disturbed or result.stopped:
            raise InputError("the machine was too busy" if result.disturbed else "the timing was stopped")
        if not (candidates := summary.candidates(result)):
            raise InputError("there is no verified variant to recommend")
        baseline = self._costs(result.variants[0])
        projections = (
            projection_of(self.run, self.workload, each.label, _device(each), baseline, self._costs(each))
            for each in candidates
        )
        return min(projections, key=lambda projection: projection.after_seconds)

    def _finished(self, result: Result) -> Result:
        result.diagnosis = diagnosis = self.diagnosis
        try:
            result.projection = self._projection(result)
        except InputError as error:
            result.notes.append(f"No projection: {error}.")
        if diagnosis and self.run.times and self.run.device not in map(_device, result.variants):
            text = (
                f"The run trained on {self.run.device}, which was not measured here: only its timers tell that speed."
            )
            result.diagnosis = replace(diagnosis, advice=[*diagnosis.advice, Advice(0.0, "unmeasured device", text)])
        return result

    def measure(self, compare: Callable[..., Result], monitor: Monitor | None = None) -> Result:
        """`compare` is `bench` or `tune` with its own arguments."""
        calls = {
            "acting": partial(probes.acting, agents_to_time(self.run)),
            "recording": partial(probes.recording, self.steps),
            "slicing": probes.slicing,
        }
        return self._finished(compare(monitor=monitor, probes=calls if self.run.times else {}))


def project(
    run: PathLike,
    variants: Variants | None = None,
    *,
    workload: Workload | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> Result:
    """Time variants on a run's own workload. The result has the run's `diagnosis`, and a `projection` of its time.

    `run` is a `results/<run-id>` folder, or with a `workload` its timers.json. `options` are those of `bench`.
    """
    workload = workload or load_workload(run=run)
    compare = partial(bench, workload, variants or default_variants(), **options)
    return Forecast(read_run(run), workload).measure(compare, monitor)
