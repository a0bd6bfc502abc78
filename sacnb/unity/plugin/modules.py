"""Run ML-Agents' curiosity, GAIL, RND and behavioural cloning modules beside a learner, with less overhead.

The modules get arrays instead of lists, and the reward modules get one operator per swish. Where possible, curiosity
runs on the native engine, and the others train as graphs. A reward module computes on the device of its plan.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mlagents.torch_utils import default_device
from mlagents.trainers.torch_entities.components.reward_providers import CuriosityRewardProvider, GAILRewardProvider
from mlagents.trainers.torch_entities.layers import LinearEncoder, Swish
from mlagents.trainers.trajectory import ObsUtil
from torch import nn

from sacnb.core.adam import no_fused_adam_on_cpu
from sacnb.core.aliases import Array, Columns, NamedFloats, NamedValues
from sacnb.core.errors import RefusedError, describe
from sacnb.core.plan import Plan
from sacnb.core.rows import synthetic_transitions
from sacnb.core.threads import physical_cores
from sacnb.core.workload import Workload
from sacnb.native.engine import NativeEngine
from sacnb.optimizations.graphs import no_torchscript
from sacnb.optimizations.lean import fuse_activations

from .buffers import ArrayBuffer, Demonstrations, stock_fields, to_buffer
from .module_graph import Batches, GraphedStep, InPlace, Step
from .policy import tensors_on
from .run import logger

TOLERANCE = 1e-3


def intrinsic_modules(optimizer: Any) -> NamedValues:
    return {name: module for name, module in optimizer.reward_signals.items() if name != "extrinsic"}


def copy_of(module: Any) -> Any:
    """Return a copy of a reward module that may be trained. It shares GAIL's demonstrations, which may be large."""
    demonstrations = getattr(module, "_demo_buffer", None)
    return copy.deepcopy(module, {id(demonstrations): demonstrations})


def _move(module: Any, device: Any) -> None:
    """Move a reward module that has not been trained yet, so that its Adam has no state."""
    for network in module.get_modules().values():
        network.to(device)


def _linear_layers(*networks: nn.Module | None) -> list[nn.Linear]:
    return [layer for network in networks if network for layer in network.modules() if isinstance(layer, nn.Linear)]


def _statistics(normalizer: Any) -> tuple[Array, ...]:
    """Return a normalizer's mean, variance and step count, or (). Curiosity never updates them, but they clip."""
    names = ("running_mean", "running_variance", "normalization_steps") if normalizer else ()
    return tuple(getattr(normalizer, name).numpy().reshape(-1) for name in names)


class Curiosity:
    """ML-Agents' curiosity module, computed by the native engine. The weights stay in the module for saving."""

    def __init__(self, module: Any, workload: Workload, plan: Plan) -> None:
        # Lazy: this loads Numba, which stock runs should not wait for.
        from sacnb.native.curiosity import Model, NativeCuriosity

        self.module = module
        network = module._network
        heads = (getattr(network, f"{kind}_action_prediction", None) for kind in ("continuous", "discrete"))
        model = Model(
            encoder=_linear_layers(network._state_encoder),
            forward=_linear_layers(network.forward_model_next_state_prediction),
            inverse=_linear_layers(network.inverse_model_action_encoding),
            heads=_linear_layers(*heads),
            normalizers=[_statistics(sensor.normalizer) for sensor in network._state_encoder.processors],
            forward_weight=module.loss_multiplier * module.beta,
            inverse_weight=module.loss_multiplier * (1 - module.beta),
            learning_rate=module.optimizer.param_groups[0]["lr"],
        )
        self.native = NativeCuriosity(model, workload, plan)

    def evaluate(self, columns: Columns) -> Array:
        return np.minimum(self.native.surprises(columns), 1 / self.module.strength) * self.module._has_updated_once

    def update(self, columns: Columns) -> NamedFloats:
        self.module._has_updated_once = True
        forward, inverse = self.native.update(columns)
        return {"Losses/Curiosity Forward Loss": forward, "Losses/Curiosity Inverse Loss": inverse}


