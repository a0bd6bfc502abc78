"""ML-Agents' SAC trainer with sacnb's replay buffer, update and acting."""

import math
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import attr
import torch
from mlagents.trainers.sac.optimizer_torch import SACSettings
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents_envs.timers import hierarchical_timer

from sacnb.core import (
    Columns,
    InputError,
    NamedValues,
    Shapes,
    Workload,
    describe,
    interrupts_deferred,
    padded,
    read_checkpoint,
)
from sacnb.core.batch import Batch
from sacnb.core.learner import Learner
from sacnb.core.plan import Plan
from sacnb.core.recorder import Recorded
from sacnb.core.sac import SacDescription
from sacnb.core.sac.networks import COEFFICIENTS, LOG_OF_ZERO
from sacnb.core.storage import TensorReplay
from sacnb.core.torch_engine import act_lean, act_on_arrays

from ..record import CHECKPOINT, MODULES
from .policy import SacnbPolicy
from .run import PluginSettings, logger
from .saver import REPLAY_FILE, hdf5_stream, load_replay, save_replay
from .stock import Stock
from .threaded import ThreadedTrainer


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


class _SacWithCoefficients(SACTrainer):
    """ML-Agents' SAC trainer, which also saves and restores the entropy coefficients."""

    def add_policy(self, parsed_behavior_id: Any, policy: SacnbPolicy) -> None:
        self.model_saver.modules.pop(COEFFICIENTS, None)  # a checkpoint from `sac` lacks it, which is not an error
        super().add_policy(parsed_behavior_id, policy)
        self.model_saver.modules[COEFFICIENTS] = coefficients = _entropy_coefficients(self.optimizer)
        resumed = self.load and not self.trainer_settings.init_path  # a new run starts from init_entcoef
        if resumed and COEFFICIENTS in (saved := read_checkpoint(self.model_saver.folder / CHECKPOINT)):
            with suppress(RuntimeError):  # the actions have changed, and ML-Agents has already warned
                coefficients.load_state_dict(saved[COEFFICIENTS])


class SacnbTrainer(ThreadedTrainer, _SacWithCoefficients):
    """The trainer for `trainer_type: sacnb`."""

    algorithm = SacDescription()
    settings_type = SacnbSettings
    stock_type = StockSac
    value_statistic = "Policy/{} Value"
    _saved_at_step = -1  # when the replay buffer was last saved

    def create_policy(self, parsed_behavior_id: Any, behavior_spec: Any) -> SacnbPolicy:
        return self._new_policy(behavior_spec, conditional_sigma=True, tanh_squash=True)

    def _adapted(self, learner: Learner) -> Learner:
        if self.trainer_settings.network_settings.deterministic and learner.workload.continuous:
            act = partial(act_lean, learner.networks.actor, as_mean=True)  # as ML-Agents' deterministic SAC does
            learner.acting = partial(act_on_arrays, act, learner.state, learner.plan)
        return learner

    def _new_recorder(self, learner: Learner) -> Any:
        # A saved buffer has the environment's rewards. The learner's has them only if a signal uses them, and scaled.
        shapes: Shapes = {"reward": (), "group_reward": ()}
        self._rewards = TensorReplay(learner.workload, learner.replay.capacity, Plan(), shapes)
        return super()._new_recorder(learner)

    def _record_waiting(self) -> None:
        # Ctrl-C between the writes to the two buffers would save each reward beside another step.
        with interrupts_deferred() if self.checkpoint_replay_buffer else nullcontext():
            super()._record_waiting()

    def _report_trajectory(self, recorded: Recorded) -> None:
        super()._report_trajectory(recorded)
        if self.checkpoint_replay_buffer and self.should_still_train:
            columns = {name: recorded.trajectory.columns[name] for name in self._rewards.shapes}
            columns["masks"] = columns["reward"]  # not stored; it gives the number of rows
            self._rewards.add(padded(columns, self._rewards.length))

    def _load_saved_rows(self) -> None:
        self.maybe_load_replay_buffer()

    def load_replay_buffer(self) -> None:
        if self.learner is None:
            super().load_replay_buffer()
            return
        strength = getattr(self.optimizer.reward_signals.get("extrinsic"), "strength", 0)
        try:
            load_replay(self.model_saver.folder / REPLAY_FILE, self.learner.replay, self._rewards, strength)
        except (OSError, KeyError, ValueError, MemoryError) as error:
            self.learner.replay.clear()
            self._rewards.clear()
            logger.warning(f"The saved replay buffer cannot be used, so it starts empty: {describe(error)}")

    def save_replay_buffer(self) -> None:
        """Save the replay buffer in ML-Agents' format, so that `trainer_type: sac` can resume from it."""
        if self.failure:  # the buffer may have caused the failure, and a resume would load it again
            return
        if self._saved_at_step == self._step:  # ML-Agents asks twice at the end of a run
            return
        logger.info(f"Saving the replay buffer to {(path := self.model_saver.folder / REPLAY_FILE)}.")
        try:
            if self.learner:
                save_replay(path, self.learner.replay, self._rewards)
            else:
                with hdf5_stream(path) as stream:
                    self.update_buffer.save_to_file(stream)
            self._saved_at_step = self._step
        except InputError as error:
            logger.warning(f"The replay buffer was not saved: {error}")

    def _is_ready_update(self) -> bool:
        if self.learner is None:
            return super()._is_ready_update()
        enough = len(self.learner.replay) >= self.learner.workload.rows
        return enough and self._step >= self.hyperparameters.buffer_init_steps

    def _due(self, done: int, steps_per_update: float) -> int:
        """Return how many updates are due at the current step, beyond the `done` already made."""
        return max(0, math.ceil((self._step - self.hyperparameters.buffer_init_steps) / steps_per_update) - done)

    def _rewarded_batch(self, learner: Learner) -> Batch:
        """Sample a batch and recompute its intrinsic rewards."""
        with hierarchical_timer(MODULES):
            columns = _sample(learner)
            return Batch.from_columns(columns | self.modules.rewards(columns))

    def _make_due_updates(self, learner: Learner) -> bool:
        due = self._due(self.update_steps, self.steps_per_update)
        intrinsic = self.modules.intrinsic
        if intrinsic or self.optimizer.bc_module:
            for _ in range(due):
                self._update(learner, 1, self._rewarded_batch(learner) if intrinsic else None)
                self._clone()
        elif due:
            self._update(learner, due)
        self.update_steps += due
        signals_due = self._due(self.reward_signal_update_steps, self.reward_signal_steps_per_update)
        for _ in range(signals_due if intrinsic else 0):  # the extrinsic signal has nothing to learn
            self._report(self._update_modules(_sample(learner)))
        self.reward_signal_update_steps += signals_due
        return due > 0
