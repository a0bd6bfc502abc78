"""ML-Agents' SAC trainer with sacnb's replay buffer, update and acting."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import attr
import torch
from mlagents.trainers.sac.optimizer_torch import SACSettings
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents_envs.timers import hierarchical_timer

from sacnb.core.aliases import Columns, NamedValues, Shapes
from sacnb.core.batch import Batch
from sacnb.core.errors import InputError, describe
from sacnb.core.files import read_checkpoint
from sacnb.core.interrupts import interrupts_deferred
from sacnb.core.learner import Learner
from sacnb.core.plan import Plan
from sacnb.core.recorder import Recorded
from sacnb.core.rows import padded
from sacnb.core.sac import SacDescription
from sacnb.core.sac.algorithm import UpdateSchedule
from sacnb.core.sac.networks import COEFFICIENTS, LOG_OF_ZERO
from sacnb.core.storage import TensorReplay
from sacnb.core.torch_engine import act_lean, act_on_arrays
from sacnb.core.workload import Workload

from ..record import CHECKPOINT, MODULES
from .policy import SacnbPolicy
from .recording import Recording
from .run import PluginSettings, logger
from .saver import REPLAY_FILE, hdf5_stream, load_replay, save_replay
from .stock import Stock
from .trainer import LearnerTrainer


@attr.s(auto_attribs=True)
class SacnbSettings(PluginSettings, SACSettings):
    pass


def _entropy_coefficients(optimizer: Any) -> torch.nn.Module:
    """Return SAC's entropy coefficients as a module for ML-Agents' saver, which would otherwise omit them."""
    module = torch.nn.Module()
    for kind in ("discrete", "continuous"):
        tensor = getattr(optimizer._log_ent_coef, kind).data
        module.register_buffer(f"log_{kind}", tensor.clamp_(min=LOG_OF_ZERO))
    return module


class StockSac(Stock):
    """ML-Agents' SAC optimizer, with the entropy coefficients included in its state."""

    def modules(self) -> NamedValues:
        return super().modules() | {COEFFICIENTS: _entropy_coefficients(self.optimizer)}

    def why_it_cannot_update(self, workload: Workload) -> str | None:
        """Return a reason if the only branch has one choice, on which ML-Agents' SAC raises an IndexError.

        A new behaviour in Unity has such a branch by default.
        """
        return "where the only branch has one choice" if workload.branches == (1,) else None


def _sample(learner: Learner) -> Columns:
    return learner.replay.columns_at(learner.replay.draw(learner.random))


class SacRecording(Recording):
    """A recording that also keeps the environment's rewards, if the replay buffer is to be saved.

    The learner's buffer has them only if a signal uses them, and scaled.
    """

    value_statistic = "Policy/{} Value"

    def __init__(self, trainer: Any, learner: Learner) -> None:
        super().__init__(trainer, learner)
        shapes: Shapes = {"reward": (), "group_reward": ()}
        self.rewards = TensorReplay(learner.workload, learner.replay.capacity, Plan(), shapes)
        schedule = self.recorder.schedule
        self.module_schedule = UpdateSchedule(
            trainer.reward_signal_steps_per_update, schedule.buffer_init_steps, self.recorder.steps
        )

    def flush(self) -> None:
        # Ctrl-C between the writes to the two buffers would save each reward beside another step.
        with interrupts_deferred() if self.trainer.checkpoint_replay_buffer else nullcontext():
            super().flush()

    def report(self, recorded: Recorded) -> None:
        super().report(recorded)
        if self.trainer.checkpoint_replay_buffer and self.trainer.should_still_train:
            columns = {name: recorded.trajectory.columns[name] for name in self.rewards.shapes}
            columns["masks"] = columns["reward"]  # not stored; it gives the number of rows
            self.rewards.add(padded(columns, self.rewards.length))


