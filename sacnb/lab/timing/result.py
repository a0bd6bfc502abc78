"""The result of a comparison: its report, CSV rows, repeat script and JSON file.

Every sentence about speed is derived from the result's numbers.
"""

from dataclasses import dataclass

from sacnb.core.aliases import NamedValues
from sacnb.core.check import deviation
from sacnb.core.description import Description
from sacnb.core.files import PathLike, read_stored
from sacnb.core.text import counted, significant
from sacnb.optimizations.catalogue import CATALOGUE, FORKS, Recipe, strategies_touched

from ..report import Block, Files, Report, bullets, code, facts, paragraph, table
from ..stored import Stored, csv_text
from .advice import config_advice, plugin_lines
from .machine import NOTICEABLE_CORES
from .migrations import migrate_result
from .repeat import repeat_code
from .statistics import MIN_ROUNDS, Speedup, overlap
from .timings import CHANGES_MATHS, Measurement, Timings

NO_PROJECTION = "No projection"
HEADINGS = [
    "variant",
    "rounds",
    "median ms",
    "p95 ms",
    "speed-up",
    "95% interval",
    "verdict",
    "set-up s",
    "pays back",
    "peak MB",
]
_CSV_FIELDS = ("equivalent", "exact", "problem", "setup_seconds", "peak_memory_mb", "competing_cores", "disturbed")


def _shown(value: float | None, scale: float = 1) -> str:
    """Format `value * scale` to three significant digits, or return "" for None."""
    return "" if value is None else significant(value * scale)


def times(speedup: Speedup) -> str:
    """Format a speed-up with its interval: "<estimate>x (<low> to <high>)"."""
    return f"{significant(speedup.estimate)}x ({significant(speedup.low)} to {significant(speedup.high)})"


def reference_name(result: Timings) -> str:
    return "the baseline" if result.reference == "baseline" else result.reference


def standing(result: Timings, variant: Measurement) -> str:
    """Return the variant's verdict for the table, with a mark if it changes the maths."""
    verdict = _verdict_so_far(result, variant)
    if variant.failed or variant.exact:
        return f"verified; {verdict}" if verdict == "verdict withheld" else verdict
    return f"{CHANGES_MATHS}; {verdict}"


def _verdict_so_far(result: Timings, variant: Measurement) -> str:
    """Return the variant's verdict, or a provisional status while rounds are missing."""
    verdict = result.verdict(variant)
    rounds = len(variant.rounds)
    if verdict == "withheld":
        return "verdict withheld"
    if verdict != "unclear" or (rounds >= result.method.rounds and result.speedup(variant)):
        return verdict
    if not result.ratio_so_far(variant):
        return "not compared yet"
    return f"{'unclear' if result.speedup(variant) else 'no interval'} after {counted(rounds, 'round')}"


def _row(result: Timings, variant: Measurement) -> list[str]:
    speedup = result.speedup(variant)
    ratio = result.ratio_so_far(variant)
    payback = result.payback(variant)
    compared = variant is not result.reference_variant
    return [
        variant.label,
        str(len(variant.rounds)),
        _shown(result.seconds(variant), 1e3),
        _shown(result.seconds(variant, 95), 1e3),
        f"{significant(ratio)}x" if ratio and compared else "",
        f"{significant(speedup.low)} to {significant(speedup.high)}" if speedup and ratio and compared else "",
        standing(result, variant),
        "" if variant.setup_seconds is None else f"{variant.setup_seconds:.1f}",
        "" if payback is None else f"after {payback:,}" if payback else "at once",
        _shown(variant.peak_memory_mb),
    ]


def table_rows(result: Timings) -> list[list[str]]:
    return [HEADINGS, *(_row(result, variant) for variant in result.variants)]


def _before_any_interval(result: Timings) -> str:
    """Return the conclusion for a result in which no variant has a confidence interval yet."""
    verified = [variant for variant in result.compared if variant.is_verified]
    if not verified and (inexact := [variant.label for variant in result.compared if not variant.failed]):
        return f"No variant is ranked, because {' and '.join(inexact)} {CHANGES_MATHS}."
    if not (early := [(ratio, variant) for variant in verified if (ratio := result.ratio_so_far(variant))]):
        if verified or not result.compared:
            return f"No round has compared a variant with {reference_name(result)} yet."
        return "No variant passed the check."
    ratio, best = max(early, key=lambda pair: pair[0])
    return (
        f"After {counted(len(best.rounds), 'round')}, {best.label} runs at {significant(ratio)}x "
        f"the speed of {reference_name(result)}. An interval needs {MIN_ROUNDS} rounds."
    )


def _noise(speedup: Speedup) -> str:
    """Describe the control's speed-up, which shows the measurement noise."""
    if speedup.verdict == "unclear":
        return f"The baseline against itself ran at {times(speedup)}, which includes 1x, as it should."
    return (
        f"The baseline against itself ran at {times(speedup)}, which leaves out 1x. "
        "That is noise: distrust differences of this size here."
    )


