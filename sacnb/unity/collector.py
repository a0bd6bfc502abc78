"""Collect the steps of many agents into trajectories, cut where ML-Agents cuts them.

`RowPool` stores the steps, `Collector` tracks the agents, and `Team` batches the decisions of all players.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

from sacnb.core.aliases import Array, Columns
from sacnb.core.learner import Action, Learner
from sacnb.core.recorder import Trajectory
from sacnb.core.rows import named_observations
from sacnb.core.workload import Workload

from .decoder import Steps

Indices = Array  # integers: agent ids, places in the agent table, or rows
Actions = dict[int, ActionTuple]  # by player
Act = Callable[[list[Array], Array, Array], Action]  # observations, allowed choices, memories
GROWTH = 1.25  # the pool's capacity after it grows, as a multiple of the rows that it needs
NOBODY = np.iinfo(np.int64).max  # a sentinel id, so that `searchsorted` always returns a valid index
MAX_SPARE = 4  # the pool shrinks above this multiple of the rows that the active agents can need
IDS_PER_PLAYER = 2**32


class RowPool:
    """Preallocated columns whose rows are reused. The first rows added fix the names, shapes and dtypes."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self.capacity = 0
        # A stack of free row indices. Its first `_free_count` entries are valid.
        self._free = np.empty(0, np.int64)
        self._free_count = 0

    def _grow(self, missing: int) -> None:
        capacity = int(GROWTH * (self.capacity + missing))
        for values in [self._free, *self.columns.values()]:
            # In place, so that the system can move pages instead of copying them.
            values.resize((capacity, *values.shape[1:]), refcheck=False)
        self._release(np.arange(self.capacity, capacity))
        self.capacity = capacity

    def _release(self, rows: Indices) -> None:
        self._free[self._free_count : self._free_count + len(rows)] = rows
        self._free_count += len(rows)

    def add(self, columns: Columns) -> Indices:
        """Store the rows and return their indices."""
        if not self.columns:
            self.columns = {name: np.empty((0, *values.shape[1:]), values.dtype) for name, values in columns.items()}
        count = len(next(iter(columns.values())))
        if count > self._free_count:
            self._grow(count - self._free_count)
        self._free_count -= count
        rows = self._free[self._free_count : self._free_count + count].copy()
        for name, values in columns.items():
            if values.size:
                self.columns[name][rows] = values
        return rows

    def take(self, rows: Indices) -> Columns:
        """Return a copy of the rows, and free them."""
        self._release(rows)
        return {name: values.take(rows, 0) for name, values in self.columns.items()}

    def shrink(self) -> Indices:
        """Drop the free rows, and return an array that maps old row indices to new ones."""
        used = np.setdiff1d(np.arange(self.capacity), self._free[: self._free_count])
        moved_to = np.zeros(self.capacity, np.int64)
        moved_to[used] = np.arange(len(used))
        self.columns = {name: values.take(used, 0) for name, values in self.columns.items()}
        self.capacity = len(used)
        self._free = np.empty_like(used)
        self._free_count = 0
        return moved_to


class Episode(NamedTuple):
    """The summary of one agent's finished episode."""

    steps: int
    total_reward: float  # includes the group reward
    ended_with_group: bool  # no other agent of its group is still active


