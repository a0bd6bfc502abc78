"""The same update with less work around it."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sacnb.algorithms.sac.networks import Critic, Networks
from sacnb.core import strategies as steps
from sacnb.core.action import Acting
from sacnb.core.batch import Batch
from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan
from sacnb.core.storage import Replay
from sacnb.nets.layers import Swish
from sacnb.optimizations.base import optimization
from sacnb.workloads.workload import Columns, Workload

FAMILY = "Less work"


class TensorReplay(Replay):
    """One array per field, in host memory. The system commits its pages only as they are filled."""

    def __init__(self, workload: Workload, capacity: int, plan: Plan) -> None:
        super().__init__(workload, capacity, plan)
        self.fields = {name: self._allocate(name) for name in self.shapes}
        self._offsets = np.arange(self.length)

    def _allocate(self, name: str) -> np.ndarray:
        return np.empty((self.capacity, *self.shapes[name]), np.int64 if name == "discrete_actions" else np.float32)

    def _write(self, name: str, start: int, values: np.ndarray) -> None:
        self.fields[name][start : start + len(values)] = values

    def _read(self, starts: np.ndarray) -> Columns:
        rows = starts if self.length == 1 else (starts[:, None] + self._offsets).ravel()
        return {name: field.take(rows, axis=0) for name, field in self.fields.items()}

    def to_batch(self, sample: Mapping[str, Any]) -> Batch:
        if self.device != "cpu" or self.dtype != torch.float32:
            sample = {name: torch.as_tensor(rows).to(self.device, self._type_of(name)) for name, rows in sample.items()}
        return Batch.from_columns(sample)


@optimization("Keep the replay buffer in arrays, not lists.", family=FAMILY)
def tensor_replay(plan: Plan) -> Plan:
    return plan.replace(replay=TensorReplay)


def _nothing_to_copy(networks: Networks) -> None:
    pass


@optimization("Normalize a batch once for all networks.", family=FAMILY)
def shared_normalizer(plan: Plan) -> Plan:
    return plan.replace(shared_normalizer=True, sync_normalizers=_nothing_to_copy)


class OnlyQPass(nn.Module):
    """Without continuous actions, Q on the sampled and on the replayed action is one computation."""

    __constants__ = ["needs_grad"]

    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.critic, self.needs_grad = critic, True

    def forward(self, inputs: list[Tensor], sampled: Tensor, replayed: Tensor, memories: Tensor) -> list[Tensor]:
        values = self.critic(inputs, replayed, memories)[0]
        return [values.detach(), values]


class QEncoder(nn.Module):
    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.body = critic.body

    def forward(self, observations: list[Tensor]) -> Tensor:
        return self.body.encode(observations)


class EncodedQPass(steps.QPass):
    """A pass that starts from the features of Q encoder number `index`."""

    def __init__(self, original: Any, index: int) -> None:
        super().__init__(original.critic, original.on_sampled, original.needs_grad)
        self.index = index

    def forward(self, inputs: list[Tensor], sampled: Tensor, replayed: Tensor, memories: Tensor) -> list[Tensor]:
        if self.on_sampled:  # the policy learns through the actions alone
            return [self.critic.evaluate(inputs[self.index].detach(), sampled, memories)[0]]
        return [self.critic.evaluate(inputs[self.index], replayed, memories)[0]]


def _fewest_q_passes(networks: Networks, workload: Workload) -> steps.QPasses:
    if not workload.continuous:
        return steps.QPasses([OnlyQPass(networks.q1), OnlyQPass(networks.q2)])
    passes = [EncodedQPass(q, place // 2) for place, q in enumerate(steps.four_q_passes(networks, workload).passes)]
    return steps.QPasses(passes, [QEncoder(networks.q1), QEncoder(networks.q2)])


@optimization("Skip the Q work that is a repeat.", family=FAMILY)
def no_wasted_passes(plan: Plan) -> Plan:
    return plan.replace(q_passes=_fewest_q_passes)


def backward_into_own(objective: steps.Objective) -> None:
    """Gradients reach this objective's parameters and no others."""
    objective.clear_gradients()
    objective.loss.backward(inputs=objective.parameters)


