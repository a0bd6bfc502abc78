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
from sacnb.measure.runner import Probes, Variants, bench
from sacnb.measure.timings import Measurement
from sacnb.optimizations.settings import no_gpu
from sacnb.runs import probes
from sacnb.runs.answer import answer_for
from sacnb.runs.diagnosis import diagnosis_of
from sacnb.runs.overlap import Cost
from sacnb.runs.projection import Costs, agents_to_time, projection_of, updates_to_project
from sacnb.runs.run import Run, read_run
from sacnb.workloads.load import load_workload
from sacnb.workloads.workload import Workload

MOST_STEPS = 256  # in the trajectory that is timed
LONGEST_PAUSE, MOST_PLAYERS = 0.003, 16  # between the steps that are timed, and in one of them


def default_variants() -> list[str]:
    """With a GPU they answer "CPU or GPU?", for ML-Agents and for sacnb."""
    return ["fast"] if no_gpu() else ["fast", "device=cuda", "fast+device=cuda"]


def _device(variant: Measurement) -> str:
    return "cuda" if "device=cuda" in variant.parts else "cpu"


class Forecast:
    def __init__(self, run: Run, workload: Workload) -> None:
        self.run, self.workload = run, workload
        self.steps = min(run.steps_per_trajectory(workload.name), MOST_STEPS)
        self.diagnosis = diagnosis_of(run, is_timed=True) if run.times else None

    def _costs(self, variant: Measurement) -> Costs:
        timed, players = variant.probes, self.run.require_times().players

        def of_a_batch(name: str) -> Cost:
            one, many = timed[name], timed.get(f"{name} all", timed[name])
            return Cost(one, one + (many - one) * (players - 1) / max(1, min(players, MOST_PLAYERS) - 1))

        return Costs(
            variant.median or 0,
            timed["acting"],
            of_a_batch("answering"),
            of_a_batch("collecting"),
            timed["recording"] / self.steps,
            timed["slicing"] / probes.SLICES,
            variant.setup_seconds or 0,
            is_native="native" in variant.parts,
        )

    def _projection(self, result: Result) -> RunProjection:
        """For the variant that would end the run soonest."""
        updates_to_project(self.run, self.workload)
        if result.method.mode != "update":
            raise InputError("it needs timings of the update")
        if result.stopped:
            raise InputError("the timing was stopped")
        if not (candidates := summary.candidates(result)):
            raise InputError("there is no verified variant to recommend")
        baseline, is_rough = self._costs(result.variants[0]), result.disturbed
        projections = (
            projection_of(self.run, self.workload, each.label, _device(each), baseline, self._costs(each), is_rough)
            for each in candidates
        )
        return min(projections, key=lambda projection: projection.after_seconds)

    def _finished(self, result: Result) -> Result:
        try:
            result.projection = self._projection(result)
        except InputError as error:
            result.notes.append(f"{summary.NO_PROJECTION}: {error}.")
        if self.diagnosis:
            advice = list(self.diagnosis.advice)
            if self.run.device not in map(_device, result.variants):
                text = f"{self.run.device_sentence}. That device was not measured here."
                advice.append(Advice(0.0, "unmeasured device", text))
            result.diagnosis = replace(self.diagnosis, advice=advice, answer=answer_for(self.run, result.projection))
        return result

    def _probes(self) -> Probes:
        try:
            times, _ = updates_to_project(self.run, self.workload)
        except InputError:
            return {}
        agents = agents_to_time(self.run)
        pause = min(times.step_seconds, LONGEST_PAUSE)
        calls: dict[str, Any] = {"acting": partial(probes.acting, agents), "slicing": probes.slicing}
        for probe in (probes.answering, probes.collecting):
            calls[probe.__name__] = partial(probe, agents, 1, pause)
            if times.players > 1:
                calls[f"{probe.__name__} all"] = partial(probe, agents, min(times.players, MOST_PLAYERS), pause)
        return calls | {"recording": partial(probes.recording, self.steps, pause)}

    def measure(self, compare: Callable[..., Result], monitor: Monitor | None = None) -> Result:
        """`compare` is `bench` or `tune` with its own arguments."""
        return self._finished(compare(monitor=monitor, probes=self._probes()))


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
