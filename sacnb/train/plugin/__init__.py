"""`trainer_type: sacnb` and `sacnb_ppo` inside `mlagents-learn`. Only this part of sacnb imports `mlagents`."""

from typing import Any

from sacnb.core.text import version_of
from sacnb.core.workload import plugin_trainers

from ..keys import OLDEST_MLAGENTS, UPGRADE_ADVICE


def trainer_types() -> tuple[dict[str, Any], dict[str, Any]]:
    """The entry point `mlagents.trainer_type`."""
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

    trainers = {str(each.get_trainer_name()): each for each in (SacnbTrainer, SacnbPpoTrainer)}
    patch_configs(*trainers.values())
    return trainers, {name: trainer.settings_type for name, trainer in trainers.items()}


def before_run(options: Any) -> list[Any]:
    """The entry point `mlagents.stats_writer`: the only one that gets a run's options. It adds no writer."""
    from mlagents.trainers import __version__
    from mlagents.trainers.settings import TrainerSettings

    # A behaviour that the config does not name gets a copy of the override.
    configured = [*options.behaviors.values(), options.default_settings, TrainerSettings.default_override]
    behaviors = [each for each in configured if each and each.trainer_type in plugin_trainers().values()]
    if version_of(__version__) >= OLDEST_MLAGENTS:
        from .hooks import activate
        from .run import ActiveRun

        activate(ActiveRun(options, behaviors) if behaviors else None)
    return []
