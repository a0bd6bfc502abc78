"""The baseline's strategies: each does one part of the update the way ML-Agents does."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .clock import PhaseClock
from .layers import Tensors
from .networks import NamedTensors, Networks, Passes

BETA1 = 0.9
BETA2 = 0.999
ADAM_EPSILON = 1e-8
Rate = float | Tensor  # a scheduled value; a tensor where a CUDA graph has to follow it
AdamStep = Callable[[Rate], None]  # takes the learning rate


class Task(NamedTuple):
    """A forward pass that is independent of the others scheduled with it."""

    run: Callable[[], Any]
    needs_grad: bool

    def __call__(self) -> Any:
        with torch.set_grad_enabled(self.needs_grad):  # grad mode is per thread, so each task sets it
            return self.run()


def run_in_order(tasks: Sequence[Task]) -> list[Any]:
    return [task() for task in tasks]


def stock_passes(networks: Networks) -> Passes:
    return networks.stock_passes()


def stock_losses(compute: Callable[..., Any], **inputs: Any) -> Any:
    return compute(**inputs)


def leave_unwrapped(module: nn.Module, role: str, example: tuple) -> nn.Module:
    return module


def copy_normalizer(networks: Networks) -> None:
    """Copy the actor's normalizer statistics into every critic."""
    normalizer = networks.actor.body.normalizer
    for critic in networks.critics:
        for copy, source in zip(critic.body.normalizer.buffers(), normalizer.buffers(), strict=True):
            copy.copy_(source)


class Group:
    """The parameters and state of one Adam optimizer. Every strategy changes these tensors in place."""

    def __init__(self, name: str, parameters: Tensors) -> None:
        """Create a group whose Adam state is zero."""
        self.name = name
        self.parameters = list(parameters)
        self.steps = [torch.zeros((), device="cpu") for _ in parameters]
        self.means = list(map(torch.zeros_like, parameters))
        self.squares = list(map(torch.zeros_like, parameters))

    def part(self, chosen: Sequence[bool]) -> "Group":
        """Return a group of the chosen parameters, which shares their state with this one."""
        part = Group(self.name, [])
        for name in ("parameters", "steps", "means", "squares"):
            setattr(part, name, list(compress(getattr(self, name), chosen)))
        return part

    def slots(self) -> dict[Tensor, NamedTensors]:
        """Return each parameter's live Adam state, in the layout of `torch.optim.Adam`."""
        return {
            parameter: {"step": step, "exp_avg": mean, "exp_avg_sq": square}
            for parameter, step, mean, square in zip(self.parameters, self.steps, self.means, self.squares, strict=True)
        }


def torch_adam(group: Group, **options: Any) -> AdamStep:
    """Return a step function that runs `torch.optim.Adam` on the group's state tensors."""
    optimizer = torch.optim.Adam(group.parameters, **options)
    optimizer.state.update(group.slots())

    def take_step(learning_rate: Rate) -> None:
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()

    return take_step


class Objective(NamedTuple):
    """A loss, the parameters that it trains, and their Adam step at the current learning rate."""

    phase: str
    terms: Tensors  # one per network; their graphs share nothing
    parameters: Tensors
    step: Callable[[], None]

    @property
    def loss(self) -> Tensor:
        return sum(self.terms[1:], self.terms[0])

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def descend_in_order(objectives: Sequence[Objective], clock: PhaseClock, only_trained: bool = False) -> None:
    """Clear the gradients, backpropagate and step for each objective in turn.

    A loss may also write gradients into a later objective's parameters; clearing that objective drops them.
    With `only_trained`, those gradients are never computed.
    """
    for objective in objectives:
        with clock(objective.phase):
            objective.clear_gradients()
            objective.loss.backward(inputs=objective.parameters if only_trained else None)
            objective.step()


def blend_one_by_one(targets: Tensors, sources: Tensors, tau: float) -> None:
    """Move each target tensor towards its source by `tau`, one tensor at a time."""
    for target, source in zip(targets, sources, strict=True):
        target.mul_(1 - tau).add_(source, alpha=tau)
