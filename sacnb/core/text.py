"""Text formatting shared by messages, tables and plots."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence

from .aliases import Shape
from .errors import InputError


def suggestion(word: object, known: Iterable[str], most: int = 1) -> str:
    """Return ' (did you mean ...?)' if `word` is close to a known name, else an empty string."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower, n=most, cutoff=0.5)
    names = " or ".join(f"'{by_lower[name]}'" for name in nearest)
    return f" (did you mean {names}?)" if nearest else ""


def significant(value: float, digits: int = 3) -> str:
    """Format a number to `digits` significant digits, without an exponent. The integer part keeps all its digits."""
    decimals = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as '1 step' or '2,000 steps'."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds >= 3 * 3600:
        return f"{significant(seconds / 3600, 2)} hours"
    return f"{significant(seconds / 60, 2)} minutes" if seconds >= 120 else f"{significant(seconds, 2)} seconds"


def duration_range(shorter: float, longer: float) -> str:
    """Format a range of durations, such as '3.0 to 4.5 minutes' or '90 seconds to 3.0 minutes'."""
    first = duration(shorter)
    last = duration(longer)
    if first == last:
        return last
    number, unit = first.split()
    return f"{number if last.endswith(unit) else first} to {last}"


def version_of(text: str) -> tuple[int, ...]:
    """Return the major and minor version: (1, 1) for '1.1.0.dev0'."""
    return tuple(map(int, re.findall(r"\d{1,6}", text)[:2]))


def plain_table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows as left-aligned text columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_shapes(shapes: Iterable[Shape]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """Parse observation shapes: '3x64x84, 8' is an image and a vector."""
    try:
        parts = text.lower().replace("+", ",").split(",")
        return tuple(tuple(int(size) for size in part.split("x")) for part in parts if part.strip())
    except ValueError:
        raise InputError(f"{text!r} is not a list of sizes such as '8' or '3x64x84, 8'") from None


def parse_sizes(text: str) -> Shape:
    """Parse a flat list of sizes: '3, 2' is two branches."""
    return tuple(size for shape in parse_shapes(text) for size in shape)
