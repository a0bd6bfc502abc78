"""One step of an LSTM's gates, for all sequences.

Rows are whole sequences, one after the other. A row of gates holds the input, forget, candidate and output gates,
as in torch. A memory is a hidden state followed by a cell state.
"""

from sacnb.engines.native.compiler import Kernel, Matrix, f32, part
from sacnb.engines.native.kernels import sigmoid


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
    width, length = outputs.shape[1], outputs.shape[0] // memories.shape[0]
    for sequence in range(memories.shape[0]):
        row, hidden, cell = sequence * length + step, memories[sequence], memories[sequence, width:]
        into, forget, candidate, out = gates[row], gates[row, width:], gates[row, 2 * width :], gates[row, 3 * width :]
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
    width, length = errors.shape[1], errors.shape[0] // by_cells.shape[0]
    for sequence in range(by_cells.shape[0]):
        row, by_cell = sequence * length + step, by_cells[sequence]
        into, forget, candidate, out = gates[row], gates[row, width:], gates[row, 2 * width :], gates[row, 3 * width :]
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
