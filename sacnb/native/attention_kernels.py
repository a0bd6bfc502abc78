"""The kernels of self-attention, on packed entities.

The entities of batch row `r` are the packed rows from `starts[r]` to `starts[r + 1]`. `places` has each entity's packed
row, or -1 for padding. A row of `weights` has the attention weights by query, head and key.

Rows are taken by index. To Numba, a row from `enumerate` has an unknown stride, which makes its loops slow.
"""

import math
from typing import Any

import numba
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic

from sacnb.core.layers import ATTENTION_HEADS, COUNT_EPSILON, LEAST_SQUARED_ENTITY, STANDARDIZE_EPSILON
from sacnb.core.settings import ATTENTION_WIDTH

from .compiler import WORD, Choices, Indices, Kernel, Matrix, Vector, f32, reduction, subroutine
from .kernels import ONE, ZERO, exp
from .tile_code import FLOAT, FUSED, broadcast

HEAD_WIDTH = ATTENTION_WIDTH // ATTENTION_HEADS
SCORE_SCALE = ATTENTION_WIDTH**-0.5  # ML-Agents scales by the whole width, not by a head's
HEAD = ir.VectorType(FLOAT, HEAD_WIDTH)


def _head_at(context: Any, builder: ir.IRBuilder, kind: Any, matrix: Any, row: Any, head: Any) -> Any:
    """Emit the address of one head's values in a row. LLVM would not vectorize a loop that is so short."""
    heads = builder.bitcast(context.make_array(kind)(context, builder, matrix).data, HEAD.as_pointer())
    return builder.gep(heads, [builder.add(builder.mul(row, WORD(ATTENTION_HEADS)), head)])


def _typed_dot(typing: Any, head: Any, left: Any, left_row: Any, right: Any, right_row: Any) -> tuple:
    """Return the signature of `head_dot` for these types, and the function that emits its code."""
    kind = left

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> Any:
        head, left, left_row, right, right_row = arguments
        first = builder.load(_head_at(context, builder, kind, left, left_row, head), align=4)
        second = builder.load(_head_at(context, builder, kind, right, right_row, head), align=4)
        name = f"llvm.vector.reduce.fadd.v{HEAD_WIDTH}f32"
        add_up = get_or_insert_function(builder.module, ir.FunctionType(FLOAT, [FLOAT, HEAD]), name)
        return builder.call(add_up, [FLOAT(-0.0), builder.fmul(first, second, flags=FUSED)], fastmath=["reassoc"])

    return numba.float32(numba.int64, kind, numba.int64, kind, numba.int64), emit


def _typed_add(typing: Any, head: Any, target: Any, target_row: Any, source: Any, source_row: Any, times: Any) -> tuple:
    """Return the signature of `head_add` for these types, and the function that emits its code."""
    kind = target

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> None:
        head, target, target_row, source, source_row, times = arguments
        total = _head_at(context, builder, kind, target, target_row, head)
        added = builder.load(_head_at(context, builder, kind, source, source_row, head), align=4)
        factors = broadcast(builder, builder.insert_element(HEAD(None), times, WORD(0)), HEAD_WIDTH)
        scaled = builder.fmul(factors, added, flags=FUSED)
        builder.store(builder.fadd(builder.load(total, align=4), scaled, flags=FUSED), total, align=4)

    return numba.void(numba.int64, kind, numba.int64, kind, numba.int64, numba.float32), emit


head_dot: Any = intrinsic(_typed_dot)  # the dot product of two rows, within one head
head_add: Any = intrinsic(_typed_add)  # adds a multiple of the source's row to the target's, within one head


@reduction
def _mean(values: Vector) -> f32:
    total = ZERO
    for unit in range(len(values)):
        total += values[unit]
    return total / f32(len(values))


@reduction
def _dot(left: Vector, right: Vector) -> f32:
    total = ZERO
    for unit in range(len(left)):
        total += left[unit] * right[unit]
    return total


@subroutine
def _clear(values: Matrix) -> None:
    for row in range(len(values)):
        for unit in range(values.shape[1]):
            values[row, unit] = ZERO


@subroutine
def _add_row(target: Matrix, target_row: int, source: Matrix, source_row: int, times: f32) -> None:
    for head in range(ATTENTION_HEADS):
        head_add(head, target, target_row, source, source_row, times)


@Kernel
def mark_present(entities: Matrix, first: int, places: Choices) -> None:
    """Write 0 or -1 into the `places` of one sensor, which start at column `first`. `entities` has a row for each."""
    count = len(entities) // len(places)
    for row in range(len(places)):
        for slot in range(count):
            entity = entities[row * count + slot]
            places[row, first + slot] = -1 if _dot(entity, entity) < f32(LEAST_SQUARED_ENTITY) else 0


@Kernel
def number_present(places: Choices, starts: Indices, sizes: Indices, choice: Indices) -> None:
    """Number the marked entities, and choose the first of the `sizes` that has room for all."""
    count = 0
    for row in range(len(places)):
        for slot in range(places.shape[1]):
            if places[row, slot] >= 0:
                places[row, slot] = count
                count += 1
        starts[row + 1] = count
    choice[0] = 0
    while sizes[choice[0]] < count:
        choice[0] += 1


@Kernel
def pack(own_terms: Matrix, agent_terms: Matrix, first: int, places: Choices, packed: Matrix) -> None:
    """Write the sum of each present entity's term and its agent's term into the entity's packed row."""
    count = len(own_terms) // len(places)
    for row in range(len(agent_terms)):
        agent_term = agent_terms[row]
        for slot in range(count):
            place = places[row, first + slot]
            if place >= 0:
                own_term = own_terms[row * count + slot]
                for unit in range(len(own_term)):
                    packed[place, unit] = own_term[unit] + agent_term[unit]


