"""The result of a comparison: its report, CSV rows, config advice, repeat script and JSON file.

Every sentence about speed is derived from the result's numbers.
"""

import csv
import io
import json
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import msgspec

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_json, write_atomically
from sacnb.core.optimizations.catalogue import CATALOGUE, FORKS, Recipe, imported_file, mechanisms
from sacnb.core.text import counted, significant
from sacnb.core.workload import DESCRIPTIONS, Description, Workload

from ..report import Block, Report, Reported, bullets, code, paragraph, table
from .machine import NOTICEABLE_CORES
from .statistics import FEWEST_ROUNDS, Speedup, overlap
from .timings import Measurement, Method, Timings

CONFIG_ADVICE = "To train with it, put these lines in place of your behaviour's trainer_type and hyperparameters lines:"
NO_PROJECTION = "No projection"
HEADINGS = ["variant", "rounds", "median ms", "p95 ms", "speed-up", "95% interval", "verdict"]
HEADINGS += ["set-up s", "pays back", "peak MB"]
_CSV_FIELDS = ("equivalent", "problem", "setup_seconds", "peak_memory_mb", "competing_cores", "disturbed")


def _shown(value: float | None, scale: float = 1, digits: int = 3) -> str:
    """Format `value * scale` to significant digits, or return "" for None."""
    return "" if value is None else significant(value * scale, digits)


def times(speedup: Speedup) -> str:
    """Format a speed-up with its interval: "<estimate>x (<low> to <high>)"."""
    return f"{significant(speedup.estimate)}x ({significant(speedup.low)} to {significant(speedup.high)})"


def reference_name(result: Timings) -> str:
    return "the baseline" if result.reference == "baseline" else result.reference


def standing(result: Timings, variant: Measurement) -> str:
    """Return the variant's verdict for the table, or a provisional status while rounds are missing."""
    verdict = result.verdict(variant)
    rounds = len(variant.rounds)
    if verdict == "withheld":
        return "verified; verdict withheld"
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
        f"{significant(speedup.low)} to {significant(speedup.high)}" if speedup and compared else "",
        standing(result, variant),
        "" if variant.setup_seconds is None else f"{variant.setup_seconds:.1f}",
        "" if payback is None else f"after {payback:,}" if payback else "at once",
        _shown(variant.peak_memory_mb),
    ]


def table_rows(result: Timings) -> list[list[str]]:
    return [HEADINGS, *(_row(result, variant) for variant in result.variants)]


def _before_any_interval(result: Timings) -> str:
    """Return the conclusion for a result in which no variant has a confidence interval yet."""
    verified = [variant for variant in result.compared if not variant.failed]
    if not (early := [(ratio, variant) for variant in verified if (ratio := result.ratio_so_far(variant))]):
        if verified or not result.compared:
            return f"No round has compared a variant with {reference_name(result)} yet."
        return "No variant passed the check."
    ratio, best = max(early, key=lambda pair: pair[0])
    rounds = counted(len(best.rounds), "round")
    return (
        f"After {rounds}, {best.label} runs at {significant(ratio)}x the speed of {reference_name(result)}. "
        f"An interval needs {FEWEST_ROUNDS} rounds."
    )


def _noise(speedup: Speedup) -> str:
    """Describe the control's speed-up, which shows the measurement noise."""
    within = "which includes 1x, as it should" if speedup.verdict == "unclear" else "which leaves out 1x"
    advice = "" if speedup.verdict == "unclear" else " That is noise: distrust differences of this size here."
    return f"The baseline against itself ran at {times(speedup)}, {within}.{advice}"


def _competition(result: Timings) -> str:
    """Describe the CPU load of other programs during the rounds."""
    cores = result.machine.get("cores")
    return f"Other programs kept {result.competing_cores or 0:.1f} of {cores} cores busy during the rounds"


