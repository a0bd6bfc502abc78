"""Whole `mlagents-learn` runs on the ball task, start-up and export included: the stock trainer against sacnb's."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from environments import python_of

import sacnb
from sacnb.workloads.description import plugin_trainers

HERE = Path(__file__).resolve().parent


class Case(NamedTuple):
    behavior: dict[str, Any]
    observations: int = 8
    discrete: bool = False
    delay_ms: float = 0


SAC = yaml.safe_load((sacnb.example_folder() / "sac.yaml").read_text(encoding="utf-8"))["behaviors"]["Ball"]
PPO = {
    "trainer_type": "ppo",
    "hyperparameters": {"batch_size": 64, "buffer_size": 12_000, "beta": 0.001, "lambd": 0.99},
    "network_settings": {"normalize": True},
    "time_horizon": 1000,
    "summary_freq": 12_000,
    "max_steps": 240_000,
}
CURIOSITY = {
    "reward_signals": {"extrinsic": {}, "curiosity": {"strength": 0.02, "network_settings": {"hidden_units": 256}}}
}
PYRAMIDS = {
    "trainer_type": "ppo",
    "hyperparameters": {"batch_size": 128, "buffer_size": 2048, "beta": 0.01},
    "network_settings": {"hidden_units": 512},
    "time_horizon": 128,
    "summary_freq": 12_000,
    "max_steps": 60_000,
}
CASES = {  # Unity's settings for 3DBall and Pyramids, in shorter runs
    "sac": Case(SAC),
    "ppo": Case(PPO),
    "sac-curiosity": Case(SAC | CURIOSITY),
    "ppo-pyramids": Case(PYRAMIDS | CURIOSITY, observations=172, discrete=True),
}


def install_plugin() -> None:
    subprocess.run([python_of("mlagents"), "-m", "pip", "install", "-q", "--no-deps", "-e", HERE.parent], check=True)


def learn(folder: Path, case: Case, with_plugin: bool, seed: int, **changes: Any) -> tuple[float, float]:
    """The run's seconds and its last mean reward. Its files are left in `folder/results/ball`."""
    stock = case.behavior["trainer_type"]
    behavior = case.behavior | {"trainer_type": plugin_trainers()[stock] if with_plugin else stock} | changes
    (folder / "run.yaml").write_text(
        yaml.safe_dump({"behaviors": {"Ball": behavior}}, sort_keys=False), encoding="utf-8"
    )
    command = [python_of("mlagents"), HERE / "learn.py", *map(str, case[1:]), "run.yaml"]
    command += ["--run-id=ball", f"--seed={seed}", "--force"]
    start = time.perf_counter()
    finished = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    seconds, log = time.perf_counter() - start, finished.stdout
    if finished.returncode or (with_plugin and "which matches the stock update" not in log):
        sys.exit(f"The run failed, or the plugin fell back to the stock update:\n{log}{finished.stderr}")
    return seconds, float(["nan", *re.findall(r"Mean Reward: (-?\d+\.\d+)", log)][-1])


def compare(folder: Path, name: str, seed: int) -> None:
    totals = {}
    for with_plugin in [False, True][:: -1 if seed % 2 else 1]:
        totals[with_plugin], reward = learn(folder, CASES[name], with_plugin, seed)
        run = sacnb.read_timers(folder / "results" / "ball")
        parts = run.breakdown() | {"start-up": totals[with_plugin] - run.total_seconds}
        split = ", ".join(f"{activity} {seconds:.1f}" for activity, seconds in parts.items())
        print(f"  {'sacnb' if with_plugin else 'stock'} {totals[with_plugin]:5.1f} s, reward {reward:.2f} ({split})")
    print(f"{name}, seed {seed}: {totals[False] / totals[True]:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    install_plugin()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases:
            learn(Path(folder), CASES[name], True, 0, max_steps=500)  # fills the compile cache
            for seed in range(arguments.seeds):
                compare(Path(folder), name, seed)


if __name__ == "__main__":
    main()
