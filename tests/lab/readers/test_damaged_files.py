"""A damaged file ends in a result or in an error that names it, and in nothing else."""

import json
import warnings
from functools import cache

import pytest
from configs import CLEAN, SEVERAL
from demos import PIXELS, demo_bytes, png, raw, step
from hypothesis import given, settings, strategies as st
from places import FORMATS
from runs import PLAIN

import sacnb
from sacnb.lab.saved import load_saved
from sacnb.lab.timing.repeat import repeat_code
from sacnb.lab.timing.result import csv_rows

DEMO = demo_bytes(
    [step([raw([n, 1]), png(PIXELS[:1] * 0, (1, 22, 24))], [0.5], [1], done=n == 2) for n in range(5)], 1, [2]
)
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 3) | st.just(10**6),
        st.binary(max_size=3) | st.sampled_from([b"[", b": ", b"\n", b"-", b"1e999", b"null", b"*a"]),
    ),
    min_size=1,
    max_size=3,
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def survives(path, content, read):
    path.write_bytes(content)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert read(path) is not None
    except sacnb.InputError as error:
        assert path.name in str(error)


def config(path):
    return sacnb.inspect_file(path) and sacnb.load_workload(
        config=path, behavior="Striker", observations=[2], continuous=1
    )


def shown(path):
    loaded = sacnb.load_result(path)
    return str(loaded), loaded._repr_html_(), loaded.to_dict(), csv_rows(loaded), repeat_code(loaded)


@pytest.mark.parametrize(
    ("name", "clean", "read"),
    [
        ("a.demo", DEMO, lambda path: sacnb.load_workload(demo=path)),
        ("a.yaml", CLEAN.replace("Läufer", "Striker").encode(), config),
        ("b.yaml", SEVERAL.encode(), config),
        ("a.json", json.dumps(PLAIN).encode(), sacnb.inspect_file),
        ("result.json", None, shown),
    ],
    ids=["demo", "config", "several", "timers", "result"],
)
@settings(max_examples=200)
@given(edits=EDITS)
def test_damaged_bytes(tmp_path, result, name, clean, read, edits):
    content = clean or result.to_json().encode()
    for share, removed, inserted in edits:
        place = int(share * len(content))
        content = content[:place] + inserted + content[place + removed :]
    survives(tmp_path / name, content, read)


@cache
def comparison():
    return json.loads(sacnb.compare_runs(sacnb.example_folder() / "run", sacnb.example_folder() / "later").to_json())


def inspected(path):
    saved = load_saved(path)
    return sacnb.inspect_file(path) if saved is None else str(saved)


@pytest.mark.parametrize("kind", ["config", "timers", "result", "training", "comparison"])
@settings(max_examples=200)
@given(data=st.data(), value=VALUES)
def test_a_wrong_value_anywhere(tmp_path, result, kind, data, value):
    import yaml

    name, clean, read = {
        "config": ("a.yaml", yaml.safe_load(SEVERAL), config),
        "timers": ("a.json", PLAIN, sacnb.inspect_file),
        "result": ("result.json", result.to_dict(), shown),
        "training": ("t.json", sacnb.load_training(FORMATS / "curves-1.json").to_dict(), inspected),
        "comparison": ("c.json", comparison(), inspected),
    }[kind]
    node = document = json.loads(json.dumps(clean))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4))):
            break
        node = node[key]
    node[key] = value
    survives(tmp_path / name, json.dumps(document).encode(), read)
