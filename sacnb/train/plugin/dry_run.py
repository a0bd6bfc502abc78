"""Make the plugin's decisions for a run without Unity, for `sacnb doctor`."""

from inspect import signature
from typing import Any

import psutil
from mlagents.torch_utils import default_device, set_torch_config
from mlagents.trainers import learn
from mlagents_envs.environment import UnityEnvironment

from sacnb.core import NamedValues, PathLike, SacnbError, Workload, trained_by, user_path
from sacnb.core.optimizations import resolve

from ..record import STOCK
from ..sockets import listening_addresses
from .hooks import why_no_own_loop
from .run import chosen_host, chosen_loop, plugin_behaviors
from .start_up import variants_to_try
from .stock import workload_settings

# Only Unity knows the shapes, so the update is chosen for a vector and continuous actions.
USUAL_SHAPES: NamedValues = {"name": "", "observations": [8], "continuous": 2}


def _update_and_device(behavior: Any, options: Any) -> list[str]:
    """Return the device and the update that a behaviour would get; raise if its optimizations cannot run."""
    algorithm = trained_by(behavior.trainer_type)
    assert algorithm
    workload = Workload.of(**USUAL_SHAPES, **workload_settings(behavior, algorithm), trainer_type=algorithm.name)
    variants = variants_to_try(behavior.hyperparameters.optimizations, options.torch_settings.device is not None)
    plans = [resolve(workload, variant) for variant in variants]
    devices = " or ".join(plan.device for plan in plans) + (", whichever is faster" if plans[1:] else "")
    return [devices, "+".join(plans[0].parts) or "baseline"]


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
                rows.append([name, loop, *_update_and_device(behavior, options)])
            except SacnbError as error:
                problems.append(f"{name} would get the stock update: {error}. Try `optimizations: [fast]`.")
        elif behavior:
            rows.append([name, loop, str(default_device()), STOCK])
    return problems, rows
