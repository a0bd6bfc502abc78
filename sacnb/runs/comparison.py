"""Two runs side by side."""

from dataclasses import dataclass

from sacnb import markup
from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.measure.run_figures import label_of
from sacnb.runs.run import Run, read_run
from sacnb.text import plain_table, significant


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
    times = run.require_times()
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
