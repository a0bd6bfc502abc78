"""sacnb's hyperparameters, in a config that other trainers share."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import attr
from mlagents.trainers import settings
from mlagents.trainers.cli_utils import StoreConfigFile

from sacnb.errors import SacnbError
from sacnb.optimizations.imports import run_imports
from sacnb.optimizations.variants import check_names
from sacnb.workloads.config import LOOPS, PLUGIN_KEYS, files_to_import, listed_names
from sacnb.workloads.description import Description
from sacnb.workloads.setting import Setting


@attr.s(auto_attribs=True)
class PluginSettings:
    """It goes before the stock settings among the base classes."""

    optimizations: Any = "fast"  # a list of names, or names joined by +
    imports: Any = attr.Factory(list)  # files with optimizations of the user's own
    loop: str = "fast"


def _check_own_keys(given: Mapping[str, Any]) -> None:
    """While the config is read, so that a mistake ends the run before Unity starts."""
    try:
        run_imports(files_to_import(given.get("imports", []), getattr(StoreConfigFile, "trainer_config_path", None)))
        check_names(listed_names(given.get("optimizations", []), "optimizations"))
        Setting(str, choices=LOOPS).checked("loop", given.get("loop", "fast"))
    except SacnbError as error:
        raise SystemExit(f"sacnb cannot use this config: {error}") from None


def _fitted(given: Mapping[str, Any], kind: type, algorithms: Mapping[type, Description]) -> Mapping[str, Any]:
    if kind not in algorithms:  # sacnb's own keys may have come from default_settings
        return {name: value for name, value in given.items() if name not in PLUGIN_KEYS}
    own = algorithms[kind]
    unknown = [name for name in given if name not in attr.fields_dict(kind)]
    for other_kind, other in algorithms.items():
        if foreign := [name for name in unknown if name in attr.fields_dict(other_kind)]:
            raise SystemExit(
                f"trainer_type: {own.plugin_trainer} stands in for {own.name}, but its hyperparameters (or "
                f"default_settings) have {other.title}'s {', '.join(foreign)}. "
                f"Change trainer_type to {other.plugin_trainer}."
            )
    _check_own_keys(given)
    return settings.check_hyperparam_schedules(dict(given), own.name)  # ML-Agents knows only its own trainers' names


@cache
def share_configs(*trainers: Any) -> None:
    """ML-Agents refuses any key that a trainer lacks, and has no hook for the hyperparameters of a plugin."""
    algorithms = {trainer.settings_type: trainer.algorithm for trainer in trainers}
    read_strictly = settings.strict_to_cls

    def read(given: Any, kind: type) -> Any:
        is_hyperparameters = issubclass(kind, settings.HyperparamSettings) and isinstance(given, Mapping)
        return read_strictly(_fitted(given, kind, algorithms) if is_hyperparameters else given, kind)

    settings.strict_to_cls = read
