"""SAC's native loss head: its kernels and the order of its passes. sacnb/core/sac/losses.py is the reference.

The actor's output is the means, then the log-sigmas, then the logits. A Q output is each reward signal's choices in
turn; without discrete actions there is one choice. `grad_x` is a loss's gradient with respect to x.
"""

import math
from typing import cast

import numpy as np

from sacnb.core.algorithm import LearnerState
from sacnb.core.networks import EPSILON, LOG_SIGMA_RANGE, Critic
from sacnb.core.sac.losses import DISCRETE_ENTROPY_SHARE
from sacnb.core.sac.networks import SacNetworks

from .compiler import Array, Indices, Kernel, Matrix, Totals, Vector, f32
from .lane import Decision, Lane
from .network import Network

MIN_LOG_SIGMA, MAX_LOG_SIGMA = LOG_SIGMA_RANGE
DENSITY_OFFSET = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)  # the Gaussian's constant, and log 4 from tanh's slope


@Kernel
def sample(head: Matrix, noise: Matrix, actions: Matrix, sigmas: Matrix, log_probs: Vector) -> None:
    """Write tanh-squashed Gaussian actions for the given noise, with their sigmas and each row's log-probability."""
    size = noise.shape[1]
    for row in range(len(head)):
        log_prob = 0.0
        for axis in range(size):
            sigma = math.exp(min(max(head[row, size + axis], MIN_LOG_SIGMA), MAX_LOG_SIGMA))
            offset = noise[row, axis] * sigma
            drawn = head[row, axis] + offset
            decay = math.exp(-2 * abs(drawn))  # gives both tanh and the log of its slope
            actions[row, axis] = math.copysign((1 - decay) / (1 + decay), drawn)
            sigmas[row, axis] = sigma
            log_prob += 2 * abs(drawn) - offset * offset / (2 * sigma * sigma + EPSILON) - DENSITY_OFFSET
            log_prob -= math.log((sigma + EPSILON) / ((1 + decay) * (1 + decay)))
        log_probs[row] = log_prob


@Kernel
def q_loss(
    q: Matrix, targets: Matrix, rewards: Matrix, dones: Vector, one_hot_actions: Matrix, signals: Matrix, branches: int,
    uniform_weight: Totals, grad_q: Matrix, loss: Totals,
) -> None:  # fmt: skip
    """Write one Q network's loss and its gradient `grad_q`.

    A row of `signals` is (gamma, ends_with_episode).
    """
    choices = q.shape[1] // len(signals)
    weight = uniform_weight[0] / len(signals)
    total = 0.0
    for row in range(len(q)):
        for signal, (gamma, ends_with_episode) in enumerate(signals):
            first = signal * choices
            not_done = 1 - ends_with_episode * dones[row]
            backup = rewards[row, signal] + not_done * gamma * targets[row, signal]
            error = -backup if branches else q[row, first] - backup
            for choice, is_taken in enumerate(one_hot_actions[row]):
                if is_taken:
                    error += q[row, first + choice] / branches
            grad_q[row, first] = weight * error
            for choice, is_taken in enumerate(one_hot_actions[row]):
                grad_q[row, first + choice] = weight * error / branches if is_taken else 0.0
            total += 0.5 * weight * error * error
    loss[0] = total


@Kernel
def policy_grad_q(probabilities: Matrix, row_weights: Vector, signals: int, grad_q1: Matrix) -> None:
    """Write the policy loss's gradient with respect to Q1 on the sampled actions. A hybrid policy counts Q1 twice."""
    choices = probabilities.shape[1]
    for row in range(len(grad_q1)):
        for column in range(grad_q1.shape[1]):
            share = 2 * (probabilities[row, column % choices] + EPSILON) if choices else 1.0
            grad_q1[row, column] = -row_weights[row] * share / signals