def _descend_into_own(objectives: Sequence[steps.Objective], clock: PhaseClock) -> None:
    for objective in objectives:
        with clock(objective.phase):
            backward_into_own(objective)
            objective.step()


@optimization("Skip the gradients that are thrown away.", family=FAMILY)
def no_wasted_gradients(plan: Plan) -> Plan:
    return plan.replace(descend=_descend_into_own)


def _fuse_activations(networks: Networks) -> None:
    for module in list(networks.modules()):
        for name, child in module.named_children():
            if isinstance(child, Swish):
                setattr(module, name, nn.SiLU())
            elif isinstance(child, nn.LeakyReLU):
                child.inplace = True


@optimization("Swish as one operator; ReLUs in place.", family=FAMILY)
def fused_activations(plan: Plan) -> Plan:
    return plan.replace(edits=(*plan.edits, _fuse_activations))


def _fused_adam(group: steps.Group) -> steps.AdamStep:
    """torch.optim.Adam(fused=True) calls the same kernel, but importing its machinery takes seconds."""
    group.steps[:] = [step.to(group.parameters[0].device) for step in group.steps]

    @torch.no_grad()
    def take_step(learning_rate: Any) -> None:
        state = zip(group.parameters, group.means, group.squares, group.steps, strict=True)
        # The kernel walks raw memory, so a gradient must be laid out like its parameter.
        used = [(weight, weight.grad.contiguous(), *rest) for weight, *rest in state if weight.grad is not None]
        weights, gradients, means, squares, counts = map(list, zip(*used, strict=True))
        torch._foreach_add_(counts, 1)
        torch._fused_adam_(
            weights, gradients, means, squares, [], counts,
            lr=learning_rate, beta1=steps.BETA1, beta2=steps.BETA2, eps=steps.ADAM_EPSILON,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip

    return take_step


@cache
def _no_fused_adam_on_cpu() -> str | None:
    weight = torch.zeros(1, device="cpu")
    weight.grad = torch.ones_like(weight)
    try:
        _fused_adam(steps.Group.of("probe", [weight]))(0.1)
    except (RuntimeError, AttributeError, TypeError):
        return f"torch {torch.__version__} has no fused Adam for the CPU (it came with 2.4); use foreach_adam"
    return None


@optimization(
    "One kernel per Adam step.",
    family=FAMILY,
    conflicts={"foreach_adam": "both replace Adam"},
    limitation=_no_fused_adam_on_cpu,
    unsuited=lambda workload, chosen: None if chosen.get("device") == "cuda" else _no_fused_adam_on_cpu(),
)
def fused_adam(plan: Plan) -> Plan:
    return plan.replace(adam=_fused_adam)


@optimization("Adam's operators on all parameters at once.", family=FAMILY)
def foreach_adam(plan: Plan) -> Plan:
    return plan.replace(adam=partial(steps.torch_adam, foreach=True))


def _blend_all_at_once(targets: list[Tensor], sources: list[Tensor], tau: float) -> None:
    torch._foreach_lerp_(targets, sources, tau)


@optimization("Blend the whole target network in one call.", family=FAMILY)
def batched_soft_update(plan: Plan) -> Plan:
    return plan.replace(soft_update=_blend_all_at_once)


class LeanActing(Acting):
    def evaluate(self, obs: list[Tensor], action_masks: Tensor, memories: Tensor, noise: Tensor) -> Sequence[Tensor]:
        actor: Any = self.networks.actor
        with torch.inference_mode():
            hidden, memories = actor.body(actor.body.encode(obs), noise, memories)
            actions, sigma, probabilities = noise, noise, action_masks
            for gaussian in actor.continuous:
                mean, sigma = gaussian.distribution(hidden)
                actions = torch.addcmul(mean, noise, sigma).tanh()
            for categorical in actor.discrete:
                probabilities = categorical.probabilities(hidden, action_masks)
        return actions, memories, sigma, probabilities


@optimization(
    "Act without computing log-probabilities.",
    family=FAMILY,
    conflicts=dict.fromkeys(["jit_trace", "jit_script", "compile"], "lean_acting does not call the wrapped policy"),
)
def lean_acting(plan: Plan) -> Plan:
    return plan.replace(acting=LeanActing)
