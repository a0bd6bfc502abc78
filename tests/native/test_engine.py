"""The native engine's plumbing: its tape, its products and its cache."""

import importlib.util
import signal
import sys
import tempfile
import threading
import time
import warnings
from functools import cache
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import sacnb
from sacnb.native import compiler, kernels, products, tile_code
from sacnb.native.compiler import Tape

KERNEL = """
from sacnb.native.compiler import Kernel, Vector
from helper import plus
from elsewhere import FACTOR

@Kernel
def change(values: Vector) -> None:
    values[0] = plus(values[0]) * FACTOR
"""
HELPER = "from sacnb.native.compiler import subroutine\n\n@subroutine\ndef plus(x):\n    return x + {}\n"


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
        values = np.ones(1, np.float32)
        tape = Tape()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tape.add(mine.change, values)
        tape.play()
        return values[0], mine.change.compiled.cache_hits, [warning.category for warning in caught]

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


@pytest.mark.windows
@pytest.mark.parametrize("is_writable", [True, False])
def test_numba_never_probes_a_folder_that_may_refuse_it(start, tmp_path, monkeypatch, is_writable):
    """On Windows its probe, with `tempfile`, retries a refusal almost for ever."""
    probed = []
    probe = tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: probed.append(Path(dir)) or probe(dir=dir))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr("numba.misc.appdirs.user_cache_dir", lambda *_, **__: str(tmp_path / "own"))
    if not is_writable:
        (tmp_path / "own").touch()
    assert start() == (4, 0, [] if is_writable else [sacnb.SacnbWarning])
    assert {folder.parent for folder in probed} == ({tmp_path / "own"} if is_writable else set())
    assert numba.config.CACHE_DIR == ""


def test_a_tape_refuses_an_array_that_its_kernel_would_misread():
    values = np.zeros(8, np.float32)
    for wrong in (values[::2], values.astype(np.float64), values.reshape(2, 4)):
        with pytest.raises(TypeError, match="a kernel needs"):
            Tape().add(kernels.scale, wrong, values)


PROCESSORS = {  # the system, the features, and the floats in a vector and in a tile's row
    "SSE": ("x86_64", "+sse2", 4, 8),
    "AVX2": ("x86_64", "+avx,+avx2", 8, 16),
    "AVX-512": ("x86_64", "+avx,+avx512f", 16, 64),
    "ARM": ("arm64-apple-darwin", "+neon", 4, 16),
}


@pytest.fixture(params=["blas", *PROCESSORS])
def multiply(request, monkeypatch):
    """The BLAS, or another processor's tiles compiled for this one. Small limits bring in every kind of pass."""
    if request.param != "blas":
        system, features, *sizes = PROCESSORS[request.param]
        monkeypatch.setattr(tile_code, "processor", lambda: (system, "generic", features))
        monkeypatch.setattr(tile_code, "vector_floats", tile_code.vector_floats.__wrapped__)
        assert [tile_code.vector_floats(), tile_code.tile_columns()] == sizes
        monkeypatch.setattr(tile_code, "product", cache(tile_code.product.__wrapped__))
        monkeypatch.setattr(products, "MAX_INNER_SIZE", 50)
        monkeypatch.setattr(products, "MAX_UNPACKED_BYTES", 4000)
    return (
        products.multiply if request.param == "blas" else lambda tape, *arrays: products.Tiles(tape).multiply(*arrays)
    )


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.tuples(*[st.integers(1, 9) | st.integers(10, 140)] * 3),
    flips=st.tuples(st.booleans(), st.booleans()),
    begins_with=st.sampled_from(["nothing", "a row", "the result"]),
    margin=st.integers(0, 3),
)
def test_products_on_any_shape_and_layout(multiply, sizes, flips, begins_with, margin):
    (rows, depth, columns) = sizes
    random = np.random.default_rng(0)

    def matrix(rows, columns, flipped=False):
        whole = random.standard_normal((columns, rows + margin) if flipped else (rows, columns + margin), np.float32)
        return whole[:, margin:].T if flipped else whole[:, margin:]

    left = matrix(rows, depth, flips[0])
    right = matrix(depth, columns, flips[1])
    result = matrix(rows, columns)
    start = {"nothing": None, "a row": matrix(1, columns)[0], "the result": result}[begins_with]
    expected = result.base.copy()
    expected[:, margin:] = left.astype(float) @ right + (0 if start is None else start)
    multiply(tape := Tape(), left, right, result, start)
    tape.play()
    np.testing.assert_allclose(result.base, expected, atol=1e-4)


@pytest.mark.parametrize(("variant", "uses_blas"), [("products", False), ("products=blas", True), ("native", True)])
def test_products_come_from_where_the_variant_says(tiny, variant, uses_blas):
    with mock.patch("sacnb.native.lane.multiply", wraps=products.multiply) as recorded:
        learner = sacnb.build(tiny, variant)
        learner.step()
        learner.act([np.zeros((2, 5))])
    assert recorded.called == uses_blas


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil does not know a thread by its id there")
def test_idle_lanes_use_no_processor_time(tiny):
    def used():
        lanes = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("sacnb-")}
        return [thread.user_time + thread.system_time for thread in psutil.Process().threads() if thread.id in lanes]

    sacnb.build(tiny, "products+lanes=3").step()
    before = used()
    time.sleep(0.3)
    assert len(before) >= 2
    assert used() == pytest.approx(before, abs=0.02)


def test_an_interrupt_waits_until_a_kernel_is_compiled(start, monkeypatch):
    compile_function = numba.cfunc
    compiled = []

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        compiled.append(True)
        return compile_function(*arguments, **options)

    monkeypatch.setattr(numba, "cfunc", interrupted)
    with pytest.raises(KeyboardInterrupt):
        start()
    assert compiled


def test_an_interrupt_while_setting_blas_threads_does_not_disable_the_setting(monkeypatch):
    library = mock.Mock(**{"get_num_threads.side_effect": [KeyboardInterrupt, 4]})
    monkeypatch.setattr(products, "_blas_libraries", lambda: [library])
    with pytest.raises(KeyboardInterrupt), products.blas_threads(2):
        pass
    with products.blas_threads(2):
        pass
    assert library.set_num_threads.call_args_list == [mock.call(2), mock.call(4)]
