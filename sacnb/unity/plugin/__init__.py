"""Provide `trainer_type: sacnb` and `sacnb_ppo` to `mlagents-learn`.

The entry points import `mlagents` lazily, so this module also loads without it.
"""

from typing import Any

from sacnb.core.aliases import NamedValues
from sacnb.core.text import version_of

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

    if version_of(__version__) >= OLDEST_MLAGENTS:
        from .hooks import activate
        from .run import ActiveRun, plugin_behaviors

        behaviors = plugin_behaviors(options)
        activate(ActiveRun(options, behaviors) if behaviors or ActiveRun.trial_host else None)
    return []
