"""The `sacnb lab` command, which opens the notebooks in JupyterLab."""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sacnb.core.aliases import NamedValues
from sacnb.core.files import shipped, write_atomically

PLAYGROUND = "01_playground.ipynb"
STAMP = "sacnb_cells"  # the key, in a copy's metadata, of the digest that its cells had when it was made


def cells_digest(notebook: NamedValues) -> str:
    """Return a digest of what is written in a notebook's cells. Outputs and empty cells do not count."""
    texts = ("".join(cell["source"]) for cell in notebook["cells"])
    return hashlib.sha256("\0".join(filter(None, texts)).encode()).hexdigest()


def update_notebooks(folder: Path) -> Iterator[str]:
    """Copy the missing notebooks into the folder, and replace outdated ones that are unedited. Yield what to tell."""
    for source in sorted(shipped("notebooks").glob("*.ipynb")):
        newest = json.loads(source.read_bytes())
        newest["metadata"][STAMP] = digest = cells_digest(newest)
        if (copy := folder / source.name).exists():
            present = stamp = None
            with suppress(ValueError, LookupError, TypeError):  # a damaged notebook counts as edited
                notebook = json.loads(copy.read_bytes())
                present = cells_digest(notebook)
                stamp = notebook["metadata"][STAMP]
            if digest in (present, stamp):
                continue
            if not present or present != stamp:
                yield f"{copy} may have your edits, so it stays. For the newer one, rename yours and run this again."
                continue
            kept = write_atomically(folder / f"earlier-{time.strftime('%Y%m%d-%H%M%S')}" / copy.name, copy.read_bytes())
            yield f"{copy} is replaced by a newer one. The old one, with its results, is now {kept}."
        write_atomically(copy, json.dumps(newest, indent=1))


def open_lab(flags: Sequence[str]) -> int:
    """Bring ./notebooks up to date and start JupyterLab. Except on Windows, it replaces this process."""
    folder = Path("notebooks")
    print(*update_notebooks(folder), f"The notebooks are in {folder.resolve()}.", sep="\n", flush=True)
    command = [sys.executable, "-m", "jupyterlab", str(folder / PLAYGROUND), *flags]
    if not any("root_dir" in flag or "notebook-dir" in flag for flag in flags):
        command.append(f"--ServerApp.root_dir={Path.cwd()}")
    if not any("default_url" in flag for flag in flags):  # so that the printed link opens the playground too
        command.append(f"--LabApp.default_url=/lab/tree/notebooks/{PLAYGROUND}")
    # Kernels must find this environment's Python even where it was never activated.
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    if os.name != "nt":
        os.execve(sys.executable, command, environment)
    with subprocess.Popen(command, env=environment) as server:
        while True:
            try:
                return server.wait()
            except KeyboardInterrupt:  # JupyterLab got it too, and shuts down by itself
                continue