def verified_curiosity(module: Any, workload: Workload, plan: Plan) -> Curiosity:
    """Return native curiosity; raise if its losses or rewards differ from stock. The check trains only copies."""
    theirs = copy_of(module)
    ours = Curiosity(copy_of(module), workload, plan)
    rows = synthetic_transitions(workload, workload.rows, np.random.default_rng(0))
    buffer = to_buffer(rows, workload)
    for _ in range(2):  # the second update's losses verify the first optimizer step
        expected = [*theirs.update(buffer).values(), theirs.evaluate(buffer).mean()]
        actual = [*ours.update(rows).values(), ours.evaluate(rows).mean()]
        if not np.allclose(actual, expected, TOLERANCE):
            raise RefusedError("its losses or rewards differ from the stock module's")
    return Curiosity(module, workload, plan)


def _fuse_adam(module: Any) -> None:
    """Switch a CPU module to fused Adam, if available. No state is lost: ML-Agents saves none for these modules."""
    (group,) = module.optimizer.param_groups
    if group["params"][0].is_cpu and not no_fused_adam_on_cpu():
        module.optimizer = torch.optim.Adam(group["params"], lr=group["lr"], fused=True)


def _update_curiosity(module: Any, buffer: ArrayBuffer) -> NamedFloats:
    """Update curiosity. Its two losses share one encoder pass over the current and next observations."""
    network = module._network
    encoder = network._state_encoder
    sensors = len(encoder.processors)
    pairs = zip(ObsUtil.from_buffer(buffer, sensors), ObsUtil.from_buffer_next(buffer, sensors), strict=True)
    hidden, _ = encoder([torch.as_tensor(np.concatenate(pair), dtype=torch.float32) for pair in pairs])
    current_state, next_state = hidden.chunk(2)
    network.get_current_state = lambda _: current_state
    network.get_next_state = lambda _: next_state
    try:
        return module.update(buffer)
    finally:
        del network.get_current_state, network.get_next_state


def _graphed(
    name: str, workload: Workload, module: Any, networks: nn.Module, step: Step, draw: Callable[[], Batches]
) -> Step:
    """Return a module's training step as a graph where that applies and passes its check, and else `step`.

    With images the convolutions take the time, and a graph would only add to the memory.
    """
    if next(networks.parameters()).is_cpu and not workload.has_images and not no_torchscript():
        try:
            with tensors_on(torch.device("cpu")):
                return GraphedStep(module, networks, step, draw)
        except Exception as error:  # whatever went wrong, the user's run goes on
            logger.warning(f"sacnb trains {workload.name}'s {name} without a graph: {describe(error)}")
    _fuse_adam(module)
    return step


def _update_gail(module: Any, buffer: ArrayBuffer, expert: ArrayBuffer) -> NamedFloats:
    """Update GAIL on demonstrations that are already drawn."""
    demonstrations = module._demo_buffer
    module._demo_buffer = SimpleNamespace(sample_mini_batch=lambda *_: expert)
    try:
        return module.update(buffer)
    finally:
        module._demo_buffer = demonstrations


class _Lean:
    """A reward module that runs on PyTorch, optimized in place."""

    def __init__(self, module: Any, workload: Workload, device: str) -> None:
        self.module = module
        self.device = torch.device(device)
        networks = nn.ModuleList(module.get_modules().values())
        fuse_activations(networks, Swish)
        self.in_place = InPlace(networks)
        if isinstance(module, CuriosityRewardProvider):  # the shapes in its losses depend on the masks
            _fuse_adam(module)
            self.step: Step = partial(_update_curiosity, module)
            return
        step = module.update
        if isinstance(module, GAILRewardProvider):
            module._demo_buffer = Demonstrations(module._demo_buffer)
            step = partial(_update_gail, module)
        random = np.random.default_rng(0)

        def draw() -> Batches:
            return self._batches(synthetic_transitions(workload, workload.rows, random))

        self.step = _graphed(module.name, workload, module, networks, step, draw)

    def _batches(self, columns: Columns) -> Batches:
        buffer = ArrayBuffer(stock_fields(columns))
        if isinstance(self.module, GAILRewardProvider):
            return buffer, self.module._demo_buffer.sample_mini_batch(buffer.num_experiences, 1)
        return (buffer,)

    def evaluate(self, columns: Columns) -> Array:
        with tensors_on(self.device), self.in_place:  # RND's normalizer also learns from what it scores
            return self.module.evaluate(ArrayBuffer(stock_fields(columns)))

    def update(self, columns: Columns) -> NamedFloats:
        with tensors_on(self.device), self.in_place:
            return self.step(*self._batches(columns))


