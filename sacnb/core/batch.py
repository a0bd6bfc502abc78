"""One batch of transitions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sacnb.errors import InputError
from sacnb.workloads.workload import Shape, Workload

_PLAIN_FIELDS = ("continuous_actions", "discrete_actions", "action_masks", "dones", "masks", "log_probs", "advantages")
_MEMORY_FIELDS = ("memories", "critic_memories")
_BY_SIGNAL = ("rewards", "returns", "old_values")


def _with_common_shapes(workload: Workload, outcome: dict[str, Shape]) -> dict[str, Shape]:
    return {
        **{f"obs/{index}": shape for index, shape in enumerate(workload.observations)},
        "continuous_actions": (workload.continuous,),
        "discrete_actions": (len(workload.branches),),
        "action_masks": (sum(workload.branches),),
        **outcome,
        "masks": (),
        **{name: (workload.memory_size,) for name in _MEMORY_FIELDS if workload.memory_size},
    }


def transition_shapes(workload: Workload) -> dict[str, Shape]:
    """The columns that SAC and the reward modules learn from."""
    outcome = {f"next_obs/{index}": shape for index, shape in enumerate(workload.observations)}
    outcome |= {f"rewards/{signal.name}": () for signal in workload.reward_signals}
    return _with_common_shapes(workload, outcome | {"dones": ()})


def column_shapes(workload: Workload) -> dict[str, Shape]:
    """The shape of one row of each column."""
    if not workload.is_on_policy:
        return transition_shapes(workload)
    signals = [signal.name for signal in workload.reward_signals]
    outcome: dict[str, Shape] = {f"returns/{name}": () for name in signals}
    outcome |= {"log_probs": (workload.continuous + len(workload.branches),), "advantages": ()}
    if workload.value_clip:
        outcome |= {f"old_values/{name}": () for name in signals}
    return _with_common_shapes(workload, outcome)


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
    # SAC's:
    next_obs: list[Tensor] = field(default_factory=list)
    rewards: dict[str, Tensor] = field(default_factory=dict)  # already scaled by each signal's strength
    dones: Tensor | None = None
    # PPO's:
    log_probs: Tensor | None = None  # a column per continuous action, then one per branch
    advantages: Tensor | None = None  # already normalized
    returns: dict[str, Tensor] = field(default_factory=dict)
    old_values: dict[str, Tensor] = field(default_factory=dict)  # V when the rows were stored; only for value_clip

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> "Batch":
        """From arrays or tensors named 'obs/0', 'rewards/extrinsic', 'dones' and so on."""
        values: dict[str, Any] = {"obs": [], "next_obs": [], **{group: {} for group in _BY_SIGNAL}}
        for name, column in columns.items():
            tensor = column if isinstance(column, Tensor) else torch.from_numpy(column)
            group, _, member = name.partition("/")
            if group in _BY_SIGNAL:
                values[group][member] = tensor
            elif member:
                values[group].append(tensor)
            else:
                values[name] = tensor
        return cls(**values)

    def columns(self) -> dict[str, Tensor]:
        return {
            **{f"obs/{index}": tensor for index, tensor in enumerate(self.obs)},
            **{f"next_obs/{index}": tensor for index, tensor in enumerate(self.next_obs)},
            **{f"{group}/{name}": tensor for group in _BY_SIGNAL for name, tensor in getattr(self, group).items()},
            **{name: tensor for name in _PLAIN_FIELDS + _MEMORY_FIELDS if (tensor := getattr(self, name)) is not None},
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
        columns, shapes, rows = self.columns(), column_shapes(workload), len(self.masks)
        if not rows or rows % workload.steps_per_sequence:
            raise InputError(f"a batch of {rows} rows is not whole sequences of {workload.steps_per_sequence}")
        check_columns(columns, shapes, rows)
        chosen = self.discrete_actions.cpu()
        if workload.branches and ((chosen < 0) | (chosen >= torch.tensor(workload.branches, device="cpu"))).any():
            raise InputError(f"discrete_actions lie outside the branches {workload.branches}")
        types = {name: torch.int64 if name == "discrete_actions" else dtype for name in shapes}
        return Batch.from_columns({name: columns[name].detach().to(device, types[name]) for name in shapes})
