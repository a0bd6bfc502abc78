"""Provide the base classes of sacnb's trainers, which train a verified learner in place of ML-Agents' networks.

The stock networks remain, and are brought up to date whenever ML-Agents reads them: for a checkpoint, an export, a
self-play snapshot or behavioural cloning. Without a learner, the stock trainer trains.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mlagents.torch_utils import default_device
from mlagents.trainers import trajectory as stock
from mlagents.trainers.buffer import BufferKey
from mlagents.trainers.torch_entities.networks import SimpleActor
from mlagents.trainers.trainer.rl_trainer import RLTrainer
from mlagents_envs.timers import hierarchical_timer

from sacnb.core import (
    Columns,
    Description,
    InputError,
    NamedFloats,
    NamedValues,
    NotFiniteError,
    describe,
    interrupts_kept,
    remove_partial_files,
)
from sacnb.core.batch import Batch
from sacnb.core.guard import Checkpoint, Guard
from sacnb.core.learner import Learner
from sacnb.core.memory import give_back_memory
from sacnb.core.optimizations import variant_name
from sacnb.core.plan import Caution, Plan
from sacnb.core.recorder import Recorded, Trajectory

from ..collector import Episode, stores_log_probs
from ..record import MODULES, START_UP_CHECK, STOCK, BehaviorRecord
from ..seeds import stream_seed
from .modules import Modules
from .policy import SacnbPolicy, preserve_torch_state
from .run import ActiveRun, logger
from .saver import SacnbSaver
from .start_up import verified_learner
from .stock import Stock

MAX_WAITING = 32  # trajectories per batch; limited because recording copies their observations


class Collected:
    """A trajectory from sacnb's collector, with the attributes that ML-Agents' trainers and self-play read."""

    def __init__(self, trajectory: Trajectory, behavior_id: str, episode: Episode | None) -> None:
        self.trajectory = trajectory
        self.behavior_id = behavior_id
        self.done_reached = trajectory.ended
        self.interrupted = trajectory.interrupted
        self.all_group_dones_reached = episode is not None and episode.ended_with_group
        columns = trajectory.columns
        last_step = SimpleNamespace(reward=columns["reward"][-1], group_reward=columns["group_reward"][-1])
        self.steps = [last_step] * trajectory.length  # ML-Agents reads only the count and the last step


def as_columns(given: stock.Trajectory, learner: Learner) -> Trajectory:
    """Convert ML-Agents' trajectory, which has one object per step, to a trajectory of columns."""
    steps = stock.AgentExperience(*zip(*given.steps, strict=True))  # each field has the values of all steps
    workload = learner.workload
    rows: NamedValues = {f"obs/{index}": values for index, values in enumerate(zip(*steps.obs, strict=True))}
    rows["continuous_actions"] = [action.continuous for action in steps.action]
    rows["reward"] = steps.reward
    rows["group_reward"] = steps.group_reward
    rows["memories"] = [memory if workload.memory_size else () for memory in steps.memory]
    rows["action_masks"] = np.ones((len(given.steps), sum(workload.branches)))
    if steps.action_mask[0] is not None:
        rows["action_masks"] -= [np.concatenate(mask) for mask in steps.action_mask]
    if stores_log_probs(learner):
        continuous = [probs.continuous for probs in steps.action_probs]
        rows["log_probs"] = np.hstack([continuous, [probs.discrete for probs in steps.action_probs]])
    columns = {name: np.array(values, np.float32) for name, values in rows.items()}
    columns["discrete_actions"] = np.array([action.discrete for action in steps.action], np.int64)
    return Trajectory(given.agent_id, columns, given.next_obs, given.done_reached, given.interrupted)


