"""A trainer that does not lose its run: it saves whole files, and keeps its last good state."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from mlagents.trainers.trainer.rl_trainer import RLTrainer
from mlagents_envs.logging_util import get_logger

from sacnb.core.algorithm import Checkpoint
from sacnb.core.guard import Guard
from sacnb.errors import InputError, NotFiniteError
from sacnb.files import remove_partial_files
from sacnb.plugin.guest import as_guest
from sacnb.plugin.saver import SacnbSaver

logger = get_logger(__name__)


class GuardedTrainer(RLTrainer):
    failure: NotFiniteError | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.guard = Guard(self._saved_state)
        remove_partial_files(self.model_saver.folder)

    @staticmethod
    def create_model_saver(trainer_settings: Any, model_path: str, load: bool) -> SacnbSaver:
        return SacnbSaver(trainer_settings, model_path, load)

    def _refresh_stock(self) -> None:
        """Bring ML-Agents' networks up to date, if others are trained in their place."""

    def _adopt_stock(self) -> None:
        """The other way round."""

    def _saved_state(self) -> Checkpoint:
        self._refresh_stock()
        return {name: copy.deepcopy(module.state_dict()) for name, module in self.model_saver.modules.items()}

    def _fail(self, error: NotFiniteError) -> NotFiniteError:
        if not self.failure:
            explained = self.guard.explained(error, self._step)
            self.failure = NotFiniteError(f"{self.brain_name}: {explained} Its last good state is saved.")
            logger.error(str(self.failure))
        return self.failure

    def _before_acting(self, obs: Sequence[np.ndarray]) -> None:
        """Acting runs on the main thread, so it is also where a trainer's thread can end the run."""
        try:
            self.guard.admit("observation", obs)
        except NotFiniteError as error:
            self._fail(error)
        if self.failure:
            raise self.failure from None

    def advance(self) -> None:
        if self.failure:
            for queue in self.trajectory_queues:  # the main thread may be waiting for room there
                with suppress(queue.Empty):
                    queue.get_nowait()
            return
        if not self.threaded and all(queue.empty() for queue in self.trajectory_queues):
            return  # only trajectories earn updates
        try:
            with as_guest():
                super().advance()
            if self.guard.snapshot_is_due:
                self.guard.snapshot()
        except NotFiniteError as error:
            self._fail(error)

    def _checkpoint(self) -> Any:
        try:
            self.guard.snapshot()
        except NotFiniteError as error:
            self._fail(error)
            for name, module in self.model_saver.modules.items():
                module.load_state_dict(copy.deepcopy(self.guard.last_good[name]))
            self._adopt_stock()
        return super()._checkpoint()

    def _maybe_save_model(self, step_after_process: int) -> None:
        try:
            super()._maybe_save_model(step_after_process)
        except InputError as error:  # the next attempt may work, and stopping would lose more
            logger.warning(f"The checkpoint of {self.brain_name} was not saved, and training goes on: {error}")

    @as_guest()
    def save_model(self) -> None:
        if self.guard.last_good:  # else its start-up was interrupted, or its checkpoint was not finite
            super().save_model()
