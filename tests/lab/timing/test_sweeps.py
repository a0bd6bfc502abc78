"""What a sweep takes from its saved points, and what it measures again. The comparisons are made up."""

import subprocess
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
from demos import demo_bytes, raw, step

import sacnb
from sacnb.lab.timing import sweeps

CELL = """
import threading, torch, sacnb
from sacnb.optimizations.catalogue import CATALOGUE
from sacnb.lab.timing.own_code import fingerprint

FACTOR, SHIFT, LOCK = 1.0, torch.zeros(2), threading.Lock()

class Scale:
    def of(self, tau):
        return tau * FACTOR

def helper(tau, depth=1):
    return helper(tau, 0) if depth and LOCK else Scale().of(tau) + SHIFT[0]

@sacnb.optimization("Mine.")
def mine(plan):
    return plan.replace(soft_update=lambda targets, sources, tau: torch._foreach_lerp_(targets, sources, helper(tau)))
"""


@pytest.fixture
def measured(monkeypatch, result):
    """The batch sizes that were really measured."""
    sizes = []
    result.variants.pop()  # a point with a failure is always measured again
    monkeypatch.setattr(sweeps.Comparison, "run", lambda self: sizes.append(self.workload.batch_size) or result)
    return sizes


def run_cell(source, file):
    exec(compile(source, file, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize(
    ("old", "new"),
    [("tau * FACTOR", "2 * tau * FACTOR"), ("= 1.0,", "= 2.0,"), ("zeros", "ones"), ("depth=1", "depth=2")],
)
def test_a_change_to_anything_that_an_optimization_reaches_is_measured(tiny, catalogue, measured, tmp_path, old, new):
    for source, file, count in ((CELL, "first", 1), ("\n\n" + CELL, "moved", 1), (CELL.replace(old, new), "first", 2)):
        run_cell(source, file)
        sacnb.sweep(tiny, ["mine"], {"batch_size": [8]}, path=tmp_path)
        assert len(measured) == count


def test_a_change_in_a_module_of_the_users_is_measured(tiny, catalogue, measured, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", helpers := ModuleType("helpers"))
    helpers.__file__ = str(tmp_path / "helpers.py")
    run_cell("import sacnb, helpers; sacnb.optimization('Mine.', name='mine')(lambda plan: helpers.change(plan))", "x")
    for body, count in (("plan", 1), ("plan", 1), ("plan.replace()", 2)):
        exec(f"def change(plan): return {body}", vars(helpers))
        sacnb.sweep(tiny, ["mine"], {"batch_size": [8]}, path=tmp_path)
        assert len(measured) == count


def test_the_same_cell_in_a_new_kernel_is_the_same(catalogue):
    shown = "print(fingerprint([CATALOGUE['mine']]))"
    run_cell(CELL, "here")
    elsewhere = subprocess.check_output([sys.executable, "-c", CELL + shown], encoding="utf-8")
    assert elsewhere.strip() == sweeps.fingerprint([catalogue["mine"]])


def test_files_count_for_their_content_not_their_place(measured, tmp_path):
    for name, first, count in (("a.demo", 0, 1), ("b.demo", 0, 1), ("a.demo", 5, 2)):
        (tmp_path / name).write_bytes(demo_bytes([step([raw([first + n])], [0.5]) for n in range(9)], 1))
        sacnb.sweep(sacnb.load_workload(demo=tmp_path / name), ["fast"], {"batch_size": [8]}, path=tmp_path / "saves")
        assert len(measured) == count


def test_axes_are_sorted_and_have_each_value_once(tiny, measured):
    assert sacnb.sweep(tiny, ["fast"], {"batch_size": [32, 8, 32, 16]}).axes == {"batch_size": [8, 16, 32]}
    assert measured == [8, 16, 32]


def test_points_from_an_earlier_release_are_kept_and_marked(tiny, result, tmp_path, monkeypatch):
    def measure(comparison):
        return replace(comparison.result, variants=result.variants[:2], created=sacnb.__version__)

    monkeypatch.setattr(sweeps.Comparison, "run", measure)
    monkeypatch.setattr(sacnb, "__version__", "1.0")
    first = sacnb.sweep(tiny, ["fast"], {"batch_size": [8, 16]}, path=tmp_path)
    monkeypatch.setattr(sacnb, "__version__", "2.0")
    with pytest.warns(sacnb.SacnbWarning, match="keeps points from sacnb 1.0"):
        mixed = sacnb.sweep(tiny, ["fast"], {"batch_size": [8, 16, 32, 64]}, path=tmp_path)
    assert [old.to_json() for _, old in mixed.points[:2]] == [old.to_json() for _, old in first.points]
    assert "different releases of sacnb: no mark for 2.0, * for 1.0" in mixed.caption
    (axes,) = sacnb.plot_sweep(mixed).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["8*", "16*", "32", "64"]
    drawn = [np.isfinite(line.get_ydata()).tolist() for line in axes.lines[:2]]
    assert drawn == [[False, False, True, True], [True, True, False, False]]
    assert sacnb.sweep(tiny, ["fast"], {"batch_size": [8]}, path=tmp_path, resume=False).releases == ["2.0"]


@pytest.mark.parametrize("value", [8.5, "a"])
def test_an_axis_takes_only_whole_numbers(tiny, value):
    with pytest.raises(sacnb.InputError, match="batch_size takes whole numbers"):
        sacnb.sweep(tiny, ["fast"], {"batch_size": [8, value]})


def test_an_ablation_takes_one_name_as_a_string(tiny, monkeypatch, result):
    timed = {}
    monkeypatch.setattr(sweeps, "bench", lambda workload, variants, **options: timed.update(variants) or result)
    sacnb.ablate(tiny, "fork", add="foreach_adam")
    assert "with foreach_adam" in timed
