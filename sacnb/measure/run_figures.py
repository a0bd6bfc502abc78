"""What a result stores about the run that its workload came from. `sacnb.runs` computes these."""

from dataclasses import dataclass, field

from sacnb import markup
from sacnb.text import duration, duration_range, plain_table, significant, wrapped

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
    answer: list[str] = field(default_factory=list)  # what it took, what it would take, and what to do next

    @property
    def _limit(self) -> str:
        fastest, sentences = self.total_seconds - self.most_saved_seconds, []
        if self.most_saved_seconds:
            sentences.append(f"With a trainer that cost nothing, it would have taken {duration(fastest)}.")
        if fastest < self.seconds.get("environment", 0):
            sentences.append("That is less than the wait for Unity, which also holds a pipe inside ML-Agents.")
        if self.threaded:
            sentences.append("It was threaded, so the parts overlap.")
        return " ".join(sentences)

    @property
    def headline(self) -> str:
        return f"{self.run} took {duration(self.total_seconds)}. {self._limit}".strip()

    def _rows(self) -> list[tuple[str, float, str]]:
        return [(label_of(part), own / self.total_seconds, duration(own)) for part, own in self.seconds.items()]

    @property
    def _first_lines(self) -> list[str]:
        """Earlier releases stored no answer."""
        return self.answer or [f"{self.run} took {duration(self.total_seconds)}."]

    def answer_text(self) -> str:
        return "\n".join(self._first_lines)

    def details_text(self) -> str:
        table = plain_table(
            [(name, f"{share:4.0%}", time, "#" * round(40 * share)) for name, share, time in self._rows()]
        )
        advice = (wrapped(each.text, f"{number}. ") for number, each in enumerate(self.advice, 1))
        return "\n\n".join(filter(None, [table, self._limit, "\n".join(advice)]))

    def __str__(self) -> str:
        return f"{self.answer_text()}\n\n{self.details_text()}"

    def answer_html(self) -> str:
        return markup.answer(self._first_lines)

    def details_html(self) -> str:
        advice = markup.bullets((each.text for each in self.advice), "")
        return markup.bars(self._rows()) + markup.paragraph(self._limit, "quiet") + advice

    def html(self) -> str:
        return self.answer_html() + self.details_html()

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
    range_seconds: tuple[float, float] | None  # where this machine was busy, or not like the run's
    parts: list[Part]
    assumptions: list[str]
    is_rough: bool = False  # it was timed on a busy machine, so only its range counts
    guess: str = ""  # what it rests on that the run's files do not tell

    @property
    def _after(self) -> str:
        if self.is_rough and self.range_seconds:
            after = f"roughly {duration_range(*self.range_seconds)} (only a rough range: the machine was busy)"
        else:
            gain = significant(self.before_seconds / self.after_seconds, 2)
            after = f"about {duration(self.after_seconds)} ({gain}x)"
            if self.range_seconds and len(set(map(duration, self.range_seconds))) > 1:
                after += f" on this machine, and {duration_range(*self.range_seconds)} on the run's own"
        return f"{after}. {self.guess}".strip()

    @property
    def outlook(self) -> str:
        return f"With sacnb{'' if self.variant == 'fast' else f' ({self.variant})'} it would take {self._after}"

    @property
    def headline(self) -> str:
        return f"This run took {duration(self.before_seconds)}; with {self.variant} it would take {self._after}"

    def _rows(self) -> list[tuple[str, ...]]:
        return [HEADINGS, *(part.row() for part in self.parts)]

    def __str__(self) -> str:
        assumptions = (wrapped(each, "- ") for each in self.assumptions)
        return "\n\n".join([self.headline, plain_table(self._rows()), "\n".join(assumptions)])

    def html(self) -> str:
        return markup.headline(self.headline) + markup.table(self._rows()) + markup.bullets(self.assumptions)

    def _repr_html_(self) -> str:
        return markup.styled(self.html())
