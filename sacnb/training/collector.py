"""Steps of many agents in, whole trajectories out, cut where ML-Agents cuts them."""

from typing import NamedTuple

import numpy as np
from mlagents_envs.base_env import DecisionSteps, TerminalSteps

from sacnb.core.recorder import Trajectory
from sacnb.training.pool import RowPool
from sacnb.workloads.workload import Columns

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
        self._pool, self._longest = RowPool(), 1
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
        self._agents, self._ids = agents, agents["id"].copy()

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
        agents, to_come = self._agents, np.zeros(len(ids), np.float32)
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
        agents, rows = self._agents, self._agents["last_row"][places]
        self._pool.columns["reward"][rows] = reward = steps.reward[chosen]
        self._pool.columns["group_reward"][rows] = group_reward = steps.group_reward[chosen]
        agents["total_reward"][places] += reward + group_reward
        agents["episode_steps"][places] += 1
        agents["group"][places] = np.asarray(steps.group_id)[chosen]
        self._longest = max(self._longest, agents["rows"][places].max())
        self.steps += len(places)

    def _take_rows(self, places: np.ndarray) -> list[Columns]:
        """Each of these agents' rows, out of the pool."""
        lengths, previous = self._agents["rows"][places], self._pool.columns["previous"]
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
        ended, trajectories = isinstance(steps, TerminalSteps), []
        for row, columns in zip(chosen, self._take_rows(places), strict=True):
            final_obs, interrupted = [values[row] for values in steps.obs], ended and bool(steps.interrupted[row])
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
        chosen, places = chosen[known], places[known]
        if not len(chosen):
            return []
        self._reward(steps, chosen, places)
        trajectories, ended = self._cut(steps, chosen, places), self._agents[places]
        plays_on = np.ones(len(self._agents), bool)
        plays_on[places] = False
        self._keep(self._agents[plays_on])
        with_group = [group == 0 or group not in self._agents["group"] for group in ended["group"]]
        episodes = map(Episode, ended["episode_steps"].tolist(), ended["total_reward"].tolist(), with_group)
        return list(zip(trajectories, episodes, strict=True))
