"""The manual agrees with the code."""

import re
import runpy
import shlex

import pytest
from places import ROOT

import sacnb
from sacnb.core.plan import DECIDES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def test_the_tour_runs(catalogue, capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", read("docs/core.md"), re.DOTALL)), {"__name__": "tour"})
    assert "trace(all)" in capsys.readouterr().out
    assert "lerp_targets" in catalogue


def test_each_strategy_has_an_example_that_passes_the_check(tiny, catalogue):
    built_in = set(catalogue)
    exec("\n".join(re.findall(r"```python\n(.*?)```", read("docs/strategies.md"), re.DOTALL)), {"__name__": "page"})
    shown = set()
    for name in catalogue.keys() - built_in:
        check = sacnb.verify(tiny, name)
        assert check.problem is None, name
        assert bool(check) == (max(check.errors.values()) < 0.02), name
        shown.update(sacnb.build(tiny, name).plan.changes_from(sacnb.Plan()))
    assert shown == {name for name in DECIDES if callable(getattr(sacnb.Plan(), name))} | {"edits", "capture"}


def test_the_slim_install_is_the_one_that_the_plugin_is_tested_with():
    (packages,) = re.findall(r"pip install -c keep.txt (.+)", read("docs/install.md"))
    tested = runpy.run_path(str(ROOT / "benchmarks" / "environments.py"))["PLUGIN_NEEDS"]
    assert shlex.split(packages) == tested.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"\b((?:tests|benchmarks|core|native|unity|lab|sac|ppo|optimizations)/[\w/]+\.py)", read(page))
    folders = [ROOT, ROOT / "sacnb", ROOT / "sacnb" / "core"]
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []
