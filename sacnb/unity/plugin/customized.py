"""Tell whether a project has edited the parts of ML-Agents that sacnb's loop replaces.

Projects edit two functions in place: the environment factory in learn.py, and `worker()`, to add a side channel.
sacnb's loop calls neither, so it would silently drop such an edit. ML-Agents has no hook that tells of one, and a copy
of learn.py has no known file to compare. So this module, alone in the plugin, looks at a function's compiled code.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from mlagents.trainers import subprocess_env_manager
from mlagents_envs.environment import UnityEnvironment

from sacnb.core.bytecode import names_in
from sacnb.core.errors import describe

from .signatures import changed_functions

STOCK_FACTORY = "create_environment_factory.<locals>.create_unity_environment"
# The globals and attributes in ML-Agents' `worker()`. A custom side channel would add a name.
STOCK_WORKER_NAMES = {
    "AllStepResult", "Any", "BEHAVIOR_SPECS", "CLOSE", "CLOSED", "ENVIRONMENT_PARAMETERS", "ENV_EXITED", "EngineConfig",
    "EngineConfigurationChannel", "EnvironmentCommand", "EnvironmentParametersChannel", "EnvironmentResponse",
    "Exception", "KeyboardInterrupt", "ParameterRandomizationSettings", "RESET", "STEP", "StatsSideChannel",
    "StepResponse", "TRAINING_STARTED", "TrainingAnalyticsSideChannel", "UnityCommunicationException",
    "UnityCommunicatorStoppedException", "UnityEnvironmentException", "UnityTimeOutException", "academy_capabilities",
    "agent_ids", "append", "apply", "behavior_specs", "capture_frame_rate", "close", "cloudpickle", "cmd", "debug",
    "engine_settings", "env_action", "environment_initialized", "exception", "get_and_reset_stats", "get_steps",
    "get_timer_root", "height", "isinstance", "items", "len", "loads", "logger", "logging_util", "payload", "put",
    "quality_level", "recv", "reset", "reset_timers", "send", "set_actions", "set_configuration", "set_log_level",
    "step", "target_frame_rate", "time_scale", "trainingAnalytics", "training_started", "width",
}  # fmt: skip


def _is_stock_factory(factory: Any) -> bool:
    return (
        getattr(factory, "__qualname__", "") == STOCK_FACTORY
        and factory.__code__.co_names == ("UnityEnvironment",)
        and factory.__globals__["UnityEnvironment"] is UnityEnvironment
    )


def _additions_to_worker() -> list[str]:
    """Return the names in `worker()` that the stock version lacks, or that refer to a custom side channel."""
    worker = subprocess_env_manager.worker
    if not hasattr(worker, "__code__"):
        return [repr(worker)]
    added = []
    for name in dict.fromkeys(names_in(worker.__code__)):
        module = getattr(worker.__globals__.get(name), "__module__", "mlagents")
        if name not in STOCK_WORKER_NAMES or (name.endswith("Channel") and not module.startswith("mlagents")):
            added.append(name)
    return added


def why_no_own_loop(factory: Any) -> str | None:
    """Return why changes to ML-Agents, or a link that fails, rule out sacnb's loop; or None."""
    if changed := changed_functions():
        return f"this ML-Agents has changed {', '.join(changed)}"
    if not _is_stock_factory(factory):
        return "the environment factory was replaced"
    if added := _additions_to_worker():
        return f"ML-Agents' worker() was changed, as for a side channel of your own: it uses {', '.join(added[:5])}"
    try:
        from ..server import self_test

        self_test()
    except Exception as error:  # such as a grpcio that works otherwise
        return f"its link to Unity does not work here ({describe(error)})"
    return None


def arguments_for(factory: Any) -> Callable:
    """Return a copy of ML-Agents' factory that returns `UnityEnvironment`'s keywords instead of an instance.

    So the players get any edited arguments too. `why_no_own_loop` has made sure that the factory uses no other global.
    """
    return FunctionType(factory.__code__, {"UnityEnvironment": dict}, closure=factory.__closure__)
