"""The stored format of `run_logs/sacnb.json`."""

import json

import pytest
from places import FORMATS

import sacnb
from sacnb.unity.record import RECORD_FILE, read_record

SAVED = json.loads((FORMATS / "run-record-1.json").read_text(encoding="utf-8"))


def run_with(folder, content):
    (folder / RECORD_FILE).parent.mkdir()
    (folder / RECORD_FILE).write_text(json.dumps(content), encoding="utf-8")
    return folder


def test_a_released_record_opens_whole(tmp_path):
    record = read_record(run_with(tmp_path, SAVED))
    assert record.behaviors["Goalie"].fell_back
    record.save(tmp_path / "again")
    behaviors = {name: saved | {"exact": True} for name, saved in SAVED["behaviors"].items()}
    assert json.loads((tmp_path / "again" / RECORD_FILE).read_bytes()) == SAVED | {"behaviors": behaviors}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (SAVED | {"format_version": 2}, "format_version is 2; this sacnb reads 1, so upgrade it"),
        ({"format_version": 2, "behaviors": []}, "format_version is 2"),
        (SAVED | {"format_version": "two"}, "not a sacnb record"),
        ([], "not a sacnb record"),
        (SAVED | {"behaviors": []}, "the record is damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(tmp_path, content, problem):
    with pytest.raises(sacnb.InputError, match=f"sacnb.json: {problem}"):
        read_record(run_with(tmp_path, content))
