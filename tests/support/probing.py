"""Ways to look inside a learner."""

from collections import Counter

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

import sacnb


def all_rows(replay):
    chunks = list(replay.chunks())
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in replay.shapes}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__.split(".")[0]] += 1
        return function(*args, **(kwargs or {}))


def operators(workload, variant, call=lambda sac: sac.step()):
    sac = sacnb.build(workload, variant)
    with Operators() as seen:
        call(sac)
    return seen.counts


def threads_by_phase(sac):
    with sac.clock.recording() as spans:
        sac.step()
    return {phase: {span.thread for span in spans if span.phase == phase} for phase in {span.phase for span in spans}}
