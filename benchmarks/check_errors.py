"""The check's own errors: frozen tensors that it misses on the presets, and false alarms on seeded random shapes."""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import sacnb
from sacnb.core.check import check, record_reference
from sacnb.core.checkpoint import live_sections
from sacnb.core.settings import SMALLEST_IMAGE_SIDE
from sacnb.core.strategies import blend_one_by_one, torch_adam

VARIANTS = ("fast", "dtype=float64", "no_wasted_gradients+fused_activations", "fused_activations+foreach_adam")


def missed_freezes(workload: sacnb.Workload) -> Iterator[str]:
    """Freezes each tensor in turn, in Adam and in the soft update. Yields those that the check does not name."""
    frozen: list[torch.Tensor] = []

    def undone(step: Callable, *arguments: Any) -> None:
        before = [tensor.detach().clone() for tensor in frozen]
        step(*arguments)
        for tensor, values in zip(frozen, before, strict=True):
            tensor.data.copy_(values)

    plan = sacnb.Plan(
        adam=lambda group: partial(undone, torch_adam(group)), soft_update=partial(undone, blend_one_by_one)
    )
    learner = sacnb.build(workload, plan)
    reference = record_reference(sacnb.build(workload))
    if problem := check(learner, reference).problem:
        yield f"with nothing frozen, {problem}"
    for section, tensors in (live_sections(learner.state) | learner.networks.own_sections()).items():
        for name, tensor in tensors.items():
            is_unused = name == "log_continuous" and not workload.continuous
            if "normalizer" not in name and tensor.numel() and not is_unused:
                frozen[:] = [tensor]
                if f"{name};" not in (problem := check(learner, reference).problem or "it passed"):
                    yield f"{workload}, {section}, {name}: {problem}"


def random_workload(seed: int) -> sacnb.Workload:
    """Small batches and narrow layers, where one value at a kink weighs most."""
    random = np.random.default_rng(seed)

    def between(low: int, high: int) -> int:
        return int(random.integers(low, high + 1))

    encoder = str(random.choice(list(SMALLEST_IMAGE_SIDE)))
    side = SMALLEST_IMAGE_SIDE[encoder]
    spare = 40 if encoder in ("simple", "nature_cnn") else 6
    observations = [[between(1, 20)]]
    observations += [[between(1, 12), side + between(0, spare), side + between(0, spare)] for _ in range(between(0, 2))]
    if random.random() < 0.25:
        observations.append([between(1, 6), between(1, 6)])
    branches = [between(1, 5) for _ in range(between(0, 2))]
    settings = {
        "continuous": between(0 if branches else 1, 4),
        "goals": [0] if random.random() < 0.15 else [],
        "batch_size": between(4, 48),
        "hidden_units": between(2, 32),
        "num_layers": between(1, 3),
        "normalize": random.random() < 0.5,
    }
    if random.random() < 0.25:
        settings |= {"memory_size": 2 * between(1, 8), "sequence_length": between(1, 4)}
    if random.random() < 0.5:
        settings |= {"trainer_type": "ppo", "shared_critic": random.random() < 0.3}
    return sacnb.Workload("any", observations, branches=branches, vis_encode_type=encoder, replay_size=48, **settings)


def alarms(seed: int) -> Iterator[str]:
    workload = random_workload(seed)
    reference = record_reference(sacnb.build(workload))
    for variant in VARIANTS:
        if not sacnb.why_not(workload, variant) and (
            problem := check(sacnb.build(workload, variant), reference).problem
        ):
            yield f"seed {seed}, {workload}, {variant}: {problem}"
    if "next_draw" in vars(reference):
        print(f"seed {seed}: the cases were drawn again", flush=True)


def counted(errors: Iterator[str], what: str) -> int:
    count = 0
    for error in errors:
        count += 1
        print(error, flush=True)
    print(f"{count} {what}", flush=True)
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="*", default=sacnb.preset_names())
    parser.add_argument("--first", type=int, default=0, help="the seed of the first shape")
    parser.add_argument("--shapes", type=int, default=300)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sacnb.SacnbWarning)
    count = 0
    for preset in arguments.presets:
        for algorithm in ("sac", "ppo"):
            workload = sacnb.load_workload(preset, trainer_type=algorithm, replay_size=256)
            count += counted(missed_freezes(workload), f"frozen tensors missed on {preset} with {algorithm}")
    seeds = range(arguments.first, arguments.first + arguments.shapes)
    count += counted((alarm for seed in seeds for alarm in alarms(seed)), f"false alarms on {len(seeds)} shapes")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
