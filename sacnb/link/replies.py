"""Actions as the bytes of a reply."""

from collections.abc import Iterable

import numpy as np
from mlagents_envs.base_env import ActionSpec, ActionTuple

from sacnb.link.wire import OK_HEADER, field, field_start

MOST_CHOICES = 128  # in a branch, so that a choice takes one byte and every record has the same size
OLD_ACTIONS, CONTINUOUS_ACTIONS, DISCRETE_ACTIONS = 1, 6, 7  # the first holds both kinds as floats, for older Unity


class ActionWriter:
    """It writes one behaviour's actions into ready-made records."""

    def __init__(self, name: str, spec: ActionSpec) -> None:
        self._name = field(1, name.encode())
        self.is_able = max(spec.discrete_branches, default=0) <= MOST_CHOICES
        continuous, discrete = spec.continuous_size, spec.discrete_size
        sizes = {
            OLD_ACTIONS: 4 * (continuous + discrete),
            CONTINUOUS_ACTIONS: 4 * continuous,
            DISCRETE_ACTIONS: discrete,
        }
        content, starts = b"", {}
        for number, size in sizes.items():
            if size:
                content += field(number, bytes(size))
            starts[number] = len(content) - size
        self._blank, inside = field(1, content), len(field_start(1, len(content)))
        parts = {
            "old_continuous": ("<f4", continuous, starts[OLD_ACTIONS]),
            "old_discrete": ("<f4", discrete, starts[OLD_ACTIONS] + 4 * continuous),
            "continuous": ("<f4", continuous, starts[CONTINUOUS_ACTIONS]),
            "discrete": ("u1", discrete, starts[DISCRETE_ACTIONS]),
        }
        self._layout = np.dtype(
            {
                "names": list(parts),
                "formats": [(kind, (count,)) for kind, count, _ in parts.values()],
                "offsets": [inside + start for _, _, start in parts.values()],
                "itemsize": len(self._blank),
            }
        )

    def write(self, actions: ActionTuple) -> bytes:
        """The behaviour's entry in a reply."""
        content = bytearray(self._blank * len(actions.continuous))
        records = np.frombuffer(content, self._layout)
        if actions.continuous.size:
            records["old_continuous"] = records["continuous"] = actions.continuous
        if actions.discrete.size:
            records["old_discrete"] = records["discrete"] = actions.discrete
        return field(1, self._name + field(2, bytes(content)))


def step_reply(entries: Iterable[bytes], side_channel: bytes) -> bytes:
    rl_input = b"".join(entries)
    if side_channel:
        rl_input += field(5, side_channel)
    return OK_HEADER + field(3, field(1, rl_input))
