"""How a behaviour's steps reach its trainer: through sacnb's collector, or through ML-Agents' `AgentProcessor`."""

from collections.abc import Mapping

import numpy as np
from mlagents.trainers.action_info import ActionInfo
from mlagents.trainers.agent_processor import AgentManager
from mlagents_envs.base_env import ActionTuple

from sacnb.link.records import Steps
from sacnb.plugin.policy import SacnbPolicy
from sacnb.plugin.recording import Collected
from sacnb.training.team import Team


class StockRoute:
    """For a policy without a learner. It must see a step's endings before it decides, so it collects at once."""

    def __init__(self, manager: AgentManager) -> None:
        self.manager = manager
        self._decided: dict[int, ActionInfo] = {}  # by player

    def receive(self, by_player: Mapping[int, Steps]) -> None:
        self._steps = by_player
        for player, steps in by_player.items():
            self.manager.add_experiences(*steps, player, self._decided.pop(player, ActionInfo.empty()))

    def decide(self) -> dict[int, ActionTuple]:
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
    """It uses the manager's policy, queue and reporter, and reports what the manager would."""

    def __init__(self, manager: AgentManager) -> None:
        self.manager, self._reporter = manager, manager._stats_reporter
        self._team = Team(manager._max_trajectory_length, manager.policy.m_size)
        self.receive, self.collector = self._team.receive, self._team.collector
        self.forget_agents = self.collector.forget_agents

    def decide(self) -> dict[int, ActionTuple]:
        policy = self.manager.policy
        return self._team.decide(policy.learner, policy.decide)

    def finish(self) -> None:
        for trajectory, episode in self._team.finish():
            self.manager.trajectory_queue.put(Collected(trajectory, self.manager._behavior_id, episode))
            if episode:  # ML-Agents does not count an episode's last step
                self._reporter.add_stat("Environment/Episode Length", episode.steps - 1)

    def begin(self) -> None:
        if action := self._team.begin():
            for entropy in action.entropy.astype(np.float32):
                self._reporter.add_stat("Policy/Entropy", entropy)


Route = StockRoute | ArrayRoute


def route_for(manager: AgentManager, current: Route | None) -> Route:
    """The current one, unless the policy has gained or lost its learner."""
    has_learner = isinstance(manager.policy, SacnbPolicy) and manager.policy.find_learner()
    kind = ArrayRoute if has_learner else StockRoute
    return current if isinstance(current, kind) else kind(manager)
