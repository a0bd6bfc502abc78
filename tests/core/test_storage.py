"""A replay buffer's memory follows the rows that it holds."""

import tracemalloc

import numpy as np
import pytest
from probing import all_rows

import sacnb
from sacnb.core.rows import synthetic_rows


def consecutive(workload, rows, random):
    """As an agent's steps: each `next_obs` is the following `obs`, and bytes cannot hold an image."""
    columns = synthetic_rows(workload, rows + 1, random)
    frames = columns["obs/0"] + np.float32(1e-4)
    return {name: values[:-1] for name, values in columns.items()} | {"obs/0": frames[:-1], "next_obs/0": frames[1:]}


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("variant", ["baseline", "tensor_replay", "fast"])
@pytest.mark.parametrize("shape", [[1, 84, 84], [5000], [50, 100]])
def test_a_large_observation_is_stored_once_and_read_out_without_a_second_copy(tiny, variant, shape):
    workload = tiny.resized(observations=[shape])
    replay = sacnb.build(workload, variant, capacity=10**9).replay
    columns = consecutive(workload, 2000, np.random.default_rng(0))

    def fill():
        for first in range(0, 2000, 5):  # a short time_horizon
            replay.add({name: values[first : first + 5] for name, values in columns.items()})

    assert peak_bytes(fill) < 1.15 * columns["obs/0"].nbytes
    assert peak_bytes(lambda: sum(1 for _ in replay.chunks())) < 0.25 * columns["obs/0"].nbytes
    assert all(np.array_equal(values, columns[name]) for name, values in all_rows(replay).items())


def test_a_million_3dball_transitions_fit_in_110_megabytes():
    workload = sacnb.load_workload("3DBall")
    replay = sacnb.build(workload, "fast", capacity=10**9).replay
    columns = consecutive(workload, 10_000, np.random.default_rng(0))
    for _ in range(100):
        replay.add(columns)
    assert sum(field.nbytes for field in replay.fields.values()) < 110e6


@pytest.mark.parametrize("size", [5, 300])
def test_native_follows_storage_that_grows_and_wraps(tiny, size):
    workload = tiny.resized(observations=[size])
    random = np.random.default_rng(0)
    baseline, native = (sacnb.build(workload, variant, capacity=3000) for variant in ("baseline", "fast"))
    for rows in (20, 1, 500, 2000, 900):
        columns = consecutive(workload, rows, random)
        for learner in (baseline, native):
            learner.replay.add(columns)
        assert native.step() == pytest.approx(baseline.step(), rel=1e-4)
