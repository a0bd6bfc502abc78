"""The engine that runs an algorithm's update as torch operators, one by one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .algorithm import LearnerState
from .aliases import Array, Arrays, NamedValues
from .batch import Batch, equal_slices
from .layers import Tensors
from .networks import Pass, Passes, Policy
from .plan import DECIDES, Engine, Plan, Runner, Statistics
from .rows import synthetic_rows
from .storage import laid_out_as_in
from .strategies import Objective, Rate, Task, stock_losses
from .threads import use_threads

Output = TypeVar("Output")


class TorchExecutor:
    """The strategies of a plan, bound to one learner's state. An algorithm's update hands its work to this object."""

    def __init__(self, state: LearnerState, plan: Plan) -> None:
        self.state = state
        self.plan = plan
        self.adams = {group.name: (group.parameters, plan.adam(group)) for group in state.groups}
        self.followers: list[tuple[Tensors, Tensors]] = [
            (list(target.parameters()), list(source.parameters())) for target, source in state.networks.followers()
        ]
        self.wrapped: NamedValues = {}
        self.phase = state.clock  # `with executor.phase(name):` times its block
        self.queued: dict[Task, list[Any]] = {}  # each pass, and the list that gets its output

    def example(self) -> Batch:
        """Return a synthetic batch, for strategies that need example inputs."""
        workload = self.state.workload
        rows = synthetic_rows(workload, workload.rows, np.random.default_rng(0))
        return Batch.from_columns(rows).checked(workload, self.plan.device, self.plan.dtype)

    def wrap(self, name: str, module: nn.Module, role: str, example: tuple) -> nn.Module:
        """Return the callable that replaces `module`, such as a traced copy."""
        self.wrapped[name] = self.plan.wrap(module, role, example)
        return self.wrapped[name]

    def q_passes(self) -> Passes:
        """Return the passes that can be forked."""
        found = self.plan.q_passes(self.state.networks)
        if self.plan.losses is not stock_losses:  # other losses may learn through a pass that ML-Agents' only read
            for module in nn.ModuleList(found.passes).modules():
                if isinstance(module, Pass):
                    module.needs_grad = True
        return found

    def later(self, phase: str, forward: Callable[[], Output], needs_grad: bool = True) -> Callable[[], Output]:
        """Queue a forward pass, and return a function that gets its output.

        Getting any output runs all queued passes, possibly in parallel.
        """
        done: list[Output] = []

        def output() -> Output:
            if not done:
                self._run_queued()
            return done[0]

        self.queued[Task(self.phase.timed(phase, forward), needs_grad)] = done
        return output

    def _run_queued(self) -> None:
        queued = self.queued
        self.queued = {}
        for done, output in zip(queued.values(), self.plan.schedule(list(queued)), strict=True):
            done.append(output)

    def losses(self, compute: Callable[..., Output], **inputs: Any) -> Output:
        """Return `compute(**inputs)`, or the losses that the plan computes in its place."""
        return self.plan.losses(compute, **inputs)

    def descend(self, learning_rate: Rate, **losses: Tensors) -> None:
        """Step each named Adam optimizer on the sum of its losses. The losses' autograd graphs must be disjoint."""
        objectives = []
        for name, terms in losses.items():
            parameters, adam = self.adams[name]
            phase = f"{name} backward + step" if len(losses) > 1 else "backward + step"
            objectives.append(Objective(phase, terms, parameters, partial(adam, learning_rate)))
        self.plan.descend(objectives, self.phase)

    def update_targets(self) -> None:
        """Move each target network towards its source network."""
        with torch.no_grad(), self.phase("soft update"):
            for targets, sources in self.followers:
                self.plan.soft_update(targets, sources, self.state.workload.setting("tau"))


class TorchRunner(Runner):
    """The runner that updates and acts through the torch modules."""

    def __init__(self, state: LearnerState, plan: Plan) -> None:
        self.state = state
        self.plan = plan
        self.clock = state.clock
        self.executor = TorchExecutor(state, plan)
        self.update = state.algorithm.update(state.workload, state.networks, self.executor)
        self.actor: nn.Module | None = None  # separate from the update's graph, which is specialised for training

    def stand_ins(self) -> NamedValues:
        return self.executor.wrapped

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

    def learn(self, batch: Batch, noise: Tensor, updates: int) -> Statistics:
        use_threads(self.plan.threads)
        rates = list(self.state.rates.values())
        if updates == 1:
            return [self.one(batch, noise, rates)]
        return [self.one(batch.part(rows), noise[rows], rates) for rows in equal_slices(len(noise), updates)]

    def _act_whole(self, *inputs: Tensors | Tensor) -> Tensors:
        """Act by running the whole actor, log-probabilities included, as ML-Agents does."""
        if self.actor is None:
            self.actor = self.plan.wrap(self.state.networks.actor, "policy", inputs)
        policy = Policy(*self.actor(*inputs))
        return [policy.actions, policy.memories, policy.sigma, policy.probabilities]

    def act(self, obs: Arrays, action_masks: Array, memories: Array, noise: Array) -> Arrays:
        act = partial(act_lean, self.state.networks.actor) if self.plan.lean_acting else self._act_whole
        return act_on_arrays(act, self.state, self.plan, obs, action_masks, memories, noise)


@torch.inference_mode()
def act_lean(
    actor: Any, obs: Tensors, action_masks: Tensor, memories: Tensor, noise: Tensor, as_mean: bool = False
) -> Tensors:
    """Act without computing log-probabilities. With `as_mean`, SAC's action is the Gaussian's mean, without tanh."""
    hidden, memories = actor.body(actor.body.encode(obs), noise, memories)
    actions = noise
    sigma = noise
    probabilities = action_masks
    for gaussian in actor.continuous:
        actions, sigma = gaussian.distribution(hidden) if as_mean else gaussian.sample(hidden, noise)
    for categorical in actor.discrete:
        probabilities = categorical.probabilities(hidden, action_masks)
    return [actions, memories, sigma, probabilities]


@torch.no_grad()
def act_on_arrays(act: Callable, state: LearnerState, plan: Plan, obs: Arrays, *others: Array) -> list[Array]:
    """Call `act` with the normalized observations and the other inputs as tensors, and return arrays."""
    use_threads(plan.threads)
    tensor = partial(torch.as_tensor, dtype=plan.dtype, device=plan.device)
    laid_out = [laid_out_as_in(plan.replay, tensor(values)) for values in obs]
    outputs = act(state.networks.shared(laid_out), *map(tensor, others))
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


@dataclass(eq=False)
class TorchEngine(Engine):
    """The engine that computes with torch's operators. It supports every strategy of a plan."""

    name: str = "torch"
    runner: type[TorchRunner] = TorchRunner
    honours = tuple(DECIDES)

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return self.runner(state, plan)
