"""Do projections hold? Each stock run is projected from its folder, and then run again with the plugin."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from cases import CASES, CURIOSITY, PPO, SAC, Case
from player import Scene
from whole_run import install_plugin, learn, undisturbed

import sacnb
from sacnb.lab.runs.estimate import rough_range
from sacnb.lab.runs.run import read_run

PROJECTED = {
    "ppo": Case(PPO, Scene(2), 36_500),
    "slow-unity": Case(PPO, Scene(20), 12_300),
    "four-players": Case(PPO, Scene(8), 49_000, players=4),
    "staggered": CASES["staggered"]._replace(steps=24_500),
    "curiosity": Case(PPO | CURIOSITY, Scene(4), 24_500),
    "push-block": CASES["push-block"],
    "sac": Case(SAC, Scene(2), 24_000),
    "sac-four-players": Case(SAC, Scene(8), 24_000, players=4),
}


def check(folder: Path, name: str, repeats: int) -> str:
    """A row of the table. Projections and runs with the plugin take turns, since the machine's speed drifts."""
    case = PROJECTED[name]
    case = case._replace(behavior=case.behavior | {"summary_freq": 3000})
    stock = folder / name / "stock"
    ours = folder / name / "sacnb"
    if not stock.exists():
        stock.mkdir(parents=True)
        learn(stock, case, "ML-Agents", seed=0)
    ours.mkdir(exist_ok=True)
    projections = []
    runs = []
    for _ in range(repeats):
        result = undisturbed(partial(sacnb.project, stock, rounds=6))
        result.save(folder / name / "result.json")
        projections.append(result.projection.after_seconds)
        learn(ours, case, "fast", seed=0)
        runs.append(sacnb.read_timers(ours / "results/ball").total_seconds)
    run = read_run(stock)
    projected = statistics.median(projections)
    measured = statistics.median(runs)
    rough = " to ".join(f"{each:.0f}" for each in rough_range(run))
    return (
        f"| {name} | {case.scene.unity_ms} | {run.times.total_seconds:.1f} | {rough} | {projected:.1f} "
        f"| {measured:.1f} ({min(runs):.1f} to {max(runs):.1f}) | {projected / measured - 1:+.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(PROJECTED), help=", ".join(PROJECTED))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs there, and reuse its stock runs")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    install_plugin()
    print(
        "| case | Unity, ms a step | stock, s | `inspect`, s | `bench`, s | measured, s | error |\n" + "|---" * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases:
            print(check((arguments.keep or Path(scratch)).resolve(), name, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
