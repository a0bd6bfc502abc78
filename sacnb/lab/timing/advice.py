"""What to take from a timing into real training: the variant, and the config lines that select it."""

import json

from sacnb.core.description import Description
from sacnb.optimizations.catalogue import CATALOGUE, imported_file

from ..report import ADVICE, Block, code, paragraph
from .timings import Measurement, Timings

CONFIG_ADVICE = "To train with it, put these lines in place of your behaviour's trainer_type and hyperparameters lines:"


def config_advice(lines: str) -> list[Block]:
    """Return the blocks that introduce and show trainer config lines. Their text is empty if `lines` is."""
    return [paragraph(lines and CONFIG_ADVICE, ADVICE), code(lines, ADVICE)]


def candidates(result: Timings) -> list[Measurement]:
    """Return the verified variants that may be recommended, fastest first. After tuning, only the winner may be."""
    ranked = (variant for variant, _ in result.against("baseline").ranking())
    return [variant for variant in ranked if not variant.is_control and result.winner in (None, variant.name)]


def fastest(result: Timings) -> Measurement | None:
    """Return the top candidate, or None if it does not beat the baseline or would not shorten the projected run.

    A result from a busy machine, or one that timed acting, recommends nothing.
    """
    best = next(iter(candidates(result)), None)
    if not best or result.disturbed or result.method.mode != "update":
        return None
    if projection := result.projection:
        return best if projection.after_seconds < projection.before_seconds else None
    return best if result.against("baseline").verdict(best) == "faster" else None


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
    algorithm = result.algorithm
    return config_lines(algorithm, best.name) if best and algorithm and algorithm.plugin_trainer else ""
