"""What a panel needs to know of the kernel that it lives in, if there is one."""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from IPython.core.getipython import get_ipython

from sacnb.measure.processes import STANDBY


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _request() -> dict[str, Any]:
    """The message from the front end that is being handled."""
    return _kernel().get_parent("shell") if _kernel() else {}


def is_attended() -> bool:
    """Whether a person ran this cell. `jupyter execute` and nbconvert say that nobody can answer a prompt."""
    return bool(_request().get("content", {}).get("allow_stdin"))


def prepare_worker() -> None:
    """Start a worker for the next job, if a person is there who may want one soon."""
    if is_attended() or _request().get("msg_type") == "comm_msg":
        STANDBY.start()


def running_cell() -> tuple[str, str] | None:
    """The id of the cell that a person is running in JupyterLab, and the id of this run of it."""
    cell = _request().get("metadata", {}).get("cellId")
    return (cell, _request()["header"]["msg_id"]) if cell and is_attended() else None


def when_replaced(action: Callable[[], None]) -> None:
    """Act once, when the cell that is running now is run again or has been deleted."""
    if not (cell := _request().get("metadata", {}).get("cellId")):
        return
    events = _kernel().shell.events

    def before_cell(details: Any) -> None:
        if details.cell_id == cell or cell in _request().get("metadata", {}).get("deletedCells", ()):
            events.unregister("pre_run_cell", before_cell)
            action()

    events.register("pre_run_cell", before_cell)


def after_every_cell(method: Callable[[], None]) -> None:
    if _kernel():
        weak = WeakMethod(method)
        _kernel().shell.events.register("post_run_cell", lambda result: (alive := weak()) and alive())