@Kernel
def unpack(grad_packed: Matrix, first: int, places: Choices, grad_own: Matrix, grad_agent: Matrix) -> None:
    """Write the gradients of both terms of `pack`."""
    count = len(grad_own) // len(places)
    _clear(grad_own)
    _clear(grad_agent)
    for row in range(len(places)):
        for slot in range(count):
            place = places[row, first + slot]
            if place >= 0:
                _add_row(grad_own, row * count + slot, grad_packed, place, ONE)
                _add_row(grad_agent, row, grad_packed, place, ONE)


@Kernel
def clear_rest(starts: Indices, packed: Matrix) -> None:
    """Zero the packed rows that no entity uses."""
    _clear(packed[starts[-1] :])


@Kernel
def standardize(values: Matrix, added: Matrix, scales: Vector) -> None:
    """Standardize each row in place, and keep its scale. `added` is added first, unless it has no rows."""
    for row in range(len(values)):
        own = values[row]
        if len(added):
            _add_row(values, row, added, row, ONE)
        mean = _mean(own)
        for unit in range(len(own)):
            own[unit] -= mean
        scales[row] = scale = ONE / math.sqrt(_dot(own, own) / f32(len(own)) + f32(STANDARDIZE_EPSILON))
        for unit in range(len(own)):
            own[unit] *= scale


@Kernel
def standardize_gradients(errors: Matrix, outputs: Matrix, scales: Vector) -> None:
    """Replace the gradient of `standardize`'s outputs with that of its inputs."""
    for row in range(len(errors)):
        error = errors[row]
        output = outputs[row]
        mean = _mean(error)
        along = _dot(error, output) / f32(len(error))
        scale = scales[row]
        for unit in range(len(error)):
            error[unit] = scale * (error[unit] - mean - along * output[unit])


@subroutine
def _softmax(scores: Vector, count: int) -> None:
    """Apply the softmax to each run of `count` scores, whose highest is already zero."""
    for place in range(len(scores)):
        scores[place] = exp(scores[place])
    for first in range(0, len(scores), max(count, 1)):
        shares = scores[first : first + count]
        factor = ONE / (_mean(shares) * f32(count))
        for key in range(count):
            shares[key] *= factor


@Kernel
def attend(queries: Matrix, keys: Matrix, values: Matrix, starts: Indices, weights: Matrix, attended: Matrix) -> None:
    """Write the attention weights among each batch row's entities, and the values that they mix."""
    _clear(attended)
    for row in range(len(weights)):
        own = weights[row]
        first = starts[row]
        count = starts[row + 1] - first
        for run in range(count * ATTENTION_HEADS):
            query, head = divmod(run, ATTENTION_HEADS)
            scores = own[run * count :]
            highest = f32(-math.inf)
            for key in range(count):
                scores[key] = score = f32(SCORE_SCALE) * head_dot(head, queries, first + query, keys, first + key)
                highest = max(highest, score)
            for key in range(count):
                scores[key] -= highest
        _softmax(own[: count * count * ATTENTION_HEADS], count)
        for query in range(count):
            shares = own[query * count * ATTENTION_HEADS :]
            for key in range(count):
                for head in range(ATTENTION_HEADS):
                    head_add(head, attended, first + query, values, first + key, shares[head * count + key])


@Kernel
def attend_gradients(
    errors: Matrix, queries: Matrix, keys: Matrix, values: Matrix, starts: Indices, weights: Matrix,
    grad_weights: Vector, grad_queries: Matrix, grad_keys: Matrix, grad_values: Matrix,
) -> None:  # fmt: skip
    """Write the gradients of `attend`'s inputs. `grad_weights` is scratch space for one query and head."""
    _clear(grad_queries)
    _clear(grad_keys)
    _clear(grad_values)
    for row in range(len(weights)):
        own = weights[row]
        first = starts[row]
        count = starts[row + 1] - first
        for run in range(count * ATTENTION_HEADS):
            query, head = divmod(run, ATTENTION_HEADS)
            shares = own[run * count : (run + 1) * count]
            for key in range(count):
                grad_weights[key] = head_dot(head, errors, first + query, values, first + key)
                head_add(head, grad_values, first + key, errors, first + query, shares[key])
            expected = _dot(shares, grad_weights)
            for key in range(count):
                grad_score = f32(SCORE_SCALE) * shares[key] * (grad_weights[key] - expected)
                head_add(head, grad_queries, first + query, keys, first + key, grad_score)
                head_add(head, grad_keys, first + key, queries, first + query, grad_score)


@Kernel
def pool(packed: Matrix, starts: Indices, means: Matrix) -> None:
    """Write the mean of each batch row's entities."""
    _clear(means)
    for row in range(len(means)):
        share = f32(1 / (starts[row + 1] - starts[row] + COUNT_EPSILON))
        for place in range(starts[row], starts[row + 1]):
            _add_row(means, row, packed, place, share)


@Kernel
def pool_gradients(errors: Matrix, starts: Indices, grad_packed: Matrix) -> None:
    """Write the gradient of `pool`'s inputs."""
    _clear(grad_packed)
    for row in range(len(errors)):
        share = f32(1 / (starts[row + 1] - starts[row] + COUNT_EPSILON))
        for place in range(starts[row], starts[row + 1]):
            _add_row(grad_packed, place, errors, row, share)