@Kernel
def gaussian_gradients(
    head: Matrix, noise: Matrix, actions: Matrix, sigmas: Matrix, grad_action: Matrix, row_weights: Vector,
    log_coef: Vector, grad_head: Matrix,
) -> None:  # fmt: skip
    """Write the policy loss's gradient with respect to the means and log-sigmas into `grad_head`."""
    size = noise.shape[1]
    coef = math.exp(log_coef[0])
    for row in range(len(head)):
        weight = row_weights[row] * coef
        for axis in range(size):
            action = actions[row, axis]
            sigma = sigmas[row, axis]
            draw = noise[row, axis]
            grad_drawn = grad_action[row, axis] * (1 - action * action) + weight * 2 * action
            variance = 2 * sigma * sigma + EPSILON
            grad_sigma = -weight * (2 * draw * draw * sigma * EPSILON / (variance * variance) + 1 / (sigma + EPSILON))
            log_sigma = head[row, size + axis]
            is_clamped = log_sigma < MIN_LOG_SIGMA or log_sigma > MAX_LOG_SIGMA
            grad_head[row, axis] = grad_drawn
            grad_head[row, size + axis] = 0.0 if is_clamped else (grad_drawn * draw + grad_sigma) * sigma


@Kernel
def categorical_gradients(
    q1: Matrix, probabilities: Matrix, allowed: Matrix, bounds: Indices, log_coefs: Vector, row_weights: Vector,
    discrete_log_terms: Vector, grad_head: Matrix, grad_log_coef: Vector,
) -> None:  # fmt: skip
    """Write the discrete actions' alpha * log p into `discrete_log_terms`, and their gradients.

    `grad_head` gets the policy loss's gradient with respect to the logits, and `grad_log_coef` the entropy loss's with
    respect to the log-coefficients.
    """
    choices = probabilities.shape[1]
    signals = q1.shape[1] // choices
    first_logit = grad_head.shape[1] - choices
    q_count = 2 if first_logit else 1  # a hybrid policy counts Q1 twice
    for branch, log_coef in enumerate(log_coefs):
        branch_choices = range(bounds[branch], bounds[branch + 1])
        coef = math.exp(log_coef)
        entropy_target = DISCRETE_ENTROPY_SHARE * math.log(len(branch_choices))
        shortfall = 0.0
        for row, softmax in enumerate(probabilities):
            grad_logits = grad_head[row, first_logit:]
            negative_entropy = 0.0
            expected = 0.0
            for choice in branch_choices:
                mean_q = 0.0
                # Rounded as torch rounds it: in a branch with one choice, that rounding is the whole entropy.
                with_epsilon = float(f32(softmax[choice] + EPSILON))
                log_prob = math.log(with_epsilon)
                for signal in range(signals):
                    mean_q += q1[row, signal * choices + choice] / signals
                negative_entropy += with_epsilon * log_prob
                grad_logits[choice] = row_weights[row] * (coef * (log_prob + 1) - q_count * mean_q)
                expected += softmax[choice] * grad_logits[choice]
            for choice in branch_choices:  # back through the softmax and the mask
                grad_logits[choice] = softmax[choice] * (grad_logits[choice] - expected) * allowed[row, choice]
            discrete_log_terms[row] = (discrete_log_terms[row] if branch else 0.0) + coef * negative_entropy
            shortfall += row_weights[row] * (negative_entropy + entropy_target)
        grad_log_coef[branch] = -shortfall / len(log_coefs)


@Kernel
def expectation(q: Matrix, probabilities: Matrix, expected: Matrix) -> None:
    """Write each reward signal's expected Q: the probability-weighted sum over the choices of all branches."""
    choices = probabilities.shape[1]
    for row in range(len(q)):
        for signal in range(expected.shape[1]):
            total = 0.0
            for choice in range(choices):
                total += q[row, signal * choices + choice] * (probabilities[row, choice] + EPSILON)
            expected[row, signal] = total


