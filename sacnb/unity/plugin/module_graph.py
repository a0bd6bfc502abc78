"""Record one training step of ML-Agents' GAIL, RND or cloning as a graph, and check it against that step.

The graph comes from ML-Agents' own code, which runs once on fixed arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sacnb.core.adam import capturable_adam, one_kernel_adam
from sacnb.core.aliases import NamedFloats, NamedValues
from sacnb.core.check import TOLERANCES
from sacnb.core.errors import RefusedError
from sacnb.core.graph.convert import ToTorchScript
from sacnb.core.graph.record import record
from sacnb.core.graph.runner import play, undone
from sacnb.core.graph.simplify import simplify
from sacnb.core.strategies import Group

from .buffers import ArrayBuffer

CHECKED_STEPS = 3
TOLERANCE = 1e-3  # of the statistics

Step = Callable[..., NamedValues]  # it trains on one or more batches, and returns statistics
Batches = Sequence[ArrayBuffer]


class _Adam:
    """What ML-Agents' modules use of an optimizer, with a step that a graph can record."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.group = Group("module", [parameter for parameter in parameters if parameter.requires_grad])
        self.rate = torch.zeros(())
        self._step = capturable_adam(one_kernel_adam, "cpu", as_operators=False)(self.group)

    def zero_grad(self) -> None:
        for parameter in self.group.parameters:
            parameter.grad = None

    def step(self) -> None:
        self._step(self.rate)


class _Recordable(TorchFunctionMode):
    """The mode in which a graph can follow ML-Agents' code.

    A statistic stays a tensor, and `one_hot` does not look at its indices in Python. Random numbers become fixed
    tensors, which the functions in `draws` fill. A recording would take the result of `as_tensor` or `from_numpy` for a
    constant, so arrays come in through `from_dlpack`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Callable] = []

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function in (Tensor.item, Tensor.numpy) and args[0].numel() == 1 and args[0].dim() < 2:
            return args[0].detach()
        if function is torch.as_tensor and isinstance(args[0], np.ndarray):
            return torch.from_dlpack(args[0]).to(**kwargs or {"device": "cpu"})
        if function in (torch.rand, torch.randn_like):
            drawn = torch.from_dlpack(np.zeros(getattr(args[0], "shape", args[0]), np.float32))
            self.draws.append(drawn.uniform_ if function is torch.rand else drawn.normal_)
            return drawn
        if function is nn.functional.one_hot:
            indices, count = args
            return (indices.unsqueeze(-1) == torch.arange(count)).long()
        if function is Tensor.mul and isinstance(args[1], bool):  # TorchScript has no such product, and VAIL has
            return args[0] * int(args[1])
        return function(*args, **(kwargs or {}))


class InPlace:
    """A context that copies each tensor that the block has replaced into the original, which a graph can follow.

    ML-Agents replaces its normalizers' statistics, and VAIL's beta.
    """

    def __init__(self, networks: nn.Module) -> None:
        owners = networks.modules()
        self._buffers = [(owner, *named) for owner in owners for named in owner.named_buffers(recurse=False)]
        self._untrained = [(tensor, tensor.data) for tensor in networks.parameters() if not tensor.requires_grad]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        for owner, name, original in self._buffers:
            if getattr(owner, name) is not original:
                setattr(owner, name, original.copy_(getattr(owner, name)))
        for parameter, original in self._untrained:
            if parameter.data_ptr() != original.data_ptr():
                parameter.data = original.copy_(parameter.data)


def _fixed_copy(batch: ArrayBuffer) -> ArrayBuffer:
    """Return a copy of a batch, with floats for a recording's booleans, which `from_dlpack` may refuse."""
    kinds = {key: np.float32 if rows.dtype == bool else rows.dtype for key, rows in batch.items()}
    return ArrayBuffer({key: batch[key].astype(kind) for key, kind in kinds.items()})


class GraphedStep:
    """A module's training step as a traced graph, for batches of one size on the CPU.

    The graph has its own Adam. The module's optimizer only gives the learning rate.
    """

    generator: torch.Generator | None = None  # in place of torch's global one

    def __init__(self, module: Any, networks: nn.Module, step: Step, draw: Callable[[], Batches]) -> None:
        """Record `step`; raise if the graph then differs from it. `draw` gives new batches for these trial steps.

        The networks are left as they were.
        """
        self.module = module
        self.networks = networks
        self.adam = _Adam(module.optimizer.param_groups[0]["params"])
        self.fixed = list(map(_fixed_copy, draw()))
        with self._trial():
            self._capture(step)
        examples = [draw() for _ in range(CHECKED_STEPS)]
        expected_statistics, expected_moves = self._outcome(step, examples)
        statistics, moves = self._outcome(self, examples)
        is_near = (moves - expected_moves).norm() <= TOLERANCES["weights"] * expected_moves.norm()
        if not (is_near and np.allclose(statistics, expected_statistics, TOLERANCE)):
            raise RefusedError("its graph differs from the stock module")

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Undo the block's steps, with those of either Adam, and its random draws."""
        group = self.adam.group
        tensors = [*self.networks.state_dict().values(), *group.means, *group.squares, *group.steps]
        try:
            with undone(tensors), InPlace(self.networks), torch.random.fork_rng(devices=[]):
                yield
        finally:
            self.module.optimizer.state.clear()
            self.adam.zero_grad()

    def _capture(self, step: Step) -> None:
        mode = _Recordable()
        self.draws = mode.draws

        def recorded_step() -> Tensor:
            with InPlace(self.networks), mode:
                statistics = step(*self.fixed)
            self.names = list(statistics)
            return torch.stack([value.reshape(()) for value in statistics.values()])

        optimizer = self.module.optimizer
        self.module.optimizer = self.adam
        try:
            recording = simplify(record(recorded_step, {}))
        finally:
            self.module.optimizer = optimizer
        self.graph = ToTorchScript(traces=True)(recording)

    def _outcome(self, step: Step, examples: Sequence[Batches]) -> tuple[list[list[float]], Tensor]:
        """Return the statistics of trial steps, and how they moved the weights."""
        before = nn.utils.parameters_to_vector(self.adam.group.parameters)
        statistics = []
        with self._trial():
            for seed, batches in enumerate(examples):
                torch.default_generator.manual_seed(seed)
                statistics.append([float(value) for value in step(*batches).values()])
            return statistics, (nn.utils.parameters_to_vector(self.adam.group.parameters) - before).detach()

    def __call__(self, *batches: ArrayBuffer) -> NamedFloats:
        for fixed, batch in zip(self.fixed, batches, strict=True):
            for key in fixed.keys() & batch.keys():
                fixed[key][:] = batch[key]
        for draw in self.draws:
            draw(generator=self.generator)
        self.adam.rate.fill_(self.module.optimizer.param_groups[0]["lr"])
        return dict(zip(self.names, play(self.graph).tolist(), strict=True))
