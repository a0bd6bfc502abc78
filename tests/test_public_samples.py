"""Real files from public projects, where a `shared` folder beside the checkout has them."""

import json
from pathlib import Path

import numpy as np
import pytest

import sacnb

SAMPLES = Path(__file__).parents[2] / "shared" / "samples"
PPO_CONFIGS = sorted(SAMPLES.glob("configs/unity_ppo_*.yaml"))
EXPECTED = json.loads((SAMPLES / "expected.json").read_text(encoding="utf-8")) if SAMPLES.exists() else {}


@pytest.mark.filterwarnings("error::sacnb.errors.SacnbWarning")
@pytest.mark.parametrize("name", EXPECTED)
def test_sample(name):
    path, expected = SAMPLES / name, EXPECTED[name]
    found = sacnb.inspect_file(path)
    assert {key: found[key] for key in expected} == expected
    if name.endswith(".demo"):
        assert np.isfinite(sacnb.build(sacnb.load_workload(demo=path, batch_size=16), "fast").step()["Losses/Q1 Loss"])
    for behavior, settings in expected.get("behaviors", {}).items():
        if settings["trainer_type"] == "sac":
            assert sacnb.load_workload("3DBall", config=path, behavior=behavior).batch_size == settings["batch_size"]


@pytest.mark.parametrize(
    "path", [path for path in PPO_CONFIGS if "Pyramids" not in path.name], ids=lambda path: path.name
)
def test_the_presets_have_unitys_ppo_settings(path):
    name = path.stem.removeprefix("unity_ppo_")
    assert sacnb.load_workload(name, trainer_type="ppo") == sacnb.load_workload(name, config=path)