def conclusion(result: Timings) -> str:
    """Return the report's headline: the fastest variant, or why there is none."""
    if result.disturbed:
        return f"No verdict. {_competition(result)}, which spoils the timings. Close them and measure again."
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
        nearest = f"The best, {best.label}, ran at {times(speedup)}."
        return f"No verified variant is clearly faster than {reference}. {nearest}"
    best, speedup = faster[0]
    close = [other.label for other, rival in ranking if other is not best and rival.high >= speedup.low]
    tie = f" Its interval overlaps with these: {', '.join(close)}." if close else ""
    lead = "The fastest verified variant" if best is ranking[0][0] else "The best variant that is clearly faster"
    return f"{lead} is {best.label}, at {times(speedup)} the speed of {reference}.{tie}"


def _rounds_made(result: Timings) -> str:
    """Describe how far a stopped run got, as in "after 3 of 12 rounds"."""
    heat, rounds = divmod(len(result.variants[0].rounds) if result.variants else 0, result.method.rounds)
    if heat and not rounds:
        return f"after {counted(heat, 'whole heat')} of {result.method.rounds} rounds"
    return f"after {rounds} of {result.method.rounds} rounds" + (f" of heat {heat + 1}" if heat else "")


def problems(result: Timings) -> list[str]:
    """Return one line per failed variant and per reason for skipping, and one if the run was stopped."""
    lines = [f"{variant.label} failed: {variant.problem}" for variant in result.variants if variant.problem]
    for reason in dict.fromkeys(result.skipped.values()):
        lines.append(f"Skipped {', '.join(name for name, why in result.skipped.items() if why == reason)}: {reason}")
    return [*lines, f"The run was stopped {_rounds_made(result)}."] if result.stopped else lines


def _algorithm(result: Timings) -> Description | None:
    """Return the result's algorithm, or None if it is not registered in this process."""
    return DESCRIPTIONS.get(result.workload.get("trainer_type", Workload.trainer_type))


def _overlap_remark(variant: Measurement, algorithm: Description | None) -> str | None:
    """Describe how much the variant's threads overlapped in the call that its timeline shows, if relevant."""
    forks = [span for span in variant.timeline if span[1].startswith("fork")]
    used = mechanisms(variant.parts)
    if FORKS in used and "schedule" not in used:
        threads = len({span[1] for span in forks})
        passes = (algorithm or Description).forked_passes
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
    lines = [note for note in result.notes if not (result.diagnosis and note.startswith(NO_PROJECTION))]
    if not result.disturbed and (result.competing_cores or 0) >= NOTICEABLE_CORES:
        lines.append(f"{_competition(result)}.")
    if result.has_heats:
        lines.append(
            "The variants ran in several heats. Each one's times are scaled by the baseline's drift in its heat."
        )
    for variant in result.variants:
        if any(isinstance(CATALOGUE.get(name), Recipe) for name in variant.name.split("+")) and variant.parts:
            lines.append(f"{variant.label} is {'+'.join(variant.parts)}")
        if variant.timeline and (remark := _overlap_remark(variant, _algorithm(result))):
            lines.append(f"{variant.label}: {remark}.")
    for note in dict.fromkeys(note for variant in result.variants for note in variant.notes):
        lines.append(f"{', '.join(noted.label for noted in result.variants if note in noted.notes)}: {note}")
    return lines


def findings(result: Timings) -> list[Block]:
    """Return the conclusion, the table and the problems."""
    headline = paragraph(conclusion(result), "headline")
    figures = [
        paragraph(result.caption, "quiet"),
        table(table_rows(result)),
        bullets(problems(result)),
    ]
    return figures if result.disturbed else [headline, *figures]


def config_advice(lines: str) -> list[Block]:
    """Return the blocks that introduce and show trainer config lines. Their text is empty if `lines` is."""
    return [paragraph(lines and CONFIG_ADVICE), code(lines)]


