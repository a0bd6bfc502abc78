"""Reader for Unity's `.demo` recordings.

A file has a header, the behaviour's parameters, and then one protobuf message per step.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from mlagents_envs.base_env import ObservationType

from sacnb.core.aliases import Array, Columns, NamedValues, Shape
from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, prefix_errors, read_limited, user_path
from sacnb.unity.keys import behavior_name
from sacnb.unity.observations import ObservationReader

from .kinds import RECORDING, require_kind

MAX_MEGABYTES = 2048
MAX_ACTIONS = 100_000
UNFINISHED = "has no count of its steps, as after a crash of the Editor"
HEADER_BYTES = 33  # Unity reserves this much and writes the header last


@dataclass
class Recording:
    """The shapes and episodes of one or more `.demo` files. `records` counts the recorded steps."""

    behavior: str
    shapes: NamedValues  # observations, continuous, branches and goals, as arguments of Workload
    records: int
    reward_sum: float
    episodes: tuple[Columns, ...]
    notes: list[str]


def _message_at(content: bytes, position: int, kind: Any, complaint: str) -> tuple[Any, int]:
    """Return a length-prefixed message and the position after it; raise `complaint` if it cannot be decoded."""
    from google.protobuf.internal.decoder import _DecodeVarint32
    from google.protobuf.message import DecodeError

    try:
        size, start = _DecodeVarint32(content, position)
        if start + size <= len(content):
            return kind.FromString(content[start : start + size]), start + size
    except (DecodeError, IndexError, ValueError, TypeError, RecursionError):
        pass
    raise InputError(complaint)


def _read_messages(content: bytes) -> tuple[Any, list[Any], bool]:
    """Return (behaviour parameters, step records, whether Unity wrote the step count)."""
    from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
    from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
    from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

    foreign = "not a .demo recording, or cut short in its header"
    header, end = _message_at(content[:256], 0, DemonstrationMetaProto, foreign)
    if header.api_version not in (0, 1) or end > 2 * HEADER_BYTES:
        raise InputError(foreign)
    brain, position = _message_at(content, HEADER_BYTES, BrainParametersProto, foreign)
    is_finished = header.number_steps > 0
    records: list[Any] = []
    while len(records) < header.number_steps or not is_finished:  # a stray copy of the header follows the last step
        complaint = f"the recording is truncated or damaged at step {len(records) + 1} of {header.number_steps}"
        try:
            record, position = _message_at(content, position, AgentInfoActionPairProto, complaint)
            if not record.agent_info.observations:
                raise InputError(f"{complaint}: it has no observations")
        except InputError:
            if is_finished:
                raise
            break
        records.append(record)
    if not records:
        raise InputError("the recording has no steps")
    return brain, records, is_finished


def _action_sizes(brain: Any) -> tuple[int, Shape]:
    """Return (continuous size, discrete branch sizes), from the current or the deprecated fields."""
    continuous = brain.action_spec.num_continuous_actions
    branches = tuple(brain.action_spec.discrete_branch_sizes)
    if not continuous and not branches:
        old = tuple(brain.vector_action_size_deprecated)
        continuous, branches = (sum(old), ()) if brain.vector_action_space_type_deprecated == 1 else (0, old)
    if continuous < 0 or min(branches, default=1) < 1 or not 0 < continuous + sum(branches) <= MAX_ACTIONS:
        raise InputError(f"the recording has impossible actions: {continuous} continuous, branches {list(branches)}")
    return continuous, branches


def _read_action(record: Any, continuous: int, branches: Shape) -> dict[str, Array] | None:
    """Return a record's actions and action masks, or None if Unity recorded no action."""
    sent = record.action_info
    values = [*sent.continuous_actions, *sent.discrete_actions] or list(sent.vector_actions_deprecated)
    if not values:
        return None
    chosen = values[continuous:]
    if len(values) != continuous + len(branches) or not all(map(math.isfinite, values)):
        raise InputError(f"the action {values[:8]} does not fit {continuous} continuous and branches {list(branches)}")
    if not all(0 <= choice < size for choice, size in zip(chosen, branches, strict=True)):
        raise InputError(f"the discrete action {chosen} lies outside the branches {list(branches)}")
    blocked = (branches and list(record.agent_info.action_mask)) or [False] * sum(branches)
    if len(blocked) != sum(branches):
        raise InputError(f"an action mask has {len(blocked)} entries for {sum(branches)} choices")
    return {
        "continuous_actions": np.array(values[:continuous], np.float32),
        "discrete_actions": np.array(chosen, np.int64),
        "action_masks": 1 - np.array(blocked, np.float32),
    }


