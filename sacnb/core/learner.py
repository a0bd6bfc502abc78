"""The learner, which combines an algorithm's state, a buffer and an engine according to a plan."""

import copy
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .algorithm import LearnerState
from .aliases import Array, Arrays, NamedFloats, NamedTexts, Names
from .batch import Batch, check_columns
from .checkpoint import export_state, import_state
from .clock import PhaseClock
from .errors import InputError, NotFiniteError, RefusedError, SacnbError
from .footprint import require_memory
from .graph.runner import GraphRunner
from .guard import Checkpoint, Guard
from .layers import RunningStatistics
from .networks import EPSILON, LOG_ROOT_2_PI
from .plan import Plan, Statistics, unused_strategies
from .recorder import Recorder
from .rows import observations_in, replay_chunks
from .strategies import Group
from .threads import use_interop_threads, use_threads
from .torch_engine import TorchEngine, TorchRunner
from .workload import Workload

BYTES_PER_DRAW = 2**19


class _Fields(NamedTuple):
    """The tuple fields of `Action`. A NamedTuple must be subclassed to take further attributes."""

    continuous: Array  # for the environment
    discrete: Array
    memories: Array
    sigma: Array
    probabilities: Array


class Action(_Fields):
    """The result of `Learner.act`, with one row per agent. An unused field has width 0."""

    sampled: Array  # the continuous actions to store: for PPO, before clipping and scaling
    noise: Array  # the standard normal draw behind `sampled`
    first_choices: Array  # where each branch starts among the probabilities

    @property
    def log_probs(self) -> Array:
        """The log-probabilities as PPO stores them: one column per continuous action, then one per branch."""
        variance = self.sigma**2
        gaussian = -variance * self.noise**2 / (2 * variance + EPSILON) - np.log(self.sigma + EPSILON) - LOG_ROOT_2_PI
        if not self.discrete.size:
            return gaussian
        chosen = self.probabilities[np.arange(len(gaussian))[:, None], self.discrete + self.first_choices]
        return np.concatenate([gaussian, np.log(chosen + EPSILON)], axis=1)

    @property
    def entropy(self) -> Array:
        """The entropy per agent, as ML-Agents reports it in `Policy/Entropy`."""
        gaussian = 0.5 * np.log(2 * math.pi * math.e * self.sigma**2 + EPSILON).sum(axis=1)
        categorical = -(self.probabilities * np.log(self.probabilities + EPSILON)).sum(axis=1)
        return gaussian / max(self.sigma.shape[1], 1) + categorical


def _synchronize(device: str) -> None:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)


def _require_numpy_in_torch() -> None:
    """Raise RefusedError if the installed torch cannot convert tensors to the installed numpy's arrays."""
    try:
        torch.zeros(0, device="cpu").numpy()
    except RuntimeError:
        raise RefusedError(
            f"torch {torch.__version__} cannot work with numpy {np.__version__}: install torch 2.4.1 or later, "
            "or a numpy before 2"
        ) from None


def _as_rows(name: str, values: Any) -> Array:
    """Convert a list to a float32 array, and return arrays and tensors unchanged; raise InputError for other values."""
    if getattr(values, "ndim", 0):
        return values
    with suppress(TypeError, ValueError):
        if (rows := np.asarray(values, np.float32)).ndim:
            return rows
    raise InputError(f"{name} must be an array or a list of numbers with one row per agent, not {values!r:.60}")


def _new_state(workload: Workload, plan: Plan, seed: int) -> LearnerState:
    """Build seeded networks and Adam state, without changing torch's global random state."""
    algorithm = workload.algorithm.load()
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        networks = algorithm.networks(workload, plan.shared_normalizer)
        networks.require_whole_sections()
        for edit in plan.edits:
            edit(networks)
    networks.to(device=plan.device, dtype=plan.dtype)
    groups = [Group(name, parameters) for name, parameters in networks.trained().items()]
    return LearnerState(workload, algorithm, networks, groups, PhaseClock(partial(_synchronize, plan.device)))


