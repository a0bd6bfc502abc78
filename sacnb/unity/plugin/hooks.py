"""Patch ML-Agents where its plugin API, which covers only the trainers, does not reach.

Most patches are wrappers that receive the original function. The config patches are always active. The run patches are
active only while `ActiveRun.current` is set, so a run without one of sacnb's trainers is unaffected.
"""

import inspect
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import grpc
from mlagents.plugins import all_trainer_types
from mlagents.trainers import settings
from mlagents.trainers.env_manager import EnvManager
from mlagents.trainers.subprocess_env_manager import SubprocessEnvManager
from mlagents.trainers.trainer.trainer_factory import TrainerFactory
from mlagents.trainers.trainer_controller import TrainerController
from mlagents.trainers.training_status import GlobalTrainingStatus
from mlagents_envs import exception as unity, rpc_communicator
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.description import plugin_trainers
from sacnb.core.interrupts import SaveShield, on_interrupt

from ..record import LOST_PLAYER, STOCK
from ..sockets import EDITOR_IS_GONE, is_connected, listening_addresses, pause_notice
from .customized import arguments_for, why_no_own_loop
from .run import ActiveRun, fitted_hyperparameters, logger, route_plugin_keys
from .signatures import changed_functions
from .threaded import UpdateThread

POLL_SECONDS = 0.25
_until_saved = ExitStack()  # keeps the Ctrl-C handler installed until the run's last file is written


def _wrap(owner: Any, name: str, wrapper: Callable) -> None:
    """Call `wrapper(original, *arguments)` in place of a method."""
    original = getattr(owner, name)

    @wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)


