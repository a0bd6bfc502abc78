"""The wheel, in a new environment outside the checkout. Its dependencies are borrowed, to save installing torch."""

import json
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from pathlib import Path

import pytest

pytest.importorskip("nbformat", reason="Jupyter's libraries do not load here", exc_type=ImportError)
pytest.importorskip("playwright")

from browser import jupyter_lab
from places import ROOT

pytestmark = pytest.mark.slow


def test_the_wheel_benches_and_opens_the_lab(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    venv.create(home := tmp_path / "env")
    places = sysconfig.get_paths(vars={"base": home, "platbase": home})
    python, program = (Path(places["scripts"], name) for name in (Path(sys.executable).name, "sacnb"))
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    Path(places["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    monkeypatch.setenv("JUPYTERLAB_DIR", str(Path(sys.prefix, "share", "jupyter", "lab")))
    (work := tmp_path / "work").mkdir()

    found = subprocess.check_output(
        [python, "-c", "import sacnb; print(sacnb.example_folder())"], cwd=work, encoding="utf-8"
    )
    assert Path(found.strip()).is_relative_to(home)
    assert Path(found.strip(), "run", "Ball", "checkpoint.pt").exists()
    assert Path(places["purelib"], "sacnb", "py.typed").exists()
    subprocess.run([program, "bench", "--with", "fast", "--rounds", "3", "--out", "r.json"], cwd=work, check=True)
    assert json.loads((work / "r.json").read_text(encoding="utf-8"))["variants"][1]["equivalent"] is True
    with jupyter_lab(work, [program]) as (_, address):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(address.replace("/?", "/api/contents/notebooks?")) as reply:
            assert "01_playground.ipynb" in [entry["name"] for entry in json.load(reply)["content"]]
