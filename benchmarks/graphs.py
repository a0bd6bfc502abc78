"""Trace, script, compile and fork, for each network and for the whole update. It prints the manual's table."""

import argparse

import sacnb

TORCHSCRIPT = ["jit_trace", "jit_trace=update", "jit_script", "jit_script=update"]
FORKED = ["jit_script+fork", "jit_script=update", "jit_script=update+fork"]
ON_TORCH = ["fast+jit_trace=update", "fast+branch_threads", "fast"]
FEW_ENTITIES = {"observations": [[6], [8, 23]], "batch_size": 64}
ENTITIES = {"observations": [[6], [20, 23]], "batch_size": 512}
RESNET = {"observations": [[3, 32, 32]], "vis_encode_type": "resnet", "batch_size": 64}
GOALS = {"observations": [[40], [2]], "goals": [1], "batch_size": 128}
CASES = {  # the preset, the algorithm, other settings, and the variants
    "SAC 3DBall": ("3DBall", "sac", {}, [*TORCHSCRIPT, "compile", "compile=update", "jit_script=update+fork"]),
    "SAC 3DBall, fast": ("3DBall", "sac", {}, ["fast+jit_trace=update", "fast+compile=update", "fast"]),
    "PPO 3DBall": ("3DBall", "ppo", {}, ["jit_trace", "jit_trace=update", "compile=update"]),
    "SAC PushBlock": ("PushBlock", "sac", {}, ["jit_script", *FORKED]),
    "SAC Crawler": ("Crawler", "sac", {}, [*FORKED, "jit_script=update+bfloat16"]),
    "SAC Hallway": ("Hallway", "sac", {}, FORKED[1:]),
    "PPO, 8 entities": ("3DBall", "ppo", FEW_ENTITIES, ON_TORCH),
    "PPO, 20 entities": ("3DBall", "ppo", ENTITIES, ON_TORCH),
    "PPO, resnet": ("GridWorld", "ppo", RESNET, ON_TORCH),
    "PPO, goals": ("3DBall", "ppo", GOALS, ON_TORCH[:2]),
}
ON_A_GPU = [
    "device=cuda",
    "device=cuda+jit_trace=update",
    "fast+device=cuda",
    "fast+compile=update+device=cuda",
    "fast",
]
GPU_CASES = {
    f"{algorithm.upper()} {preset} on a GPU": (preset, algorithm, {}, ON_A_GPU)
    for preset, algorithm in [("3DBall", "sac"), ("Crawler", "sac"), ("GridWorld", "sac"), ("Crawler", "ppo")]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="; ".join(CASES | GPU_CASES))
    for name in parser.parse_args().cases:
        preset, algorithm, settings, variants = (CASES | GPU_CASES)[name]
        workload = sacnb.load_workload(preset, trainer_type=algorithm, **settings)
        result = sacnb.bench(workload, variants, seconds=0.4, max_workers=len(variants) + 1, skip_refused=True)
        print(f"| {name} | baseline | {1e3 * result['baseline'].median:.3g} | | | |")
        for variant in result.compared:
            figures = result.figures(variant)
            if variant.failed or not figures["speedup"]:
                print(f"| | `{variant.name}` | {variant.problem or figures['verdict']} |")
                continue
            low, high = figures["interval"]
            cells = f"{1e3 * variant.median:.3g} | {figures['speedup']:.2f}x | {low:.2f} to {high:.2f}"
            print(f"| | `{variant.name}` | {cells} | {variant.setup_seconds:.0f} |", flush=True)
        if set(FORKED[1:]) <= set(variants):
            print(f"fork alone: {result.against(FORKED[1]).speedup(FORKED[2])}")


if __name__ == "__main__":
    main()