def _during_a_run(wrapper: Callable, original: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call `wrapper(run, original, ...)` while a run is active, and else the original."""
    call = partial(wrapper, ActiveRun.current, original) if ActiveRun.current else original
    return call(*arguments, **keywords)


# The environment manager. `__new__` also works under `__main__`, and in a project's copy of learn.py.


def _new_manager(
    cls: type, env_factory: Any = None, run_options: Any = None, n_env: int = 1, *more: Any, **_: Any
) -> Any:
    """Replace `SubprocessEnvManager.__new__`: return a `SacnbEnvManager` if the run can use sacnb's loop."""
    run = ActiveRun.current
    if not run or run.record.loop == STOCK:
        return object.__new__(cls)
    reason = why_no_own_loop(env_factory) if cls is SubprocessEnvManager else "the environment manager was replaced"
    if reason:
        run.keep_stock_loop(reason)
        return object.__new__(cls)
    from .manager import SacnbEnvManager  # safe to import only after `why_no_own_loop` has passed

    return SacnbEnvManager(arguments_for(env_factory), run_options, n_env, run)


# ML-Agents' communicator, for the stock loop. It runs in a worker process, which Windows spawns unpatched.


def _make_environment_in_worker(run: ActiveRun, factory: Callable, *arguments: Any) -> Any:
    """Activate the run and its patches in a worker process, then call the factory."""
    ActiveRun.current = ActiveRun.current or run
    _patch_run()
    return factory(*arguments)


def _create_worker(run: ActiveRun, original: Any, number: int, queue: Any, factory: Any, options: Any) -> Any:
    """Bring the run's patches, such as listening on its host alone, into ML-Agents' workers."""
    return original(number, queue, partial(_make_environment_in_worker, run, factory), options)


def _create_server(run: ActiveRun, original: Any, port: Any) -> None:
    """Listen on the run's host. The original listens on every interface."""
    port.server = grpc.server(ThreadPoolExecutor(10))
    port.unity_to_external = rpc_communicator.UnityToExternalServicerImplementation()
    rpc_communicator.add_UnityToExternalProtoServicer_to_server(port.unity_to_external, port.server)
    try:
        for address in listening_addresses(run.host, port.port):
            port.server.add_insecure_port(address)
    except (OSError, RuntimeError):
        raise unity.UnityWorkerInUseException(port.worker_id) from None
    port.server.start()
    port.is_open = True
    run.ask_for_play()


def _step_arrives(port: Any, poll_process: Any) -> bool:
    """Wait for Unity's next message until the timeout, and return whether it came. Raise at once if Unity has died."""
    deadline = time.monotonic() + port.timeout_wait
    while not port.unity_to_external.parent_conn.poll(POLL_SECONDS):
        if poll_process:
            poll_process()
        if port.shows_editor and not is_connected(port.port):
            raise unity.UnityEnvironmentException(EDITOR_IS_GONE)
        if time.monotonic() > deadline:
            return False
    return True


def _poll_for_timeout(run: ActiveRun, original: Any, port: Any, poll_process: Any = None) -> None:
    """Notice a dead Unity at once, and wait past the timeout for a paused Editor, whose restart would fail."""
    port.polls = getattr(port, "polls", 0) + 1
    if port.polls <= 2:  # the greeting and the first reset
        original(port, poll_process)
        port.shows_editor = run.is_editor and is_connected(port.port)
        return
    start = time.perf_counter()
    if _step_arrives(port, poll_process):
        return
    if not port.shows_editor:
        raise unity.UnityTimeOutException(f"The Unity environment took too long to respond: {port.timeout_wait:g} s.")
    logger.warning(pause_notice(port.timeout_wait))
    with hierarchical_timer(LOST_PLAYER) as timer:
        timer.total += time.perf_counter() - start
        while not _step_arrives(port, poll_process):
            pass


# The controller.


def _start_learning(run: ActiveRun, original: Any, controller: Any, manager: Any) -> None:
    """Save the run's record and install the Ctrl-C handler, then train."""
    if run.record.loop != STOCK and not type(manager).__module__.startswith("sacnb."):
        run.keep_stock_loop("the environment manager was replaced")
    run.save_record()
    run.shield = SaveShield(partial(logger.warning, "sacnb is saving the run. It ends when that is done."))
    _until_saved.enter_context(on_interrupt(run.shield))
    original(controller, manager)


def _start_in_order(run: ActiveRun, original: Any, controller: Any, manager: Any, names: set[str]) -> None:
    """Create the trainers in name order. ML-Agents iterates over a set, which makes seeded runs irreproducible."""
    original(controller, manager, sorted(names))


def _generate(run: ActiveRun, original: Any, factory: Any, behavior: str) -> Any:
    """In sacnb's loop, run only a threaded trainer's updates on a thread. ML-Agents' would change acting weights."""
    outer = original(factory, behavior)
    trainer = getattr(outer, "trainer", outer)  # self-play wraps it
    if (
        outer.threaded
        and run.record.loop != STOCK
        and outer.trainer_settings.trainer_type in plugin_trainers().values()
    ):
        outer._threaded = trainer._threaded = False
        trainer.thread = UpdateThread(trainer)
    return outer


def _advance(run: ActiveRun, original: Any, controller: Any, manager: Any) -> int:
    """Raise a Ctrl-C that a library swallowed. The shield would block any further one."""
    if run.shield.was_interrupted:
        raise KeyboardInterrupt
    return original(controller, manager)


def _save_models(run: ActiveRun, original: Any, controller: Any) -> None:
    """Keep Ctrl-C from interrupting the final save."""
    run.shield.is_saving = True
    original(controller)


def _save_status(run: ActiveRun, original: Any, path: str) -> None:
    """Save the training status, deactivate the run and restore Ctrl-C. This is a run's last action."""
    with _until_saved:
        ActiveRun.current = None
        original(path)


RUN_PATCHES = [
    (SubprocessEnvManager, "create_worker", _create_worker),
    (rpc_communicator.RpcCommunicator, "create_server", _create_server),
    (rpc_communicator.RpcCommunicator, "poll_for_timeout", _poll_for_timeout),
    (TrainerController, "start_learning", _start_learning),
    (TrainerController, "_create_trainers_and_managers", _start_in_order),
    (TrainerFactory, "generate", _generate),
    (TrainerController, "advance", _advance),
    (TrainerController, "_save_models", _save_models),
    (GlobalTrainingStatus, "save_state", _save_status),
]


@cache
def _patch_run() -> None:
    # This is permanent: deleting an assigned `__new__` breaks its class.
    SubprocessEnvManager.__new__ = staticmethod(_new_manager)
    changed = changed_functions()
    for owner, name, wrapper in RUN_PATCHES:
        if (function := f"{owner.__name__}.{name}") in changed:
            logger.warning(f"This ML-Agents has changed {function}, so this patch is left out: {wrapper.__doc__}")
        else:
            _wrap(owner, name, partial(_during_a_run, wrapper))  # type: ignore[arg-type]


def activate(run: ActiveRun | None) -> None:
    """Make `run` the active run and install the patches. None deactivates them."""
    _until_saved.close()
    ActiveRun.current = run
    if run:
        _patch_run()


@cache
def patch_configs(*trainers: Any) -> None:
    """Let stock trainers and sacnb's share a config. ML-Agents refuses any key that a trainer lacks."""
    algorithms = {trainer.settings_type: trainer.algorithm for trainer in trainers}
    read_strictly = settings.strict_to_cls
    read_options = settings.RunOptions.from_dict

    def read_section(given: Any, kind: type) -> Any:
        if issubclass(kind, settings.HyperparamSettings) and isinstance(given, Mapping):
            given = fitted_hyperparameters(dict(given), kind, algorithms)
        return read_strictly(given, kind)

    settings.strict_to_cls = read_section
    settings.RunOptions.from_dict = staticmethod(lambda options: read_options(route_plugin_keys(options)))


def observe(observer: Any, host: str) -> None:
    """Route every step, trajectory and update through a trial's observer, for stock trainers too. Listen on `host`."""
    ActiveRun.trial_host = host
    _wrap(TrainerController, "advance", observer.on_advance)
    _wrap(EnvManager, "process_steps", observer.on_steps)
    for trainer in all_trainer_types.values():
        _wrap(trainer, "_process_trajectory", observer.on_trajectory)
        _wrap(trainer, "_update_policy", observer.on_update)
