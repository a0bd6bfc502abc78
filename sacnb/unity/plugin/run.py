"""Read and validate sacnb's settings for a `mlagents-learn` run. Other trainers may share the config."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import attr
from mlagents.trainers.cli_utils import StoreConfigFile
from mlagents.trainers.settings import RunOptions, TrainerSettings, check_hyperparam_schedules
from mlagents_envs.logging_util import get_logger
from mlagents_envs.timers import get_timer_tree

from sacnb import __version__
from sacnb.core.description import Description, plugin_trainers
from sacnb.core.errors import InputError, SacnbError
from sacnb.core.interrupts import SaveShield
from sacnb.core.settings import Setting
from sacnb.optimizations.catalogue import run_imports
from sacnb.optimizations.variants import check_variant

from ..keys import (
    LOOPS,
    PLUGIN_KEYS,
    Section,
    files_to_import,
    ignored_plugin_keys,
    listed_names,
    plugin_keys_in,
    sections_for_plugin,
)
from ..record import STOCK, RunRecord
from ..sockets import HOST_KEY, LOOPBACK, check_host, waiting_for_play

logger = get_logger(__name__)


@attr.s(auto_attribs=True)
class PluginSettings:
    """The hyperparameters that sacnb adds. List this class before the stock settings among the base classes."""

    optimizations: Any = "fast"  # a list of names, or names joined by +
    imports: Any = attr.Factory(list)  # files that define custom optimizations
    loop: str = "fast"
    host: str = LOOPBACK  # the address to listen on for Unity


def _check_plugin_keys(given: Section) -> None:
    """Run the imports and validate sacnb's hyperparameters, so that a mistake ends the run before Unity starts."""
    try:
        run_imports(files_to_import(given.get("imports", []), getattr(StoreConfigFile, "trainer_config_path", None)))
        check_variant(listed_names(given.get("optimizations", []), "optimizations"))
        Setting(str, choices=LOOPS).checked("loop", given.get("loop", "fast"))
        check_host(given.get("host", LOOPBACK))
    except SacnbError as error:
        raise SystemExit(f"sacnb cannot use this config: {error}") from None


def fitted_hyperparameters(given: Section, kind: type, algorithms: dict[type, Description]) -> Section:
    """Return the hyperparameters that the settings class `kind` should get."""
    if kind not in algorithms:  # sacnb's keys may have come from default_settings
        return {name: value for name, value in given.items() if name not in PLUGIN_KEYS}
    algorithm = algorithms[kind]
    unknown = [name for name in given if name not in attr.fields_dict(kind)]
    for other_kind, other in algorithms.items():
        if foreign := [name for name in unknown if name in attr.fields_dict(other_kind)]:
            raise SystemExit(
                f"trainer_type: {algorithm.plugin_trainer} replaces {algorithm.name}, but its hyperparameters (or "
                f"default_settings) have {other.title}'s {', '.join(foreign)}. "
                f"Change trainer_type to {other.plugin_trainer}."
            )
    _check_plugin_keys(given)
    return check_hyperparam_schedules(given, algorithm.name)  # ML-Agents knows only the stock trainers' names


def route_plugin_keys(options: Section) -> Section:
    """Hand sacnb's keys in `default_settings` to each of its trainers, and warn of those that reach none."""
    with suppress(InputError):  # ML-Agents says what is wrong with a malformed config
        for note in ignored_plugin_keys(options):
            logger.warning(f"{note}.")
        shared = plugin_keys_in(options.get("default_settings"))
        for section in sections_for_plugin(options) if shared else ():
            section["hyperparameters"] = shared | (section.get("hyperparameters") or {})
    return options


def plugin_behaviors(options: RunOptions) -> list[TrainerSettings]:
    """Return the settings that name one of sacnb's trainers. A behaviour that the config lacks gets the override."""
    configured = [*options.behaviors.values(), options.default_settings, TrainerSettings.default_override]
    return [config for config in configured if config and config.trainer_type in plugin_trainers().values()]


def chosen_loop(behaviors: list[TrainerSettings]) -> str:
    wanted = sorted({behavior.hyperparameters.loop for behavior in behaviors} or [STOCK], key=LOOPS.index)
    if len(wanted) > 1:
        logger.info(f"The behaviours ask for the loops {' and '.join(wanted)}. A run has one, so it gets {wanted[-1]}.")
    return wanted[-1]


def chosen_host(behaviors: list[TrainerSettings]) -> str:
    named = sorted({behavior.hyperparameters.host for behavior in behaviors} - {LOOPBACK})
    if len(named) > 1:
        raise SystemExit(f"sacnb cannot use this config: a run has one host, and it names {' and '.join(named)}")
    return named[0] if named else LOOPBACK


class ActiveRun:
    """The run-wide settings and the run's record. `behaviors` are those that use one of sacnb's trainers."""

    current: ClassVar["ActiveRun | None"] = None
    trial_host: ClassVar[str] = ""  # set in a trial, whose stock run must not listen on every interface either
    shield = SaveShield(print)  # never installed; it stands in until training starts

    def __init__(self, options: RunOptions, behaviors: list[TrainerSettings]) -> None:
        logger.info(f"This run uses sacnb {__version__}.")
        self.behaviors = behaviors
        self.host = self.trial_host or chosen_host(behaviors)
        self.is_editor = not options.env_settings.env_path
        self.names_device = options.torch_settings.device is not None
        self.folder = Path(options.checkpoint_settings.write_path).absolute()
        started = get_timer_tree()["metadata"]["start_time_seconds"]
        self.record = RunRecord(__version__, started, chosen_loop(behaviors))
        if options.checkpoint_settings.write_path.startswith("~"):
            logger.warning(f"ML-Agents takes ~ as the name of a folder, so this run is in {self.folder}.")

    def ask_for_play(self) -> None:
        """Prompt the Editor's user. Call this once the port listens, because Unity dials only once."""
        if self.is_editor:
            logger.info(waiting_for_play(self.host, HOST_KEY))

    def keep_stock_loop(self, reason: str) -> None:
        """Fall back to ML-Agents' loop, and log and record the reason."""
        logger.warning(f"sacnb leaves this run to ML-Agents' own loop, which is slower: {reason}.")
        self.record.loop = STOCK
        self.record.loop_reason = reason

    def save_record(self) -> None:
        try:
            self.record.save(self.folder)
        except InputError as error:
            logger.warning(f"The record of what trains was not saved: {error}")
