"""Where a run's time went and what to change, without timing anything."""

from sacnb.files import PathLike
from sacnb.measure.run_figures import Diagnosis
from sacnb.runs.advice import advice_for
from sacnb.runs.answer import answer_for
from sacnb.runs.run import Run, read_run


def diagnosis_of(run: Run, is_timed: bool = False) -> Diagnosis:
    """`is_timed`: it goes beside a timing, so it need not ask for one."""
    times, has_trained = run.require_times(), not run.why_no_training
    return Diagnosis(
        run.name,
        times.total_seconds,
        dict(sorted(times.breakdown().items(), key=lambda part: -part[1])),
        max(0.0, times.loop_seconds - times.shortest_loop) if has_trained else 0.0,
        times.threaded,
        advice_for(run, times, is_timed) if has_trained and times.loop_seconds else [],
        answer_for(run),
    )


def diagnose(run: PathLike) -> Diagnosis:
    """From a `results/<run-id>` folder, or from its timers.json alone."""
    return diagnosis_of(read_run(run))
