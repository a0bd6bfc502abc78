"""Define and validate sacnb's hyperparameters, in a config that other trainers may share."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import attr
from mlagents.trainers import settings
from mlagents.trainers.cli_utils import StoreConfigFile
from mlagents_envs.logging_util import get_logger

from sacnb.core.errors import InputError, SacnbError
from sacnb.core.optimizations.catalogue import run_imports
from sacnb.core.optimizations.variants import check_variant
from sacnb.core.workload import Description, Setting

from ..keys import (
    LOOPS,
    PLUGIN_KEYS,
    files_to_import,
    ignored_plugin_keys,
    listed_names,
    plugin_keys_in,
    sections_for_plugin,
)
from ..sockets import LOOPBACK, check_host

logger = get_logger(__name__)


@attr.s(auto_attribs=True)
class PluginSettings:
    """The hyperparameters that sacnb adds. List this class before the stock settings among the base classes."""

    optimizations: Any = "fast"  # a list of names, or names joined by +
    imports: Any = attr.Factory(list)  # files that define custom optimizations
    loop: str = "fast"
    host: str = LOOPBACK  # the address to listen on for Unity


def _check_own_keys(given: Mapping[str, Any]) -> None:
    """Run the imports and validate sacnb's hyperparameters, so that a mistake ends the run before Unity starts."""
    try:
        run_imports(files_to_import(given.get("imports", []), getattr(StoreConfigFile, "trainer_config_path", None)))
        check_variant(listed_names(given.get("optimizations", []), "optimizations"))
        Setting(str, choices=LOOPS).checked("loop", given.get("loop", "fast"))
        check_host(given.get("host", LOOPBACK))
    except SacnbError as error:
        raise SystemExit(f"sacnb cannot use this config: {error}") from None


def fitted_hyperparameters(
    given: Mapping[str, Any], kind: type, algorithms: Mapping[type, Description]
) -> Mapping[str, Any]:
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
    _check_own_keys(given)
    return settings.check_hyperparam_schedules(
        dict(given), algorithm.name
    )  # ML-Agents knows only the stock trainers' names


def route_plugin_keys(options: dict[str, Any]) -> dict[str, Any]:
    """Hand sacnb's keys in `default_settings` to each of its trainers, and warn of those that reach none."""
    with suppress(InputError):  # ML-Agents says what is wrong with a malformed config
        for note in ignored_plugin_keys(options):
            logger.warning(f"{note}.")
        shared = plugin_keys_in(options.get("default_settings"))
        for section in sections_for_plugin(options) if shared else ():
            section["hyperparameters"] = shared | (section.get("hyperparameters") or {})
    return options