def _speed_up_cloning(cloning: Any, workload: Workload) -> Step:
    """Give cloning arrays, and a graph for its batches; return that step. The actor keeps its swishes, for ONNX.

    With a graph, cloning gets its own random streams. A seed then repeats even while it runs beside another module.
    """
    cloning.demonstration_buffer = demonstrations = Demonstrations(cloning.demonstration_buffer)
    length = cloning.policy.sequence_length

    def draw() -> Batches:
        return (demonstrations.sample_mini_batch(cloning.n_sequences * length, length),)

    step: Step = partial(cloning._update_batch, n_sequences=cloning.n_sequences)
    step = _graphed("cloning", workload, cloning, cloning.policy.actor, step, draw)
    if isinstance(step, GraphedStep):
        seed = np.random.randint(2**31)
        demonstrations.random = np.random.RandomState(seed)
        step.generator = torch.Generator().manual_seed(seed)
    cloning._update_batch = lambda batch, n_sequences: step(batch)
    return step


def _can_run_natively(curiosity: Any, workload: Workload, plan: Plan) -> bool:
    """Return whether the plan is native, and curiosity's encoder has no images, entities or hypernetwork."""
    is_plain = isinstance(curiosity._network._state_encoder._body_endoder, LinearEncoder)
    return is_plain and not (workload.has_images or workload.has_entities) and isinstance(plan.engine, NativeEngine)


def driver_for(module: Any, workload: Workload, plan: Plan) -> Curiosity | _Lean:
    """Return native curiosity where it applies and passes its check, and else the module on PyTorch."""
    _move(module, plan.device)
    if isinstance(module, CuriosityRewardProvider) and _can_run_natively(module, workload, plan):
        try:
            with tensors_on(torch.device(plan.device)):
                return verified_curiosity(module, workload, plan)
        except Exception as error:  # whatever went wrong, the user's run goes on
            logger.warning(f"sacnb leaves {workload.name}'s curiosity to torch: {describe(error)}")
    return _Lean(module, workload, plan.device)


class Modules:
    """An optimizer's intrinsic reward and cloning modules. They are changed in place, so create one per optimizer."""

    def __init__(self, optimizer: Any, workload: Workload, plan: Plan, own_plans: Mapping[str, Plan]) -> None:
        """Run each reward module under its plan in `own_plans`, or else under `plan`."""
        self.optimizer = optimizer
        modules = intrinsic_modules(optimizer)
        try:
            self.intrinsic = {
                name: driver_for(module, workload, own_plans.get(name, plan)) for name, module in modules.items()
            }
        except Exception:  # the stock trainer takes over, on its own device
            for module in modules.values():
                _move(module, default_device())
            raise
        rnd = optimizer.reward_signals.get("rnd")
        self._evaluation_moves_normalizer = bool(rnd and rnd._training_network._encoder.normalize)
        self.cloning_step = optimizer.bc_module and _speed_up_cloning(optimizer.bc_module, workload)

    @property
    def can_clone_meanwhile(self) -> bool:
        """Whether cloning should run beside the reward modules: it is a graph, and its threads have cores."""
        return isinstance(self.cloning_step, GraphedStep) and physical_cores() >= 2 * torch.get_num_threads()

    def rewards(self, columns: Columns, parts: Sequence[slice] = ()) -> Columns:
        """Return each intrinsic reward column, scaled by its strength.

        RND's normalizer updates on every evaluation, so with normalization each slice in `parts` is evaluated
        separately.
        """
        batches = [columns]
        if parts and self._evaluation_moves_normalizer:
            batches = [{name: values[part] for name, values in columns.items()} for part in parts]
        return {
            f"rewards/{name}": driver.module.strength * np.concatenate([*map(driver.evaluate, batches)])
            for name, driver in self.intrinsic.items()
        }

    def update(self, columns: Columns) -> NamedFloats:
        return {name: value for driver in self.intrinsic.values() for name, value in driver.update(columns).items()}

    def clone(self) -> NamedFloats:
        """Run behavioural cloning on ML-Agents' actor, copy the weights to the learner, and return the statistics."""
        self.optimizer.policy.refresh_actor()
        statistics = self.optimizer.bc_module.update()
        self.optimizer.policy.adopt_actor()
        return statistics
