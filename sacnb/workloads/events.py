"""A run that is still going, or was killed, has no configuration.yaml. Its TensorBoard files hold the settings too."""

import re
from pathlib import Path
from typing import Any

import yaml

PATTERN = "events.out.tfevents.*"
HEAD_BYTES = 2**16  # ML-Agents writes the settings first
_TEXT_FIELD = re.compile(rb"\x42([\x80-\xff])([\x00-\x7f])(?=\ttrainer_type:\t)")  # a tag, and a length in two bytes


def _settings_in(file: Path) -> Any:
    with file.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    if not (found := _TEXT_FIELD.search(head)):
        return None
    length = (found[1][0] & 0x7F) + (found[2][0] << 7)
    text = head[found.end() : found.end() + length].decode("utf-8", "replace")
    try:
        return yaml.safe_load(re.sub(r"(?m)^\t", "", text).replace(":\tNone", ":").replace(":\t", ": "))
    except (yaml.YAMLError, ValueError, RecursionError):
        return None


def logged_settings(run: Path) -> dict[str, Any]:
    """Each behaviour's section of a config, from its latest file that has one."""
    found = ((file.parent.name, _settings_in(file)) for file in sorted(run.glob(f"*/{PATTERN}")))
    return {behavior: settings for behavior, settings in found if settings}
