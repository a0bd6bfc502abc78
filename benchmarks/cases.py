"""The configs and scenes of `whole_run.py`."""

import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from player import Scene

import sacnb

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from demos import demo_bytes, raw, step  # noqa: E402

DEMO = "expert.demo"
DEMO_STEPS = 2400  # about as many as in Unity's recording for PushBlock


class Case(NamedTuple):
    behavior: dict[str, Any]
    scene: Scene
    steps: int
    players: int = 1
    only_infers: bool = False


def ppo(batch: int, buffer: int, horizon: int, beta: float, **network: Any) -> dict[str, Any]:
    hyperparameters = {"batch_size": batch, "buffer_size": buffer, "beta": beta}
    return {
        "trainer_type": "ppo",
        "hyperparameters": hyperparameters,
        "network_settings": network,
        "time_horizon": horizon,
    }


# The settings of Unity's examples.
SAC = yaml.safe_load((sacnb.example_folder() / "sac.yaml").read_text(encoding="utf-8"))["behaviors"]["Ball"]
PPO = ppo(64, 12_000, 1000, 0.001, normalize=True)
PUSH_BLOCK = ppo(128, 2048, 64, 0.01, hidden_units=256)
GRID_WORLD = ppo(32, 256, 5, 0.005, num_layers=1)
HALLWAY = ppo(128, 1024, 64, 0.03, memory={"sequence_length": 64, "memory_size": 128})
CRAWLER = ppo(2048, 20_480, 1000, 0.005, normalize=True, hidden_units=512, num_layers=3)
CRAWLERS = Scene(8, 10, ((126,), (32,)))
SOLVED_CRAWLERS = CRAWLERS._replace(is_solved=True)
CURIOSITY = {
    "reward_signals": {"extrinsic": {}, "curiosity": {"strength": 0.02, "network_settings": {"hidden_units": 256}}}
}
CASES = {
    "ppo": Case(PPO, Scene(2), 24_500),
    "ppo-8ms": Case(PPO, Scene(8), 12_300),
    "one-agent": Case(PPO, Scene(1, agents=1), 12_300),
    "sac": Case(SAC, Scene(2), 18_000),
    "eight-players": Case(PPO, Scene(8), 49_000, players=8),
    "push-block": Case(PUSH_BLOCK, Scene(8, 32, ((105,), (105,)), choices=7), 50_000, players=4),
    "crawler": Case(CRAWLER, CRAWLERS, 62_000, players=4),
    "crawler-threaded": Case(CRAWLER | {"threaded": True}, CRAWLERS, 62_000, players=4),
    "crawler-solved": Case(CRAWLER, SOLVED_CRAWLERS, 62_000, players=4),
    "crawler-solved-threaded": Case(CRAWLER | {"threaded": True}, SOLVED_CRAWLERS, 62_000, players=4),
    "staggered": Case(PPO, Scene(1, agents=20, decision_period=5), 12_300),
    "camera": Case(GRID_WORLD, Scene(10, 9, ((3, 64, 84), (2,)), choices=5), 2000),
    "lstm": Case(HALLWAY, Scene(4, 16, ((105,), (3,)), choices=5), 6000),
}
FURTHER_CASES = {
    "slow-unity": Case(PPO, Scene(50), 2400),
    "120-agents": Case(PPO, Scene(0, agents=120), 49_000),
    "1200-agents": Case(PPO, Scene(0, agents=1200), 490_000),
    "120-agents-longer": Case(PPO, Scene(0, agents=120), 490_000),
}


def sac(batch: int, **network: Any) -> dict[str, Any]:
    hyperparameters = {"batch_size": batch, "steps_per_update": 10, "reward_signal_steps_per_update": 10}
    return {"trainer_type": "sac", "hyperparameters": hyperparameters, "network_settings": network}


def with_signal(name: str, **settings: Any) -> dict[str, Any]:
    return {"reward_signals": {"extrinsic": {}, name: {"strength": 0.01, **settings}}}


