"""Open any JSON file that sacnb saved, and compare such files.

The loaders are imported only for a file that needs them, so that ML-Agents' files are read without torch.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

import sacnb
from sacnb.core.errors import InputError
from sacnb.core.files import MAX_STORED_MEGABYTES, PathLike, prefix_errors, read_json, user_path

from .runs.comparison import RunComparison, compare_runs

# The key that marks each kind of file, and its loader. A sweep has `points` too, so it comes before the trial.
LOADERS = {"variants": "load_result", "axes": "load_sweep", "points": "load_trial", "runs": "load_training"}


def _content(path: PathLike) -> Any:
    """Return a JSON file's content, or None. Whoever reads the path next names what is wrong with it."""
    with suppress(OSError, InputError):
        if Path(path).suffix.lower() == ".json":
            return read_json(path, MAX_STORED_MEGABYTES)
    return None


def load_saved(path: PathLike) -> Any:
    """Return the result that sacnb saved in this file, or None if the file is not one of those."""
    content = _content(path)
    match content:
        case {"format_version": _}:
            loader = next((name for key, name in LOADERS.items() if key in content), None)
            return loader and getattr(sacnb, loader)(path)
        case [{"variant": _, "episodes": _}, *_]:  # the curves that notebook 07 keeps
            return sacnb.load_training(path)
        case {"ms_per_step": _}:
            with prefix_errors(path):
                try:
                    return msgspec.convert(content, RunComparison)
                except msgspec.ValidationError as error:
                    raise InputError(f"the comparison is damaged: {error}") from None
    return None


def _names(sides: Sequence[Any]) -> list[str]:
    """Return distinct names: the files' own, else those of their folders, else numbers."""
    if all(isinstance(side, str | Path) for side in sides):
        files = [user_path(side).absolute() for side in sides]
        for names in ([file.stem for file in files], [file.parent.name for file in files]):
            if len(set(names)) == len(sides):
                return names
    return [f"result {number}" for number in range(1, len(sides) + 1)]


def compare_results(*results: Any) -> Any:
    """Set results or sweeps side by side, variant by variant, such as those of two machines.

    Args:
        results: Two or more results, or two or more sweeps. Each may be the path of its JSON file.

    Returns:
        A comparison to print, or to pass to `report` or `export`.

    Example:
        print(sacnb.compare_results("laptop.json", "server.json"))
    """
    from .timing.result import Result
    from .timing.side_by_side import SideBySide, places_of
    from .timing.sweeps import Sweep

    loaded = [
        (load_saved(each) or sacnb.load_result(each)) if isinstance(each, str | Path) else each for each in results
    ]
    if len(loaded) < 2 or {type(each) for each in loaded} not in ({Result}, {Sweep}):
        raise InputError("give two results of bench or tune, or two sweeps. `sacnb inspect` prints any other file")
    sides = dict(zip(_names(results), map(places_of, loaded), strict=True))
    if empty := [name for name, places in sides.items() if not places]:
        raise InputError(f"the sweep {empty[0]} has no measured point")
    return SideBySide(sides)


def compare(first: Sequence[PathLike], second: Sequence[PathLike]) -> Any:
    """Compare two sides, which are either files that sacnb saved or ML-Agents' runs."""
    paths = [*first, *second]
    ours = [path for path in paths if load_saved(path) is not None]
    if not ours:
        return compare_runs(first, second)
    if folders := [path for path in paths if user_path(path).is_dir()]:
        raise InputError(f"{ours[0]} is a result of sacnb's, and {folders[0]} is a folder: give two of one kind")
    return compare_results(*paths)