class SacnbTrainer(LearnerTrainer, SACTrainer):
    """The trainer for `trainer_type: sacnb`."""

    algorithm = SacDescription()
    settings_type = SacnbSettings
    stock_type = StockSac
    recording_type = SacRecording
    _saved_at_step = -1  # when the replay buffer was last saved

    def create_policy(self, parsed_behavior_id: Any, behavior_spec: Any) -> SacnbPolicy:
        return self._new_policy(behavior_spec, conditional_sigma=True, tanh_squash=True)

    def _adapted(self, learner: Learner) -> Learner:
        if self.trainer_settings.network_settings.deterministic and learner.workload.continuous:
            act = partial(act_lean, learner.networks.actor, as_mean=True)  # as ML-Agents' deterministic SAC does
            learner.acting = partial(act_on_arrays, act, learner.state, learner.plan)
        return learner

    def _add_stock_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        """Also save and restore the entropy coefficients, which ML-Agents does not."""
        self.model_saver.modules.pop(COEFFICIENTS, None)  # a checkpoint from `sac` lacks them, which is not an error
        super()._add_stock_policy(parsed_behavior_id, policy)
        self.model_saver.modules[COEFFICIENTS] = coefficients = _entropy_coefficients(self.optimizer)
        resumed = self.load and not self.trainer_settings.init_path  # a new run starts from init_entcoef
        if resumed and COEFFICIENTS in (saved := read_checkpoint(self.model_saver.folder / CHECKPOINT)):
            with suppress(RuntimeError):  # the actions have changed, and ML-Agents has already warned
                coefficients.load_state_dict(saved[COEFFICIENTS])

    def _load_saved_rows(self) -> None:
        self.maybe_load_replay_buffer()

    def load_replay_buffer(self) -> None:
        if self.learner is None:
            super().load_replay_buffer()
            return
        strength = getattr(self.optimizer.reward_signals.get("extrinsic"), "strength", 0)
        try:
            load_replay(self.model_saver.folder / REPLAY_FILE, self.learner.replay, self.recording.rewards, strength)
        except (OSError, KeyError, ValueError, MemoryError) as error:
            self.learner.replay.clear()
            self.recording.rewards.clear()
            logger.warning(f"The saved replay buffer cannot be used, so it starts empty: {describe(error)}")

    def save_replay_buffer(self) -> None:
        """Save the replay buffer in ML-Agents' format, so that `trainer_type: sac` can resume from it."""
        if self.guard.failure:  # the buffer may have caused the failure, and a resume would load it again
            return
        if self._saved_at_step == self._step:  # ML-Agents asks twice at the end of a run
            return
        logger.info(f"Saving the replay buffer to {(path := self.model_saver.folder / REPLAY_FILE)}.")
        try:
            if self.learner:
                save_replay(path, self.learner.replay, self.recording.rewards)
            else:
                with hdf5_stream(path) as stream:
                    self.update_buffer.save_to_file(stream)
            self._saved_at_step = self._step
        except InputError as error:
            logger.warning(f"The replay buffer was not saved: {error}")

    def _rewarded_batch(self, learner: Learner) -> Batch:
        """Sample a batch and recompute its intrinsic rewards."""
        with hierarchical_timer(MODULES):
            columns = _sample(learner)
            return Batch.from_columns(columns | self.modules.rewards(columns))

    def _make_due_updates(self, learner: Learner) -> bool:
        recorder = self.recording.recorder
        due = recorder.take_updates()
        intrinsic = self.modules.intrinsic
        if intrinsic or self.optimizer.bc_module:
            for _ in range(due):
                self._update(learner, 1, self._rewarded_batch(learner) if intrinsic else None)
                if self.optimizer.bc_module:
                    with hierarchical_timer(MODULES):
                        self._report(self.modules.clone())
        elif due:
            self._update(learner, due)
        signals_due = self.recording.module_schedule.take(recorder.steps)
        for _ in range(signals_due if intrinsic else 0):  # the extrinsic signal has nothing to learn
            with hierarchical_timer(MODULES):
                self._report(self._update_modules(_sample(learner)))
        return due > 0
