"""`sacnb.train`: prepare a checked learner, and run the training loop on it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mlagents_envs.base_env import BaseEnv

from sacnb.core.batch import Batch
from sacnb.core.errors import InputError, RefusedError
from sacnb.core.files import PathLike, check_writable, prefix_errors, read_checkpoint, user_path
from sacnb.core.interrupts import interrupts_kept, on_interrupt
from sacnb.core.learner import Learner
from sacnb.core.presets import as_workload
from sacnb.core.rows import synthetic_rows
from sacnb.core.text import suggestion
from sacnb.core.workload import Workload
from sacnb.optimizations.variants import Variant, build, finish_building, resolve, variant_name
from sacnb.optimizations.verify import Verifier
from sacnb.unity.keys import OWN_LOOPS, behavior_name
from sacnb.unity.observations import shapes_of
from sacnb.unity.seeds import stream_seed

from ..jobs import Monitor, StoppedError, stoppable, turn
from .loop import TrainingLoop, messages_of
from .progress import Training

WARM_UP_CALLS = 3  # TorchScript rewrites its graphs over the first few


def choose_behavior(env: BaseEnv, wanted: str | None = None) -> tuple[str, Any]:
    """Return the behaviour's name without its team, and its spec. The environment must have been reset."""
    specs = {behavior_name(name): spec for name, spec in env.behavior_specs.items()}
    name = behavior_name(wanted or "")
    if not wanted and len(specs) == 1:
        (name,) = specs
    if name not in specs:
        problem = (
            f"has no behaviour {name!r}{suggestion(name, specs)}"
            if wanted
            else "needs a choice of behaviour (--behavior)"
        )
        raise InputError(f"the environment {problem}; it has {', '.join(specs) or 'none with an active agent'}")
    return name, specs[name]


def _warm_up(learner: Learner, agents: int) -> None:
    """Trigger all compilation before training is timed, then restore the learner's state."""
    workload = learner.workload
    state = learner.state_dict()
    rows = synthetic_rows(workload, max(workload.rows, agents), np.random.default_rng(0))
    batch = Batch.from_columns(rows)
    for _ in range(WARM_UP_CALLS):
        learner.update(batch.part(slice(workload.rows)))
        learner.act([values[:agents].numpy() for values in batch.obs])
    learner.load_state_dict(state)


def ready_learner(
    workload: Workload,
    variant: str,
    seed: int,
    goal: int,
    agents: int = 1,
    resumed: Path | None = None,
    check: bool = True,
) -> Learner:
    """Return a warmed-up learner, checked against the baseline if `check`, and loaded from `resumed` if given."""
    capacity = workload.algorithm.capacity(workload, goal)
    if check and variant != "baseline":
        resolve(workload, variant)  # a refusal need not wait for the reference
        try:
            learner = Verifier(workload, seed).learner(variant, capacity)
        except RefusedError as error:
            raise RefusedError(f"{variant} failed the check, so it does not train: {error}") from None
        finish_building(learner)
    else:
        learner = build(workload, variant, seed, capacity=capacity)
    learner.global_step = 0  # initial weights do not carry over their step count
    _warm_up(learner, agents)
    if resumed:
        state = read_checkpoint(resumed)
        with prefix_errors(resumed):
            learner.load_state_dict(state)
    learner.reseed(stream_seed(seed, "training", learner.global_step))  # the environment may have this seed too
    return learner


def train(
    env: BaseEnv | Sequence[BaseEnv],
    workload: Workload | str,
    optimizations: Variant = ("fast",),
    *,
    steps: int | None = None,
    seed: int = 0,
    behavior: str | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    monitor: Monitor | None = None,
    loop: str = "fast",
    check: bool = True,
) -> Training:
    """Train one behaviour on extrinsic rewards, in any `mlagents_envs` environment.

    Args:
        env: An environment, or a list of copies of it. The caller closes them.
        workload: The algorithm and its settings, or a preset's name. The shapes come from the environment.
        optimizations: The variant to train with.
        steps: The step count to reach, including steps before a resume. The default is the workload's `max_steps`.
            The schedules end at `max_steps` or at this count, whichever is later.
        seed: The learner's seed.
        behavior: The behaviour to train, if the environment has several.
        checkpoint: A file that is written every minute and at the end, also after a stop, an interrupt or a lost
            connection. It must not exist yet, unless `resume` is set.
        resume: Continue from `checkpoint`.
        monitor: Receives progress, and can stop the run.
        loop: "fast" sends the actions before learning. With "in_order", the environments wait until learning is done.
        check: Require the variant to pass the check against the baseline first. An optimization with
            `exact=False` only has to stay finite.

    Returns:
        A `Training` with the episode returns, the time per activity and the `learner`.

    Example:
        training = sacnb.train(sacnb.BallBalance(), sacnb.load_workload("3DBall"), steps=5000)
        print(training.recent_return())
    """
    workload = as_workload(workload)
    envs: list[BaseEnv] = list(env) if isinstance(env, list | tuple) else [env]
    if not envs:
        raise InputError("there is no environment to train in")
    if loop not in OWN_LOOPS:
        raise InputError(f"loop must be {' or '.join(OWN_LOOPS)}, not {loop!r}")
    monitor = monitor or Monitor()
    goal = workload.max_steps if steps is None else steps
    workload = workload.resized(max_steps=max(goal, workload.max_steps))  # a linear schedule ends at max_steps
    if others := [signal.name for signal in workload.reward_signals if signal.name != "extrinsic"]:
        raise InputError(f"the kit trains on extrinsic rewards only; for {others[0]}, use the ML-Agents plugin")
    path = user_path(checkpoint) if checkpoint else None
    if path and not resume and path.exists():
        raise InputError(f"{checkpoint}: it exists already; resume from it (--resume) or choose another run id")
    if resume and not checkpoint:
        raise InputError("resume needs a checkpoint")
    if checkpoint:
        check_writable(checkpoint)
    training = Training(variant_name(optimizations), seed, checkpoint=path)
    with suppress(StoppedError), turn("a training run", monitor):
        with training.timing("set-up"), interrupts_kept():
            for environment in envs:
                environment.reset()
            name, spec = choose_behavior(envs[0], behavior)
            workload = workload.resized(**shapes_of(spec))
            teams = [steps for team, steps in messages_of(envs)[0].items() if behavior_name(team) == name]
            agents = max(1, *(len(decisions) for decisions, _ in teams))
            resumed = path if resume else None
            learner = stoppable(partial(ready_learner, workload, training.variant, seed, goal, agents, resumed, check))
        training.learner = learner
        training.exact = learner.plan.exact
        training.steps = learner.global_step
        training.description = str(workload)
        with on_interrupt(monitor.stop):  # an interrupt during an update would checkpoint half an update
            TrainingLoop(envs, name, learner, training, loop).run(goal, monitor)
    training.stopped = monitor.stopped
    return training
