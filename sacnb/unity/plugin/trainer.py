"""Provide the base class of sacnb's trainers, which train a verified learner in place of ML-Agents' networks.

The stock networks remain, and are brought up to date whenever ML-Agents reads them: for a checkpoint, an export, a
self-play snapshot or behavioural cloning. Without a learner, the stock trainer trains.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from mlagents.torch_utils import default_device
from mlagents.trainers import trajectory as stock
from mlagents.trainers.buffer import BufferKey
from mlagents.trainers.torch_entities.networks import SimpleActor
from mlagents.trainers.trainer.rl_trainer import RLTrainer
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.aliases import Columns, NamedFloats
from sacnb.core.batch import Batch
from sacnb.core.description import Description
from sacnb.core.errors import InputError, NotFiniteError, describe
from sacnb.core.files import remove_partial_files
from sacnb.core.interrupts import interrupts_kept
from sacnb.core.learner import Learner
from sacnb.core.memory import give_back_memory, trim_heap
from sacnb.core.plan import Plan
from sacnb.optimizations.variants import variant_name

from ..record import START_UP_CHECK, STOCK, UPDATE_TIMERS, BehaviorRecord
from ..seeds import stream_seed
from .guard import TrainerGuard
from .modules import Modules
from .policy import SacnbPolicy, preserve_torch_state
from .recording import Collected, Recording, as_columns
from .run import ActiveRun, logger
from .saver import SacnbSaver
from .start_up import announce, verified_learner
from .stock import Stock
from .threaded import UpdateThread, in_stoppable_groups, raise_if_interrupted, wait_for_all_updates


class LearnerTrainer(RLTrainer):
    """A trainer that uses a sacnb learner. List this class before the stock trainer among the base classes."""

    algorithm: Description
    settings_type: type  # the class of its hyperparameters
    stock_type = Stock
    recording_type = Recording

    learner: Learner | None = None
    recording: Any  # with the learner
    thread: UpdateThread | None = None  # under `threaded: true` in sacnb's loops
    record: BehaviorRecord  # what trains this behaviour, and why
    _acting_learners = 0
    _module_plans: dict[str, Plan]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.guard = TrainerGuard(self)
        remove_partial_files(self.model_saver.folder)

    @classmethod
    def get_trainer_name(cls) -> str | None:
        return cls.algorithm.plugin_trainer

    @staticmethod
    def create_model_saver(trainer_settings: Any, model_path: str, load: bool) -> SacnbSaver:
        return SacnbSaver(trainer_settings, model_path, load)

    # ML-Agents' own networks

    def _stock(self) -> Stock:
        return self.stock_type(self.optimizer, self.algorithm)

    def refresh_stock(self) -> None:
        """Copy the learner's state into ML-Agents' networks and optimizer, if there is a learner."""
        if self.thread:
            self.thread.finish()
        step = self.policy.get_current_step()
        if self.learner:
            self.learner.global_step = step
            self._stock().write_state(self.learner.state_dict())

    def adopt_stock(self) -> None:
        """Copy the state of ML-Agents' networks and optimizer into the learner, if there is one."""
        if self.learner:
            self.learner.load_state_dict(self._stock().read_state())

    # Start-up

    @preserve_torch_state()
    def _new_policy(self, behavior_spec: Any, actor: type = SimpleActor, **options: Any) -> SacnbPolicy:
        policy = SacnbPolicy(self.seed, behavior_spec, self.trainer_settings.network_settings, actor, options)
        policy.before_acting = self.guard.before_acting
        policy.new_learner = self.learner_for_acting
        return policy

    def _seed_for(self, *purpose: str | int) -> int:
        """Derive a seed for this behaviour and step. ML-Agents reuses one seed for all behaviours and resumes."""
        return stream_seed(self.seed, self.brain_name, self._step, *purpose)

    @preserve_torch_state()
    def learner_for_acting(self) -> Learner | None:
        """Return a new learner for a policy that only acts, or None if that policy must use the stock actor."""
        if self.learner is None:
            return None
        self._acting_learners += 1
        seed = self._seed_for("acting", self._acting_learners)
        try:
            return self._adapted(Learner(self.learner.workload, self.learner.plan, seed, capacity=1))
        except Exception as error:  # such as too little memory for a second one
            logger.warning(f"A team of {self.brain_name} acts with the stock policy: {describe(error)}")
            return None

    @preserve_torch_state()
    def add_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        """Add a team's policy, and give it the learner.

        ML-Agents calls this again for each further team, and then trains only the last team's policy.
        """
        wait_for_all_updates()  # the start-up times its candidates, and may capture a CUDA graph
        is_first = self.policy is None
        if not is_first:
            self.refresh_stock()
            self.policy.learner = None
        self._add_stock_policy(parsed_behavior_id, policy)
        if is_first and self._step:  # or the modules and self-play would repeat their draws from before the resume
            np.random.seed(self._seed_for("numpy") % 2**32)
            torch.manual_seed(self._seed_for("torch"))
        if is_first or self.learner:
            with interrupts_kept(), hierarchical_timer(START_UP_CHECK):
                self._take_over_optimizer()
                give_back_memory()
        policy.learner = self.learner
        if is_first:
            self._load_saved_rows()
        self.guard.snapshot()

    def _add_stock_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        """Let the stock trainer create its optimizer, and load any checkpoint."""
        super().add_policy(parsed_behavior_id, policy)

    def _adapted(self, learner: Learner) -> Learner:
        """Make a checked learner act as the stock policy does under this trainer's settings."""
        return learner

    def _load_saved_rows(self) -> None:
        """Load the replay buffer on a resume, if the algorithm saves one."""

    def _take_over_optimizer(self) -> None:
        """Create a verified learner, or sync the existing one with a new optimizer; on error, fall back to stock."""
        name = self.brain_name
        variant = variant_name(self.hyperparameters.optimizations)
        run = ActiveRun.current
        learner = self.learner
        reason = ""
        try:
            if learner:
                self.adopt_stock()
            else:
                logger.info(
                    f"sacnb checks {variant} against the stock update for {name}. The first start also compiles."
                )
                seed = self._seed_for("learning")
                choice = verified_learner(self._stock(), name, variant, seed, bool(run and run.names_device))
                learner, reason, self._module_plans = choice
                if not learner:
                    logger.info(f"sacnb trains {name} with the stock update, because {reason}.")
                    self._record(STOCK, default_device(), reason)
                    return
                self.recording = self.recording_type(self, self._adapted(learner))
            self.modules = Modules(self.optimizer, learner.workload, learner.plan, self._module_plans)
        except Exception as error:  # whatever went wrong, the user's run goes on
            logger.warning(f"sacnb trains {name} with the stock update, not {variant}: {describe(error)}")
            self._record(STOCK, default_device(), describe(error), fell_back=True)
            self.learner = None
            return
        self.recording.recorder.intrinsic_rewards = self.modules.rewards if self.modules.intrinsic else None
        if self.learner is None:
            self.learner = learner
            cautions = announce(name, learner, self._stock(), reason)
            self._record("+".join(learner.parts) or "baseline", learner.plan.device, cautions)

    def _record(self, update: str, device: object, reason: str, fell_back: bool = False) -> None:
        """Save this behaviour's update and device in the run's record."""
        asked = variant_name(self.hyperparameters.optimizations)
        is_exact = not self.learner or fell_back or self.learner.plan.exact
        self.record = BehaviorRecord(asked, update, str(device), reason, fell_back, is_exact)
        if run := ActiveRun.current:
            run.record.behaviors[self.brain_name] = self.record
            run.save_record()

    # Trajectories

    def end_episode(self) -> None:
        super().end_episode()
        if self.learner:
            self.recording.recorder.forget_agents()

    def _process_trajectory(self, given: stock.Trajectory | Collected) -> None:
        if self.learner is None:
            if not isinstance(given, Collected):  # else it was queued before a new team forced the fallback
                super()._process_trajectory(given)
            return
        trajectory = given.trajectory if isinstance(given, Collected) else as_columns(given, self.learner)
        if self._step <= self.get_max_steps < self._step + trajectory.length:
            self.recording.flush()  # nothing is stored once the step count passes max_steps
        RLTrainer._process_trajectory(self, given)  # summaries, checkpoints and the step count
        self._warn_if_group_reward({BufferKey.GROUP_REWARD: trajectory.columns["group_reward"]})
        self.recording.add(trajectory, is_last=all(queue.empty() for queue in self.trajectory_queues))

    def _write_summary(self, step: int) -> None:
        if self.learner:
            self.recording.flush()
        super()._write_summary(step)

    def advance(self) -> None:
        if self.thread and self.thread.is_usable:
            self.thread.advance()
        else:
            self.learn_from_queues()

    def learn_from_queues(self) -> None:
        """Record the queued trajectories and make the due updates, unless training has become non-finite."""
        if self.guard.failure:
            for queue in self.trajectory_queues:  # the main thread may be waiting for room there
                with suppress(queue.Empty):
                    queue.get_nowait()
            return
        if not self.threaded and all(queue.empty() for queue in self.trajectory_queues):
            return  # no update can become due without a new trajectory
        try:
            if self.guard.snapshot_is_due:  # first, since it would wait for an update that starts on a thread
                self.guard.snapshot()
            with preserve_torch_state():
                super().advance()
        except NotFiniteError as error:
            self.guard.fail(error)

    # Saving

    def _checkpoint(self) -> Any:
        """Save a checkpoint, after rolling back to the last good state if the current one is not finite."""
        trim_heap()  # the copies of the state come on top of a full buffer
        if error := self.guard.keep_or_roll_back():
            self.guard.fail(error)
        return super()._checkpoint()

    def _maybe_save_model(self, step_after_process: int) -> None:
        try:
            super()._maybe_save_model(step_after_process)
        except InputError as error:  # the next attempt may work, and stopping would lose more
            logger.warning(f"The checkpoint of {self.brain_name} was not saved, and training goes on: {error}")

    @preserve_torch_state()
    def save_model(self) -> None:
        if self.guard.last_good:  # else its start-up was interrupted, or its checkpoint was not finite
            super().save_model()

    # Updates

    def _is_ready_update(self) -> bool:
        return self.recording.recorder.is_ready if self.learner else super()._is_ready_update()

    def _make_due_updates(self, learner: Learner) -> bool:
        """Update the learner and the modules, and return whether the policy has changed."""
        raise NotImplementedError

    def _update_policy(self) -> bool:
        if self.learner is None:
            return super()._update_policy()
        if self.thread and self.thread.is_usable:
            self.thread.start(partial(self._learn, self.learner))
            return False
        return self._learn(self.learner)

    def _learn(self, learner: Learner) -> bool:
        self.cumulative_returns_since_policy_update.clear()
        learner.global_step = self._step
        return self._make_due_updates(learner)

    def _update(self, learner: Learner, updates: int, batch: Batch | None = None) -> None:
        """Update on `batch`, or else on batches from the buffer. The timer counts one call per update."""
        for count in in_stoppable_groups(updates) if self.policy.stand_in else [updates]:
            with hierarchical_timer(UPDATE_TIMERS[self.algorithm.name]) as timer:
                self._report(learner.update(batch) if batch else learner.step(count))
                timer.count += count - 1

    def _update_modules(self, columns: Columns) -> NamedFloats:
        """Train the reward modules on one batch, and return their statistics."""
        if self.policy.stand_in:
            raise_if_interrupted()
        return self.modules.update(columns)

    def _report(self, statistics: NamedFloats) -> None:
        for name, value in statistics.items():
            self._stats_reporter.add_stat(name, value)
