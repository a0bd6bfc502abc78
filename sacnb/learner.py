"""A SAC learner: networks, replay buffer, update and acting, put together as a plan says."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sacnb.algorithms.sac.networks import Networks
from sacnb.core import checkpoint
from sacnb.core.action import Action
from sacnb.core.batch import Batch, check_columns
from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan
from sacnb.core.strategies import Group
from sacnb.errors import InputError, RefusedError, SacnbError
from sacnb.workloads.transitions import replay_chunks
from sacnb.workloads.workload import Workload

STATISTICS = (
    "Losses/Policy Loss",
    "Losses/Value Loss",
    "Losses/Q1 Loss",
    "Losses/Q2 Loss",
    "Policy/Discrete Entropy Coeff",
    "Policy/Continuous Entropy Coeff",
)
FINAL_LEARNING_RATE = 1e-10
BYTES_PER_DRAW = 2**19


def use_threads(count: int) -> None:
    """The count belongs to the process, and another learner in it may have changed it."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _use_interop_threads(count: int | None) -> None:
    if count and count != torch.get_num_interop_threads():
        try:
            torch.set_num_interop_threads(count)
        except RuntimeError:
            raise RefusedError(
                "interop_threads can be set once per process, before any fork has run: "
                "restart the kernel, or use sacnb.bench, which starts a fresh process"
            ) from None


