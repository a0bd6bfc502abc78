"""sacnb's exceptions and warning. Each message is written for the user and needs no traceback."""

import site
import sysconfig
import traceback
from pathlib import Path

_LIBRARY_FOLDERS = [
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
]


class SacnbError(ValueError):
    """The base class of every expected failure. It is a `ValueError`.

    Args:
        args: The message for the user.

    Example:
        try:
            sacnb.load_workload("NoSuchPreset")
        except sacnb.SacnbError as error:
            print(error)
    """


class InputError(SacnbError):
    """The error for a file or a value that cannot be used.

    Args:
        args: The message for the user.

    Example:
        try:
            sacnb.load_workload("3DBall", batch_size=0)
        except sacnb.InputError as error:
            print(error)
    """


class RefusedError(SacnbError):
    """The error for an optimization, or a combination of them, that cannot run here.

    Args:
        args: The message for the user.

    Example:
        try:
            sacnb.build(sacnb.load_workload("3DBall"), "cuda_graphs", device="cuda")
        except sacnb.RefusedError as error:  # for example, without a GPU
            print(error)
    """


class NotFiniteError(SacnbError):
    """The error for training that has produced, or would produce, NaN or infinity."""


class SacnbWarning(UserWarning):
    """The category of sacnb's warnings, for problems that do not stop the work.

    Args:
        args: The message for the user.

    Example:
        warnings.simplefilter("ignore", sacnb.SacnbWarning)
    """


def is_users_file(file: str) -> bool:
    """Return whether a file is Python code of the user's: not of sacnb, the standard library or a package."""
    return file.endswith(".py") and not any(map(Path(file).is_relative_to, _LIBRARY_FOLDERS))


def describe(error: BaseException) -> str:
    """Return a readable message for `error`. An unexpected error gets its type, and its place in user code."""
    if isinstance(error, SacnbError):
        return str(error)
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_globals.get("__file__")  # in a worker, the code object has lost its file's name
        if is_users_file(file) if file else frame.f_globals.get("__name__") == "__main__":
            place = f" (in {frame.f_code.co_name}, line {line} of {file or 'its cell'})"
    return f"{type(error).__name__}: {error}{place}"
