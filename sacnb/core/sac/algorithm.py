"""SAC's `Algorithm`: its recorder, networks and update, and the states that the equivalence check tests."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..algorithm import Algorithm, Case, MakeRows
from ..aliases import Arrays, Columns
from ..batch import Batch
from ..checkpoint import GAUSSIAN
from ..guard import Checkpoint
from ..networks import POLICY, Policy
from ..recorder import Recorded, Recorder, Trajectory
from ..rows import observations_in
from ..strategies import Rate
from ..torch_engine import TorchExecutor
from ..workload import Workload
from . import SacSettings
from .losses import Constants, Values, sac_losses
from .networks import COEFFICIENTS, SacNetworks

# Log-sigma and mean: past the lower clamp with tanh saturated, near each epsilon, and past the upper clamp.
EXTREME_HEADS = ((-25.0, 10.0), (-16.0, 0.0), (-8.0, 0.0), (4.0, 0.0))


class UpdateSchedule:
    """ML-Agents' schedule: one update per `steps_per_update` steps, counted from `buffer_init_steps`."""

    def __init__(self, steps_per_update: float, buffer_init_steps: int, first_step: int) -> None:
        self.steps_per_update = steps_per_update
        self.buffer_init_steps = buffer_init_steps
        self.done = int(max(1, first_step / steps_per_update))  # so that a resume causes no burst

    def take(self, step: int) -> int:
        """Return the number of updates that have become due by this step."""
        due = max(0, math.ceil((step - self.buffer_init_steps) / self.steps_per_update) - self.done)
        self.done += due
        return due


