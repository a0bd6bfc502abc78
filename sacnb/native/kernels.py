"""The kernels that all algorithms share: batch gathering, activations, softmax, Adam and LSTM steps.

`bounds` gives the edges of the branches among all choices.

For the LSTM, rows are whole sequences, one after the other. A row of gates is the input, forget, candidate and output
gates, as in torch. A memory is a hidden state followed by a cell state.
"""

import math

import numpy as np

from sacnb.core.networks import BLOCKED_LOGIT
from sacnb.core.strategies import ADAM_EPSILON, BETA1, BETA2

from .compiler import Choices, Indices, Kernel, Levels, Matrix, Totals, Vector, f32, subroutine

# Numba computes with a plain number in float64.
ZERO = f32(0)
ONE = f32(1)
TWO = f32(2)
CLIP = f32(5)
BRIGHTEST = f32(255)


@subroutine
def exp(x: f32) -> f32:
    """Return the exponential of x, accurate to float32 rounding within ±60.

    It uses a polynomial, because a call to the library would keep the surrounding loops from vectorizing.
    """
    x = min(max(x, f32(-60)), f32(60))
    power = np.rint(x * f32(1.44269504))
    remainder = x - power * f32(0.693359375) + power * f32(2.12194440e-4)  # ln 2 in two parts
    series = f32(1 / 24) + remainder * (f32(1 / 120) + remainder * (f32(1 / 720) + remainder * f32(1 / 5040)))
    series = ONE + remainder * (ONE + remainder * (f32(1 / 2) + remainder * (f32(1 / 6) + remainder * series)))
    return series * np.int32((np.int32(power) + 127) << 23).view(f32)


@subroutine
def sigmoid(x: f32) -> f32:
    return ONE / (ONE + exp(-x))


@subroutine
def tanh(x: f32) -> f32:
    return TWO * sigmoid(TWO * x) - ONE


@Kernel
def gather(source: Matrix, rows: Indices, target: Matrix, first_column: int) -> None:
    """Copy the given `rows` of `source` into `target`, starting at `first_column`."""
    for row in range(len(target)):
        source_row = source[rows[row]]
        target_row = target[row, first_column:]
        for column in range(source.shape[1]):
            target_row[column] = source_row[column]


@Kernel
def gather_levels(source: Levels, rows: Indices, target: Matrix, first_column: int) -> None:
    """Gather images that are stored as bytes, and scale them to [0, 1]."""
    for row in range(len(target)):
        source_row = source[rows[row]]
        target_row = target[row, first_column:]
        for column in range(source.shape[1]):
            target_row[column] = f32(source_row[column]) / BRIGHTEST


@Kernel
def add_block(gradients: Vector, losses: Totals, all_gradients: Vector, all_losses: Totals, earlier: int) -> None:
    """Add one block's gradients and losses to those of the `earlier` blocks."""
    for place in range(len(gradients)):
        all_gradients[place] = gradients[place] + (all_gradients[place] if earlier else ZERO)
    for place in range(len(losses)):
        all_losses[place] = losses[place] + (all_losses[place] if earlier else 0.0)


@Kernel
def normalize(features: Matrix, first_column: int, mean: Vector, spread: Vector, count: Indices, scale: Vector) -> None:
    """Standardize one observation's columns in place, and clip them to [-5, 5]. `scale` is scratch space."""
    for column in range(len(mean)):
        scale[column] = math.sqrt(spread[column] / f32(count[0]))
    for row in range(len(features)):
        values = features[row, first_column:]
        for column in range(len(mean)):
            value = (values[column] - mean[column]) / scale[column]
            values[column] = -CLIP if value < -CLIP else CLIP if value > CLIP else value


@Kernel
def weigh_rows(masks: Vector, own_masks: Vector, masked: Vector, unmasked: Totals) -> None:
    """Write a lane's row weights for a mean over the whole batch, whose `masks` mark the real rows.

    `masked` gets each row's weight in a mean that skips padding, and `unmasked` the one weight in a mean that counts
    it.
    """
    real = 0
    for row in range(len(masks)):
        real += masks[row] != 0
    for row in range(len(masked)):
        masked[row] = 1 / real if own_masks[row] != 0 else 0.0
    unmasked[0] = 1 / len(masks) if real else 0.0


@Kernel
def swish(values: Vector, slopes: Vector) -> None:
    """Apply swish to `values` in place, and write its derivative into `slopes`."""
    for place in range(len(values)):
        gate = sigmoid(values[place])
        values[place] = output = values[place] * gate
        slopes[place] = gate + output * (ONE - gate)


@Kernel
def scale(values: Vector, factors: Vector) -> None:
    for place in range(len(values)):
        values[place] *= factors[place]


@Kernel
def one_hot(taken: Choices, bounds: Indices, one_hot_actions: Matrix) -> None:
    """Write the one-hot encoding of each branch's `taken` choice into `one_hot_actions`."""
    for row in range(len(taken)):
        for branch in range(taken.shape[1]):
            for choice in range(bounds[branch], bounds[branch + 1]):
                one_hot_actions[row, choice] = choice - bounds[branch] == taken[row, branch]


