"""Decides whether sacnb's loop can take the place of ML-Agents' loop without losing a user's change to it."""

from typing import Any

from mlagents import trainers
from mlagents.trainers import subprocess_env_manager
from mlagents_envs.environment import UnityEnvironment

from sacnb.errors import describe
from sacnb.optimizations.conflicts import names_in
from sacnb.text import version_of
from sacnb.workloads.config import KNOWN_MLAGENTS

STOCK_FACTORY = "create_environment_factory.<locals>.create_unity_environment"
# The globals and attributes in ML-Agents' `worker()`. A side channel of the user's would add a name.
STOCK_WORKER_NAMES = """
AllStepResult Any BEHAVIOR_SPECS CLOSE CLOSED ENVIRONMENT_PARAMETERS ENV_EXITED EngineConfig
EngineConfigurationChannel EnvironmentCommand EnvironmentParametersChannel EnvironmentResponse Exception
KeyboardInterrupt ParameterRandomizationSettings RESET STEP StatsSideChannel StepResponse TRAINING_STARTED
TrainingAnalyticsSideChannel UnityCommunicationException UnityCommunicatorStoppedException UnityEnvironmentException
UnityTimeOutException academy_capabilities agent_ids append apply behavior_specs capture_frame_rate close cloudpickle
cmd debug engine_settings env_action environment_initialized exception get_and_reset_stats get_steps get_timer_root
height isinstance items len loads logger logging_util payload put quality_level recv reset reset_timers send
set_actions set_configuration set_log_level step target_frame_rate time_scale trainingAnalytics training_started width
"""


def _is_stock_factory(factory: Any) -> bool:
    return (
        getattr(factory, "__qualname__", "") == STOCK_FACTORY
        and factory.__code__.co_names == ("UnityEnvironment",)
        and factory.__globals__["UnityEnvironment"] is UnityEnvironment
    )


def _additions_to_worker() -> list[str]:
    """Return the names in `worker()` that ML-Agents' own lacks, or that stand for another class there."""
    worker = subprocess_env_manager.worker
    if not hasattr(worker, "__code__"):
        return [repr(worker)]
    known = STOCK_WORKER_NAMES.split()
    added = []
    for name in dict.fromkeys(names_in(worker.__code__)):
        module = getattr(worker.__globals__.get(name), "__module__", "mlagents")
        if name not in known or (name.endswith("Channel") and not module.startswith("mlagents")):
            added.append(name)
    return added


def why_stock_loop(factory: Any) -> str | None:
    """Return the reason why this run needs ML-Agents' own loop, if there is one."""
    if version_of(trainers.__version__) != KNOWN_MLAGENTS:
        return f"it does not know the loop of ML-Agents {trainers.__version__}"
    if not _is_stock_factory(factory):
        return "the environment factory was replaced"
    if added := _additions_to_worker():
        return f"ML-Agents' worker() was changed, as for a side channel of your own: it uses {', '.join(added[:5])}"
    try:
        from sacnb.link.server import self_test

        self_test()
    except Exception as error:  # such as a grpcio that works otherwise
        return f"its link to Unity does not work here ({describe(error)})"
    return None
