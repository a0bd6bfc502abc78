"""Make the plugin's decisions for a run without Unity, for `sacnb doctor`."""

import logging
import tempfile
from inspect import signature
from typing import Any

import attr
import psutil
from mlagents.plugins import all_trainer_types
from mlagents.torch_utils import default_device, set_torch_config
from mlagents.trainers import learn
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.settings import RewardSignalSettings, RewardSignalType
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, DimensionProperty, ObservationSpec, ObservationType
from mlagents_envs.environment import UnityEnvironment

from sacnb.core.errors import RefusedError, SacnbError
from sacnb.core.files import PathLike, user_path
from sacnb.core.plan import Fallback

from ..record import STOCK
from ..sockets import listening_addresses
from .customized import why_no_own_loop
from .run import chosen_host, chosen_loop, plugin_behaviors
from .start_up import variants_to_try
from .trainer import LearnerTrainer

# Only Unity knows the shapes, so the update is chosen and checked for a vector and continuous actions.
USUAL_SPEC = BehaviorSpec(
    [ObservationSpec((8,), (DimensionProperty.NONE,), ObservationType.DEFAULT, "vector")], ActionSpec(2, ())
)


def _started(name: str, behavior: Any, variant: str) -> LearnerTrainer:
    """Return the behaviour's trainer after its start-up check. What needs the real shapes is left out."""
    signals = {RewardSignalType.EXTRINSIC: RewardSignalSettings()}
    settings = attr.evolve(behavior, reward_signals=signals, behavioral_cloning=None, init_path=None, self_play=None)
    settings.hyperparameters = attr.evolve(behavior.hyperparameters, optimizations=variant)
    identifiers = BehaviorIdentifiers.from_name_behavior_id(name)
    with tempfile.TemporaryDirectory() as folder:
        trainer = all_trainer_types[settings.trainer_type](name, 1, settings, True, False, 0, folder)
        logging.disable(logging.WARNING)  # the report says the same
        try:
            trainer.add_policy(identifiers, trainer.create_policy(identifiers, USUAL_SPEC))
        finally:
            logging.disable(logging.NOTSET)
    return trainer


def _update_and_device(name: str, behavior: Any, options: Any) -> list[str]:
    """Return the device and the update that a behaviour would get; raise if it would fall back to another."""
    names_device = options.torch_settings.device is not None
    variants = variants_to_try(behavior.hyperparameters.optimizations, names_device)
    trainer = _started(name, behavior, variants[0])
    record = trainer.record
    if record.fell_back:
        raise RefusedError(f"{name} would get the stock update: {record.reason}. Try `optimizations: [fast]`.")
    if fallbacks := [note for note in getattr(trainer.learner, "notes", ()) if isinstance(note, Fallback)]:
        raise RefusedError(f"{name} would get a slower update: {' '.join(fallbacks)}")
    device = "cpu or cuda, whichever is faster" if variants[1:] else record.device
    return [device, record.update + ("" if record.exact else " (changes the maths)")]


def dry_run(config: PathLike | None) -> tuple[list[str], list[list[str]]]:
    """Return the problems that a run would meet, and each behaviour's name, loop, device and update."""
    try:
        options = learn.parse_command_line([str(user_path(config))] if config else [])
        set_torch_config(options.torch_settings)
        ours = plugin_behaviors(options)
        host = chosen_host(ours)
    except (Exception, SystemExit) as error:
        return [f"mlagents-learn does not start: {error}"], []
    problems = []
    if config and not ours:
        problems.append(
            "No behaviour uses the plugin. Change trainer_type from ppo to sacnb_ppo, or from sac to sacnb."
        )
    loop = chosen_loop(ours) if config else "fast"
    factory = learn.create_environment_factory(**dict.fromkeys(signature(learn.create_environment_factory).parameters))
    if loop != STOCK and (reason := why_no_own_loop(factory)):
        problems.append(
            f"The slower stock loop would run: {reason}. Undo that change, or accept it with `loop: stock`."
        )
        loop = STOCK
    players = options.env_settings
    first = players.base_port if players.env_path else UnityEnvironment.DEFAULT_EDITOR_PORT
    for port in range(first, first + players.num_envs):
        try:
            listening_addresses(host, port)
        except OSError:
            finder = f"netstat -ano | findstr :{port}" if psutil.WINDOWS else f"lsof -i :{port}"
            problems.append(
                f"Port {port} is taken, perhaps by an earlier run. End the program that this names: {finder}"
            )
    rows = []
    for name, behavior in {**options.behaviors, "default_settings": options.default_settings}.items():
        if behavior in ours:
            try:
                rows.append([name, loop, *_update_and_device(name, behavior, options)])
            except SacnbError as error:
                problems.append(str(error))
        elif behavior:
            rows.append([name, loop, str(default_device()), STOCK])
    return problems, rows
