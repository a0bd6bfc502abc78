"""Calls the kernels in the order of the update, over buffers that are allocated once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  (loads the BLAS that the kernels call, so that threadpoolctl finds it)
from threadpoolctl import ThreadpoolController
from torch import Tensor

from sacnb.optimizations.native import dense, heads
from sacnb.optimizations.native.dense import Array
from sacnb.optimizations.native.flat import FlatState
from sacnb.optimizations.threads import lane_slices, run_on_threads
from sacnb.sac.agent import SAC
from sacnb.sac.batch import Batch
from sacnb.sac.clock import PhaseClock
from sacnb.workloads.workload import Workload

NO_GRADIENTS = np.empty(0, np.float32)


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def _blas_threads(count: int) -> Iterator[None]:
    """threadpoolctl's own context manager would cost a tenth of a small update."""
    changed = [(library, before) for library in _blas_libraries() if (before := library.get_num_threads()) != count]
    for library, _ in changed:
        library.set_num_threads(count)
    try:
        yield
    finally:
        for library, before in changed:
            library.set_num_threads(before)


def _floats(*shape: int) -> Array:
    return np.empty(shape, np.float32)


def _array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.numpy())


class PolicyPass:
    """The actor on a fixed number of rows."""

    def __init__(self, flat: FlatState, workload: Workload, rows: int) -> None:
        self.flat, self.table = flat, flat.tables["actor"]
        self.inputs, self.head = _floats(rows, self.table[0, 1]), _floats(rows, self.table[-1, 2])
        self.hidden, self.slopes = _floats(2, workload.num_layers, rows, workload.hidden_units)
        self.actions, self.sigmas = _floats(2, rows, workload.continuous)
        self.log_probs, self.probabilities = _floats(rows), _floats(rows, sum(workload.branches))

    def gather(self, obs: Sequence[Array], result: Array) -> None:
        column = 0
        for values, normalizer in zip(obs, self.flat.normalizers, strict=True):
            dense.normalize(values, *normalizer, result, column)
            column += values.shape[1]

    def run(self, noise: Array, allowed: Array) -> None:
        dense.forward(self.flat.weights, self.table, self.inputs, self.hidden, self.slopes, self.head)
        outputs = self.actions, self.sigmas, self.log_probs, self.probabilities
        heads.sample(self.head, noise, allowed, self.flat.bounds, *outputs)


class Lane:
    """Takes some rows through every pass and leaves their gradients. The critics take turns in one scratch space."""

    def __init__(self, flat: FlatState, workload: Workload, clock: PhaseClock, rows: slice, gradients: Array) -> None:
        self.flat, self.clock, self.rows, self.gradients = flat, clock, rows, gradients
        count, signals = rows.stop - rows.start, workload.reward_signals
        self.policy = PolicyPass(flat, workload, count)
        self.signals = np.array([(signal.gamma, signal.ends_with_episode) for signal in signals], np.float32)
        self.scratch = tuple(_floats(2, workload.num_layers, count, workload.hidden_units))
        self.next_inputs, self.head_errors = np.empty_like(self.policy.inputs), np.empty_like(self.policy.head)
        start, width, units = flat.tables["q1"][0]
        self.features = width - workload.continuous
        self.action_weights = flat.weights[start : start + width * units].reshape(units, width)[:, self.features :]
        self.q_inputs = _floats(count, width) if workload.continuous else self.policy.inputs
        self.q1, self.q2, self.replayed_q, self.q_errors = _floats(4, count, flat.tables["q1"][-1, 2])
        self.values, self.targets, self.value_errors = _floats(3, count, len(signals))
        self.by_log_coef = flat.view(gradients, "entropy")

    def _forward(self, phase: str, network: str, inputs: Array, outputs: Array) -> None:
        with self.clock(phase):
            dense.forward(self.flat.weights, self.flat.tables[network], inputs, *self.scratch, outputs)

    def _backward(self, network: str, inputs: Array, errors: Array) -> None:
        with self.clock("value backward + step"):
            dense.backward(self.flat.weights, self.flat.tables[network], inputs, *self.scratch, errors, self.gradients)

    def _through_sampled_actions(self, noise: Array, row_weights: Array) -> None:
        """Q1 and Q2 on the policy's actions, and the way back from Q1 to the means and log-sigmas."""
        flat, policy = self.flat, self.policy
        self.q_inputs[:, : self.features], self.q_inputs[:, self.features :] = policy.inputs, policy.actions
        self._forward("Q forward", "q2", self.q_inputs, self.q2)
        self._forward("Q forward", "q1", self.q_inputs, self.q1)
        with self.clock("policy backward + step"):
            heads.policy_by_q(policy.probabilities, row_weights, self.q_errors)
            dense.backward(flat.weights, flat.tables["q1"], self.q_inputs, *self.scratch, self.q_errors, NO_GRADIENTS)
            by_action = self.scratch[0][0] @ self.action_weights
            heads.gaussian_errors(
                policy.head,
                noise,
                policy.actions,
                policy.sigmas,
                by_action,
                row_weights,
                flat.log_coefs,
                self.head_errors,
            )

    def run(self, batch: Batch, noise: Tensor, rewards: Array, row_weights: Array, weight: float) -> list[float]:
        """This lane's share of the policy, value, Q1 and Q2 losses."""
        flat, policy, rows = self.flat, self.policy, self.rows
        with self.clock("conversion"):
            policy.gather([_array(values)[rows] for values in batch.obs], policy.inputs)
            policy.gather([_array(values)[rows] for values in batch.next_obs], self.next_inputs)
            draws, allowed, row_weights = _array(noise)[rows], _array(batch.action_masks)[rows], row_weights[rows]
            outcomes = rewards[:, rows].copy(), _array(batch.dones)[rows], _array(batch.discrete_actions)[rows]
        self._forward("target", "target", self.next_inputs, self.targets)
        with self.clock("policy forward"):
            policy.run(draws, allowed)
        q_outputs = self.q1, self.q2
        if draws.size:
            self._through_sampled_actions(draws, row_weights)
            self.q_inputs[:, self.features :] = batch.continuous_actions.numpy()[rows]
            q_outputs = self.replayed_q, self.replayed_q
        q_losses = []
        for network, q in zip(("q1", "q2"), q_outputs, strict=True):
            self._forward("Q forward", network, self.q_inputs, q)
            with self.clock("losses"):
                q_losses.append(
                    heads.q_loss(q, self.targets, *outcomes, self.signals, flat.bounds, weight, self.q_errors)
                )
            self._backward(network, self.q_inputs, self.q_errors)
        self._forward("V forward", "value", policy.inputs, self.values)
        with self.clock("losses"):
            losses = heads.policy_and_value_losses(
                self.q1, self.q2, self.values, policy.log_probs, policy.probabilities, allowed, flat.bounds,
                flat.log_coefs, row_weights, weight, self.head_errors, self.value_errors, self.by_log_coef,
            )  # fmt: skip
        self._backward("value", policy.inputs, self.value_errors)
        with self.clock("policy backward + step"):
            dense.backward(
                flat.weights,
                policy.table,
                policy.inputs,
                policy.hidden,
                policy.slopes,
                self.head_errors,
                self.gradients,
            )
        return [*losses, *q_losses]


