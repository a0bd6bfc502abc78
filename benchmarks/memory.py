"""Peak memory above start-up of whole `mlagents-learn` runs that fill their replay buffer: `sac` against `sacnb`.

Only `sacnb` also saves its buffer, which would double `sac`'s figure. It needs Linux, and about 7 GB.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CASES = {"8": 50_000, "243": 50_000, "1x84x84": 20_000}  # observations, and a usual buffer for them
AGENTS = 64
CONFIG = """
behaviors:
  Ball:
    trainer_type: {trainer}
    max_steps: {steps}
    checkpoint_interval: 100000000
    hyperparameters: {{buffer_size: {rows}, steps_per_update: 2000, save_replay_buffer: {saves}}}
"""


def megabytes(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0]) / 2**10


def probe(shape: str) -> None:
    from learn import learn_on_ball, parse_shape
    from mlagents.trainers.policy.torch_policy import TorchPolicy

    at_start, get_action = [], TorchPolicy.get_action

    def first_marks_the_start(*arguments: Any) -> Any:
        if not at_start:
            Path("/proc/self/clear_refs").write_text("5", encoding="ascii")  # forgets the peak so far
            at_start.append(megabytes("VmRSS"))
        return get_action(*arguments)

    TorchPolicy.get_action = first_marks_the_start
    learn_on_ball(["config.yaml", "--force"], parse_shape(shape), agents=AGENTS)
    print(f"above start-up: {megabytes('VmHWM') - at_start[0]:.0f}")


def main() -> None:
    from environments import python_of
    from whole_run import install_plugin

    install_plugin()
    for shape, usual in CASES.items():
        for rows in (usual, 10 * usual):
            peaks = {}
            for trainer in ("sac", "sacnb"):
                with tempfile.TemporaryDirectory() as folder:
                    config = CONFIG.format(trainer=trainer, steps=int(1.1 * rows), rows=rows, saves=trainer == "sacnb")
                    Path(folder, "config.yaml").write_text(config, encoding="utf-8")
                    command = [python_of("users"), Path(__file__).resolve(), shape]
                    log = subprocess.run(command, cwd=folder, check=True, capture_output=True, encoding="utf-8").stdout
                if trainer == "sacnb" and "which matches the stock update" not in log:
                    sys.exit(f"The plugin fell back to the stock update:\n{log}")
                peaks[trainer] = int(log.rpartition("above start-up:")[2])
            print(f"{shape:8} {rows:7,} rows: sac {peaks['sac']:5} MB, sacnb {peaks['sacnb']:5} MB", flush=True)


if __name__ == "__main__":
    probe(sys.argv[1]) if sys.argv[1:] else main()