GAIL = with_signal("gail", demo_path=DEMO)
CLONING = {"behavioral_cloning": {"demo_path": DEMO, "steps": 50_000}}
# SAC clones after every update, so it gets one batch in place of three epochs.
BRIEF_CLONING = {"behavioral_cloning": {"demo_path": DEMO, "num_epoch": 1, "samples_per_update": 128}}
RND = with_signal("rnd", learning_rate=1e-4, network_settings={"hidden_units": 64, "num_layers": 3})
PYRAMIDS = ppo(128, 2048, 128, 0.01, hidden_units=512)
SAC_PUSH_BLOCK = sac(128, hidden_units=256)
SAC_PYRAMIDS = sac(128, hidden_units=512, num_layers=3)
SORTER = ppo(512, 2048, 256, 0.005)
BLOCKS = Scene(8, 32, ((105,), (105,)), choices=7)
PYRAMID_SEEKERS = Scene(8, 16, ((56,), (56,), (56,), (4,)), choices=5)
SORTERS = Scene(8, 12, ((20, 23), (4,)), choices=3)
CAMERAS = Scene(8, 9, ((3, 32, 32),), choices=5)
GOAL_SEEKERS = Scene(8, 12, ((40,), (2,)), choices=5, has_goal=True)
ONE_HOT_GOAL_SEEKERS = GOAL_SEEKERS._replace(has_one_hot_goal=True)
# Each PPO case ends just after an update.
FEATURES = {
    "ppo-plain": Case(PUSH_BLOCK, BLOCKS, 8700),
    "ppo-imitation": Case(PUSH_BLOCK | GAIL | CLONING, BLOCKS, 8700),
    "ppo-rnd": Case(PYRAMIDS | RND, PYRAMID_SEEKERS, 4400),
    "ppo-curiosity": Case(PYRAMIDS | CURIOSITY, PYRAMID_SEEKERS, 4400),
    "ppo-entities": Case(SORTER, SORTERS, 4400),
    "ppo-padded-entities": Case(SORTER, SORTERS._replace(present=0.4), 4400),
    "ppo-resnet": Case(ppo(64, 512, 64, 0.005, vis_encode_type="resnet"), CAMERAS, 1700),
    "ppo-goal": Case(ppo(128, 2048, 64, 0.005), GOAL_SEEKERS, 4400),
    "ppo-one-hot-goal": Case(ppo(128, 2048, 64, 0.005), ONE_HOT_GOAL_SEEKERS, 4400),
    "ppo-behaviors": Case(PUSH_BLOCK, BLOCKS._replace(agents=12, behaviors=3), 4400),
    "ppo-inference": Case(PUSH_BLOCK, BLOCKS, 8700, only_infers=True),
    "sac-plain": Case(SAC_PUSH_BLOCK, BLOCKS, 3200),
    "sac-imitation": Case(SAC_PUSH_BLOCK | GAIL | BRIEF_CLONING, BLOCKS, 2400),
    "sac-rnd": Case(SAC_PYRAMIDS | RND, PYRAMID_SEEKERS, 1200),
    "sac-entities": Case(sac(128), SORTERS, 700),
    "sac-resnet": Case(sac(64, vis_encode_type="resnet"), CAMERAS, 500),
    "sac-goal": Case(sac(128), GOAL_SEEKERS, 600),
    "sac-one-hot-goal": Case(sac(128), ONE_HOT_GOAL_SEEKERS, 600),
}
ALL_CASES = CASES | FURTHER_CASES | FEATURES


def _resized(case: Case, batch: float, units: int, agents: int) -> Case:
    hyperparameters = case.behavior["hyperparameters"]
    behavior = case.behavior | {
        "hyperparameters": hyperparameters | {"batch_size": round(batch * hyperparameters["batch_size"])},
        "network_settings": case.behavior["network_settings"] | {"hidden_units": units},
    }
    return case._replace(behavior=behavior, scene=case.scene._replace(agents=agents))


SIZES = {
    "usual": lambda case: case,
    "small": lambda case: _resized(case, batch=0.3, units=40, agents=10)._replace(steps=case.steps // 2),
    "large": lambda case: _resized(case, batch=2.5, units=200 if case.scene.has_goal else 600, agents=50),
}


def write_demo(path: Path, scene: Scene) -> None:
    """Write a recording of random steps with the scene's sensors and its discrete actions."""
    random = np.random.default_rng(0)
    steps = [
        step([raw(random.random(math.prod(shape))) for shape in scene.sensors], discrete=[number % scene.choices])
        for number in range(DEMO_STEPS)
    ]
    path.write_bytes(demo_bytes(steps, branches=[scene.choices]))
