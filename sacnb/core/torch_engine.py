"""The engine that runs an algorithm's update as torch operators: one by one, or captured as one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .algorithm import LearnerState, Module, Output
from .batch import Batch, equal_slices
from .checkpoint import export_state, import_state
from .networks import Passes, Policy
from .plan import DECIDES, Engine, Plan, Runner, Statistics
from .rows import synthetic_rows
from .strategies import Objective, Rate, Task
from .threads import use_threads

WARM_UP_UPDATES = 3  # before a CUDA graph is captured


class TorchExecutor:
    """The `Executor` that applies a plan's strategies with torch."""

    def __init__(self, state: LearnerState, plan: Plan) -> None:
        self.state = state
        self.plan = plan
        self.adams = {group.name: (group.parameters, plan.adam(group)) for group in state.groups}
        self.followers = [
            (list[Tensor](target.parameters()), list[Tensor](source.parameters()))
            for target, source in state.networks.followers()
        ]
        self.wrapped: dict[str, Any] = {}
        self.queued: list[tuple[Task, list[Any]]] = []  # each with the list that gets its output

    def example(self) -> Batch:
        rows = synthetic_rows(self.state.workload, self.state.workload.rows, np.random.default_rng(0))
        return Batch.from_columns(rows).checked(self.state.workload, self.plan.device, self.plan.dtype)

    def wrap(self, name: str, module: Module, role: str, example: tuple) -> Module:
        self.wrapped[name] = self.plan.wrap(module, role, example)
        return self.wrapped[name]

    def q_passes(self) -> Passes:
        return self.plan.q_passes(self.state.networks)

    def later(self, phase: str, forward: Callable[[], Output], needs_grad: bool = True) -> Callable[[], Output]:
        done: list[Output] = []

        def output() -> Output:
            if not done:
                self._run_queued()
            return done[0]

        self.queued.append((Task(self.state.clock.timed(phase, forward), needs_grad), done))
        return output

    def _run_queued(self) -> None:
        queued = self.queued
        self.queued = []
        for (_, done), output in zip(queued, self.plan.schedule([task for task, _ in queued]), strict=True):
            done.append(output)

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.state.clock(name)

    def descend(self, learning_rate: Rate, **losses: list[Tensor]) -> None:
        objectives = []
        for name, terms in losses.items():
            parameters, adam = self.adams[name]
            phase = f"{name} backward + step" if len(losses) > 1 else "backward + step"
            objectives.append(Objective(phase, terms, parameters, partial(adam, learning_rate)))
        self.plan.descend(objectives, self.state.clock)

    def update_targets(self) -> None:
        with torch.no_grad(), self.state.clock("soft update"):
            for targets, sources in self.followers:
                self.plan.soft_update(targets, sources, self.state.workload.tau)


