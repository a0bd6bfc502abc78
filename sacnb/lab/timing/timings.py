"""A comparison's settings and raw samples, and the statistics derived from them."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from sacnb.core.aliases import NamedTexts, NamedValues
from sacnb.core.description import DESCRIPTIONS, Description
from sacnb.core.errors import InputError, RefusedError
from sacnb.optimizations.variants import variant_name

from ..stored import Number, Positive
from .method import Method
from .run_figures import Diagnosis, RunProjection
from .statistics import Speedup, Withheld, chained_speedup, log_ratios, paired_speedup

CHANGES_MATHS = "changes the maths"

Same = TypeVar("Same", bound="Timings")


@dataclass
class Measurement:
    """One variant's check outcome and samples. Samples are in seconds per update or per acting call."""

    name: str
    label: str
    parts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    equivalent: bool = False
    problem: str | None = None
    check_errors: dict[str, Number] = field(default_factory=dict)
    setup_seconds: Number | None = None
    peak_memory_mb: Number | None = None
    warmup: list[Positive] = field(default_factory=list)  # the very first calls
    preview: list[Positive] = field(default_factory=list)  # timed alone, for the live plot; in no comparison
    rounds: dict[int, Annotated[list[Positive], msgspec.Meta(min_length=1)]] = field(default_factory=dict)
    phases: dict[str, Number] = field(default_factory=dict)
    timeline: list[tuple[str, str, Number, Number]] = field(default_factory=list)  # phase, thread, start, end
    threads: int = 1  # that compute at once
    competing_cores: Number | None = None  # kept busy by other programs during its rounds
    disturbed: bool = False  # other programs left too few cores for it or for the baseline
    exact: bool = True  # False if it changes the maths on purpose; it is then never equivalent

    @property
    def failed(self) -> bool:
        return self.problem is not None or (self.exact and not self.equivalent)

    @property
    def is_verified(self) -> bool:
        return self.exact and not self.failed

    @property
    def marked_label(self) -> str:
        """The label, with a mark unless the variant is verified."""
        return self.label + (" (failed)" if self.failed else "" if self.exact else f" ({CHANGES_MATHS})")

    @property
    def is_control(self) -> bool:
        """Whether this is the control: a second baseline, timed in a separate process."""
        return self.name == "baseline" != self.label

    def percentile(self, share: float) -> float | None:
        """Return a percentile (0 to 100) of all rounds' samples, or None without samples."""
        return float(np.percentile(np.concatenate(list(self.rounds.values())), share)) if self.rounds else None

    @property
    def median(self) -> float | None:
        return self.percentile(50)


