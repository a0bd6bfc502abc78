"""Where native cannot load, compile or compute right, `fast` goes on with torch and says so."""

import os
import sys

import pytest

import sacnb
from sacnb.native import compiler, engine, kernels, products

# It passes the self-test, whose learners have eight units.
WRONG_WHEN_WIDE = """
import sys
if "sacnb.lab.timing.worker_main" in " ".join(sys.orig_argv):
    from sacnb.native.sac import SacHead
    right = SacHead.statistics
    def statistics(head, losses):
        return right(head, losses if head.networks.actor.body.size == 8 else [2 * loss for loss in losses])
    SacHead.statistics = statistics
"""


def _cannot_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacnb.native.runner", None)
    return "ModuleNotFoundError"


def _cannot_compile(monkeypatch):
    def refuse(kernel):
        raise AttributeError("Numba has moved it")

    monkeypatch.setattr(compiler, "_entry_of", refuse)
    return "Numba has moved it"


def _multiplies_wrongly(monkeypatch):
    right = products.Tiles.multiply

    def wrong(tiles, a, b, *rest):
        right(tiles, a[:, :1], b[:1], *rest)

    monkeypatch.setattr(products.Tiles, "multiply", wrong)
    return "differ from torch's"


def _never_steps(monkeypatch):
    add = compiler.Tape.add

    def add_unless_adam(tape, kernel, *rest):
        if kernel is not kernels.adam:
            add(tape, kernel, *rest)

    monkeypatch.setattr(compiler.Tape, "add", add_unless_adam)
    return "gradients differ from torch's"


@pytest.mark.parametrize("spoil", [_cannot_load, _cannot_compile, _multiplies_wrongly, _never_steps])
def test_fast_goes_on_with_torch_and_native_by_name_is_refused(tiny, monkeypatch, spoil):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    engine._compare_with_torch.cache_clear()
    cause = spoil(monkeypatch)
    with pytest.warns(sacnb.SacnbWarning, match=f"native cannot run here: .*{cause}.*Falling back to PyTorch"):
        learner = sacnb.build(tiny, "fast")
    assert "native" not in learner.parts
    assert "no_wasted_passes" in learner.parts
    assert learner.step() == pytest.approx(sacnb.build(tiny).step(), rel=1e-4)
    for variant in ("products", "fast+products+lanes=2"):
        with pytest.raises(sacnb.RefusedError, match=f"native cannot run: .*{cause}"):
            sacnb.build(tiny, variant)


@pytest.mark.slow
def test_a_comparison_times_fast_on_torch_once_native_has_failed_the_check(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WRONG_WHEN_WIDE, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = sacnb.bench(tiny.resized(hidden_units=9), ["fast", "native"], rounds=3, seconds=0.01, reuse_workers=True)
    _, fast, native = result.variants
    assert fast.equivalent
    assert "native" not in fast.parts
    assert "it failed the check" in str(result)
    assert "statistics differ" in native.problem


@pytest.mark.slow
def test_a_profile_is_of_torch_once_native_has_failed_the_check(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WRONG_WHEN_WIDE, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    profile = sacnb.profile(tiny.resized(hidden_units=9), "fast", rounds=3, seconds=0.01)
    assert "aten::mm" in [row.name for row in profile.operators]  # native calls no torch operator
