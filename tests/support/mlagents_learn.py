"""The real `mlagents-learn`, in an environment of its own."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml
from places import ROOT
from stand_in import as_build

from sacnb.unity.sockets import free_port

MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or sys.version_info >= (3, 12), reason="needs Linux, and Python 3.10 or 3.11"
    ),
]
# Stock ML-Agents cannot export on this torch, so its runs skip the export.
LEARN = """
import sys
from mlagents.trainers import learn
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
TorchModelSaver.export = lambda *arguments: None
learn.main()
"""


def run(*command, status=0, **options):
    finished = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", timeout=900, **options)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


@cache
def mlagents_python():
    path = run(sys.executable, ROOT / "benchmarks" / "environments.py", "mlagents").stdout.strip()
    stamp = Path(path).with_name("sacnb.txt")
    project = f"{ROOT}\n{(ROOT / 'pyproject.toml').read_text('utf-8')}"
    if not stamp.exists() or stamp.read_text("utf-8") != project:
        run(path, "-m", "pip", "install", "--no-deps", "-e", ROOT)
        stamp.write_text(project, "utf-8")
    return Path(path)


def command(folder, config, *flags, player=()):
    """It is to be run in the folder, against the stand-in player."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    python = mlagents_python()
    trainers = [each["trainer_type"] for each in config.get("behaviors", {}).values()] or ["ppo"]
    program = [python.with_name("mlagents-learn")] if trainers[0].startswith("sacnb") else [python, "-c", LEARN]
    words = ["config.yaml", "--env", as_build(folder, *player), "--base-port", free_port(2), "--seed", 1]
    return list(map(str, [*program, *words, *flags]))
