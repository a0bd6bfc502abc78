"""A batch of steps as tensors, with shape checks and slicing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .aliases import NamedValues, Shapes
from .errors import InputError
from .layers import Tensors
from .networks import NamedTensors
from .rows import MEMORIES, column_shapes, observations_in
from .workload import Workload

_PLAIN_FIELDS = (
    "continuous_actions",
    "discrete_actions",
    "action_masks",
    "dones",
    "masks",
    "log_probs",
    "advantages",
    *MEMORIES,
)
_BY_SENSOR = ("obs", "next_obs")
_BY_SIGNAL = ("rewards", "returns")


def check_columns(columns: Mapping[str, Any], shapes: Shapes, rows: int) -> None:
    """Raise InputError if a column in `shapes` is missing or does not have the shape `(rows, *shape)`."""
    for name, shape in shapes.items():
        if name not in columns:
            raise InputError(f"{name} is missing")
        if tuple(columns[name].shape) != (rows, *shape):
            raise InputError(f"{name} has the shape {tuple(columns[name].shape)}; this workload needs {(rows, *shape)}")


def column_type(name: str, floats: torch.dtype) -> torch.dtype:
    """Return the dtype of a column: int64 for the discrete actions, else `floats`."""
    return torch.int64 if name == "discrete_actions" else floats


def masked_weights(masks: Tensor) -> Tensor:
    """Return each row's weight in a mean that skips padding."""
    real = (masks != 0).to(masks.dtype)
    return real / real.sum().clamp(min=1)


def equal_slices(rows: int, parts: int) -> list[slice]:
    """Split `rows` into at most `parts` nearly equal, non-empty slices."""
    parts = min(parts, rows)
    bounds = [rows * part // parts for part in range(parts + 1)]
    return list(map(slice, bounds, bounds[1:]))


@dataclass(kw_only=True)
class Batch:
    """The tensors that one update learns from, with one row per step.

    A recurrent batch consists of whole sequences, one after another. Each algorithm uses only those fields from
    `next_obs` onwards that its `Description.columns` names.

    Args:
        obs: One tensor per observation.
        continuous_actions: The actions as sampled, before any clipping for the environment.
        discrete_actions: The chosen index in each branch.
        action_masks: One column per discrete choice; 1 means allowed.
        masks: 0 for a padding row, else 1.
        memories: The actor's LSTM state, if there is an LSTM.
        critic_memories: The critic's LSTM state, if there is an LSTM.
        next_obs: The observations after the step.
        rewards: The rewards by signal name, already scaled by the signal's strength.
        dones: 1 where the step is terminal.
        log_probs: One column per continuous action, then one per branch.
        advantages: The advantages, already normalized.
        returns: The returns by signal name.
        others: Any further columns, by name.

    Example:
        learner = sacnb.build(sacnb.load_workload("3DBall"))
        batch = learner.sample()
        print(batch.obs[0].shape, learner.update(batch))
    """

    obs: Tensors
    continuous_actions: Tensor
    discrete_actions: Tensor
    action_masks: Tensor
    masks: Tensor
    memories: Tensor | None = None
    critic_memories: Tensor | None = None
    next_obs: Tensors = field(default_factory=list)
    rewards: NamedTensors = field(default_factory=dict)
    dones: Tensor | None = None
    log_probs: Tensor | None = None
    advantages: Tensor | None = None
    returns: NamedTensors = field(default_factory=dict)
    others: NamedTensors = field(default_factory=dict)

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> "Batch":
        """Build a batch from arrays or tensors named 'obs/0', 'rewards/extrinsic', 'dones' and so on."""
        tensors = {
            name: column if isinstance(column, Tensor) else torch.from_numpy(column) for name, column in columns.items()
        }
        values: NamedValues = {"rewards": {}, "returns": {}, "others": {}}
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

    def columns(self) -> NamedTensors:
        """Return the tensors by column name. This is the inverse of `from_columns`."""
        return {
            **{f"{group}/{index}": tensor for group in _BY_SENSOR for index, tensor in enumerate(getattr(self, group))},
            **{f"{group}/{name}": tensor for group in _BY_SIGNAL for name, tensor in getattr(self, group).items()},
            **{name: tensor for name in _PLAIN_FIELDS if (tensor := getattr(self, name)) is not None},
            **self.others,
        }

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch with `change` applied to every tensor."""
        return Batch.from_columns({name: change(tensor) for name, tensor in self.columns().items()})

    def part(self, rows: slice) -> "Batch":
        """Return a view of a slice of the rows."""
        return self.map(lambda column: column[rows])

    def first_memories(self, workload: Workload) -> tuple[Tensor, Tensor]:
        """Return the actor's and the critic's memories at the start of each sequence (width 0 without an LSTM)."""
        if self.memories is None or self.critic_memories is None:
            nothing = self.masks.new_empty((len(self.masks), 0))
            return nothing, nothing
        return self.memories[:: workload.sequence_length], self.critic_memories[:: workload.sequence_length]

    def checked(self, workload: Workload, device: str, dtype: torch.dtype) -> "Batch":
        """Return the workload's columns on `device` as `dtype`; raise InputError naming a field that does not fit."""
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
        if workload.branches and ((chosen < 0) | (chosen >= chosen.new_tensor(workload.branches))).any():
            raise InputError(f"discrete_actions lie outside the branches {workload.branches}")
        return Batch.from_columns(
            {name: columns[name].detach().to(device, column_type(name, dtype)) for name in shapes}
        )
