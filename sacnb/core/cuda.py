"""The engine that captures the torch update as one CUDA graph and replays it, and a switch for TF32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .algorithm import LearnerState
from .batch import Batch
from .plan import Plan, Runner
from .torch_engine import TorchEngine, TorchRunner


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


WARM_UP_UPDATES = 3


class CapturedUpdate:
    """A CUDA graph for one batch size, and the fixed tensors that it reads and writes."""

    def __init__(self, runner: TorchRunner, batch: Batch, noise: Tensor) -> None:
        self.batch = batch.map(torch.clone)
        self.noise = noise.clone()
        self.rates = [torch.zeros((), device=noise.device) for _ in runner.state.rates]
        # Capture needs real warm-up updates, so the state is saved here and restored afterwards.
        state: list[Tensor] = [*runner.state.networks.parameters()]
        state += [tensor for group in runner.state.groups for tensor in group.steps + group.means + group.squares]
        saved = [tensor.detach().clone() for tensor in state]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_UPDATES):
                runner.run(self.batch, self.noise, self.rates)
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread that allocates on the GPU meanwhile would fail.
        with runner.clock.paused(), torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.statistics = runner.run(self.batch, self.noise, self.rates)
        for tensor, before in zip(state, saved, strict=True):
            tensor.detach().copy_(before)

    def __call__(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        given = batch.columns()
        for name, fixed in self.batch.columns().items():
            fixed.copy_(given[name])
        self.noise.copy_(noise)
        for fixed, rate in zip(self.rates, rates, strict=True):
            fixed.fill_(rate)
        self.graph.replay()
        return self.statistics.tolist()


class GraphRunner(TorchRunner):
    """A runner that captures one CUDA graph per batch size, on first use."""

    def __init__(self, state: LearnerState, plan: Plan) -> None:
        super().__init__(state, plan)
        self.captured: dict[int, CapturedUpdate] = {}  # by rows

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        if (rows := len(noise)) not in self.captured:
            with full_float32():  # capture fixes the precision, so the checked graph is also the one that trains
                self.captured[rows] = CapturedUpdate(self, batch, noise)
        with self.clock("fused update"):
            return self.captured[rows](batch, noise, rates)


class GraphEngine(TorchEngine):
    name = "cuda_graphs"

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return GraphRunner(state, plan)
