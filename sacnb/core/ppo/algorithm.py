"""PPO's `Algorithm`: its recorder, networks and update, and the states that the equivalence check tests."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithm import Algorithm, Case, MakeRows, scheduled
from ..aliases import Array, Columns, NamedFloats
from ..batch import Batch
from ..checkpoint import CATEGORICAL, GAUSSIAN
from ..guard import Checkpoint
from ..networks import EPSILON, POLICY, NamedTensors, gaussian_log_density
from ..recorder import Recorded, Recorder
from ..rows import masks_by_branch
from ..storage import InEpochs
from ..strategies import Rate
from ..torch_engine import TorchExecutor
from ..workload import Workload
from . import PpoSettings
from .losses import VALUE_WEIGHT, log_probs_and_entropy, ppo_losses
from .networks import PpoNetworks

FINAL_EPSILON = 0.1
FINAL_BETA = 1e-5
ACTION_LIMIT = 3
PASS_NAMES = {"policy": "policy", "value": "V", "q": "policy and V"}  # by role

# For the extreme states of the check
LOG_SIGMAS = (-8.0, 3.0, -16.0, 0.0)  # near each epsilon, and where SAC would clamp
LOGITS = (0.0, -2.0, -17.0)  # the last gives a probability below the epsilon
LOG_RATIOS = (-0.7, 0.0, 0.7)  # below the clip, within it and above it
DAMPING = 0.01


def estimated_advantages(rewards: Array, values: Array, gamma: float, lambd: float) -> Array:
    """Return generalized advantage estimates. `values` has one extra entry: the value after the last step."""
    td_errors = rewards + gamma * values[1:] - values[:-1]
    decay = gamma * lambd
    from_the_end = accumulate(reversed(td_errors.tolist()), lambda later, now: now + decay * later)
    return np.array(list(from_the_end), np.float32)[::-1]


class PpoRecorder(Recorder):
    """A recorder that stores advantages and returns, and schedules `num_epoch` epochs once the buffer is full."""

    needs_values = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings = PpoSettings.of(self.workload)
        self.observations_per_step = 2 if self.settings.shared_critic else 1  # a shared normalizer sees each twice
        self.buffers = [self.replay]  # reward modules append a buffer for their columns
        self._advantages: list[Array] = []

    def store(self, columns: Columns, recorded: Sequence[Recorded]) -> None:
        if not self._advantages:
            for buffer in self.buffers:
                buffer.clear()
        signals = self.workload.reward_signals
        advantages, old_values = np.empty((2, len(signals), len(columns["masks"])), np.float32)
        for trajectory, rows, rewards, values in recorded:
            for index, signal in enumerate(signals):
                if trajectory.ended and not trajectory.interrupted and signal.ends_with_episode:
                    values[index, -1] = 0
                estimates = estimated_advantages(rewards[index], values[index], signal.gamma, self.settings.lambd)
                advantages[index, rows] = estimates
                old_values[index, rows] = values[index, :-1]
        for index, signal in enumerate(signals):
            columns[f"old_values/{signal.name}"] = old_values[index]
            columns[f"returns/{signal.name}"] = advantages[index] + old_values[index]
        columns["advantages"] = advantages.mean(axis=0)
        for sequences in self.in_sequences(columns, recorded):
            self._advantages.append(sequences["advantages"])
            for buffer in self.buffers:
                buffer.add(sequences)

    @property
    def is_ready(self) -> bool:
        return bool(self._advantages) and len(self.replay) > self.workload.buffer_size

    def take_updates(self) -> int:
        """Standardize a full buffer's advantages and return its number of updates; return 0 if it is not full.

        The buffer keeps its rows for those updates. The next `store` clears it.
        """
        if not self.is_ready:
            return 0
        advantages = np.concatenate(self._advantages)
        self._advantages = []
        self.replay.overwrite("advantages", (advantages - advantages.mean()) / (advantages.std() + 1e-10))
        return self.settings.num_epoch * (len(advantages) // self.workload.rows)


class PpoUpdate:
    """A callable that runs one PPO update on a minibatch and returns the statistics."""

    def __init__(self, workload: Workload, networks: PpoNetworks, executor: TorchExecutor) -> None:
        self.workload = workload
        self.settings = PpoSettings.of(workload)
        self.executor = executor
        example = executor.example()
        no_sigma = example.masks.new_zeros((1, 0))
        self.log_sigma: Any = networks.actor.continuous[0].log_sigma if workload.continuous else no_sigma
        self.first_choices = torch.tensor(workload.first_choices, device=no_sigma.device)
        memories, critic_memories = example.first_memories(workload)
        arguments = example.obs, example.action_masks, memories, critic_memories.clone()
        self.passes = {
            f"{PASS_NAMES[module.role]} forward": executor.wrap(PASS_NAMES[module.role], module, module.role, arguments)
            for module in executor.q_passes().passes
        }

    def __call__(self, batch: Batch, noise: Tensor, rates: Sequence[Rate]) -> list[Tensor]:
        executor = self.executor
        learning_rate, epsilon, beta = rates

        arguments = batch.obs, batch.action_masks, *batch.first_memories(self.workload)
        passes = [executor.later(phase, partial(forward, *arguments)) for phase, forward in self.passes.items()]
        means, probabilities, values = (output for outputs in passes for output in outputs())

        with executor.phase("losses"):
            sigma = self.log_sigma.exp()
            log_probs, entropy = log_probs_and_entropy(means, sigma, probabilities, batch, self.first_choices)
            returns = torch.stack([batch.returns[signal.name] for signal in self.workload.reward_signals])
            losses = executor.losses(
                ppo_losses,
                log_probs=log_probs,
                entropy=entropy,
                values=values[..., 0],
                returns=returns,
                batch=batch,
                epsilon=epsilon,
            )
            actor_loss = losses.policy - beta * losses.entropy
            critic_loss = VALUE_WEIGHT * losses.value

        executor.descend(
            learning_rate,
            value=[actor_loss + critic_loss] if self.settings.shared_critic else [actor_loss, critic_loss],
        )
        return [losses.policy.abs(), losses.value]


def _gaussian(policy: NamedTensors, rows: Columns, turn: int) -> Array:
    """Set extreme sigmas in `policy`, scale the actions in `rows` to match, and return their log-probabilities."""
    size = rows["continuous_actions"].shape[1]
    log_sigma = torch.tensor([LOG_SIGMAS[(turn * size + axis) % len(LOG_SIGMAS)] for axis in range(size)], device="cpu")
    sigma = log_sigma.exp()
    policy[f"{GAUSSIAN}.log_sigma"] = log_sigma[None]
    policy[f"{GAUSSIAN}.mu.bias"] = torch.zeros_like(sigma)
    policy[f"{GAUSSIAN}.mu.weight"] = DAMPING * sigma[:, None] * policy[f"{GAUSSIAN}.mu.weight"]
    rows["continuous_actions"] *= sigma.numpy()
    return gaussian_log_density(torch.from_numpy(rows["continuous_actions"]), sigma, EPSILON).numpy()


def _branch(policy: NamedTensors, branch: int, allowed: Array, chosen: Array) -> Array:
    """Set extreme logits for one branch of `policy`, and return the log-probabilities of the `chosen` actions."""
    logits = np.resize(np.array(LOGITS, np.float32), allowed.shape[1])
    name = f"{CATEGORICAL}.branches.{branch}"
    policy[f"{name}.bias"] = torch.from_numpy(logits)
    policy[f"{name}.weight"] = DAMPING * policy[f"{name}.weight"]
    return np.log(np.exp(logits[chosen]) / (allowed @ np.exp(logits)) + EPSILON)


def _extreme_case(start: Checkpoint, workload: Workload, rows: Columns, turn: int) -> Case:
    """Return a case whose probability ratios lie below, within and above the clip range.

    The policy is damped until it hardly depends on its input, so that the ratios are known in advance.
    """
    policy = dict(start[POLICY])
    columns = [_gaussian(policy, rows, turn)] if workload.continuous else []
    for branch, allowed in enumerate(masks_by_branch(workload, rows)):
        columns.append(_branch(policy, branch, allowed, rows["discrete_actions"][:, branch]))
    log_ratios = np.random.default_rng(turn).choice(LOG_RATIOS, rows["log_probs"].shape)
    return start | {POLICY: policy}, rows | {"log_probs": (np.column_stack(columns) - log_ratios).astype(np.float32)}


class Ppo(Algorithm):
    """Proximal policy optimization, as ML-Agents 1.1.0 computes it: an actor, a critic and one Adam."""

    recorder = PpoRecorder
    sampler = InEpochs
    networks = PpoNetworks
    update = PpoUpdate

    def for_environment(self, sampled: Array) -> Array:
        return np.minimum(np.maximum(sampled, -ACTION_LIMIT), ACTION_LIMIT) / ACTION_LIMIT  # `clip` is slower

    def rates(self, workload: Workload, progress: float) -> NamedFloats:
        settings = PpoSettings.of(workload)
        return super().rates(workload, progress) | {
            "Policy/Epsilon": scheduled(settings.epsilon_schedule, settings.epsilon, FINAL_EPSILON, progress),
            "Policy/Beta": scheduled(settings.beta_schedule, settings.beta, FINAL_BETA, progress),
        }

    def ordinary_state(self, start: Checkpoint, workload: Workload) -> Checkpoint:
        log_sigma = {f"{GAUSSIAN}.log_sigma": torch.linspace(-0.2, 0.1, workload.continuous, device="cpu")[None]}
        return start | {POLICY: start[POLICY] | log_sigma} if workload.continuous else start

    def extreme_states(self, start: Checkpoint, workload: Workload, make_rows: MakeRows) -> Iterator[Case]:
        """Yield cases until each of `LOG_SIGMAS` has been set on a continuous action.

        A final case has zero advantages, so that only the entropy term gives the actor a gradient.
        """
        turns = math.ceil(len(LOG_SIGMAS) / workload.continuous) if workload.continuous else 1
        for turn in range(turns):
            yield _extreme_case(start, workload, make_rows(turn), turn)
        state, rows = _extreme_case(start, workload, make_rows(turns), 0)
        yield state, rows | {"advantages": np.zeros_like(rows["advantages"])}
