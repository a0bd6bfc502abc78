"""sacnb's hyperparameters, in a config that other trainers share."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import attr
from mlagents.trainers import settings
from mlagents.trainers.ppo.optimizer_torch import PPOSettings
from mlagents.trainers.sac.optimizer_torch import SACSettings


@attr.s(auto_attribs=True)
class SacnbSettings(SACSettings):
    optimizations: Any = "fast"  # a list of names, or names joined by +


def _fitted(given: Mapping[str, Any], kind: type) -> Mapping[str, Any]:
    if "optimizations" not in attr.fields_dict(kind):  # it may have come from default_settings
        return {name: value for name, value in given.items() if name != "optimizations"}
    if foreign := [name for name in given if name in attr.fields_dict(PPOSettings).keys() - attr.fields_dict(kind)]:
        raise SystemExit(
            f"trainer_type: sacnb stands in for sac, but its hyperparameters (or default_settings) have PPO's "
            f"{', '.join(foreign)}. Change trainer_type back to ppo, or give it SAC's hyperparameters."
        )
    return given


@cache
def share_configs() -> None:
    """ML-Agents refuses any key that a trainer lacks, and has no hook for the hyperparameters of a plugin."""
    read_strictly = settings.strict_to_cls

    def read(given: Any, kind: type) -> Any:
        is_hyperparameters = issubclass(kind, settings.HyperparamSettings) and isinstance(given, Mapping)
        return read_strictly(_fitted(given, kind) if is_hyperparameters else given, kind)

    settings.strict_to_cls = read