class Collector:
    """The unfinished trajectories of many agents.

    `begin` records a decision. `finish` or `end` adds its reward when the agent next reports. Each step is a row in a
    pool, and links to the agent's previous row.
    """

    def __init__(self, horizon: int, memory_size: int = 0) -> None:
        self.horizon = horizon
        self.steps = 0  # steps whose reward has arrived
        fields = [(name, np.int64) for name in ("id", "last_row", "rows", "episode_steps", "group")]
        self._agent_type = np.dtype([*fields, ("total_reward", np.float64), ("memory", np.float32, (memory_size,))])
        self.forget_agents()

    def forget_agents(self) -> None:
        """Drop all agents and their unfinished trajectories, as after a reset."""
        self._pool = RowPool()
        self._longest = 1
        self._keep(self._new_agents(np.array([NOBODY])))

    def _new_agents(self, ids: Indices) -> Array:
        agents = np.zeros(len(ids), self._agent_type)
        agents["id"] = ids
        return agents

    def _keep(self, agents: Array) -> None:
        """Replace the agent table. `agents` must be sorted by id."""
        self._agents = agents
        self._ids = agents["id"].copy()

    def _find(self, ids: Indices) -> tuple[Indices, Array]:
        """Return each id's index in the agent table, and a mask of the ids that are known."""
        places = self._ids.searchsorted(ids)
        return places, self._ids[places] == ids

    def memories(self, ids: Indices) -> Array:
        """Return each agent's LSTM memory after its last decision. A new agent gets zeros."""
        places, known = self._find(ids)
        return np.where(known[:, None], self._agents["memory"][places], np.float32(0))

    def begin(self, ids: Indices, columns: Columns, memories_after: Array) -> None:
        """Start a step for each agent. `columns` has one row per agent, with its observations and action."""
        places, known = self._find(ids)
        if not known.all():
            agents = np.concatenate([self._agents, self._new_agents(np.unique(ids[~known]))])
            self._keep(agents[agents["id"].argsort(kind="stable")])
            places, _ = self._find(ids)
        agents = self._agents
        pending_reward = np.zeros(len(ids), np.float32)
        bookkeeping = {"reward": pending_reward, "group_reward": pending_reward, "previous": agents["last_row"][places]}
        agents["last_row"][places] = self._pool.add(columns | bookkeeping)
        agents["rows"][places] += 1
        agents["memory"][places] = memories_after
        if self._pool.capacity > MAX_SPARE * len(agents) * self._longest:
            moved_to = self._pool.shrink()
            for rows in (agents["last_row"], self._pool.columns["previous"]):
                rows[:] = moved_to[rows]

    def _reward(self, steps: DecisionSteps | TerminalSteps, chosen: Indices, places: Indices) -> None:
        """Complete the last step of the agents at `places` with the rewards in the `chosen` rows of `steps`."""
        agents = self._agents
        rows = agents["last_row"][places]
        self._pool.columns["reward"][rows] = reward = steps.reward[chosen]
        self._pool.columns["group_reward"][rows] = group_reward = steps.group_reward[chosen]
        agents["total_reward"][places] += reward + group_reward
        agents["episode_steps"][places] += 1
        agents["group"][places] = np.asarray(steps.group_id)[chosen]
        self._longest = max(self._longest, agents["rows"][places].max())
        self.steps += len(places)

    def _cut(self, steps: DecisionSteps | TerminalSteps, chosen: Indices, places: Indices) -> list[Trajectory]:
        """Close the trajectories of the agents at `places`. The `chosen` rows give their final observations."""
        lengths = self._agents["rows"][places]
        self._agents["rows"][places] = 0
        previous = self._pool.columns["previous"]
        backwards = [self._agents["last_row"][places]]
        for _ in range(lengths.max() - 1):
            backwards.append(previous[backwards[-1]])
        table = np.array(backwards[::-1]).T  # one line of pool rows per agent, right-aligned
        ended = isinstance(steps, TerminalSteps)
        trajectories = []
        for row, line, length in zip(chosen, table, lengths, strict=True):
            columns = self._pool.take(line[-length:])
            del columns["previous"]
            final_obs = [values[row] for values in steps.obs]
            interrupted = ended and bool(steps.interrupted[row])
            trajectories.append(Trajectory(int(steps.agent_id[row]), columns, final_obs, ended, interrupted))
        return trajectories

    def finish(self, steps: DecisionSteps) -> list[Trajectory]:
        """Record the rewards of continuing agents, and return the trajectories that have reached the horizon."""
        places, known = self._find(steps.agent_id)
        (chosen,) = known.nonzero()
        if not len(chosen):
            return []
        places = places[chosen]
        self._reward(steps, chosen, places)
        is_full = self._agents["rows"][places] >= self.horizon
        return self._cut(steps, chosen[is_full], places[is_full]) if is_full.any() else []

    def end(self, steps: TerminalSteps) -> list[tuple[Trajectory, Episode]]:
        """Record the final rewards of ended episodes, and return each last trajectory with its episode.

        Call this before `finish`, because an agent may restart in the same step.
        """
        if not steps:
            return []
        # An agent can end twice in one step. As in ML-Agents, its last ending counts, in the place of its first.
        last_endings = {agent: row for row, agent in enumerate(steps.agent_id.tolist())}
        chosen = np.array(list(last_endings.values()))
        places, known = self._find(steps.agent_id[chosen])
        chosen = chosen[known]
        places = places[known]
        if not len(chosen):
            return []
        self._reward(steps, chosen, places)
        trajectories = self._cut(steps, chosen, places)
        ended = self._agents[places]
        self._keep(np.delete(self._agents, places))
        with_group = [group == 0 or group not in self._agents["group"] for group in ended["group"]]
        episodes = map(Episode, ended["episode_steps"].tolist(), ended["total_reward"].tolist(), with_group)
        return list(zip(trajectories, episodes, strict=True))


