"""Says what a config, a recording, a timers file or a run's folder holds."""

from pathlib import Path
from typing import Any

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, user_path
from sacnb.workloads.config import read_config
from sacnb.workloads.demo import read_demo
from sacnb.workloads.timers import read_timers, timers_if_any


def _config_summary(path: Path) -> dict[str, Any]:
    config = read_config(path)
    behaviors = config.behaviors | (
        {"default_settings": config.default} if config.default and not config.behaviors else {}
    )
    for name, behavior in behaviors.items():
        with blaming(f"{path}: {name}"):
            behavior.check()
    summary: dict[str, Any] = {"behaviors": {name: behavior.summary() for name, behavior in behaviors.items()}}
    notes = [*config.notes, *(note for behavior in behaviors.values() for note in behavior.notes)]
    return summary | ({"warnings": notes} if notes else {})


def inspect_file(path: PathLike, image_layout: str | None = None) -> dict[str, Any]:
    file = user_path(path)
    if file.is_dir():
        summary = _config_summary(config) if (config := file / "configuration.yaml").exists() else {}
        if times := timers_if_any(file):
            summary |= times.summary()
        if summary:
            return summary | {"checkpoints": sorted(each.parent.name for each in file.glob("*/checkpoint.pt"))}
        if not any(file.glob("*.demo")):
            raise InputError(f"{path}: the folder holds no configuration.yaml, timers.json or .demo file")
    if file.is_dir() or file.suffix.lower() == ".demo":
        return read_demo(file, image_layout).summary()
    return read_timers(file).summary() if file.suffix.lower() == ".json" else _config_summary(file)
