"""Jupyter integration: cell events, and control values that survive Run All and kernel restarts.

Panels also work without a kernel.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any
from weakref import WeakMethod, WeakSet

from IPython.core.getipython import get_ipython
from ipywidgets import Widget

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import read_json, write_atomically
from sacnb.core.interrupts import Callback

from ..timing.workers import start_standby
from . import Controls, follow

FOLDER = Path(".ipynb_checkpoints")  # Jupyter's folder, which projects usually keep out of git
MAX_MEGABYTES = 10


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _request() -> NamedValues:
    """Return the front-end message that the kernel is handling, or {} without a kernel."""
    return _kernel().get_parent("shell") if _kernel() else {}


def _metadata(key: str) -> Any:
    """Return what JupyterLab sent with the request under this key, or "" without JupyterLab."""
    return _request().get("metadata", {}).get(key, "")


def is_attended() -> bool:
    """Return whether a person ran this cell. `jupyter execute` and nbconvert set `allow_stdin` to false."""
    return bool(_request().get("content", {}).get("allow_stdin"))


def prepare_worker() -> None:
    """Start a standby worker for the next job, if the notebook is being used interactively."""
    if is_attended() or _request().get("msg_type") == "comm_msg":
        start_standby()


def running_cell() -> tuple[str, str] | None:
    """Return (cell id, execution id) if a person is running a cell in JupyterLab, else None."""
    return (cell, _request()["header"]["msg_id"]) if (cell := _metadata("cellId")) and is_attended() else None


def when_replaced(action: Callback) -> None:
    """Call `action` once, when the current cell is run again, or when a cell runs after its deletion."""
    if not (cell := _metadata("cellId")):
        return
    events = _kernel().shell.events

    def before_cell(details: Any) -> None:
        if details.cell_id == cell or cell in _metadata("deletedCells"):
            events.unregister("pre_run_cell", before_cell)
            action()

    events.register("pre_run_cell", before_cell)


def after_every_cell(method: Callback) -> None:
    """Call a bound method after every cell, without keeping its object alive."""
    if _kernel():
        weak = WeakMethod(method)
        _kernel().shell.events.register("post_run_cell", lambda result: (alive := weak()) and alive())


_followed: WeakSet[Widget] = WeakSet()  # several panels may share a control
_controls_in_run: Counter[str] = Counter()


def _stored(file: Path) -> NamedValues:
    """Return the saved control values, or {} if the file is missing or invalid."""
    with suppress(OSError, InputError):
        if isinstance(content := read_json(file, MAX_MEGABYTES), dict):
            return content
    return {}


def _keep(control: Widget, file: Path, key: str) -> None:
    """Restore one control's saved values under `key`, and save them on every change."""
    group = control if isinstance(control, Controls) else Controls([control])
    given = group.choices()
    match _stored(file).get(key):
        case {"given": dict(given_before), "chosen": dict(chosen)}:
            edited = {name: value for name, value in given.items() if given_before.get(name, value) != value}
            group.restore(chosen, edited)

    def save() -> None:
        stored = _stored(file)
        entry = {"given": given, "chosen": group.choices()}
        if stored.get(key, {"given": given, "chosen": given}) != entry:
            with suppress(InputError):  # the panel must still work in a read-only folder
                write_atomically(file, json.dumps(stored | {key: entry}))

    save()
    follow(save, control)


def remember(controls: Iterable[Widget]) -> None:
    """Restore the controls' values from the last run of this cell, and save later changes.

    Where the cell now passes another value than it did then, that one value wins.
    """
    notebook = os.environ.get("JPY_SESSION_NAME")
    running = running_cell()
    if not (notebook and running):
        return
    cell, run = running
    file = FOLDER.resolve() / f"{PureWindowsPath(notebook).stem}-controls.json"
    for control in controls:
        _controls_in_run[run] += 1
        if control not in _followed:
            _followed.add(control)
            _keep(control, file, f"{cell} {_controls_in_run[run]}")
