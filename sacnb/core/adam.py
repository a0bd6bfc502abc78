"""Faster Adam steps. Two of them never read a value in Python, so that a graph can capture them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .layers import Tensors
from .strategies import ADAM_EPSILON, BETA1, BETA2, AdamStep, Group, torch_adam


def torch_foreach_adam(group: Group) -> AdamStep:
    return torch_adam(group, foreach=True)


def _with_gradients(group: Group) -> list[Tensors]:
    """Return the weights that have a gradient, and their gradients, means, squares and step counts."""
    used = group.part([weight.grad is not None for weight in group.parameters])
    gradients: Any = [weight.grad for weight in used.parameters]
    return [used.parameters, gradients, used.means, used.squares, used.steps]


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient with the weight's strides, since the fused kernel walks raw memory.

    `contiguous` would keep the stride of a dimension of size 1, which CUDA's kernel compares too in torch 2.2.
    """
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)


def one_kernel_adam(group: Group) -> AdamStep:
    """Return an Adam step that calls torch's fused kernel directly.

    `torch.optim.Adam(fused=True)` calls the same kernel, but takes seconds to import.
    """
    group.steps[:] = [step.to(group.parameters[0].device) for step in group.steps]

    @torch.no_grad()
    def take_step(learning_rate: Any) -> None:
        weights, gradients, means, squares, counts = _with_gradients(group)
        if not weights:
            return
        gradients = list(map(_laid_out_like, weights, gradients))
        torch._foreach_add_(counts, 1)
        torch._fused_adam_(
            weights, gradients, means, squares, [], counts,
            lr=learning_rate, beta1=BETA1, beta2=BETA2, eps=ADAM_EPSILON,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip

    return take_step


@cache
def no_fused_adam_on_cpu() -> str | None:
    """Return why this torch cannot run fused Adam on the CPU, or None if it can."""
    weight = torch.zeros(1, device="cpu")
    weight.grad = torch.ones_like(weight)
    try:
        one_kernel_adam(Group("probe", [weight]))(0.1)
    except (RuntimeError, AttributeError, TypeError):
        return f"torch {torch.__version__} has no fused Adam for the CPU (it came with 2.4); using foreach_adam"
    return None


def operator_adam(group: Group) -> AdamStep:
    """Return an Adam step in plain operators, with the step count and the learning rate as tensors."""

    @torch.no_grad()
    def take_step(learning_rate: Any) -> None:
        weights, gradients, means, squares, counts = _with_gradients(group)
        if not weights:
            return
        torch._foreach_add_(counts, 1)
        # Stacked, so that a compiler computes them once, and not again for each weight.
        factors = [-learning_rate / (1 - BETA1 ** counts[0]), (1 - BETA2 ** counts[0]).rsqrt()]
        step_size, correction = torch.stack(factors).unbind()
        torch._foreach_lerp_(means, gradients, 1 - BETA1)
        torch._foreach_mul_(squares, BETA2)
        for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):
            square.addcmul_(gradient, gradient, value=1 - BETA2)
            weight.addcdiv_(mean * step_size, square.sqrt().mul_(correction).add_(ADAM_EPSILON))

    return take_step


def capturable_adam(adam: Callable[[Group], AdamStep], device: str, as_operators: bool) -> Callable[[Group], AdamStep]:
    """Return the built-in Adam that suits a graph. A user's Adam stays as it is.

    `torch.optim.Adam` reads its step count in Python. `as_operators` is for a compiler that fuses operators itself.
    """
    if adam not in (torch_adam, torch_foreach_adam, one_kernel_adam):
        return adam
    has_kernel = device != "cpu" or not no_fused_adam_on_cpu()
    return one_kernel_adam if has_kernel and not as_operators and adam is not torch_foreach_adam else operator_adam
