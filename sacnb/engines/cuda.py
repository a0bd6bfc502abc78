"""The engine that captures torch's update as one CUDA graph, and replays it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sacnb.core.batch import Batch
from sacnb.core.plan import Plan
from sacnb.core.runner import Runner
from sacnb.core.state import LearnerState
from sacnb.engines.torch import TorchEngine, TorchRunner

WARM_UP_UPDATES = 3


class CapturedUpdate:
    """A graph for one batch size, and the fixed tensors that it reads and writes."""

    def __init__(self, runner: TorchRunner, batch: Batch, noise: Tensor) -> None:
        self.batch, self.noise = batch.map(torch.clone), noise.clone()
        self.rates = [torch.zeros((), device=noise.device) for _ in runner.state.rates]
        # Capturing needs real updates first, and those must leave no mark.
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
        with runner.clock.paused(), torch.cuda.graph(self.graph):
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
    def __init__(self, state: LearnerState, plan: Plan) -> None:
        super().__init__(state, plan)
        self.captured: dict[tuple[int, bool, bool], CapturedUpdate] = {}

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        # A graph keeps the precision that it was captured with, and the check asks for another one.
        key = len(noise), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        if key not in self.captured:
            self.captured[key] = CapturedUpdate(self, batch, noise)
        with self.clock("fused update"):
            return self.captured[key](batch, noise, rates)


class GraphEngine(TorchEngine):
    name = "cuda_graphs"

    def start(self, state: LearnerState, plan: Plan) -> Runner:
        return GraphRunner(state, plan)