def _episode(observations: list[Array], actions: list[Any], records: list[Any], start: int, stop: int) -> Columns:
    """Return the transitions from records `start` to `stop - 1`. Each outcome comes from the following record."""
    outcomes = [record.agent_info for record in records[start + 1 : stop + 1]]
    interrupted = outcomes[-1].done and outcomes[-1].max_step_reached
    columns = {name: np.stack([action[name] for action in actions[start:stop]]) for name in actions[start]}
    for index, values in enumerate(observations):
        columns[f"obs/{index}"] = values[start:stop]
        following = values[start + 1 : stop + 1]
        # Like ML-Agents, bootstrap an interrupted episode from the observation before its final step.
        columns[f"next_obs/{index}"] = (
            np.concatenate([following[:-1], values[[stop - 1]]]) if interrupted else following
        )
    columns["reward"] = np.array([outcome.reward for outcome in outcomes], np.float32)
    columns["dones"] = np.array([outcome.done and not interrupted for outcome in outcomes], np.float32)
    return columns


def _read_file(path: Path, image_layout: str | None, spare_bytes: float) -> Recording:
    """Read one `.demo` file; raise if its arrays would need more than `spare_bytes`."""
    brain, records, is_finished = _read_messages(read_limited(path, MAX_MEGABYTES))
    continuous, branches = _action_sizes(brain)
    first = records[0].agent_info.observations
    readers = {index: ObservationReader(message, image_layout) for index, message in enumerate(first)}
    readers = {index: reader for index, reader in readers.items() if 0 not in reader.shape}
    sizes = tuple(reader.shape for reader in readers.values())
    needed = 4 * len(records) * (sum(branches) + sum(map(math.prod, sizes)))
    if needed > spare_bytes:
        raise InputError(f"its steps would take {needed / 2**30:,.1f} GB; the limit is half this machine's memory")
    observations = [np.empty((len(records), *shape), np.float32) for shape in sizes]
    actions = []
    for step, record in enumerate(records):
        agent = record.agent_info
        try:
            if len(agent.observations) != len(first):
                raise InputError("the number of observations changes")
            if not math.isfinite(agent.reward):
                raise InputError("the reward is NaN or infinite")
            for values, (index, reader) in zip(observations, readers.items(), strict=True):
                values[step] = reader.read(agent.observations[index])
            actions.append(None if agent.done else _read_action(record, continuous, branches))
        except InputError as error:
            raise InputError(f"at step {step + 1}, {error}") from None
    # An episode is a run of records that have an action and a successor.
    is_usable = [action is not None for action in actions[:-1]]
    edges = np.flatnonzero(np.diff([0, *is_usable, 0]))
    kinds = [first[index].observation_type for index in readers]
    shapes = {
        "observations": sizes,
        "continuous": continuous,
        "branches": branches,
        "goals": tuple(place for place, kind in enumerate(kinds) if kind == ObservationType.GOAL_SIGNAL.value),
    }
    return Recording(
        behavior_name(str(brain.brain_name)),
        shapes,
        len(records),
        sum(record.agent_info.reward for record in records),
        tuple(_episode(observations, actions, records, *span) for span in edges.reshape(-1, 2)),
        [] if is_finished else [f"{path.name} {UNFINISHED}: its first {len(records):,} steps are whole"],
    )


def read_demo(path: PathLike, image_layout: str | None = None) -> Recording:
    """Read one `.demo` file, or join all `.demo` files in a folder into one recording."""
    location = user_path(path)
    files = sorted(location.glob("[!.]*.demo")) if location.is_dir() else [location]  # macOS leaves ._ sidecars
    if not files:
        raise InputError(f"{path}: the folder holds no .demo file")
    memory = psutil.virtual_memory().total / 2
    with prefix_errors(files[0]):
        require_kind(files[0], RECORDING)
        joined = _read_file(files[0], image_layout, memory)
    for file in files[1:]:
        used = 4 * joined.records * sum(map(math.prod, joined.shapes["observations"]))
        with prefix_errors(file):
            part = _read_file(file, image_layout, memory - used)
            if part.shapes != joined.shapes:
                raise InputError(f"its observations or actions differ from those of {files[0].name}")
        joined.records += part.records
        joined.reward_sum += part.reward_sum
        joined.episodes += part.episodes
        joined.notes += part.notes
    return joined