def _competition(result: Timings) -> str:
    """Describe the CPU load of other programs during the rounds."""
    cores = result.machine.get("cores")
    return f"Other programs kept {result.competing_cores:.1f} of {cores} cores busy during the rounds"


def _why_no_winner(result: Timings) -> str:
    """Return the headline for a busy machine. It names the variants without a verdict, if others have one."""
    verified = [variant for variant in result.compared if not variant.failed]
    withheld = [variant.label for variant in verified if result.verdict(variant) == "withheld"]
    lead = "No verdict."
    if len(withheld) < len(verified):
        lead = f"No winner, because the timings of {', '.join(withheld)} are withheld."
    return f"{lead} {_competition(result)}, which spoils those timings. Close them and measure again."


def conclusion(result: Timings) -> str:
    """Return the report's headline: the fastest variant, or why there is none."""
    if result.disturbed:
        return _why_no_winner(result)
    reference = reference_name(result)
    winner = result.winner or "baseline"
    if result.reference == "baseline" and winner != "baseline" and (speedup := result.speedup(winner)):
        return f"The winner is {winner}, at {times(speedup)} the baseline's speed in fresh rounds."
    if not (ranking := result.ranking()):
        return _before_any_interval(result)
    if result.reference == "baseline" and not (ranking := [pair for pair in ranking if not pair[0].is_control]):
        return _noise(result.ranking()[0][1])
    if not (faster := [pair for pair in ranking if pair[1].verdict == "faster"]):
        best, speedup = ranking[0]
        return (
            f"No verified variant is clearly faster than {reference}. The best, {best.label}, ran at {times(speedup)}."
        )
    best, speedup = faster[0]
    close = [other.label for other, rival in ranking if other is not best and rival.high >= speedup.low]
    tie = f" Its interval overlaps with these: {', '.join(close)}." if close else ""
    lead = "The fastest verified variant" if best is ranking[0][0] else "The best variant that is clearly faster"
    return f"{lead} is {best.label}, at {times(speedup)} the speed of {reference}.{tie}"


def _rounds_made(result: Timings) -> str:
    """Describe how far a stopped run got, as in "after 3 of 12 rounds"."""
    heat, rounds = divmod(result.rounds_made, result.method.rounds)
    if heat and not rounds:
        return f"after {counted(heat, 'whole heat')} of {result.method.rounds} rounds"
    return f"after {rounds} of {result.method.rounds} rounds" + (f" of heat {heat + 1}" if heat else "")


def problems(result: Timings) -> list[str]:
    """Return a line for each failure, change of the maths and reason for skipping, and one after a stop."""
    lines = result.failures
    for variant in result.variants:
        if not (variant.exact or variant.failed):
            lines.append(f"{variant.label} {CHANGES_MATHS}, so it is not ranked: {deviation(variant.check_errors)}.")
    for reason in dict.fromkeys(result.skipped.values()):
        lines.append(f"Skipped {', '.join(name for name, why in result.skipped.items() if why == reason)}: {reason}")
    return [*lines, f"The run was stopped {_rounds_made(result)}."] if result.stopped else lines


def _overlap_remark(variant: Measurement, algorithm: Description | None) -> str | None:
    """Describe how much the variant's threads overlapped in the call that its timeline shows, if relevant."""
    forks = [span for span in variant.timeline if span[1].startswith("fork")]
    used = strategies_touched(variant.parts)
    if FORKS in used and "schedule" not in used:
        threads = len({span[1] for span in forks})
        passes = "the graph's parts" if "capture" in used else (algorithm or Description).forked_passes
        if threads < 2:
            place = "one fork thread" if threads else "the calling thread"
            return f"{passes} did not overlap in the call traced: all ran on {place}"
        return f"{passes} overlapped for {overlap(forks):.0%} of their time in the call traced ({threads} threads)"
    if (threads := len({span[1] for span in variant.timeline})) < 2:
        return None
    return (
        f"phases on {threads} threads overlapped for {overlap(variant.timeline):.0%} of the call traced "
        "(waiting for a core or for the interpreter counts too)"
    )


def remarks(result: Timings) -> list[str]:
    """Return the report's detail lines: notes, CPU load, heats, recipe contents and thread overlap."""
    lines = [note for note in result.notes if not note.startswith(NO_PROJECTION)]
    if not result.disturbed and result.competing_cores >= NOTICEABLE_CORES:
        lines.append(f"{_competition(result)}.")
    if result.has_heats:
        lines.append(
            "The variants ran in several heats. Each one's times are scaled by the baseline's drift in its heat."
        )
    for variant in result.variants:
        if any(isinstance(CATALOGUE.get(name), Recipe) for name in variant.name.split("+")) and variant.parts:
            lines.append(f"{variant.label} is {'+'.join(variant.parts)}")
        has_traced_update = result.method.mode == "update" and variant in result.quotable and variant.timeline
        if has_traced_update and (remark := _overlap_remark(variant, result.algorithm)):
            lines.append(f"{variant.label}: {remark}.")
    for note in dict.fromkeys(note for variant in result.variants for note in variant.notes):
        lines.append(f"{', '.join(noted.label for noted in result.variants if note in noted.notes)}: {note}")
    return lines


