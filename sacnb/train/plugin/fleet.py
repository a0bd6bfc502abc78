"""Launch, reset and restart the players of a `mlagents-learn` run."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import Any

from mlagents.trainers.settings import ParameterRandomizationSettings, RunOptions
from mlagents.trainers.training_analytics_side_channel import TrainingAnalyticsSideChannel
from mlagents_envs.exception import UnityCommunicatorStoppedException
from mlagents_envs.logging_util import get_logger
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfig, EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from mlagents_envs.timers import hierarchical_timer

from ..player import LOST, Player
from ..players import Messages, Players, close_all, launch_all
from ..record import LOST_PLAYER

logger = get_logger(__name__)


ArgumentsFor = Callable[[int, list[Any]], dict[str, Any]]  # (player, side channels) -> `UnityEnvironment` keywords


class Fleet:
    """A run's players, with the side channels and restart limits that ML-Agents gives them."""

    def __init__(self, arguments_for: ArgumentsFor, options: RunOptions, count: int, host: str) -> None:
        self.options = options
        self.count = count
        self.players = Players([])
        self._arguments_for = arguments_for
        self._host = host
        self._given_up = Event()
        self._parameters: dict[int, EnvironmentParametersChannel] = {}
        self.statistics: dict[int, StatsSideChannel] = {}
        self.analytics: TrainingAnalyticsSideChannel | None = None
        self.replaced: list[Player] = []
        self._restart_times: dict[int, list[float]] = defaultdict(list)

    def _raise_if_given_up(self) -> None:
        if self._given_up.is_set():
            raise UnityCommunicatorStoppedException("The run has ended.")

    def _new_player(self, number: int, channels: list[Any]) -> Player:
        return Player(self._host, self._raise_if_given_up, **self._arguments_for(number, channels))

    def _launch(self, number: int) -> Player:
        engine = EngineConfigurationChannel()
        settings = self.options.engine_settings
        engine.set_configuration(EngineConfig(*(getattr(settings, name) for name in EngineConfig._fields)))
        self._parameters[number] = EnvironmentParametersChannel()
        self.statistics[number] = StatsSideChannel()
        channels = [self._parameters[number], engine, self.statistics[number]]
        if number:
            return self._new_player(number, channels)
        analytics = TrainingAnalyticsSideChannel()
        player = self._new_player(number, [*channels, analytics])
        if player.academy_capabilities.trainingAnalytics:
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

    def set_parameters(self, samplers: dict[str, Any] | None) -> None:
        for channel in self._parameters.values():
            for name, sampler in (samplers or {}).items():
                if isinstance(sampler, ParameterRandomizationSettings):
                    sampler.apply(name, channel)

    def reset(self, samplers: dict[str, Any] | None) -> Messages:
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

    def close(self) -> None:
        close_all(self.players.all)
