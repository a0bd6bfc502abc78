"""Makes data/example: `mlagents-learn` on the ball task, without sacnb and with it, and a recording of its policy."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from cases import CASES
from mlagents_envs.base_env import ActionTuple
from player import Scene
from whole_run import HERE, install_plugin, learn

import sacnb
from sacnb.core.files import write_atomically
from sacnb.lab.training.ball import NAME

sys.path.insert(0, str(HERE.parent / "tests" / "support"))
from demos import demo_bytes, raw, step  # noqa: E402

TIMERS = "run_logs/timers.json"
CASE = CASES["sac"]._replace(behavior=CASES["sac"].behavior | {"summary_freq": 3000}, scene=Scene(4), steps=60_000)


def record(run: Path, count: int) -> bytes:
    sac = sacnb.build(sacnb.load_workload(run=run))
    env = sacnb.BallBalance(agents=1)
    steps = []
    while len(steps) < count:
        decision, ending = env.get_steps(NAME)
        if len(ending):
            interrupted = bool(ending.interrupted[0])
            steps.append(
                step([raw(ending.obs[0][0])], reward=ending.reward[0], done=True, max_step_reached=interrupted)
            )
        action = sac.act(decision.obs).continuous
        steps.append(step([raw(decision.obs[0][0])], action[0].tolist(), reward=decision.reward[0]))
        env.set_actions(NAME, ActionTuple(action))
        env.step()
    return demo_bytes(steps, continuous=2, name=f"{NAME}?team=0")


def keep_run(way: str, target: Path, *names: str) -> None:
    """Without this machine's paths and name."""
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        learn(Path(folder), CASE, way, seed=0)
        run = Path(folder, "results", "ball")
        files = {name: (run / name).read_bytes() for name in names}
        files["configuration.yaml"] = (run / "configuration.yaml").read_bytes().replace(folder.encode(), b"builds")
        (events,) = run.glob(f"{NAME}/events.*")
        files[f"{NAME}/events.out.tfevents.{events.name.split('.')[3]}.example"] = events.read_bytes()
        timers = json.loads((run / TIMERS).read_bytes())
    del timers["metadata"]["command_line_arguments"]
    for name, content in (files | {TIMERS: json.dumps(timers, indent=1) + "\n"}).items():
        write_atomically(target / name, content)


def main() -> None:
    install_plugin()
    example = sacnb.example_folder()
    keep_run("ML-Agents", example / "run", f"{NAME}/checkpoint.pt", f"{NAME}.onnx")
    keep_run("fast", example / "later" / "with_sacnb")
    (example / f"{NAME}.demo").write_bytes(record(example / "run", 600))


if __name__ == "__main__":
    main()
