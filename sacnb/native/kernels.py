"""The kernels that every algorithm needs: for batches, dense layers, discrete actions and Adam.

One step of an LSTM's gates, for all sequences.

Rows are whole sequences, one after the other. A row of gates holds the input, forget, candidate and output gates,
as in torch. A memory is a hidden state followed by a cell state.
"""

import math

import numpy as np

from sacnb.core.networks import BLOCKED_LOGIT
from sacnb.core.strategies import ADAM_EPSILON, BETA1, BETA2

from .compiler import Indices, Kernel, Matrix, Totals, Vector, f32, part


@part
def sigmoid(x: f32) -> f32:
    """Within float32 rounding of the true value. A call to exp would keep the loops around it from vectorizing."""
    x = min(max(-x, f32(-60)), f32(60))
    power = np.rint(x * f32(1.44269504))
    r = x - power * f32(0.693359375) + power * f32(2.12194440e-4)  # ln 2 in two parts
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return f32(1) / (f32(1) + series * np.int32((np.int32(power) + 127) << 23).view(f32))


@Kernel
def gather(source: Matrix, rows: Indices, target: Matrix, first_column: int) -> None:
    for row in range(target.shape[0]):
        old = source[rows[row]]
        new = target[row, first_column:]
        for column in range(source.shape[1]):
            new[column] = old[column]


@Kernel
def normalize(features: Matrix, first_column: int, mean: Vector, spread: Vector, count: Indices, scale: Vector) -> None:
    """One observation's columns, in place. `scale` is scratch."""
    for column in range(len(mean)):
        scale[column] = math.sqrt(spread[column] / f32(count[0]))
    for row in range(features.shape[0]):
        values = features[row, first_column:]
        for column in range(len(mean)):
            value = (values[column] - mean[column]) / scale[column]
            values[column] = f32(-5) if value < f32(-5) else f32(5) if value > f32(5) else value


@Kernel
def weigh_rows(masks: Vector, first_row: int, masked: Vector, unmasked: Totals) -> None:
    """From the whole batch's masks, what each of a lane's rows counts for in a mean without padding, and with it."""
    real = 0
    for row in range(len(masks)):
        real += masks[row] != 0
    for row in range(len(masked)):
        masked[row] = 1 / real if masks[first_row + row] != 0 else 0.0
    unmasked[0] = 1 / len(masks) if real else 0.0


@Kernel
def swish(values: Vector, slopes: Vector) -> None:
    for place in range(len(values)):
        gate = sigmoid(values[place])
        values[place] = output = values[place] * gate
        slopes[place] = gate + output * (f32(1) - gate)


@Kernel
def scale(values: Vector, factors: Vector) -> None:
    for place in range(len(values)):
        values[place] *= factors[place]


@Kernel
def masked_softmax(head: Matrix, first_logit: int, allowed: Matrix, bounds: Indices, probabilities: Matrix) -> None:
    """`bounds` holds the edges of the branches."""
    for row in range(head.shape[0]):
        for branch in range(len(bounds) - 1):
            first = bounds[branch]
            last = bounds[branch + 1]
            highest = f32(-math.inf)
            total = f32(0)
            for choice in range(first, last):
                mask = allowed[row, choice]
                logit = head[row, first_logit + choice] * mask + f32(BLOCKED_LOGIT) * (f32(1) - mask)
                probabilities[row, choice] = logit
                highest = max(highest, logit)
            for choice in range(first, last):
                probabilities[row, choice] = share = math.exp(probabilities[row, choice] - highest)
                total += share
            for choice in range(first, last):
                probabilities[row, choice] /= total


