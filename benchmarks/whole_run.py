"""Whole `mlagents-learn` runs of 48,000 steps, start-up included: `trainer_type: sac` against `sacnb`, on 3 seeds."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from environments import python_of

import sacnb

HERE = Path(__file__).resolve().parent


def install_plugin() -> None:
    subprocess.run([python_of("mlagents"), "-m", "pip", "install", "-q", "--no-deps", "-e", HERE.parent], check=True)


def learn(folder: Path, trainer: str, seed: int, steps: int = 48_000) -> tuple[float, float]:
    """The run's seconds and its last mean reward. Its files are left in `folder/results/ball`."""
    config = (sacnb.example_folder() / "sac.yaml").read_text(encoding="utf-8")
    config = config.replace("type: sac", f"type: {trainer}").replace("48000", str(steps))
    (folder / "sac.yaml").write_text(config, encoding="utf-8")
    command = [
        python_of("mlagents"),
        HERE / "learn_in_process.py",
        "sac.yaml",
        "--run-id=ball",
        f"--seed={seed}",
        "--force",
    ]
    start = time.perf_counter()
    log = subprocess.run(command, cwd=folder, check=True, capture_output=True, encoding="utf-8").stdout
    seconds = time.perf_counter() - start
    if trainer == "sacnb" and "which matches the stock update" not in log:
        sys.exit(f"The plugin fell back to the stock update:\n{log}")
    return seconds, float(["nan", *re.findall(r"Mean Reward: (-?\d+\.\d+)", log)][-1])


def main() -> None:
    install_plugin()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        learn(folder, "sacnb", 0, steps=500)  # fills the compile cache
        for seed in range(3):
            totals = {}
            for trainer in ["sac", "sacnb"][:: -1 if seed % 2 else 1]:
                totals[trainer], reward = learn(folder, trainer, seed)
                run = sacnb.read_timers(folder / "results" / "ball")
                parts = run.breakdown() | {"start-up": totals[trainer] - run.total_seconds}
                split = ", ".join(f"{activity} {seconds:.1f}" for activity, seconds in parts.items())
                print(f"seed {seed} {trainer:6} {totals[trainer]:5.1f} s, reward {reward:.2f} ({split})", flush=True)
            print(f"seed {seed}: {totals['sac'] / totals['sacnb']:.2f}x")


if __name__ == "__main__":
    main()
