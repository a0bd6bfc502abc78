"""Which loop a run gets, and how sacnb's takes the place of ML-Agents'."""

import inspect
from typing import Any

from mlagents import trainers
from mlagents.trainers.settings import RunOptions, TrainerSettings
from mlagents.trainers.subprocess_env_manager import SubprocessEnvManager
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.logging_util import get_logger

from sacnb import __version__
from sacnb.errors import describe
from sacnb.text import version_of
from sacnb.workloads.config import KNOWN_MLAGENTS, LOOPS

logger = get_logger(__name__)
STOCK_FACTORY = "create_environment_factory.<locals>.create_unity_environment"
MEANINGS = {
    "fast": "Unity gets its actions first, and the trainers work while Unity does",
    "in_order": "the trainers finish their work before Unity gets its actions",
}


def _chosen(behaviors: list[TrainerSettings]) -> str:
    wanted = sorted({each.hyperparameters.loop for each in behaviors}, key=LOOPS.index)
    if len(wanted) > 1:
        logger.info(f"The behaviours ask for the loops {' and '.join(wanted)}. A run has one, so it gets {wanted[-1]}.")
    return wanted[-1]


def _keep_stock(reason: str) -> None:
    logger.warning(f"sacnb leaves this run to ML-Agents' own loop, which is slower: {reason}.")


def _is_stock(factory: Any) -> bool:
    return (
        getattr(factory, "__qualname__", "") == STOCK_FACTORY
        and factory.__code__.co_names == ("UnityEnvironment",)
        and factory.__globals__["UnityEnvironment"] is UnityEnvironment
    )


def _without_threads(behaviors: list[TrainerSettings]) -> None:
    """A trainer's thread would change the weights while they act."""
    threaded = [each for each in behaviors if each.threaded]
    for each in threaded:
        each.threaded = False
    if threaded:
        logger.info("sacnb's trainers get no thread of their own in this loop. With `loop: stock` they keep it.")


def use_loop(behaviors: list[TrainerSettings]) -> None:
    """While ML-Agents' `run_training` sets up. The behaviours are those with one of sacnb's trainers."""
    logger.info(f"This run uses sacnb {__version__}.")
    if (loop := _chosen(behaviors)) == "stock":
        return
    if version_of(trainers.__version__) != KNOWN_MLAGENTS:
        _keep_stock(f"it does not know the loop of ML-Agents {trainers.__version__}")
        return
    # That function's module may be `__main__`, or a project's own copy.
    callers = [each.frame.f_globals for each in inspect.stack(0) if each.function == "run_training"]
    names: dict[str, Any] = callers[0] if callers else {}
    if names.get("SubprocessEnvManager") != SubprocessEnvManager:
        _keep_stock("the environment manager was replaced")
        return
    try:
        from sacnb.link.server import self_test
        from sacnb.plugin.manager import SacnbEnvManager

        self_test()
    except Exception as error:  # such as a grpcio that works otherwise
        _keep_stock(f"its link to Unity does not work here ({describe(error)})")
        return

    def make_manager(factory: Any, options: RunOptions, n_env: int = 1) -> Any:
        names["SubprocessEnvManager"] = SubprocessEnvManager  # a later run in this process chooses anew
        if not _is_stock(factory):
            _keep_stock("the environment factory was replaced")
            return SubprocessEnvManager(factory, options, n_env)
        logger.info(f"sacnb runs the loop {loop}: {MEANINGS[loop]}.")
        _without_threads(behaviors)
        return SacnbEnvManager(factory, options, n_env, loop)

    names["SubprocessEnvManager"] = make_manager
