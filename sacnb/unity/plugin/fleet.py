"""Launch, reset and restart the players of a `mlagents-learn` run."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from threading import Event

import torch
from mlagents.trainers.settings import ParameterRandomizationSettings, RunOptions
from mlagents.trainers.training_analytics_side_channel import TrainingAnalyticsSideChannel
from mlagents_envs.exception import UnityCommunicatorStoppedException
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfig, EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.aliases import NamedValues
from sacnb.core.interrupts import interrupts_deferred

from ..player import LOST, Player
from ..players import Messages, Players, launch_all
from ..record import LOST_PLAYER
from .run import ActiveRun, logger

Samplers = NamedValues | None  # the environment parameters, by name
ArgumentsFor = Callable[[int, list], dict]  # (player, side channels) -> `UnityEnvironment` keywords


@interrupts_deferred()
def _import_for_adam() -> None:
    """Make the imports of ML-Agents' first optimizer, which take a second, while Unity is still starting."""
    torch.optim.Adam([torch.zeros(1, device="cpu")])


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
            self.players.extend(launch_all(self._launch, self.count, self._given_up.set, _import_for_adam))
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
