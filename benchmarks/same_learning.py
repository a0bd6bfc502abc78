"""Does the fast loop learn as ML-Agents does, step for step? PPO on the ball task, and on one that needs memory."""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from mlagents_learn import command, mlagents_python, run  # noqa: E402

SUMMARIES = 5
BALL = {
    "max_steps": 40_000,
    "hyperparameters": {"batch_size": 128, "buffer_size": 2048, "learning_rate": 1e-3},
    "network_settings": {"normalize": True, "hidden_units": 64},
}
RECALL = {
    "max_steps": 2500,
    "hyperparameters": {"batch_size": 64, "buffer_size": 256, "learning_rate": 3e-3},
    "network_settings": {"hidden_units": 16, "num_layers": 1, "memory": {"memory_size": 16, "sequence_length": 4}},
}
TASKS = {"ball": ("Ball", BALL, []), "memory": ("Agent", RECALL, ["--task", "Recall"])}


def rewards(task: str, trainer: str, seed: int) -> list[float]:
    name, behavior, player = TASKS[task]
    behavior = behavior | {
        "trainer_type": trainer,
        "summary_freq": behavior["max_steps"] // SUMMARIES,
    }
    with tempfile.TemporaryDirectory() as folder:
        words = command(Path(folder), {"behaviors": {name: behavior}}, "--seed", seed, player=player)
        log = run(*words, cwd=folder).stdout
    assert trainer == "ppo" or "sacnb runs the loop fast" in log
    return list(map(float, re.findall(r"Mean Reward: (-?\d+\.\d+)", log)))[:SUMMARIES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    mlagents_python()
    for task in TASKS:
        for trainer in ("ppo", "sacnb_ppo"):
            with ThreadPoolExecutor(2) as pool:
                curves = np.array(list(pool.map(partial(rewards, task, trainer), seeds)))
            errors = curves.std(axis=0, ddof=1) / np.sqrt(len(curves))
            cells = (f"{mean:.2f} ± {error:.2f}" for mean, error in zip(curves.mean(axis=0), errors, strict=True))
            print(f"| {task} | {trainer} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
