"""Find `results/<run-id>` folders, and the models in them."""

import os
import re
from contextlib import suppress
from pathlib import Path

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, starting_point, user_path
from sacnb.unity.record import CHECKPOINT

from .config import Behavior
from .events import PATTERN
from .kinds import ARCHIVE, MODEL, RECORDING, RUN, kind_of, require_kind

CONFIG = "configuration.yaml"
SKIPPED = (".", "__MACOSX")
# Limits of the search for runs: its depth, and the folders on one level.
MAX_LEVELS = 8
MAX_FOLDERS = 5000
LATEST_RUNS = 10  # how many runs a listing names
# READ_FILES matches every file of a run that sacnb reads, by its path with forward slashes. Browser code uses it too.
_NAMES = r"configuration\.yaml|(timers|training_status|sacnb)\.json|checkpoint\.pt|events\.out\.tfevents\.[^/]*"
READ_FILES = rf"(^|/)({_NAMES}|[^/.][^/]*\.onnx)$"
READ_IN_A_FOLDER = ("*.demo", CONFIG, "*.onnx", f"*/{CHECKPOINT}", "timers.json", "run_logs/timers.json")

Stamps = list[tuple[str, int, int]]


def _subfolders(folder: Path) -> list[Path]:
    """Return the sorted subfolders, without hidden ones, or [] if access is denied."""
    with suppress(PermissionError):  # every Windows home folder contains unreadable folders
        return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith(SKIPPED))
    return []


def _holds_a_behavior(folder: Path) -> bool:
    """Return whether the folder has a checkpoint or a TensorBoard file, as a behaviour's folder does."""
    return (folder / CHECKPOINT).is_file() or any(folder.glob(PATTERN))


def is_run(folder: Path) -> bool:
    written = (folder / CONFIG).is_file() or (folder / "run_logs").is_dir()
    return written or any(map(_holds_a_behavior, _subfolders(folder)))


def _changed_at(run: Path) -> float:
    return max(path.stat().st_mtime for path in (run, run / CONFIG) if path.exists())


def _run_around(file: Path) -> Path:
    """Return the run that a file is part of, such as its model; raise if there is none."""
    if kind_of(file) not in (RECORDING, ARCHIVE):
        folder = file.absolute().parent
        if folder.name == "run_logs" or _holds_a_behavior(folder):
            return folder.parent
        if is_run(folder) and (file.name == CONFIG or kind_of(file) == MODEL):
            return folder
    require_kind(file, RUN)
    raise InputError("this is a file; a run is a results/<run-id> folder")


def runs_in(path: PathLike) -> list[Path]:
    """Return the run at `path`, else the run that contains `path`, else the nearest runs below it, latest first."""
    folder = user_path(path)
    if folder.is_file():
        with prefix_errors(path):
            return [_run_around(folder)]
    if not folder.is_dir():
        raise InputError(f"{path}: not a folder{starting_point(path)}; a run is a results/<run-id> folder")
    with prefix_errors(path):
        if is_run(folder):
            return [folder]
        if folder.name == "run_logs" or _holds_a_behavior(folder):
            return [folder.resolve().parent]
        level = _subfolders(folder / "results" if (folder / "results").is_dir() else folder)
        for _ in range(MAX_LEVELS):
            if runs := list(filter(is_run, level)):
                return sorted(runs, key=_changed_at, reverse=True)
            level = [inner for parent in level for inner in _subfolders(parent)]
            if len(level) > MAX_FOLDERS:
                break
    return []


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


def stamps_of(*paths: PathLike | None) -> Stamps:
    """Return (path, size, modification time) for these files, or for those read in a folder, to notice a change."""
    stamps = []
    for path in map(user_path, filter(None, paths)):
        with suppress(OSError, ValueError):  # whoever reads the path reports a bad one
            inside = (file for pattern in READ_IN_A_FOLDER for file in sorted(path.glob(pattern)))
            for file in inside if path.is_dir() else [path]:
                stamps.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
    return stamps


def model_of(run: Path, behavior: str) -> Path | None:
    """Return the behaviour's final ONNX model, else its latest one, else None."""
    if (final := run / f"{behavior}.onnx").is_file():
        return final
    files = (run / behavior).glob("[!.]*.onnx")
    by_step = {int(found[1]): file for file in files if (found := re.search(r"-(\d+)$", file.stem))}
    return by_step[max(by_step)] if by_step else None


def trained_in(run: Path, behaviors: dict[str, Behavior]) -> dict[str, Behavior]:
    """Return the behaviours that have files in the run, or all of them if none has.

    One config often serves several scenes, so it may name behaviours that the run never trained.
    """
    return {
        name: behavior for name, behavior in behaviors.items() if (run / name).is_dir() or model_of(run, name)
    } or behaviors