class RecordingTrainer(RLTrainer):
    """A trainer that records trajectories, in batches. Without a learner, it passes them to the stock trainer."""

    learner: Learner | None = None
    recorder: Any
    value_statistic: str  # a format string that takes the reward signal's name

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: list[Trajectory] = []

    def end_episode(self) -> None:
        super().end_episode()
        if self.learner:
            self.recorder.forget_agents()

    def _process_trajectory(self, given: stock.Trajectory | Collected) -> None:
        if self.learner is None:
            if not isinstance(given, Collected):  # else it was queued before a new team forced the fallback
                super()._process_trajectory(given)
            return
        trajectory = given.trajectory if isinstance(given, Collected) else as_columns(given, self.learner)
        if self._step <= self.get_max_steps < self._step + trajectory.length:
            self._record_waiting()  # nothing is stored once the step count passes max_steps
        RLTrainer._process_trajectory(self, given)  # summaries, checkpoints and the step count
        self._warn_if_group_reward({BufferKey.GROUP_REWARD: trajectory.columns["group_reward"]})
        self._waiting.append(trajectory)
        if len(self._waiting) >= MAX_WAITING or all(queue.empty() for queue in self.trajectory_queues):
            self._record_waiting()

    def _write_summary(self, step: int) -> None:
        self._record_waiting()
        super()._write_summary(step)

    def _record_waiting(self) -> None:
        if self._waiting:
            trajectories = self._waiting
            self._waiting = []
            for recorded in self.recorder.record(trajectories, self.is_training, self.should_still_train):
                self._report_trajectory(recorded)

    def _report_trajectory(self, recorded: Recorded) -> None:
        """Report a trajectory's rewards and value estimates, as the stock trainer does."""
        trajectory = recorded.trajectory
        agent = trajectory.agent
        self.collected_rewards["environment"][agent] += trajectory.columns["reward"].sum(dtype=np.float64)
        for index, (name, signal) in enumerate(self.optimizer.reward_signals.items()):
            self.collected_rewards[name][agent] += recorded.rewards[index].sum()
            statistic = self.value_statistic.format(signal.name.capitalize())
            self._stats_reporter.add_stat(statistic, recorded.values[index, :-1].mean())
        if trajectory.ended:
            self._update_end_episode_stats(agent, self.optimizer)
            for totals in self.collected_rewards.values():  # Unity never uses that id again
                del totals[agent]


class GuardedTrainer(RecordingTrainer):
    """A trainer that saves atomically, and stops and saves its last good state if training becomes non-finite."""

    algorithm: Description
    stock_type = Stock
    failure: NotFiniteError | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.guard = Guard(self._saved_state)
        remove_partial_files(self.model_saver.folder)

    @staticmethod
    def create_model_saver(trainer_settings: Any, model_path: str, load: bool) -> SacnbSaver:
        return SacnbSaver(trainer_settings, model_path, load)

    def _stock(self) -> Stock:
        return self.stock_type(self.optimizer, self.algorithm)

    def _refresh_stock(self) -> None:
        """Copy the learner's state into ML-Agents' networks and optimizer, if there is a learner."""
        step = self.policy.get_current_step()
        if self.learner:
            self.learner.global_step = step
            self._stock().write_state(self.learner.state_dict())

    def _adopt_stock(self) -> None:
        """Copy the state of ML-Agents' networks and optimizer into the learner, if there is one."""
        if self.learner:
            self.learner.load_state_dict(self._stock().read_state())

    def _saved_state(self) -> Checkpoint:
        self._refresh_stock()
        return {name: copy.deepcopy(module.state_dict()) for name, module in self.model_saver.modules.items()}

    def _fail(self, error: NotFiniteError) -> None:
        """Record and log the first failure with its likely cause."""
        if not self.failure:
            explained = self.guard.explained(error, self._step)
            self.failure = NotFiniteError(f"{self.brain_name}: {explained} Its last good state is saved.")
            logger.error(self.failure)

    def _before_acting(self, obs: Sequence[np.ndarray]) -> None:
        """Check the observations, and raise any recorded failure.

        Acting runs on the main thread, so this is where a failure on a trainer's thread ends the run.
        """
        try:
            self.guard.admit("observation", obs)
        except NotFiniteError as error:
            self._fail(error)
        if self.failure:
            raise self.failure from None

    def advance(self) -> None:
        if self.failure:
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
            self._fail(error)

    def _checkpoint(self) -> Any:
        """Save a checkpoint, after rolling back to the last good state if the current one is not finite."""
        try:
            self.guard.snapshot()
        except NotFiniteError as error:
            self._fail(error)
            for name, module in self.model_saver.modules.items():
                module.load_state_dict(copy.deepcopy(self.guard.last_good[name]))
            self._adopt_stock()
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