@Kernel
def adam(state: Matrix, gradients: Matrix, start: int, stop: int, step: Vector, rates: Totals, block: Vector) -> None:
    """One step on a range of `state` (weights, means, squares). The lanes' gradients are added up in `block`."""
    count = np.float64(step[0])
    rate = f32(rates[0] / (1 - BETA1**count))
    correction = f32(1 / math.sqrt(1 - BETA2**count))
    for first in range(start, stop, len(block)):
        total = gradients[0, first : min(first + len(block), stop)]
        for lane in range(1, gradients.shape[0]):
            other = gradients[lane, first:]
            for place in range(len(total)):
                block[place] = total[place] + other[place]
            total = block[: len(total)]
        weights = state[0, first:]
        means = state[1, first:]
        squares = state[2, first:]
        for place in range(len(total)):
            mean = means[place] + f32(1 - BETA1) * (total[place] - means[place])
            square = f32(BETA2) * squares[place] + f32(1 - BETA2) * total[place] * total[place]
            # A moment that decays without gradients would turn denormal, which many processors compute slowly.
            means[place] = mean = f32(0) if abs(mean) < f32(1e-30) else mean
            squares[place] = square = f32(0) if square < f32(1e-34) else square
            weights[place] -= rate * mean / (math.sqrt(square) * correction + f32(ADAM_EPSILON))


@Kernel
def blend(targets: Vector, sources: Vector, tau: float) -> None:
    for place in range(len(targets)):
        targets[place] += f32(tau) * (sources[place] - targets[place])


@part
def tanh(x: f32) -> f32:
    return f32(2) * sigmoid(f32(2) * x) - f32(1)


@Kernel
def forward(
    step: int, gates: Matrix, memories: Matrix, hidden_before: Matrix, cells_before: Matrix, squashed_cells: Matrix,
    outputs: Matrix,
) -> None:  # fmt: skip
    """The step's `gates` leave activated. `memories` has a row per sequence, and moves on.

    Each loop touches few arrays, or the compiler would not vectorize it.
    """
    width = outputs.shape[1]
    length = outputs.shape[0] // memories.shape[0]
    for sequence in range(memories.shape[0]):
        row = sequence * length + step
        hidden = memories[sequence]
        cell = memories[sequence, width:]
        into = gates[row]
        forget = gates[row, width:]
        candidate = gates[row, 2 * width :]
        out = gates[row, 3 * width :]
        for unit in range(width):
            hidden_before[row, unit] = hidden[unit]
            candidate[unit] *= f32(2)  # for its tanh
        for gate in range(4 * width):
            gates[row, gate] = sigmoid(gates[row, gate])
        for unit in range(width):
            cells_before[row, unit] = cell[unit]
            candidate[unit] = f32(2) * candidate[unit] - f32(1)
        for unit in range(width):
            cell[unit] = forget[unit] * cell[unit] + into[unit] * candidate[unit]
        for unit in range(width):
            squashed_cells[row, unit] = tanh(cell[unit])
        for unit in range(width):
            hidden[unit] = outputs[row, unit] = out[unit] * squashed_cells[row, unit]


@Kernel
def backward(
    step: int, errors: Matrix, gates: Matrix, cells_before: Matrix, squashed_cells: Matrix, by_cells: Matrix
) -> None:
    """The gates' errors take their place. `by_cells` has a row per sequence, and moves back."""
    width = errors.shape[1]
    length = errors.shape[0] // by_cells.shape[0]
    for sequence in range(by_cells.shape[0]):
        row = sequence * length + step
        by_cell = by_cells[sequence]
        into = gates[row]
        forget = gates[row, width:]
        candidate = gates[row, 2 * width :]
        out = gates[row, 3 * width :]
        by_hidden = errors[row]
        squashed = squashed_cells[row]
        before = cells_before[row]
        for unit in range(width):
            by_cell[unit] += by_hidden[unit] * out[unit] * (f32(1) - squashed[unit] * squashed[unit])
        for unit in range(width):
            out[unit] = by_hidden[unit] * squashed[unit] * out[unit] * (f32(1) - out[unit])
        for unit in range(width):
            let_in = into[unit]
            offered = candidate[unit]
            into[unit] = by_cell[unit] * offered * let_in * (f32(1) - let_in)
            candidate[unit] = by_cell[unit] * let_in * (f32(1) - offered * offered)
        for unit in range(width):
            by_cell[unit] *= forget[unit]
            forget[unit] = by_cell[unit] * before[unit] * (f32(1) - forget[unit])