class TorchRunner(Runner):
    """The runner that updates and acts through the torch modules."""

    def __init__(self, state: LearnerState, plan: Plan) -> None:
        self.state = state
        self.plan = plan
        self.clock = state.clock
        self.executor = TorchExecutor(state, plan)
        self.update = state.algorithm.update(state.workload, state.networks, self.executor)
        self.wrapped = self.executor.wrapped
        self.actor: nn.Module | None = None  # separate from the update's graph, which is specialised for training

    def run(self, batch: Batch, noise: Tensor, rates: Sequence[Rate]) -> Tensor:
        """Run one whole update and return its statistics as a tensor, without waiting for the device."""
        networks = self.state.networks
        self.executor.queued.clear()  # an interrupt may have left some
        with self.clock("conversion"):
            self.plan.sync_normalizers(networks)
            next_obs = batch.next_obs and networks.shared(batch.next_obs)
            batch = replace(batch, obs=networks.shared(batch.obs), next_obs=next_obs)
        with torch.enable_grad():
            statistics = self.update(batch, noise, rates)
        with torch.no_grad(), self.clock("statistics"):
            return torch.stack(statistics)

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        """Run one update and return its statistics as floats."""
        return self.run(batch, noise, rates).tolist()

    def learn(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> Statistics:
        use_threads(self.plan.threads)
        _, *other_rates = self.state.rates.values()
        rates = [learning_rate, *other_rates]
        if updates == 1:
            return [self.one(batch, noise, rates)]
        return [self.one(batch.part(rows), noise[rows], rates) for rows in equal_slices(len(noise), updates)]

    def _act_whole(self, obs: list[Tensor], action_masks: Tensor, memories: Tensor, noise: Tensor) -> list[Tensor]:
        """Act by running the whole actor, log-probabilities included, as ML-Agents does."""
        inputs = obs, action_masks, memories, noise
        if self.actor is None:
            self.actor = self.plan.wrap(self.state.networks.actor, "policy", inputs)
        policy = Policy(*self.actor(*inputs))
        return [policy.actions, policy.memories, policy.sigma, policy.probabilities]

    def _act_lean(self, obs: list[Tensor], action_masks: Tensor, memories: Tensor, noise: Tensor) -> list[Tensor]:
        """Act in inference mode, without computing log-probabilities."""
        actor: Any = self.state.networks.actor
        with torch.inference_mode():
            hidden, memories = actor.body(actor.body.encode(obs), noise, memories)
            actions = noise
            sigma = noise
            probabilities = action_masks
            for gaussian in actor.continuous:
                actions, sigma = gaussian.sample(hidden, noise)
            for categorical in actor.discrete:
                probabilities = categorical.probabilities(hidden, action_masks)
        return [actions, memories, sigma, probabilities]

    def act(
        self, obs: Sequence[np.ndarray], action_masks: np.ndarray, memories: np.ndarray, noise: np.ndarray
    ) -> Sequence[np.ndarray]:
        use_threads(self.plan.threads)
        tensor = partial(torch.as_tensor, dtype=self.plan.dtype, device=self.plan.device)
        act = self._act_lean if self.plan.lean_acting else self._act_whole
        with torch.no_grad():
            normalized = self.state.networks.shared([tensor(values) for values in obs])
            outputs = act(normalized, tensor(action_masks), tensor(memories), tensor(noise))
            return [output.cpu().contiguous().numpy() for output in outputs]


@contextmanager
def full_float32() -> Iterator[None]:
    """Disable TF32 inside the block, so that a GPU computes at the CPU's precision."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    with_tf32 = [backend for backend in backends if backend.allow_tf32]
    for backend in with_tf32:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in with_tf32:
            backend.allow_tf32 = True


class CapturedUpdate:
    """A CUDA graph for one batch size, and the fixed tensors that it reads and writes."""

    def __init__(self, runner: TorchRunner, batch: Batch, noise: Tensor) -> None:
        self.batch = batch.map(torch.clone)
        self.noise = noise.clone()
        self.rates = [torch.zeros((), device=noise.device) for _ in runner.state.rates]
        update = partial(runner.run, self.batch, self.noise, self.rates)
        saved = export_state(runner.state)  # capture needs real warm-up updates, which are undone below
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_UPDATES):
                update()
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread that allocates on the GPU meanwhile would fail.
        with runner.clock.recording(False), torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.statistics = update()
        import_state(runner.state, saved)

    def __call__(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        given = batch.columns()
        for name, fixed in self.batch.columns().items():
            fixed.copy_(given[name])
        self.noise.copy_(noise)
        for fixed, rate in zip(self.rates, rates, strict=True):
            fixed.fill_(rate)
        self.graph.replay()
        return self.statistics.tolist()


class GraphRunner(TorchRunner):
    """A runner that captures one CUDA graph per batch size, on first use."""

    def __init__(self, state: LearnerState, plan: Plan) -> None:
        super().__init__(state, plan)
        self.captured: dict[int, CapturedUpdate] = {}  # by rows

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        if (rows := len(noise)) not in self.captured:
            with full_float32():  # capture fixes the precision, so the checked graph is also the one that trains
                self.captured[rows] = CapturedUpdate(self, batch, noise)
        with self.clock("fused update"):
            return self.captured[rows](batch, noise, rates)


@dataclass(eq=False)
class TorchEngine(Engine):
    """The engine that computes with torch's operators. It supports every strategy of a plan."""

    name: str = "torch"
    runner: type[TorchRunner] = TorchRunner
    honours = tuple(DECIDES)

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return self.runner(state, plan)
