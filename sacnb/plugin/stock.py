"""ML-Agents' own networks and optimizer: their settings, their state, and their update as the reference."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attr
import torch
from mlagents.trainers.optimizer.torch_optimizer import TorchOptimizer
from mlagents.trainers.ppo.optimizer_torch import TorchPPOOptimizer
from mlagents.trainers.sac.optimizer_torch import TorchSACOptimizer
from torch import Tensor

from sacnb.algorithms.sac.networks import COEFFICIENTS, LOG_OF_ZERO
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import export_state, import_state
from sacnb.core.plan import Plan
from sacnb.core.runner import Runner, Statistics
from sacnb.core.state import LearnerState
from sacnb.engines.torch import TorchRunner
from sacnb.learner import Learner
from sacnb.plugin.buffers import to_buffer, value_clip_acts
from sacnb.workloads.config import ALGORITHM_OF
from sacnb.workloads.load import shapes_of
from sacnb.workloads.workload import SETTINGS, RewardSignal, Workload


def workload_of(optimizer: TorchOptimizer, name: str) -> Workload:
    settings = optimizer.trainer_settings
    network = attr.asdict(settings.network_settings)
    given = attr.asdict(settings.hyperparameters) | network | (network["memory"] or {})
    length = given.get("sequence_length", 1)
    return Workload(
        name,
        **shapes_of(optimizer.policy.behavior_spec),
        **{field: getattr(value, "value", value) for field, value in given.items() if field in SETTINGS},
        trainer_type=ALGORITHM_OF[settings.trainer_type],
        max_steps=settings.max_steps,
        value_clip=isinstance(optimizer, TorchPPOOptimizer) and value_clip_acts(),
        reward_signals=tuple(
            RewardSignal(kind.value, own.gamma, own.strength) for kind, own in settings.reward_signals.items()
        ),
        replay_size=given["batch_size"] // length * length,  # for the check at start-up
    )


class EntropyCoefficients:
    """Lets ML-Agents' saver keep the coefficients, which it would leave out, under sacnb's key."""

    def __init__(self, optimizer: TorchSACOptimizer) -> None:
        coefficients = optimizer._log_ent_coef
        self.tensors = {"log_discrete": coefficients.discrete.data, "log_continuous": coefficients.continuous.data}
        for tensor in self.tensors.values():
            tensor.clamp_(min=LOG_OF_ZERO)

    def state_dict(self) -> dict[str, Tensor]:
        return self.tensors

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(state[name])


def _modules(optimizer: TorchOptimizer) -> dict[str, Any]:
    own = {name: module for name, module in optimizer.get_modules().items() if name.startswith("Optimizer:")}
    if isinstance(optimizer, TorchSACOptimizer):
        own[COEFFICIENTS] = EntropyCoefficients(optimizer)
    return optimizer.policy.get_modules() | own


def read_state(optimizer: TorchOptimizer) -> dict[str, Any]:
    return {name: copy.deepcopy(module.state_dict()) for name, module in _modules(optimizer).items()}


def write_state(optimizer: TorchOptimizer, state: dict[str, Any]) -> None:
    for name, module in _modules(optimizer).items():
        module.load_state_dict(state[name])


class _StockRunner(TorchRunner):
    """Lets ML-Agents make the updates, so that it can go through the equivalence trials."""

    def __init__(self, optimizer: TorchOptimizer, state: LearnerState, plan: Plan) -> None:
        super().__init__(state, plan)
        self.optimizer = optimizer

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        def use_noise(module: Any, inputs: Any, gaussian: Any) -> None:
            gaussian.sample = lambda: gaussian.transform(gaussian.mean + noise.to(gaussian.mean) * gaussian.std)

        workload = self.state.workload
        head = (
            self.optimizer.policy.actor.action_model._continuous_distribution if noise.numel() else torch.nn.Identity()
        )
        with head.register_forward_hook(use_noise):
            reported = self.optimizer.update(to_buffer(batch.columns(), workload, scaled_rewards=True), 0)
        return [reported[name] for name in self.state.algorithm.statistics(workload)]

    def learn(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> Statistics:
        write_state(self.optimizer, export_state(self.state))
        results = super().learn(batch, noise, learning_rate, updates)
        import_state(self.state, read_state(self.optimizer))
        return results


class _StockEngine:
    name = "ML-Agents"
    honours = ("engine",)

    def __init__(self, optimizer: TorchOptimizer) -> None:
        self.optimizer = optimizer

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return _StockRunner(self.optimizer, state, plan)


def update_cannot_run(workload: Workload) -> bool:
    """ML-Agents' SAC raises an IndexError where the only branch has one choice, as a new behaviour's has in Unity."""
    return workload.trainer_type == "sac" and workload.branches == (1,)


@contextmanager
def as_learner(optimizer: TorchOptimizer, workload: Workload, seed: int) -> Iterator[Learner]:
    """A learner whose updates the optimizer makes. Afterwards the optimizer is as it was."""
    state, action_model = read_state(optimizer), optimizer.policy.actor.action_model
    was_deterministic, action_model._deterministic = action_model._deterministic, False
    try:
        yield Learner(workload, Plan(engine=_StockEngine(optimizer)), seed, workload.replay_capacity)
    finally:
        action_model._deterministic = was_deterministic
        write_state(optimizer, state)
        for module in _modules(optimizer).values():
            if isinstance(module, torch.nn.Module):
                module.zero_grad(set_to_none=True)