@Kernel
def policy_and_value_losses(
    q1: Matrix, q2: Matrix, values: Matrix, log_probs: Vector, discrete_log_terms: Vector, log_coef: Vector, size: int,
    branches: int, row_weights: Vector, uniform_weight: Totals, grad_value: Matrix, grad_log_coef: Vector,
    losses: Totals,
) -> None:  # fmt: skip
    """Write the policy and value losses, and the gradients with respect to V and the continuous log-coefficient.

    With discrete actions, `q1` and `q2` are the expected Qs.
    """
    signals = values.shape[1]
    coef = math.exp(log_coef[0])
    weight = uniform_weight[0] / signals
    q_count = 2 if size and branches else 1
    policy_loss = value_loss = shortfall = 0.0
    for row in range(len(values)):
        continuous_log_term = coef * log_probs[row]
        shortfall += row_weights[row] * (log_probs[row] - size)
        policy_loss += row_weights[row] * (discrete_log_terms[row] + continuous_log_term)
        for signal in range(signals):
            policy_loss -= row_weights[row] * q_count * q1[row, signal] / signals
            least = min(q1[row, signal], q2[row, signal])
            if branches:  # with hybrid actions ML-Agents adds the continuous term
                backup = (least - discrete_log_terms[row]) / branches + continuous_log_term
            else:
                backup = least - continuous_log_term
            error = values[row, signal] - backup
            grad_value[row, signal] = weight * error
            value_loss += 0.5 * weight * error * error
    grad_log_coef[0] = -shortfall
    losses[0] = policy_loss
    losses[1] = value_loss


