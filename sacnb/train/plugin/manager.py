"""Run sacnb's environment loop in place of ML-Agents' environment manager.

The controller calls `_step`, which waits for Unity, then `_process_step_infos`, and then the trainers. The `fast` loop
answers Unity as soon as it has the steps. `in_order` answers at the next `_step`, after the trainers.

A route carries a behaviour's steps to its trainer, through sacnb's collector or ML-Agents' `AgentProcessor`.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents.trainers.action_info import ActionInfo
from mlagents.trainers.agent_processor import AgentManager
from mlagents.trainers.env_manager import EnvironmentStep, EnvManager
from mlagents.trainers.settings import RunOptions, TrainerSettings
from mlagents_envs.base_env import ActionTuple, BehaviorSpec
from mlagents_envs.logging_util import get_logger
from mlagents_envs.timers import TimerNode, add_metadata, hierarchical_timer

from ..collector import Team
from ..decoder import Steps
from ..player import LOST
from ..players import by_behavior, by_player
from ..record import LOOP, LOST_PLAYER, PLAYERS, UNITY_STEP, WAITING
from .fleet import ArgumentsFor, Fleet
from .policy import SacnbPolicy
from .recording import Collected
from .run import ActiveRun


class StockRoute:
    """The route through ML-Agents' `AgentProcessor`, for a policy without a learner.

    The processor must see a step's terminal agents before the policy decides, so `receive` does all the collecting.
    """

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
    """The route through sacnb's collector. It uses the `AgentManager`'s policy and queue, and reports its stats."""

    def __init__(self, manager: AgentManager) -> None:
        self.manager = manager
        self._reporter = manager._stats_reporter
        self._team = Team(manager._max_trajectory_length, manager.policy.m_size)
        self.receive = self._team.receive
        self.collector = self._team.collector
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
    """Return the current route, or a new one if there is none or the policy has gained or lost its learner."""
    has_learner = isinstance(manager.policy, SacnbPolicy) and manager.policy.find_learner()
    kind = ArrayRoute if has_learner else StockRoute
    return current if isinstance(current, kind) else kind(manager)


logger = get_logger(__name__)
MEANINGS = {
    "fast": "Unity gets its actions first, and the trainers work while Unity does",
    "in_order": "the trainers finish their work before Unity gets its actions",
}


def _without_threads(behaviors: list[TrainerSettings]) -> None:
    """Turn off `threaded`, because a trainer's thread would change the weights while the policy acts."""
    threaded = [behavior for behavior in behaviors if behavior.threaded]
    for behavior in threaded:
        behavior.threaded = False
    if threaded:
        logger.info("sacnb's trainers get no thread of their own in this loop. With `loop: stock` they keep it.")


def _add_time(timer_name: str, seconds: float) -> None:
    with hierarchical_timer(timer_name) as timer:
        timer.total += seconds


class SacnbEnvManager(EnvManager):
    """An environment manager that talks to all players from the trainer's process, without worker processes."""

    first_step_infos: list[EnvironmentStep]

    def __init__(self, arguments_for: ArgumentsFor, options: RunOptions, count: int, run: ActiveRun) -> None:
        super().__init__()
        loop = run.record.loop
        logger.info(f"sacnb runs the loop {loop}: {MEANINGS[loop]}.")
        _without_threads(run.behaviors)
        self.fleet = Fleet(arguments_for, options, count, run.host)
        self.answers_first = loop == "fast"
        self._routes: dict[str, Route] = {}
        self._samplers: dict[str, Any] | None = None
        self._waiting_players: list[int] = []
        self._waiting_routes: dict[str, Route] = {}
        add_metadata(LOOP, loop)
        add_metadata(PLAYERS, str(count))

    @property
    def training_behaviors(self) -> dict[str, BehaviorSpec]:
        return {name: spec for player in self.fleet.players.all for name, spec in player.behavior_specs.items()}

    def set_env_parameters(self, config: dict[str, Any] | None = None) -> None:
        self._samplers = config
        self.fleet.set_parameters(config)

    def on_training_started(self, behavior_name: str, trainer_settings: Any) -> None:
        if self.fleet.analytics:
            self.fleet.analytics.training_started(behavior_name, trainer_settings)

    def _reset_env(self, config: dict[str, Any] | None = None) -> list[EnvironmentStep]:
        self._samplers = config
        self._waiting_players = []
        self._waiting_routes = {}
        for route in self._routes.values():
            route.forget_agents()
        return [EnvironmentStep(message, player, {}, {}) for player, message in self.fleet.reset(config).items()]

    def _step(self) -> list[EnvironmentStep]:
        """Wait for the next steps from any player. If a player is lost, restart it and reset all players."""
        if not self.answers_first:
            self._answer()
            self._begin()
        players = self.fleet.players
        start = time.perf_counter()
        try:
            calling = players.wait()
            waited = time.perf_counter() - start
            timer_name = LOST_PLAYER if players.all[0].is_paused else WAITING  # the Editor is the only player
            messages = players.listen(calling)
            _add_time(timer_name, waited)
        except LOST:
            _add_time(LOST_PLAYER, time.perf_counter() - start)
            with hierarchical_timer(LOST_PLAYER):
                self.reset(self._samplers)  # as in ML-Agents, all players start anew
            steps = self.first_step_infos
            self.first_step_infos = []
            return steps
        return [
            EnvironmentStep(message, player, {}, self.fleet.statistics[player].get_and_reset_stats())
            for player, message in messages.items()
        ]

    def _answer(self) -> None:
        """Decide for the waiting agents, and send the actions to their players."""
        decided = {name: route.decide() for name, route in self._waiting_routes.items()}
        self.fleet.players.answer(by_player(self._waiting_players, decided))

    def _begin(self) -> None:
        """Record the decisions that `_answer` made."""
        for route in self._waiting_routes.values():
            route.begin()

    def _process_step_infos(self, step_infos: list[EnvironmentStep]) -> int:
        messages = {step.worker_id: step.current_all_step_result for step in step_infos}
        self._waiting_players = list(messages)
        self._waiting_routes = {}
        for name, steps in by_behavior(messages).items():
            route = route_for(self.agent_managers[name], self._routes.get(name))
            self._routes[name] = self._waiting_routes[name] = route
            route.receive(steps)
        if self.answers_first:
            self._answer()
        for route in self._waiting_routes.values():
            route.finish()
        if self.answers_first:
            self._begin()
        for step in step_infos:
            for name in step.name_behavior_ids:
                self.agent_managers[name].record_environment_stats(step.environment_stats, step.worker_id)
        return len(step_infos)

    def close(self) -> None:
        """Add the players' step times to the timer tree, as ML-Agents' workers do, and close the players."""
        unity = TimerNode()
        for player in [*self.fleet.replaced, *self.fleet.players.all]:
            unity.total += player.working_seconds
            unity.count += player.steps
        with hierarchical_timer("workers") as workers:
            workers.merge(unity, root_name=UNITY_STEP, is_parallel=True)
        self.fleet.close()
