"""The agents of one behaviour and team, in all players. They decide in one batch, and share a collector."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

from sacnb.core.action import Action
from sacnb.core.recorder import Trajectory
from sacnb.learner import Learner
from sacnb.link.records import Steps
from sacnb.training.collector import Collector, Episode
from sacnb.workloads.columns import named_observations
from sacnb.workloads.workload import Workload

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
    ids, groups = column("agent_id") + offsets, column("group_id")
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
        memories, terminals = self.collector.memories(ids), _joined(self._endings)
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
        answers, start = {}, 0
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
        (learner, allowed, memories, action), self._decided = self._decided, None
        columns = named_observations(self.decisions.obs)
        columns |= {"action_masks": allowed, "memories": memories, "continuous_actions": action.sampled}
        if stores_log_probs(learner):
            columns["log_probs"] = action.log_probs
        columns = {name: np.asarray(values, np.float32) for name, values in columns.items()}
        columns["discrete_actions"] = action.discrete
        self.collector.begin(self.decisions.agent_id, columns, action.memories)
        return action
