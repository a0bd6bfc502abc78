"""sacnb's loop, in the place of ML-Agents' environment manager.

The controller calls `_step`, which waits for Unity, then `_process_step_infos`, and then the trainers.
`fast` answers Unity as soon as it has the steps. `in_order` answers at the next `_step`, after the trainers.
"""

import time
from typing import Any

from mlagents.trainers.env_manager import EnvironmentStep, EnvManager
from mlagents.trainers.settings import RunOptions, TrainerSettings
from mlagents_envs.base_env import BehaviorSpec
from mlagents_envs.logging_util import get_logger
from mlagents_envs.timers import TimerNode, add_metadata, hierarchical_timer

from sacnb.link.player import LOST
from sacnb.link.players import by_behavior, by_player
from sacnb.plugin.active_run import ActiveRun
from sacnb.plugin.fleet import ArgumentsFor, Fleet
from sacnb.plugin.routes import Route, route_for
from sacnb.runs.timers import LOOP, LOST_PLAYER, PLAYERS, UNITY_STEP, WAITING

logger = get_logger(__name__)
MEANINGS = {
    "fast": "Unity gets its actions first, and the trainers work while Unity does",
    "in_order": "the trainers finish their work before Unity gets its actions",
}


def _without_threads(behaviors: list[TrainerSettings]) -> None:
    """A trainer's thread would change the weights while they act."""
    threaded = [each for each in behaviors if each.threaded]
    for each in threaded:
        each.threaded = False
    if threaded:
        logger.info("sacnb's trainers get no thread of their own in this loop. With `loop: stock` they keep it.")


def _add_time(timer_name: str, seconds: float) -> None:
    with hierarchical_timer(timer_name) as timer:
        timer.total += seconds


class SacnbEnvManager(EnvManager):
    first_step_infos: list[EnvironmentStep]

    def __init__(self, arguments_for: ArgumentsFor, options: RunOptions, count: int, run: ActiveRun) -> None:
        super().__init__()
        loop = run.record.loop
        logger.info(f"sacnb runs the loop {loop}: {MEANINGS[loop]}.")
        _without_threads(run.behaviors)
        self.fleet, self.answers_first = Fleet(arguments_for, options, count, run.host), loop == "fast"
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
        self._samplers, self._waiting_players, self._waiting_routes = config, [], {}
        for route in self._routes.values():
            route.forget_agents()
        return [EnvironmentStep(message, player, {}, {}) for player, message in self.fleet.reset(config).items()]

    def _step(self) -> list[EnvironmentStep]:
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
            steps, self.first_step_infos = self.first_step_infos, []
            return steps
        return [
            EnvironmentStep(message, player, {}, self.fleet.statistics[player].get_and_reset_stats())
            for player, message in messages.items()
        ]

    def _answer(self) -> None:
        decided = {name: route.decide() for name, route in self._waiting_routes.items()}
        self.fleet.players.answer(by_player(self._waiting_players, decided))

    def _begin(self) -> None:
        for route in self._waiting_routes.values():
            route.begin()

    def _process_step_infos(self, step_infos: list[EnvironmentStep]) -> int:
        messages = {step.worker_id: step.current_all_step_result for step in step_infos}
        self._waiting_players, self._waiting_routes = list(messages), {}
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
        unity = TimerNode()
        for player in [*self.fleet.replaced, *self.fleet.players.all]:
            unity.total += player.working_seconds
            unity.count += player.steps
        with hierarchical_timer("workers") as workers:
            workers.merge(unity, root_name=UNITY_STEP, is_parallel=True)
        self.fleet.close()
