"""The `sacnb lab` command, which opens the notebooks in JupyterLab."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from sacnb.core import shipped, write_atomically

PLAYGROUND = "01_playground.ipynb"


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the shipped notebooks that the folder lacks, and return their new paths. Existing files are kept."""
    missing = [
        notebook for notebook in sorted(shipped("notebooks").glob("*.ipynb")) if not (folder / notebook.name).exists()
    ]
    return [write_atomically(folder / notebook.name, notebook.read_bytes()) for notebook in missing]


def open_lab(flags: Sequence[str]) -> int:
    """Copy the notebooks to ./notebooks and start JupyterLab. Except on Windows, it replaces this process."""
    folder = Path("notebooks")
    if copied := copy_notebooks(folder):
        print(f"Copied {len(copied)} notebooks into {folder.resolve()}", flush=True)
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
