"""Optimizations that compute the same update with less work, including compact storage of images."""

from collections.abc import Iterable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from ..adam import no_fused_adam_on_cpu, one_kernel_adam, torch_foreach_adam
from ..batch import Batch
from ..layers import Swish
from ..networks import Networks, Passes
from ..plan import Plan
from ..storage import Sample, TensorReplay
from ..strategies import descend_in_order
from ..threads import run_on_threads
from ..workload import Array, Columns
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
    note = f"fused_adam cannot run here: {reason}." if reason else ""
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


@np.errstate(invalid="ignore")  # a value that no byte holds fails the comparison
def _compacted(image: Array) -> Array:
    """Return the image channels-last, as uint8 if that is lossless."""
    levels = np.rint(image * 255).astype(np.uint8)
    is_exact = np.array_equal(levels / np.float32(255), image)
    return np.dstack([*(levels if is_exact else image)])  # much faster than copying a transposed view


class CompactReplay(TensorReplay):
    """A replay buffer that stores images channels-last, each as uint8 if that is lossless.

    A batch's images may overwrite those of the previous batch, because large new arrays cause page faults.
    """

    is_channels_last = True

    @cached_property
    def floats(self) -> Columns:
        """The arrays that the last batch's images were expanded into."""
        return {}

    def _as_stored(self, frames: Array) -> Iterable[Array]:
        floats = super()._as_stored(frames)
        return map(_compacted, floats) if frames.ndim == 4 else floats

    def _stacked(self, frames: list[Array]) -> Array:
        if len({frame.dtype for frame in frames}) > 1:
            frames = [frame / np.float32(255) if frame.dtype == np.uint8 else frame for frame in frames]
        return super()._stacked(frames)

    def _expanded(self, name: str, stored: Array) -> Tensor:
        """Return stored images as a float tensor on the device, shaped (rows, channels, height, width)."""
        stored = stored.transpose(0, 3, 1, 2)
        if stored.dtype == np.uint8 and self.device == "cpu":
            is_reusable = name in self.floats and self.floats[name].shape == stored.shape
            stored = self.floats[name] = np.divide(stored, np.float32(255), self.floats[name] if is_reusable else None)
        images = torch.from_numpy(stored).to(self.device)
        return images.float().div_(255) if images.dtype == torch.uint8 else images

    def to_batch(self, sample: Sample) -> Batch:
        jobs = {name: partial(self._expanded, name, stored) for name, stored in sample.items() if stored.ndim == 4}
        images = run_on_threads(list(jobs.values())) if self.lanes > 1 else [job() for job in jobs.values()]
        return super().to_batch(sample | dict(zip(jobs, images, strict=True)))


@optimization(
    "Store images as bytes, channels-last.",
    family="Images",
    includes=tensor_replay,
    replaces="replay",
    unsuited=lambda workload, chosen: None if workload.has_images else "this workload has no images",
)
def compact_images(plan: Plan) -> Plan:
    return plan.replace(replay=CompactReplay)
