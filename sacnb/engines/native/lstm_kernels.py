"""The steps of an LSTM that depend on each other. The products with its inputs are made for all steps at once.

Rows are whole sequences, one after the other. A row of gates holds the input, forget, candidate and output gates,
as in torch. A memory is a hidden state followed by a cell state.
"""

from sacnb.engines.native.compiler import Kernel, Matrix, Vector, f32, part
from sacnb.engines.native.kernels import sigmoid


@part
def tanh(x: f32) -> f32:
    return f32(2) * sigmoid(f32(2) * x) - f32(1)


@part
def add_products(left: Matrix, first: int, step: int, right: Matrix, result: Matrix) -> None:
    """`result += left @ right` on every `step`th row. Four rows of `right` serve them all while in the cache."""
    depth, width = right.shape
    for k in range(0, depth - 3, 4):
        a, b, c, d = right[k], right[k + 1], right[k + 2], right[k + 3]
        for row in range(first, left.shape[0], step):
            w, x, y, z, total = left[row, k], left[row, k + 1], left[row, k + 2], left[row, k + 3], result[row]
            for column in range(width):
                total[column] = total[column] + w * a[column] + x * b[column] + y * c[column] + z * d[column]
    for k in range(depth - depth % 4, depth):
        for row in range(first, left.shape[0], step):
            for column in range(width):
                result[row, column] += left[row, k] * right[k, column]


@Kernel
def prepare(weights: Matrix, bias: Vector, second_bias: Vector, transposed: Matrix, both_biases: Vector) -> None:
    for gate in range(weights.shape[0]):
        both_biases[gate] = bias[gate] + second_bias[gate]
        for unit in range(weights.shape[1]):
            transposed[unit, gate] = weights[gate, unit]


@Kernel
def forward(
    gates: Matrix, transposed: Matrix, bias: Vector, memories: Matrix, hidden_before: Matrix, cells_before: Matrix,
    squashed_cells: Matrix, outputs: Matrix,
) -> None:  # fmt: skip
    """`gates` come with the inputs' share, and leave activated. `memories` has a row per sequence, and moves on."""
    width, length = outputs.shape[1], outputs.shape[0] // memories.shape[0]
    for step in range(length):
        for sequence in range(memories.shape[0]):
            row, hidden, cell = sequence * length + step, memories[sequence], memories[sequence, width:]
            for unit in range(width):
                hidden_before[row, unit] = hidden[unit]
            for unit in range(width):
                cells_before[row, unit] = cell[unit]
        add_products(hidden_before, step, length, transposed, gates)
        for sequence in range(memories.shape[0]):
            row, hidden, cell = sequence * length + step, memories[sequence], memories[sequence, width:]
            own, forget, candidate, out = (
                gates[row],
                gates[row, width:],
                gates[row, 2 * width :],
                gates[row, 3 * width :],
            )
            for gate in range(4 * width):
                own[gate] += bias[gate]
            for unit in range(width):
                candidate[unit] *= f32(2)  # for its tanh
            for gate in range(4 * width):
                own[gate] = sigmoid(own[gate])
            for unit in range(width):
                candidate[unit] = f32(2) * candidate[unit] - f32(1)
            for unit in range(width):
                cell[unit] = forget[unit] * cell[unit] + own[unit] * candidate[unit]
            for unit in range(width):
                squashed_cells[row, unit] = tanh(cell[unit])
            for unit in range(width):
                outputs[row, unit] = out[unit] * squashed_cells[row, unit]
            for unit in range(width):
                hidden[unit] = outputs[row, unit]


@Kernel
def backward(
    errors: Matrix, gates: Matrix, weights: Matrix, cells_before: Matrix, squashed_cells: Matrix, by_cells: Matrix
) -> None:
    """The gates' errors take their place. `by_cells` is scratch, with a row per sequence."""
    width, length = errors.shape[1], errors.shape[0] // by_cells.shape[0]
    for sequence in range(by_cells.shape[0]):
        for unit in range(width):
            by_cells[sequence, unit] = 0
    for step in range(length - 1, -1, -1):
        for sequence in range(by_cells.shape[0]):
            row, by_cell = sequence * length + step, by_cells[sequence]
            into, forget, candidate, out = (
                gates[row],
                gates[row, width:],
                gates[row, 2 * width :],
                gates[row, 3 * width :],
            )
            by_hidden, squashed, before = errors[row], squashed_cells[row], cells_before[row]
            for unit in range(width):
                by_cell[unit] += by_hidden[unit] * out[unit] * (f32(1) - squashed[unit] * squashed[unit])
            for unit in range(width):
                out[unit] = by_hidden[unit] * squashed[unit] * out[unit] * (f32(1) - out[unit])
            for unit in range(width):
                let_in, offered = into[unit], candidate[unit]
                into[unit] = by_cell[unit] * offered * let_in * (f32(1) - let_in)
                candidate[unit] = by_cell[unit] * let_in * (f32(1) - offered * offered)
            for unit in range(width):
                by_cell[unit] *= forget[unit]
                forget[unit] = by_cell[unit] * before[unit] * (f32(1) - forget[unit])
        if step:
            add_products(gates[1:], step - 1, length, weights, errors)
