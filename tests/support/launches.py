"""Launches of the real `mlagents-learn` in one run folder, with the truth that the stand-in player wrote down."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import mlagents_learn
import numpy as np
import psutil

SUMMARY_FREQ = 300
ENDLESS = 10**6


def config(trainer="ppo", max_steps=ENDLESS, batch_size=64, num_epoch=1, **more):
    hyperparameters = {"batch_size": batch_size, "buffer_size": 256, "num_epoch": num_epoch}
    behavior = {"trainer_type": trainer, "hyperparameters": hyperparameters, "network_settings": {"hidden_units": 8}}
    return {
        "behaviors": {
            "Ball": behavior | {"max_steps": max_steps, "summary_freq": SUMMARY_FREQ, "time_horizon": 4} | more
        }
    }


@dataclass
class Launched:
    folder: Path
    process: subprocess.Popen

    @property
    def run(self):
        return self.folder / "results" / "run"

    @property
    def journal(self):
        """A row for each of the player's steps: its start, its end and its decisions."""
        file = self.folder / "journal.txt"
        lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        return np.array([line.split() for line in lines], float).reshape(-1, 3)

    @property
    def steps(self):
        return self.journal[:, 2].sum()

    def pace(self, first, last):
        """The player's decisions per second, between these counts of them."""
        journal = self.journal  # read once, since it grows
        times = np.interp([first, last], journal[:, 2].cumsum(), journal[:, 1])
        return (last - first) / (times[1] - times[0])

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)

    @property
    def log(self):
        return (self.folder / "log.txt").read_text(encoding="utf-8")

    @contextmanager
    def frozen(self):
        """Its files stay as they are, which is how a kill would leave them."""
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.finish()

    def finish(self):
        self.process.wait(300)
        assert (self.run / "run_logs" / "timers.json").exists(), self.log
        return self


@contextmanager
def launch(folder, config, *flags, player=(), in_editor=False):
    """Without a config, ML-Agents gets none."""
    journal = folder / "journal.txt"
    journal.unlink(missing_ok=True)
    player = ["--journal", str(journal), "--step-ms", "4", *map(str, player)]
    words = mlagents_learn.command(folder, config or {"behaviors": {"Ball": {"trainer_type": "ppo"}}}, player=player)
    if in_editor:
        del words[words.index("--env") :]
    if not config:
        words.remove("config.yaml")
    with (folder / "log.txt").open("w", encoding="utf-8") as log:
        options = {"cwd": folder, "stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen([*words, "--run-id", "run", *map(str, flags)], **options)
    try:
        yield Launched(folder, process)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for each in psutil.process_iter(["cmdline"]):  # a player has a process group of its own
            if str(journal) in (each.info["cmdline"] or ()):
                with suppress(psutil.Error):
                    each.kill()
        process.wait()