@dataclass
class Timings:
    """The measurements of a comparison, with its speed-ups and verdicts. `Result` adds reporting and saving."""

    workload: NamedValues
    source: NamedValues  # the arguments of load_workload
    description: str
    method: Method
    machine: NamedValues
    versions: NamedTexts
    created: str
    variants: list[Measurement] = field(default_factory=list)  # the baseline first
    skipped: NamedTexts = field(default_factory=dict)  # variants that were not measured, and why
    notes: list[str] = field(default_factory=list)
    stopped: bool = False
    winner: str | None = None  # of a tuning run
    reference: str = "baseline"  # the label of the variant that the others are compared with
    diagnosis: Diagnosis | None = None  # of the run that the workload came from
    projection: RunProjection | None = None
    own_code: str = ""  # of the user's optimizations
    retired: NamedValues = field(default_factory=dict)  # stored figures that nothing reads now, by their place

    def __post_init__(self) -> None:
        if self.reference not in ["baseline", *self.possible_references]:
            raise InputError(f"its reference {self.reference!r} is not one of its verified variants")
        if self.winner not in [None, "baseline", *(variant.name for variant in self.variants)]:
            raise InputError(f"its winner {self.winner!r} is not one of its variants")

    def __getitem__(self, name: str | Measurement) -> Measurement:
        """Return a variant's measurement by label, or else by name."""
        if isinstance(name, Measurement):
            return name
        by_label = {variant.label: variant for variant in self.variants}
        by_name = {variant.name: variant for variant in reversed(self.variants)}
        if found := by_label.get(name) or by_name.get(name):
            return found
        with suppress(RefusedError):
            if found := by_name.get(variant_name(name)):  # "lanes" is recorded with its count
                return found
        raise KeyError(f"{name!r} is not among {list(by_label)}")

    @property
    def caption(self) -> str:
        """The caption for this result's tables and plots."""
        return f"{self.description}. {self.method}."

    @property
    def release(self) -> str:
        """The version of sacnb that measured this result."""
        return self.versions.get("sacnb", "unknown")

    @property
    def algorithm(self) -> Description | None:
        """The workload's algorithm, or None if it is not registered in this process."""
        return DESCRIPTIONS.get(self.workload.get("trainer_type", ""))

    @property
    def competing_cores(self) -> float:
        """The highest load from other programs that any variant met."""
        return max((variant.competing_cores or 0 for variant in self.variants), default=0)

    @property
    def disturbed(self) -> bool:
        """Whether other programs left too few cores for any verified variant."""
        return any(variant.disturbed and not variant.failed for variant in self.variants)

    @property
    def quotable(self) -> list[Measurement]:
        """The variants whose times may be shown. The baseline's are spoiled if those of every other variant are."""
        timed = [variant for variant in self.variants[1:] if variant.rounds]
        if timed and all(variant.disturbed for variant in timed):
            return []
        return [variant for variant in self.variants if not variant.disturbed]

    @property
    def possible_references(self) -> list[str]:
        return [variant.label for variant in self.variants if not variant.failed]

    @property
    def reference_variant(self) -> Measurement:
        return self.variants[0] if self.reference == "baseline" else self[self.reference]

    @property
    def compared(self) -> list[Measurement]:
        """Every variant but the reference."""
        return [variant for variant in self.variants if variant is not self.reference_variant]

    @property
    def failures(self) -> list[str]:
        """A line for each variant that crashed or failed the check."""
        return [f"{variant.label} failed: {variant.problem}" for variant in self.variants if variant.problem]

    def against(self: Same, reference: str) -> Same:
        """Return a copy whose speed-ups, verdicts and pay-backs are relative to another variant."""
        if reference != "baseline":
            if self[reference].failed:
                raise InputError(f"{reference} failed, so it cannot be the reference")
            reference = self[reference].label
        return replace(self, reference=reference)

    def without(self: Same, names: Collection[str]) -> Same:
        """Return a copy without the named variants. The baseline always stays."""
        labels = {"baseline (control)" if name == "baseline" else name for name in names}
        variants = self.variants[:1] + [variant for variant in self.variants[1:] if variant.name not in names]
        return replace(
            self,
            variants=variants,
            skipped={label: why for label, why in self.skipped.items() if label not in labels},
            projection=None if self.projection and self.projection.variant in labels else self.projection,
            winner=None if self.winner in labels else self.winner,
            reference=self.reference if self.reference in [variant.label for variant in variants] else "baseline",
        )

    def speedup(self, variant: Measurement | str) -> Speedup | None:
        """Return the speed-up over the reference, or None until there are enough rounds for an interval."""
        variant = self[variant]
        reference = self.reference_variant
        if variant is reference:
            return Speedup(1.0, 1.0, 1.0)
        if variant.rounds.keys() & reference.rounds.keys():
            speedup = paired_speedup(reference.rounds, variant.rounds)
        else:  # they ran in different heats, and only the baseline ran in both
            first, second = (paired_speedup(self.variants[0].rounds, timed.rounds) for timed in (reference, variant))
            speedup = chained_speedup(first, second) if first and second else None
        return Withheld(*speedup) if speedup and (variant.disturbed or reference.disturbed) else speedup

    def ratio_so_far(self, variant: Measurement) -> float | None:
        """Return the speed-up's point estimate, which needs only one round. It is None on a busy machine."""
        if variant.disturbed or self.reference_variant.disturbed:
            return None
        if speedup := self.speedup(variant):
            return speedup.estimate
        ratios = log_ratios(self.reference_variant.rounds, variant.rounds)
        return math.exp(np.mean(ratios)) if ratios else None

    def verdict(self, variant: Measurement | str) -> str:
        """Return "faster", "slower", "unclear", "withheld", "failed", "baseline" or "reference"."""
        variant = self[variant]
        if variant.failed:
            return "failed"
        if variant is self.reference_variant:
            return "baseline" if variant is self.variants[0] else "reference"
        if variant.disturbed or self.reference_variant.disturbed:
            return "withheld"
        return speedup.verdict if (speedup := self.speedup(variant)) else "unclear"

    def payback(self, variant: Measurement) -> int | None:
        """Return the number of calls after which a faster variant has recovered its extra set-up time, or None."""
        reference = self.reference_variant
        speedup = self.speedup(variant)
        if self.verdict(variant) != "faster" or not speedup or not reference.median:
            return None
        extra = (variant.setup_seconds or 0) - (reference.setup_seconds or 0)
        return max(0, math.ceil(extra / (reference.median * (1 - 1 / speedup.estimate))))

    def ranking(self) -> list[tuple[Measurement, Speedup]]:
        """Return the verified variants other than the reference, with their speed-ups, fastest first."""
        timed = [
            (variant, speedup)
            for variant in self.compared
            if variant.is_verified and (speedup := self.speedup(variant))
        ]
        return sorted(timed, key=lambda pair: -pair[1].estimate)

    @property
    def rounds_made(self) -> int:
        """The number of rounds in all heats."""
        return len(self.variants[0].rounds) if self.variants else 0

    @property
    def has_heats(self) -> bool:
        """Whether the variants ran in several groups (heats), each interleaved with the baseline."""
        return self.rounds_made > self.method.rounds

    def seconds(self, variant: Measurement, percentile: float = 50) -> float | None:
        """Return a percentile of the variant's time per call, or None without samples or on a busy machine.

        The machine's speed drifts between heats. So the time is scaled by the baseline's median over all rounds,
        divided by its median in the variant's rounds.
        """
        unscaled = variant.percentile(percentile) if variant in self.quotable else None
        baseline = self.variants[0]
        baseline_samples = [sample for key in variant.rounds for sample in baseline.rounds.get(key, ())]
        if unscaled is None or not (self.has_heats and baseline_samples and baseline.median):
            return unscaled
        return unscaled * baseline.median / float(np.median(baseline_samples))

    def figures(self, variant: Measurement) -> NamedValues:
        """Return the variant's derived statistics for JSON and CSV files."""
        speedup = self.speedup(variant) if self.ratio_so_far(variant) else None
        return {
            "median_seconds": self.seconds(variant),
            "p95_seconds": self.seconds(variant, 95),
            "speedup": speedup and speedup.estimate,
            "interval": speedup and [speedup.low, speedup.high],
            "verdict": self.verdict(variant),
            "payback_calls": self.payback(variant),
        }
