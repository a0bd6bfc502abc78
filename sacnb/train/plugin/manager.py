"""Run sacnb's environment loop in place of ML-Agents' environment manager.

The controller calls `_step`, which waits for Unity, then `_process_step_infos`, and then the trainers. The `fast` loop
answers Unity as soon as it has the steps. `in_order` answers at the next `_step`, after the trainers.

A `Fleet` launches, resets and restarts the players. A route carries a behaviour's steps to its trainer, through
sacnb's collector or ML-Agents' `AgentProcessor`.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np
from mlagents.trainers.action_info import ActionInfo
from mlagents.trainers.agent_processor import AgentManager
from mlagents.trainers.env_manager import EnvironmentStep, EnvManager
from mlagents.trainers.settings import ParameterRandomizationSettings, RunOptions
from mlagents.trainers.training_analytics_side_channel import TrainingAnalyticsSideChannel
from mlagents_envs.base_env import BehaviorSpec
from mlagents_envs.exception import UnityCommunicatorStoppedException
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfig, EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from mlagents_envs.timers import TimerNode, add_metadata, hierarchical_timer

from sacnb.core import NamedValues

from ..collector import Actions, Team
from ..decoder import Steps
from ..player import LOST, Player
from ..players import Messages, Players, by_behavior, by_player, close_all, launch_all
from ..record import LOOP, LOST_PLAYER, PLAYERS, UNITY_STEP, WAITING
from .policy import SacnbPolicy
from .run import ActiveRun, logger
from .trainer import Collected

Samplers = NamedValues | None  # the environment parameters, by name
ArgumentsFor = Callable[[int, list], dict]  # (player, side channels) -> `UnityEnvironment` keywords
MEANINGS = {
    "fast": "Unity gets its actions first, and the trainers work while Unity does",
    "in_order": "the trainers finish their work before Unity gets its actions",
}


@dataclass(eq=False)
class Fleet:
    """A run's players, with the side channels and restart limits that ML-Agents gives them."""

    arguments_for: ArgumentsFor
    options: RunOptions
    count: int
    run: ActiveRun
    analytics: TrainingAnalyticsSideChannel | None = None

    def __post_init__(self) -> None:
        self.players = Players([])
        self.replaced: list[Player] = []
        self.statistics: dict[int, StatsSideChannel] = {}
        self._parameters: dict[int, EnvironmentParametersChannel] = {}
        self._restart_times: dict[int, list[float]] = defaultdict(list)
        self._given_up = Event()

    def _raise_if_given_up(self) -> None:
        if self._given_up.is_set():
            raise UnityCommunicatorStoppedException("The run has ended.")

    def _launch(self, number: int) -> Player:
        engine = EngineConfigurationChannel()
        settings = self.options.engine_settings
        engine.set_configuration(EngineConfig(*(getattr(settings, name) for name in EngineConfig._fields)))
        self._parameters[number] = EnvironmentParametersChannel()
        self.statistics[number] = StatsSideChannel()
        channels = [self._parameters[number], engine, self.statistics[number]]
        analytics = TrainingAnalyticsSideChannel()
        if number == 0:
            channels.append(analytics)
        keywords = self.arguments_for(number, channels)
        player = Player(self.run.host, self._raise_if_given_up, self.run.ask_for_play, **keywords)
        if number == 0 and player.academy_capabilities.trainingAnalytics:
            self.analytics = analytics
            analytics.environment_initialized(self.options)
        return player

    def _may_restart(self, number: int) -> bool:
        """Return whether a player is within both the lifetime limit and the rate limit on restarts."""
        settings = self.options.env_settings
        times = self._restart_times[number]
        recent = [when for when in times if when > time.monotonic() - settings.restarts_rate_limit_period_s]
        limits = (len(times), settings.max_lifetime_restarts), (len(recent), settings.restarts_rate_limit_n)
        return all(limit == -1 or count < limit for count, limit in limits)

    def _restart(self, number: int, lost: Player) -> None:
        assert lost.loss
        if not self._may_restart(number):
            logger.error(f"Worker {number} exceeded the allowed number of restarts.")
            raise lost.loss
        logger.warning(f"Restarting worker[{number}] after '{lost.loss}'")
        self._restart_times[number].append(time.monotonic())
        lost._close()
        self.players.put(number, self._launch(number))
        self.replaced.append(lost)

    def set_parameters(self, samplers: Samplers) -> None:
        self.samplers = samplers
        for channel in self._parameters.values():
            for name, sampler in (samplers or {}).items():
                if isinstance(sampler, ParameterRandomizationSettings):
                    sampler.apply(name, channel)

    def reset(self, samplers: Samplers) -> Messages:
        """Reset all players and return their first steps, launching any that are missing or lost.

        Steps in progress are dropped.
        """
        if not self.players.all:
            self.players = Players(launch_all(self._launch, self.count, self._given_up.set))
        for number, player in enumerate(self.players.all):
            if player.is_working and not player.loss:
                with suppress(*LOST):
                    player.listen()
            if player.loss:
                with hierarchical_timer(LOST_PLAYER):
                    self._restart(number, player)
        self.set_parameters(samplers)
        for player in self.players.all:
            player.ask_for_reset()
        return self.players.listen(range(self.count))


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
        self.receive = self._team.receive
        self.collector = self._team.collector
        self.forget_agents = self.collector.forget_agents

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


