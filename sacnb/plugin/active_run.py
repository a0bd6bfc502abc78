"""The `mlagents-learn` run of this process, while it has one of sacnb's trainers."""

from pathlib import Path
from typing import ClassVar

from mlagents.trainers.settings import RunOptions, TrainerSettings
from mlagents_envs.logging_util import get_logger
from mlagents_envs.timers import get_timer_tree

from sacnb import __version__
from sacnb.errors import InputError
from sacnb.link.sockets import LOOPBACK, waiting_for_play
from sacnb.workloads.config import LOOPS
from sacnb.workloads.run_record import STOCK, RunRecord

logger = get_logger(__name__)


def _chosen_loop(behaviors: list[TrainerSettings]) -> str:
    wanted = sorted({each.hyperparameters.loop for each in behaviors}, key=LOOPS.index)
    if len(wanted) > 1:
        logger.info(f"The behaviours ask for the loops {' and '.join(wanted)}. A run has one, so it gets {wanted[-1]}.")
    return wanted[-1]


def _chosen_host(behaviors: list[TrainerSettings]) -> str:
    named = sorted({each.hyperparameters.host for each in behaviors} - {LOOPBACK})
    if len(named) > 1:
        raise SystemExit(f"sacnb cannot use this config: a run has one host, and it names {' and '.join(named)}")
    return named[0] if named else LOOPBACK


class ActiveRun:
    """The choices that hold for the whole run, and its record. `behaviors` are those with one of sacnb's trainers."""

    current: ClassVar["ActiveRun | None"] = None

    def __init__(self, options: RunOptions, behaviors: list[TrainerSettings]) -> None:
        logger.info(f"This run uses sacnb {__version__}.")
        self.behaviors = behaviors
        self.host = _chosen_host(behaviors)
        self.is_editor = not options.env_settings.env_path
        self.names_device = options.torch_settings.device is not None
        self.folder = Path(options.checkpoint_settings.write_path).absolute()
        started = get_timer_tree()["metadata"]["start_time_seconds"]
        self.record = RunRecord(__version__, started, _chosen_loop(behaviors))
        if options.checkpoint_settings.write_path.startswith("~"):
            logger.warning(f"ML-Agents takes ~ as the name of a folder, so this run is in {self.folder}.")
        if self.is_editor:
            logger.info(waiting_for_play(self.host, "`host: 0.0.0.0` to the hyperparameters"))

    def keep_stock_loop(self, reason: str) -> None:
        logger.warning(f"sacnb leaves this run to ML-Agents' own loop, which is slower: {reason}.")
        self.record.loop = STOCK
        self.record.loop_reason = reason

    def save_record(self) -> None:
        try:
            self.record.save(self.folder)
        except InputError as error:
            logger.warning(f"The record of what trains was not saved: {error}")
