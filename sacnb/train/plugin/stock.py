"""Wrap ML-Agents' networks and optimizer, to read their settings and state and use their update as the reference."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import attr
import numpy as np
import torch
from mlagents.trainers.optimizer.torch_optimizer import TorchOptimizer
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.torch_entities.utils import ModelUtils
from mlagents_envs.base_env import DecisionSteps
from torch import Tensor

from sacnb.core.algorithm import LearnerState
from sacnb.core.batch import Batch
from sacnb.core.checkpoint import export_state, import_state
from sacnb.core.learner import Learner
from sacnb.core.plan import Engine, Plan, Runner, Statistics
from sacnb.core.rows import observations_in
from sacnb.core.torch_engine import TorchRunner
from sacnb.core.workload import SETTINGS, Columns, Description, RewardSignal, Workload

from ..keys import as_trained
from ..observations import shapes_of
from .buffers import to_buffer


class Stock:
    """An ML-Agents optimizer with its policy. An algorithm with more settings or state subclasses this."""

    def __init__(self, optimizer: TorchOptimizer, algorithm: Description) -> None:
        self.optimizer = optimizer
        self.algorithm = algorithm

    def settings(self) -> dict[str, Any]:
        """Return the trainer's settings that a workload also has, with the values that ML-Agents trains with."""
        settings = self.optimizer.trainer_settings
        network = attr.asdict(settings.network_settings)
        given = attr.asdict(settings.hyperparameters) | network | (network["memory"] or {})
        given["max_steps"] = settings.max_steps
        plain = {name: getattr(value, "value", value) for name, value in given.items() if name in SETTINGS}
        return as_trained(plain, self.algorithm)

    def workload(self, name: str) -> Workload:
        settings = self.settings()
        signals = self.optimizer.trainer_settings.reward_signals
        length = settings.get("sequence_length", 1)
        return Workload.of(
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

    def modules(self) -> dict[str, Any]:
        """Return the policy's and the optimizer's modules by checkpoint key, without the reward modules."""
        saved = {name: module for name, module in self.optimizer.get_modules().items() if name.startswith("Optimizer:")}
        return self.optimizer.policy.get_modules() | saved

    def read_state(self) -> dict[str, Any]:
        return {name: copy.deepcopy(module.state_dict()) for name, module in self.modules().items()}

    def write_state(self, state: dict[str, Any]) -> None:
        for name, module in self.modules().items():
            module.load_state_dict(state[name])

    def as_learner(self, workload: Workload, seed: int) -> Learner:
        """Return a learner that updates through ML-Agents' optimizer. Use it within `restored`."""
        return Learner(workload, Plan(engine=_StockEngine(self)), seed, workload.replay_capacity)

    def calls(self, workload: Workload, rows: Columns, agents: Columns) -> tuple[Callable[[], object], ...]:
        """Return callables for ML-Agents' update on `rows` and its acting for `agents`. Use them within `restored`."""
        ids = np.arange(len(agents["masks"]))
        steps = DecisionSteps(observations_in(agents), agents["masks"], ids, None, ids, agents["masks"])
        update = partial(self.optimizer.update, to_buffer(rows, workload, scaled_rewards=True), 0)
        return update, partial(TorchPolicy.evaluate, self.optimizer.policy, steps, [""] * len(ids))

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
        self.optimizer = stock.optimizer

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        """Run one stock update with the given action noise, and return its statistics."""

        def use_noise(module: Any, inputs: Any, gaussian: Any) -> None:
            gaussian.sample = lambda: gaussian.transform(gaussian.mean + noise.to(gaussian.mean) * gaussian.std)

        workload = self.state.workload
        head = (
            self.optimizer.policy.actor.action_model._continuous_distribution if noise.numel() else torch.nn.Identity()
        )
        with head.register_forward_hook(use_noise):
            reported = self.optimizer.update(to_buffer(batch.columns(), workload, scaled_rewards=True), 0)
        return [reported[name] for name in workload.algorithm.statistics(workload)]

    def learn(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> Statistics:
        self.stock.write_state(export_state(self.state))
        results = super().learn(batch, noise, learning_rate, updates)
        import_state(self.state, self.stock.read_state())
        return results


class _StockEngine(Engine):
    name = "ML-Agents"
    honours = ("engine",)

    def __init__(self, stock: Stock) -> None:
        self.stock = stock

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return _StockRunner(self.stock, state, plan)
