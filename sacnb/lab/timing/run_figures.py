"""The diagnosis and projection that a result stores about a training run. `sacnb.lab.runs` computes them."""

from dataclasses import dataclass, field

from sacnb.core.aliases import NamedFloats
from sacnb.core.text import duration, duration_range, significant

from ..report import ADVICE, Report, Reported, bars, bullets, paragraph, summary, table

_LABELS = {"environment": "waiting for Unity", "sampling around it": "work around the update"}


def label_of(part: str) -> str:
    """Return the display name for a part of a run's time."""
    return _LABELS.get(part, part)


@dataclass(frozen=True)
class Advice:
    """One suggestion for speeding up a run."""

    seconds: float  # of the run that the advice concerns
    topic: str
    text: str


@dataclass(frozen=True)
class Diagnosis(Reported):
    """A breakdown of a training run's time, with advice."""

    run: str
    total_seconds: float
    seconds: NamedFloats  # by part, the longest first
    most_saved_seconds: float  # the most that a faster trainer could save
    threaded: bool
    advice: list[Advice]
    answer: list[str] = field(default_factory=list)  # what it took, what it would take, and what to do next
    caption: str = ""  # for plots

    @property
    def title(self) -> str:
        return self.run

    @property
    def _limit(self) -> str:
        """A note on the shortest time that any trainer could reach, with caveats."""
        fastest = self.total_seconds - self.most_saved_seconds
        sentences = []
        if self.most_saved_seconds:
            sentences.append(f"With a trainer that cost nothing, it would have taken {duration(fastest)}.")
        if fastest < self.seconds.get("environment", 0):
            sentences.append("That is less than the wait for Unity, which also holds a pipe inside ML-Agents.")
        if self.threaded:
            sentences.append("It was threaded, so the parts overlap.")
        return " ".join(sentences)

    def report(self) -> Report:
        parts = [
            (label_of(part), seconds / self.total_seconds, duration(seconds)) for part, seconds in self.seconds.items()
        ]
        advice = [suggestion.text for suggestion in self.advice]
        details = [bars(parts), paragraph(self._limit, "quiet"), bullets(advice, ADVICE)]
        return Report([summary(self.answer, ends_with_advice=True)], details=details)


@dataclass(frozen=True)
class Part:
    """One part of a run's time, as measured and as projected."""

    name: str
    before_seconds: float
    after_seconds: float


@dataclass(frozen=True)
class RunProjection(Reported):
    """An estimate of how long a training run would take with a variant."""

    variant: str
    before_seconds: float
    after_seconds: float
    range_seconds: tuple[float, float] | None
    parts: list[Part]
    assumptions: list[str]
    is_rough: bool = False  # timed on a busy machine, so only the range is reliable
    guess: str = ""  # an assumption made where the run's files lack a fact

    @property
    def _after(self) -> str:
        """The projected duration in words, with its range and any guess."""
        span = duration_range(*self.range_seconds) if self.range_seconds else ""
        if self.is_rough:
            after = f"roughly {span} (only a rough range: the machine was busy)"
        else:
            gain = significant(self.before_seconds / self.after_seconds, 2)
            after = f"about {duration(self.after_seconds)} ({gain}x)" + (span and f", within a range of {span}")
        return f"{after}. {self.guess}".strip()

    @property
    def outlook(self) -> str:
        """The projection as a line of the diagnosis."""
        return f"With sacnb{'' if self.variant == 'fast' else f' ({self.variant})'} it would take {self._after}"

    def report(self) -> Report:
        headline = f"This run took {duration(self.before_seconds)}; with {self.variant} it would take {self._after}"
        rows = [(part.name, duration(part.before_seconds), duration(part.after_seconds)) for part in self.parts]
        parts = table([("part", "before", "after"), *rows])
        return Report([paragraph(headline, "headline")], [parts], [bullets(self.assumptions, "quiet")])