def candidates(result: Timings) -> list[Measurement]:
    """Return the verified variants that may be recommended, fastest first. After tuning, only the winner may be."""
    ranked = (variant for variant, _ in result.against("baseline").ranking())
    return [variant for variant in ranked if not variant.is_control and result.winner in (None, variant.name)]


def fastest(result: Timings) -> Measurement | None:
    """Return the variant to recommend for training, or None if none beats the baseline.

    With a projection, this is the variant that would end the run soonest. Otherwise it is the top candidate.
    A result from a busy machine, or one that timed acting, recommends nothing.
    """
    if result.disturbed or result.method.mode != "update":
        return None
    if projection := result.projection:
        gains = projection.after_seconds < projection.before_seconds
        return next((variant for variant in candidates(result) if gains and variant.label == projection.variant), None)
    best = next(iter(candidates(result)), None)
    return best if best and result.against("baseline").verdict(best) == "faster" else None


def _imports_line(names: list[str]) -> str | None:
    """Return the config's `imports:` line for user-defined optimizations, or None if all are built in."""
    entries = {name: CATALOGUE.get(name.partition("=")[0]) for name in names}
    custom = {name: entry for name, entry in entries.items() if not (entry and entry.is_built_in)}
    if not custom:
        return None
    files = [imported_file(getattr(entry, "apply", None)) for entry in custom.values()]
    if all(files):
        return f"      imports: {json.dumps(list(dict.fromkeys(files)), ensure_ascii=False)}"
    return f"      imports: [my_optimizations.py]  # save the code of {' and '.join(custom)} there, with its imports"


def config_lines(algorithm: Description, variant: str, loop: str = "fast") -> str:
    """Return the trainer config lines that select a variant and a loop in `mlagents-learn`."""
    names = variant.split("+")
    lines = [
        f"    trainer_type: {algorithm.plugin_trainer}",
        "    hyperparameters:  # your own stay under this line",
        f"      optimizations: [{', '.join(names)}]",
        None if variant == "baseline" else _imports_line(names),
        None if loop == "fast" else f"      loop: {loop}",
    ]
    return "\n".join(filter(None, lines))


def plugin_lines(result: Timings) -> str:
    """Return the trainer config lines for the fastest variant, or "" if there is none to recommend."""
    best = fastest(result)
    algorithm = _algorithm(result)
    return config_lines(algorithm, best.name) if best and algorithm and algorithm.plugin_trainer else ""


def _inert(value: object) -> object:
    """Prefix a quote to text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def csv_text(rows: list[dict[str, object]]) -> str:
    """Return the rows as CSV, with a column for every key in any row."""
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def csv_rows(result: Timings) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for variant in result.variants:
        figures = result.figures(variant)
        low, high = figures.pop("interval") or (None, None)
        stored = {name: getattr(variant, name) for name in _CSV_FIELDS}
        rows.append(
            {"workload": result.workload.get("name"), "variant": variant.label, "mode": result.method.mode}
            | figures
            | {"speedup": result.ratio_so_far(variant), "speedup_low": low, "speedup_high": high}
            | stored
            | {"reference": result.reference, "rounds": len(variant.rounds), "measured": result.caption}
            | {f"{phase} seconds": seconds for phase, seconds in variant.phases.items()}
        )
    return rows


def script(own_code: str, body: str) -> str:
    """Return a script: `import sacnb`, the user's optimizations if any, and `body`."""
    return f"import sacnb\n{own_code}\n\n\n{body}" if own_code else f"import sacnb\n\n{body}"


