"""Hands batches to the kernels, and spreads them over the lanes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  (loads the BLAS that the kernels call, so that threadpoolctl finds it)
from threadpoolctl import ThreadpoolController
from torch import Tensor

from sacnb.core.batch import Batch, equal_slices
from sacnb.learner import SAC
from sacnb.optimizations.native import dense, passes
from sacnb.optimizations.native.dense import Array
from sacnb.optimizations.native.flat import FlatState
from sacnb.optimizations.threads import run_on_threads

_BLAS_IS_SET = threading.Lock()


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def _blas_threads(count: int) -> Iterator[None]:
    """threadpoolctl's own context manager would cost a tenth of a small update."""
    if not _BLAS_IS_SET.acquire(blocking=False):  # the count is the process's, and another thread will restore it
        yield
        return
    changed = [(library, before) for library in _blas_libraries() if (before := library.get_num_threads()) != count]
    for library, _ in changed:
        library.set_num_threads(count)
    try:
        yield
    finally:
        for library, before in changed:
            library.set_num_threads(before)
        _BLAS_IS_SET.release()


def _array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.numpy())


def _features(flat: FlatState, obs: Sequence[Array]) -> Array:
    """The normalized observations, side by side."""
    result, column = np.empty((len(obs[0]), flat.features), np.float32), 0
    for values, normalizer in zip(obs, flat.normalizers, strict=True):
        dense.normalize(values, *normalizer, result, column)
        column += values.shape[1]
    return result


class NativeUpdate:
    def __init__(self, sac: SAC) -> None:
        self.workload, self.plan, self.clock = sac.workload, sac.plan, sac.clock
        self.flat = flat = FlatState(sac)
        signals = np.array([(each.gamma, each.ends_with_episode) for each in self.workload.reward_signals], np.float32)
        self.model = flat.weights, flat.tables, flat.log_coefs, flat.bounds, signals
        self._allocate(self.workload.rows)

    def _allocate(self, rows: int) -> None:
        depth, width = self.workload.num_layers, self.workload.hidden_units
        shares = [(share.start, share.stop) for share in equal_slices(rows, self.plan.lanes)]
        self.rows = rows
        self.gradients = np.zeros((len(shares), len(self.flat.weights)), np.float32)
        self.lanes = [
            ((first, last), np.empty((4, depth, last - first, width), np.float32), gradients)
            for (first, last), gradients in zip(shares, self.gradients, strict=True)
        ]
        self.step_shares = [self.flat.share(lane, len(shares)) for lane in range(len(shares))]

    def _pass(self, *arguments: Any) -> tuple[float, ...]:
        with self.clock("fused passes"):
            return passes.lane_gradients(self.model, *arguments)

    def _step(self, share: Array, learning_rate: float) -> None:
        with self.clock("fused steps"):
            dense.step(self.flat.state, self.gradients, share, self.flat.steps, learning_rate, self.workload.tau)

    def _update(self, columns: tuple[Array, ...], rows: tuple[int, int], learning_rate: float) -> list[float]:
        losses = run_on_threads([partial(self._pass, columns, rows, *lane) for lane in self.lanes])
        self.flat.steps += 1
        run_on_threads([partial(self._step, share, learning_rate) for share in self.step_shares])
        with self.clock("statistics"):
            *discrete, continuous = np.exp(self.flat.log_coefs).tolist()
            return [*map(sum, zip(*losses, strict=True)), sum(discrete) / max(len(discrete), 1), continuous]

    def __call__(self, batch: Batch, noise: Tensor, learning_rate: float, updates: int) -> list[list[float]]:
        rows = len(noise) // updates
        if rows != self.rows:
            self._allocate(rows)
        with self.clock("conversion"):
            rewards = np.array([batch.rewards[signal.name].numpy() for signal in self.workload.reward_signals])
            columns = (
                _features(self.flat, list(map(_array, batch.obs))),
                _features(self.flat, list(map(_array, batch.next_obs))),
                *map(_array, (batch.continuous_actions, batch.discrete_actions, batch.action_masks)),
                np.ascontiguousarray(rewards.T),
                *map(_array, (batch.dones, noise, batch.masks)),
            )
        with _blas_threads(self.plan.threads):
            return [self._update(columns, (first, first + rows), learning_rate) for first in range(0, len(noise), rows)]


class NativeActing:
    def __init__(self, sac: SAC) -> None:
        self.flat, self.threads = sac.updater.flat, sac.plan.threads

    def __call__(self, obs: Sequence[Array], action_masks: Array, memories: Array, noise: Array) -> Sequence[Array]:
        flat = self.flat
        inputs = _features(flat, [np.ascontiguousarray(values, np.float32) for values in obs])
        allowed = np.ascontiguousarray(action_masks, np.float32)
        with _blas_threads(self.threads):
            actions, sigmas, _, probabilities = passes.act(
                flat.weights, flat.tables, flat.bounds, inputs, noise, allowed
            )
        return actions, memories, sigmas, probabilities
