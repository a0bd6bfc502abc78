"""The signatures in ML-Agents that sacnb relies on, which each run compares with the installed ones."""

import inspect
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from sacnb.core.aliases import Names

# The functions that sacnb patches, overrides or calls in its loop, by module, with their parameters in 1.1.0.
SIGNATURES: dict[str, dict[str, Names]] = {
    "mlagents.trainers.subprocess_env_manager": {
        "SubprocessEnvManager.__init__": ("self", "env_factory", "run_options", "n_env"),
        "SubprocessEnvManager.create_worker": ("worker_id", "step_queue", "env_factory", "run_options"),
        "worker": ("parent_conn", "step_queue", "pickled_env_factory", "worker_id", "run_options", "log_level"),
    },
    "mlagents.trainers.trainer_controller": {
        "TrainerController.start_learning": ("self", "env_manager"),
        "TrainerController._create_trainers_and_managers": ("self", "env_manager", "behavior_ids"),
        "TrainerController.advance": ("self", "env_manager"),
        "TrainerController._save_models": ("self",),
    },
    "mlagents.trainers.trainer.trainer_factory": {"TrainerFactory.generate": ("self", "behavior_name")},
    "mlagents.trainers.training_status": {"GlobalTrainingStatus.save_state": ("path",)},
    "mlagents.trainers.env_manager": {
        "EnvironmentStep": ("current_all_step_result", "worker_id", "brain_name_to_action_info", "environment_stats"),
        "EnvManager._step": ("self",),
        "EnvManager._reset_env": ("self", "config"),
        "EnvManager._process_step_infos": ("self", "step_infos"),
        "EnvManager.set_env_parameters": ("self", "config"),
        "EnvManager.on_training_started": ("self", "behavior_name", "trainer_settings"),
    },
    "mlagents.trainers.agent_processor": {
        "AgentManager.__init__": (
            "self",
            "policy",
            "behavior_id",
            "stats_reporter",
            "max_trajectory_length",
            "threaded",
        ),
        "AgentManager.add_experiences": ("self", "decision_steps", "terminal_steps", "worker_id", "previous_action"),
        "AgentManager.record_environment_stats": ("self", "env_stats", "worker_id"),
    },
    "mlagents.trainers.policy.torch_policy": {"TorchPolicy.get_action": ("self", "decision_requests", "worker_id")},
    "mlagents.trainers.trainer.rl_trainer": {"RLTrainer._process_trajectory": ("self", "trajectory")},
    "mlagents_envs.rpc_communicator": {
        "RpcCommunicator.create_server": ("self",),
        "RpcCommunicator.poll_for_timeout": ("self", "poll_callback"),
        "RpcCommunicator.initialize": ("self", "inputs", "poll_callback"),
    },
    "mlagents_envs.environment": {
        "UnityEnvironment._get_communicator": ("worker_id", "base_port", "timeout_wait"),
        "UnityEnvironment._generate_step_input": ("self", "vector_action"),
        "UnityEnvironment._generate_reset_input": ("self",),
        "UnityEnvironment._update_behavior_specs": ("self", "output"),
        "UnityEnvironment._close": ("self", "timeout"),
    },
}


def _parameters(function: Any) -> Names:
    """Return the parameter names of ML-Agents' own function, under any patch and under its `timed` decorator."""
    function = inspect.unwrap(function)
    if inspect.isfunction(function):
        function = inspect.getclosurevars(function).nonlocals.get("func", function)
    return tuple(inspect.signature(function).parameters)


def changed_functions() -> list[str]:
    """Return the names in `SIGNATURES` that the installed ML-Agents lacks, or has with other parameters."""
    changed = []
    for module, functions in SIGNATURES.items():
        for name, parameters in functions.items():
            with suppress(ImportError, AttributeError):
                if _parameters(resolve_name(f"{module}:{name}")) == parameters:
                    continue
            changed.append(name)
    return changed
