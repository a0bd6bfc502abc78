"""Curiosity, GAIL, RND and behavioural cloning: ML-Agents' own modules beside a learner, with their waste removed.

They get arrays in place of lists, one operator for each swish and a fused Adam. Curiosity runs natively if it can.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from mlagents.trainers.torch_entities.components.reward_providers import CuriosityRewardProvider, GAILRewardProvider
from mlagents.trainers.torch_entities.layers import LinearEncoder, Swish
from mlagents.trainers.trajectory import ObsUtil
from mlagents_envs.logging_util import get_logger
from torch import nn

from sacnb.core.plan import Plan
from sacnb.engines.native import NativeEngine
from sacnb.errors import describe
from sacnb.optimizations.lean import no_fused_adam_on_cpu
from sacnb.plugin.buffers import ArrayBuffer, Demonstrations, stock_fields
from sacnb.workloads.workload import Columns, Workload

logger = get_logger(__name__)


def _fuse_adam(module: Any) -> None:
    """It has not stepped yet: ML-Agents saves no state of these optimizers."""
    (group,) = module.optimizer.param_groups
    if group["params"][0].is_cpu and not no_fused_adam_on_cpu():
        module.optimizer = torch.optim.Adam(group["params"], lr=group["lr"], fused=True)


def _fuse_swishes(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Swish):
                setattr(parent, name, nn.SiLU())


@contextmanager
def _encoded_once(curiosity: Any, buffer: ArrayBuffer) -> Iterator[None]:
    """Its two losses would each encode the observations and the next ones. One pass gives them all."""
    encoder = curiosity._state_encoder
    moments = (read(buffer, len(encoder.processors)) for read in (ObsUtil.from_buffer, ObsUtil.from_buffer_next))
    hidden, _ = encoder(
        [torch.as_tensor(np.concatenate(both), dtype=torch.float32) for both in zip(*moments, strict=True)]
    )
    now, later = hidden.chunk(2)
    curiosity.get_current_state, curiosity.get_next_state = lambda _: now, lambda _: later
    try:
        yield
    finally:
        del curiosity.get_current_state, curiosity.get_next_state


class _Driver(Protocol):
    """How a reward module is run."""

    module: Any

    def evaluate(self, columns: Columns) -> np.ndarray: ...

    def update(self, columns: Columns) -> dict[str, float]: ...


class _Lean:
    """A reward module on torch. It is changed in place."""

    def __init__(self, module: Any, workload: Workload) -> None:
        self.module, self.workload = module, workload
        _fuse_adam(module)
        for network in module.get_modules().values():
            _fuse_swishes(network)
        if isinstance(module, GAILRewardProvider):
            module._demo_buffer = Demonstrations(module._demo_buffer)

    def evaluate(self, columns: Columns) -> np.ndarray:
        return self.module.evaluate(ArrayBuffer(stock_fields(columns, self.workload)))

    def update(self, columns: Columns) -> dict[str, float]:
        module, buffer = self.module, ArrayBuffer(stock_fields(columns, self.workload))
        with _encoded_once(module._network, buffer) if isinstance(module, CuriosityRewardProvider) else nullcontext():
            return module.update(buffer)


def _can_run_natively(curiosity: Any, plan: Plan) -> bool:
    """Where the learner does, unless the module has a hypernetwork of its own or lives on a GPU."""
    encoder = curiosity._network._state_encoder._body_endoder
    is_plain = isinstance(encoder, LinearEncoder) and next(encoder.parameters()).is_cpu
    return is_plain and isinstance(plan.engine, NativeEngine)


def _driver(module: Any, workload: Workload, plan: Plan) -> _Driver:
    if isinstance(module, CuriosityRewardProvider) and _can_run_natively(module, plan):
        from sacnb.plugin.curiosity import verified_curiosity  # it loads Numba, which stock runs should not wait for

        try:
            return verified_curiosity(module, workload, plan)
        except Exception as error:  # whatever went wrong, the user's run goes on
            logger.warning(f"sacnb leaves {workload.name}'s curiosity to torch: {describe(error)}")
    return _Lean(module, workload)


class Modules:
    """It takes over the optimizer's modules, so there is one for each optimizer."""

    def __init__(self, optimizer: Any, workload: Workload, plan: Plan) -> None:
        self.optimizer = optimizer
        signals = optimizer.reward_signals.items()
        self.intrinsic = {name: _driver(module, workload, plan) for name, module in signals if name != "extrinsic"}
        rnd = optimizer.reward_signals.get("rnd")
        self._learns_as_it_judges = bool(rnd and rnd._training_network._encoder.normalize)
        if cloning := optimizer.bc_module:  # the actor keeps its swishes, which ONNX exports
            _fuse_adam(cloning)
            cloning.demonstration_buffer = Demonstrations(cloning.demonstration_buffer)

    def rewards(self, columns: Columns, parts: Sequence[slice] = ()) -> Columns:
        """Each intrinsic reward as its module judges it now. RND's normalizer moves after each of the rows' `parts`."""
        batches = [columns]
        if parts and self._learns_as_it_judges:
            batches = [{name: values[part] for name, values in columns.items()} for part in parts]
        return {
            f"rewards/{name}": each.module.strength * np.concatenate([*map(each.evaluate, batches)])
            for name, each in self.intrinsic.items()
        }

    def update(self, columns: Columns) -> dict[str, float]:
        return {name: value for each in self.intrinsic.values() for name, value in each.update(columns).items()}

    def clone(self) -> dict[str, float]:
        self.optimizer.policy.refresh_actor()
        statistics = self.optimizer.bc_module.update()
        self.optimizer.policy.adopt_actor()
        return statistics
