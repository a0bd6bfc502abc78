"""Build a learner for an ML-Agents optimizer, and verify it against that optimizer's update.

`Stock` wraps the optimizer. If there is a GPU and the user has named no device, the fastest candidate is chosen.
"""

import copy
import ctypes
import gc
import statistics
import sys
import threading
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import attr
import numpy as np
import torch
from mlagents.torch_utils import default_device
from mlagents.trainers.optimizer.torch_optimizer import TorchOptimizer
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.torch_entities.utils import ModelUtils
from mlagents_envs.base_env import DecisionSteps
from torch import Tensor

from sacnb.core import (
    SETTINGS,
    Description,
    NamedValues,
    RefusedError,
    RewardSignal,
    Workload,
    describe,
    observations_in,
    significant,
    synthetic_rows,
)
from sacnb.core.algorithm import LearnerState
from sacnb.core.batch import Batch
from sacnb.core.check import Reference, Verifier, baseline_reference
from sacnb.core.checkpoint import export_state, import_state, renumbered
from sacnb.core.guard import Checkpoint
from sacnb.core.learner import Learner
from sacnb.core.optimizations import Variant, on_device, parse, resolve, variant_name
from sacnb.core.plan import Engine, Plan, Runner, Statistics
from sacnb.core.torch_engine import TorchRunner

from ..keys import Section, as_trained
from ..observations import shapes_of
from .buffers import to_buffer

TYPICAL_AGENTS = 12  # agents per timed acting call
TIMED_CALLS = 5
Choice = tuple[Learner | None, str]  # None if ML-Agents' update is the fastest, and the reason for a choice by timing


def workload_settings(settings: Any, algorithm: Description) -> Section:
    """Return a trainer's settings that a workload also has, with the values that ML-Agents trains with."""
    network = attr.asdict(settings.network_settings)
    given = attr.asdict(settings.hyperparameters) | network | (network["memory"] or {})
    given["max_steps"] = settings.max_steps
    plain = {name: getattr(value, "value", value) for name, value in given.items() if name in SETTINGS}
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

    def reference(self, workload: Workload, seed: int) -> Reference:
        """Record the results that a variant must match: the stock update's, or the baseline's if stock fails."""
        if self.why_it_cannot_update(workload):
            return baseline_reference(workload, seed)
        with self.restored():
            return baseline_reference(workload, seed, self)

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


def variants_to_try(variant: Variant, run_names_device: bool) -> list[str]:
    """Return one variant if the user has named a device or there is no GPU, and else one for each device."""
    device = default_device()
    if "device" in parse(variant) or device.type == "cpu":
        return [variant_name(variant)]
    if device.type != "cuda":
        raise RefusedError(f"sacnb has no update for the device {device}")
    if device.index is not None:
        torch.cuda.set_device(device)  # which "cuda" then stands for
    devices = ["cuda"] if run_names_device else ["cpu", "cuda"]
    return [on_device(variant, name) for name in devices]


def _median_seconds(call: Callable) -> float:
    """Return a call's median duration. Every timed call reads its result, so it has waited for the GPU."""
    return statistics.median(timeit.repeat(call, number=1, repeat=TIMED_CALLS))


def seconds_per_step(update: Callable, act: Callable, workload: Workload, timed_rows: int) -> float:
    """Return the time spent on updating and acting per agent step."""
    update_seconds = _median_seconds(update) * workload.rows / timed_rows
    steps_per_update = workload.algorithm.steps_per_update(workload.settings())
    return update_seconds / steps_per_update + _median_seconds(act) / TYPICAL_AGENTS


def fastest(
    variants: list[str], verified: Callable[[str], Learner], stock: Stock, workload: Workload, timed_rows: int
) -> Choice:
    """Time each variant that passes its check, and ML-Agents' update on its device; return the fastest."""
    random = np.random.default_rng(0)
    rows = synthetic_rows(workload, timed_rows, random)
    agents = synthetic_rows(workload, TYPICAL_AGENTS, random)
    obs = observations_in(agents)
    learners = {}
    seconds = {}
    failed = []
    for variant in variants:
        try:
            learner = verified(variant)
            update = partial(learner.update, Batch.from_columns(rows))
            act = partial(learner.act, obs, agents["action_masks"], agents.get("memories"))
            seconds[variant] = seconds_per_step(update, act, workload, timed_rows)
            learners[variant] = learner
        except Exception as error:  # such as a GPU that is out of memory
            failed.append(f"{variant} failed: {describe(error)}")
    if not seconds:
        raise RefusedError("; ".join(failed))
    if not stock.why_it_cannot_update(workload):
        ids = np.arange(TYPICAL_AGENTS)
        steps = DecisionSteps(obs, agents["masks"], ids, None, ids, agents["masks"])
        update = partial(stock.optimizer.update, to_buffer(rows, workload), 0)
        act = partial(TorchPolicy.evaluate, stock.optimizer.policy, steps, [""] * TYPICAL_AGENTS)
        with stock.restored():
            seconds[f"ML-Agents on {default_device()}"] = seconds_per_step(update, act, workload, timed_rows)
    ranked = sorted(seconds, key=lambda label: seconds[label])
    figures = ", ".join(f"{label} {significant(1e3 * seconds[label])} ms" for label in ranked)
    return learners.get(ranked[0]), "; ".join([f"it was the fastest at start-up. Per step: {figures}", *failed])


def _why_no_graph(checked: Workload, workload: Workload) -> str | None:
    """Return why CUDA graphs cannot be used in this run, or None."""
    if checked is not workload:
        return "memory is too short to check the graph of a whole batch"
    if any("trainer_update_func" in thread.name for thread in threading.enumerate()):
        return "another trainer's thread may draw random numbers on the GPU, which fails during a capture"
    return None


def verified_learner(stock: Stock, name: str, variant: Variant, seed: int, run_names_device: bool = False) -> Choice:
    """Choose a verified learner, and load the optimizer's state into it. The optimizer is left unchanged."""
    workload = stock.workload(name)
    variants = variants_to_try(variant, run_names_device)
    if len(variants) == 1:
        resolve(workload, variants[0])  # a refusal need not wait for the reference
    verifier = Verifier(workload, seed, stock.reference, "the stock update")

    def verified(variant: str) -> Learner:
        reason = _why_no_graph(verifier.checked, verifier.workload)
        failures = {"cuda_graphs": reason} if reason and "cuda_graphs" in resolve(workload, variant).parts else {}
        return verifier.learner(variant, workload.algorithm.capacity(workload, workload.max_steps), failures)

    learner: Learner | None
    if len(variants) == 1:
        learner = verified(variants[0])
        reason = ""
    else:
        learner, reason = fastest(variants, verified, stock, workload, verifier.checked.rows)
    if learner:
        learner.load_state_dict(stock.read_state())
        learner.reseed(seed)
    return learner, reason


def give_back_memory() -> None:
    """Return freed memory to the system. The process would otherwise keep the check's memory for the whole run."""
    gc.collect()
    torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # the allocators of Windows and macOS return large blocks automatically
