"""Peak memory of the trainer's process in whole runs: ML-Agents against sacnb. It needs Linux, and about 7 GB.

`buffers` fills SAC's replay buffer, which only sacnb also saves, since that would double ML-Agents' figure.
`cameras` makes a few updates, at the usual batch size and at ten times that.
"""

import argparse
import os
import tempfile
from itertools import product
from pathlib import Path

from cases import Case, ppo
from player import Scene
from whole_run import checked_log, install_plugin, launch

USUAL_ROWS = {(8,): 50_000, (243,): 50_000, (1, 84, 84): 20_000}  # by observation
AGENTS = 64
WAYS = ("ML-Agents", "fast")
CAMERAS = [  # the algorithm, the camera, the encoder and the usual batch size
    ("sac", (3, 64, 84), "simple", 128),
    ("sac", (3, 84, 84), "simple", 256),
    ("ppo", (3, 64, 84), "simple", 32),
    ("ppo", (3, 32, 32), "resnet", 64),
]


def peak_megabytes(case: Case, way: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        process = launch(Path(folder), case, way, seed=0)
        _, status, usage = os.wait4(process.pid, 0)
        checked_log(Path(folder), way, status)
    return usage.ru_maxrss / 2**10


def filling(shape: tuple[int, ...], rows: int, way: str) -> Case:
    hyperparameters = {"buffer_size": rows, "steps_per_update": 2000, "save_replay_buffer": way == "fast"}
    behavior = {"trainer_type": "sac", "checkpoint_interval": 10**8, "hyperparameters": hyperparameters}
    return Case(behavior, Scene(0, AGENTS, (shape,), repeats_pictures=False), steps=int(1.1 * rows))


def updating(algorithm: str, shape: tuple[int, ...], encoder: str, batch: int) -> Case:
    """The buffer stays small, since sacnb's takes less memory and would hide that of its update."""
    behavior = ppo(batch, batch, 64, 0.005, vis_encode_type=encoder)
    if algorithm == "sac":
        behavior |= {"trainer_type": "sac", "hyperparameters": {"batch_size": batch, "steps_per_update": batch / 2}}
    return Case(behavior, Scene(0, 9, (shape,), choices=5, repeats_pictures=False), steps=batch + 400)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["buffers", "cameras"])
    table = parser.parse_args().table
    install_plugin()
    if table == "buffers":
        for (shape, usual), times in product(USUAL_ROWS.items(), (1, 10)):
            if len(shape) == 1 or times == 1:  # ten times the pictures would take many minutes
                stock, own = (peak_megabytes(filling(shape, times * usual, way), way) for way in WAYS)
                print(f"{shape}, {times * usual:,} rows: sac {stock:.0f} MB, sacnb {own:.0f} MB", flush=True)
    else:
        for (*camera, usual), times in product(CAMERAS, (1, 10)):
            stock, own = (peak_megabytes(updating(*camera, times * usual), way) for way in WAYS)
            print(f"{camera}, batch {times * usual:,}: stock {stock:.0f} MB, sacnb {own:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
