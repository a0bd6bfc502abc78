"""Do projections hold? Each stock run is projected from its folder, and then run again with the plugin."""

import argparse
import itertools
import tempfile
from pathlib import Path

from player import Scene
from whole_run import CURIOSITY, PPO, SAC, Case, install_plugin, learn

import sacnb

STEPS = {"sac": 18_000, "ppo": 72_000}
SLOW_MS = 4  # for each step of the environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(STEPS))
    algorithms = parser.parse_args().algorithms
    install_plugin()
    print(
        "| algorithm | curiosity | environment | stock, s | projected, s | measured, s | error |\n" + "|---" * 7 + "|"
    )
    for algorithm, is_curious, delay in itertools.product(algorithms, (False, True), (0, SLOW_MS)):
        behavior = {"sac": SAC, "ppo": PPO}[algorithm] | {"summary_freq": 3000}
        case = Case(behavior | (CURIOSITY if is_curious else {}), Scene(delay), STEPS[algorithm])
        with tempfile.TemporaryDirectory() as name:
            folder, run = Path(name), Path(name, "results", "ball")
            learn(folder, case, "ML-Agents", seed=0)
            projection = sacnb.project(run, rounds=6).projection
            learn(folder, case, "stock", seed=0)
            measured = sacnb.read_timers(run).total_seconds
        seconds = " | ".join(f"{each:.1f}" for each in (projection.before_seconds, projection.after_seconds, measured))
        kind = f"{algorithm.upper()} | {'yes' if is_curious else 'no'} | {'slow' if delay else 'quick'}"
        print(f"| {kind} | {seconds} | {projection.after_seconds / measured - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
