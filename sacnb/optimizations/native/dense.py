"""Kernels for dense swish networks whose weights lie in one flat buffer, and for Adam.

A network is a table with one row per layer: where its weights start, its inputs and its outputs. The weights are
stored as torch stores them, (outputs, inputs), with the biases right after. The last layer is the linear head.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import njit

from sacnb.core.strategies import ADAM_EPSILON, BETA1, BETA2

# Fused multiply-adds are the only liberty taken with the arithmetic, so a NaN stays a NaN.
_compiled: Any = partial(njit, error_model="numpy", fastmath={"contract"}, no_cfunc_wrapper=True)  # type: ignore[call-overload]
kernel = _compiled(cache=True, nogil=True)
part = _compiled(no_cpython_wrapper=True)  # compiles sooner, but only a kernel may call it
Array = np.ndarray
f32 = np.float32


@part
def _sigmoid(x: f32) -> f32:
    """Within float32 rounding of the true value. A call to exp would keep the loops around it from vectorizing."""
    x = min(max(-x, f32(-60)), f32(60))
    power = np.rint(x * f32(1.44269504))
    r = x - power * f32(0.693359375) + power * f32(2.12194440e-4)  # ln 2 in two parts
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return f32(1) / (f32(1) + series * np.int32((np.int32(power) + 127) << 23).view(f32))


@part
def _layer(buffer: Array, table: Array, index: int) -> tuple[Array, Array]:
    start, inputs, outputs = table[index, 0], table[index, 1], table[index, 2]
    end = start + inputs * outputs
    return buffer[start:end].reshape((outputs, inputs)), buffer[end : end + outputs]


@part
def forward(weights: Array, table: Array, inputs: Array, hidden: Array, slopes: Array) -> Array:
    """The head's outputs. Keeps each hidden layer's values and slopes for `backward`."""
    outputs = np.empty((len(inputs), table[-1, 2]), f32)
    for index in range(len(table)):
        weight, bias = _layer(weights, table, index)
        is_head = index == len(table) - 1
        result = outputs if is_head else hidden[index]
        np.dot(hidden[index - 1] if index else inputs, weight.T, result)
        for row in range(len(result)):
            values = result[row]
            if is_head:
                for unit in range(len(values)):
                    values[unit] += bias[unit]
            else:
                slope = slopes[index, row]
                for unit in range(len(values)):
                    total = values[unit] + bias[unit]
                    gate = _sigmoid(total)
                    values[unit] = total * gate
                    slope[unit] = gate + total * gate * (f32(1) - gate)
    return outputs


@part
def backward(
    weights: Array, table: Array, inputs: Array, hidden: Array, slopes: Array, errors: Array, gradients: Array
) -> None:
    """From the loss's derivative by the outputs to the weights' gradients, unless `gradients` is empty.

    It overwrites `hidden`; afterwards `hidden[0]` is the derivative by the first layer's sums.
    """
    for index in range(len(table) - 1, -1, -1):
        below = hidden[index - 1] if index else inputs
        if len(gradients):
            by_weight, by_bias = _layer(gradients, table, index)
            np.dot(errors.T, below, by_weight)
            for unit in range(len(by_bias)):
                by_bias[unit] = 0
            for row in range(len(errors)):
                for unit in range(len(by_bias)):
                    by_bias[unit] += errors[row, unit]
        if index:
            np.dot(errors, _layer(weights, table, index)[0], below)
            errors = below
            values, slope = below.ravel(), slopes[index - 1].ravel()
            for place in range(len(values)):
                values[place] *= slope[place]


@kernel
def normalize(values: Array, mean: Array, spread: Array, count: Array, result: Array, first_column: int) -> None:
    """Write one observation into its columns of `result`; as it is, if `count` is 0."""
    steps = f32(count[()])
    scale = np.empty(len(spread), f32)
    for column in range(len(scale)):
        scale[column] = np.sqrt(spread[column] / steps)
    for row in range(len(values)):
        target = result[row, first_column:]
        if steps:
            for column in range(values.shape[1]):
                value = (values[row, column] - mean[column]) / scale[column]
                target[column] = f32(-5) if value < -5 else f32(5) if value > 5 else value
        else:
            for column in range(values.shape[1]):
                target[column] = values[row, column]


@part
def _adam(state: Array, gradients: Array, start: int, stop: int, learning_rate: float, step: float) -> None:
    """One step on a range of `state` (weights, means, squares), with the gradients of all lanes added up."""
    rate, correction = f32(learning_rate / (1 - BETA1**step)), f32((1 - BETA2**step) ** -0.5)
    for first in range(start, stop, 2048):  # in blocks, so that the sum is still in the cache when it is used
        last = min(first + 2048, stop)
        total = gradients[0, first:last]
        for lane in range(1, len(gradients)):
            other = gradients[lane, first:last]
            for place in range(len(total)):
                total[place] += other[place]
        weights, means, squares = state[0, first:last], state[1, first:last], state[2, first:last]
        for place in range(len(total)):
            mean = means[place] + f32(1 - BETA1) * (total[place] - means[place])
            square = f32(BETA2) * squares[place] + f32(1 - BETA2) * total[place] * total[place]
            # A moment that decays without gradients would turn denormal, which many processors compute slowly.
            means[place] = mean = f32(0) if abs(mean) < f32(1e-30) else mean
            squares[place] = square = f32(0) if square < f32(1e-34) else square
            weights[place] -= rate * mean / (np.sqrt(square) * correction + f32(ADAM_EPSILON))


@kernel
def step(state: Array, gradients: Array, ranges: Array, steps: Array, learning_rate: float, tau: float) -> None:
    """Adam on each of `ranges` (start, stop, optimizer) but the last, which is the target of the one before."""
    for index in range(len(ranges) - 1):
        _adam(state, gradients, ranges[index, 0], ranges[index, 1], learning_rate, float(steps[ranges[index, 2]]))
    values, targets = state[0, ranges[-2, 0] : ranges[-2, 1]], state[0, ranges[-1, 0] : ranges[-1, 1]]
    for place in range(len(targets)):
        targets[place] += f32(tau) * (values[place] - targets[place])
