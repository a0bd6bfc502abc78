"""How soon `fast` is ready, and how its time and memory grow. Memory is measured in fresh processes, time in turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

SIZES = {"3DBall": (64, 10_000), "Crawler": (256, 10_000), "GridWorld": (128, 1000), "Hallway": (512, 10_000)}


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def probe(preset: str, updates: int, sizes: dict[str, int]) -> dict[str, float]:
    import sacnb

    workload = sacnb.load_workload(preset, **sizes)
    sacnb.build(workload.resized(batch_size=64, replay_size=64), "fast").step()  # loads the libraries
    empty = resident_mb()
    sac = sacnb.build(workload, "fast")
    sac.step(3)
    warm = resident_mb()
    for _ in range(updates):
        sac.step()
    return {"mb": resident_mb() - empty, "growth": resident_mb() - warm}


def time_ratios(preset: str, variations: list[dict[str, int]]) -> list[float]:
    """The time per update of each variation, as a multiple of the first one's in the same round."""
    import sacnb

    learners = [sacnb.build(sacnb.load_workload(preset, **sizes), "fast") for sizes in variations]
    rounds = []
    for _ in range(12):
        rounds.append([])
        for sac in learners:
            updates = 0
            start = time.perf_counter()
            while time.perf_counter() < start + 0.3:
                sac.step()
                updates += 1
            rounds[-1].append((time.perf_counter() - start) / updates)
    return [statistics.median(times[index] / times[0] for times in rounds) for index in range(len(learners))]


def measure(preset: str, updates: int, **sizes: int) -> dict[str, float]:
    command = [sys.executable, __file__, json.dumps([preset, updates, sizes])]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def seconds_until_ready(preset: str, variant: str, cache: str) -> float:
    """From starting Python to the end of the first update."""
    script = f"import os, sacnb; sacnb.build(sacnb.load_workload({preset!r}), {variant!r}).step(); os._exit(0)"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"NUMBA_CACHE_DIR": cache})
    return time.perf_counter() - start


def report_starts(preset: str) -> None:
    rounds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([seconds_until_ready(preset, variant, cache) for variant in ("baseline", "fast", "fast")])
    baseline = statistics.median(times[0] for times in rounds)
    cold, warm = (statistics.median(times[index] / times[0] for times in rounds) for index in (1, 2))
    print(f"ready, {preset}: baseline {baseline:.1f} s, fast {cold:.2f}x that at first, then {warm:.2f}x", flush=True)


def main() -> None:
    for preset in SIZES:
        report_starts(preset)
    for preset, (batch, replay) in SIZES.items():
        factors = {"as is": (1, 1), "10x batch": (10, 1), "10x replay": (1, 10)}
        variations = [{"batch_size": rows * batch, "replay_size": stored * replay} for rows, stored in factors.values()]
        for label, sizes, ratio in zip(factors, variations, time_ratios(preset, variations), strict=True):
            print(f"{preset:10} {label:11} time {ratio:5.2f}x {measure(preset, 1, **sizes)['mb']:7.1f} MB", flush=True)
    for preset, sizes in (
        ("3DBall", {}),
        ("3DBall", {"batch_size": 8, "hidden_units": 8, "goals": [0]}),  # a hypernetwork takes the torch path
    ):
        print(
            f"{preset} {sizes}: memory grew by {measure(preset, 10_000, **sizes)['growth']:.1f} MB over 10,000 updates",
            flush=True,
        )
    print(f"a million 3DBall transitions: {measure('3DBall', 1, replay_size=10**6)['mb']:.0f} MB")


if __name__ == "__main__":
    print(json.dumps(probe(*json.loads(sys.argv[1])))) if sys.argv[1:] else main()
