"""The shapes and settings of Unity's examples."""

from pathlib import Path

import yaml

from .aliases import NamedValues
from .errors import InputError
from .files import shipped
from .text import suggestion
from .workload import Workload

PRESETS = shipped("data") / "presets"


def preset_names() -> list[str]:
    """Return the names of the presets that `load_workload` accepts.

    Returns:
        The names, sorted.

    Example:
        workloads = [sacnb.load_workload(name) for name in sacnb.preset_names()]
    """
    return sorted(file.stem for file in PRESETS.glob("*.yaml"))


def read_preset(name: str, trainer_type: str) -> NamedValues:
    """Return a preset's name, shapes and settings for `trainer_type`. The name is case-insensitive."""
    names = preset_names()
    for known in names:
        if known.lower() == str(name).lower():
            preset = yaml.safe_load((PRESETS / f"{known}.yaml").read_bytes())
            return {"name": known, **preset["shapes"], **preset.get(trainer_type, {})}
    hint = " (give a file as config or demo)" if Path(name).suffix else suggestion(name, names)
    raise InputError(f"there is no preset {str(name)!r}{hint}; the presets are {', '.join(names)}")


def as_workload(given: Workload | str) -> Workload:
    """Return a workload unchanged, or the SAC workload of the preset with this name."""
    if isinstance(given, Workload):
        return given
    return Workload(**read_preset(given, Workload.trainer_type), source={"preset": given})
