"""`trainer_type: sacnb` inside `mlagents-learn`. This is the only part of sacnb that imports `mlagents`."""

from typing import Any

TRAINER_TYPE = "sacnb"


def trainer_types() -> tuple[dict[str, Any], dict[str, Any]]:
    """The entry point `mlagents.trainer_type`."""
    from sacnb.plugin.trainer import SacnbSettings, SacnbTrainer

    return {TRAINER_TYPE: SacnbTrainer}, {TRAINER_TYPE: SacnbSettings}