def allowed_choices(workload: Workload, steps: DecisionSteps) -> Array:
    """Return the action mask with 1 for each allowed choice. Unity's mask marks the blocked ones."""
    if workload.branches and steps.action_mask is not None:
        return 1 - np.concatenate(steps.action_mask, axis=1, dtype=np.float32)
    return np.ones((len(steps), sum(workload.branches)), np.float32)


def stores_log_probs(learner: Learner) -> bool:
    return "log_probs" in learner.replay.shapes


def _joined(by_player: Mapping[int, Any]) -> Any:
    """Concatenate several players' decision or terminal steps, offsetting agent and group ids to keep them unique."""
    present = {player: steps for player, steps in by_player.items() if steps}
    if not present.keys() - {0}:
        return present[0] if present else next(iter(by_player.values()))
    parts = list(present.values())

    def column(name: str) -> Array:
        return np.concatenate([getattr(steps, name) for steps in parts])

    def columns(name: str) -> list[Array]:
        return [np.concatenate(arrays) for arrays in zip(*(getattr(steps, name) for steps in parts), strict=True)]

    offsets = np.repeat(np.array(list(present), np.int64) * IDS_PER_PLAYER, [len(steps) for steps in parts])
    ids = column("agent_id") + offsets
    groups = column("group_id")
    grouped = np.where(groups, groups + offsets, 0), column("group_reward")
    if isinstance(parts[0], TerminalSteps):
        return TerminalSteps(columns("obs"), column("reward"), column("interrupted"), ids, *grouped)
    masks = None if parts[0].action_mask is None else columns("action_mask")
    return DecisionSteps(columns("obs"), column("reward"), ids, masks, *grouped)


class Team:
    """The agents of one behaviour and team across all players, which decide in one batch and share a collector.

    For each step, call `receive`, then `decide` and `finish` in either order, then `begin`.
    """

    def __init__(self, horizon: int, memory_size: int) -> None:
        self.collector = Collector(horizon, memory_size)
        self._decided: tuple[Learner, Array, Array, Action] | None = None

    def receive(self, by_player: Mapping[int, Steps]) -> None:
        self._deciding = {player: len(decisions) for player, (decisions, _) in by_player.items()}
        self.decisions = _joined({player: decisions for player, (decisions, _) in by_player.items()})
        self._endings = {player: terminals for player, (_, terminals) in by_player.items()}

    def _memories(self, size: int) -> Array:
        """Return the LSTM memories of the deciding agents."""
        ids = self.decisions.agent_id
        if not size:
            return np.empty((len(ids), 0), np.float32)
        memories = self.collector.memories(ids)
        terminals = _joined(self._endings)
        if terminals:  # an agent may restart under its old id
            memories[np.isin(ids, terminals.agent_id)] = 0
        return memories

    def decide(self, learner: Learner, act: Act) -> Actions:
        """Run the policy once, and return the actions for each player that requested any."""
        if not self.decisions:
            return {}
        allowed = allowed_choices(learner.workload, self.decisions)
        memories = self._memories(learner.workload.memory_size)
        action = act(self.decisions.obs, allowed, memories)
        self._decided = learner, allowed, memories, action
        answers = {}
        start = 0
        for player, count in self._deciding.items():
            if count:
                rows = slice(start, start + count)
                answers[player] = ActionTuple(action.continuous[rows], action.discrete[rows])
            start += count
        return answers

    def finish(self) -> list[tuple[Trajectory, Episode | None]]:
        """Return the trajectories that the received steps complete, each with its episode if that has ended."""
        ended = self.collector.end(_joined(self._endings))
        return [*ended, *((trajectory, None) for trajectory in self.collector.finish(self.decisions))]

    def begin(self) -> Action | None:
        """Record the pending decision in the collector and return its action, or None if there is none."""
        if self._decided is None:
            return None
        learner, allowed, memories, action = self._decided
        self._decided = None
        columns = named_observations(self.decisions.obs)
        columns |= {"action_masks": allowed, "memories": memories, "continuous_actions": action.sampled}
        if stores_log_probs(learner):
            columns["log_probs"] = action.log_probs
        columns = {name: np.asarray(values, np.float32) for name, values in columns.items()}
        columns["discrete_actions"] = action.discrete
        self.collector.begin(self.decisions.agent_id, columns, action.memories)
        return action
