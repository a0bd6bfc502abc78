"""The result of a comparison, and its JSON file."""

import json
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import msgspec

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, read_json, write_atomically
from sacnb.measure import summary
from sacnb.measure.timings import Timings

FORMAT_VERSION = 1
MAX_MEGABYTES = 512


@dataclass
class Result(Timings):
    """Timings that can be shown and saved."""

    def to_dict(self) -> dict[str, Any]:
        variants = [{"name": each.name} | self.figures(each) | vars(each) for each in self.variants]
        stored = {each.name: getattr(self, each.name) for each in fields(Result)}
        plain = {name: asdict(value) for name, value in stored.items() if is_dataclass(value)}  # type: ignore[arg-type]
        return {"format_version": FORMAT_VERSION} | stored | plain | {"variants": variants}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: PathLike) -> Path:
        return write_atomically(path, self.to_json())

    @classmethod
    def from_dict(cls, content: Any) -> "Result":
        """The derived figures in the file are for other readers; here they follow from the samples again."""
        check_version(content, "variants", "result")
        result = structured(cls, content, "the result")
        for variant in result.variants:
            blocks = [*variant.rounds.values(), variant.warmup or [1], variant.preview or [1]]
            if not all(block and 1e-12 < min(block) <= max(block) < 1e9 for block in blocks):
                raise InputError(f"{variant.name} has an empty round or an impossible time")
        if result.reference not in ["baseline", *result.possible_references]:
            raise InputError(f"its reference {result.reference!r} is not one of its verified variants")
        if result.winner not in [None, "baseline", *(each.name for each in result.variants)]:
            raise InputError(f"its winner {result.winner!r} is not one of its variants")
        return result

    def __str__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)


def structured(kind: Any, content: Any, place: str) -> Any:
    """Parsed JSON as the type `kind`. Keys that it does not have are left out."""
    try:
        return msgspec.convert(content, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise InputError(f"{place} is damaged: {error}") from None


def check_version(content: Any, key: str, kind: str) -> None:
    if not isinstance(content, dict) or "format_version" not in content or key not in content:
        raise InputError(f"not a sacnb {kind}: it lacks format_version or {key}")
    if content["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"format_version is {content['format_version']!r}; this sacnb reads {FORMAT_VERSION}, so upgrade it"
        )


def load_result(path: PathLike) -> Result:
    with blaming(path):
        return Result.from_dict(read_json(path, MAX_MEGABYTES))
