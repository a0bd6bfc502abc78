"""ML-Agents' curiosity module, computed by the native engine. The module keeps its weights, so it is saved as ever."""

import copy
from typing import Any

import numpy as np
from torch import nn

from sacnb.core.plan import Plan
from sacnb.engines.native.curiosity import Model, NativeCuriosity
from sacnb.engines.native.flat import Normalizer
from sacnb.errors import RefusedError
from sacnb.plugin.buffers import to_buffer
from sacnb.workloads.transitions import synthetic_transitions
from sacnb.workloads.workload import Columns, Workload

TOLERANCE = 1e-3


def _linear_layers(*networks: nn.Module | None) -> list[nn.Linear]:
    return [layer for each in networks if each for layer in each.modules() if isinstance(layer, nn.Linear)]


def _statistics(normalizer: Any) -> Normalizer:
    """Curiosity never moves them, but they still clip."""
    names = ("running_mean", "running_variance", "normalization_steps") if normalizer else ()
    return tuple(getattr(normalizer, name).numpy().reshape(-1) for name in names)


class Curiosity:
    def __init__(self, module: Any, workload: Workload, plan: Plan) -> None:
        self.module, network = module, module._network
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

    def evaluate(self, columns: Columns) -> np.ndarray:
        return np.minimum(self.native.surprises(columns), 1 / self.module.strength) * self.module._has_updated_once

    def update(self, columns: Columns) -> dict[str, float]:
        self.module._has_updated_once = True
        forward, inverse = self.native.update(columns)
        return {"Losses/Curiosity Forward Loss": forward, "Losses/Curiosity Inverse Loss": inverse}


def verified_curiosity(module: Any, workload: Workload, plan: Plan) -> Curiosity:
    """Once copies of the module have learned alike in both ways."""
    theirs, ours = copy.deepcopy(module), Curiosity(copy.deepcopy(module), workload, plan)
    rows = synthetic_transitions(workload, workload.rows, np.random.default_rng(0))
    buffer = to_buffer(rows, workload)
    for _ in range(2):  # the second losses show the first step
        expected, actual = [*theirs.update(buffer).values()], [*ours.update(rows).values()]
        if not np.allclose(
            [*actual, ours.evaluate(rows).mean()], [*expected, theirs.evaluate(buffer).mean()], TOLERANCE
        ):
            raise RefusedError("its losses or rewards differ from the stock module's")
    return Curiosity(module, workload, plan)
