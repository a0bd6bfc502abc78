"""The routes that carry a behaviour's steps to its trainer in `mlagents-learn`."""

from collections.abc import Mapping

import numpy as np
from mlagents.trainers.action_info import ActionInfo
from mlagents.trainers.agent_processor import AgentManager

from ..collector import Actions, Team
from ..decoder import Steps
from .recording import Collected


class StockRoute:
    """The route through ML-Agents' `AgentProcessor`, for a policy without a learner.

    The processor must see a step's terminal agents before the policy decides, so `receive` does all the collecting.
    """

    collector = None

    def __init__(self, manager: AgentManager) -> None:
        self.manager = manager
        self._decided: dict[int, ActionInfo] = {}  # by player

    def receive(self, by_player: Mapping[int, Steps]) -> None:
        self._steps = by_player
        for player, steps in by_player.items():
            self.manager.add_experiences(*steps, player, self._decided.pop(player, ActionInfo.empty()))

    def decide(self) -> Actions:
        for player, (decisions, _) in self._steps.items():
            self._decided[player] = self.manager.policy.get_action(decisions, player)
        return {player: self._decided[player].env_action for player in self._steps if self._decided[player].agent_ids}

    def finish(self) -> None:
        pass

    def begin(self) -> None:
        pass

    def forget_agents(self) -> None:
        self._decided.clear()


class ArrayRoute:
    """The route through sacnb's collector. It uses the `AgentManager`'s policy and queue, and reports its stats."""

    def __init__(self, manager: AgentManager) -> None:
        self.manager = manager
        self._add_stat = manager._stats_reporter.add_stat
        self._team = Team(manager._max_trajectory_length, manager.policy.m_size)
        self.collector = self._team.collector
        self.forget_agents = self.collector.forget_agents

    def receive(self, by_player: Mapping[int, Steps]) -> None:
        self._team.receive(by_player)

    def decide(self) -> Actions:
        policy = self.manager.policy
        return self._team.decide(policy.learner, policy.decide)

    def finish(self) -> None:
        for trajectory, episode in self._team.finish():
            self.manager.trajectory_queue.put(Collected(trajectory, self.manager._behavior_id, episode))
            if episode:  # ML-Agents does not count an episode's last step
                self._add_stat("Environment/Episode Length", episode.steps - 1)

    def begin(self) -> None:
        if action := self._team.begin():
            for entropy in action.entropy.astype(np.float32):
                self._add_stat("Policy/Entropy", entropy)
