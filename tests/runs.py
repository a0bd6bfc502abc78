"""Run folders as ML-Agents leaves them, with made-up timers."""

import json

import torch
import yaml
from test_timers import timer

import sacnb


def timers(
    behavior="My Agent", steps=(50_000, 1_000_000, 20), acting=300, unity=400, update=50, around=150, **metadata
):
    """PPO for 1,000 s, with 100,000 acting calls and 100 rounds of 30 updates."""
    updating = timer(update + around, 100, TorchPPOOptimizer__update=timer(update, 3000))
    stepping = timer(
        acting + unity, TorchPolicy__evaluate=timer(acting, 100_000), UnityEnvironment__step=timer(0.8 * unity)
    )
    advance = timer(0, process_trajectory=timer(60), _update_policy=updating)
    gauges = {f"{behavior.replace(' ', '')}.Step.mean": dict(zip(["min", "max", "count"], steps, strict=True))}
    root = timer(acting + unity + update + around + 100, env_step=stepping, trainer_advance=advance)
    return root | {"gauges": gauges, "metadata": {"mlagents_version": "1.1.0", **metadata}}


def make_run(folder, behaviors=None, times=None, shapes=None, **sections):
    """Each behaviour that is not None gets a checkpoint of these shapes."""
    behaviors = {"My Agent": {}} if behaviors is None else behaviors
    network = {"hidden_units": 8, "normalize": True}
    base = {
        "trainer_type": "ppo",
        "hyperparameters": {"batch_size": 16, "buffer_size": 64},
        "network_settings": network,
    }
    config = {"behaviors": {name: base | (own or {}) for name, own in behaviors.items()}, **sections}
    (folder / "run_logs").mkdir(parents=True)
    (folder / "configuration.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    (folder / "run_logs" / "timers.json").write_text(json.dumps(times or timers()), encoding="utf-8")
    for name in (name for name, own in behaviors.items() if own is not None):
        sizes = shapes or {"observations": [5, 3], "continuous": 2, "branches": [3, 2]}
        workload = sacnb.load_workload(config=folder / "configuration.yaml", behavior=name, **sizes)
        (folder / name).mkdir()
        torch.save(sacnb.build(workload, seed=7, capacity=1).state_dict(), folder / name / "checkpoint.pt")
    return folder
