"""How close the `fast` row of an Editor trial comes to a whole run of the same case. Run it with users' Python."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from cases import CASES
from whole_run import HERE, learn

import sacnb
from sacnb.lab.jobs import Progress

EDITOR_PORT = 5004
CASE = CASES["ppo"]


def trial_speed(folder: Path) -> float:
    """Return the steps per second of the `fast` row. Play is pressed when the trial asks for it."""
    config = folder / "trial.yaml"
    config.write_text(yaml.safe_dump({"behaviors": {"Ball": CASE.behavior}}), encoding="utf-8")
    player = [sys.executable, HERE / "player.py", json.dumps(CASE.scene), folder, f"--mlagents-port={EDITOR_PORT}"]
    editors = []

    def press_play(progress: Progress) -> None:
        if "Press Play" in progress.message and not editors:
            editors.append(subprocess.Popen(player))

    outcome = sacnb.trial("editor", config, seconds=6, loops="in_order,fast", monitor=sacnb.Monitor(press_play))
    editors[0].wait()
    return next(point.steps_per_second for point in outcome.points if point.loop == "fast")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for seed in range(5):
            tried = trial_speed(Path(name))
            whole = 1 / learn(Path(name), CASE, "fast", seed).seconds_per_decision
            print(f"trial {tried:,.0f}, whole run {whole:,.0f} steps per second: {tried / whole - 1:+.1%}", flush=True)
