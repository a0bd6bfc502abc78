"""How soon `fast` is ready, and how its time and memory grow. Each figure comes from a fresh process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def probe(preset: str, updates: int, sizes: dict[str, int]) -> dict[str, float]:
    import sacnb

    workload = sacnb.load_workload(preset, **sizes)
    sacnb.build(workload.resized(batch_size=64, replay_size=64), "fast").step()  # loads the libraries
    empty = resident_mb()
    sac = sacnb.build(workload, "fast")
    sac.step(3)
    warm, seconds = resident_mb(), []
    for _ in range(updates):
        start = time.perf_counter()
        sac.step()
        seconds.append(time.perf_counter() - start)
    return {"ms": 1e3 * statistics.median(seconds), "mb": resident_mb() - empty, "growth": resident_mb() - warm}


def measure(preset: str, updates: int, **sizes: int) -> dict[str, float]:
    command = [sys.executable, __file__, json.dumps([preset, updates, sizes])]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def seconds_until_ready(preset: str, cache: str) -> float:
    """From starting Python to the end of the first update."""
    script = f"import os, sacnb; sacnb.build(sacnb.load_workload({preset!r}), 'fast').step(); os._exit(0)"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"NUMBA_CACHE_DIR": cache})
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print(f"ready, cold: {seconds_until_ready('3DBall', cache):.1f} s")
        for preset in ("3DBall", "Crawler", "GridWorld", "Hallway"):
            print(f"ready, warm, {preset}: {seconds_until_ready(preset, cache):.1f} s", flush=True)
    for preset, batch, replay, updates in (
        ("3DBall", 64, 10_000, 500),
        ("Crawler", 256, 10_000, 10),
        ("GridWorld", 128, 1000, 5),
        ("Hallway", 512, 10_000, 20),
    ):
        for label, rows, stored in (
            ("as is", batch, replay),
            ("10x batch", 10 * batch, replay),
            ("10x replay", batch, 10 * replay),
        ):
            found = measure(preset, updates, batch_size=rows, replay_size=stored)
            print(f"{preset:10} {label:11} {found['ms']:8.2f} ms {found['mb']:7.1f} MB", flush=True)
    for preset, sizes in (
        ("3DBall", {}),
        ("Hallway", {"batch_size": 8, "sequence_length": 4, "hidden_units": 16, "memory_size": 8}),
    ):
        print(
            f"{preset} {sizes}: memory grew by {measure(preset, 10_000, **sizes)['growth']:.1f} MB over 10,000 updates",
            flush=True,
        )
    print(f"a million 3DBall transitions: {measure('3DBall', 1, replay_size=10**6)['mb']:.0f} MB")


if __name__ == "__main__":
    print(json.dumps(probe(*json.loads(sys.argv[1])))) if sys.argv[1:] else main()
