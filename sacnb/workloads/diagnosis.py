"""Where a run's time went and what to change, without timing anything; and two runs side by side."""

import textwrap
from dataclasses import dataclass

from sacnb import markup
from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.text import duration, plain_table, significant
from sacnb.workloads.advice import Advice, advice_for, trainer_seconds
from sacnb.workloads.run import NO_TIMERS, Run, read_run
from sacnb.workloads.timers import RunTimes

_LABELS = {"environment": "waiting for Unity", "sampling around it": "work around the update"}


def label_of(part: str) -> str:
    return _LABELS.get(part, part)


@dataclass(frozen=True)
class Diagnosis:
    run: str
    total_seconds: float
    seconds: dict[str, float]  # by part, the longest first
    most_saved_seconds: float  # by any trainer
    threaded: bool
    advice: list[Advice]

    @property
    def headline(self) -> str:
        fastest = self.total_seconds - self.most_saved_seconds
        return (
            f"{self.run} took {duration(self.total_seconds)}. With a trainer that cost nothing, it would have taken "
            f"{duration(fastest)}." + " It was threaded, so the parts overlap." * self.threaded
        )

    def _rows(self) -> list[tuple[str, float, str]]:
        return [(label_of(part), own / self.total_seconds, duration(own)) for part, own in self.seconds.items()]

    def __str__(self) -> str:
        table = plain_table(
            [(name, f"{share:4.0%}", time, "#" * round(40 * share)) for name, share, time in self._rows()]
        )
        advice = (
            textwrap.fill(f"{n}. {each.text}", 110, subsequent_indent="   ") for n, each in enumerate(self.advice, 1)
        )
        return "\n\n".join(filter(None, [self.headline, table, "\n".join(advice)]))

    def html(self) -> str:
        return (
            markup.headline(self.headline)
            + markup.bars(self._rows())
            + markup.bullets((each.text for each in self.advice), "")
        )

    def _repr_html_(self) -> str:
        return markup.styled(self.html())


def _times_of(run: Run) -> RunTimes:
    if not run.times:
        raise InputError(f"{run.name}: {NO_TIMERS}")
    return run.times


def diagnosis_of(run: Run) -> Diagnosis:
    times = _times_of(run)
    parts = dict(sorted(times.breakdown().items(), key=lambda part: -part[1]))
    return Diagnosis(
        run.name, times.total_seconds, parts, trainer_seconds(times), times.threaded, advice_for(run, times)
    )


def diagnose(run: PathLike) -> Diagnosis:
    """From a `results/<run-id>` folder, or from its timers.json alone."""
    return diagnosis_of(read_run(run))


@dataclass(frozen=True)
class RunComparison:
    names: tuple[str, str]
    steps: tuple[int, int]
    ms_per_step: dict[str, tuple[float, float]]  # by part, and then "whole run"

    @property
    def headline(self) -> str:
        first, second = self.ms_per_step["whole run"]
        return (
            f"Per step, {self.names[1]} ({self.steps[1]:,} steps) ran at {significant(first / second)}x the speed of "
            f"{self.names[0]} ({self.steps[0]:,} steps)."
        )

    def _rows(self) -> list[tuple[str, ...]]:
        rows = [
            (
                label_of(part),
                *(significant(own) if own else "" for own in both),
                f"{significant(both[0] / both[1])}x" if all(both) else "",
            )
            for part, both in self.ms_per_step.items()
        ]
        return [("ms per step", *self.names, "speed"), *rows]

    def __str__(self) -> str:
        return f"{self.headline}\n\n{plain_table(self._rows())}"

    def _repr_html_(self) -> str:
        return markup.styled(markup.headline(self.headline), markup.table(self._rows()))


def _ms_per_step(run: Run) -> dict[str, float]:
    times = _times_of(run)
    if run.steps <= 0:
        raise InputError(f"{run.name}: its files do not tell how many steps it made")
    parts = times.breakdown() | {"whole run": times.total_seconds}
    return {part: 1e3 * seconds / run.steps for part, seconds in parts.items()}


def compare_runs(first: PathLike, second: PathLike) -> RunComparison:
    """Part by part, per environment step, so that the runs may differ in length."""
    one, other = read_run(first), read_run(second)
    ones, others = _ms_per_step(one), _ms_per_step(other)
    parts = sorted(ones | others, key=lambda part: (part == "whole run", -ones.get(part, 0)))
    figures = {part: (ones.get(part, 0.0), others.get(part, 0.0)) for part in parts}
    return RunComparison((one.name, other.name), (one.steps, other.steps), figures)
