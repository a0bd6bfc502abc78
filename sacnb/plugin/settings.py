"""sacnb's hyperparameters, in a config that other trainers share."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import attr
from mlagents.trainers import settings
from mlagents.trainers.cli_utils import StoreConfigFile
from mlagents.trainers.ppo.optimizer_torch import PPOSettings
from mlagents.trainers.sac.optimizer_torch import SACSettings

from sacnb.errors import SacnbError
from sacnb.optimizations.imports import run_imports
from sacnb.optimizations.variants import check_names
from sacnb.workloads.config import PLUGIN_TRAINERS, files_to_import, listed_names


@attr.s(auto_attribs=True)
class SacnbSettings(SACSettings):
    optimizations: Any = "fast"  # a list of names, or names joined by +
    imports: Any = attr.Factory(list)  # files with optimizations of the user's own


@attr.s(auto_attribs=True)
class SacnbPpoSettings(PPOSettings):
    optimizations: Any = "fast"
    imports: Any = attr.Factory(list)


def _check_optimizations(given: Mapping[str, Any]) -> None:
    """While the config is read, so that a mistake ends the run before Unity starts."""
    try:
        run_imports(files_to_import(given.get("imports", []), getattr(StoreConfigFile, "trainer_config_path", None)))
        check_names(listed_names(given.get("optimizations", []), "optimizations"))
    except SacnbError as error:
        raise SystemExit(f"sacnb cannot use this config: {error}") from None


def _fitted(given: Mapping[str, Any], kind: type) -> Mapping[str, Any]:
    if kind not in (SacnbSettings, SacnbPpoSettings):  # sacnb's own may have come from default_settings
        return {name: value for name, value in given.items() if name not in ("optimizations", "imports")}
    own, other = ("sac", "ppo") if kind is SacnbSettings else ("ppo", "sac")
    others = attr.fields_dict(PPOSettings if other == "ppo" else SACSettings).keys() - attr.fields_dict(kind)
    if foreign := [name for name in given if name in others]:
        raise SystemExit(
            f"trainer_type: {PLUGIN_TRAINERS[own]} stands in for {own}, but its hyperparameters (or default_settings) "
            f"have {other.upper()}'s {', '.join(foreign)}. Change trainer_type to {PLUGIN_TRAINERS[other]}."
        )
    _check_optimizations(given)
    return settings.check_hyperparam_schedules(dict(given), own)  # ML-Agents knows only its own trainers' names


@cache
def share_configs() -> None:
    """ML-Agents refuses any key that a trainer lacks, and has no hook for the hyperparameters of a plugin."""
    read_strictly = settings.strict_to_cls

    def read(given: Any, kind: type) -> Any:
        is_hyperparameters = issubclass(kind, settings.HyperparamSettings) and isinstance(given, Mapping)
        return read_strictly(_fitted(given, kind) if is_hyperparameters else given, kind)

    settings.strict_to_cls = read
