"""What a result stores about the run that its workload came from. `sacnb.runs` computes these."""

import textwrap
from dataclasses import dataclass

from sacnb import markup
from sacnb.text import duration, plain_table, significant

HEADINGS = ("part", "calls", "the run's ms", "baseline's ms", "variant's ms", "before", "after")
_LABELS = {"environment": "waiting for Unity", "sampling around it": "work around the update"}


def label_of(part: str) -> str:
    return _LABELS.get(part, part)


@dataclass(frozen=True)
class Advice:
    seconds: float  # at stake
    topic: str
    text: str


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
        headline = f"{self.run} took {duration(self.total_seconds)}."
        headline += f" With a trainer that cost nothing, it would have taken {duration(fastest)}."
        if self.threaded:
            headline += " It was threaded, so the parts overlap."
        return headline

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


@dataclass(frozen=True)
class Part:
    name: str
    before_seconds: float
    after_seconds: float
    calls: int = 0  # 0: it was not measured here
    baseline_ms: float | None = None
    variant_ms: float | None = None

    def row(self) -> tuple[str, ...]:
        each = (1e3 * self.before_seconds / self.calls if self.calls else None, self.baseline_ms, self.variant_ms)
        times = (duration(seconds) if seconds else "" for seconds in (self.before_seconds, self.after_seconds))
        return (
            self.name,
            f"{self.calls:,}" if self.calls else "",
            *(significant(ms) if ms else "" for ms in each),
            *times,
        )


@dataclass(frozen=True)
class RunProjection:
    variant: str
    before_seconds: float
    after_seconds: float
    range_seconds: tuple[float, float] | None  # where the run's machine or device was not like this one
    parts: list[Part]
    assumptions: list[str]

    @property
    def headline(self) -> str:
        after = f"about {duration(self.after_seconds)} ({significant(self.before_seconds / self.after_seconds, 2)}x)"
        if self.range_seconds and len(bounds := dict.fromkeys(map(duration, self.range_seconds))) > 1:
            after += f", and between {' and '.join(bounds)} on the run's own machine"
        return f"This run took {duration(self.before_seconds)}; with {self.variant} it would take {after}."

    def _rows(self) -> list[tuple[str, ...]]:
        return [HEADINGS, *(part.row() for part in self.parts)]

    def __str__(self) -> str:
        assumptions = (textwrap.fill(f"- {each}", 110, subsequent_indent="  ") for each in self.assumptions)
        return "\n\n".join([self.headline, plain_table(self._rows()), "\n".join(assumptions)])

    def html(self) -> str:
        return markup.headline(self.headline) + markup.table(self._rows()) + markup.bullets(self.assumptions)

    def _repr_html_(self) -> str:
        return markup.styled(self.html())
