"""Preallocated columns whose rows are used again.

Steps of many agents in, whole trajectories out, cut where ML-Agents cuts them.

The agents of one behaviour and team, in all players. They decide in one batch, and share a collector.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

from sacnb.core.learner import Action, Learner
from sacnb.core.recorder import Trajectory
from sacnb.core.rows import named_observations
from sacnb.core.workload import Columns, Workload

from .decoder import Steps

GROWTH = 1.25


class RowPool:
    """The first rows that it gets fix its columns."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        # a stack
        self._free = np.empty(0, np.int64)
        self._free_count = 0

    @property
    def capacity(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.columns.values())

    def _grow(self, missing: int) -> None:
        before = self.capacity
        after = int(GROWTH * (self.capacity + missing))
        for values in self.columns.values():  # in place, so that the system can move pages instead of copying
            values.resize((after, *values.shape[1:]), refcheck=False)
        self._free.resize(after, refcheck=False)
        self._release(np.arange(before, after))

    def _release(self, rows: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(rows)] = rows
        self._free_count += len(rows)

    def add(self, columns: Columns) -> np.ndarray:
        """It returns the numbers of the rows."""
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

    def take(self, rows: np.ndarray) -> Columns:
        """A copy of these rows, which are then free."""
        self._release(rows)
        return {name: values.take(rows, 0) for name, values in self.columns.items()}

    def shrink(self) -> np.ndarray:
        """Give up the free rows. It returns the new number of each row."""
        used = np.setdiff1d(np.arange(self.capacity), self._free[: self._free_count])
        moved_to = np.zeros(self.capacity, np.int64)
        moved_to[used] = np.arange(len(used))
        self.columns = {name: values.take(used, 0) for name, values in self.columns.items()}
        self._free = np.empty(len(used), np.int64)
        self._free_count = 0
        return moved_to


NOBODY = np.iinfo(np.int64).max  # the last id, so that a search never runs off the end
MOST_SPARE = 4  # times the rows that the living agents can need


class Episode(NamedTuple):
    steps: int
    total_reward: float  # with the group's
    ended_with_group: bool  # no other agent of its group plays on


class Collector:
    """`begin` takes a decision. `finish` takes the reward that follows it, whenever that agent is next heard of.

    Each step is a row in a pool, and names the agent's row before it.
    """

    def __init__(self, horizon: int, memory_size: int = 0) -> None:
        self.horizon = horizon
        self.steps = 0  # that were finished
        fields = [(name, np.int64) for name in ("id", "last_row", "rows", "episode_steps", "group")]
        self._agent_type = np.dtype([*fields, ("total_reward", np.float64), ("memory", np.float32, (memory_size,))])
        self.forget_agents()

    def forget_agents(self) -> None:
        """With their unfinished trajectories, as after a reset."""
        self._pool = RowPool()
        self._longest = 1
        self._keep(self._new_agents(np.array([NOBODY])))

    @property
    def nbytes(self) -> int:
        return self._pool.nbytes + self._agents.nbytes

    def _new_agents(self, ids: np.ndarray) -> np.ndarray:
        agents = np.zeros(len(ids), self._agent_type)
        agents["id"] = ids
        return agents

    def _keep(self, agents: np.ndarray) -> None:
        """They are sorted by id."""
        self._agents = agents
        self._ids = agents["id"].copy()

    def _find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each agent is, and whether it is there at all."""
        places = self._ids.searchsorted(ids)
        return places, self._ids[places] == ids

    def memories(self, ids: np.ndarray) -> np.ndarray:
        """What each agent's last decision left. A new agent has zeros."""
        places, known = self._find(ids)
        return np.where(known[:, None], self._agents["memory"][places], np.float32(0))

    def begin(self, ids: np.ndarray, columns: Columns, memories_after: np.ndarray) -> None:
        """The columns have a row for each agent: what it saw and what it did."""
        places, known = self._find(ids)
        if not known.all():
            agents = np.concatenate([self._agents, self._new_agents(np.unique(ids[~known]))])
            self._keep(agents[agents["id"].argsort(kind="stable")])
            places, _ = self._find(ids)
        agents = self._agents
        to_come = np.zeros(len(ids), np.float32)
        own = {"reward": to_come, "group_reward": to_come, "previous": agents["last_row"][places]}
        agents["last_row"][places] = self._pool.add(columns | own)
        agents["rows"][places] += 1
        agents["memory"][places] = memories_after
        if self._pool.capacity > MOST_SPARE * len(agents) * self._longest:
            self._shrink()

    def _shrink(self) -> None:
        moved_to = self._pool.shrink()
        for rows in (self._agents["last_row"], self._pool.columns["previous"]):
            rows[:] = moved_to[rows]

    def _reward(self, steps: DecisionSteps | TerminalSteps, chosen: np.ndarray, places: np.ndarray) -> None:
        agents = self._agents
        rows = self._agents["last_row"][places]
        self._pool.columns["reward"][rows] = reward = steps.reward[chosen]
        self._pool.columns["group_reward"][rows] = group_reward = steps.group_reward[chosen]
        agents["total_reward"][places] += reward + group_reward
        agents["episode_steps"][places] += 1
        agents["group"][places] = np.asarray(steps.group_id)[chosen]
        self._longest = max(self._longest, agents["rows"][places].max())
        self.steps += len(places)

    def _take_rows(self, places: np.ndarray) -> list[Columns]:
        """Each of these agents' rows, out of the pool."""
        lengths = self._agents["rows"][places]
        previous = self._pool.columns["previous"]
        backwards = [self._agents["last_row"][places]]
        for _ in range(lengths.max() - 1):
            backwards.append(previous[backwards[-1]])
        table = np.array(backwards[::-1]).T  # an agent's rows stand at the end of its line
        self._agents["rows"][places] = 0
        taken = [self._pool.take(line[-length:]) for line, length in zip(table, lengths, strict=True)]
        for columns in taken:
            del columns["previous"]
        return taken

    def _cut(self, steps: DecisionSteps | TerminalSteps, chosen: np.ndarray, places: np.ndarray) -> list[Trajectory]:
        ended = isinstance(steps, TerminalSteps)
        trajectories = []
        for row, columns in zip(chosen, self._take_rows(places), strict=True):
            final_obs = [values[row] for values in steps.obs]
            interrupted = ended and bool(steps.interrupted[row])
            trajectories.append(Trajectory(int(steps.agent_id[row]), columns, final_obs, ended, interrupted))
        return trajectories

    def finish(self, steps: DecisionSteps) -> list[Trajectory]:
        """For agents that play on. It returns the trajectories that have reached the horizon."""
        places, known = self._find(steps.agent_id)
        (chosen,) = known.nonzero()
        if not len(chosen):
            return []
        places = places[chosen]
        self._reward(steps, chosen, places)
        is_full = self._agents["rows"][places] >= self.horizon
        return self._cut(steps, chosen[is_full], places[is_full]) if is_full.any() else []

    def end(self, steps: TerminalSteps) -> list[tuple[Trajectory, Episode]]:
        """For agents whose episodes have ended. It comes before `finish`, since one may start again at once."""
        if not len(steps):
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
        plays_on = np.ones(len(self._agents), bool)
        plays_on[places] = False
        self._keep(self._agents[plays_on])
        with_group = [group == 0 or group not in self._agents["group"] for group in ended["group"]]
        episodes = map(Episode, ended["episode_steps"].tolist(), ended["total_reward"].tolist(), with_group)
        return list(zip(trajectories, episodes, strict=True))


