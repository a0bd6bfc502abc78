"""What the user chose in a cell's controls, so that Run All and a new kernel bring it back.

The choices hold while the cell gives its controls the same values as before. Once it gives others, it wins.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any
from weakref import WeakSet

import ipywidgets as widgets

from sacnb.errors import InputError
from sacnb.files import read_json, write_atomically
from sacnb.view.panels import kernel
from sacnb.view.panels.fields import choices_of, choose, follow

FOLDER = Path(".ipynb_checkpoints")  # Jupyter's own, which projects leave out of git
MAX_MEGABYTES = 10

_followed: WeakSet[widgets.Widget] = WeakSet()  # several panels may share a control
_controls_in_run: Counter[str] = Counter()


def _stored(file: Path) -> dict[str, Any]:
    with suppress(OSError, InputError):
        if isinstance(content := read_json(file, MAX_MEGABYTES), dict):
            return content
    return {}


def _keep(control: widgets.Widget, file: Path, key: str) -> None:
    given = choices_of(control)
    match _stored(file).get(key):
        case {"given": dict(given_before), "chosen": dict(chosen)}:
            if all(given.get(name, value) == value for name, value in given_before.items()):
                choose(control, chosen)

    def save() -> None:
        stored, entry = _stored(file), {"given": given, "chosen": choices_of(control)}
        if stored.get(key, {"given": given, "chosen": given}) != entry:
            with suppress(InputError):  # in a folder that cannot be written, the panel still works
                write_atomically(file, json.dumps(stored | {key: entry}))

    save()
    follow(control, save)


def remember(controls: Iterable[widgets.Widget]) -> None:
    notebook, running = os.environ.get("JPY_SESSION_NAME"), kernel.running_cell()
    if not (notebook and running):
        return
    cell, run = running
    file = FOLDER.resolve() / f"{PureWindowsPath(notebook).stem}-controls.json"
    for control in controls:
        _controls_in_run[run] += 1
        if control not in _followed:
            _followed.add(control)
            _keep(control, file, f"{cell} {_controls_in_run[run]}")
