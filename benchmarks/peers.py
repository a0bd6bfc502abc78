"""sacnb beside ML-Agents, Stable-Baselines3, SBX and RLtools, in shuffled interleaved rounds.

    python benchmarks/peers.py [PRESET ...] [--trainer-type ppo] [--rounds 10] [--plot docs/images/peers.png]

Installs the peers on first use. The last three run their own algorithms at the same sizes; their SAC has no V network.
RLtools takes part in SAC, on Linux with g++.
For PPO there is also `defaults`: ML-Agents' default settings, with 60 observations and 2 continuous actions.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from environments import python_of
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

import sacnb
from sacnb.core.threads import available_cores, mlagents_threads, run_on_threads

REFERENCE = "ML-Agents"
SECONDS_PER_BLOCK = 0.4


def contenders(workload: sacnb.Workload) -> dict[str, list[tuple[Path, str, str]]]:
    """Each label with the ways to run it; the fastest way counts."""
    own = Path(sys.executable)
    mlagents = python_of("mlagents")
    counts = sorted({1, min(2, available_cores()), mlagents_threads(), available_cores()})
    others = ["default" if count == mlagents_threads() else str(count) for count in counts]
    entries = {
        REFERENCE: [(mlagents, "mlagents", "default")],
        "ML-Agents, best threads": [(mlagents, "mlagents", count) for count in others],
        "baseline": [(own, "sacnb", "baseline")],
        "fast": [(own, "sacnb", "fast")],
    }
    entries["fast, with the BLAS"] = [(own, "sacnb", "fast+products=blas")]
    is_discrete_sac = workload.branches and not workload.algorithm.is_on_policy
    if workload.memory_size or (is_discrete_sac and not workload.has_images):
        return entries  # SB3 and SBX have no such networks
    peers = python_of("baselines")
    entries["SB3, best threads"] = [(peers, "sb3", str(count)) for count in counts]
    if workload.has_images:
        return entries
    entries["SBX"] = [(peers, "sbx", "1")]
    if not workload.algorithm.is_on_policy:
        entries |= {"fast, 20 per call": [(own, "sacnb", "fast/20")], "SBX, 20 per call": [(peers, "sbx", "20")]}
        if shutil.which("g++") and sys.platform == "linux":
            entries["RLtools"] = [(python_of("rltools"), "rltools", "1")]
    return entries


def _answer(process: subprocess.Popen) -> str:
    return process.stdout.readline().strip() or sys.exit(f"{process.args[2:4]} ended early")


def race(workload: sacnb.Workload, rounds: int) -> dict[str, list[float]]:
    entries = contenders(workload)
    settings = json.dumps(workload.settings() | {"replay_size": workload.replay_rows})
    seconds = {way: [] for ways in entries.values() for way in ways}
    with ExitStack() as stack:
        processes = {}
        for way in seconds:
            command = [way[0], Path(__file__).with_name("contender.py"), *way[1:], settings]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")
            processes[way] = stack.enter_context(process)
            print(f"{workload.name}: {way[1]} {way[2]} ({_answer(process)})", file=sys.stderr)
        for _ in range(rounds):
            for way in random.sample(list(processes), len(processes)):
                print(SECONDS_PER_BLOCK, file=processes[way].stdin, flush=True)
                seconds[way].append(float(_answer(processes[way])))
    return {label: min((seconds[way] for way in ways), key=statistics.median) for label, ways in entries.items()}


@threadpool_limits.wrap(1)
def matrix_rate(library: ModuleType) -> float:
    """Floating-point operations per second, with one single-threaded product of torch or numpy on every core."""
    torch.set_num_threads(1)

    def products() -> None:
        left, right, result = library.asarray(torch.randn(3, 512, 512).numpy())
        for _ in range(40):
            library.matmul(left, right, out=result)

    times = []
    for _ in range(7):
        start = time.perf_counter()
        run_on_threads([products] * available_cores())
        times.append(time.perf_counter() - start)
    return available_cores() * 40 * 2 * 512**3 / min(times)


def necessary_operations(workload: sacnb.Workload) -> int:
    """In the matrix products and convolutions of an update that wastes no pass and no gradient."""
    learner = sacnb.build(
        workload, [] if workload.algorithm.is_on_policy else ["no_wasted_passes", "no_wasted_gradients"]
    )
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:  # it hides the LSTM
        learner.step()
    return counter.get_total_flops()


def speedup(results: dict[str, list[float]], label: str) -> float:
    return statistics.median(np.array(results[REFERENCE]) / results[label])


def plot(results: dict[str, dict[str, list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {
        "ML-Agents, best threads": "#999999",
        "SB3, best threads": "#56B4E9",
        "SBX": "#0072B2",
        "RLtools": "#009E73",
        "fast": "#D55E00",
    }
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, times in enumerate(results.values()):
        shown = [label for label in colours if label in times]
        for index, label in enumerate(shown):
            name = "sacnb fast" if label == "fast" else label
            x = place + 0.18 * (index - (len(shown) - 1) / 2)
            bar = axes.bar(x, speedup(times, label), 0.17, color=colours[label], label=None if place else name)
            axes.bar_label(bar, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), results)
    axes.set(ylabel="Speed as a multiple of ML-Agents 1.1.0", title="One sample-and-update step per call")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=sacnb.preset_names())
    parser.add_argument("--trainer-type", choices=["sac", "ppo"], default="sac")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    rate = max(matrix_rate(torch), matrix_rate(np))  # which BLAS is faster depends on the processor
    results = {}
    report = partial(print, flush=True)
    report(f"Matrix products: {rate / 1e9:.0f} GFLOP/s on {available_cores()} cores")
    for name in arguments.presets:
        given = {"name": name, "observations": [60], "continuous": 2} if name == "defaults" else {"preset": name}
        workload = sacnb.load_workload(**given, trainer_type=arguments.trainer_type)
        results[name] = times = race(workload, arguments.rounds)
        floor = necessary_operations(workload) / rate
        report(f"\n{workload}")
        for label, seconds in times.items():
            report(f"  {label:24} {1e3 * statistics.median(seconds):8.3f} ms {speedup(times, label):6.2f}x")
        report(
            f"  {'floor':24} {1e3 * floor:8.3f} ms; fast reaches {floor / statistics.median(times['fast']):.0%} of it"
        )
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
