"""The native engine's plumbing: its tape, its products and its cache."""

import importlib.util
import sys
import warnings

import numba
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import sacnb
from sacnb.engines.native import compiler, kernels
from sacnb.engines.native.products import multiply
from sacnb.engines.native.tape import Tape

KERNEL = """
from sacnb.engines.native.compiler import Kernel, Vector
from helper import plus
from elsewhere import FACTOR

@Kernel
def change(values: Vector) -> None:
    values[0] = plus(values[0]) * FACTOR
"""
HELPER = "from sacnb.engines.native.compiler import part\n\n@part\ndef plus(x):\n    return x + {}\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Imports a kernel afresh as a new process would, and returns its result, its cache hits and the warnings."""
    (folder := tmp_path / "kernels").mkdir()
    (folder / "mine.py").write_text(KERNEL, encoding="utf-8")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(path):
        module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(path.stem, path))
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    def start(added=1, factor=2):
        (folder / "helper.py").write_text(HELPER.format(added), encoding="utf-8")
        (tmp_path / "elsewhere.py").write_text(f"FACTOR = {factor}", encoding="utf-8")
        compiler._source_digest.cache_clear()
        monkeypatch.setattr(compiler, "_cache_problems", [])
        *_, mine = map(load, (folder / "helper.py", tmp_path / "elsewhere.py", folder / "mine.py"))
        values, tape = np.ones(1, np.float32), Tape()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tape.add(mine.change, values)
        tape.play()
        return values[0], mine.change.compiled.cache_hits, [each.category for each in caught]

    return start


def test_the_cache_follows_every_file_and_constant(start):
    assert [start(), start(), start(added=2), start(factor=5)] == [(4, 0, []), (4, 1, []), (6, 0, []), (10, 0, [])]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_rebuilt_with_one_warning(start, tmp_path, suffix):
    start()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:40])
    assert [start(), start()] == [(4, 0, [sacnb.SacnbWarning]), (4, 1, [])]


@pytest.mark.parametrize("step", ["_CacheLocator.ensure_cache_path", "IndexDataCacheFile._open_for_write"])
def test_an_unwritable_cache_is_skipped_with_one_warning(start, monkeypatch, step):
    def refuse(*arguments):
        raise OSError(30, "Read-only file system")  # on Windows, Numba itself passes over a refused permission

    monkeypatch.setattr(f"numba.core.caching.{step}", refuse)
    assert start() == (4, 0, [sacnb.SacnbWarning])


def test_a_tape_refuses_an_array_that_its_kernel_would_misread():
    values = np.zeros(8, np.float32)
    for wrong in (values[::2], values.astype(np.float64), values.reshape(2, 4)):
        with pytest.raises(TypeError, match="a kernel needs"):
            Tape().add(kernels.scale, wrong, values)


@settings(max_examples=150)
@given(sizes=st.tuples(*[st.integers(1, 70)] * 3), flips=st.tuples(*[st.booleans()] * 3), margin=st.integers(0, 3))
def test_products_on_any_shape_and_layout(sizes, flips, margin):
    (rows, depth, columns), (flip_left, flip_right, add), random = sizes, flips, np.random.default_rng(0)

    def matrix(rows, columns, flipped=False):
        whole = random.standard_normal((columns, rows + margin) if flipped else (rows, columns + margin), np.float32)
        return whole[:, margin:].T if flipped else whole[:, margin:]

    left, right, result = matrix(rows, depth, flip_left), matrix(depth, columns, flip_right), matrix(rows, columns)
    expected = result.base.copy()
    expected[:, margin:] = left.astype(float) @ right + add * result
    multiply(tape := Tape(), left, right, result, add)
    tape.play()
    np.testing.assert_allclose(result.base, expected, atol=1e-4)


def test_acting_for_a_changing_number_of_agents(tiny):
    baseline, native = sacnb.build(tiny), sacnb.build(tiny, "native")
    for agents in (23, 21, 1, 24):
        obs = [np.random.default_rng(agents).standard_normal((agents, 5))]
        for expected, actual in zip(baseline.act(obs), native.act(obs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert len(native.runner._actings) == 2
