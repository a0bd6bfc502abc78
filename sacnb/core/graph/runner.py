"""Runners that capture an update once for each batch size, and then replay it: as a torch graph, or on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..adam import capturable_adam
from ..algorithm import LearnerState
from ..aliases import Array, Columns, NamedValues
from ..batch import Batch
from ..layers import Tensors
from ..memory import large_blocks_off_the_heap
from ..plan import Plan, Statistics
from ..storage import Replay, RowReplay, TensorReplay, layout_in
from ..strategies import AdamStep, Group, Rate
from ..threads import use_threads
from ..torch_engine import TorchRunner, full_float32
from .convert import ToCompiled
from .record import record
from .simplify import simplify

WARM_UP_UPDATES = 3  # before a CUDA graph is captured

Run = Callable[[], object]


def _state_tensors(state: LearnerState) -> Tensors:
    moments = [tensor for group in state.groups for tensor in (*group.means, *group.squares, *group.steps)]
    return [tensor.detach() for tensor in (*state.networks.parameters(), *state.networks.buffers(), *moments)]


@contextmanager
def undone(tensors: Tensors) -> Iterator[None]:
    """Undo the updates that a capture has to make, also after an error or Ctrl-C."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)


def play(graph: Callable) -> Any:
    # The graph has its own backward passes, so autograd stays out. oneDNN's LSTM still asks for grad mode.
    with torch.inference_mode(), torch.enable_grad():
        return graph()


def _network_of(state: LearnerState) -> dict[Tensor, str]:
    """Return the name of each parameter's network. Parameters outside the networks share one name."""
    names: dict[Tensor, str] = dict.fromkeys(state.networks.parameters(), "coefficients")
    for name, network in state.networks.named_children():
        names |= dict.fromkeys(network.parameters(), name)
    return names


def _adam_by_network(adam: Callable[[Group], AdamStep], state: LearnerState, group: Group) -> AdamStep:
    """Return a step that calls `adam` once for each network of the group, so that the networks stay independent."""
    group.steps[:] = [step.to(group.parameters[0].device) for step in group.steps]
    names = _network_of(state)
    steps = [
        adam(group.part([names[parameter] == name for parameter in group.parameters]))
        for name in dict.fromkeys(names[parameter] for parameter in group.parameters)
    ]

    def take_steps(learning_rate: Rate) -> None:
        for step in steps:
            step(learning_rate)

    return take_steps


class _Captured:
    """The fixed tensors of one captured update, and the function that replays it on them."""

    replay: Run

    def __init__(self, batch: Batch, noise: Tensor, rates: Sequence[float], statistics: int) -> None:
        self.batch = batch
        self.columns = {name: column for name, column in batch.columns().items() if column.numel()}
        self.noise = noise
        self.rates = [noise.new_tensor(rate) for rate in rates]
        self.statistics = noise.new_zeros(statistics)
        self._rate_values = rates

    @cached_property
    def arrays(self) -> Columns:
        """The columns as arrays that share their memory. Only tensors on the CPU have those."""
        return {name: tensor.numpy() for name, tensor in self.columns.items()}

    def fill(self, batch: Batch, noise: Tensor) -> None:
        given = batch.columns()
        for name, fixed in self.columns.items():
            fixed.copy_(given[name])
        self.noise.copy_(noise)

    def update(self, rates: Sequence[float]) -> list[float]:
        """Replay the update on what the tensors hold, and return its statistics."""
        if rates != self._rate_values:
            for fixed, rate in zip(self.rates, rates, strict=True):
                fixed.fill_(rate)
            self._rate_values = rates
        self.replay()
        return self.statistics.tolist()


class GraphRunner(TorchRunner):
    """A runner that records the whole update, and runs what the plan's `capture` strategy makes of it."""

    def __init__(self, state: LearnerState, plan: Plan) -> None:
        if plan.capture:
            adam = capturable_adam(plan.adam, plan.device, as_operators=isinstance(plan.capture, ToCompiled))
            plan = plan.replace(adam=partial(_adam_by_network, adam, state))
        super().__init__(state, plan)
        self.captured: dict[int, _Captured] = {}  # by rows

    def _replay_of(self, update: Callable) -> Run:
        """Return a function that repeats what `update` does to its tensors."""
        if not self.plan.capture:
            return update
        with large_blocks_off_the_heap():
            update()  # whatever a strategy sets up in its first call must stay out of the graph
            self.state.networks.zero_grad()  # or the graph would add to these gradients for ever
            recording = simplify(record(update, _network_of(self.state)))
            graph = self.executor.wrapped["update"] = self.plan.capture(recording)
            play(graph)  # TorchScript profiles the first call, and torch.compile compiles in it
        return partial(play, graph)

    def _capture(self, example: Batch, noise: Tensor, rates: Sequence[float]) -> None:
        """Capture an update on copies of these tensors."""
        workload = self.state.workload
        # The layout is the buffer's, whichever batch happens to come first.
        batch = example.map(lambda column: column.clone(memory_format=layout_in(self.plan.replay, column)))
        fixed = _Captured(batch, noise.clone(), rates, len(workload.algorithm.statistics(workload)))

        def update() -> Tensor:
            return fixed.statistics.copy_(self.run(fixed.batch, fixed.noise, fixed.rates))

        # A capture fixes the precision, so the checked graph is also the one that trains.
        with undone(_state_tensors(self.state)), self.clock.recording(False), full_float32():
            fixed.replay = self._replay_of(update)
        self.captured[len(noise)] = fixed

    def stand_ins(self) -> NamedValues:
        if self.plan.capture and not self.captured:
            batch = self.executor.example()
            noise = batch.masks.new_zeros((len(batch.masks), self.state.noise_size))
            self._capture(batch, noise, list(self.state.rates.values()))
        return super().stand_ins()

    def one(self, batch: Batch, noise: Tensor, rates: Sequence[float]) -> list[float]:
        if len(noise) not in self.captured:
            self._capture(batch, noise, rates)
        captured = self.captured[len(noise)]
        with self.clock("conversion"):
            captured.fill(batch, noise)
        with self.clock("fused update"):
            return captured.update(rates)

    def learn_from(self, replay: Replay, starts: Array, noise: Array, updates: int) -> Statistics:
        """Gather a batch straight into the graph's tensors. On a small network that saves a sixth of the time."""
        captured = self.captured.get(len(noise) // updates)
        is_plain = self.plan.device == "cpu" and self.plan.dtype == torch.float32 and not replay.framed
        if not (captured and is_plain and (type(replay) is RowReplay or type(replay) is TensorReplay)):
            return super().learn_from(replay, starts, noise, updates)
        use_threads(self.plan.threads)
        rates = list(self.state.rates.values())
        results = []
        for own_starts, own_noise in zip(
            starts.reshape(updates, -1), noise.reshape(updates, *captured.noise.shape), strict=True
        ):
            with self.clock("sampling"):
                replay.read_into(own_starts, captured.arrays)
                captured.noise.numpy()[:] = own_noise
            with self.clock("fused update"):
                results.append(captured.update(rates))
        return results


class CudaGraphRunner(GraphRunner):
    """A runner that captures the update's GPU kernels as a CUDA graph."""

    def _replay_of(self, update: Callable) -> Run:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            update = super()._replay_of(update)
            for _ in range(WARM_UP_UPDATES):
                update()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread that allocates on the GPU meanwhile would fail.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            update()
        graph.update = update  # type: ignore[attr-defined]  # the kernels read its tensors by address
        return graph.replay
