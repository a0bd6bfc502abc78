"""Replay the whole update as one CUDA graph."""

import torch
from torch import Tensor

from sacnb.algorithms.sac.update import Update
from sacnb.core.batch import Batch
from sacnb.core.plan import Plan
from sacnb.learner import SAC
from sacnb.optimizations.base import optimization
from sacnb.optimizations.settings import no_gpu, on_gpu

WARM_UP_UPDATES = 3


class CapturedUpdate:
    """A graph for one batch size, and the fixed tensors that it reads and writes."""

    def __init__(self, update: Update, batch: Batch, noise: Tensor) -> None:
        self.batch, self.noise = batch.map(torch.clone), noise.clone()
        self.learning_rate = torch.zeros((), device=noise.device)
        # Capturing needs real updates first, and those must leave no mark.
        state: list[Tensor] = [*update.networks.parameters()]
        state += [tensor for group in update.groups for tensor in group.steps + group.means + group.squares]
        saved = [tensor.detach().clone() for tensor in state]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_UPDATES):
                update.run(self.batch, self.noise, self.learning_rate)
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        with update.clock.paused(), torch.cuda.graph(self.graph):
            self.statistics = update.run(self.batch, self.noise, self.learning_rate)
        for tensor, before in zip(state, saved, strict=True):
            tensor.detach().copy_(before)

    def __call__(self, batch: Batch, noise: Tensor, learning_rate: float) -> list[float]:
        given = batch.columns()
        for name, fixed in self.batch.columns().items():
            fixed.copy_(given[name])
        self.noise.copy_(noise)
        self.learning_rate.fill_(learning_rate)
        self.graph.replay()
        return self.statistics.tolist()


class GraphedUpdate(Update):
    def __init__(self, sac: SAC) -> None:
        super().__init__(sac)
        self.captured: dict[int, CapturedUpdate] = {}

    def one(self, batch: Batch, noise: Tensor, learning_rate: float) -> list[float]:
        if len(noise) not in self.captured:
            self.captured[len(noise)] = CapturedUpdate(self, batch, noise)
        with self.clock("fused update"):
            return self.captured[len(noise)](batch, noise, learning_rate)


@optimization(
    "Capture the update on a GPU, and replay it.",
    family="Fused",
    includes=("fused_adam",),
    conflicts={
        **dict.fromkeys(
            ["forward_threads", "backward_threads", "branch_threads", "fork"], "a capture follows one thread's stream"
        ),
        **dict.fromkeys(["jit_trace", "jit_script", "compile"], "their graphs may be rebuilt during a capture"),
    },
    unavailable=no_gpu,
    unsuited=lambda workload, chosen: None if on_gpu(chosen) else "it needs device=cuda",
)
def cuda_graphs(plan: Plan) -> Plan:
    return plan.replace(update=GraphedUpdate, note="One CUDA graph fuses every phase after conversion.")
