"""The real `mlagents-learn` over gRPC, in users' environment, against players that sleep for Unity's share.

Each way's time in the step loop, per decision, is given as a multiple of the floor's. It needs Linux.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
import yaml
from environments import PLUGIN_NEEDS, python_of
from player import Scene

import sacnb
from sacnb.core.description import plugin_trainers
from sacnb.unity.keys import LOOPS

HERE = Path(__file__).resolve().parent
PORT = 15_005
MAX_STOLEN_CORES = 0.06
ATTEMPTS = 3
Outcome = TypeVar("Outcome")
WAYS = ("floor", "ML-Agents", "stock", "in_order", "fast")  # the last three are sacnb's trainer under each loop
# ML-Agents' own export fails on recent torch without this argument.
STOCK_LEARN = """
import functools, torch
from mlagents.trainers import learn
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
learn.main()
"""


class Case(NamedTuple):
    behavior: dict[str, Any]
    scene: Scene
    steps: int
    players: int = 1


def ppo(batch: int, buffer: int, horizon: int, beta: float, **network: Any) -> dict[str, Any]:
    hyperparameters = {"batch_size": batch, "buffer_size": buffer, "beta": beta}
    return {
        "trainer_type": "ppo",
        "hyperparameters": hyperparameters,
        "network_settings": network,
        "time_horizon": horizon,
    }


# The settings of Unity's examples.
SAC = yaml.safe_load((sacnb.example_folder() / "sac.yaml").read_text(encoding="utf-8"))["behaviors"]["Ball"]
PPO = ppo(64, 12_000, 1000, 0.001, normalize=True)
PUSH_BLOCK = ppo(128, 2048, 64, 0.01, hidden_units=256)
GRID_WORLD = ppo(32, 256, 5, 0.005, num_layers=1)
HALLWAY = ppo(128, 1024, 64, 0.03, memory={"sequence_length": 64, "memory_size": 128})
CRAWLER = ppo(2048, 20_480, 1000, 0.005, normalize=True, hidden_units=512, num_layers=3)
CRAWLERS = Scene(8, 10, ((126,), (32,)))
SOLVED_CRAWLERS = CRAWLERS._replace(is_solved=True)
CURIOSITY = {
    "reward_signals": {"extrinsic": {}, "curiosity": {"strength": 0.02, "network_settings": {"hidden_units": 256}}}
}
CASES = {
    "ppo": Case(PPO, Scene(2), 24_500),
    "ppo-8ms": Case(PPO, Scene(8), 12_300),
    "one-agent": Case(PPO, Scene(1, agents=1), 12_300),
    "sac": Case(SAC, Scene(2), 18_000),
    "eight-players": Case(PPO, Scene(8), 49_000, players=8),
    "push-block": Case(PUSH_BLOCK, Scene(8, 32, ((105,), (105,)), choices=7), 50_000, players=4),
    "crawler": Case(CRAWLER, CRAWLERS, 62_000, players=4),
    "crawler-threaded": Case(CRAWLER | {"threaded": True}, CRAWLERS, 62_000, players=4),
    "crawler-solved": Case(CRAWLER, SOLVED_CRAWLERS, 62_000, players=4),
    "crawler-solved-threaded": Case(CRAWLER | {"threaded": True}, SOLVED_CRAWLERS, 62_000, players=4),
    "staggered": Case(PPO, Scene(1, agents=20, decision_period=5), 12_300),
    "camera": Case(GRID_WORLD, Scene(10, 9, ((3, 64, 84), (2,)), choices=5), 2000),
    "lstm": Case(HALLWAY, Scene(4, 16, ((105,), (3,)), choices=5), 6000),
}
FURTHER_CASES = {
    "slow-unity": Case(PPO, Scene(50), 2400),
    "120-agents": Case(PPO, Scene(0, agents=120), 49_000),
    "1200-agents": Case(PPO, Scene(0, agents=1200), 490_000),
    "120-agents-longer": Case(PPO, Scene(0, agents=120), 490_000),
}


class Measured(NamedTuple):
    seconds_per_decision: float  # in the step loop
    whole_seconds: float  # of the command
    unity_ms: float  # for a player's step
    cores: float  # that the trainer's processes used in the step loop
    megabytes: float  # their most resident memory there
    reward: float


def install_plugin() -> None:
    """As docs/install.md says."""
    pip = [python_of("users"), "-m", "pip"]
    with tempfile.NamedTemporaryFile() as keep:
        subprocess.run([*pip, "list", "--format=freeze", "--exclude", "sacnb"], stdout=keep, check=True)
        subprocess.run([*pip, "install", "-q", "-c", keep.name, *PLUGIN_NEEDS.split()], check=True)
    subprocess.run([*pip, "install", "-q", "--no-deps", "-e", HERE.parent], check=True)


def _command(folder: Path, case: Case, way: str, seed: int) -> list[Any]:
    python = python_of("users")
    build = folder / "player.x86_64"
    player = shlex.join(map(str, [python, HERE / "player.py", json.dumps(case.scene), folder]))
    build.write_text(f'#!/bin/sh\nexec {player} "$@"\n', encoding="utf-8")
    build.chmod(0o755)
    if way == "floor":
        return [python, HERE / "floor.py", build, PORT, case.players, case.scene.agents]
    behavior = {"summary_freq": 12_000} | case.behavior | {"max_steps": case.steps}
    program = [python, "-c", STOCK_LEARN]
    if way != "ML-Agents":
        behavior["trainer_type"] = plugin_trainers()[behavior["trainer_type"]]
        behavior["hyperparameters"] = behavior["hyperparameters"] | {"loop": way}
        program = [python.with_name("mlagents-learn")]
    (folder / "run.yaml").write_text(yaml.safe_dump({"behaviors": {"Ball": behavior}}, sort_keys=False), "utf-8")
    flags = f"--run-id ball --force --seed {seed} --base-port {PORT} --num-envs {case.players}"
    return [*program, "run.yaml", "--env", build, *flags.split()]


def launch(folder: Path, case: Case, way: str, seed: int) -> psutil.Popen:
    command = list(map(str, _command(folder, case, way, seed)))
    with (folder / "log.txt").open("wb") as stream:
        return psutil.Popen(command, cwd=folder, stdout=stream, stderr=stream)


def checked_log(folder: Path, way: str, status: int) -> str:
    log = (folder / "log.txt").read_text(encoding="utf-8")
    fell_back = "with the stock update" in log or "own loop" in log or "own functions" in log
    is_unverified = way in LOOPS and "which matches the stock update" not in log
    if status or fell_back or is_unverified:
        sys.exit(f"The run failed, or the plugin fell back:\n{log}")
    return log


def _watch(process: psutil.Popen) -> np.ndarray:
    """Until it ends: rows of the time, and the processor seconds and megabytes of all but the players."""
    samples = []
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            own = [each for each in family if "--mlagents-port" not in each.cmdline()]
            seconds = sum(sum(each.cpu_times()[:2]) for each in own)
            samples.append((time.time(), seconds, sum(each.memory_info().rss for each in own) / 2**20))
        with suppress(psutil.TimeoutExpired):
            process.wait(1)
    return np.array(samples)


def _learn(folder: Path, case: Case, way: str, seed: int) -> Measured:
    for old in folder.glob("player-*.json"):
        old.unlink()
    start = time.perf_counter()
    process = launch(folder, case, way, seed)
    samples = _watch(process)
    whole_seconds = time.perf_counter() - start
    log = checked_log(folder, way, process.returncode)
    players = [json.loads(path.read_text(encoding="utf-8")) for path in folder.glob("player-*.json")]
    totals = {name: sum(player[name] for player in players) for name in ("decisions", "steps", "unity_seconds")}
    first = min(player["first"] for player in players)
    last = max(player["last"] for player in players)
    seconds = last - first
    if way != "floor":  # ML-Agents' timer also has the last update
        timers = json.loads((folder / "results/ball/run_logs/timers.json").read_text(encoding="utf-8"))
        seconds = timers["children"]["TrainerController.start_learning"]["children"]["TrainerController.advance"][
            "total"
        ]
    inside = samples[(first <= samples[:, 0]) & (samples[:, 0] <= last)]
    cores = np.ptp(inside[:, 1]) / np.ptp(inside[:, 0]) if len(inside) > 1 else np.nan
    reward = float(["nan", *re.findall(r"Mean Reward: (-?\d+\.\d+)", log)][-1])
    unity_ms = 1e3 * totals["unity_seconds"] / totals["steps"]
    return Measured(seconds / totals["decisions"], whole_seconds, unity_ms, cores, inside[:, 2].max(initial=0), reward)


def undisturbed(work: Callable[[], Outcome]) -> Outcome:
    """On a virtual machine, the work is repeated if the host took the processor away from it."""
    for attempt in range(1, ATTEMPTS + 1):
        before = psutil.cpu_times().steal
        start = time.monotonic()
        outcome = work()
        stolen = (psutil.cpu_times().steal - before) / (time.monotonic() - start)
        if stolen < MAX_STOLEN_CORES:
            break
        print(f"  the host took {stolen:.2f} cores in attempt {attempt} of {ATTEMPTS}", flush=True)
    return outcome


def learn(folder: Path, case: Case, way: str, seed: int) -> Measured:
    """The run's files are left in `folder/results/ball`."""
    return undisturbed(partial(_learn, folder, case, way, seed))


def compare(folder: Path, name: str, ways: list[str], seeds: int) -> None:
    """Each seed has its own floor, and goes through the ways in the other direction."""
    case = (CASES | FURTHER_CASES)[name]
    ratios = {way: [] for way in ways}
    for seed in range(seeds):
        runs = {way: learn(folder, case, way, seed) for way in ways[:: -1 if seed % 2 else 1]}
        for way, run in runs.items():
            ratios[way].append(run.seconds_per_decision / runs[ways[0]].seconds_per_decision)
            print(
                f"  {way:9} {1e6 * run.seconds_per_decision:7.1f} µs a decision, Unity {run.unity_ms:.2f} ms a step, "
                f"{run.cores:.2f} cores, {run.megabytes:.0f} MB, {run.whole_seconds:.0f} s in all, "
                f"reward {run.reward:.1f}"
            )
    medians = (f"{way} {statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})" for way, own in ratios.items())
    print(f"{name}: {', '.join(medians)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES | FURTHER_CASES))
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS, help="the first is the reference")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    install_plugin()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases:
            compare(Path(folder), name, arguments.ways, arguments.seeds)


if __name__ == "__main__":
    main()
