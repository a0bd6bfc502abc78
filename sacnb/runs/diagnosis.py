"""Where a run's time went and what to change, without timing anything."""

from sacnb.files import PathLike
from sacnb.measure.run_figures import Diagnosis
from sacnb.runs.advice import advice_for, trainer_seconds
from sacnb.runs.run import Run, read_run


def diagnosis_of(run: Run) -> Diagnosis:
    times = run.require_times()
    parts = dict(sorted(times.breakdown().items(), key=lambda part: -part[1]))
    return Diagnosis(
        run.name, times.total_seconds, parts, trainer_seconds(times), times.threaded, advice_for(run, times)
    )


def diagnose(run: PathLike) -> Diagnosis:
    """From a `results/<run-id>` folder, or from its timers.json alone."""
    return diagnosis_of(read_run(run))