Act = Callable[[list[np.ndarray], np.ndarray, np.ndarray], Action]  # observations, allowed choices, memories
IDS_PER_PLAYER = 2**32


def allowed_choices(workload: Workload, steps: DecisionSteps) -> np.ndarray:
    """Unity marks the choices that are blocked. A batch has a 1 for those that are allowed."""
    if workload.branches and steps.action_mask is not None:
        return 1 - np.concatenate(steps.action_mask, axis=1, dtype=np.float32)
    return np.ones((len(steps), sum(workload.branches)), np.float32)


def stores_log_probs(learner: Learner) -> bool:
    return "log_probs" in learner.replay.shapes


def _joined(by_player: Mapping[int, Any]) -> Any:
    """Several players' decisions or endings as one, with ids that no two players share."""
    present = {player: steps for player, steps in by_player.items() if len(steps)}
    if not present.keys() - {0}:
        return present[0] if present else next(iter(by_player.values()))
    parts = list(present.values())

    def column(name: str) -> np.ndarray:
        return np.concatenate([getattr(steps, name) for steps in parts])

    def columns(name: str) -> list[np.ndarray]:
        return [np.concatenate(own) for own in zip(*(getattr(steps, name) for steps in parts), strict=True)]

    offsets = np.repeat(np.array(list(present), np.int64) * IDS_PER_PLAYER, [len(steps) for steps in parts])
    ids = column("agent_id") + offsets
    groups = column("group_id")
    grouped = np.where(groups, groups + offsets, 0), column("group_reward")
    if isinstance(parts[0], TerminalSteps):
        return TerminalSteps(columns("obs"), column("reward"), column("interrupted"), ids, *grouped)
    masks = None if parts[0].action_mask is None else columns("action_mask")
    return DecisionSteps(columns("obs"), column("reward"), ids, masks, *grouped)


class Team:
    """After `receive` come `decide` and `finish`, in either order, and then `begin`."""

    def __init__(self, horizon: int, memory_size: int) -> None:
        self.collector = Collector(horizon, memory_size)
        self._decided: tuple[Learner, np.ndarray, np.ndarray, Action] | None = None

    def receive(self, by_player: Mapping[int, Steps]) -> None:
        self._deciding = {player: len(decisions) for player, (decisions, _) in by_player.items()}
        self.decisions = _joined({player: decisions for player, (decisions, _) in by_player.items()})
        self._endings = {player: terminals for player, (_, terminals) in by_player.items()}

    def _memories(self, size: int) -> np.ndarray:
        ids = self.decisions.agent_id
        if not size:
            return np.empty((len(ids), 0), np.float32)
        memories = self.collector.memories(ids)
        terminals = _joined(self._endings)
        if len(terminals):  # one that starts again under its old id
            memories[np.isin(ids, terminals.agent_id)] = 0
        return memories

    def decide(self, learner: Learner, act: Act) -> dict[int, ActionTuple]:
        """The actions for each player that asked for any."""
        if not len(self.decisions):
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
        """The trajectories that these steps complete, each with its episode if that has ended."""
        ended = self.collector.end(_joined(self._endings))
        return [*ended, *((trajectory, None) for trajectory in self.collector.finish(self.decisions))]

    def begin(self) -> Action | None:
        """Keep the decision, if there was one."""
        if self._decided is None:
            return None
        (learner, allowed, memories, action) = self._decided
        self._decided = None
        columns = named_observations(self.decisions.obs)
        columns |= {"action_masks": allowed, "memories": memories, "continuous_actions": action.sampled}
        if stores_log_probs(learner):
            columns["log_probs"] = action.log_probs
        columns = {name: np.asarray(values, np.float32) for name, values in columns.items()}
        columns["discrete_actions"] = action.discrete
        self.collector.begin(self.decisions.agent_id, columns, action.memories)
        return action