class Learner:
    """An algorithm's networks, optimizers and buffer, with methods to update and to act. `sacnb.build` creates one.

    Args:
        workload: The sizes and settings, from `load_workload`.
        plan: The strategies to compute with. `Plan()` is the baseline.
        seed: The seed of the initial weights, the batches and the noise, from 0 to 2**63 - 1.
        capacity: The most rows in the buffer, which starts empty.

    Example:
        learner = sacnb.build(sacnb.load_workload("3DBall"), "jit_trace")
        print(learner.step(10))
    """

    def __init__(self, workload: Workload, plan: Plan, seed: int, capacity: int) -> None:
        if not 0 <= seed < 2**63:
            raise InputError(f"a seed is a whole number from 0 to 2**63 - 1, not {seed}")
        if capacity < 1:
            raise InputError(f"capacity must be at least 1 row, not {capacity}")
        require_memory(workload)
        engine = plan.engine or TorchEngine(runner=GraphRunner if plan.capture else TorchRunner)
        harmless = [*engine.honours, *unused_strategies(workload)]
        if ignored := [name for name in plan.changes_from(Plan()) if name not in harmless]:
            raise RefusedError(f"{engine.name} ignores this plan's {' and '.join(ignored)}")
        _require_numpy_in_torch()
        use_interop_threads(plan.interop_threads)
        use_threads(plan.threads)
        self.workload = workload
        self.plan = plan
        self.state = state = _new_state(workload, plan, seed)
        self.networks = state.networks
        self.groups = state.groups
        self.clock = state.clock
        self.replay = plan.replay(workload, capacity, plan)
        self.runner = engine.start(state, plan)
        self.acting = plan.acting(self)
        self.reseed(seed)
        self._rows = workload.rows
        self._noise_size = state.noise_size
        self._first_choices = workload.first_choices
        self._batches_per_draw = max(1, BYTES_PER_DRAW // (workload.rows * workload.row_bytes))
        names = workload.algorithm.statistics(workload)
        self._reported = [(index, name) for index, name in enumerate(names) if names[name]]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Learner":
        """Return an independent learner that continues as this one would.

        It is built anew, because graphs, kernels and Adam steps stay bound to the tensors that they were made for.
        """
        twin = Learner(self.workload, self.plan, 0, self.replay.capacity)
        twin.load_state_dict(self.state_dict())
        twin.replay, twin.random, twin._sampler = copy.deepcopy((self.replay, self.random, self._sampler), memo)
        return twin

    def __reduce__(self) -> NoReturn:
        raise RefusedError("a learner cannot be pickled or shallowly copied: use its state_dict(), or copy.deepcopy")

    @property
    def parts(self) -> Names:
        """The names of the applied optimizations, with `fast` expanded."""
        return self.plan.parts

    @property
    def notes(self) -> Names:
        return self.plan.notes

    @property
    def global_step(self) -> int:
        """The number of environment steps. Training advances it, and the schedules follow it."""
        return self.state.global_step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self.state.global_step = step

    def reseed(self, seed: int) -> None:
        """Reset the random generators. Every variant draws the same batches and noise from the same seed."""
        self.random = np.random.default_rng([seed, 0])
        self._sampler = self.state.algorithm.sampler(np.random.default_rng([seed, 1]))

    def synchronize(self) -> None:
        """Wait until the device has finished its queued work."""
        _synchronize(self.plan.device)

    def fill_replay(self, seed: int) -> None:
        """Add the workload's recorded or synthetic rows, and update the normalizer unless a checkpoint supplied it."""
        for chunk in replay_chunks(self.workload, seed):
            self.replay.add(chunk)
            if self.workload.normalize and "checkpoint" not in self.workload.source:
                real = chunk["masks"] != 0
                self.update_normalizer([values[real] for values in observations_in(chunk)])

    def recorder(self, guard: Guard) -> Recorder:
        """Return a recorder that fills this learner's buffer from training trajectories."""
        recorder = self.state.algorithm.recorder(self.workload, self.networks, self.replay, guard, self.global_step)
        recorder.engine_values = self.runner.values
        return recorder

    def update_normalizer(self, obs: Sequence[Array | Tensor]) -> None:
        """Add rows of observations to the running statistics of the normalized sensors."""
        for sensor, values in zip(self.networks.normalizer.sensors, obs, strict=True):
            if isinstance(sensor, RunningStatistics):
                sensor.observe(torch.as_tensor(values, dtype=self.plan.dtype, device=self.plan.device))

    def _noise(self, rows: int, size: int) -> Array:
        return self.random.standard_normal((rows, size), dtype=np.float32)

    def _finite(self, results: Statistics) -> Statistics:
        """Return `results`; raise NotFiniteError if the last update's reported statistics are not finite."""
        last = results[-1]
        if not math.isfinite(sum([last[index] for index, _ in self._reported])):
            raise NotFiniteError("the losses are not finite (NaN or infinity)")
        return results

    def _statistics(self, results: Statistics) -> NamedFloats:
        """Return the reported statistics, averaged over the updates, and the scheduled rates."""
        means = (
            results[0] if len(results) == 1 else [sum(values) / len(results) for values in zip(*results, strict=True)]
        )
        return {name: means[index] for index, name in self._reported} | self.state.rates

    def step(self, updates: int = 1) -> NamedFloats:
        """Run `updates` updates on batches from the buffer, and return the mean statistics.

        This equals that many single calls, but small batches are sampled together to reduce overhead.
        """
        if updates < 1:
            raise SacnbError(f"updates must be at least 1, not {updates}")
        results: Statistics = []
        while count := min(updates - len(results), self._batches_per_draw):
            with self.clock("sampling"):
                starts = self._sampler.draw(self.replay, count)
                noise = self._noise(count * self._rows, self._noise_size)
            results += self._finite(self.runner.learn_from(self.replay, starts, noise, count))
        with self.clock("statistics"):
            return self._statistics(results)

    def sample(self) -> Batch:
        """Draw a batch from the buffer as `step` would. The batch is a copy, so later calls do not change it."""
        return self.replay.to_batch(self.replay.read(self._sampler.draw(self.replay, 1))).map(torch.clone)

    def update(self, batch: Batch, noise: Tensor | None = None) -> NamedFloats:
        """Run one update on `batch`, and return its statistics.

        `noise` is the standard normal draw for any continuous actions that the update samples. It is random by default.
        """
        batch = batch.checked(self.workload, self.plan.device, self.plan.dtype)
        rows = len(batch.masks)
        drawn = self._noise(rows, self._noise_size) if noise is None else noise.detach()
        check_columns({"noise": drawn}, {"noise": (self._noise_size,)}, rows)
        drawn = torch.as_tensor(drawn, dtype=self.plan.dtype, device=self.plan.device)
        return self._statistics(self._finite(self.runner.learn(batch, drawn, 1)))

    def act(
        self,
        obs: Arrays,
        action_masks: Array | None = None,
        memories: Array | None = None,
        *,
        deterministic: bool = False,
    ) -> Action:
        """Return actions for a batch of agents. Masks (1 = allowed) default to ones, and memories to zeros."""
        workload = self.workload
        obs = [_as_rows("each observation", values) for values in obs]
        agents = len(obs[0]) if obs else 0
        if action_masks is None:
            action_masks = np.ones((agents, sum(workload.branches)), np.float32)
        if memories is None:
            memories = np.zeros((agents, workload.memory_size), np.float32)
        action_masks = _as_rows("action_masks", action_masks)
        memories = _as_rows("memories", memories)
        needed = [
            (agents, *shape) for shape in (*workload.observations, (sum(workload.branches),), (workload.memory_size,))
        ]
        if (given := [tuple(values.shape) for values in (*obs, action_masks, memories)]) != needed:
            raise SacnbError(f"observations, masks and memories have the shapes {given}; this workload needs {needed}")
        size = workload.continuous
        noise = np.zeros((agents, size), np.float32) if deterministic else self._noise(agents, size)
        with self.clock("policy forward"):
            sampled, memories, sigma, probabilities = self.acting(obs, action_masks, memories, noise)
        with self.clock("sampling"):
            discrete = self._choose(probabilities, deterministic)
        action = Action(self.state.algorithm.for_environment(sampled), discrete, memories, sigma, probabilities)
        action.sampled = sampled
        action.noise = noise
        action.first_choices = self._first_choices
        return action

    def _choose(self, probabilities: Array, deterministic: bool) -> Array:
        """Return one choice per branch: a sample, or the most probable choice if `deterministic`."""
        chosen = np.empty((len(probabilities), len(self.workload.branches)), np.int64)
        if self.workload.branches and not deterministic:
            # The largest probability over an exponential draw is a categorical draw, and never a masked choice.
            probabilities = probabilities / self.random.standard_exponential(probabilities.shape)
        start = 0
        for branch, size in enumerate(self.workload.branches):
            chosen[:, branch] = probabilities[:, start : start + size].argmax(axis=1)
            start += size
        return chosen

    def graphs(self) -> NamedTexts:
        """Return the TorchScript graph of each traced or scripted pass, or of the whole update, as text."""
        return {
            name: re.sub(r"(, scope: | # ).*", "", str(module.inlined_graph))
            for name, module in self.runner.stand_ins().items()
            if hasattr(module, "inlined_graph")
        }

    def state_dict(self) -> Checkpoint:
        """Return a copy of the state in the layout of ML-Agents' `checkpoint.pt`."""
        return export_state(self.state)

    def load_state_dict(self, state: Checkpoint) -> None:
        """Load a state in place, so that wrapped graphs stay valid; raise and change nothing if it does not fit."""
        import_state(self.state, state)