Route = StockRoute | ArrayRoute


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
        self.fleet = Fleet(arguments_for, options, count, run)
        self.answers_first = loop == "fast"
        self._routes: dict[str, Route] = {}
        self._waiting_players: list[int] = []
        self._waiting_routes: dict[str, Route] = {}
        add_metadata(LOOP, loop)
        add_metadata(PLAYERS, str(count))

    @property
    def training_behaviors(self) -> dict[str, BehaviorSpec]:
        return {name: spec for player in self.fleet.players.all for name, spec in player.behavior_specs.items()}

    def set_env_parameters(self, config: Samplers = None) -> None:
        self.fleet.set_parameters(config)

    def on_training_started(self, behavior_name: str, trainer_settings: Any) -> None:
        if self.fleet.analytics:
            self.fleet.analytics.training_started(behavior_name, trainer_settings)

    def _reset_env(self, config: Samplers = None) -> list[EnvironmentStep]:
        self._waiting_players = []
        self._waiting_routes = {}
        for route in self._routes.values():
            route.forget_agents()
        return [EnvironmentStep(message, player, {}, {}) for player, message in self.fleet.reset(config).items()]

    def _step(self) -> list[EnvironmentStep]:
        """Wait for the next steps from any player. If a player is lost, restart it and reset all players."""
        if self._waiting_players:  # under `in_order`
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
                self.reset(self.fleet.samplers)  # as in ML-Agents, all players start anew
            steps = self.first_step_infos  # returned now, so that the controller registers any new behaviour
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
        self._waiting_players = []

    def _begin(self) -> None:
        """Record the decisions that `_answer` made."""
        for route in self._waiting_routes.values():
            route.begin()

    def _route_for(self, name: str) -> Route:
        """Return a behaviour's route. It is replaced when the policy has gained or lost its learner."""
        manager = self.agent_managers[name]
        has_learner = isinstance(manager.policy, SacnbPolicy) and manager.policy.find_learner()
        kind = ArrayRoute if has_learner else StockRoute
        if not isinstance(self._routes.get(name), kind):
            self._routes[name] = kind(manager)
        return self._routes[name]

    def _process_step_infos(self, step_infos: list[EnvironmentStep]) -> int:
        messages = {step.worker_id: step.current_all_step_result for step in step_infos}
        self._waiting_players = list(messages)
        self._waiting_routes = {}
        for name, steps in by_behavior(messages).items():
            route = self._route_for(name)
            route.receive(steps)
            self._waiting_routes[name] = route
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
        close_all(self.fleet.players.all)
