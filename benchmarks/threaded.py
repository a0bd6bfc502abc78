"""`threaded: true` where updates are slower than Unity: the updates made, Ctrl-C, and learning.

It runs the real `mlagents-learn` against the players of whole_run.py, and needs Linux.
"""

import argparse
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path

import torch
from cases import CRAWLER, CRAWLERS, Case, ppo
from player import Scene
from whole_run import install_plugin, launch, learn

WAYS = {"stock threaded": ("ML-Agents", True), "sacnb": ("fast", False), "sacnb threaded": ("fast", True)}
SAC = {  # it hardly learns, so that its episodes stay short
    "trainer_type": "sac",
    "hyperparameters": {"batch_size": 256, "learning_rate": 1e-7, "steps_per_update": 4},
    "network_settings": {"hidden_units": 256},
    "time_horizon": 1000,
    "summary_freq": 2000,
}
PPO = ppo(256, 1024, 64, 0.005, normalize=True, hidden_units=512, num_layers=3) | {"summary_freq": 2000}


def threaded(case: Case, is_threaded: bool) -> Case:
    return case._replace(behavior=case.behavior | {"threaded": is_threaded})


def updates(folder: Path) -> None:
    for label, (way, is_threaded) in WAYS.items():
        learn(folder, threaded(Case(SAC, Scene(0), 16_000), is_threaded), way, 0)
        saved = torch.load(folder / "results/ball/Ball/checkpoint.pt", weights_only=True)
        made = max(int(slot["step"]) for slot in saved["Optimizer:policy_optimizer"]["state"].values())
        print(f"SAC, {label}: {made:,} updates, last step {int(*saved['global_step'].values()):,}", flush=True)


def interrupt(folder: Path) -> None:
    """A round of these updates takes far longer than the pause before Ctrl-C."""
    sac = SAC | {"network_settings": CRAWLER["network_settings"], "threaded": True}
    sac["hyperparameters"] = SAC["hyperparameters"] | {"steps_per_update": 0.02}
    process = launch(folder, Case(sac, CRAWLERS, 10**7), "fast", 0)
    while "which matches" not in (folder / "log.txt").read_text(encoding="utf-8") and process.poll() is None:
        time.sleep(0.1)
    time.sleep(5)
    start = time.perf_counter()
    process.send_signal(signal.SIGINT)
    status = process.wait()
    print(f"Ctrl-C: saved and ended after {time.perf_counter() - start:.1f} s, with status {status}", flush=True)


def learning(folder: Path) -> None:
    for label, (way, is_threaded) in WAYS.items():
        means = []
        for seed in range(5):
            learn(folder, threaded(Case(PPO, Scene(0), 10_000), is_threaded), way, seed)
            log = (folder / "log.txt").read_text(encoding="utf-8")
            means.append(statistics.mean(map(float, re.findall(r"Mean Reward: (-?\d+\.\d+)", log))))
        error = statistics.stdev(means) / len(means) ** 0.5
        print(f"PPO, {label}: mean reward over the run {statistics.mean(means):.2f} ± {error:.2f}", flush=True)


PARTS = {part.__name__: part for part in (updates, interrupt, learning)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    names = parser.parse_args().parts
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background would pass on its deafness
    install_plugin()
    with tempfile.TemporaryDirectory() as temporary:
        for name in names:
            PARTS[name](Path(temporary))
