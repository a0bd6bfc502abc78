"""File access: size-limited reads, atomic writes, and the paths of the files that ship with sacnb."""

import io
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .errors import InputError

PathLike = str | os.PathLike[str]
MEGABYTE = 2**20
MAX_STORED_MEGABYTES = 512
FORMAT_VERSION = 1  # of results, sweeps, trials and run records
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
RETRY_PAUSES = (0.05, 0.2, 0.75, 0.0)  # seconds
MAX_CHECKPOINT_MEGABYTES = 4096


def shipped(folder: str) -> Path:
    """Return the `data` or `notebooks` folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def user_path(path: PathLike) -> Path:
    """Return `path` with a leading `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises on a file named "~notes.yaml")


def starting_point(path: PathLike) -> str:
    """Return a hint that names the working directory for a missing-file message, or "" if `path` is absolute.

    A notebook's relative paths start from the notebook's folder, which surprises people.
    """
    return "" if user_path(path).is_absolute() else f" (a relative path starts from {Path.cwd()})"


def example_folder() -> Path:
    """Return the folder of example files that ship with sacnb, all made on the ball task.

    Returns:
        A folder with a config (`sac.yaml`), a recording (`Ball.demo`) and two runs (`run`, `later/with_sacnb`).

    Example:
        workload = sacnb.load_workload(run=sacnb.example_folder() / "run")
    """
    return shipped("data") / "example"


@contextmanager
def prefix_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an InputError or OSError from the block as an InputError that starts with `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        where = starting_point(path) if isinstance(error, FileNotFoundError) else ""
        raise InputError(f"{path}: {error.strerror or error}{where}") from None


def read_limited(path: PathLike, megabytes: int) -> bytes:
    """Return a file's bytes; raise InputError for a folder, an empty or oversized file, or a Git LFS pointer."""
    file = user_path(path)
    if file.is_dir():
        raise InputError("this is a folder, not a file")
    size = file.stat().st_size
    if size == 0:
        raise InputError("the file is empty")
    if size > megabytes * MEGABYTE:
        raise InputError(f"the file has {size / MEGABYTE:,.0f} MB, and the limit for its kind is {megabytes:,} MB")
    content = file.read_bytes()
    if content.startswith(LFS_POINTER):
        raise InputError("this is only a Git LFS pointer to the file: run `git lfs pull` in its repository")
    return content


def read_json(path: PathLike, megabytes: int) -> Any:
    content = read_limited(path, megabytes)
    try:
        return json.loads(content)
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"not JSON, or cut short ({error})") from None


def _beside(target: Path) -> Path:
    """Return a unique temporary path in the target's folder, and create that folder if needed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.parent / f".{uuid.uuid4().hex}.partial"


def remove_partial_files(folder: PathLike) -> None:
    """Delete the temporary files that a killed process left. No other process may be writing to the folder."""
    for partial in user_path(folder).glob(f".{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):
            partial.unlink()


def check_writable(path: PathLike) -> None:
    """Raise InputError if no file can be created beside `path`, so that long work fails before it starts."""
    target = user_path(path)
    with prefix_errors(target):
        if target.is_dir():
            raise InputError("this is a folder, not a file")
        probe = _beside(target)  # on Windows, tempfile would try name after name in a folder that refuses them all
        probe.touch(exist_ok=False)
        probe.unlink()


def _replace(target: Path, written: Path) -> None:
    """Replace `target` with `written`. If that keeps failing, save the content as `<stem>.new<suffix>` and raise.

    Windows refuses while another program has the target open. A virus scanner soon closes it; a viewer may not.
    """
    has_hard_links = target.is_file() and target.stat().st_nlink > 1  # a rename would leave them with the old content
    for pause in RETRY_PAUSES:
        with suppress(PermissionError):
            if has_hard_links:
                shutil.copyfile(written, target)
            else:
                written.replace(target)
            return
        time.sleep(pause)
    kept = written.replace(target.with_stem(f"{target.stem}.new"))
    raise InputError(f"it is open in another program, or read-only. Its new content is in {kept}")


def _inherit_access(target: Path, written: Path) -> None:
    """Give `written` the mode, group and owner of `target`, as far as the system and the file system allow."""
    if sys.platform == "win32" or not target.exists():  # on Windows the folder's rules apply
        return
    with suppress(OSError):
        shutil.copymode(target, written)
        old = target.stat()
        os.chown(written, -1, old.st_gid)
        os.chown(written, old.st_uid, -1)  # last, since only root may do this


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block succeeds.

    A reader sees the old file or the new one, never a part, unless the file has hard links and is overwritten in place.
    """
    target = user_path(path)
    with prefix_errors(target):
        target = Path(os.path.realpath(target))  # a symbolic link stays, and the file behind it is replaced
        partial = _beside(target)
        try:
            with partial.open("w+b") as file:
                _inherit_access(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(target, partial)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: PathLike, content: bytes | str) -> Path:
    with replacing(path) as file:
        file.write(content.encode("utf-8") if isinstance(content, str) else content)
    return user_path(path)


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Load a `checkpoint.pt` as plain tensors, so that the file cannot run code."""
    import torch

    with prefix_errors(path):
        content = read_limited(path, MAX_CHECKPOINT_MEGABYTES)
        try:
            state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:  # torch raises many types here, and its messages advise unsafe loading
            raise InputError("not a PyTorch checkpoint of plain tensors, or cut short") from None
        if not isinstance(state, dict):
            raise InputError("not an ML-Agents checkpoint: it has no sections")
    return state


def read_stored(path: PathLike, kind: Any, name: str, key: str, migrate: Callable[[Any], Any] | None = None) -> Any:
    """Read one of sacnb's JSON files into its dataclass, ignoring unknown keys. Only files of this kind have `key`.

    `migrate` returns the content of an earlier release in today's form.
    """
    import msgspec

    with prefix_errors(path):
        content = read_json(path, MAX_STORED_MEGABYTES)
        if migrate:
            with suppress(LookupError, TypeError, AttributeError, ValueError):  # the checks below name the damage
                content = migrate(content)
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"format_version is {version}; this sacnb reads {FORMAT_VERSION}, so upgrade it")
        if version != FORMAT_VERSION or key not in content:
            raise InputError(f"not a sacnb {name}: it lacks {key} or a valid format_version")
        try:
            return msgspec.convert(content, kind, str_keys=True, dec_hook=lambda _, text: Path(text))
        except msgspec.ValidationError as error:
            raise InputError(f"the {name} is damaged: {error}") from None