def csv_rows(result: Timings) -> list[NamedValues]:
    rows = []
    for variant in result.variants:
        figures = result.figures(variant)
        low, high = figures.pop("interval") or (None, None)
        phases = variant.phases if variant in result.quotable else {}
        rows.append(
            {"workload": result.workload.get("name"), "variant": variant.label, "mode": result.method.mode}
            | figures
            | {"speedup": result.ratio_so_far(variant), "speedup_low": low, "speedup_high": high}
            | {name: getattr(variant, name) for name in _CSV_FIELDS}
            | {"reference": result.reference, "rounds": len(variant.rounds), "measured": result.caption}
            | {f"{phase} seconds": seconds for phase, seconds in phases.items()}
        )
    return rows


@dataclass
class Result(Timings, Stored):
    """The samples and statistics of a comparison, as returned by `bench`, `ablate`, `tune` and `project`.

    Print it for a report, or index it by a variant's label or name for that variant's `Measurement`.

    Args:
        workload: The workload's settings.
        source: The arguments of `load_workload` that gave the workload.
        description: The workload in words.
        method: How the variants were timed.
        machine: The system, processor, cores, memory and GPU.
        versions: The versions of sacnb, Python and the main packages.
        created: The start time in UTC, in ISO 8601 format.
        variants: One `Measurement` per variant, the baseline first.
        skipped: The reason why each skipped variant was not measured, by label.
        notes: Remarks for the report.
        stopped: Whether the run ended early.
        winner: The variant that `tune` chose.
        reference: The label of the variant that speed-ups are relative to. See `against`.
        diagnosis: Where the time went in the run given to `project`.
        projection: The estimated time of that run with the fastest variant.
        own_code: The source of the user-defined optimizations.
        retired: Figures of an earlier release that nothing reads now, by their place in its file.

    Example:
        result = sacnb.bench(sacnb.load_workload("3DBall"), ["fast"])
        print(result.speedup("fast"), result["fast"].median)
        result.save("result.json")
    """

    @property
    def title(self) -> str:
        return self.diagnosis.run if self.diagnosis else str(self.workload.get("name"))

    @property
    def is_empty(self) -> bool:
        return not self.rounds_made

    @property
    def exit_code(self) -> int:
        """1 if every variant failed, else 0."""
        timed = self.variants[1:]
        return 1 if timed and all(variant.failed for variant in timed) else 0

    def to_dict(self) -> NamedValues:
        """Return the JSON file's content. It has each variant's derived figures too, for other programs."""
        variants = [self.figures(variant) | vars(variant) for variant in self.variants]
        return super().to_dict() | {"variants": variants}

    def files(self) -> Files:
        return {"results.csv": csv_text(csv_rows(self)), "results.json": self.to_json(), "repeat.py": repeat_code(self)}

    def report(self, recommends: bool = True) -> Report:
        """Return the report, with the run's diagnosis and projection if any. `recommends` adds the config lines."""
        run = self.diagnosis.report() if self.diagnosis else Report()
        answer = [*run.answer, *(paragraph(note, "notice") for note in self.notes if note.startswith(NO_PROJECTION))]
        findings = self.projection.report().blocks if self.projection else []
        verdict = paragraph(conclusion(self), "notice" if self.disturbed else "headline")
        (findings if self.diagnosis and not self.disturbed else answer).append(verdict)
        findings += [paragraph(self.caption, "quiet"), table(table_rows(self)), bullets(problems(self))]
        appendix = [
            *facts("Workload", self.workload),
            *facts("Method", vars(self.method)),
            *facts("Machine", self.machine | self.versions | {"measured": self.created}),
            Block("h2", "Repeat this run"),
            code(repeat_code(self)),
        ]
        advice = config_advice(plugin_lines(self) if recommends else "")
        details = [bullets(remarks(self), "quiet"), *run.details]
        if self.diagnosis:
            return Report(answer, advice + findings, details, appendix)
        return Report(answer, findings, advice + details, appendix)


def load_result(path: PathLike) -> Result:
    """Read a result that `Result.save` wrote.

    Args:
        path: The JSON file.

    Returns:
        The `Result`, with its statistics recomputed from the samples.

    Example:
        print(sacnb.load_result("result.json"))
    """
    return read_stored(path, Result, "result", "variants", migrate_result)