class _Passes:
    """One lane's SAC passes. The constructor records the actor's forward pass.

    The actor keeps its hidden activations until its backward pass, which comes last. The critics share scratch buffers.
    """

    def __init__(self, lane: Lane, networks: SacNetworks) -> None:
        self.lane = lane
        self.networks = networks
        self.size = lane.workload.continuous
        self.branches = len(lane.workload.branches)
        self.signals = len(lane.workload.reward_signals)
        self.allowed = lane.column("action_masks")
        self.actor = Network(lane, networks.actor, "policy head", "actor", lane.memories("memories"))
        self.head = self.actor.forward(self.actor.encode())
        self.actions = lane.buffer(self.size)
        self.sigmas = lane.buffer(self.size)
        self.log_probs = lane.buffer()
        if self.size:
            lane.record(sample, self.head, lane.noise, self.actions, self.sigmas, self.log_probs)
        self.probabilities = lane.probabilities(self.head, 2 * self.size, self.allowed)

    def _critic(self, module: Critic, name: str, memories: str | None = None) -> Network:
        """Return a pass through a critic. It starts from the column `memories`, or from zeros, as Q always does."""
        return Network(self.lane, module, name, "critic", self.lane.memories(memories))

    def _target_values(self) -> Array:
        """Record the target V of the next observations, and return its buffer."""
        lane = self.lane
        memories = lane.memories("critic_memories")
        if memories.size:  # the next step's memory is not stored, so V takes one step to get it
            value = Network(lane, self.networks.value, "V", "critic", memories)
            value.forward(value.encode()[:: lane.length])
            memories = value.next_memories
        target = Network(lane, self.networks.target, "target V", "critic", memories)
        return target.forward(target.encode("next_obs"))

    def _q_inputs(self, index: int, actions: Array) -> Array:
        """Record the inputs of Q1 or Q2. Its features are computed once, for the stored and the sampled actions."""
        features = self._q_features[index]
        return self.lane.joined("Q inputs", [features, actions]) if self.size else features

    def _train_q(self, uniform_weight: Array, losses: Array) -> list[Array]:
        """Record the losses and gradients of Q1 and Q2 on the stored actions; return both outputs."""
        lane = self.lane
        values = []
        targets = self._target_values()
        signals = np.array([(signal.gamma, signal.ends_with_episode) for signal in lane.workload.reward_signals], f32)
        stored = lane.by_signal("rewards"), lane.column("dones"), lane.one_hot_actions()
        actions = lane.column("continuous_actions")
        self._q_features = []
        for index, module in enumerate((self.networks.q1, self.networks.q2)):
            critic = self._critic(module, f"Q{index + 1} replayed")
            self._q_features.append(critic.encode())
            q = critic.forward(self._q_inputs(index, actions))
            grad_q = lane.scratch("by Q", *q.shape)
            lane.record(q_loss, q, targets, *stored, signals, self.branches, uniform_weight, grad_q, losses[index:])
            critic.backward(grad_q)
            values.append(q)
        return values

    def _differentiate_continuous_policy(self, row_weights: Array, grad_head: Array) -> list[Array]:
        """Record Q1 and Q2 on the sampled actions, and the policy's gradient through Q1; return both outputs."""
        lane = self.lane
        q2 = self._critic(self.networks.q2, "Q2 sampled").forward(self._q_inputs(1, self.actions))
        critic = self._critic(self.networks.q1, "Q1 sampled")
        q1 = critic.forward(self._q_inputs(0, self.actions))
        grad_q = lane.scratch("by Q", *q1.shape)
        grad_action = lane.buffer(self.size)
        lane.record(policy_grad_q, self.probabilities, row_weights, self.signals, grad_q)
        critic.backward(grad_q, learns=False, grad_inputs=grad_action)
        log_coef = lane.weights(self.networks.log_continuous_coef)
        lane.record(
            gaussian_gradients,
            self.head,
            lane.noise,
            self.actions,
            self.sigmas,
            grad_action,
            row_weights,
            log_coef,
            grad_head,
        )
        return [q1, q2]

    def _differentiate_discrete_policy(
        self, qs: list[Array], row_weights: Array, discrete_log_terms: Array, grad_head: Array
    ) -> list[Array]:
        """Record the policy loss's gradient with respect to the logits; return the expected Q1 and Q2."""
        lane = self.lane
        log_coefs = self.networks.log_discrete_coefs
        lane.record(
            categorical_gradients, qs[0], self.probabilities, self.allowed, lane.bounds, lane.weights(log_coefs),
            row_weights, discrete_log_terms, grad_head, lane.gradients(log_coefs),
        )  # fmt: skip
        expected = [lane.buffer(self.signals) for _ in qs]
        for q, result in zip(qs, expected, strict=True):
            lane.record(expectation, q, self.probabilities, result)
        return expected

    def differentiate(self) -> Array:
        """Record the remaining passes and all gradients; return the buffer of the policy, value, Q1 and Q2 losses."""
        lane = self.lane
        log_coef = self.networks.log_continuous_coef
        row_weights, uniform_weight = lane.row_weights()
        losses = np.zeros(4)  # policy, value, Q1, Q2
        grad_head = lane.buffer(self.head.shape[1])
        discrete_log_terms = lane.buffer()
        qs = self._train_q(uniform_weight, losses[2:])
        if self.size:
            qs = self._differentiate_continuous_policy(row_weights, grad_head)
        if self.branches:
            qs = self._differentiate_discrete_policy(qs, row_weights, discrete_log_terms, grad_head)
        value = self._critic(self.networks.value, "V", "critic_memories")
        values = value.forward(value.encode())
        grad_value = lane.buffer(self.signals)
        lane.record(
            policy_and_value_losses, *qs, values, self.log_probs, discrete_log_terms, lane.weights(log_coef), self.size,
            self.branches, row_weights, uniform_weight, grad_value, lane.gradients(log_coef), losses,
        )  # fmt: skip
        value.backward(grad_value)
        self.actor.backward(grad_head)
        return losses


class SacHead:
    """SAC's `LossHead`."""

    def __init__(self, state: LearnerState) -> None:
        self.networks = cast(SacNetworks, state.networks)
        self.log_discrete = self.networks.log_discrete_coefs.detach().numpy()
        self.log_continuous = self.networks.log_continuous_coef.detach().numpy()

    def decide(self, lane: Lane) -> Decision:
        passes = _Passes(lane, self.networks)
        return Decision(passes.actions, passes.actor.next_memories, passes.sigmas, passes.probabilities)

    def differentiate(self, lane: Lane) -> Array:
        return _Passes(lane, self.networks).differentiate()

    def statistics(self, losses: list[float]) -> list[float]:
        discrete = [math.exp(log_coef) for log_coef in self.log_discrete.tolist()]
        return [*losses, sum(discrete) / max(len(discrete), 1), math.exp(self.log_continuous.item())]
