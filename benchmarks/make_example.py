"""Makes data/example: a stock `mlagents-learn` run on the ball task, and a recording of the policy that it trained."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from mlagents_envs.base_env import ActionTuple
from player import Scene
from whole_run import CASES, HERE, install_plugin, learn

import sacnb
from sacnb.training.ball import NAME

sys.path.insert(0, str(HERE.parent / "tests"))
from demos import demo_bytes, raw, step  # noqa: E402

KEPT = ["configuration.yaml", "run_logs/timers.json", f"{NAME}/checkpoint.pt", f"{NAME}.onnx"]


def record(run: Path, count: int) -> bytes:
    sac = sacnb.build(sacnb.load_workload(run=run))
    env, steps = sacnb.BallBalance(agents=1), []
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


def main() -> None:
    install_plugin()
    run = sacnb.example_folder() / "run"
    with tempfile.TemporaryDirectory() as folder:
        learn(Path(folder), CASES["sac"]._replace(scene=Scene(0), steps=48_000), "ML-Agents", seed=0)
        for name in KEPT:
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(folder, "results", "ball", name), run / name)
    timers = json.loads((run / KEPT[1]).read_text(encoding="utf-8"))
    del timers["metadata"]["command_line_arguments"]  # it holds local paths
    (run / KEPT[1]).write_text(json.dumps(timers, indent=1) + "\n", encoding="utf-8")
    (run.parent / f"{NAME}.demo").write_bytes(record(run, 600))


if __name__ == "__main__":
    main()