class SAC:
    """Made by `sacnb.build`."""

    def __init__(self, workload: Workload, plan: Plan, seed: int, capacity: int) -> None:
        if not 0 <= seed < 2**63:
            raise InputError(f"a seed is a whole number from 0 to 2**63 - 1, not {seed}")
        self.workload, self.plan = workload, plan
        self.global_step = 0  # environment steps: training advances it, and the linear schedule follows it
        _use_interop_threads(plan.interop_threads)
        use_threads(plan.threads)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            self.networks = networks = Networks(workload, plan.shared_normalizer)
            for edit in plan.edits:
                edit(networks)
        networks.to(device=plan.device, dtype=plan.dtype)
        self.groups = [
            Group.of("policy", list(networks.actor.parameters())),
            Group.of("value", [*networks.q1.parameters(), *networks.q2.parameters(), *networks.value.parameters()]),
            Group.of("entropy", [networks.log_discrete_coefs, networks.log_continuous_coef]),
        ]
        self.clock = PhaseClock(self.synchronize)
        self.replay = plan.replay(workload, capacity, plan)
        self.updater = plan.update(self)
        self.acting = plan.acting(self)
        self.reseed(seed)
        self._rows = workload.rows
        self._batches_per_draw = max(1, BYTES_PER_DRAW // (workload.rows * workload.row_bytes))
        used = (True,) * 4 + (bool(workload.branches), bool(workload.continuous))
        self._reported = [(index, name) for index, name in enumerate(STATISTICS) if used[index]]

    @property
    def parts(self) -> tuple[str, ...]:
        """The optimizations at work, with `fast` written out."""
        return self.plan.parts

    @property
    def notes(self) -> tuple[str, ...]:
        return self.plan.notes

    @property
    def learning_rate(self) -> float:
        initial = self.workload.learning_rate
        if self.workload.learning_rate_schedule == "constant":
            return initial
        remaining = 1 - min(self.global_step / self.workload.max_steps, 1)
        return (initial - FINAL_LEARNING_RATE) * remaining + FINAL_LEARNING_RATE

    def reseed(self, seed: int) -> None:
        """Every variant draws the same batches and noise from the same seed."""
        self.random, self._sampler = (np.random.default_rng([seed, stream]) for stream in range(2))

    def synchronize(self) -> None:
        """Wait until the device has done what it was given."""
        if self.plan.device.startswith("cuda"):
            torch.cuda.synchronize(self.plan.device)

    def fill_replay(self, seed: int) -> None:
        """Add the workload's recorded or synthetic rows, and let the normalizer see them unless it was loaded."""
        for chunk in replay_chunks(self.workload, seed):
            self.replay.add(chunk)
            if self.workload.normalize and "checkpoint" not in self.workload.source:
                real = chunk["masks"] != 0
                self.update_normalizer([values[real] for name, values in chunk.items() if name.startswith("obs/")])

    def update_normalizer(self, obs: Sequence[np.ndarray | Tensor]) -> None:
        if self.workload.normalize:
            tensors = [torch.as_tensor(values, dtype=self.plan.dtype, device=self.plan.device) for values in obs]
            self.networks.normalizer.observe(tensors)

    def _noise(self, rows: int) -> np.ndarray:
        return self.random.standard_normal((rows, self.workload.continuous), dtype=np.float32)

    def _learn(self, batch: Batch, noise: np.ndarray | Tensor, updates: int) -> list[list[float]]:
        noise = torch.as_tensor(noise, dtype=self.plan.dtype, device=self.plan.device)
        results = self.updater(batch, noise, self.learning_rate, updates)
        if not math.isfinite(sum(results[-1][:4])):
            raise SacnbError("the losses are not finite (NaN or infinity)")
        return results

    def _statistics(self, results: list[list[float]]) -> dict[str, float]:
        totals = list(map(sum, zip(*results, strict=True)))
        means = {name: totals[index] / len(results) for index, name in self._reported}
        return means | {"Policy/Learning Rate": self.learning_rate}

    def step(self, updates: int = 1) -> dict[str, float]:
        """Sample from the replay buffer and update, `updates` times. Returns the mean statistics.

        The result is that of as many single calls; small batches are sampled together, which saves overhead.
        """
        if updates < 1:
            raise SacnbError(f"updates must be at least 1, not {updates}")
        use_threads(self.plan.threads)
        results: list[list[float]] = []
        while count := min(updates - len(results), self._batches_per_draw):
            with self.clock("sampling"):
                sample, noise = self.replay.sample(self._sampler, count), self._noise(count * self._rows)
            with self.clock("conversion"):
                batch = self.replay.to_batch(sample)
            results += self._learn(batch, noise, count)
        with self.clock("statistics"):
            return self._statistics(results)

    def sample(self) -> Batch:
        """A batch from the replay buffer, as `step` would draw it. It is a copy, and stays as it is."""
        return self.replay.to_batch(self.replay.sample(self._sampler)).map(torch.clone)

    def update(self, batch: Batch, noise: Tensor | None = None) -> dict[str, float]:
        """One update. `noise` is the standard normal draw behind the sampled continuous actions."""
        use_threads(self.plan.threads)
        batch, rows = batch.checked(self.workload, self.plan.device, self.plan.dtype), len(batch.dones)
        drawn = self._noise(rows) if noise is None else noise.detach()
        check_columns({"noise": drawn}, {"noise": (self.workload.continuous,)}, rows)
        return self._statistics(self._learn(batch, drawn, 1))

    def act(
        self,
        obs: Sequence[np.ndarray],
        action_masks: np.ndarray | None = None,
        memories: np.ndarray | None = None,
        *,
        deterministic: bool = False,
    ) -> Action:
        """Actions for a batch of agents. Masks (1 = allowed) default to ones, memories to zeros."""
        use_threads(self.plan.threads)
        workload, agents = self.workload, len(obs[0])
        if action_masks is None:
            action_masks = np.ones((agents, sum(workload.branches)), np.float32)
        if memories is None:
            memories = np.zeros((agents, workload.memory_size), np.float32)
        needed = [
            (agents, *shape) for shape in (*workload.observations, (sum(workload.branches),), (workload.memory_size,))
        ]
        if (given := [tuple(values.shape) for values in (*obs, action_masks, memories)]) != needed:
            raise SacnbError(f"observations, masks and memories have the shapes {given}; this workload needs {needed}")
        noise = np.zeros((agents, workload.continuous), np.float32) if deterministic else self._noise(agents)
        with self.clock("policy forward"):
            continuous, memories, sigma, probabilities = self.acting(obs, action_masks, memories, noise)
        with self.clock("sampling"):
            discrete = self._choose(probabilities, deterministic)
        return Action(continuous, discrete, memories, sigma, probabilities)

    def _choose(self, probabilities: np.ndarray, deterministic: bool) -> np.ndarray:
        chosen = np.empty((len(probabilities), len(self.workload.branches)), np.int64)
        if self.workload.branches and not deterministic:
            # The largest probability over an exponential draw is a categorical draw, and never a masked choice.
            probabilities = probabilities / self.random.standard_exponential(probabilities.shape)
        start = 0
        for branch, size in enumerate(self.workload.branches):
            chosen[:, branch] = probabilities[:, start : start + size].argmax(axis=1)
            start += size
        return chosen

    def graphs(self) -> dict[str, str]:
        """The TorchScript graph of each traced or scripted pass."""
        passes = getattr(self.updater, "wrapped", {})
        graphs = {name: str(each.inlined_graph) for name, each in passes.items() if hasattr(each, "inlined_graph")}
        return {name: re.sub(r"(, scope: | # ).*", "", text) for name, text in graphs.items()}

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, laid out as ML-Agents' `checkpoint.pt`."""
        return checkpoint.export_state(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load in place, so that wrapped graphs stay valid. A state that does not fit changes nothing."""
        checkpoint.import_state(self, state)
