"""Where things lie in `results/<run-id>`, and how to find that folder from one near it."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_json, starting_point, user_path
from sacnb.train.record import CHECKPOINT

from . import events

CONFIG = "configuration.yaml"
SKIPPED = (".", "__MACOSX")
# in a search for runs; the latter on one level
MOST_LEVELS = 8
MOST_FOLDERS = 5000
LATEST_RUNS = 10  # that are named, of many
# All that is read of a run, by its path with forward slashes. A browser uses it too.
_NAMES = r"configuration\.yaml|(timers|training_status|sacnb)\.json|checkpoint\.pt|events\.out\.tfevents\.[^/]*"
READ_FILES = rf"(^|/)({_NAMES}|[^/.][^/]*\.onnx)$"


def _subfolders(folder: Path) -> list[Path]:
    with suppress(PermissionError):  # Windows has such folders in every user's own
        return sorted(each for each in folder.iterdir() if each.is_dir() and not each.name.startswith(SKIPPED))
    return []


def _holds_a_behavior(folder: Path) -> bool:
    return (folder / CHECKPOINT).is_file() or any(folder.glob(events.PATTERN))


def is_run(folder: Path) -> bool:
    written = (folder / CONFIG).is_file() or (folder / "run_logs" / "timers.json").is_file()
    return written or any(map(_holds_a_behavior, _subfolders(folder)))


def _changed_at(run: Path) -> float:
    return max(each.stat().st_mtime for each in (run, run / CONFIG) if each.exists())


def _runs_below(folder: Path) -> list[Path]:
    """Those on the first level that has any."""
    level = _subfolders(folder / "results" if (folder / "results").is_dir() else folder)
    for _ in range(MOST_LEVELS):
        if runs := list(filter(is_run, level)):
            return sorted(runs, key=_changed_at, reverse=True)
        level = [inner for each in level for inner in _subfolders(each)]
        if len(level) > MOST_FOLDERS:
            break
    return []


def runs_in(path: PathLike) -> list[Path]:
    """The folder itself, or the run that it is part of, or the runs below it with the latest first."""
    folder = user_path(path)
    if folder.suffix.lower() == ".zip" and folder.is_file():
        raise InputError(f"{path}: unpack it and give the folder, or upload it in notebook 02")
    if not folder.is_dir():
        raise InputError(f"{path}: not a folder{starting_point(path)}; a run is a results/<run-id> folder")
    with prefix_errors(path):
        if is_run(folder):
            return [folder]
        if folder.name == "run_logs" or _holds_a_behavior(folder):
            return [folder.resolve().parent]
        return _runs_below(folder)


def run_names(runs: list[Path]) -> dict[str, Path]:
    """With as much of their paths as tells them apart."""
    shared = os.path.commonpath([run.parent for run in runs]) if runs else ""
    return {run.relative_to(shared).as_posix(): run for run in runs}


def run_folder(path: PathLike) -> Path:
    if len(runs := runs_in(path)) == 1:
        return runs[0]
    if not runs:
        raise InputError(f"{path}: the folder holds no run: no {CONFIG}, timers.json, checkpoint or TensorBoard file")
    latest = ", ".join(list(run_names(runs))[:LATEST_RUNS])
    raise InputError(f"{path}: it holds {len(runs):,} runs; give one of them. The latest are {latest}")


def never_connected(run: Path) -> bool:
    """Its timers show that it began, and no step."""
    with suppress(OSError, InputError):
        timers = json.dumps(read_json(run / "run_logs" / "timers.json", 1))
        return "start_learning" in timers and "env_step" not in timers
    return False


def config_of(run: Path) -> Path | None:
    """What `read_config` takes."""
    return run / CONFIG if (run / CONFIG).exists() else run if events.logged_settings(run) else None


def model_of(run: Path, behavior: str) -> Path | None:
    """The final export, or else the latest one."""
    if (final := run / f"{behavior}.onnx").is_file():
        return final
    files = (run / behavior).iterdir() if (run / behavior).is_dir() else ()
    numbered = ((int(found[1]), file) for file in files if (found := re.fullmatch(r"[^.].*-(\d+)\.onnx", file.name)))
    return max(numbered, default=(0, None))[1]


def was_trained(run: Path, behavior: str) -> bool:
    """One config often serves several scenes, and then names behaviours that the run never met."""
    return (run / behavior).is_dir() or (run / f"{behavior}.onnx").is_file()
