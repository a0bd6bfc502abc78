"""Optimizations that compute the same update with less work."""

from functools import partial

import torch
from torch import nn

from sacnb.core.adam import no_fused_adam_on_cpu, one_kernel_adam, torch_foreach_adam
from sacnb.core.image_replay import CompactReplay
from sacnb.core.layers import Swish
from sacnb.core.networks import Networks, Passes
from sacnb.core.plan import Plan, UpdateNote
from sacnb.core.storage import TensorReplay
from sacnb.core.strategies import descend_in_order

from .catalogue import optimization, unless
from .settings import on_gpu

FAMILY = "Less work"
no_target = unless(lambda work: work.has_target, "has no target network")


@optimization("Keep the replay buffer in arrays, not lists.", family=FAMILY, replaces="replay")
def tensor_replay(plan: Plan) -> Plan:
    return plan.replace(replay=TensorReplay)


def _nothing_to_copy(networks: Networks) -> None:
    pass


@optimization(
    "Normalize a batch once for all networks.", family=FAMILY, replaces=("shared_normalizer", "sync_normalizers")
)
def shared_normalizer(plan: Plan) -> Plan:
    return plan.replace(shared_normalizer=True, sync_normalizers=_nothing_to_copy)


def _fewest_passes(networks: Networks) -> Passes:
    return networks.fewest_passes()


@optimization(
    "Skip the forward work that is a repeat.",
    family=FAMILY,
    replaces="q_passes",
    idle=unless(lambda work: work.repeats_passes, "repeats no pass with these settings"),
)
def no_wasted_passes(plan: Plan) -> Plan:
    return plan.replace(q_passes=_fewest_passes)


@optimization(
    "Skip the gradients that are thrown away.",
    family=FAMILY,
    replaces="descend",
    idle=unless(lambda work: work.wastes_gradients, "throws no gradient away"),
)
def no_wasted_gradients(plan: Plan) -> Plan:
    return plan.replace(descend=partial(descend_in_order, only_trained=True))


def fuse_activations(network: nn.Module, swish: type = Swish) -> None:
    """Replace each `swish` with `nn.SiLU`, and make each leaky ReLU work in place."""
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, swish):
                setattr(module, name, nn.SiLU())
            elif isinstance(child, nn.LeakyReLU):
                child.inplace = True


@optimization("Swish as one operator; ReLUs in place.", family=FAMILY, uses="edits")
def fused_activations(plan: Plan) -> Plan:
    return plan.replace(edits=(*plan.edits, fuse_activations))


@optimization(
    "One kernel per Adam step.",
    family=FAMILY,
    replaces="adam",
    limitation=no_fused_adam_on_cpu,
    unsuited=lambda workload, chosen: None if on_gpu(chosen) else no_fused_adam_on_cpu(),
)
def fused_adam(plan: Plan) -> Plan:
    return plan.replace(adam=one_kernel_adam)


@optimization("Adam's operators on all parameters at once.", family=FAMILY, replaces="adam")
def foreach_adam(plan: Plan) -> Plan:
    reason = no_fused_adam_on_cpu()  # tells the user why a recipe picked foreach_adam
    note = UpdateNote(f"fused_adam cannot run here: {reason}.") if reason else ""
    return plan.replace(note, adam=torch_foreach_adam)


@optimization(
    "Blend the whole target network in one call.",
    family=FAMILY,
    replaces="soft_update",
    idle=no_target,
)
def batched_soft_update(plan: Plan) -> Plan:
    return plan.replace(soft_update=torch._foreach_lerp_)


@optimization(
    "Act without computing log-probabilities.",
    family=FAMILY,
    replaces="lean_acting",
    forbids={"wrap": "lean_acting does not call the wrapped policy"},
)
def lean_acting(plan: Plan) -> Plan:
    return plan.replace(lean_acting=True)


@optimization(
    "Store images as bytes, channels-last.",
    family="Images",
    includes=tensor_replay,
    replaces="replay",
    unsuited=lambda workload, chosen: None if workload.has_images else "this workload has no images",
)
def compact_images(plan: Plan) -> Plan:
    return plan.replace(replay=CompactReplay)