class NativeUpdate:
    def __init__(self, sac: SAC) -> None:
        self.workload, self.plan, self.clock = sac.workload, sac.plan, sac.clock
        self.flat = FlatState(sac)
        self._allocate(self.workload.rows)

    def _allocate(self, rows: int) -> None:
        shares = lane_slices(rows, self.plan.lanes)
        self.gradients = np.zeros((len(shares), len(self.flat.weights)), np.float32)
        self.lanes = [
            Lane(self.flat, self.workload, self.clock, *own) for own in zip(shares, self.gradients, strict=True)
        ]

    def _step(self, lane: int, learning_rate: float) -> None:
        """Adam and the soft update on this lane's share of each network."""
        flat, lanes = self.flat, len(self.lanes)
        with self.clock("fused steps"):
            for name, group in (("entropy", 2), ("actor", 0), ("q1", 1), ("q2", 1), ("value", 1)):
                whole = flat.ranges[name]
                own = slice(len(whole) * lane // lanes, len(whole) * (lane + 1) // lanes)
                first, last = whole.start + own.start, whole.start + own.stop
                dense.adam(flat.state, self.gradients, first, last, learning_rate, float(flat.steps[group]))
            dense.blend(flat.view(flat.weights, "target")[own], flat.weights[first:last], self.workload.tau)

    def __call__(self, batch: Batch, noise: Tensor, learning_rate: float) -> list[float]:
        with self.clock("conversion"):
            real = batch.masks.numpy() != 0
            if len(real) != self.lanes[-1].rows.stop:
                self._allocate(len(real))
            count = int(np.count_nonzero(real))
            rewards = np.array([batch.rewards[signal.name].numpy() for signal in self.workload.reward_signals])
            inputs = batch, noise, rewards, real / max(count, 1), min(count, 1) / len(real)
        with _blas_threads(self.plan.threads):
            losses = run_on_threads([partial(lane.run, *inputs) for lane in self.lanes])
        self.flat.steps += 1
        run_on_threads([partial(self._step, lane, learning_rate) for lane in range(len(self.lanes))])
        with self.clock("statistics"):
            *discrete, continuous = np.exp(self.flat.log_coefs).tolist()
            return [*map(sum, zip(*losses, strict=True)), sum(discrete) / max(len(discrete), 1), continuous]


class NativeActing:
    def __init__(self, sac: SAC) -> None:
        self.workload, self.flat, self.threads = sac.workload, sac.updater.flat, sac.plan.threads
        self.policy = PolicyPass(self.flat, self.workload, 1)

    def __call__(self, obs: Sequence[Array], action_masks: Array, memories: Array, noise: Array) -> Sequence[Array]:
        if len(noise) != len(self.policy.inputs):
            self.policy = PolicyPass(self.flat, self.workload, len(noise))
        policy = self.policy
        policy.gather([np.ascontiguousarray(values, np.float32) for values in obs], policy.inputs)
        with _blas_threads(self.threads):
            policy.run(noise, np.ascontiguousarray(action_masks, np.float32))
        return policy.actions.copy(), memories, policy.sigmas.copy(), policy.probabilities.copy()
