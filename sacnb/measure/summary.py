"""A result in words and rows. Every sentence about speed comes from the result's own numbers."""

import csv
import io
from dataclasses import asdict

from sacnb.errors import InputError
from sacnb.measure.results import Measurement, Method, Result
from sacnb.measure.statistics import Speedup
from sacnb.optimizations.base import CATALOGUE
from sacnb.text import duration, plain_table, significant
from sacnb.workloads.timers import RunTimes

HEADINGS = ["variant", "median ms", "p95 ms", "speed-up", "95% interval", "verdict", "set-up s", "pays back", "peak MB"]


def _shown(value: float | None, scale: float = 1, digits: int = 3) -> str:
    return "" if value is None else significant(value * scale, digits)


def times(speedup: Speedup) -> str:
    return f"{significant(speedup.estimate)}x ({significant(speedup.low)} to {significant(speedup.high)})"


def _row(result: Result, variant: Measurement) -> list[str]:
    speedup, payback = result.speedup(variant), result.payback(variant)
    compared = speedup is not None and variant is not result.variants[0]
    return [
        variant.label,
        _shown(variant.median, 1e3),
        _shown(variant.percentile(95), 1e3),
        f"{significant(speedup.estimate)}x" if speedup and compared else "",
        f"{significant(speedup.low)} to {significant(speedup.high)}" if speedup and compared else "",
        result.verdict(variant),
        "" if variant.setup_seconds is None else f"{variant.setup_seconds:.1f}",
        "" if payback is None else f"after {payback:,}" if payback else "at once",
        _shown(variant.peak_memory_mb),
    ]


def table(result: Result) -> list[list[str]]:
    return [HEADINGS, *(_row(result, variant) for variant in result.variants)]


def conclusion(result: Result) -> str:
    ranking = result.ranking()
    if result.winner and result.winner != "baseline" and (speedup := result.speedup(result.winner)):
        return f"The winner is {result.winner}, at {times(speedup)} the baseline's speed in fresh rounds."
    if not ranking:
        return "No verified variant has been compared with the baseline."
    best, speedup = ranking[0]
    if speedup.verdict != "faster":
        return "No verified variant is clearly faster than the baseline."
    close = [other.label for other, own in ranking[1:] if own.high >= speedup.low]
    tie = f" Its interval overlaps with these: {', '.join(close)}." if close else ""
    return f"The fastest verified variant is {best.label}, at {times(speedup)} the baseline's speed.{tie}"


def problems(result: Result) -> list[str]:
    lines = [f"{variant.label} failed: {variant.problem}" for variant in result.variants if variant.problem]
    for reason in dict.fromkeys(result.skipped.values()):
        lines.append(f"Skipped {', '.join(name for name, why in result.skipped.items() if why == reason)}: {reason}")
    return lines + ["The run was stopped early, so it has fewer rounds than planned."] * result.stopped


def remarks(result: Result) -> list[str]:
    lines = list(result.notes)
    for variant in result.variants:
        if "fast" in variant.name.split("+"):
            lines.append(f"{variant.label} is {'+'.join(variant.parts)}")
    for note in dict.fromkeys(note for variant in result.variants for note in variant.notes):
        lines.append(f"{', '.join(each.label for each in result.variants if note in each.notes)}: {note}")
    return lines


def as_text(result: Result) -> str:
    heading = f"{result.description}\nTime per {result.method.unit}"
    return "\n\n".join(
        filter(
            None,
            [heading, plain_table(table(result)), conclusion(result), "\n".join(problems(result) + remarks(result))],
        )
    )


def fastest(result: Result) -> tuple[Measurement, Speedup] | None:
    """A tuning run's winner, else the top of the ranking; only if it updates faster than the baseline."""
    ranked = (pair for pair in result.ranking() if result.winner in (None, pair[0].name))
    best = next(ranked, None)
    return best if best and best[1].verdict == "faster" and result.method.mode == "update" else None


def projection_lines(run: RunTimes, result: Result) -> list[str]:
    """The whole run's time with the fastest variant, then the assumptions behind it."""
    if not (best := fastest(result)):
        raise InputError("no verified variant updates faster than the baseline")
    projection = run.project(best[1].estimate)
    span = " to ".join(duration(run.project(bound).after) for bound in (best[1].high, best[1].low))
    variant = f"The variant is '{best[0].label}', and the interval of its speed-up gives {span}."
    return [str(projection), variant, *projection.assumptions]


def plugin_lines(result: Result) -> str:
    """What selects the fastest variant in `mlagents-learn`. A user's own optimization does not exist there."""
    if not (best := fastest(result)):
        return ""
    names = best[0].name.split("+")
    if not all((entry := CATALOGUE.get(name.partition("=")[0])) and entry.is_built_in for name in names):
        return ""
    # No `hyperparameters:` line: pasted as a second one, it would hide the user's own settings.
    return (
        "    trainer_type: sacnb  # in place of sac\n"
        f"      optimizations: [{', '.join(names)}]  # inside your existing hyperparameters section"
    )


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def csv_text(rows: list[dict[str, object]]) -> str:
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    csv.writer(text).writerows(map(_inert, line) for line in [columns, *(map(row.get, columns) for row in rows)])
    return text.getvalue()


def csv_rows(result: Result) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for variant in result.variants:
        figures = result.figures(variant)
        low, high = figures.pop("interval") or (None, None)
        own = {name: getattr(variant, name) for name in ("equivalent", "problem", "setup_seconds", "peak_memory_mb")}
        rows.append(
            {"workload": result.workload.get("name"), "variant": variant.label}
            | figures
            | {"speedup_low": low, "speedup_high": high}
            | own
            | {f"{phase} seconds": seconds for phase, seconds in variant.phases.items()}
        )
    return rows


def repeat_code(result: Result) -> str:
    """The Python that runs this comparison again."""
    from_files = result.source.keys() & {"preset", "config", "demo"}
    source = result.source if from_files else result.workload | result.source
    arguments = [f"{name}={value!r}" for name, value in source.items() if name.isidentifier()]
    changed = [f"{name}={value!r}" for name, value in asdict(result.method).items() if value != getattr(Method, name)]
    variants = repr([variant.name for variant in result.variants[1:]])
    return (
        f"import sacnb\n\nworkload = sacnb.load_workload({', '.join(arguments)})\n"
        f"result = sacnb.bench({', '.join(['workload', variants, *changed])})\n"
        "print(result)\nsacnb.plot_overview(result).savefig('overview.png')\n"
    )
