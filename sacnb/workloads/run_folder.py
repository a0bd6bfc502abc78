"""Where things lie in `results/<run-id>`, and how to find that folder from one near it."""

import re
from pathlib import Path

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, starting_point, user_path
from sacnb.workloads import events

CONFIG, CHECKPOINT = "configuration.yaml", "checkpoint.pt"
# All that is read of a run, by its path with forward slashes. A browser uses it too.
_NAMES = r"configuration\.yaml|timers\.json|training_status\.json|checkpoint\.pt|events\.out\.tfevents\.[^/]*"
READ_FILES = rf"(^|/)({_NAMES}|[^/.][^/]*\.onnx)$"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_dir() and not each.name.startswith((".", "__MACOSX")))


def _holds_a_behavior(folder: Path) -> bool:
    return (folder / CHECKPOINT).is_file() or any(folder.glob(events.PATTERN))


def is_run(folder: Path) -> bool:
    written = (folder / CONFIG).is_file() or (folder / "run_logs" / "timers.json").is_file()
    return written or any(map(_holds_a_behavior, _subfolders(folder)))


def runs_in(path: PathLike) -> list[Path]:
    """The folder itself, or the run that it is part of, or the runs in it or in its `results`."""
    folder = user_path(path)
    if not folder.is_dir():
        raise InputError(f"{path}: not a folder{starting_point(path)}; a run is a results/<run-id> folder")
    with blaming(path):
        if is_run(folder):
            return [folder]
        if folder.name == "run_logs" or _holds_a_behavior(folder):
            return [folder.resolve().parent]
        return [
            each
            for each in _subfolders(folder / "results" if (folder / "results").is_dir() else folder)
            if is_run(each)
        ]


def run_folder(path: PathLike) -> Path:
    if len(runs := runs_in(path)) == 1:
        return runs[0]
    if not runs:
        raise InputError(f"{path}: the folder holds no run: no {CONFIG}, timers.json, checkpoint or TensorBoard file")
    raise InputError(f"{path}: it holds {len(runs)} runs; give one of them: {', '.join(run.name for run in runs)}")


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