@Kernel
def masked_softmax(head: Matrix, first_logit: int, allowed: Matrix, bounds: Indices, probabilities: Matrix) -> None:
    """Write each branch's softmax over its allowed choices."""
    for row, softmax in enumerate(probabilities):
        for branch in range(len(bounds) - 1):
            choices = range(bounds[branch], bounds[branch + 1])
            highest = f32(-math.inf)
            total = ZERO
            for choice in choices:
                mask = allowed[row, choice]
                logit = head[row, first_logit + choice] * mask + f32(BLOCKED_LOGIT) * (ONE - mask)
                softmax[choice] = logit
                highest = max(highest, logit)
            for choice in choices:
                share = math.exp(softmax[choice] - highest)
                softmax[choice] = share
                total += share
            for choice in choices:
                softmax[choice] /= total


@Kernel
def adam(state: Matrix, gradients: Matrix, start: int, stop: int, step: Vector, rates: Totals, block: Vector) -> None:
    """Take one Adam step on columns `start:stop` of `state`, whose rows are the weights and the two moments.

    The lanes' gradients are summed in the scratch array `block`.
    """
    count = np.float64(step[0])
    rate = f32(rates[0] / (1 - BETA1**count))
    correction = f32(1 / math.sqrt(1 - BETA2**count))
    for first in range(start, stop, len(block)):
        total = gradients[0, first : min(first + len(block), stop)]
        for lane in range(1, len(gradients)):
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
            means[place] = mean = ZERO if abs(mean) < f32(1e-30) else mean
            squares[place] = square = ZERO if square < f32(1e-34) else square
            weights[place] -= rate * mean / (math.sqrt(square) * correction + f32(ADAM_EPSILON))


@Kernel
def blend(targets: Vector, sources: Vector, tau: float) -> None:
    """Move `targets` towards `sources` by the fraction `tau`: the soft update."""
    for place in range(len(targets)):
        targets[place] += f32(tau) * (sources[place] - targets[place])


@Kernel
def lstm_step(
    step: int, gates: Matrix, memories: Matrix, hidden_before: Matrix, cells_before: Matrix, squashed_cells: Matrix,
    outputs: Matrix,
) -> None:  # fmt: skip
    """Run one LSTM step for all sequences: activate the step's `gates` in place, and advance `memories`.

    `memories` has a row per sequence. Each loop touches few arrays, or the compiler would not vectorize it.
    """
    width = outputs.shape[1]
    length = len(outputs) // len(memories)
    for sequence in range(len(memories)):
        row = sequence * length + step
        hidden = memories[sequence]
        cell = memories[sequence, width:]
        input_gate = gates[row]
        forget = gates[row, width:]
        candidate = gates[row, 2 * width :]
        output_gate = gates[row, 3 * width :]
        for unit in range(width):
            hidden_before[row, unit] = hidden[unit]
            candidate[unit] *= TWO  # for its tanh
        for gate in range(4 * width):
            gates[row, gate] = sigmoid(gates[row, gate])
        for unit in range(width):
            cells_before[row, unit] = cell[unit]
            candidate[unit] = TWO * candidate[unit] - ONE
        for unit in range(width):
            cell[unit] = forget[unit] * cell[unit] + input_gate[unit] * candidate[unit]
        for unit in range(width):
            squashed_cells[row, unit] = tanh(cell[unit])
        for unit in range(width):
            hidden[unit] = outputs[row, unit] = output_gate[unit] * squashed_cells[row, unit]


@Kernel
def lstm_step_gradients(
    step: int, errors: Matrix, gates: Matrix, cells_before: Matrix, squashed_cells: Matrix, grad_cells: Matrix
) -> None:
    """Backpropagate one LSTM step for all sequences: replace the step's `gates` with their gradients.

    `grad_cells` is the gradient with respect to each sequence's cell state. It is moved back by one step.
    """
    width = errors.shape[1]
    length = len(errors) // len(grad_cells)
    for sequence in range(len(grad_cells)):
        row = sequence * length + step
        grad_cell = grad_cells[sequence]
        input_gate = gates[row]
        forget = gates[row, width:]
        candidate = gates[row, 2 * width :]
        output_gate = gates[row, 3 * width :]
        grad_hidden = errors[row]
        squashed = squashed_cells[row]
        cell_before = cells_before[row]
        for unit in range(width):
            grad_cell[unit] += grad_hidden[unit] * output_gate[unit] * (ONE - squashed[unit] * squashed[unit])
        for unit in range(width):
            output_gate[unit] = grad_hidden[unit] * squashed[unit] * output_gate[unit] * (ONE - output_gate[unit])
        for unit in range(width):
            input_value = input_gate[unit]
            candidate_value = candidate[unit]
            input_gate[unit] = grad_cell[unit] * candidate_value * input_value * (ONE - input_value)
            candidate[unit] = grad_cell[unit] * input_value * (ONE - candidate_value * candidate_value)
        for unit in range(width):
            grad_cell[unit] *= forget[unit]
            forget[unit] = grad_cell[unit] * cell_before[unit] * (ONE - forget[unit])
