"""The engine that runs an algorithm's update as torch operators. It supports every strategy of a plan."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from .algorithm import LearnerState, Module, Output
from .batch import Batch, equal_slices
from .networks import Passes, Policy
from .plan import DECIDES, Engine, Plan, Runner, Statistics
from .rows import synthetic_rows
from .strategies import Objective, Rate, Task
from .threads import use_threads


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
        self.wrapped: dict[str, object] = {}
        self.queued: list[tuple[Task, list[Any]]] = []  # each with the list that gets its output

    def example(self) -> Batch:
        rows = synthetic_rows(self.state.workload, self.state.workload.rows, np.random.default_rng(0))
        return Batch.from_columns(rows).checked(self.state.workload, self.plan.device, self.plan.dtype)

    def wrap(self, name: str, module: Module, role: str, example: tuple) -> Module:
        self.wrapped[name] = self.plan.wrap(module, role, example)
        return cast(Module, self.wrapped[name])

    def q_passes(self) -> Passes:
        return self.plan.q_passes(self.state.networks, self.state.workload)

    def later(self, phase: str, forward: Callable[[], Output], needs_grad: bool = True) -> Callable[[], Output]:
        done: list[Output] = []

        def timed() -> Output:
            with self.state.clock(phase):
                return forward()

        def output() -> Output:
            if not done:
                self._run_queued()
            return done[0]

        self.queued.append((Task(timed, needs_grad), done))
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


class TorchEngine(Engine):
    name = "torch"
    honours = tuple(DECIDES)

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return TorchRunner(state, plan)
