"""A comparison's raw samples, and the figures that follow from them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from sacnb.core.errors import InputError

from .run_figures import Diagnosis, RunProjection
from .statistics import Speedup, Withheld, chained_speedup, log_ratios, paired_speedup

Number = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]  # in a file: no NaN, and nothing that would overflow
Same = TypeVar("Same", bound="Timings")


@dataclass(frozen=True)
class Method:
    """How a comparison is timed."""

    mode: str = "update"  # or "act"
    agents: int = 12  # in a batch for acting
    updates_per_call: int = 1
    rounds: int = 12
    seconds: float = 0.15  # per variant and round
    seed: int = 0
    max_workers: int = 4  # alive at once, the baseline's included
    timeout: float = 600.0  # for any one request to a worker
    time_failed: bool = False  # also time variants that compute something else; they are still never ranked

    def __post_init__(self) -> None:
        if self.mode not in ("update", "act"):
            raise InputError(f"mode must be update or act, not {self.mode!r}")
        lowest = {"agents": 1, "updates_per_call": 1, "rounds": 3, "seed": 0, "max_workers": 2}
        for name, low in lowest.items():
            if not isinstance(value := getattr(self, name), int) or value < low:
                raise InputError(f"{name} must be a whole number of at least {low}, not {value!r}")
        if not (0 <= self.seconds < self.timeout < math.inf):
            raise InputError(f"seconds must lie between 0 and the timeout ({self.timeout:g}), not {self.seconds!r}")

    @property
    def unit(self) -> str:
        return "update" if self.mode == "update" else f"call for {self.agents} agents"

    def __str__(self) -> str:
        calls = f", {self.updates_per_call} per call" if self.mode == "update" and self.updates_per_call > 1 else ""
        return f"Mode {self.mode}: time per {self.unit}{calls}"


@dataclass
class Measurement:
    """One variant. Times are in seconds, per update or per acting call."""

    name: str
    label: str
    parts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    equivalent: bool = False
    problem: str | None = None
    check_errors: dict[str, Number] = field(default_factory=dict)
    setup_seconds: Number | None = None
    peak_memory_mb: Number | None = None
    warmup: list[Number] = field(default_factory=list)  # the very first calls
    preview: list[Number] = field(default_factory=list)  # timed alone, for the live plot; in no comparison
    rounds: dict[int, list[Number]] = field(default_factory=dict)
    phases: dict[str, Number] = field(default_factory=dict)
    timeline: list[tuple[str, str, Number, Number]] = field(default_factory=list)  # phase, thread, start, end
    threads: int = 1  # that compute at once
    competing_cores: Number | None = None  # kept busy by other programs during its rounds
    disturbed: bool = False  # they left too few cores for it, or for the baseline beside it
    probes: dict[str, Number] = field(default_factory=dict)  # only in results of release 0.3 and earlier

    @property
    def failed(self) -> bool:
        return self.problem is not None or not self.equivalent

    @property
    def is_control(self) -> bool:
        """The baseline again, in a process of its own."""
        return self.name == "baseline" != self.label

    @property
    def samples(self) -> list[float]:
        return [sample for block in self.rounds.values() for sample in block]

    def percentile(self, share: float) -> float | None:
        return float(np.percentile(samples, share)) if (samples := self.samples) else None

    @property
    def median(self) -> float | None:
        return self.percentile(50)


@dataclass
class Timings:
    workload: dict[str, Any]
    source: dict[str, Any]  # the arguments of load_workload
    description: str
    method: Method
    machine: dict[str, Any]
    versions: dict[str, str]
    created: str
    variants: list[Measurement] = field(default_factory=list)  # the baseline first
    skipped: dict[str, str] = field(default_factory=dict)  # variants that were not measured, and why
    notes: list[str] = field(default_factory=list)
    stopped: bool = False
    winner: str | None = None  # of a tuning run
    reference: str = "baseline"  # the label of the variant that the others are compared with
    diagnosis: Diagnosis | None = None  # of the run that the workload came from
    projection: RunProjection | None = None
    own_code: str = ""  # of the user's optimizations

    def __getitem__(self, name: str) -> Measurement:
        """A variant by its label or name."""
        found = [each for each in self.variants if each.label == name] or [v for v in self.variants if v.name == name]
        if not found:
            raise KeyError(f"{name!r} is not among {[each.label for each in self.variants]}")
        return found[0]

    @property
    def caption(self) -> str:
        """What every table and plot of this result says about itself."""
        return f"{self.description}. {self.method}."

    @property
    def release(self) -> str:
        """The version of sacnb that measured this result."""
        return self.versions.get("sacnb", "unknown")

    @property
    def competing_cores(self) -> float | None:
        """The most that any variant met. None if the rounds were too short to tell."""
        return max((each.competing_cores for each in self.variants if each.competing_cores is not None), default=None)

    @property
    def disturbed(self) -> bool:
        return any(each.disturbed and not each.failed for each in self.variants)

    @property
    def possible_references(self) -> list[str]:
        return [each.label for each in self.variants if not each.failed]

    @property
    def reference_variant(self) -> Measurement:
        return self.variants[0] if self.reference == "baseline" else self[self.reference]

    @property
    def compared(self) -> list[Measurement]:
        """Every variant but the reference."""
        return [each for each in self.variants if each is not self.reference_variant]

    def against(self: Same, reference: str) -> Same:
        """The same samples, with every speed-up, verdict and pay-back relative to another variant."""
        if reference != "baseline" and self[reference].failed:
            raise InputError(f"{reference} failed, so it cannot be the reference")
        return replace(self, reference=reference if reference == "baseline" else self[reference].label)

    def without(self: Same, names: Collection[str]) -> Same:
        """This result less some variants. The baseline stays."""
        labels = {"baseline (control)" if name == "baseline" else name for name in names}
        variants = self.variants[:1] + [each for each in self.variants[1:] if each.name not in names]
        return replace(
            self,
            variants=variants,
            skipped={label: why for label, why in self.skipped.items() if label not in labels},
            projection=None if self.projection and self.projection.variant in labels else self.projection,
            winner=None if self.winner in labels else self.winner,
            reference=self.reference if self.reference in [each.label for each in variants] else "baseline",
        )

    def speedup(self, variant: Measurement | str) -> Speedup | None:
        """Over the reference. None until there are enough rounds for an interval."""
        variant = self[variant] if isinstance(variant, str) else variant
        reference = self.reference_variant
        if variant is reference:
            return Speedup(1.0, 1.0, 1.0)
        if variant.rounds.keys() & reference.rounds.keys():
            speedup = paired_speedup(reference.rounds, variant.rounds)
        else:  # they ran in different heats, and only the baseline ran in both
            first, second = (paired_speedup(self.variants[0].rounds, each.rounds) for each in (reference, variant))
            speedup = chained_speedup(first, second) if first and second else None
        return Withheld(*speedup) if speedup and (variant.disturbed or reference.disturbed) else speedup

    def ratio_so_far(self, variant: Measurement) -> float | None:
        """The speed-up's estimate, which one round is enough for."""
        if speedup := self.speedup(variant):
            return speedup.estimate
        ratios = log_ratios(self.reference_variant.rounds, variant.rounds)
        return math.exp(np.mean(ratios)) if ratios else None

    def verdict(self, variant: Measurement | str) -> str:
        variant = self[variant] if isinstance(variant, str) else variant
        if variant.failed:
            return "failed"
        if variant is self.reference_variant:
            return "baseline" if variant is self.variants[0] else "reference"
        if variant.disturbed or self.reference_variant.disturbed:
            return "withheld"
        return speedup.verdict if (speedup := self.speedup(variant)) else "unclear"

    def payback(self, variant: Measurement) -> int | None:
        """After how many calls a faster variant has made up for a longer set-up."""
        reference = self.reference_variant
        speedup = self.speedup(variant)
        if self.verdict(variant) != "faster" or not speedup or not reference.median:
            return None
        extra = (variant.setup_seconds or 0) - (reference.setup_seconds or 0)
        return max(0, math.ceil(extra / (reference.median * (1 - 1 / speedup.estimate))))

    def ranking(self) -> list[tuple[Measurement, Speedup]]:
        """The verified variants beside the reference, the fastest first."""
        timed = [(each, speedup) for each in self.compared if not each.failed and (speedup := self.speedup(each))]
        return sorted(timed, key=lambda pair: -pair[1].estimate)

    @property
    def has_heats(self) -> bool:
        return len(self.variants[0].rounds) > self.method.rounds if self.variants else False

    def seconds(self, variant: Measurement, percentile: float = 50) -> float | None:
        """A call's time. The machine's pace drifts between heats, so it is scaled to the baseline's over all rounds."""
        own = variant.percentile(percentile)
        baseline = self.variants[0]
        beside = [sample for key in variant.rounds for sample in baseline.rounds.get(key, ())]
        if own is None or not (self.has_heats and beside and baseline.median):
            return own
        return own * baseline.median / float(np.median(beside))

    def figures(self, variant: Measurement) -> dict[str, Any]:
        speedup = self.speedup(variant)
        return {
            "median_seconds": self.seconds(variant),
            "p95_seconds": self.seconds(variant, 95),
            "speedup": speedup.estimate if speedup else None,
            "interval": [speedup.low, speedup.high] if speedup else None,
            "verdict": self.verdict(variant),
            "payback_calls": self.payback(variant),
        }