class SacRecorder(Recorder):
    """A recorder that stores steps unchanged, and schedules one update per `steps_per_update` steps."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = SacSettings.of(self.workload)
        self.schedule = UpdateSchedule(settings.steps_per_update, settings.buffer_init_steps, self.steps)

    def ending(self, trajectory: Trajectory) -> tuple[Arrays, bool]:
        """Return (final observation, done).

        An interrupted episode is not done. As in ML-Agents, it bootstraps from its last step's observation.
        """
        if trajectory.interrupted:
            return [values[-1] for values in observations_in(trajectory.columns)], False
        return super().ending(trajectory)

    def store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        for sequences in self.in_sequences(columns, recorded):
            self.replay.add(sequences)

    @property
    def is_ready(self) -> bool:
        return len(self.replay) >= self.workload.rows and self.steps >= self.schedule.buffer_init_steps

    def take_updates(self) -> int:
        return self.schedule.take(self.steps) if self.is_ready else 0


class SacUpdate:
    """A callable that runs one SAC update on a batch and returns the statistics."""

    def __init__(self, workload: Workload, networks: SacNetworks, executor: TorchExecutor) -> None:
        self.workload = workload
        self.executor = executor
        self.log_coefs = networks.log_discrete_coefs, networks.log_continuous_coef
        example = executor.example()
        wrap = executor.wrap
        obs = example.obs
        actions = example.continuous_actions
        memories, _ = example.first_memories(workload)
        self.constants = Constants(workload, actions)
        self.actor = wrap("policy", networks.actor, "policy", (obs, example.action_masks, memories, actions))
        self.value = wrap("V", networks.value, "value", (obs, actions, memories))
        self.target = wrap("target V", networks.target, "value", (obs, actions, memories))
        passes, encoders = executor.q_passes()
        self.q_encoders = [wrap(f"Q encoder {n}", encoder, "q", (obs,)) for n, encoder in enumerate(encoders, 1)]
        q_example = [encoder(obs).detach() for encoder in encoders] or obs, actions, actions.clone(), memories
        self.q_passes = [(wrap(f"Q pass {n}", q, "q", q_example), q.needs_grad) for n, q in enumerate(passes, 1)]

    def _target_values(self, batch: Batch, memories: Tensor) -> Tensor:
        """Return the target V of the next observations."""
        actions = batch.continuous_actions
        length = self.workload.sequence_length
        if self.workload.memory_size:  # the next step's memory is not stored, so V takes one step to get it
            _, memories = self.value([obs[::length] for obs in batch.obs], actions[::length], memories)
        values, _ = self.target(batch.next_obs, actions, memories)
        return values

    def __call__(self, batch: Batch, noise: Tensor, rates: Sequence[Rate]) -> list[Tensor]:
        executor = self.executor
        later = executor.later
        obs = batch.obs
        replayed = batch.continuous_actions
        memories, critic_memories = batch.first_memories(self.workload)

        # These passes need only the batch.
        policy = later("policy forward", lambda: Policy(*self.actor(obs, batch.action_masks, memories, noise)))
        value = later("V forward", lambda: self.value(obs, replayed, critic_memories)[0])
        target = later("target", lambda: self._target_values(batch, critic_memories), needs_grad=False)
        q_features = [later("Q forward", partial(encoder, obs)) for encoder in self.q_encoders]

        # Q waits for its features and for any sampled actions. Q always starts from a zero memory.
        q_inputs = [features() for features in q_features] or obs
        sampled = policy().actions if self.workload.continuous else replayed
        q_arguments = q_inputs, sampled, replayed, torch.zeros_like(critic_memories)
        q_passes = [later("Q forward", partial(q, *q_arguments), needs_grad) for q, needs_grad in self.q_passes]
        q1_sampled, q1_replayed, q2_sampled, q2_replayed = (q for outputs in q_passes for q in outputs())

        values = Values(q1_sampled, q1_replayed, q2_sampled, q2_replayed, value(), target())
        with executor.phase("losses"):
            losses = executor.losses(
                sac_losses,
                policy=policy(),
                values=values,
                batch=batch,
                log_coefs=self.log_coefs,
                constants=self.constants,
            )

        critics = [losses.q1, losses.q2, losses.value]
        executor.descend(rates[0], policy=[losses.policy], value=critics, entropy=[losses.entropy])
        executor.update_targets()

        with executor.phase("statistics"):
            discrete_coef, continuous_coef = (log_coef.detach().exp().mean() for log_coef in self.log_coefs)
        return [losses.policy, losses.value, losses.q1, losses.q2, discrete_coef, continuous_coef]


class Sac(Algorithm):
    """Soft actor-critic, as ML-Agents 1.1.0 computes it."""

    recorder = SacRecorder
    networks = SacNetworks
    update = SacUpdate

    def noise_size(self, workload: Workload) -> int:
        return workload.continuous

    def ordinary_state(self, start: Checkpoint, workload: Workload) -> Checkpoint:
        coefficients = {
            "log_discrete": torch.linspace(-0.6, -1.5, len(workload.branches), device="cpu"),
            "log_continuous": torch.tensor([-0.2], device="cpu"),
        }
        return start | {COEFFICIENTS: coefficients}

    def sections_without_gradient(self, workload: Workload) -> list[str]:
        has_no_choice = not workload.continuous and max(workload.branches) == 1  # the entropy is then always zero
        return [COEFFICIENTS] if has_no_choice else []

    def extreme_states(self, start: Checkpoint, workload: Workload, make_rows: MakeRows) -> Iterator[Case]:
        """Yield cases until each of `EXTREME_HEADS` has been set on a continuous action."""
        size = workload.continuous
        for turn in range(math.ceil(len(EXTREME_HEADS) / size) if size else 1):
            policy = dict(start[POLICY])
            rows = make_rows(turn)
            if size:
                heads = [EXTREME_HEADS[(turn * size + axis) % len(EXTREME_HEADS)] for axis in range(size)]
                for head, biases in zip(("log_sigma", "mu"), zip(*heads, strict=True), strict=True):
                    name = f"{GAUSSIAN}.{head}"
                    policy[f"{name}.bias"] = torch.tensor(biases, device="cpu")
                    policy[f"{name}.weight"] = 0.1 * policy[f"{name}.weight"]
            rows["dones"][::4] = 1
            yield start | {POLICY: policy}, rows
