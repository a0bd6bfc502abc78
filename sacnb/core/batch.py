"""One batch of transitions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .errors import InputError
from .rows import MEMORIES, column_shapes, observations_in
from .workload import Shape, Workload

_PLAIN_FIELDS = (
    *("continuous_actions", "discrete_actions", "action_masks", "dones", "masks", "log_probs", "advantages"),
    *MEMORIES,
)
_BY_SENSOR = ("obs", "next_obs")
_BY_SIGNAL = ("rewards", "returns")


def check_columns(columns: Mapping[str, Any], shapes: Mapping[str, Shape], rows: int) -> None:
    for name, shape in shapes.items():
        if name not in columns:
            raise InputError(f"{name} is missing")
        if tuple(columns[name].shape) != (rows, *shape):
            raise InputError(f"{name} has the shape {tuple(columns[name].shape)}; this workload needs {(rows, *shape)}")


def masked_weights(masks: Tensor) -> Tensor:
    """What each row counts for in a mean that skips padding."""
    real = (masks != 0).to(masks.dtype)
    return real / real.sum().clamp(min=1)


def equal_slices(rows: int, parts: int) -> list[slice]:
    """At most `parts` nearly equal, non-empty slices."""
    parts = min(parts, rows)
    bounds = [rows * part // parts for part in range(parts + 1)]
    return list(map(slice, bounds, bounds[1:]))


@dataclass(kw_only=True)
class Batch:
    """One row per step; a recurrent batch is whole sequences, one after the other."""

    obs: list[Tensor]
    continuous_actions: Tensor  # as sampled
    discrete_actions: Tensor
    action_masks: Tensor  # 1 = allowed
    masks: Tensor  # 0 = padding
    memories: Tensor | None = None
    critic_memories: Tensor | None = None
    # Each algorithm has only those of the following that its description names.
    next_obs: list[Tensor] = field(default_factory=list)
    rewards: dict[str, Tensor] = field(default_factory=dict)  # already scaled by each signal's strength
    dones: Tensor | None = None
    log_probs: Tensor | None = None  # a column per continuous action, then one per branch
    advantages: Tensor | None = None  # already normalized
    returns: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, Tensor] = field(default_factory=dict)  # any further columns, by name

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> "Batch":
        """From arrays or tensors named 'obs/0', 'rewards/extrinsic', 'dones' and so on."""
        tensors = {
            name: column if isinstance(column, Tensor) else torch.from_numpy(column) for name, column in columns.items()
        }
        values: dict[str, Any] = {"rewards": {}, "returns": {}, "others": {}}
        for group in _BY_SENSOR:
            values[group] = observations_in(tensors, group)
        for name, tensor in tensors.items():
            group, _, member = name.partition("/")
            if name in _PLAIN_FIELDS:
                values[name] = tensor
            elif group in _BY_SIGNAL:
                values[group][member] = tensor
            elif group not in _BY_SENSOR:
                values["others"][name] = tensor
            elif member not in map(str, range(len(values[group]))):
                raise InputError(f"there is a column {name}, but no {group}/{len(values[group])}: number them from 0")
        return cls(**values)

    def columns(self) -> dict[str, Tensor]:
        return {
            **{f"{group}/{index}": own for group in _BY_SENSOR for index, own in enumerate(getattr(self, group))},
            **{f"{group}/{name}": own for group in _BY_SIGNAL for name, own in getattr(self, group).items()},
            **{name: tensor for name in _PLAIN_FIELDS if (tensor := getattr(self, name)) is not None},
            **self.others,
        }

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch.from_columns({name: change(tensor) for name, tensor in self.columns().items()})

    def part(self, rows: slice) -> "Batch":
        return self.map(lambda column: column[rows])

    def first_memories(self, workload: Workload) -> tuple[Tensor, Tensor]:
        """The actor's and the critic's at the start of each sequence; of width 0 without an LSTM."""
        if self.memories is None or self.critic_memories is None:
            nothing = self.masks.new_empty((len(self.masks), 0))
            return nothing, nothing
        return self.memories[:: workload.sequence_length], self.critic_memories[:: workload.sequence_length]

    def checked(self, workload: Workload, device: str, dtype: torch.dtype) -> "Batch":
        """This batch as the update needs it, or an error that names the field that does not fit."""
        columns = self.columns()
        shapes = column_shapes(workload)
        rows = len(self.masks)
        if not rows or rows % workload.steps_per_sequence:
            raise InputError(f"a batch of {rows} rows is not whole sequences of {workload.steps_per_sequence}")
        if len(self.obs) > len(workload.observations):
            raise InputError(
                f"the batch has {len(self.obs)} observations, and the workload {len(workload.observations)}"
            )
        check_columns(columns, shapes, rows)
        chosen = self.discrete_actions.cpu()
        if workload.branches and ((chosen < 0) | (chosen >= torch.tensor(workload.branches, device="cpu"))).any():
            raise InputError(f"discrete_actions lie outside the branches {workload.branches}")
        types = {name: torch.int64 if name == "discrete_actions" else dtype for name in shapes}
        return Batch.from_columns({name: columns[name].detach().to(device, types[name]) for name in shapes})
