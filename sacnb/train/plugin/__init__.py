"""Provide `trainer_type: sacnb` and `sacnb_ppo` to `mlagents-learn`.

The entry points import `mlagents` lazily, so this module also loads without it.
"""

from typing import Any

from sacnb.core import NamedValues, plugin_trainers, version_of

from ..keys import OLDEST_MLAGENTS, UPGRADE_ADVICE


def trainer_types() -> tuple[NamedValues, NamedValues]:
    """Return sacnb's trainer and settings classes by name. This is the entry point `mlagents.trainer_type`."""
    from mlagents.trainers import __version__
    from mlagents_envs.logging_util import get_logger

    if version_of(__version__) < OLDEST_MLAGENTS:
        get_logger(__name__).warning(
            f"sacnb's trainers need mlagents 1.1.0, and this is {__version__}, so they are switched off. "
            f"ML-Agents' own trainers work as before. {UPGRADE_ADVICE}"
        )
        return {}, {}
    from .hooks import patch_configs
    from .ppo import SacnbPpoTrainer
    from .sac import SacnbTrainer

    trainers = {str(trainer.get_trainer_name()): trainer for trainer in (SacnbTrainer, SacnbPpoTrainer)}
    patch_configs(*trainers.values())
    return trainers, {name: trainer.settings_type for name, trainer in trainers.items()}


def before_run(options: Any) -> list[Any]:
    """Activate sacnb's patches if the run uses one of its trainers, and return no stats writers.

    This is registered as `mlagents.stats_writer`, the only entry point that receives a run's options.
    """
    from mlagents.trainers import __version__
    from mlagents.trainers.settings import TrainerSettings

    # A behaviour that the config does not name gets a copy of the override.
    configured = [*options.behaviors.values(), options.default_settings, TrainerSettings.default_override]
    behaviors = [config for config in configured if config and config.trainer_type in plugin_trainers().values()]
    if version_of(__version__) >= OLDEST_MLAGENTS:
        from .hooks import activate
        from .run import ActiveRun

        activate(ActiveRun(options, behaviors) if behaviors else None)
    return []
