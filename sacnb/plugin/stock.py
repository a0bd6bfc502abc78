"""ML-Agents' own networks and optimizer: their settings, their state, and their update as the reference."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from mlagents.trainers.sac.optimizer_torch import TorchSACOptimizer
from torch import Tensor

from sacnb.algorithms.sac.networks import COEFFICIENTS
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import export_state, import_state
from sacnb.core.plan import Plan
from sacnb.core.runner import Runner, Statistics
from sacnb.core.state import LearnerState
from sacnb.engines.torch import TorchRunner
from sacnb.errors import RefusedError
from sacnb.learner import Learner
from sacnb.measure import equivalence
from sacnb.optimizations.variants import Variant, resolve
from sacnb.plugin.buffers import to_buffer
from sacnb.workloads.load import shapes_of
from sacnb.workloads.workload import RewardSignal, Workload

_HYPERPARAMETERS = (
    "batch_size",
    "buffer_size",
    "buffer_init_steps",
    "learning_rate",
    "tau",
    "init_entcoef",
    "steps_per_update",
)


def workload_of(optimizer: TorchSACOptimizer, name: str) -> Workload:
    settings = optimizer.trainer_settings
    hyperparameters, network = settings.hyperparameters, settings.network_settings
    if network.deterministic:
        raise RefusedError("`deterministic` is set, and sacnb's update samples its actions")
    memory = (
        {"memory_size": network.memory.memory_size, "sequence_length": network.memory.sequence_length}
        if network.memory
        else {}
    )
    return Workload(
        name,
        **shapes_of(optimizer.policy.behavior_spec),
        **{field: getattr(hyperparameters, field) for field in _HYPERPARAMETERS},
        **{field: getattr(network, field) for field in ("hidden_units", "num_layers", "normalize")},
        **{field: getattr(network, field).value for field in ("vis_encode_type", "goal_conditioning_type")},
        **memory,
        learning_rate_schedule=hyperparameters.learning_rate_schedule.value,
        max_steps=settings.max_steps,
        reward_signals=tuple(
            RewardSignal(kind.value, own.gamma, own.strength) for kind, own in settings.reward_signals.items()
        ),
        replay_size=hyperparameters.batch_size,  # for the check at start-up
    )


class EntropyCoefficients:
    """Lets ML-Agents' saver keep the coefficients, which it would leave out, under sacnb's key."""

    def __init__(self, optimizer: TorchSACOptimizer) -> None:
        coefficients = optimizer._log_ent_coef
        self.tensors = {"log_discrete": coefficients.discrete.data, "log_continuous": coefficients.continuous.data}

    def state_dict(self) -> dict[str, Tensor]:
        return self.tensors

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(state[name])


def _modules(optimizer: TorchSACOptimizer) -> dict[str, Any]:
    own = {name: module for name, module in optimizer.get_modules().items() if name.startswith("Optimizer:")}
    return optimizer.policy.get_modules() | own | {COEFFICIENTS: EntropyCoefficients(optimizer)}


def read_state(optimizer: TorchSACOptimizer) -> dict[str, Any]:
    return {name: copy.deepcopy(module.state_dict()) for name, module in _modules(optimizer).items()}


def write_state(optimizer: TorchSACOptimizer, state: dict[str, Any]) -> None:
    for name, module in _modules(optimizer).items():
        module.load_state_dict(state[name])


class _StockRunner(TorchRunner):
    """Lets ML-Agents make the updates, so that it can go through the equivalence trials."""

    def __init__(self, optimizer: TorchSACOptimizer, state: LearnerState, plan: Plan) -> None:
        super().__init__(state, plan)
        self.optimizer = optimizer

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        def use_noise(module: Any, inputs: Any, gaussian: Any) -> None:
            gaussian.sample = lambda: gaussian.transform(gaussian.mean + noise.to(gaussian.mean) * gaussian.std)

        workload = self.state.workload
        head = self.optimizer.policy.actor.action_model._continuous_distribution or torch.nn.Identity()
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

    def __init__(self, optimizer: TorchSACOptimizer) -> None:
        self.optimizer = optimizer

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return _StockRunner(self.optimizer, state, plan)


def verified_learner(optimizer: TorchSACOptimizer, name: str, variant: Variant, seed: int) -> Learner:
    """A learner with the optimizer's state, once it has matched the optimizer's own update. That stays as it was."""
    workload, state = workload_of(optimizer, name), read_state(optimizer)
    most = min(workload.buffer_size, workload.max_steps * workload.steps_per_sequence)
    learner = Learner(workload, resolve(workload, variant), seed, max(most, workload.replay_capacity))
    stock = Learner(workload, Plan(engine=_StockEngine(optimizer)), seed, workload.replay_capacity)
    try:
        for sac in (stock, learner):
            sac.fill_replay(seed)
        if problem := equivalence.check(learner, equivalence.record_reference(stock)).problem:
            raise RefusedError(f"it differs from the stock update: {problem}")
    finally:
        write_state(optimizer, state)
    learner.replay.clear()
    learner.load_state_dict(state)
    learner.reseed(seed + learner.global_step)
    return learner
