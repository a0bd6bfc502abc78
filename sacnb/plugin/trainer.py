"""What sacnb's trainers add to ML-Agents': a verified learner, and guards against losing the run.

The stock networks stay, and are brought up to date whenever ML-Agents reads them: for a checkpoint, an export,
a self-play snapshot or behavioural cloning. Without a learner, the stock trainer trains.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from mlagents.torch_utils import default_device
from mlagents.trainers.torch_entities.networks import SimpleActor
from mlagents.trainers.trainer.rl_trainer import RLTrainer
from mlagents.trainers.trajectory import Trajectory
from mlagents_envs.logging_util import get_logger
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.algorithm import Checkpoint
from sacnb.core.plan import Caution
from sacnb.core.seeds import stream_seed
from sacnb.errors import InputError, NotFiniteError, describe
from sacnb.files import remove_partial_files
from sacnb.interrupts import interrupts_kept
from sacnb.learner import Learner
from sacnb.plugin import stock
from sacnb.plugin.guest import as_guest
from sacnb.plugin.modules import Modules
from sacnb.plugin.policy import SacnbPolicy
from sacnb.plugin.saver import SacnbSaver
from sacnb.plugin.start_up import give_back_memory, verified_learner
from sacnb.runs.timers import MODULES, START_UP_CHECK
from sacnb.training.experience import Recorded, Segment, Step
from sacnb.training.guard import Guard
from sacnb.training.rollouts import recorder_for
from sacnb.workloads.workload import Workload

logger = get_logger(__name__)
NO_VALUES = np.empty(0, np.float32)
MOST_WAITING = 32  # trajectories, whose observations are copied when they are recorded
CPU_ADVICE = "To use the GPU, put `optimizations: [fast, device=cuda]` among its hyperparameters."


def _segment(trajectory: Trajectory, workload: Workload) -> Segment:
    everything = np.ones(sum(workload.branches), np.float32)

    def step(each: Any) -> Step:
        allowed = everything if each.action_mask is None else 1 - np.concatenate(each.action_mask)
        memory, log_probs = NO_VALUES if each.memory is None else each.memory, NO_VALUES
        if workload.is_on_policy:
            continuous, discrete = each.action_probs.continuous, each.action_probs.discrete
            log_probs = np.concatenate([continuous, discrete]) if len(discrete) else continuous
        action, reward = each.action, each.reward + each.group_reward
        return Step(each.obs, action.continuous, action.discrete, allowed, memory, log_probs, reward)

    steps = list(map(step, trajectory.steps))
    return Segment(trajectory.agent_id, steps, trajectory.next_obs, trajectory.done_reached, trajectory.interrupted)


class LearnerTrainer(RLTrainer):
    """It goes before the stock trainer among the base classes."""

    learner: Learner | None = None
    failure: NotFiniteError | None = None
    recorder: Any
    value_statistic: str  # with a place for the reward signal's name

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.guard = Guard(self._saved_state)
        remove_partial_files(self.artifact_path)
        self._acting_learners = itertools.count(1)
        self._waiting: list[tuple[Segment, float]] = []  # each with its reward, less any group reward

    @staticmethod
    def create_model_saver(trainer_settings: Any, model_path: str, load: bool) -> SacnbSaver:
        return SacnbSaver(trainer_settings, model_path, load)

    @as_guest()
    def _new_policy(self, behavior_spec: Any, actor: type = SimpleActor, **options: Any) -> SacnbPolicy:
        policy = SacnbPolicy(self.seed, behavior_spec, self.trainer_settings.network_settings, actor, options)
        policy.before_acting = self._before_acting
        policy.new_learner = self._learner_for_acting
        return policy

    def _seed_for(self, *purpose: str | int) -> int:
        """ML-Agents gives every behaviour the run's seed, and gives it again on a resume."""
        return stream_seed(self.seed, self.brain_name, self._step, *purpose)

    @as_guest()
    def _learner_for_acting(self) -> Learner | None:
        if self.learner is None:
            return None
        seed = self._seed_for("acting", next(self._acting_learners))
        try:
            return Learner(self.learner.workload, self.learner.plan, seed, capacity=1)
        except Exception as error:  # such as too little memory for a second one
            logger.warning(f"A team of {self.brain_name} acts with the stock policy: {describe(error)}")
            return None

    def _add_stock_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        super().add_policy(parsed_behavior_id, policy)

    @as_guest()
    def add_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        """ML-Agents calls this again for each further team, and then trains only the last one's policy."""
        is_first = self.policy is None
        if self.learner:
            self._refresh_stock()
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

    def _load_saved_rows(self) -> None:
        """On a resume, where the algorithm saves any."""

    def _take_over_optimizer(self) -> None:
        name, variant = self.brain_name, self.hyperparameters.optimizations
        try:
            if learner := self.learner:
                learner.load_state_dict(stock.read_state(self.optimizer))
            else:
                logger.info(
                    f"sacnb checks {variant} against the stock update for {name}. The first start also compiles."
                )
                learner = verified_learner(self.optimizer, name, variant, self._seed_for("learning"))
                self.recorder = recorder_for(learner, self.guard)
            self.modules = Modules(self.optimizer, learner.workload, learner.plan)
        except Exception as error:  # whatever went wrong, the user's run goes on
            logger.warning(f"sacnb trains {name} with the stock update, not {variant}: {describe(error)}")
            self.learner = None
            return
        self.recorder.intrinsic_rewards = self.modules.rewards if self.modules.intrinsic else None
        if self.learner is None:
            self.learner = learner
            self._announce(learner)

    def _announce(self, learner: Learner) -> None:
        name, parts = self.brain_name, "+".join(learner.parts) or "its baseline"
        reference = "the stock update"
        if stock.update_cannot_run(learner.workload):
            reference = "sacnb's baseline. The stock update fails where the only branch has one choice"
        cautions = [note for note in learner.notes if isinstance(note, Caution)]
        remarks = [note for note in learner.notes if note not in cautions]
        logger.info(" ".join([f"sacnb trains {name} with {parts}, which matches {reference}.", *remarks]))
        if learner.plan.device == "cpu" and default_device().type != "cpu":
            cautions.append(
                Caution(f"It trains on the CPU, though the torch device is {default_device()}. {CPU_ADVICE}")
            )
        for caution in cautions:
            logger.warning(f"sacnb, for {name}: {caution}")

    def _refresh_stock(self) -> None:
        if self.learner:
            self.learner.global_step = self.policy.get_current_step()
            stock.write_state(self.optimizer, self.learner.state_dict())

    def _saved_state(self) -> Checkpoint:
        self._refresh_stock()
        return {name: copy.deepcopy(module.state_dict()) for name, module in self.model_saver.modules.items()}

    def _fail(self, error: NotFiniteError) -> NotFiniteError:
        if not self.failure:
            explained = self.guard.explained(error, self._step)
            self.failure = NotFiniteError(f"{self.brain_name}: {explained} Its last good state is saved.")
            logger.error(str(self.failure))
        return self.failure

    def _before_acting(self, obs: Sequence[np.ndarray]) -> None:
        """Acting runs on the main thread, so it is also where a trainer's thread can end the run."""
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
        try:
            with as_guest():
                super().advance()
            if self.guard.snapshot_is_due:
                self.guard.snapshot()
        except NotFiniteError as error:
            self._fail(error)

    def _checkpoint(self) -> Any:
        try:
            self.guard.snapshot()
        except NotFiniteError as error:
            self._fail(error)
            for name, module in self.model_saver.modules.items():
                module.load_state_dict(copy.deepcopy(self.guard.last_good[name]))
            if self.learner:
                self.learner.load_state_dict(self.guard.last_good)
        return super()._checkpoint()

    def _maybe_save_model(self, step_after_process: int) -> None:
        try:
            super()._maybe_save_model(step_after_process)
        except InputError as error:  # the next attempt may work, and stopping would lose more
            logger.warning(f"The checkpoint of {self.brain_name} was not saved, and training goes on: {error}")

    @as_guest()
    def save_model(self) -> None:
        if self.guard.last_good:  # else its start-up was interrupted, or its checkpoint was not finite
            super().save_model()

    def end_episode(self) -> None:
        super().end_episode()
        if self.learner:
            self.recorder.forget_agents()

    def _process_trajectory(self, trajectory: Trajectory) -> None:
        """Those that arrive together are recorded together."""
        if self.learner is None:
            super()._process_trajectory(trajectory)
            return
        if self._step <= self.get_max_steps < self._step + len(trajectory.steps):
            self._record_waiting()  # while they may still be stored
        RLTrainer._process_trajectory(self, trajectory)  # summaries, checkpoints and the step count
        if not self._has_warned_group_rewards and any(each.group_reward for each in trajectory.steps):
            self._warn_if_group_reward(trajectory.to_agentbuffer())
        own_reward = sum(each.reward for each in trajectory.steps)
        self._waiting.append((_segment(trajectory, self.learner.workload), own_reward))
        if len(self._waiting) >= MOST_WAITING or all(queue.empty() for queue in self.trajectory_queues):
            self._record_waiting()

    def _write_summary(self, step: int) -> None:
        self._record_waiting()
        super()._write_summary(step)

    def _record_waiting(self) -> None:
        if not self._waiting:
            return
        (segments, rewards), self._waiting = zip(*self._waiting, strict=True), []
        recorded = self.recorder.record(segments, self.is_training, self.should_still_train)
        for each, reward in zip(recorded, rewards, strict=True):
            self._report_trajectory(each, reward)

    def _report_trajectory(self, recorded: Recorded, environment_reward: float) -> None:
        agent = recorded.segment.agent
        self.collected_rewards["environment"][agent] += environment_reward
        for index, (name, signal) in enumerate(self.optimizer.reward_signals.items()):
            self.collected_rewards[name][agent] += recorded.rewards[index].sum()
            statistic = self.value_statistic.format(signal.name.capitalize())
            self._stats_reporter.add_stat(statistic, recorded.values[index, :-1].mean())
        if recorded.segment.ended:
            self._update_end_episode_stats(agent, self.optimizer)

    @contextmanager
    def _updating(self, timer_name: str, updates: int) -> Iterator[None]:
        with hierarchical_timer(timer_name) as timer:
            yield
            timer.count += updates - 1

    def _clone(self) -> None:
        if self.optimizer.bc_module:
            with hierarchical_timer(MODULES):
                self._report(self.modules.clone())

    def _report(self, statistics: dict[str, float]) -> None:
        for name, value in statistics.items():
            self._stats_reporter.add_stat(name, value)
