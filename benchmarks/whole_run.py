"""The real `mlagents-learn` over gRPC, in users' environment, against players that sleep for Unity's share.

Each way's time in the step loop, per decision, is given as a multiple of the floor's. `--features` runs one case for
each feature of ML-Agents, and compares how long Unity waits. It needs Linux.
"""

import argparse
import json
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
import yaml
from cases import ALL_CASES, CASES, DEMO, FEATURES, SIZES, Case, write_demo
from environments import PLUGIN_NEEDS, python_of

from sacnb.core.description import plugin_trainers
from sacnb.unity.keys import LOOPS

HERE = Path(__file__).resolve().parent
PORT = 15_005
MAX_STOLEN_CORES = 0.06
ATTEMPTS = 3
INFERENCE_SECONDS = 12  # until Ctrl-C, since such a run does not end
Outcome = TypeVar("Outcome")
WAYS = ("floor", "ML-Agents", "stock", "in_order", "fast")  # the last three are sacnb's trainer under each loop
# ML-Agents' own export fails on recent torch without this argument.
STOCK_LEARN = """
import functools, torch
from mlagents.trainers import learn
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
learn.main()
"""


class Measured(NamedTuple):
    seconds_per_decision: float  # in the step loop
    whole_seconds: float  # of the command
    unity_ms: float  # for a player's step
    cores: float  # that the trainer's processes used in the step loop
    megabytes: float  # their most resident memory there
    reward: float
    wait_ms: float  # of a player, in each step
    start_seconds: float  # from the command to the first actions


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
    config = yaml.safe_dump({"behaviors": dict.fromkeys(case.scene.names, behavior)}, sort_keys=False)
    (folder / "run.yaml").write_text(config, "utf-8")
    if DEMO in config:
        write_demo(folder / DEMO, case.scene)
    flags = f"--run-id ball --force --seed {seed} --base-port {PORT} --num-envs {case.players}"
    return [*program, "run.yaml", "--env", build, *flags.split(), *["--inference"] * case.only_infers]


def launch(folder: Path, case: Case, way: str, seed: int) -> psutil.Popen:
    command = list(map(str, _command(folder, case, way, seed)))
    with (folder / "log.txt").open("wb") as stream:
        return psutil.Popen(command, cwd=folder, stdout=stream, stderr=stream)


def checked_log(folder: Path, way: str, status: int) -> str:
    log = (folder / "log.txt").read_text(encoding="utf-8")
    fell_back = "with the stock update" in log or "own loop" in log or "own functions" in log
    fell_back |= "without a graph" in log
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
    start = time.time()
    process = launch(folder, case, way, seed)
    if case.only_infers:
        threading.Timer(INFERENCE_SECONDS, process.send_signal, [signal.SIGINT]).start()
    samples = _watch(process)
    whole_seconds = time.time() - start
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
    wait_ms = 1e3 * seconds * len(players) / totals["steps"] - unity_ms
    megabytes = inside[:, 2].max(initial=0)
    per_decision = seconds / totals["decisions"]
    return Measured(per_decision, whole_seconds, unity_ms, cores, megabytes, reward, wait_ms, first - start)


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
    case = ALL_CASES[name]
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


def compare_waits(folder: Path, name: str, size: str, seeds: int) -> None:
    """Print a row of the manual's table: the medians under ML-Agents and under `fast`."""
    case = SIZES[size](ALL_CASES[name])
    runs = {"ML-Agents": [], "fast": []}
    for seed in range(seeds):
        for way in list(runs)[:: -1 if seed % 2 else 1]:
            runs[way].append(learn(folder, case, way, seed))
    stock, own = (Measured(*np.median(measured, axis=0)) for measured in runs.values())
    waits = f"{stock.wait_ms:.1f} | {own.wait_ms:.2f} | {stock.wait_ms / own.wait_ms:.1f}"
    print(f"| {name}, {size} | {waits} | {stock.start_seconds:.1f} | {own.start_seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(ALL_CASES))
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS, help="the first is the reference")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--features", nargs="+", choices=SIZES, metavar="SIZE", help=", ".join(SIZES))
    arguments = parser.parse_args()
    install_plugin()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.features:
            print("| case | wait, ms: stock | sacnb | ratio | start, s: stock | sacnb |")
            for size, name in product(arguments.features, arguments.cases or FEATURES):
                compare_waits(Path(folder), name, size, arguments.seeds)
        else:
            for name in arguments.cases or CASES:
                compare(Path(folder), name, arguments.ways, arguments.seeds)


if __name__ == "__main__":
    main()
