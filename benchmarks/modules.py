"""What a call of each reward module and of cloning takes in the plugin, as a share of its stock time.

Run it with the Python that `python benchmarks/environments.py mlagents` prints, once sacnb is installed there.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import stock

from sacnb.core.description import description_of
from sacnb.core.rows import synthetic_rows
from sacnb.optimizations.variants import resolve
from sacnb.unity.plugin.buffers import to_buffer
from sacnb.unity.plugin.modules import Modules
from sacnb.unity.plugin.stock import Stock

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from demos import demo_bytes, raw, step  # noqa: E402

SIZES = {"3DBall": (8, 64, 64), "Pyramids": (172, 128, 512)}  # observations, batch, the policy's width
MODULES = [("curiosity", "fast"), ("curiosity", "fused_adam"), ("gail", "fast"), ("rnd", "fast"), ("cloning", "fast")]


def calls(name: str, variant: str, observations: int, rows: int, width: int, demo: str) -> list[Callable[[], object]]:
    """Stock's and the plugin's. A reward module judges a batch and learns from it; cloning goes through its epochs."""
    behavior = {"hyperparameters": {"batch_size": rows}, "network_settings": {"hidden_units": width}}
    if name == "cloning":
        behavior["behavioral_cloning"] = {"demo_path": demo, "samples_per_update": 4 * rows, "num_epoch": 1}
    else:
        own = {"demo_path": demo} if name == "gail" else {"network_settings": {"hidden_units": 256}}
        behavior["reward_signals"] = {name: own}
    theirs, ours = (stock.optimizer_for({"observations": [[observations]], "continuous": 2}, behavior) for _ in "ab")
    workload = Stock(ours, description_of("sac")).workload(name)
    modules = Modules(ours, workload, resolve(workload, variant), {})
    columns = synthetic_rows(workload, rows, np.random.default_rng(0))
    if name == "cloning":
        return [theirs.bc_module.update, ours.bc_module.update]
    batch = to_buffer(columns, workload)
    module = theirs.reward_signals[name]
    return [
        lambda: (module.evaluate(batch), module.update(batch)),
        lambda: (modules.rewards(columns), modules.update(columns)),
    ]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(5):
        call()
    return (time.perf_counter() - start) / 5


def main() -> None:
    for label, sizes in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            steps = [step([raw(obs)], [0.5, -0.5]) for obs in np.random.default_rng(0).random((2000, sizes[0]))]
            (demo := Path(folder, "made.demo")).write_bytes(demo_bytes(steps, 2))
            for name, variant in MODULES:
                pair = calls(name, variant, *sizes, str(demo))
                rounds = [[seconds(call) for call in pair] for _ in range(15)]
                before, share = (statistics.median(each) for each in zip(*[(a, b / a) for a, b in rounds], strict=True))
                print(f"{label:9} {name:10} stock {1e3 * before:6.2f} ms, {variant} {share:.0%} of that", flush=True)


if __name__ == "__main__":
    main()
