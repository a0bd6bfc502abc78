"""Reading users' files within limits, writing atomically, and finding the files that ship with sacnb."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sacnb.errors import InputError

PathLike = str | os.PathLike[str]
MEGABYTE = 2**20


def shipped(folder: str) -> Path:
    """`data` or `notebooks`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def user_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises on a file named "~notes.yaml")


def starting_point(path: PathLike) -> str:
    """For a message about a missing file. A notebook's paths start from its own folder, which surprises people."""
    return "" if user_path(path).is_absolute() else f" (a relative path starts from {Path.cwd()})"


def example_folder() -> Path:
    """A config, a recording and a run's folder, all made on the ball task."""
    return shipped("data") / "example"


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Put the file's name in front of any complaint raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        where = starting_point(path) if isinstance(error, FileNotFoundError) else ""
        raise InputError(f"{path}: {error.strerror or error}{where}") from None


def read_limited(path: PathLike, megabytes: int) -> bytes:
    file = user_path(path)
    if file.is_dir():
        raise InputError("this is a folder, not a file")
    size = file.stat().st_size
    if size == 0:
        raise InputError("the file is empty")
    if size > megabytes * MEGABYTE:
        raise InputError(f"the file has {size / MEGABYTE:,.0f} MB, and the limit for its kind is {megabytes:,} MB")
    return file.read_bytes()


def read_json(path: PathLike, megabytes: int) -> Any:
    content = read_limited(path, megabytes)
    try:
        return json.loads(content)
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"not JSON, or cut short ({error})") from None


def check_writable(path: PathLike) -> None:
    """Find out before the work, not after it."""
    target = user_path(path)
    with blaming(target):
        if target.is_dir():
            raise InputError("this is a folder, not a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()


def write_atomically(path: PathLike, content: bytes | str) -> Path:
    """A reader sees the old file or the new one, never a part."""
    target = user_path(path)
    with blaming(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.parent / f".{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                file.write(content.encode("utf-8") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    return target
