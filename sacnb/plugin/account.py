"""What the plugin's parts took in a run, and what the stock trainer's would have."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents_envs.base_env import DecisionSteps

from sacnb.learner import Learner
from sacnb.text import duration
from sacnb.training import probes
from sacnb.workloads.projection import USUAL_AGENTS, stock_slices

REPEATS = 5


def _quickest(call: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


class Account:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(["acting", "trajectories", "updates"], 0.0)
        self.calls: Counter[str] = Counter()
        self.stock_seconds: dict[str, float] = {}  # for a call

    @contextmanager
    def timing(self, part: str, calls: int = 1) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[part] = self.seconds.get(part, 0.0) + time.perf_counter() - start
        self.calls[part] += calls

    def time_stock(self, policy: TorchPolicy, learner: Learner, update_seconds: float) -> None:
        """`update_seconds` is the stock optimizer's, from the start-up check."""
        agents, nothing = np.arange(USUAL_AGENTS), np.zeros(USUAL_AGENTS, np.float32)
        obs = [np.zeros((USUAL_AGENTS, *shape), np.float32) for shape in learner.workload.observations]
        decisions = DecisionSteps(obs, nothing, agents, None, agents, nothing)
        lists = stock_slices(learner.workload) * _quickest(probes.slicing(learner)) / probes.SLICES
        acting = _quickest(lambda: TorchPolicy.evaluate(policy, decisions, list(map(str, agents))))
        self.stock_seconds = {"acting": acting, "updates": update_seconds + lists}

    def __str__(self) -> str:
        own = ", ".join(f"{part} {duration(seconds)}" for part, seconds in self.seconds.items())
        stock = ", ".join(f"{part} {duration(each * self.calls[part])}" for part, each in self.stock_seconds.items())
        return f"{own}. From the start-up check, the stock trainer would have taken about: {stock}."
