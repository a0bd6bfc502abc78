"""Wrap an ML-Agents optimizer as an engine, so that the check can compare a learner with its update."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attr
import torch
from mlagents.trainers.optimizer.torch_optimizer import TorchOptimizer
from mlagents.trainers.torch_entities.utils import ModelUtils
from torch import Tensor

from sacnb.core.algorithm import LearnerState
from sacnb.core.aliases import NamedValues
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import export_state, import_state, renumbered
from sacnb.core.description import Description
from sacnb.core.guard import Checkpoint
from sacnb.core.plan import Engine, Plan, Runner, Statistics
from sacnb.core.torch_engine import TorchRunner
from sacnb.core.workload import RewardSignal, Workload, default_settings

from ..keys import Section, as_trained
from ..observations import shapes_of
from .buffers import to_buffer


def workload_settings(settings: Any, algorithm: Description) -> Section:
    """Return a trainer's settings that a workload also has, with the values that ML-Agents trains with."""
    network = attr.asdict(settings.network_settings)
    given = attr.asdict(settings.hyperparameters) | network | (network["memory"] or {})
    given["max_steps"] = settings.max_steps
    known = default_settings(algorithm)
    plain = {name: getattr(value, "value", value) for name, value in given.items() if name in known}
    return as_trained(plain, algorithm)


class Stock(Engine):
    """An ML-Agents optimizer with its policy, as an engine. A subclass adds an algorithm's settings or state."""

    name = "ML-Agents"
    honours = ("engine",)

    def __init__(self, optimizer: TorchOptimizer, algorithm: Description) -> None:
        self.optimizer = optimizer
        self.algorithm = algorithm

    def settings(self) -> Section:
        """Return the fields of the workload that come from the trainer's settings."""
        return workload_settings(self.optimizer.trainer_settings, self.algorithm)

    def workload(self, name: str) -> Workload:
        settings = self.settings()
        signals = self.optimizer.trainer_settings.reward_signals
        length = settings.get("sequence_length", 1)
        return Workload(
            name=name,
            **shapes_of(self.optimizer.policy.behavior_spec),
            **settings,
            trainer_type=self.algorithm.name,
            reward_signals=tuple(
                RewardSignal(kind.value, signal.gamma, signal.strength) for kind, signal in signals.items()
            ),
            replay_size=settings["batch_size"] // length * length,  # for the check at start-up
        )

    def why_it_cannot_update(self, workload: Workload) -> str | None:
        """Return why the stock update fails on this workload, or None. If it fails, the check uses sacnb's baseline."""
        return None

    def modules(self) -> NamedValues:
        """Return the policy's and the optimizer's modules by checkpoint key, without the reward modules."""
        saved = {name: module for name, module in self.optimizer.get_modules().items() if name.startswith("Optimizer:")}
        return self.optimizer.policy.get_modules() | saved

    def read_state(self) -> Checkpoint:
        return {name: copy.deepcopy(module.state_dict()) for name, module in self.modules().items()}

    def write_state(self, state: Checkpoint) -> None:
        for name, module in self.modules().items():
            if isinstance(module, torch.optim.Optimizer):
                module.load_state_dict(renumbered(state[name], len(module.param_groups[0]["params"])))
            else:  # this ML-Agents may lack some of the actor's constants
                module.load_state_dict({key: state[name][key] for key in module.state_dict()})

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return _StockRunner(self, state, plan)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Allow trial updates within the block, and restore the networks and the optimizer afterwards."""
        state = self.read_state()
        action_model = self.optimizer.policy.actor.action_model
        was_deterministic = action_model._deterministic
        action_model._deterministic = False
        for schedule in vars(self.optimizer).values():
            if isinstance(schedule, ModelUtils.DecayedValue):  # it divides by max_steps, which is 0 for a frozen policy
                schedule.max_step = max(schedule.max_step, 1)
        try:
            yield
        finally:
            action_model._deterministic = was_deterministic
            self.write_state(state)
            for module in self.modules().values():
                if isinstance(module, torch.nn.Module):
                    module.zero_grad(set_to_none=True)


class _StockRunner(TorchRunner):
    """A runner that calls ML-Agents' update, so that the equivalence check can record it like any other."""

    def __init__(self, stock: Stock, state: LearnerState, plan: Plan) -> None:
        super().__init__(state, plan)
        self.stock = stock

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        """Run one stock update with the given action noise, and return its statistics."""

        def use_noise(module: Any, inputs: Any, gaussian: Any) -> None:
            gaussian.sample = lambda: gaussian.transform(gaussian.mean + noise.to(gaussian.mean) * gaussian.std)

        workload = self.state.workload
        optimizer = self.stock.optimizer
        head = optimizer.policy.actor.action_model._continuous_distribution if noise.numel() else torch.nn.Identity()
        with head.register_forward_hook(use_noise):
            reported = optimizer.update(to_buffer(batch.columns(), workload), 0)
        return [reported[name] for name in workload.algorithm.statistics(workload)]

    def learn(self, batch: Batch, noise: Tensor, updates: int) -> Statistics:
        self.stock.write_state(export_state(self.state))
        results = super().learn(batch, noise, updates)
        import_state(self.state, self.stock.read_state())
        return results
