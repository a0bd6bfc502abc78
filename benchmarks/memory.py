"""Peak memory of the trainer's process in whole runs that fill SAC's replay buffer: ML-Agents against sacnb.

Only sacnb also saves its buffer, which would double ML-Agents' figure. It needs Linux, and about 7 GB.
"""

import os
import tempfile
from pathlib import Path

from cases import Case
from player import Scene
from whole_run import checked_log, install_plugin, launch

USUAL_ROWS = {(8,): 50_000, (243,): 50_000, (1, 84, 84): 20_000}  # by observation
AGENTS = 64


def peak_megabytes(shape: tuple[int, ...], rows: int, way: str) -> float:
    hyperparameters = {"buffer_size": rows, "steps_per_update": 2000, "save_replay_buffer": way == "fast"}
    behavior = {"trainer_type": "sac", "checkpoint_interval": 10**8, "hyperparameters": hyperparameters}
    case = Case(behavior, Scene(0, AGENTS, (shape,), repeats_pictures=False), steps=int(1.1 * rows))
    with tempfile.TemporaryDirectory() as folder:
        process = launch(Path(folder), case, way, seed=0)
        _, status, usage = os.wait4(process.pid, 0)
        checked_log(Path(folder), way, status)
    return usage.ru_maxrss / 2**10


def main() -> None:
    install_plugin()
    for shape, usual in USUAL_ROWS.items():
        for rows in (usual, 10 * usual):
            stock, own = (peak_megabytes(shape, rows, way) for way in ("ML-Agents", "fast"))
            print(f"{shape!s:12} {rows:7,} rows: sac {stock:5.0f} MB, sacnb {own:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
