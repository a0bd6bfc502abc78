"""Run `mlagents-learn` for a trial: time it in blocks, and end it without saving a model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mlagents.trainers import learn
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.ghost.trainer import GhostTrainer
from mlagents_envs.timers import get_timer_root

from sacnb.core.errors import InputError, SacnbError
from sacnb.unity.players import Messages
from sacnb.unity.plugin import hooks
from sacnb.unity.plugin.manager import SacnbEnvManager
from sacnb.unity.plugin.trainer import LearnerTrainer
from sacnb.unity.record import UNITY_STEP

from ..readers.timers import ADVANCE, ENV_STEP, EXCHANGE, LEARNING, WORKER, WORKERS
from ..timing.worker_main import tell
from .adapter import TrainerLoop
from .games import BuildGame
from .meter import Ledger, measure
from .outcome import Note


class _OverError(Exception):
    """The signal that ends `mlagents-learn` after the last block."""


def _learn_from(trainer: Any, trajectory: Any) -> None:
    """Give an ML-Agents trainer a trajectory, and let it make the updates that are then due."""
    trainer.trajectory_queues[0].put(trajectory)
    trainer.advance()


class _TimedRun(TrainerLoop):
    """An observer for `hooks.observe` that lets the meter drive ML-Agents' training loop."""

    def __init__(self, rows: Sequence[str], seconds: float, is_editor: bool) -> None:
        super().__init__(rows, is_editor)
        self.seconds = seconds
        self._ledgers: dict[str, Ledger] = {}  # by behaviour and team
        self._by_trainer: dict[Any, Ledger] = {}
        self._steps: list[Any] = []

    def on_advance(self, advance: Callable[..., int], controller: Any, manager: Any) -> None:
        """Take the run over at its first step, and end it after the last block."""
        self._advance = partial(advance, controller, manager)
        self.controller = controller
        self.manager = manager
        controller.train_model = False  # this only turns off saving the models
        if isinstance(manager, SacnbEnvManager):
            self.drive(manager.loop)
        elif self.row != "stock":
            raise SacnbError("the plugin left this run to ML-Agents' own loop; the log of a real run says why")
        self._meet_behaviors()
        measure(self, self.seconds, tell)
        raise _OverError

    def on_steps(self, process: Callable[..., int], manager: Any, steps: list[Any]) -> int:
        self._steps = steps
        return process(manager, steps)

    def on_trajectory(self, process: Callable[..., None], trainer: Any, trajectory: Any) -> None:
        self._ledger_of(trainer).record(partial(process, trainer, trajectory), [trajectory], len(trajectory.steps))

    def on_update(self, update: Callable[..., bool], trainer: Any) -> bool:
        return self._ledger_of(trainer).update(partial(update, trainer))

    def _ledger_of(self, trainer: Any) -> Ledger:
        if trainer not in self._by_trainer:
            self._by_trainer[trainer] = Ledger(partial(_learn_from, trainer))
            self.ledgers.append(self._by_trainer[trainer])
        return self._by_trainer[trainer]

    def _meet_behaviors(self) -> None:
        """Assign a ledger to each new behaviour; raise if the plugin fell back to the stock update."""
        for name in self.controller.registered_behavior_ids - self._ledgers.keys():
            outer = self.controller.trainers[name.partition("?")[0]]
            trainer = outer.trainer if isinstance(outer, GhostTrainer) else outer
            if isinstance(trainer, LearnerTrainer) and trainer.learner is None:
                record = trainer.record
                if record.fell_back:
                    raise SacnbError(f"the plugin fell back to the stock update for {name}: {record.reason}")
                tell(Note(f"{trainer.brain_name} kept ML-Agents' update in every row, because {record.reason}."))
            self._ledgers[name] = self._ledger_of(trainer)

    def ledger_for(self, name: str) -> Ledger | None:
        trainer = self.controller.trainers[name.partition("?")[0]]
        if isinstance(trainer, GhostTrainer):  # in self-play, only one team learns
            team = BehaviorIdentifiers.from_name_behavior_id(name).team_id
            if team != trainer.controller.get_learning_team:
                return None
        return self._ledgers[name]

    def learning_turn(self) -> Messages:
        for _ in range(self._advance()):
            self.controller.reset_env_if_ready(self.manager)
        self._meet_behaviors()
        return {step.worker_id: step.current_all_step_result for step in self._steps}

    def unity_clock(self) -> tuple[float, int]:
        timer = get_timer_root()
        for name in (LEARNING, ADVANCE, ENV_STEP, WORKERS, WORKER, UNITY_STEP, EXCHANGE):
            timer = timer.get_child(name)  # under sacnb's loop it stays empty
        return timer.total, timer.count

    def horizons(self) -> list[tuple[object, str]]:
        stock = [(manager, "_max_trajectory_length") for manager in self.manager.agent_managers.values()]
        return super().horizons() + stock


def learn_timed(words: Sequence[str], rows: Sequence[str], seconds: float, game: BuildGame) -> None:
    """Run and time `mlagents-learn` with these arguments. The hooks are never removed, so use a fresh process."""
    try:
        options = learn.parse_command_line(list(words))
        hooks.observe(_TimedRun(rows, seconds, game.is_editor), game.host)
        with suppress(_OverError):
            learn.run_cli(options)
    except SystemExit as error:
        raise InputError(f"mlagents-learn refused the run: {error}") from None
