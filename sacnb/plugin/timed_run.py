"""A `mlagents-learn` run for a trial. It is timed in blocks, and ends without saving a model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mlagents.trainers import learn
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.ghost.trainer import GhostTrainer
from mlagents.trainers.trainer_controller import TrainerController

from sacnb.errors import InputError, SacnbError
from sacnb.plugin.manager import SacnbEnvManager
from sacnb.plugin.routes import ArrayRoute
from sacnb.plugin.trainer import LearnerTrainer
from sacnb.training.ledger import Ledger
from sacnb.training.meter import TimedLoop, measure

ADVANCE = TrainerController.advance


class _OverError(Exception):
    """The last block has been timed."""


def _ledger_of(trainer: Any) -> Ledger:
    def learn_from(trajectory: Any) -> None:
        trainer.trajectory_queues[0].put(trajectory)
        trainer.advance()

    ledger, process = Ledger(learn_from), trainer._process_trajectory
    trainer._process_trajectory = lambda given: ledger.record(partial(process, given), [given], len(given.steps))
    trainer._update_policy = partial(ledger.update, trainer._update_policy)
    return ledger


class _TimedRun(TimedLoop):
    def __init__(self, controller: Any, manager: Any, loop: str) -> None:
        super().__init__()
        self.controller, self.manager = controller, manager
        self._ledgers: dict[str, Ledger] = {}  # by behaviour and team
        self._by_trainer: dict[Any, Ledger] = {}
        self._steps: list[Any] = []
        if isinstance(manager, SacnbEnvManager):
            self.watch(manager.fleet.players)
        elif loop != "stock":
            raise SacnbError("the plugin left this run to ML-Agents' own loop; the log of a real run says why")
        process_steps = manager.process_steps

        def keep_and_process(steps: list[Any]) -> int:
            self._steps = steps
            return process_steps(steps)

        manager.process_steps = keep_and_process
        self._meet_behaviors()

    def _meet_behaviors(self) -> None:
        for name in self.controller.registered_behavior_ids - self._ledgers.keys():
            outer = self.controller.trainers[name.partition("?")[0]]
            trainer = outer.trainer if isinstance(outer, GhostTrainer) else outer
            if isinstance(trainer, LearnerTrainer) and trainer.learner is None:
                raise SacnbError(f"the plugin fell back to the stock update for {name}; the log of a real run says why")
            if trainer not in self._by_trainer:
                self._by_trainer[trainer] = _ledger_of(trainer)
                self.ledgers.append(self._by_trainer[trainer])
            self._ledgers[name] = self._by_trainer[trainer]

    def _is_learnt_from(self, name: str) -> bool:
        trainer = self.controller.trainers[name.partition("?")[0]]
        if not isinstance(trainer, GhostTrainer):
            return True
        return BehaviorIdentifiers.from_name_behavior_id(name).team_id == trainer.controller.get_learning_team

    def advance(self) -> int:
        for _ in range(ADVANCE(self.controller, self.manager)):
            self.controller.reset_env_if_ready(self.manager)
        self._meet_behaviors()
        steps = 0
        for step in self._steps:
            for name, (decisions, _) in step.current_all_step_result.items():
                steps += len(decisions)
                if self._is_learnt_from(name):
                    self._ledgers[name].steps += len(decisions)
        return steps

    def horizons(self) -> list[tuple[object, str]]:
        routes = getattr(self.manager, "_routes", {}).values()
        ours = [(route.collector, "horizon") for route in routes if isinstance(route, ArrayRoute)]
        return [*ours, *((each, "_max_trajectory_length") for each in self.manager.agent_managers.values())]


def learn_timed(words: Sequence[str], loop: str, seconds: float, tell: Callable[[Any], object]) -> None:
    """`words` follow `mlagents-learn`. It changes ML-Agents' controller for good, so it needs a process of its own."""

    def take_over(controller: Any, manager: Any) -> None:
        controller.train_model = False  # which only decides whether models are saved at the end
        measure(_TimedRun(controller, manager, loop), seconds, tell)
        raise _OverError

    TrainerController.advance = take_over
    try:
        with suppress(_OverError):
            learn.run_cli(learn.parse_command_line(list(words)))
    except SystemExit as error:
        raise InputError(f"mlagents-learn refused the run: {error}") from None
