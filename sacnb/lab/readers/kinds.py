"""Name a file that was given in the wrong place for what it is."""

from pathlib import Path

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike

CONFIG = "a trainer config"
RECORDING = "a recording"
CHECKPOINT = "a checkpoint"
TIMERS = "a timers.json"
MODEL = "an exported model"
LOG = "a TensorBoard file"
ARCHIVE = "a zip archive"
RUN = "a run's folder"
KINDS = {
    ".yaml": CONFIG,
    ".yml": CONFIG,
    ".demo": RECORDING,
    ".pt": CHECKPOINT,
    ".onnx": MODEL,
    ".nn": MODEL,
    ".zip": ARCHIVE,
    ".hdf5": "a saved replay buffer",
}
WHERE_IT_GOES = {
    CONFIG: " (give it as --config)",
    RECORDING: " (give it as --demo)",
    CHECKPOINT: " (give it as --checkpoint, or give its run's folder)",
    MODEL: " (give its run's folder)",
    LOG: " (give its run's folder)",
    TIMERS: " (give it as --timers, or give its run's folder)",
    ARCHIVE: " (unpack it and give the folder, or upload it in notebook 02)",
}


def kind_of(path: PathLike) -> str | None:
    """Return what a file's name says that it is, or None."""
    file = Path(path)
    if file.name.startswith("events.out.tfevents."):
        return LOG
    if file.name == "timers.json":
        return TIMERS
    return KINDS.get(file.suffix.lower())


def require_kind(path: PathLike, wanted: str) -> None:
    """Raise if a file's name shows that it is of another kind."""
    kind = kind_of(path)
    if kind not in (None, wanted) and not Path(path).is_dir():
        raise InputError(f"this is {kind}{WHERE_IT_GOES.get(str(kind), '')}, not {wanted}")