class LearnerTrainer(GuardedTrainer):
    """A trainer that uses a sacnb learner. List this class before the stock trainer among the base classes."""

    settings_type: type  # the class of its hyperparameters
    record: BehaviorRecord  # what trains this behaviour, and why
    _acting_learners = 0
    _module_plans: dict[str, Plan]

    @classmethod
    def get_trainer_name(cls) -> str | None:
        return cls.algorithm.plugin_trainer

    @preserve_torch_state()
    def _new_policy(self, behavior_spec: Any, actor: type = SimpleActor, **options: Any) -> SacnbPolicy:
        policy = SacnbPolicy(self.seed, behavior_spec, self.trainer_settings.network_settings, actor, options)
        policy.before_acting = self._before_acting
        policy.new_learner = self._learner_for_acting
        return policy

    def _seed_for(self, *purpose: str | int) -> int:
        """Derive a seed for this behaviour and step. ML-Agents reuses one seed for all behaviours and resumes."""
        return stream_seed(self.seed, self.brain_name, self._step, *purpose)

    @preserve_torch_state()
    def _learner_for_acting(self) -> Learner | None:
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
        is_first = self.policy is None
        if not is_first:
            self._refresh_stock()
            self.policy.learner = None
        super().add_policy(parsed_behavior_id, policy)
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

    def _adapted(self, learner: Learner) -> Learner:
        """Make a checked learner act as the stock policy does under this trainer's settings."""
        return learner

    def _load_saved_rows(self) -> None:
        """Load the replay buffer on a resume, if the algorithm saves one."""

    def _new_recorder(self, learner: Learner) -> Any:
        recorder = learner.recorder(self.guard)
        recorder.needs_values = True  # for the statistics
        return recorder

    def _take_over_optimizer(self) -> None:
        """Create a verified learner, or sync the existing one with a new optimizer; on error, fall back to stock."""
        name = self.brain_name
        variant = variant_name(self.hyperparameters.optimizations)
        run = ActiveRun.current
        learner = self.learner
        reason = ""
        try:
            if learner:
                self._adopt_stock()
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
                self.recorder = self._new_recorder(self._adapted(learner))
            self.modules = Modules(self.optimizer, learner.workload, learner.plan, self._module_plans)
        except Exception as error:  # whatever went wrong, the user's run goes on
            logger.warning(f"sacnb trains {name} with the stock update, not {variant}: {describe(error)}")
            self._record(STOCK, default_device(), describe(error), fell_back=True)
            self.learner = None
            return
        self.recorder.intrinsic_rewards = self.modules.rewards if self.modules.intrinsic else None
        if self.learner is None:
            self.learner = learner
            self._announce(learner, reason)

    def _record(self, update: str, device: object, reason: str, fell_back: bool = False) -> None:
        """Save this behaviour's update and device in the run's record."""
        asked = variant_name(self.hyperparameters.optimizations)
        is_exact = not self.learner or fell_back or self.learner.plan.exact
        self.record = BehaviorRecord(asked, update, str(device), reason, fell_back, is_exact)
        if run := ActiveRun.current:
            run.record.behaviors[self.brain_name] = self.record
            run.save_record()

    def _announce(self, learner: Learner, reason_for_device: str) -> None:
        """Log and record which optimizations and device train this behaviour."""
        parts = "+".join(learner.parts)
        device = learner.plan.device
        reference = "the stock update"
        if reason := self._stock().why_it_cannot_update(learner.workload):
            reference = f"sacnb's baseline. The stock update fails {reason}"
        cautions: list[str] = [note for note in learner.notes if isinstance(note, Caution)]
        remarks = [note for note in learner.notes if note not in cautions]
        relation = "matches" if learner.plan.exact else "differs on purpose from"
        trains = f"sacnb trains {self.brain_name} with {parts or 'its baseline'}, which {relation} {reference}."
        logger.info(" ".join([trains, *remarks]))
        for caution in cautions:
            logger.warning(f"sacnb, for {self.brain_name}: {caution}")
        if device != default_device().type:
            reason_for_device = reason_for_device or f"its optimizations say device={device}"
        if reason_for_device:
            cautions.append(f"{self.brain_name} trains on {device}, because {reason_for_device}.")
            logger.info(cautions[-1])
        self._record(parts or "baseline", device, " ".join(cautions))

    def _make_due_updates(self, learner: Learner) -> bool:
        """Update the learner and the modules, and return whether the policy has changed."""
        raise NotImplementedError

    def _update_policy(self) -> bool:
        if self.learner is None:
            return super()._update_policy()
        self.cumulative_returns_since_policy_update.clear()
        self.learner.global_step = self._step
        return self._make_due_updates(self.learner)

    def _update(self, learner: Learner, updates: int, batch: Batch | None = None) -> None:
        """Update on `batch`, or else on batches from the buffer. The timer counts one call per update."""
        with hierarchical_timer(self.algorithm.plugin_timer) as timer:
            self._report(learner.update(batch) if batch else learner.step(updates))
            timer.count += updates - 1

    def _update_modules(self, columns: Columns) -> NamedFloats:
        """Train the reward modules on one batch, and return their statistics."""
        with hierarchical_timer(MODULES):
            return self.modules.update(columns)

    def _clone(self) -> None:
        """Run a behavioural cloning update, if cloning is configured."""
        if self.optimizer.bc_module:
            with hierarchical_timer(MODULES):
                self._report(self.modules.clone())

    def _report(self, statistics: NamedFloats) -> None:
        for name, value in statistics.items():
            self._stats_reporter.add_stat(name, value)
