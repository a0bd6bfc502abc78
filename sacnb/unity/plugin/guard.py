"""Stop a trainer, with its last good state saved, if its training becomes non-finite."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from sacnb.core.errors import NotFiniteError
from sacnb.core.guard import Checkpoint, Guard

from .run import logger


class TrainerGuard(Guard):
    """A guard of all that ML-Agents saves for a trainer. It keeps the first failure, for the main thread to raise."""

    failure: NotFiniteError | None = None

    def __init__(self, trainer: Any) -> None:
        super().__init__(self._read, self._write)
        self.trainer = trainer

    def _read(self) -> Checkpoint:
        self.trainer.refresh_stock()
        return {name: copy.deepcopy(module.state_dict()) for name, module in self.trainer.model_saver.modules.items()}

    def _write(self, state: Checkpoint) -> None:
        for name, module in self.trainer.model_saver.modules.items():
            module.load_state_dict(copy.deepcopy(state[name]))
        self.trainer.adopt_stock()

    def fail(self, error: NotFiniteError) -> None:
        """Keep and log the first failure, with its likely cause."""
        if not self.failure:
            explained = self.explained(error, self.trainer.get_step)
            self.failure = NotFiniteError(f"{self.trainer.brain_name}: {explained} Its last good state is saved.")
            logger.error(self.failure)

    def before_acting(self, obs: Sequence[np.ndarray]) -> None:
        """Check the observations, and raise any failure so far.

        Acting runs on the main thread, so this is where a failure on a trainer's thread ends the run.
        """
        try:
            self.admit("observation", obs)
        except NotFiniteError as error:
            self.fail(error)
        if self.failure:
            raise self.failure from None