def repeat_code(result: Timings) -> str:
    """Return a Python script that repeats this comparison."""
    from_files = result.source.keys() & {"preset", "config", "demo"}
    source = result.source if from_files else result.workload | result.source
    arguments = [f"{name}={value!r}" for name, value in source.items() if name.isidentifier()]
    changed = [f"{name}={value!r}" for name, value in asdict(result.method).items() if value != getattr(Method, name)]
    variants = repr([variant.name for variant in result.variants[1:]])
    against = "" if result.reference == "baseline" else f".against({result.reference_variant.name!r})"
    call = f"bench({', '.join(['workload', variants, *changed])})"
    if result.diagnosis and "run" in source:
        call = f"project({', '.join([repr(source['run']), variants, 'workload=workload', *changed])})"
    body = (
        f"workload = sacnb.load_workload({', '.join(arguments)})\n"
        f"result = sacnb.{call}{against}\n"
        "print(result)\nsacnb.plot_overview(result).savefig('overview.png')\n"
    )
    return script(result.own_code, body)


FORMAT_VERSION = 1
MAX_MEGABYTES = 512


@dataclass
class Result(Timings, Reported):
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

    Example:
        result = sacnb.bench(sacnb.load_workload("3DBall"), ["fast"])
        print(result.speedup("fast"), result["fast"].median)
        result.save("result.json")
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON file's content: all fields, and each variant's derived figures."""
        variants = [{"name": variant.name} | self.figures(variant) | vars(variant) for variant in self.variants]
        stored = {field.name: getattr(self, field.name) for field in fields(Result)}
        plain = {name: asdict(value) for name, value in stored.items() if is_dataclass(value)}  # type: ignore[arg-type]
        return {"format_version": FORMAT_VERSION} | stored | plain | {"variants": variants}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: PathLike) -> Path:
        """Write the result as JSON for `load_result`, and return the path."""
        return write_atomically(path, self.to_json())

    @classmethod
    def from_dict(cls, content: Any) -> "Result":
        """Build a result from parsed JSON; raise `InputError` if it is invalid.

        The file's derived figures are for other programs. They are ignored here and recomputed from the samples.
        """
        check_version(content, "variants", "result")
        result = structured(cls, content, "the result")
        for variant in result.variants:
            blocks = [*variant.rounds.values(), variant.warmup or [1], variant.preview or [1]]
            if not all(block and 1e-12 < min(block) <= max(block) < 1e9 for block in blocks):
                raise InputError(f"{variant.name} has an empty round or an impossible time")
        if result.reference not in ["baseline", *result.possible_references]:
            raise InputError(f"its reference {result.reference!r} is not one of its verified variants")
        if result.winner not in [None, "baseline", *(variant.name for variant in result.variants)]:
            raise InputError(f"its winner {result.winner!r} is not one of its variants")
        return result

    def report(self) -> Report:
        answer: list[Block] = []
        if self.diagnosis:
            answer += self.diagnosis.report().answer
            answer += [paragraph(note, "notice") for note in self.notes if note.startswith(NO_PROJECTION)]
        if self.disturbed:
            answer.append(paragraph(conclusion(self), "notice"))
        projection = self.projection.report().blocks if self.projection else []
        details = [bullets(remarks(self), "quiet")]
        if self.diagnosis:
            details += self.diagnosis.report().details
        return Report(answer, projection + findings(self), details)


def structured(kind: Any, content: Any, place: str) -> Any:
    """Convert parsed JSON to the type `kind`, ignoring unknown keys. `place` names the content in errors."""
    try:
        return msgspec.convert(content, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise InputError(f"{place} is damaged: {error}") from None


def check_version(content: Any, key: str, kind: str) -> None:
    """Raise `InputError` unless the content has `key` and the supported format version."""
    if not isinstance(content, dict) or "format_version" not in content or key not in content:
        raise InputError(f"not a sacnb {kind}: it lacks format_version or {key}")
    if content["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"format_version is {content['format_version']!r}; this sacnb reads {FORMAT_VERSION}, so upgrade it"
        )


def load_result(path: PathLike) -> Result:
    """Read a result that `Result.save` wrote.

    Args:
        path: The JSON file.

    Returns:
        The `Result`, with its statistics recomputed from the samples.

    Example:
        print(sacnb.load_result("result.json"))
    """
    with prefix_errors(path):
        return Result.from_dict(read_json(path, MAX_MEGABYTES))
