"""The baseline against itself, 20 times with the default method. A sound interval says `unclear` about 19 times."""

import numpy as np

import sacnb

if __name__ == "__main__":
    speedups = []
    for seed in range(20):
        speedups.append(
            sacnb.bench(sacnb.load_workload("3DBall"), ["baseline"], seed=seed).speedup("baseline (control)")
        )
        print("{:.3f} ({:.3f} to {:.3f})".format(*speedups[-1]), speedups[-1].verdict, flush=True)
    unclear = sum(each.verdict == "unclear" for each in speedups)
    print(f"unclear in {unclear} of 20; the estimates scatter by {np.std([each.estimate for each in speedups]):.1%}")
