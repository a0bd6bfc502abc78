"""`sacnb lab` replaces outdated notebooks, and loses nothing."""

import json
import shutil

import pytest
from places import FORMATS

from sacnb.core.files import shipped
from sacnb.lab import jupyter


def edit(file, change):
    notebook = json.loads(file.read_bytes())
    change(notebook["cells"])
    file.write_text(json.dumps(notebook), encoding="utf-8")


def add_line(cells):
    cells[1]["source"].append("\n# one more line")


def run_all(cells):
    cells[1]["outputs"] = [{"output_type": "stream", "name": "stdout", "text": "measured"}]
    cells.append({"cell_type": "code", "source": []})  # as Shift+Enter in the last cell leaves


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The playground that ships, and the user's copy of it."""
    release = shutil.copytree(shipped("notebooks"), tmp_path / "release")
    monkeypatch.setattr(jupyter, "shipped", lambda name: release)
    assert list(jupyter.update_notebooks(tmp_path / "mine")) == []
    return release / jupyter.PLAYGROUND, tmp_path / "mine" / jupyter.PLAYGROUND


@pytest.mark.parametrize("change", [add_line, run_all])
def test_a_copy_of_the_current_notebook_stays_in_silence(folders, change):
    _, mine = folders
    edit(mine, change)
    content = mine.read_bytes()
    assert list(jupyter.update_notebooks(mine.parent)) == []
    assert mine.read_bytes() == content


def test_an_unedited_notebook_is_replaced_and_its_results_are_kept(folders):
    newest, mine = folders
    edit(mine, run_all)
    content = mine.read_bytes()
    edit(newest, add_line)
    (said,) = jupyter.update_notebooks(mine.parent)
    (kept,) = mine.parent.glob("earlier-*/*")
    assert str(kept) in said
    assert kept.read_bytes() == content
    assert "one more line" in mine.read_text(encoding="utf-8")
    assert list(jupyter.update_notebooks(mine.parent)) == []


@pytest.mark.parametrize("content", [None, "not JSON", "[]", '{"cells": [3]}'])
def test_an_edited_or_damaged_notebook_stays_and_the_newer_one_is_named(folders, content):
    newest, mine = folders
    edit(mine, lambda cells: cells[0]["source"].append("my notes"))
    mine.write_text(content := content or mine.read_text(encoding="utf-8"), encoding="utf-8")
    edit(newest, add_line)
    (said,) = jupyter.update_notebooks(mine.parent)
    assert "For the newer one, rename yours" in said
    assert mine.read_text(encoding="utf-8") == content


def test_a_notebook_without_a_stamp_stays(tmp_path):
    old = FORMATS / "notebook-05-of-0.1.0.ipynb"
    mine = shutil.copy(old, tmp_path / "05_shortcuts_and_your_own.ipynb")
    (said,) = jupyter.update_notebooks(tmp_path)
    assert "rename yours" in said
    assert mine.read_bytes() == old.read_bytes()
