"""The layout of a `results/<run-id>` folder, and the search for runs from a nearby path."""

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
# Limits of the search for runs: its depth, and the folders on one level.
MOST_LEVELS = 8
MOST_FOLDERS = 5000
LATEST_RUNS = 10  # how many runs a listing names
# READ_FILES matches every file of a run that sacnb reads, by its path with forward slashes. Browser code uses it too.
_NAMES = r"configuration\.yaml|(timers|training_status|sacnb)\.json|checkpoint\.pt|events\.out\.tfevents\.[^/]*"
READ_FILES = rf"(^|/)({_NAMES}|[^/.][^/]*\.onnx)$"


def _subfolders(folder: Path) -> list[Path]:
    """Return the sorted subfolders, without hidden ones, or [] if access is denied."""
    with suppress(PermissionError):  # every Windows home folder contains unreadable folders
        return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith(SKIPPED))
    return []


def _holds_a_behavior(folder: Path) -> bool:
    """Return whether the folder has a checkpoint or a TensorBoard file, as a behaviour's folder does."""
    return (folder / CHECKPOINT).is_file() or any(folder.glob(events.PATTERN))


def is_run(folder: Path) -> bool:
    written = (folder / CONFIG).is_file() or (folder / "run_logs" / "timers.json").is_file()
    return written or any(map(_holds_a_behavior, _subfolders(folder)))


def _changed_at(run: Path) -> float:
    return max(path.stat().st_mtime for path in (run, run / CONFIG) if path.exists())


def _runs_below(folder: Path) -> list[Path]:
    """Return the runs on the shallowest level that has any, latest first."""
    level = _subfolders(folder / "results" if (folder / "results").is_dir() else folder)
    for _ in range(MOST_LEVELS):
        if runs := list(filter(is_run, level)):
            return sorted(runs, key=_changed_at, reverse=True)
        level = [inner for parent in level for inner in _subfolders(parent)]
        if len(level) > MOST_FOLDERS:
            break
    return []


def runs_in(path: PathLike) -> list[Path]:
    """Return the run at `path`, else the run that contains `path`, else the runs below it, latest first."""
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
    """Return the runs by their path relative to their common parent."""
    shared = os.path.commonpath([run.parent for run in runs]) if runs else ""
    return {run.relative_to(shared).as_posix(): run for run in runs}


def run_folder(path: PathLike) -> Path:
    """Return the one run at or near `path`; raise if there is none, or several."""
    if len(runs := runs_in(path)) == 1:
        return runs[0]
    if not runs:
        raise InputError(f"{path}: the folder holds no run: no {CONFIG}, timers.json, checkpoint or TensorBoard file")
    latest = ", ".join(list(run_names(runs))[:LATEST_RUNS])
    raise InputError(f"{path}: it holds {len(runs):,} runs; give one of them. The latest are {latest}")


def never_connected(run: Path) -> bool:
    """Return whether the timers show that the trainer started but never stepped the environment."""
    with suppress(OSError, InputError):
        timers = json.dumps(read_json(run / "run_logs" / "timers.json", 1))
        return "start_learning" in timers and "env_step" not in timers
    return False


def config_of(run: Path) -> Path | None:
    """Return the path for `read_config`: configuration.yaml, else the run folder if it logged settings, else None."""
    return run / CONFIG if (run / CONFIG).exists() else run if events.logged_settings(run) else None


def model_of(run: Path, behavior: str) -> Path | None:
    """Return the behaviour's final ONNX model, else its latest one, else None."""
    if (final := run / f"{behavior}.onnx").is_file():
        return final
    files = (run / behavior).iterdir() if (run / behavior).is_dir() else ()
    numbered = ((int(found[1]), file) for file in files if (found := re.fullmatch(r"[^.].*-(\d+)\.onnx", file.name)))
    return max(numbered, default=(0, None))[1]


def was_trained(run: Path, behavior: str) -> bool:
    """Return whether the run has files for this behaviour.

    One config often serves several scenes, so it may name behaviours that the run never trained.
    """
    return (run / behavior).is_dir() or (run / f"{behavior}.onnx").is_file()
