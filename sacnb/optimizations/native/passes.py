"""Every forward and backward pass of one lane, as one kernel that holds no interpreter lock."""

import numpy as np

from sacnb.optimizations.native import heads
from sacnb.optimizations.native.dense import Array, backward, f32, forward, kernel, part

ACTOR, Q1, Q2, VALUE, TARGET = range(5)


@part
def _copy_columns(source: Array, first: int, target: Array, place: int, count: int) -> None:
    for row in range(len(source)):
        old, new = source[row, first:], target[row, place:]
        for column in range(count):
            new[column] = old[column]


@kernel
def act(
    weights: Array, tables: Array, bounds: Array, inputs: Array, noise: Array, allowed: Array
) -> tuple[Array, Array, Array, Array]:
    scratch = np.empty((2, tables.shape[1] - 1, len(inputs), tables[ACTOR, 0, 2]), f32)
    return heads.sample(forward(weights, tables[ACTOR], inputs, scratch[0], scratch[1]), noise, allowed, bounds)


@kernel
def lane_gradients(
    model: tuple[Array, ...], columns: tuple[Array, ...], batch: tuple[int, int], lane: tuple[int, int],
    scratch: Array, gradients: Array,
) -> tuple[float, float, float, float]:  # fmt: skip
    """The gradients of the rows `lane` within the rows `batch`, and their share of the four reported losses."""
    weights, tables, log_coefs, bounds, signals = model
    first, last = batch[0] + lane[0], batch[0] + lane[1]
    inputs, next_inputs, replayed = columns[0][first:last], columns[1][first:last], columns[2][first:last]
    taken, allowed, rewards = columns[3][first:last], columns[4][first:last], columns[5][first:last]
    dones, noise, masks = columns[6][first:last], columns[7][first:last], columns[8]
    rows, features, size, width = last - first, inputs.shape[1], noise.shape[1], scratch.shape[3]

    real = 0
    for row in range(batch[0], batch[1]):
        real += masks[row] != 0
    weight, row_weights = min(real, 1) / (batch[1] - batch[0]), np.empty(rows, f32)
    for row in range(rows):
        row_weights[row] = (masks[first + row] != 0) / max(real, 1)

    # The actor keeps its layers' values until the end; the critics take turns in the other half of the scratch.
    actor_hidden, actor_slopes, hidden, slopes = scratch[0], scratch[1], scratch[2], scratch[3]
    targets = forward(weights, tables[TARGET], next_inputs, hidden, slopes)
    head = forward(weights, tables[ACTOR], inputs, actor_hidden, actor_slopes)
    actions, sigmas, log_probs, probabilities = heads.sample(head, noise, allowed, bounds)
    head_errors = np.empty(head.shape, f32)

    q_inputs, q1, q2 = inputs, head, head  # each gets its real value below
    if size:
        q_inputs = np.empty((rows, features + size), f32)
        _copy_columns(inputs, np.intp(0), q_inputs, np.intp(0), features)
        _copy_columns(actions, np.intp(0), q_inputs, features, size)
        q2 = forward(weights, tables[Q2], q_inputs, hidden, slopes)
        q1 = forward(weights, tables[Q1], q_inputs, hidden, slopes)
        by_q1 = heads.policy_by_q(q1, probabilities, row_weights)
        backward(weights, tables[Q1], q_inputs, hidden, slopes, by_q1, gradients[:0])
        start, action_weights = tables[Q1, 0, 0], np.empty((width, size), f32)
        first_layer = weights[start : start + width * (features + size)].reshape((width, features + size))
        _copy_columns(first_layer, features, action_weights, np.intp(0), size)
        by_action = np.dot(hidden[0], action_weights, np.empty((rows, size), f32))
        heads.gaussian_errors(head, noise, actions, sigmas, by_action, row_weights, log_coefs, head_errors)
        _copy_columns(replayed, np.intp(0), q_inputs, features, size)

    q1_loss = q2_loss = 0.0
    for network in (Q1, Q2):
        q = forward(weights, tables[network], q_inputs, hidden, slopes)
        loss, by_q = heads.q_loss(q, targets, rewards, dones, taken, signals, bounds, weight)
        backward(weights, tables[network], q_inputs, hidden, slopes, by_q, gradients)
        if network == Q1:
            q1, q1_loss = q1 if size else q, loss
        else:
            q2, q2_loss = q2 if size else q, loss

    values = forward(weights, tables[VALUE], inputs, hidden, slopes)
    policy_loss, value_loss, by_value = heads.policy_and_value_losses(
        q1, q2, values, log_probs, probabilities, allowed, bounds, log_coefs, row_weights, weight,
        head_errors, gradients[len(gradients) - len(log_coefs) :],
    )  # fmt: skip
    backward(weights, tables[VALUE], inputs, hidden, slopes, by_value, gradients)
    backward(weights, tables[ACTOR], inputs, actor_hidden, actor_slopes, head_errors, gradients)
    return policy_loss, value_loss, q1_loss, q2_loss
