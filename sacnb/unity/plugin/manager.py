"""Run sacnb's environment loop in place of ML-Agents' environment manager.

The controller calls `_step`, which waits for Unity, then `_process_step_infos`, and then the trainers.
"""

import time
from typing import Any

from mlagents.trainers.env_manager import EnvironmentStep, EnvManager
from mlagents.trainers.settings import RunOptions
from mlagents_envs.base_env import BehaviorSpec
from mlagents_envs.timers import TimerNode, add_metadata, hierarchical_timer

from ..player import LOST
from ..players import close_all
from ..record import LOOP, LOST_PLAYER, PLAYERS, UNITY_STEP, WAITING
from ..steps import StepLoop
from .fleet import ArgumentsFor, Fleet, Samplers
from .policy import SacnbPolicy
from .routes import ArrayRoute, StockRoute
from .run import ActiveRun, logger

MEANINGS = {
    "fast": "Unity gets its actions first, and the trainers work while Unity does",
    "in_order": "the trainers finish their work before Unity gets its actions",
}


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
        self.loop = StepLoop(self.fleet.players, self._route_for, answers_first=loop == "fast")
        self._routes: dict[str, StockRoute | ArrayRoute] = {}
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
        self.loop.drop_waiting()
        for route in self._routes.values():
            route.forget_agents()
        return [EnvironmentStep(message, player, {}, {}) for player, message in self.fleet.reset(config).items()]

    def _step(self) -> list[EnvironmentStep]:
        """Wait for the next steps from any player. If a player is lost, restart it and reset all players."""
        self.loop.answer_waiting()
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

    def _route_for(self, name: str) -> StockRoute | ArrayRoute:
        """Return a behaviour's route. It is replaced when the policy has gained or lost its learner."""
        manager = self.agent_managers[name]
        has_learner = isinstance(manager.policy, SacnbPolicy) and manager.policy.find_learner()
        kind = ArrayRoute if has_learner else StockRoute
        if not isinstance(self._routes.get(name), kind):
            self._routes[name] = kind(manager)
        return self._routes[name]

    def _process_step_infos(self, step_infos: list[EnvironmentStep]) -> int:
        self.loop.take({step.worker_id: step.current_all_step_result for step in step_infos})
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
